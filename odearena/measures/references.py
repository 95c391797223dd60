"""The right answers that a problem's tasks need, and the reason for any that cannot be had."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar, cast

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.measures.sample import Subset, sample_of
from odearena.model.problem import Problem
from odearena.reference.at_guess import AtGuess, other_members
from odearena.reference.cache import cached_at_guess
from odearena.reference.survey import Survey, surveyed
from odearena.reference.time_limit import with_goal

_Right = TypeVar("_Right")

BETTER_BY = 100  # than the errors that it judges, the reference should be


@dataclass(frozen=True)
class Need(Generic[_Right]):
    """A right answer that a measure needs. It is solved once for all backends.

    Attributes:
        name: Tells it apart from the other needs.
        solve: Takes the whole problem and the first of the references' `members`. It raises
            NoReferenceError if it fails. Its result is sent to the workers, and so must be
            picklable.
        fallback: What the measure does without it, for a note to the user. If this is empty, the
            measure cannot do without it, and its rows are then `unscored`.
        can_wait: Only the score needs it. So a run may solve it once the first row has been timed.
        tighten: Takes the problem and a result, and gives that at the reference's full accuracy.
    """

    name: str
    solve: Callable[[Problem, AtGuess], _Right]
    fallback: str = ""
    can_wait: bool = False
    tighten: Callable[[Problem, _Right], _Right] | None = None


@dataclass
class References:
    """What the reference found for one problem.

    Attributes:
        survey: The size of the states, and whether the problem is stiff.
        members: The reference at the guess, and then at the other distinct members of a batch.
        solved: The result of each need that could be solved, by the need's name.
        failures: Why "guess", "batch" or a need without a fallback could not be solved.
        notes: A sentence for each need whose fallback is used.
        sample: The experiments that `survey` and `members` are of, unless they are of all.
        enough: The error that they may have, or 0 if they have the reference's full accuracy.
        waiting: The names of the needs that have not been solved yet.
    """

    survey: Survey
    members: tuple[AtGuess, ...] = ()
    solved: dict[str, object] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    sample: Subset | None = None
    enough: float = 0.0
    waiting: set[str] = field(default_factory=set)

    def is_too_coarse_for(self, error: float, own_error: float) -> bool:
        """Tells whether that error should be judged again, by a reference with a smaller one."""
        return bool(self.enough) and error < BETTER_BY * own_error

    def get(self, need: Need[_Right]) -> _Right | None:
        """The result for that need, or None if it failed or no task asked for it."""
        return cast(_Right | None, self.solved.get(need.name))

    def why_missing(self, needs: Sequence[Need[Any]], *, batch: int) -> str:
        """Says why a row with these needs cannot be scored. It is empty if the row can be."""
        names = ["guess"]
        if batch > 1:
            names.append("batch")
        names += [need.name for need in needs]
        for name in names:
            if name in self.failures:
                return f"there is no reference to score against: {self.failures[name]}"
        return ""


class ReferenceWork:
    """Solves one problem's references: the guess, the members of a batch, and the needs.

    Failures are noted in `references`. With `least_error`, which is the least that a backend is
    expected to have, it does only what must precede the timing, and only as accurately as that
    error asks for. The other methods do the rest.
    """

    def __init__(
        self, problem: Problem, batch: int, needs: Sequence[Need[Any]], least_error: float = 0.0
    ) -> None:
        self._problem = problem
        # The needs with a fallback go last, since they are the least loss if time runs out.
        self._needs = sorted(dict.fromkeys(needs), key=lambda need: bool(need.fallback))
        sample = sample_of(problem)
        scored = sample.problem if sample else problem
        self._members = [scored, *other_members(scored, batch)]
        enough = least_error / BETTER_BY
        solve = partial(cached_at_guess, identify=False, enough=enough)
        try:
            with with_goal(f"on a sample of {len(sample.numbers)} experiments" if sample else ""):
                at_guess = solve(scored)
        except NoReferenceError as error:
            failures = {"guess": str(error)}
            self.references = References(surveyed(scored, scored.guess), failures=failures)
            return
        self.references = References(at_guess.survey, (at_guess,), sample=sample, enough=enough)
        try:
            with with_goal("at the members of a batch"):
                self.references.members += tuple(map(solve, self._members[1:]))
        except NoReferenceError as error:
            cause = f"for a member of the batch, within 10% of the guess, {error}"
            self.references.failures["batch"] = cause
        for need in self._needs:
            if least_error and need.can_wait:
                self.references.waiting.add(need.name)
            else:
                self._solve(need)

    def solve_waiting(self) -> None:
        """Solves the needs that have been left for later."""
        for need in self._needs:
            if need.name in self.references.waiting:
                self._solve(need)
                self.references.waiting.remove(need.name)

    @with_goal("at its full accuracy")
    def tighten(self) -> None:
        """Solves all that is coarse again."""
        references = self.references
        if not references.enough:
            return
        members = zip(self._members, references.members, strict=False)
        references.members = tuple(tightened(problem, right) for problem, right in members)
        for need in self._needs:
            if need.tighten and need.name in references.solved:
                references.solved[need.name] = need.tighten(self._problem, references.get(need))
        references.enough = 0.0

    def _solve(self, need: Need[Any]) -> None:
        references = self.references
        try:
            references.solved[need.name] = need.solve(self._problem, references.members[0])
        except NoReferenceError as error:
            if need.fallback:
                note = f"{need.fallback}. The reference could go no further: {error}."
                references.notes.append(note)
            else:
                references.failures[need.name] = str(error)


def tightened(problem: Problem, right: AtGuess) -> AtGuess:
    """Returns the reference at the same point with its full accuracy, if that can be had."""
    if not right.enough:
        return right
    p = None if np.array_equal(right.parameters, problem.guess) else right.parameters
    try:
        return cached_at_guess(problem, p, identify=False)
    except NoReferenceError:  # the coarse one stands, with its own stated error
        return right
