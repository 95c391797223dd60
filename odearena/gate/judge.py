"""From two runs to a verdict on each row. docs/gate.md gives the rules."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from odearena.gate import definitions
from odearena.gate.differences import commit_of, differences, machine_of
from odearena.gate.rules import CHECKS, Acceptance, Check, Rules, negligible_error
from odearena.gate.verdict import Finding, Judgement, RowVerdict, Verdict
from odearena.stats import noise
from odearena.store.measurement import MEASURED, Measurement, Outcome, RowKey
from odearena.store.run import Run

RISK = 0.05  # at most, that noise alone makes any time of a whole comparison seem to have grown
LEVEL = noise.WIDE_LEVEL
MOST_ROUNDS = 20  # of `regress`, which looks at the verdicts after each
MEMORY_ROUNDS = 3  # of `regress`, that must all show more memory
THRESHOLD_OFF = "its threshold is off"
_MASKED = "the loop flag may hide a slowdown"
_ABOUT_MASKED = (
    "The runs have different releases of JAX, and the loop flag may hide a slowdown between them. "
    "Make both runs with --stock to gate their times."
)


class Judge:
    def __init__(self, base: Run, head: Run, rules: Rules) -> None:
        self._runs, self._rules = (base, head), rules
        self._base, self._head = (by_row_key(run) for run in self._runs)
        sides = [run.about.get("regress") or {} for run in self._runs]
        self._paired = bool(sides[0]) and sides[0].get("id") == sides[1].get("id")
        self._before = [predecessors(rows) for rows in (self._base, self._head)]
        # Bonferroni's share for each test: two times in each row, at each look.
        both = [row for row in self._base if self._measured(row)]
        self.risk = RISK / max(2 * len(both), 1) / (MOST_ROUNDS if self._paired else 1)
        self._used: list[Acceptance] = []

    def judgement(self) -> Judgement:
        rows = [self.row(row_key) for row_key in self._base | self._head]
        stored = [*self._base.values(), *self._head.values()]
        comparable = any(each.worst.status in MEASURED for each in stored)
        unused = [rule for rule in self._rules.acceptances if rule not in self._used]
        idle = [
            rule
            for rule in self._rules.thresholds
            if not any(rule.matches(row.row_key) for row in rows)
        ]
        moved = not all(map(self._same_machine, self._base.keys() & self._head.keys()))
        notes = ["The machines differ, so times are shown but not gated."] if moved else []
        notes += self._redefined()
        if any(each.note == _MASKED for row in rows for each in row.findings.values()):
            notes.append(_ABOUT_MASKED)
        notes += [f"{rule.place} accepted nothing; remove it if it has served." for rule in unused]
        notes += [f"{rule.place} matches no row." for rule in idle]
        apart = comparable and not any(map(self._measured, self._base))
        warnings = ["No row has an answer on both sides, so no time was compared."] * apart
        added = [flag for run in self._runs for flag in run.added_flags()]
        changed = differences(*self._runs)
        return Judgement(rows, changed, comparable, notes, warnings, [*dict.fromkeys(added)])

    def row(self, row_key: RowKey) -> RowVerdict:
        base, head = self._base.get(row_key), self._head.get(row_key)
        if base and head and not definitions.is_judged_alike(base, head):
            base, head = map(definitions.without_closer_look, (base, head))
        if base and head and not definitions.is_scored_alike(base, head):
            base, head = definitions.at_guess(base), definitions.at_guess(head)
        findings = [self._status(base, head)]
        if base and head and self._measured(row_key):
            findings += self._values(base, head)
        counts = [len(each.outcomes) if each else 0 for each in (base, head)]
        settled = {each.check: self._with_acceptance(each, row_key) for each in findings}
        return RowVerdict(row_key, settled, (counts[0], counts[1]))

    def _redefined(self) -> list[str]:
        both = [(self._base[key], self._head[key]) for key in self._base if key in self._head]
        timed = [found for pair in both if (found := definitions.difference(*pair))]
        scored = sum(not definitions.is_scored_alike(*pair) for pair in both)
        notes = [
            f"The runs define {len(timed)} row(s) differently ({'; '.join(dict.fromkeys(timed))}), "
            "so their times are shown but not gated."
        ] * bool(timed) + [
            f"The runs score {scored} row(s) differently, so their statuses and errors are "
            "compared at the guess alone, by the limit that both know."
        ] * bool(scored)
        if judged := sum(not definitions.is_judged_alike(*pair) for pair in both):
            notes.append(
                f"{judged} row(s) fail a closer look that only one side's release takes, so their "
                "statuses are compared without it."
            )
        return notes

    def _measured(self, row_key: RowKey) -> bool:
        found = (rows.get(row_key) for rows in (self._base, self._head))
        return all(each and each.worst.status in MEASURED for each in found)

    def _same_machine(self, row_key: RowKey) -> bool:
        base, head = self._runs
        return machine_of(base, self._base[row_key]) == machine_of(head, self._head[row_key])

    def _status(self, base: Measurement | None, head: Measurement | None) -> Finding:
        if base is None:
            assert head is not None
            return Finding("status", "new", "absent", head.worst.status, note=head.worst.reason)
        if head is None:
            return Finding("status", "regressed", base.worst.status, "gone")
        old, new = base.worst.status, head.worst.status
        verdict, note = status_verdict(old, new), head.worst.reason
        # A timeout is a time too. Where the base was near the limit itself, it may be noise.
        share = max(each.details.get("share_of_time_limit", 0) for each in base.outcomes)
        moved = not self._same_machine(base.row_key)
        near = share > (0.1 if moved else 0.75 if self._paired else math.inf)
        if new == "timeout" and verdict == "regressed" and near:
            verdict, note = "inconclusive", f"the base took {share:.0%} of the limit; {note}"
        # Fewer cores or more points take longer, and only one side may have met a point.
        by_time = "timeout" in (old, new) and (
            definitions.difference(base, head) or not definitions.is_scored_alike(base, head)
        )
        is_elsewhere = new == "failed" and "failed_at" in head.worst.details
        by_point = is_elsewhere and definitions.timed_as(base)[1] == 1
        if verdict == "regressed" and old in MEASURED and (by_time or by_point):
            verdict, note = "inconclusive", f"the runs define the row differently; {note}"
        if old in MEASURED or old == new == "unsupported":
            return Finding("status", verdict, old, new, note=note)
        # A base that gave no answer says nothing of the head, unless it only ran out of time.
        if verdict == "unchanged" or (verdict == "improved" and old != "timeout"):
            verdict = "inconclusive"
        causes = [f"no time was compared, since the base is {old}: {base.worst.reason}"]
        if note and note != base.worst.reason:
            causes.append(f"the head is {new}: {note}")
        return Finding("status", verdict, old, new, note="; ".join(causes))

    def _values(self, base: Measurement, head: Measurement) -> Iterator[Finding]:
        row_key = base.row_key
        devices = [each.worst.values.get("device_name") for each in (base, head)]
        same_hardware = self._same_machine(row_key) and devices[0] == devices[1]
        # What a process has done before a row decides the row's first call and its peak memory.
        same_start = self._before[0][row_key] == self._before[1][row_key]
        redefined = definitions.difference(base, head)
        is_masked = self._is_masked(base, head)
        for check in CHECKS.values():
            old, new = values_of(check, base), values_of(check, head)
            if not old or not new or (check.name == "call_memory" and self._is_of_jax(head)):
                continue
            limit = self._rules.limit(check, row_key)
            if check.group == "time":
                finding = self._time(check, head, old, new)
            else:
                least = negligible(check, base, head)
                finding = exact(check, limit, value_of(check, old), value_of(check, new), least)
            unconfirmed = self._paired and min(len(old), len(new)) < MEMORY_ROUNDS
            if check.group == "memory" and finding.verdict == "regressed" and unconfirmed:
                finding = replace(finding, verdict="inconclusive", note="in too few rounds so far")
            if redefined and check.group in ("time", "memory"):
                finding = replace(finding, gated=False, note=f"defined differently: {redefined}")
            elif check.name == "held_out_loss" and (why := definitions.other_training(base, head)):
                finding = replace(finding, gated=False, note=why)
            elif check.name == "rate_evaluations" and self._is_recounted(base, head):
                finding = replace(finding, gated=False, note="an earlier release miscounted in JAX")
            elif check.name in ("cold", "peak_memory") and not same_start:
                finding = replace(finding, gated=False, note="different rows came before it")
            elif (check.group == "time" or check.name == "peak_memory") and not same_hardware:
                finding = replace(finding, gated=False, note="on other hardware")
            elif check.group == "time" and finding.verdict != "regressed" and is_masked:
                finding = replace(finding, gated=False, note=_MASKED)
            elif limit == math.inf:
                finding = replace(finding, gated=False, note=THRESHOLD_OFF)
            yield finding

    def _is_of_jax(self, row: Measurement) -> bool:
        backend = self._runs[1].about["backends"].get(row.row_key.backend, {})
        return bool(backend.get("framework") == "jax")

    def _is_recounted(self, base: Measurement, head: Measurement) -> bool:
        return definitions.counting(base) != definitions.counting(head) and self._is_of_jax(head)

    def _is_masked(self, base: Measurement, head: Measurement) -> bool:
        """Whether the loop flag may hide what another release of JAX does to the row."""
        releases = {run.about["versions"].get("jaxlib") for run in self._runs}
        added = [*self._runs[0].added_flags([base]), *self._runs[1].added_flags([head])]
        return len(releases) > 1 and any(flag.startswith("XLA_FLAGS") for flag in added)

    def estimate(self, check: Check, row_key: RowKey, *, wary: bool = True) -> noise.Estimate:
        """Of a time that both sides have."""
        sides = self._base[row_key], self._head[row_key]
        if not self._paired:
            old, new = (values_of(check, each) for each in sides)
            if old == new:  # one measurement, given twice
                return noise.Estimate(0.0, 0.0, math.inf)
            return noise.unpaired(noise.LogTimes.of(old), noise.LogTimes.of(new))
        pairs = zip(*(_samples(check, each.outcomes) for each in sides), strict=False)
        return noise.paired([noise.Pair(*pair) for pair in pairs], wary=wary)

    def limit(self, check: Check, row_key: RowKey) -> float:
        """The same time's threshold, as a ratio."""
        typical = float(np.median(values_of(check, self._base[row_key])))
        return self._rules.time_limit(check, row_key, typical)

    def _time(self, check: Check, head: Measurement, old: list[float], new: list[float]) -> Finding:
        estimate = self.estimate(check, head.row_key)
        verdict = time_verdict(estimate, self.limit(check, head.row_key), self.risk)
        if verdict == "improved" and head.worst.status != "ok":  # a wrong answer wins nothing
            verdict = "unchanged"
        shown = check.show(value_of(check, old)), check.show(value_of(check, new))
        return Finding(check.name, verdict, *shown, estimate.ratio, estimate.interval(LEVEL))

    def _with_acceptance(self, finding: Finding, row: RowKey) -> Finding:
        """What is in doubt is accepted only if it seems to have grown, and surely not too far."""
        ratio, commit = finding.ratio, commit_of(self._runs[0])
        if finding.verdict == "inconclusive" and finding.interval:
            if (ratio or 0) <= self._rules.limit(CHECKS[finding.check], row):
                return finding
            ratio = finding.interval[1]
        wanting = finding.gated and finding.verdict in ("regressed", "inconclusive")
        if wanting and (rule := self._rules.acceptance(finding.check, row, ratio, commit)):
            self._used.append(rule)
            return replace(finding, verdict="accepted", note=rule.reason)
        return finding


