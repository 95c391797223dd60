"""What a comparison finds."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

from odearena.gate.differences import Difference
from odearena.gate.rules import CHECKS
from odearena.store.measurement import RowKey

Verdict = Literal["regressed", "accepted", "improved", "inconclusive", "new", "unchanged"]
ORDER: tuple[Verdict, ...] = get_args(Verdict)


@dataclass(frozen=True)
class Finding:
    """One check of one row. `base` and `head` are as they are shown."""

    check: str
    verdict: Verdict
    base: str
    head: str
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    note: str = ""
    gated: bool = True  # if not, it is only shown

    @property
    def change(self) -> str:
        if self.ratio is None:
            return ""
        within = " [{}, {}]".format(*map(_factor, self.interval)) if self.interval else ""
        return f"×{_factor(self.ratio)}{within}"

    def __str__(self) -> str:
        what = ", ".join(filter(None, [f"{self.base} → {self.head}", self.change]))
        return f"{self.check} {self.verdict}: {what}" + f" ({self.note})" * bool(self.note)


@dataclass(frozen=True)
class RowVerdict:
    row_key: RowKey
    findings: dict[str, Finding]  # by check
    processes: tuple[int, int]

    @property
    def verdict(self) -> Verdict:
        return min((each.verdict for each in self.notable), key=ORDER.index, default="unchanged")

    @property
    def notable(self) -> list[Finding]:
        gated = (each for each in self.findings.values() if each.gated)
        return [each for each in gated if each.verdict != "unchanged"]

    @property
    def doubts(self) -> list[Finding]:
        return [each for each in self.notable if each.verdict == "inconclusive"]

    def failures(self, fail_on: str) -> list[Finding]:
        failing = {"regressed", fail_on} if fail_on != "never" else set()
        return [each for each in self.notable if each.verdict in failing]


@dataclass(frozen=True)
class Judgement:
    rows: list[RowVerdict]
    differences: list[Difference]
    comparable: bool  # some row has an answer on some side
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)  # flags that odearena set for the backends

    def passed(self, fail_on: str) -> bool:
        return self.comparable and not any(row.failures(fail_on) for row in self.rows)

    @property
    def counts(self) -> dict[Verdict, int]:
        found = Counter(row.verdict for row in self.rows)
        return {verdict: found[verdict] for verdict in ORDER if found[verdict]}

    def headline(self, fail_on: str) -> str:
        if not self.comparable:
            return "Failed: no row could be measured and scored in either run"
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self.counts.items())
        hidden = sum(
            row.verdict in ("accepted", "improved") and bool(row.doubts) for row in self.rows
        )
        if hidden:
            counts += f"; {hidden} of the accepted or improved with an inconclusive check"
        return f"{'Passed' if self.passed(fail_on) else 'Failed'}: {counts}. {self._sight()}"

    @property
    def unresolved(self) -> int:
        """The rows that have not regressed, and have a check in doubt."""
        return sum(bool(row.doubts) for row in self.rows if row.verdict != "regressed")

    def could_miss(self, check: str) -> float | None:
        """The largest ratio of a time that is neither reported nor ruled out, if any is gated."""
        found = (row.findings.get(check) for row in self.rows)
        gated = [each for each in found if each and each.gated and each.interval]
        quiet = [each for each in gated if each.verdict not in ("regressed", "accepted")]
        return max([1.0, *(e.interval[1] for e in quiet if e.interval)]) if gated else None

    def _sight(self) -> str:
        rows = {0: "No row is", 1: "1 row is"}.get(self.unresolved, f"{self.unresolved} rows are")
        if (warm := self.could_miss("warm")) is None:
            return f"{rows} unresolved. No warm time was gated, so any slowdown could be missed."
        cold = self.could_miss("cold") or 1
        first = f", or {_growth(cold)} in a first call," * (cold > 1)
        if warm == 1 and not first:
            return f"{rows} unresolved, and no other slowdown could have been missed."
        return (
            f"{rows} unresolved, and a slowdown of up to {_growth(warm)}{first} could have been "
            "missed."
        )


def severity(finding: Finding) -> tuple[bool, int, float]:
    """Sorts the worst first: a lost answer, then a lost accuracy, and then by the ratio."""
    check = CHECKS.get(finding.check)
    kind = 0 if check is None else 1 if check.group == "error" else 2
    size = abs(math.log(finding.ratio)) if finding.ratio else math.inf
    return finding.verdict == "improved", kind, -size


def _growth(ratio: float) -> str:
    return f"{math.ceil(100 * (ratio - 1))}%"


def _factor(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 10 else f"{value:.3g}"
