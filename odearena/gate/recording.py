"""Condenses one comparison of two commits into the record that `track` keeps of it."""

from datetime import UTC, datetime
from pathlib import Path

from odearena.base.privacy import redacted
from odearena.gate import checkout
from odearena.gate.comparison import Comparison
from odearena.gate.definitions import signature
from odearena.gate.differences import facts_of
from odearena.gate.history.commits import MOST_LISTED
from odearena.gate.judge import THRESHOLD_OFF, Judge
from odearena.gate.rules import CHECKS
from odearena.gate.values import by_row_key, process_values, reference_error, row_value
from odearena.gate.verdict import RowVerdict
from odearena.store.measurement import MEASURED, Measurement
from odearena.store.record import Commit, Purpose, Reading, Record, RecordedRow
from odearena.store.run import Run

_KEPT_FACTS = ("version", "flag", "problem")
_LONGEST_TEXT = 200


def as_record(
    comparison: Comparison, purpose: Purpose, root: Path, base: str | None, head: str
) -> Record:
    """The record of comparing two commits of the repository. `base` is None at a chain's start."""
    commits = checkout.log(root, f"{base}..{head}") if base else []
    hardware = facts_of(comparison.head)["hardware"]
    base_rows = by_row_key(comparison.base)
    head_rows = by_row_key(comparison.head)
    return Record(
        purpose=purpose,
        recorded=datetime.now(UTC).isoformat(timespec="milliseconds"),
        machine=f"{hardware.get('processor')}, {hardware.get('cores')} cores",
        risk=comparison.judge.risk,
        base=_commit(root, base, comparison.base) if base else None,
        head=_commit(root, head, comparison.head),
        commits=[(commit.id, _shortened(commit.subject)) for commit in commits[:MOST_LISTED]],
        count=len(commits),
        rows={
            row.row_key: _recorded_row(
                comparison.judge, row, base_rows.get(row.row_key), head_rows.get(row.row_key)
            )
            for row in comparison.judgement.rows
        },
        added=comparison.judgement.added,
    )


def _commit(root: Path, commit_id: str, run: Run) -> Commit:
    ancestry = checkout.log(root, commit_id)  # the commit itself is first
    return Commit(
        id=commit_id,
        subject=_shortened(ancestry[0].subject),
        time=max(ancestor.time for ancestor in ancestry),
        depth=len(ancestry),
        facts={kind: facts for kind, facts in facts_of(run).items() if kind in _KEPT_FACTS},
    )


def _recorded_row(
    judge: Judge, row: RowVerdict, base: Measurement | None, head: Measurement | None
) -> RecordedRow:
    ratios = {}
    usual_errors = {}
    verdicts: dict[str, str] = {}
    ungated = []
    for name, finding in row.findings.items():
        # A check whose threshold is off is still followed.
        if not finding.gated and finding.note != THRESHOLD_OFF:
            ungated.append(name)
        elif finding.interval:
            ratios[name] = judge.estimate(CHECKS[name], row.row_key)
            usual = judge.estimate(CHECKS[name], row.row_key, wary=False)
            usual_errors[name] = usual.standard_error
        elif finding.verdict != "unchanged":
            verdicts[name] = finding.verdict
    return RecordedRow(
        base=_reading(base) if base else None,
        head=_reading(head) if head else Reading("gone"),
        ratios=ratios,
        verdicts=verdicts,
        ungated=ungated,
        usual_errors=usual_errors,
    )


def _reading(row: Measurement) -> Reading:
    status = row.worst.status
    reason = "" if status == "ok" else _shortened(row.worst.reason)
    if status not in MEASURED:
        return Reading(status, reason=reason)
    values = {}
    for check in CHECKS.values():
        if by_process := process_values(check, row):
            values[check.name] = row_value(check, by_process)
    return Reading(status, values, reference_error(row), signature(row), reason)


def _shortened(text: str) -> str:
    return redacted(text)[:_LONGEST_TEXT]
