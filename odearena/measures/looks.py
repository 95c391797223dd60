"""From a scored answer to its status, by the second look and the closer look."""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from odearena.base.errors import SolverError
from odearena.measures.bench import Bench
from odearena.measures.cell import Task
from odearena.measures.features import Sighting
from odearena.measures.scorer import Ask, Further, Scored
from odearena.measures.tightening import (
    Finding,
    is_suspect,
    lasting_error,
    missed_feature,
    tightened,
)
from odearena.store.measurement import Outcome

# The seconds that a try is expected to spend building and solving, and when the tries must end.
Times = Callable[[], dict[str, float]]


class Looks:
    """`built_for` gives an adapter and its objective at any tolerance.

    `keep` is given the finding as it stands, before a further solve that may hang or crash.
    """

    def __init__(
        self,
        task: Task,
        bench: Bench,
        outcome: Outcome,
        built_for: Callable[[float], tuple[Any, Any]],
        keep: Callable[[Finding], None],
    ) -> None:
        self._cell = task.cell
        self._measure = task.measure
        self._bench = bench
        self._outcome = outcome
        self._built_for = built_for
        self._keep = keep
        self._standing: Finding | None = None

    def at(self, tol: float, ask: Ask, about: Hashable = None) -> Any:
        """The answer at that tolerance. `about` tells apart the questions of one measure."""
        if (key := (self._measure, tol, about)) not in self._bench.tighter:
            if self._standing:
                self._keep(self._standing)
                self._standing = None
            adapter, objective = self._built_for(tol)
            with single_threaded_optimiser():
                self._bench.tighter[key] = ask(adapter, objective)
        return self._bench.tighter[key]

    def judged(self, scored: Scored, times: Times) -> Finding:
        if not scored.further or self._bench.is_further:
            return scored.finding
        finding = self._second_look(scored.finding, scored.further, times)
        return self._closer_look(finding, scored.further, times)

    def _second_look(self, finding: Finding, further: Further, times: Times) -> Finding:
        if not is_suspect(self._cell, further.score):
            return finding
        self._standing = finding
        return tightened(self._cell, further.score, further.again, **times())

    def _closer_look(self, finding: Finding, further: Further, times: Times) -> Finding:
        """Looks for a missed feature or a lasting error, which a loose tolerance would excuse."""
        cell = self._cell
        score = further.score
        least = min(score.furthest[1], self._bench.least_errors.get(self._measure, math.inf))
        self._bench.least_errors[self._measure] = least
        self._standing = finding
        seen = Sighting()
        with suppress(SolverError):  # of a solve that is no part of the row
            seen = further.sighting(cell.tol)
        if finding.status != "ok":
            reasons = filter(None, [seen.complaint, finding.reason])
            return finding._replace(reason="; ".join(reasons))
        self._outcome.details["passed_second_look"] = True

        def again(tol: float) -> Sighting:
            overlooked = score.overlooked and further.again(tol).overlooked
            return max(further.sighting(tol), Sighting(overlooked))

        seen = max(seen, Sighting(score.overlooked))
        if seen.complaint:
            self._standing = Finding("inaccurate", seen.complaint, {})
        found = missed_feature(cell, seen, again, **times())
        if not (found or is_suspect(cell, score)):
            found = lasting_error(cell, score, further.again, least, **times())
        return found or finding


def single_threaded_optimiser() -> Any:
    """Limits SciPy's own BLAS, whose threads can make L-BFGS-B 50× slower on a busy machine."""
    from threadpoolctl import ThreadpoolController  # only now, since it sets a variable

    pools = ThreadpoolController()
    paths = [pool["filepath"] for pool in pools.info()]
    return pools.select(filepath=[p for p in paths if "scipy" in Path(p).parent.name]).limit(
        limits=1
    )
