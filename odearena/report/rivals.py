"""The rows that compete for each line of a problem's answer. docs/method.md gives the rules."""

from collections.abc import Iterator
from typing import NamedTuple

from odearena.report.evidence import Evidence, Row, distinct, grouped, having
from odearena.report.ranking import accurate_enough, at_target, fastest_first
from odearena.report.recommendation import CALLS_IN_A_FIT, DEFAULT_CALLS, Recommendation
from odearena.report.tables.cells import counted
from odearena.store.columns import DEFAULT_TARGETS, MEASURES
from odearena.store.measurement import MEASURED


class Field(NamedTuple):
    """Rows that are accurate enough, one for each backend.

    `target` is the error that they all reach. Without one, they share a tolerance.
    """

    rows: list[Row]
    target: float | None = None

    @property
    def libraries(self) -> list[Row]:
        """Those that a user can adopt. The baseline is a yardstick, and a network no solver."""
        return having(self.rows, is_baseline=False, kind="solver")

    @property
    def baseline(self) -> Row | None:
        return next(iter(fastest_first(having(self.rows, is_baseline=True))), None)


class Rivals:
    """The rows of one problem on one setup.

    Attributes:
        plain: Those in the first dtype and at the smallest batch, which the answer is about.
        measure: The one that the recommendation goes by.
        unfit: The libraries that are passed over, since their fit or training has gone wrong at
            their tolerance, and another's has not.
    """

    def __init__(self, rows: list[Row], target: float | None, calls: int | None = None) -> None:
        self.rows = rows
        rivals = having(rows, apart=False) or rows
        self.dtype = "float64" if having(rivals, dtype="float64") else "float32"
        rivals = having(rivals, dtype=self.dtype)
        self.batches = sorted(distinct(rivals, "batch"))
        self.plain = having(rivals, batch=self.batches[0])
        self.measure = next(each for each in MEASURES if having(self.plain, measure=each))
        self.main = _field(self.plain, self.measure, target)
        largest = having(rivals, batch=self.batches[-1]) if len(self.batches) > 1 else []
        self.wide = _field(largest, self.measure, None)
        self.training = _field(self.plain, "train", None)
        self.fits = _field(self.plain, "fit", None)

        libraries = self.main.libraries
        # A fit or a training takes the backend to points that its gradient was not scored at.
        has_sound_search = any(
            self._searches_of(row) and self._searches_well(row) for row in libraries
        )
        self.unfit = [row for row in libraries if has_sound_search and not self._searches_well(row)]
        barred = distinct(self.unfit, "backend")
        calls = calls or DEFAULT_CALLS
        if self.measure == "fit":
            calls = max(calls // CALLS_IN_A_FIT, 1)
        colds = having(self.plain, measure=self.measure, cold=True)
        self.recommendation = Recommendation(
            [row for row in libraries if row["backend"] not in barred],
            {row["backend"]: row for row in colds if row["first_call_s"]},
            calls,
        )

    @property
    def subject(self) -> str:
        """What the main field's rows are the times of."""
        return "training step" if self.measure == "train" else self.measure

    @property
    def work(self) -> str:
        """The work that the recommendation is for, as in "1,000 gradients in float32"."""
        work = counted(self.recommendation.calls, self.subject)
        if self.batches[0] > 1:
            work += f" of a batch of {self.batches[0]:,}"
        return f"{work} in float32" if self.dtype == "float32" else work

    def tolerance_for(self, row: Row) -> float:
        """The row's tolerance, or a tighter one if it, its fit or its training has needed that."""
        needed = [each["needed_tol"] for each in (row, *self._searches_of(row))]
        return float(min(filter(None, [row["tol"], *needed])))

    def _searches_of(self, row: Row) -> list[Row]:
        """The backend's fit and training at that row's tolerance, as far as they ran to an end."""
        return [
            each
            for each in having(self.plain, backend=row["backend"], tol=row["tol"])
            if each["measure"] in ("fit", "train") and each["status"] in (*MEASURED, "failed")
        ]

    def _searches_well(self, row: Row) -> bool:
        return all(each["status"] == "ok" and not each["loose"] for each in self._searches_of(row))


def rivals_in(evidence: Evidence) -> Iterator[Rivals]:
    for family in grouped(having(evidence.rows, is_script=False), "family"):
        for one in grouped(family, "problem"):
            for rows in grouped(one, "setup"):
                yield Rivals(rows, evidence.target, evidence.calls)


def _field(rows: list[Row], measure: str, target: float | None) -> Field:
    asked = having(rows, measure=measure)
    if not asked:
        return Field([])
    tuned = having(asked, is_tuned=True)
    if tuned and (measure != "gradient" or target in (None, tuned[0]["target_error"])):
        asked = having(tuned, accuracy=tuned[0]["accuracy"])
    elif measure == "gradient" and (target or len(distinct(asked, "tol")) > 1):
        target = target or DEFAULT_TARGETS[asked[0]["dtype"]]
        reached = having(at_target(asked, target), status="ok")
        if reached or tuned:
            return Field(reached, target)
    # A fit by a wrong gradient may end well by luck.
    wrong = having(rows, measure="gradient", status="inaccurate")
    barred = {(row["backend"], row["accuracy"]) for row in wrong if measure != "solve"}
    ok = having(asked, status="ok")
    ok = [row for row in ok if (row["backend"], row["accuracy"]) not in barred]
    if ok:
        ok = accurate_enough(grouped(ok, "accuracy", "search")[0])
    return Field(ok, asked[0]["target_error"] if tuned else None)
