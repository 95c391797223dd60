"""`odearena track`: measures a commit against earlier ones, and adds the records to a history."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import InputError
from odearena.base.files import write_atomically
from odearena.base.terminal import tell
from odearena.gate import checkout
from odearena.gate.comparison import Fallback, Workspace, workspace
from odearena.gate.history.branch import latest, on_branch
from odearena.gate.history.chain import RECENT
from odearena.gate.history.commits import TrackedCommits
from odearena.gate.history.timeline import History
from odearena.gate.judge import Judge
from odearena.gate.options import GateOptions
from odearena.gate.recording import as_record
from odearena.gate.rounds import Goal
from odearena.gate.rules import CHECKS, Rules
from odearena.gate.summary import as_markdown
from odearena.gate.verdict import LEVEL, Judgement, RowVerdict
from odearena.gate.version import Version
from odearena.stats.noise import FEWEST_PAIRS
from odearena.store.measurement import RowKey
from odearena.store.record import Purpose, Record, add_record, read_records

_MOST_CHECKS = 2  # the most direct comparisons that one job adds to settle what the chain cannot
_SEARCHED_COMMITS = 200  # the number of latest commits among which it looks for those


class TrackOptions(NamedTuple):
    """The arguments that only `track` has."""

    folder: Path
    head: str
    release: str | None
    release_every: int


def track(options: GateOptions, tracking: TrackOptions, rules: Rules) -> Judgement:
    """Makes the comparisons that docs/history.md lists, and records each of them.

    The result is the judgement against the last commit that was recorded.
    """
    root = checkout.repository()
    checkout.require_whole_past(root)
    head = options.version("head", root, tracking.head, "--head")
    release = None
    if tracking.release:
        release = options.version("base", root, tracking.release, "--release")
    _make_records_folder(tracking.folder)
    records, skipped = read_records(tracking.folder)

    ancestors = [commit.id for commit in checkout.log(root, str(head.commit))]  # the head is first
    if release and release.commit not in ancestors:
        merge_base = f"git merge-base {tracking.release} {tracking.head}"
        raise InputError(
            f"--release {tracking.release}: it does not lead to {head}; name the commit where "
            f"they part, as `{merge_base}` does"
        )
    recorded = {record.head.id for record in records}
    recorded_ancestors = [commit for commit in ancestors[1:] if commit in recorded]

    def version_of(commit: str, side: str = "base") -> Version:
        return options.version(side, root, commit, "a recorded commit")

    previous = version_of(recorded_ancestors[0]) if recorded_ancestors else None
    first = version_of(recorded_ancestors[-1]) if recorded_ancestors else None
    if release is None or release.commit == head.commit:
        release = first

    with workspace(options, rules) as work:
        # A file that the release lacks must be the same one each time, or the release would move.
        recorder = _Recorder(work, root, tracking.folder, Fallback(first or head))
        work.ready(head)  # a head that cannot be built is an error, while a base is only a warning
        judgement = recorder.extend_chain([base for base in (previous, release) if base], head)
        if release and _commits_since_release(records, release) + 1 >= tracking.release_every:
            recorder.compare(release, head, "release")

        searched = latest(on_branch([*records, *recorder.records]), _SEARCHED_COMMITS)
        tracked = TrackedCommits(searched, rules, History())
        recent = [head.commit, *recorded_ancestors[:RECENT]]
        pairs = [
            (old, new) for old, new in tracked.urgent_first if new in recent and old in ancestors
        ]
        for old, new in pairs[:_MOST_CHECKS]:
            later = head if new == head.commit else version_of(new, "head")
            recorder.compare(version_of(old), later, "check", tracked.unresolved[old, new])

        warnings = [*(f"Skipped {cause}" for cause in skipped), *recorder.warnings]
        judgement.notes.extend(recorder.notes)
        judgement.warnings.extend(dict.fromkeys(warnings))
        write_atomically(work.out / "summary.md", as_markdown(judgement, options.fail_on))
    return judgement


def _make_records_folder(folder: Path) -> None:
    """Fails now on a folder that cannot be used, and not after minutes of measuring."""
    try:
        (folder / "records").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot hold a history: {error.strerror}") from None


def _commits_since_release(records: list[Record], release: Version) -> int:
    """The number of commits that were recorded since the release was last measured."""
    heads: set[str] = set()
    for record in records:
        heads.add(record.head.id)
        if record.purpose == "release" or record.head.id == release.commit:
            heads.clear()
    return len(heads)


@dataclass
class _Recorder:
    """Makes and records the comparisons of one job, and collects what its summary should say."""

    work: Workspace
    root: Path
    folder: Path
    release_fallback: Fallback
    tried_bases: set[str | None] = field(default_factory=set)
    records: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def extend_chain(self, bases: list[Version], head: Version) -> Judgement:
        """Compares the head with the first base that can be measured, or else starts a chain."""
        for base in bases:
            if judgement := self.compare(base, head, "chain"):
                return judgement
        alone = self._record(replace(head, side="base"), head, "chain", Goal(is_head_alone=True))
        note = f"A chain starts at {head}, so it was measured alone."
        return Judgement(alone.rows, [], alone.comparable, [note], added=alone.added)

    def compare(
        self, base: Version, head: Version, purpose: Purpose, rows: set[RowKey] | None = None
    ) -> Judgement | None:
        """Records one comparison. It gives None if the base was tried already, or is unusable.

        That is only a warning, since a commit that no longer builds must not stop every later job.
        """
        if base.commit in self.tried_bases and purpose != "check":
            return None
        self.tried_bases.add(base.commit)
        try:
            judgement = self._record(base, head, purpose, Goal(_imprecise_checks, rows))
        except InputError as error:
            self.warnings.append(f"There is no comparison with {base}: {error}")
            return None
        if purpose == "release":
            self._note_regressions(f"Against the release, {base}", judgement)
        elif purpose == "check":
            self._note_regressions(f"From {base} to {head}", judgement)
        return judgement

    def _note_regressions(self, span: str, judgement: Judgement) -> None:
        regressed = [row for row in judgement.rows if row.verdict == "regressed"]
        self.notes.append(f"{span}, {len(regressed)} row(s) have regressed.")
        for row in regressed:
            failures = "; ".join(map(str, row.failures("regressed")))
            self.notes.append(f"{row.row_key}: {failures}")

    def _record(self, base: Version, head: Version, purpose: Purpose, goal: Goal) -> Judgement:
        fallback = self.release_fallback if purpose == "release" else None
        comparison = self.work.compare(base, head, goal, fallback)
        base_commit = None if goal.is_head_alone else base.commit
        record = as_record(comparison, purpose, self.root, base_commit, str(head.commit))
        path = add_record(self.folder, record)
        tell(f"recorded in {path}")
        self.records.append(record)
        return comparison.judgement


def _imprecise_checks(judge: Judge, row: RowVerdict) -> list[str]:
    """The checks for which a change in either direction is neither shown nor ruled out.

    The gate's own goal stops sooner for a faster time than for a slower one, which would tilt a
    chain of comparisons.
    """
    names = [finding.check for finding in row.inconclusive if finding.check.endswith("memory")]
    for finding in row.findings.values():
        if not (finding.gated and finding.interval):
            continue
        check = CHECKS[finding.check]
        estimate = judge.estimate(check, row.row_key)
        limit = math.log(judge.time_limit(check, row.row_key))
        size = abs(estimate.mean)
        # A large step must be measured well too, since creep is sought net of it.
        has_enough_rounds = min(row.processes) >= FEWEST_PAIRS
        is_shown = size > limit and estimate.p_value < judge.risk and has_enough_rounds
        if not is_shown and size + estimate.margin(LEVEL) > limit:
            names.append(finding.check)
    return names