def by_row_key(run: Run) -> dict[RowKey, Measurement]:
    return {each.row_key: each for each in run.measurements.values()}


def values_of(check: Check, measurement: Measurement) -> list[float]:
    """One for each process that has it."""
    outcomes = [each for each in measurement.outcomes if each.status in MEASURED]
    if check.group == "time":
        return [float(np.median(samples)) for samples in _samples(check, outcomes)]
    found = (each.values.get(check.column) for each in outcomes)
    return [value for value in found if isinstance(value, int | float)]


def time_verdict(estimate: noise.Estimate, limit: float, risk: float) -> Verdict:
    if estimate.p_value < risk and not 1 / limit <= estimate.ratio <= limit:
        return "regressed" if estimate.ratio > 1 else "improved"
    return "unchanged" if estimate.interval(LEVEL)[1] <= limit else "inconclusive"


def value_of(check: Check, values: list[float]) -> float:
    """Memory has some noise, all of it upwards. Of errors and counts, the worst process speaks."""
    if check.group == "time":
        return float(np.median(values))
    return min(values) if check.group == "memory" else max(values)


def reference_error(row: Measurement) -> float:
    return float(row.worst.values.get("error_floor") or 0)


def negligible(check: Check, *rows: Measurement) -> float:
    return negligible_error(check, rows[0].row_key, max(map(reference_error, rows)))


