"""The rows that compete for each line of a problem's answer. docs/method.md gives the rules."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from odearena.report.evidence import DEFAULT_TARGET, Evidence, Row, distinct, grouped, having
from odearena.report.ranking import accurate_enough, at_target, fastest_first
from odearena.stats.ratios import Timing, introduce
from odearena.store.columns import MEASURES

CALLS_IN_A_FIT = 50  # assumed where no fit was measured
ONCE = "once_s"  # the time of one fit from cold


class Field(NamedTuple):
    """Rows that are accurate enough, one for each backend."""

    rows: list[Row]
    bar: str  # what they had to meet
    time: str = "median_s"  # by which they compete

    @property
    def entrants(self) -> list[Row]:
        """The fastest first. Of the backends on our compiled path, only the fastest enters."""
        baseline = fastest_first(having(self.rows, is_baseline=True), self.time)[:1]
        return fastest_first([*baseline, *having(self.rows, is_baseline=False)], self.time)


class Rivals:
    """Of one problem on one setup."""

    def __init__(self, rows: list[Row], target: float | None) -> None:
        rivals = having(rows, apart=False) or rows
        self.rows, self.dtype = rows, "float64" if having(rivals, dtype="float64") else "float32"
        self.batches = sorted(distinct(rivals := having(rivals, dtype=self.dtype), "batch"))
        self.plain = having(rivals, batch=self.batches[0])
        self.measure = next(each for each in MEASURES if having(self.plain, measure=each))
        self.main = _field(self.plain, self.measure, target)
        largest = having(rivals, batch=self.batches[-1]) if len(self.batches) > 1 else []
        self.wide = _field(largest, self.measure, None)
        self.training = _field(self.plain, "train", None)
        self.has_fits = bool(having(self.plain, measure="fit"))
        self.colds = {
            row["backend"]: row
            for row in having(self.plain, measure="gradient", cold=True)
            if row["first_call_s"]
        }
        self.many = _field(self.plain, "fit", None) if self.has_fits else self._of_gradients()
        if self.training.rows and not self.has_fits:  # what was measured needs no estimate
            self.many = Field([], "")
        self.once = Field([*map(self._from_cold, self.many.rows)], self.many.bar, ONCE)
        introduce(row["timings"][ONCE] for row in self.once.rows)

    @property
    def subject(self) -> str:
        """What the main field's rows are the times of."""
        return "training step" if self.measure == "train" else self.measure

    def _of_gradients(self) -> Field:
        rows = [
            row
            for row in having(self.main.rows, measure="gradient")
            if row["backend"] in self.colds
        ]
        scaled = [row | {"median_s": CALLS_IN_A_FIT * row["median_s"]} for row in rows]
        return self.main._replace(rows=scaled)

    def _from_cold(self, row: Row) -> Row:
        """Each set of processes that has both of its parts is one observation."""
        cold = self.colds.get(row["backend"])

        def cost(gradients_first: float, first: float, warm: float) -> float:
            if not self.has_fits:
                return gradients_first + (CALLS_IN_A_FIT - 1) * warm
            # A fit's own first call came after the gradient's, which had paid for a part of it.
            return max(first, gradients_first + warm)

        starts = {o.details.get("set"): o.first_call_s for o in cold["outcomes"]} if cold else {}
        samples = {
            name: [cost(starts.get(name) or 0, each.first_call_s or 0, median(each.samples))]
            for each in row["outcomes"]
            if (name := each.details.get("set")) and (name in starts or not cold)
        }
        if samples:
            by_process = [seconds for (seconds,) in samples.values()]
        else:  # the row took no turns, so no process of it belongs with one of the gradient's
            gradients_first = cold["first_call_s"] if cold else 0
            by_process = [
                cost(gradients_first, row["first_call_s"], warm)
                for warm in row["timings"]["median_s"].by_process
            ]
        seconds = median(by_process)
        timing = Timing(seconds, by_process, samples)
        return row | {ONCE: seconds, "timings": row["timings"] | {ONCE: timing}}


def rivals_in(evidence: Evidence) -> Iterator[Rivals]:
    for family in grouped(having(evidence.rows, is_script=False), "family"):
        for one in grouped(family, "problem"):
            yield from (Rivals(rows, evidence.target) for rows in grouped(one, "setup"))


def _field(rows: list[Row], measure: str, target: float | None) -> Field:
    asked, unmet = having(rows, measure=measure), ""
    if measure == "gradient" and (target or len(distinct(asked, "tol")) > 1):
        target = target or DEFAULT_TARGET
        if reached := having(at_target(asked, target), status="ok"):
            return Field(reached, f"that reach an error of {target:g}")
        unmet = f", since none reaches an error of {target:g}"
    # A fit by a wrong gradient may end well by luck.
    wrong = having(rows, measure="gradient", status="inaccurate")
    barred = {(row["backend"], row["tol"]) for row in wrong}
    ok = [row for row in having(asked, status="ok") if (row["backend"], row["tol"]) not in barred]
    if not ok:
        return Field([], "")
    ok = accurate_enough(grouped(ok, "tol", "search")[0])
    return Field(ok, f"that are right at tol {ok[0]['tol']:g}{unmet}")
