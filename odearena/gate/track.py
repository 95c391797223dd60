"""`odearena track`: measures a commit against earlier ones, and adds the records to a history."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import InputError
from odearena.base.files import write_atomically
from odearena.base.privacy import redacted
from odearena.base.terminal import tell
from odearena.gate import checkout, definitions
from odearena.gate.comparison import Comparison, GateOptions, Loan, Workspace, workspace
from odearena.gate.differences import facts_of
from odearena.gate.history.chain import RECENT
from odearena.gate.history.commits import MOST_LISTED, Tracked, latest, on_branch
from odearena.gate.history.timeline import History
from odearena.gate.judge import (
    LEVEL,
    THRESHOLD_OFF,
    Judge,
    by_row_key,
    reference_error,
    value_of,
    values_of,
)
from odearena.gate.rounds import Goal
from odearena.gate.rules import CHECKS, Rules
from odearena.gate.summary import as_markdown
from odearena.gate.verdict import Judgement, RowVerdict
from odearena.gate.version import Version
from odearena.stats.noise import FEWEST_PAIRS
from odearena.store.measurement import MEASURED, Measurement, RowKey
from odearena.store.record import (
    Commit,
    Purpose,
    Reading,
    Record,
    RecordedRow,
    add_record,
    read_records,
)
from odearena.store.run import Run

_MOST_CHECKS = 2  # further comparisons in one job
_SEARCHED = 200  # commits, for a rise that wants one
_KEPT_FACTS = ("version", "flag", "problem")
_LONGEST_TEXT = 200


class TrackOptions(NamedTuple):
    folder: Path
    head: str
    release: str | None
    release_every: int


def track(args: GateOptions, own: TrackOptions, rules: Rules) -> Judgement:
    """Gives the judgement against the last commit that was recorded."""
    checkout.require_whole_past(root := checkout.repository())
    head = args.version("head", root, own.head, "--head")
    named = own.release and args.version("base", root, own.release, "--release")
    try:  # now, and not after minutes of measuring
        (own.folder / "records").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{own.folder}: cannot hold a history: {error.strerror}") from None
    records, skipped = read_records(own.folder)
    recorded = {each.head.id for each in records}
    ancestors = [each.id for each in checkout.log(root, str(head.commit))]  # with itself
    earlier = [each for each in ancestors[1:] if each in recorded]
    if named and named.commit not in ancestors:
        advice = (
            f"name the commit where they part, as `git merge-base {own.release} {own.head}` does"
        )
        raise InputError(f"--release {own.release}: it does not lead to {head}; {advice}")

    def version(commit: str, side: str = "base") -> Version:
        return args.version(side, root, commit, "a recorded commit")

    first = version(earlier[-1]) if earlier else None
    release = named if named and named.commit != head.commit else first
    # A file that the release lacks must be the same one each time, or the release would move.
    job = _Job(root, own.folder, Loan(first or head))
    job.warnings += [f"Skipped {each}" for each in skipped]
    with workspace(args, rules) as job.work:
        job.work.ready(head)
        bases = [*map(version, earlier[:1]), *filter(None, [release])]
        judgement = job.against_first(bases, head)
        if release and _commits_since_release(records, release) + 1 >= own.release_every:
            job.against(release, head, "release")
        so_far = latest(on_branch([*records, *job.records]), _SEARCHED)
        recent, known = [head.commit, *earlier[:RECENT]], set(ancestors)
        found = Tracked(so_far, rules, History())
        pairs = [(old, new) for old, new in found.urgent_first if new in recent and old in known]
        for old, new in pairs[:_MOST_CHECKS]:
            later = head if new == head.commit else version(new, "head")
            job.against(version(old), later, "check", found.doubts[old, new])
        judgement.notes.extend(job.notes)
        judgement.warnings.extend(dict.fromkeys(job.warnings))
        write_atomically(job.work.out / "summary.md", as_markdown(judgement, args.fail_on))
    return judgement


def _commits_since_release(records: list[Record], release: Version) -> int:
    heads: set[str] = set()
    for record in records:
        heads.add(record.head.id)
        if record.purpose == "release" or record.head.id == release.commit:
            heads.clear()
    return len(heads)


@dataclass
class _Job:
    root: Path
    folder: Path
    loan: Loan  # to the release
    work: Workspace = field(init=False)
    tried: set[str | None] = field(default_factory=set)  # as a base
    records: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def against_first(self, bases: list[Version], head: Version) -> Judgement:
        """The first of them that can be measured. With none, a chain starts at the head."""
        for base in bases:
            if found := self.against(base, head, "chain"):
                return found
        found = self._measured(replace(head, side="base"), head, "chain", Goal(is_head_alone=True))
        note = f"A chain starts at {head}, so it was measured alone."
        return Judgement(found.rows, [], found.comparable, [note], added=found.added)

    def against(
        self, base: Version, head: Version, purpose: Purpose, rows: set[RowKey] | None = None
    ) -> Judgement | None:
        """A commit that no longer builds must not stop every later job."""
        if base.commit in self.tried and purpose != "check":
            return None
        self.tried.add(base.commit)
        try:
            judgement = self._measured(base, head, purpose, Goal(_unmeasured, rows))
        except InputError as error:
            self.warnings.append(f"There is no comparison with {base}: {error}")
            return None
        if purpose != "chain":
            slower = [row for row in judgement.rows if row.verdict == "regressed"]
            span = (
                f"Against the release, {base}" if purpose == "release" else f"From {base} to {head}"
            )
            self.notes.append(f"{span}, {len(slower)} row(s) have regressed.")
            for row in slower:
                self.notes.append(
                    f"{row.row_key}: {'; '.join(map(str, row.failures('regressed')))}"
                )
        return judgement

    def _measured(self, base: Version, head: Version, purpose: Purpose, goal: Goal) -> Judgement:
        found = self.work.compare(base, head, goal, self.loan if purpose == "release" else None)
        commits = checkout.log(self.root, f"{base.commit}..{head.commit}")
        machine = facts_of(found.head)["hardware"]
        record = Record(
            purpose,
            datetime.now(UTC).isoformat(timespec="milliseconds"),
            f"{machine.get('processor')}, {machine.get('cores')} cores",
            found.judge.risk,
            None if goal.is_head_alone else self._commit(base, found.base),
            self._commit(head, found.head),
            [(each.id, _shortened(each.subject)) for each in commits[:MOST_LISTED]],
            len(commits),
            dict(zip((row.row_key for row in found.judgement.rows), _rows(found), strict=True)),
            found.judgement.added,
        )
        tell(f"recorded in {add_record(self.folder, record)}")
        self.records.append(record)
        return found.judgement

    def _commit(self, version: Version, run: Run) -> Commit:
        own, *_ = past = checkout.log(self.root, str(version.commit))
        facts = {kind: each for kind, each in facts_of(run).items() if kind in _KEPT_FACTS}
        latest_time = max(each.time for each in past)
        return Commit(own.id, _shortened(own.subject), latest_time, len(past), facts)


def _shortened(text: str) -> str:
    return redacted(text)[:_LONGEST_TEXT]


def _unmeasured(judge: Judge, row: RowVerdict) -> list[str]:
    """The gate stops sooner for a faster time than for a slower one, which would tilt a chain."""
    found = [each.check for each in row.doubts if each.check.endswith("memory")]
    for each in row.findings.values():
        if each.gated and each.interval:
            estimate = judge.estimate(check := CHECKS[each.check], row.row_key)
            limit, size = math.log(judge.limit(check, row.row_key)), abs(estimate.mean)
            # A large step must be measured well too, since creep is sought net of it.
            is_shown = size > limit and estimate.p_value < judge.risk
            is_shown &= min(row.processes) >= FEWEST_PAIRS
            if not is_shown and size + estimate.margin(LEVEL) > limit:
                found.append(each.check)
    return found


def _rows(found: Comparison) -> Iterator[RecordedRow]:
    sides = by_row_key(found.base), by_row_key(found.head)
    for row in found.judgement.rows:
        base, head = (side.get(row.row_key) for side in sides)
        # A time whose threshold is off is still followed.
        comparable = [x for x in row.findings.values() if x.gated or x.note == THRESHOLD_OFF]
        times = [CHECKS[each.check] for each in comparable if each.interval]
        yield RecordedRow(
            _reading(base) if base else None,
            _reading(head) if head else Reading("gone"),
            {check.name: found.judge.estimate(check, row.row_key) for check in times},
            {x.check: x.verdict for x in comparable if not x.interval and x.verdict != "unchanged"},
            [each.check for each in row.findings.values() if each not in comparable],
            {
                x.name: found.judge.estimate(x, row.row_key, wary=False).standard_error
                for x in times
            },
        )


def _reading(row: Measurement) -> Reading:
    worst = row.worst
    reason = "" if worst.status == "ok" else _shortened(worst.reason)
    if worst.status not in MEASURED:
        return Reading(worst.status, reason=reason)
    values = {name: value_of(x, own) for name, x in CHECKS.items() if (own := values_of(x, row))}
    return Reading(worst.status, values, reference_error(row), definitions.signature(row), reason)
