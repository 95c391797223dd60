"""Gives each row of two runs a verdict. docs/gate.md describes the rules."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from odearena.gate.definitions import scoring_difference, timing_difference, training_difference
from odearena.gate.differences import commit_of, differences, machine_of
from odearena.gate.rules import CHECKS, Acceptance, Check, Rules, negligible_error
from odearena.gate.values import (
    by_row_key,
    predecessors,
    process_values,
    reference_error,
    row_value,
    target_error,
    time_samples,
)
from odearena.gate.verdict import (
    LEVEL,
    Finding,
    Judgement,
    RowVerdict,
    exact_finding,
    status_verdict,
    time_verdict,
)
from odearena.stats import noise
from odearena.store.measurement import MEASURED, Measurement, RowKey
from odearena.store.run import Run

# The largest chance that noise alone makes any time in a whole comparison seem to have grown.
RISK = 0.05
# The most rounds that `regress` gives a row. It looks at the verdicts after each of them.
MOST_ROUNDS = 20
# The number of rounds of `regress` that must all show more memory.
MEMORY_ROUNDS = 3

# These notes say why a check is shown but not gated.
THRESHOLD_OFF = "its threshold is off"
_MASKED = "the loop flag may hide a slowdown"
_ABOUT_MASKED = (
    "The runs have different releases of JAX, and the loop flag may hide a slowdown between them. "
    "Make both runs with --stock to gate their times."
)
_ONE_IS_TUNED = (
    "One run tuned its tolerances and the other had fixed ones, so their rows do not match. Give "
    "both the same --tol."
)


class Judge:
    """Compares the rows of two runs, as those runs are when it is made."""

    def __init__(self, base: Run, head: Run, rules: Rules) -> None:
        self._base_run = base
        self._head_run = head
        self._rules = rules
        self._base = by_row_key(base)
        self._head = by_row_key(head)
        self._base_predecessors = predecessors(self._base)
        self._head_predecessors = predecessors(self._head)
        self._took_turns = _took_turns(base, head)
        self._used_acceptances: list[Acceptance] = []

        # Bonferroni's rule shares the risk among two times in each row, at each look.
        tests = max(2 * sum(map(self._is_measured_on_both, self._base)), 1)
        looks = MOST_ROUNDS if self._took_turns else 1
        self.risk = RISK / tests / looks

    def judgement(self) -> Judgement:
        """The verdicts on all rows of either run, with the notes that a reader needs for them."""
        rows = [self.row(row_key) for row_key in self._base | self._head]
        stored_rows = [*self._base.values(), *self._head.values()]
        comparable = any(row.worst.status in MEASURED for row in stored_rows)
        warnings = []
        if comparable and not any(map(self._is_measured_on_both, self._base)):
            warnings.append("No row has an answer on both sides, so no time was compared.")
        if _is_tuned(self._base) != _is_tuned(self._head):
            warnings.append(_ONE_IS_TUNED)
        added_flags = [*self._base_run.added_flags(), *self._head_run.added_flags()]
        return Judgement(
            rows,
            differences(self._base_run, self._head_run),
            comparable,
            notes=[*self._notes_on_ungated(rows), *self._notes_on_idle_rules(rows)],
            warnings=warnings,
            added=list(dict.fromkeys(added_flags)),
        )

    def row(self, row_key: RowKey) -> RowVerdict:
        """The verdict on one row, which at least one of the runs has."""
        base = self._base.get(row_key)
        head = self._head.get(row_key)
        findings = [self._status_finding(base, head)]
        if base and head and self._is_measured_on_both(row_key):
            findings += self._value_findings(base, head)
        by_check = {finding.check: self._with_acceptance(finding, row_key) for finding in findings}
        base_processes = len(base.outcomes) if base else 0
        head_processes = len(head.outcomes) if head else 0
        return RowVerdict(row_key, by_check, (base_processes, head_processes))

    def estimate(self, check: Check, row_key: RowKey, *, wary: bool = True) -> noise.RatioEstimate:
        """Estimates the ratio of a time that both sides have. `noise.paired` explains `wary`."""
        base = self._base[row_key]
        head = self._head[row_key]
        if self._took_turns:
            base_samples = time_samples(check, base.outcomes)
            head_samples = time_samples(check, head.outcomes)
            pairs = list(map(noise.Pair, base_samples, head_samples))
            is_first_call = check.name == "cold"
            priors = (row.noise_of_one_sample(is_first_call=is_first_call) for row in (base, head))
            return noise.paired(pairs, wary=wary, one_sample=max(priors))
        old = process_values(check, base)
        new = process_values(check, head)
        if old == new:  # one measurement was given twice
            return noise.RatioEstimate(0.0, 0.0, math.inf)
        return noise.unpaired(noise.LogTimes.of(old), noise.LogTimes.of(new))

    def rounds_of(self, check: Check, row_key: RowKey) -> int:
        """The number of processes in which both sides have the check's value."""
        return min(len(process_values(check, rows[row_key])) for rows in (self._base, self._head))

    def time_limit(self, check: Check, row_key: RowKey) -> float:
        """The threshold of a time that both sides have, as a ratio."""
        typical = float(np.median(process_values(check, self._base[row_key])))
        return self._rules.time_limit(check, row_key, typical)

    def _notes_on_ungated(self, rows: list[RowVerdict]) -> Iterator[str]:
        shared = [row_key for row_key in self._base if row_key in self._head]
        if not all(map(self._is_on_same_machine, shared)):
            yield "The machines differ, so times are shown but not gated."
        scored_differently = []
        timed_differently = []
        for row_key in shared:
            if reason := scoring_difference(self._base[row_key], self._head[row_key]):
                scored_differently.append(reason)
            elif reason := timing_difference(self._base[row_key], self._head[row_key]):
                timed_differently.append(reason)
        if scored_differently:
            yield _about_redefined(scored_differently, "they are")
        if timed_differently:
            yield _about_redefined(timed_differently, "their times are")
        if any(finding.note == _MASKED for row in rows for finding in row.findings.values()):
            yield _ABOUT_MASKED

    def _notes_on_idle_rules(self, rows: list[RowVerdict]) -> Iterator[str]:
        for acceptance in self._rules.acceptances:
            if acceptance not in self._used_acceptances:
                yield f"{acceptance.place} accepted nothing; remove it if it has served."
        for threshold in self._rules.thresholds:
            if not any(threshold.matches(row.row_key) for row in rows):
                yield f"{threshold.place} matches no row."

    def _is_measured_on_both(self, row_key: RowKey) -> bool:
        rows = [self._base.get(row_key), self._head.get(row_key)]
        return all(row and row.worst.status in MEASURED for row in rows)

    def _is_on_same_machine(self, row_key: RowKey) -> bool:
        base_machine = machine_of(self._base_run, self._base[row_key])
        return base_machine == machine_of(self._head_run, self._head[row_key])

    def _status_finding(self, base: Measurement | None, head: Measurement | None) -> Finding:
        if base is None:
            assert head is not None
            return Finding("status", "new", "absent", head.worst.status, note=head.worst.reason)
        if head is None:
            return Finding("status", "regressed", base.worst.status, "gone")
        old = base.worst.status
        new = head.worst.status
        finding = Finding("status", status_verdict(old, new), old, new, note=head.worst.reason)
        if old == new and old in ("unsupported", "dropped"):
            return finding
        if doubt := self._doubt_about_status(finding, base, head):
            note = "; ".join(filter(None, [doubt, finding.note]))
            finding = replace(finding, verdict="inconclusive", note=note)
        if old not in MEASURED:
            return _against_no_answer(finding, base)
        return finding

    def _doubt_about_status(self, finding: Finding, base: Measurement, head: Measurement) -> str:
        """Says why the two statuses settle nothing. It is empty if their verdict stands."""
        if reason := scoring_difference(base, head):
            return f"not gated, since it is defined differently: {reason}"
        if "dropped" in (finding.base, finding.head):
            return "a race dropped it on one side; name the backends with -b"
        if finding.head != "timeout" or finding.verdict != "regressed":
            return ""
        if reason := timing_difference(base, head):
            return f"timed differently: {reason}"
        # A timeout is a time too, so it may be noise where the base was itself near the limit.
        share = max(outcome.details.get("share_of_time_limit", 0) for outcome in base.outcomes)
        if not self._is_on_same_machine(base.row_key):
            was_near_limit = share > 0.1
        else:
            was_near_limit = self._took_turns and share > 0.75
        return f"the base took {share:.0%} of the limit" if was_near_limit else ""

    def _value_findings(self, base: Measurement, head: Measurement) -> Iterator[Finding]:
        """A finding for each time, error, count and memory that both rows have."""
        for check in CHECKS.values():
            old = process_values(check, base)
            new = process_values(check, head)
            if not old or not new:
                continue
            if check.name == "call_memory" and self._is_of_jax(head):
                continue  # a stored run may hold this figure, which is too low for JAX
            if check.group == "time":
                finding = self._time_finding(check, head, old, new)
            else:
                finding = self._exact_finding(check, base, head, old, new)
            if reason := self._why_not_gated(finding, base, head):
                finding = replace(finding, gated=False, note=reason)
            yield finding

    def _time_finding(
        self, check: Check, head: Measurement, old: list[float], new: list[float]
    ) -> Finding:
        estimate = self.estimate(check, head.row_key)
        verdict = time_verdict(estimate, self.time_limit(check, head.row_key), self.risk)
        if verdict == "improved" and head.worst.status != "ok":  # a wrong answer wins nothing
            verdict = "unchanged"
        return Finding(
            check.name,
            verdict,
            check.show(row_value(check, old)),
            check.show(row_value(check, new)),
            estimate.ratio,
            estimate.interval(LEVEL),
        )

    def _exact_finding(
        self, check: Check, base: Measurement, head: Measurement, old: list[float], new: list[float]
    ) -> Finding:
        limit = self._rules.limit(check, base.row_key)
        floor = max(reference_error(base), reference_error(head), target_error(base))
        negligible = negligible_error(check, base.row_key, floor)
        finding = exact_finding(
            check, limit, row_value(check, old), row_value(check, new), negligible
        )
        needs_more_rounds = self._took_turns and min(len(old), len(new)) < MEMORY_ROUNDS
        if check.group == "memory" and finding.verdict == "regressed" and needs_more_rounds:
            return replace(finding, verdict="inconclusive", note="in too few rounds so far")
        return finding

    def _why_not_gated(self, finding: Finding, base: Measurement, head: Measurement) -> str:
        """Says why a finding is only shown. It is empty if the finding counts."""
        check = CHECKS[finding.check]
        row_key = base.row_key
        is_time = check.group == "time"
        if reason := scoring_difference(base, head):
            return f"defined differently: {reason}"
        if check.group in ("time", "memory") and (reason := timing_difference(base, head)):
            return f"defined differently: {reason}"
        if check.name == "held_out_loss" and (reason := training_difference(base, head)):
            return reason
        has_same_start = self._base_predecessors[row_key] == self._head_predecessors[row_key]
        if check.name in ("cold", "peak_memory") and not has_same_start:
            return "different rows came before it"
        if (is_time or check.name == "peak_memory") and not self._is_on_same_hardware(base, head):
            return "on other hardware"
        if is_time and finding.verdict != "regressed" and self._is_masked(base, head):
            return _MASKED
        if self._rules.limit(check, row_key) == math.inf:
            return THRESHOLD_OFF
        return ""

    def _is_on_same_hardware(self, base: Measurement, head: Measurement) -> bool:
        same_device = base.worst.values.get("device_name") == head.worst.values.get("device_name")
        return same_device and self._is_on_same_machine(base.row_key)

    def _is_of_jax(self, row: Measurement) -> bool:
        backend = self._head_run.about["backends"].get(row.row_key.backend, {})
        return bool(backend.get("framework") == "jax")

    def _is_masked(self, base: Measurement, head: Measurement) -> bool:
        """Whether the loop flag may hide what another release of JAX does to the row."""
        base_release = self._base_run.about["versions"].get("jaxlib")
        head_release = self._head_run.about["versions"].get("jaxlib")
        if base_release == head_release:
            return False
        added = [*self._base_run.added_flags([base]), *self._head_run.added_flags([head])]
        return any(flag.startswith("XLA_FLAGS") for flag in added)

    def _with_acceptance(self, finding: Finding, row_key: RowKey) -> Finding:
        """Marks the finding as accepted if one of the user's rules covers it.

        An inconclusive time is accepted only if it seems to have passed its threshold, and even the
        upper end of its interval is within what the rule allows.
        """
        if not finding.gated or finding.verdict not in ("regressed", "inconclusive"):
            return finding
        ratio = finding.ratio
        if finding.verdict == "inconclusive" and finding.interval:
            if (ratio or 0) <= self._rules.limit(CHECKS[finding.check], row_key):
                return finding
            ratio = finding.interval[1]
        rule = self._rules.acceptance(finding.check, row_key, ratio, commit_of(self._base_run))
        if rule is None:
            return finding
        self._used_acceptances.append(rule)
        return replace(finding, verdict="accepted", note=rule.reason)


def _is_tuned(rows: dict[RowKey, Measurement]) -> bool:
    return any(row.is_tuned for row in rows.values())


def _took_turns(base: Run, head: Run) -> bool:
    """Whether the runs are the two sides of one comparison."""
    base_side = base.about.get("regress") or {}
    head_side = head.about.get("regress") or {}
    return bool(base_side) and base_side.get("id") == head_side.get("id")


def _against_no_answer(finding: Finding, base: Measurement) -> Finding:
    """A base without an answer says nothing good of the head, unless it only ran out of time."""
    verdict = finding.verdict
    if verdict == "unchanged" or (verdict == "improved" and finding.base != "timeout"):
        verdict = "inconclusive"
    causes = [f"no time was compared, since the base is {finding.base}: {base.worst.reason}"]
    if finding.note and finding.note != base.worst.reason:
        causes.append(f"the head is {finding.head}: {finding.note}")
    return replace(finding, verdict=verdict, note="; ".join(causes))


def _about_redefined(reasons: list[str], what_is: str) -> str:
    distinct = "; ".join(dict.fromkeys(reasons))
    return (
        f"The runs define {len(reasons)} row(s) differently ({distinct}), so {what_is} shown but "
        "not gated."
    )
