"""The verdicts on one check, on one row and on a whole comparison."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

from odearena.gate.differences import Difference
from odearena.gate.rules import CHECKS, Check
from odearena.stats.noise import WIDE_LEVEL, RatioEstimate
from odearena.store.measurement import RowKey

Verdict = Literal["regressed", "accepted", "improved", "inconclusive", "new", "unchanged"]
# A row gets the first of these that any of its checks has.
ORDER: tuple[Verdict, ...] = get_args(Verdict)
LEVEL = WIDE_LEVEL  # of every interval that the gate shows


@dataclass(frozen=True)
class Finding:
    """The result of one check on one row."""

    check: str
    verdict: Verdict
    base: str  # the base's value, as it is shown
    head: str
    ratio: float | None = None  # of head over base
    interval: tuple[float, float] | None = None  # only a time has one
    note: str = ""
    gated: bool = True  # one that is not gated is only shown

    @property
    def change(self) -> str:
        """The ratio and its interval, as in "×1.25 [1.10, 1.42]"."""
        if self.ratio is None:
            return ""
        if self.interval is None:
            return f"×{_factor(self.ratio)}"
        low, high = self.interval
        return f"×{_factor(self.ratio)} [{_factor(low)}, {_factor(high)}]"

    def __str__(self) -> str:
        text = f"{self.check} {self.verdict}: {self.base} → {self.head}"
        if self.change:
            text += f", {self.change}"
        if self.note:
            text += f" ({self.note})"
        return text


@dataclass(frozen=True)
class RowVerdict:
    """The findings of all checks on one row."""

    row_key: RowKey
    findings: dict[str, Finding]  # by the name of the check
    processes: tuple[int, int]  # the number on the base, and on the head

    @property
    def verdict(self) -> Verdict:
        verdicts = [finding.verdict for finding in self.notable]
        return min(verdicts, key=ORDER.index, default="unchanged")

    @property
    def notable(self) -> list[Finding]:
        """The gated findings that are anything but unchanged."""
        return [
            finding
            for finding in self.findings.values()
            if finding.gated and finding.verdict != "unchanged"
        ]

    @property
    def inconclusive(self) -> list[Finding]:
        return [finding for finding in self.notable if finding.verdict == "inconclusive"]

    def failures(self, fail_on: str) -> list[Finding]:
        """The findings that fail the gate, for that value of --fail-on."""
        if fail_on == "never":
            return []
        return [finding for finding in self.notable if finding.verdict in ("regressed", fail_on)]


@dataclass(frozen=True)
class Judgement:
    """The result of a whole comparison."""

    rows: list[RowVerdict]
    differences: list[Difference]
    comparable: bool  # whether any row has an answer on either side
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)  # the flags that odearena set for the backends

    def passed(self, fail_on: str) -> bool:
        return self.comparable and not any(row.failures(fail_on) for row in self.rows)

    @property
    def counts(self) -> dict[Verdict, int]:
        """The number of rows with each verdict that occurs."""
        counts = Counter(row.verdict for row in self.rows)
        return {verdict: counts[verdict] for verdict in ORDER if counts[verdict]}

    @property
    def unresolved(self) -> int:
        """The number of rows that have not regressed but have an inconclusive check."""
        return sum(1 for row in self.rows if row.inconclusive and row.verdict != "regressed")

    def could_miss(self, check: str) -> float | None:
        """The largest ratio of that time which is neither reported nor ruled out in some row.

        It is None if no row's time was gated.
        """
        bounds = []
        for row in self.rows:
            finding = row.findings.get(check)
            if finding and finding.gated and finding.interval:
                is_reported = finding.verdict in ("regressed", "accepted")
                bounds.append(1.0 if is_reported else max(1.0, finding.interval[1]))
        return max(bounds, default=None)

    def headline(self, fail_on: str) -> str:
        """The first line of a summary: the result, the counts and what could have been missed."""
        if not self.comparable:
            return "Failed: no row could be measured and scored in either run"
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self.counts.items())
        hidden = [
            row for row in self.rows if row.inconclusive and row.verdict in ("accepted", "improved")
        ]
        if hidden:
            counts += f"; {len(hidden)} of the accepted or improved with an inconclusive check"
        result = "Passed" if self.passed(fail_on) else "Failed"
        return f"{result}: {counts}. {self._what_could_be_missed()}"

    def _what_could_be_missed(self) -> str:
        rows = {0: "No row is", 1: "1 row is"}.get(self.unresolved, f"{self.unresolved} rows are")
        warm = self.could_miss("warm")
        if warm is None:
            return f"{rows} unresolved. No warm time was gated, so any slowdown could be missed."
        cold = self.could_miss("cold") or 1
        if warm == 1 and cold == 1:
            return f"{rows} unresolved, and no other slowdown could have been missed."
        slowdown = _growth(warm)
        if cold > 1:
            slowdown += f", or {_growth(cold)} in a first call,"
        return f"{rows} unresolved, and a slowdown of up to {slowdown} could have been missed."


def time_verdict(estimate: RatioEstimate, limit: float, risk: float) -> Verdict:
    """A time has changed if it is beyond both its threshold `limit` and the noise at `risk`."""
    is_beyond_limit = not 1 / limit <= estimate.ratio <= limit
    if is_beyond_limit and estimate.p_value < risk:
        return "regressed" if estimate.ratio > 1 else "improved"
    _, upper_end = estimate.interval(LEVEL)
    return "unchanged" if upper_end <= limit else "inconclusive"


def exact_finding(check: Check, limit: float, old: float, new: float, negligible: float) -> Finding:
    """Judges what does not vary with the machine's load: an error, a count or memory.

    No value counts as smaller than `negligible`.
    """
    before = max(old, negligible)
    after = max(new, negligible)
    verdict: Verdict = "unchanged"
    if abs(after - before) > check.slack and max(after, before) > limit * min(after, before):
        verdict = "regressed" if after > before else "improved"
    if before == after:  # which may both be 0
        ratio = 1.0
    elif before == 0:
        ratio = math.inf
    else:
        ratio = after / before
    return Finding(check.name, verdict, check.show(old), check.show(new), ratio)


def status_verdict(old: str, new: str) -> Verdict:
    """Judges a change of status. All statuses without an answer share the lowest rank."""
    if old == new:
        return "unchanged"
    if (old, new) == ("unscored", "inaccurate"):  # it may have been just as wrong before
        return "inconclusive"
    ranks = {"ok": 0, "inaccurate": 1, "unscored": 2}
    old_rank = ranks.get(old, len(ranks))
    new_rank = ranks.get(new, len(ranks))
    if old_rank != new_rank:
        return "regressed" if new_rank > old_rank else "improved"
    return "regressed" if new == "failed" and old != "unavailable" else "inconclusive"


def severity(finding: Finding) -> tuple[bool, int, float]:
    """A key that sorts the worst first: a lost answer, then lost accuracy, then by the ratio."""
    if finding.check not in CHECKS:  # the status
        kind = 0
    elif CHECKS[finding.check].group == "error":
        kind = 1
    else:
        kind = 2
    size = abs(math.log(finding.ratio)) if finding.ratio else math.inf
    return finding.verdict == "improved", kind, -size


def _growth(ratio: float) -> str:
    return f"{math.ceil(100 * (ratio - 1))}%"


def _factor(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 10 else f"{value:.3g}"