def exact(check: Check, limit: float, old: float, new: float, least: float) -> Finding:
    """For what does not vary with the machine's load: an error, a count or memory."""
    before, after = max(old, least), max(new, least)
    verdict: Verdict = "unchanged"
    if abs(after - before) > check.slack and max(after, before) > limit * min(after, before):
        verdict = "regressed" if after > before else "improved"
    ratio = after / before if before else math.inf if after else 1.0
    return Finding(check.name, verdict, check.show(old), check.show(new), ratio)


def status_verdict(old: str, new: str) -> Verdict:
    if old == new:
        return "unchanged"
    if (old, new) == ("unscored", "inaccurate"):  # it may have been as wrong before
        return "inconclusive"
    places = {"ok": 0, "inaccurate": 1, "unscored": 2}
    before, after = (places.get(status, 3) for status in (old, new))
    if before != after:
        return "regressed" if after > before else "improved"
    return "regressed" if new == "failed" and old != "unavailable" else "inconclusive"


def _samples(check: Check, outcomes: list[Outcome]) -> list[list[float]]:
    if check.name == "warm":
        return [each.samples for each in outcomes]
    cold = (each for each in outcomes if each.values.get("cold", True))
    return [[each.first_call_s] for each in cold if each.first_call_s]


def predecessors(rows: dict[RowKey, Measurement]) -> dict[RowKey, tuple[RowKey, ...]]:
    found: dict[RowKey, tuple[RowKey, ...]] = {}
    so_far: dict[tuple[object, ...], tuple[RowKey, ...]] = {}
    for row_key in rows:
        found[row_key] = so_far.get(row_key.process, ())
        so_far[row_key.process] = (*found[row_key], row_key)
    return found
