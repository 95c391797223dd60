"""Makes a history of tracked commits from their records. docs/history.md describes the rules."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from odearena.base.progress import Counters
from odearena.gate.differences import Difference, differences_between
from odearena.gate.history.branch import in_order
from odearena.gate.history.chain import Chain, Link, connected
from odearena.gate.history.timeline import Change, History, Series, Snapshot, TrackedRatio
from odearena.gate.judge import MOST_ROUNDS, RISK
from odearena.gate.rules import CHECKS, Check, Rules, negligible_error
from odearena.gate.verdict import LEVEL, Finding, Verdict, exact_finding, status_verdict
from odearena.store.measurement import RowKey
from odearena.store.record import Commit, Reading, Record, RecordedRow

MOST_LISTED = 20  # the most commits that a record or a step lists
_TIMES = [check for check in CHECKS.values() if check.group == "time"]
_NOT_THE_CODE = "the earlier commit now shows it too, so the environment is the cause"


class _ComparedPair(NamedTuple):
    """A record of two commits, with their numbers in the history."""

    base: int
    head: int
    record: Record


class TrackedCommits:
    """Adds the records' commits to `history`, after the snapshots that it already has.

    Attributes:
        unresolved: The rows that a direct comparison of two commits would settle, by the hashes of
            those two.
    """

    def __init__(self, records: Sequence[Record], rules: Rules, history: History) -> None:
        self._history = history
        self._rules = rules
        sides = _sides_by_authority(records)
        ordered = in_order([commit for commit, _ in sides])
        self._commits = dict(enumerate(ordered, len(history.snapshots)))
        self._number_of = {commit.id: number for number, commit in self._commits.items()}
        self._record_of = {self._number_of[commit.id]: record for commit, record in sides}
        self._pairs = [
            _ComparedPair(self._number_of[record.base.id], self._number_of[record.head.id], record)
            for record in records
            if record.base
        ]
        self._direct = {(pair.base, pair.head): pair.record for pair in self._pairs}
        releases = [pair.base for pair in self._pairs if pair.record.purpose == "release"]
        self._release = releases[-1] if releases else None
        self.unresolved: dict[tuple[str, str], set[RowKey]] = {}
        self._urgent: set[tuple[str, str]] = set()

        self._add_snapshots()
        self._readings = self._readings_by_row(sides)
        with Counters() as counters:
            for done, (row_key, readings) in enumerate(self._readings.items()):
                counters.show("rows", done, len(self._readings), "following the rows")
                self._add_row(row_key, dict(sorted(readings.items())))

    @property
    def urgent_first(self) -> list[tuple[str, str]]:
        """The unresolved pairs. Those that only a noisy first call leaves open come last."""
        return sorted(self.unresolved, key=lambda pair: pair not in self._urgent)

    def _add_snapshots(self) -> None:
        for number, commit in self._commits.items():
            is_first = number - 1 not in self._commits
            changed = [] if is_first else self._changed_facts(number - 1, number)
            machine = self._record_of[number].machine
            snapshot = Snapshot(commit.date, commit.id, commit.subject, None, machine, changed)
            self._history.snapshots.append(snapshot)

    def _readings_by_row(
        self, sides: Sequence[tuple[Commit, Record]]
    ) -> dict[RowKey, dict[int, Reading]]:
        readings: dict[RowKey, dict[int, Reading]] = {}
        for commit, record in sides:
            for row_key, row in record.rows.items():
                reading = row.head if commit is record.head else row.base
                if reading:
                    readings.setdefault(row_key, {})[self._number_of[commit.id]] = reading
        return readings

    def _add_row(self, row_key: RowKey, readings: dict[int, Reading]) -> None:
        series = self._history.rows.setdefault(row_key, Series())
        for number, reading in readings.items():
            series.status[number] = reading.status
            for name in reading.values.keys() & CHECKS:
                series.values.setdefault(name, {})[number] = reading.values[name]

        steps = self._history.steps
        steps.extend(self._status_changes(row_key, readings))
        for check in CHECKS.values():
            with_value = {
                number: reading
                for number, reading in readings.items()
                if check.name in reading.values
            }
            if not with_value:
                continue
            if check.group == "time":
                steps.extend(self._time_changes(row_key, check, with_value, series))
            elif check.group == "memory":
                steps.extend(self._memory_changes(row_key, check))
            else:
                steps.extend(self._exact_changes(row_key, check, with_value))

    def _time_changes(
        self, row_key: RowKey, check: Check, readings: dict[int, Reading], series: Series
    ) -> Iterator[Change]:
        """Finds the time's steps and creep, and puts its curve into `series`."""
        typical = median(reading.values[check.name] for reading in readings.values())
        limit = self._rules.time_limit(check, row_key, typical)
        # The risk is shared out among all times, rows, commits and looks.
        risk = RISK / (len(_TIMES) * len(self._readings) * len(self._commits) * MOST_ROUNDS)
        # A commit that no link reaches is the origin of its own curve.
        ratios = series.ratios.setdefault(check.name, {})
        ratios |= {number: TrackedRatio(1.0, 1.0, 1.0, origin=number) for number in readings}

        for links in connected(list(self._links(row_key, check))):
            chain = Chain(links, limit, risk)
            origin = self._release if self._release in chain.commits else chain.commits[0]
            for number in chain.commits:
                estimate = chain.between(origin, number)
                ratios[number] = TrackedRatio(estimate.ratio, *estimate.interval(LEVEL), origin)
            yield from self._changes_in(chain, row_key, check, series)
            # Two neighbours were never compared with each other if their jobs overlapped.
            for since, at in pairwise(chain.commits):
                if abs(chain.between(since, at).mean) > math.log(limit):
                    self._leave_unresolved(since, at, row_key)
            if chain.suspect is not None:
                self._leave_unresolved(*chain.suspect, row_key, is_urgent=check.name == "warm")

        # The curve is in pieces if the row failed at some commits in between.
        for since, at in pairwise(readings):
            if ratios[since].origin != ratios[at].origin:
                self._leave_unresolved(since, at, row_key)

    def _links(self, row_key: RowKey, check: Check) -> Iterator[Link]:
        for pair in self._pairs_with(row_key):
            row = pair.record.rows[row_key]
            if estimate := row.ratios.get(check.name):
                usual_error = row.usual_errors.get(check.name, estimate.standard_error)
                yield Link(pair.base, pair.head, estimate, pair.record.risk, usual_error)

    def _changes_in(
        self, chain: Chain, row_key: RowKey, check: Check, series: Series
    ) -> Iterator[Change]:
        for since, at, estimate, is_creep in chain.shifts:
            verdict: Verdict = "improved" if estimate.ratio < 1 else "regressed"
            if verdict == "improved" and series.status[at] != "ok":
                continue  # a wrong answer wins nothing
            # It has no values, since seconds from two machines would not show the ratio.
            finding = Finding(check.name, verdict, "", "", estimate.ratio, estimate.interval(LEVEL))
            yield self._change(since, at, row_key, finding, is_creep=is_creep, took_turns=True)

    def _leave_unresolved(
        self, since: int, at: int, row_key: RowKey, *, is_urgent: bool = True
    ) -> None:
        """Asks for a direct comparison of the row at those two commits, unless there is one."""
        if self._direct_row(since, at, row_key):
            return
        pair = self._commits[since].id, self._commits[at].id
        self.unresolved.setdefault(pair, set()).add(row_key)
        if is_urgent:
            self._urgent.add(pair)

    def _status_changes(self, row_key: RowKey, readings: dict[int, Reading]) -> Iterator[Change]:
        for (since, old), (at, new) in pairwise(readings.items()):
            if old.status == new.status:
                continue
            verdict = _tracked_status_verdict(old.status, new.status)
            direct = self._direct_row(since, at, row_key)
            # Another machine may meet a time limit, and another definition may give another status.
            # So such a change counts only if a direct comparison shows it too.
            is_redefined = old.definition and new.definition and old.definition != new.definition
            if is_redefined or "timeout" in (old.status, new.status):
                self._leave_unresolved(since, at, row_key)
                if direct is None or direct.verdicts.get("status") != verdict:
                    continue
            if verdict not in ("regressed", "improved"):
                continue
            remarks = [new.reason]
            if direct and direct.base and direct.base.status == new.status:
                remarks.append(_NOT_THE_CODE)
            note = "; ".join(filter(None, remarks))
            finding = Finding("status", verdict, old.status, new.status, note=note)
            yield self._change(since, at, row_key, finding)

    def _exact_changes(
        self, row_key: RowKey, check: Check, readings: dict[int, Reading]
    ) -> Iterator[Change]:
        """Finds the steps and the creep of an error or a count.

        These hardly depend on the machine, so the values of two jobs can be compared too.
        """
        name = check.name
        limit = self._rules.limit(check, row_key)

        def judged(old: Reading, new: Reading) -> Finding:
            floor = max(old.reference_error, new.reference_error)
            negligible = negligible_error(check, row_key, floor)
            return exact_finding(check, limit, old.values[name], new.values[name], negligible)

        # Creep is counted from the commit with the lowest value since the last step.
        lowest = next(iter(readings))
        for (since, old), (at, new) in pairwise(readings.items()):
            is_comparable = old.definition == new.definition
            direct = self._direct_row(since, at, row_key)
            # The earlier commit, as the later one's job measured it again.
            remeasured = None
            if direct and direct.base and name in direct.base.values:
                remeasured = direct.base

            if old.values[name] == (remeasured or old).values[name] == new.values[name]:
                if lowest == since or not is_comparable:
                    lowest = at
                continue
            if (direct and name in direct.ungated) or not (remeasured or is_comparable):
                lowest = at
                continue

            finding = judged(remeasured or old, new)
            if remeasured and is_comparable and finding.verdict == "unchanged":
                # The code changed nothing, so any change between the jobs is the environment's.
                between_jobs = replace(judged(old, new), note=_NOT_THE_CODE)
                is_comparable = between_jobs.verdict == "unchanged"
                # If no version or flag has changed either, it is only the machine's rounding.
                if self._changed_facts(since, at):
                    finding = between_jobs

            if finding.verdict != "unchanged":
                yield self._change(since, at, row_key, finding)
            elif is_comparable:
                since_lowest = judged(readings[lowest], new)
                if since_lowest.verdict == "regressed":
                    yield self._change(lowest, at, row_key, since_lowest, is_creep=True)
                elif (since_lowest.ratio or 0) > 1:
                    continue  # it is still above its lowest value, so the creep may go on
            lowest = at

    def _memory_changes(self, row_key: RowKey, check: Check) -> Iterator[Change]:
        """Memory differs between machines, so only the two sides of one record are compared."""
        name = check.name
        limit = self._rules.limit(check, row_key)
        marked: set[int] = set()
        # Short spans go first, so that a change is put down to as few commits as possible.
        pairs = sorted(self._pairs_with(row_key), key=lambda pair: pair.head - pair.base)
        for base, head, record in pairs:
            row = record.rows[row_key]
            if row.verdicts.get(name) == "inconclusive" or name in row.ungated:
                continue
            if row.base is None or name not in row.base.values or name not in row.head.values:
                continue
            finding = exact_finding(check, limit, row.base.values[name], row.head.values[name], 0.0)
            span = range(base + 1, head + 1)
            if finding.verdict != "unchanged" and span and marked.isdisjoint(span):
                marked.update(span)
                is_creep = finding.verdict == "regressed" and len(span) > 1
                yield self._change(base, head, row_key, finding, is_creep=is_creep, took_turns=True)

    def _pairs_with(self, row_key: RowKey) -> list[_ComparedPair]:
        return [pair for pair in self._pairs if row_key in pair.record.rows]

    def _direct_row(self, since: int, at: int, row_key: RowKey) -> RecordedRow | None:
        """The row in the latest comparison of exactly those two commits, if there is one."""
        record = self._direct.get((since, at))
        return record.rows.get(row_key) if record else None

    def _changed_facts(self, since: int, at: int) -> list[Difference]:
        return differences_between(self._commits[since].facts, self._commits[at].facts)

    def _change(
        self,
        since: int,
        at: int,
        row_key: RowKey,
        finding: Finding,
        *,
        is_creep: bool = False,
        took_turns: bool = False,
    ) -> Change:
        """A change, with its commits and whatever else changed with it.

        If it `took_turns`, both sides had one job's environment. What changed in that between jobs
        is then no cause of it, and is left out.
        """
        record = self._direct.get((since, at))
        if took_turns and record and record.base:
            changed = differences_between(record.base.facts, record.head.facts)
        else:
            changed = self._changed_facts(since, at)
        subjects = self._subjects_between(since, at)
        length = max(self._commits[at].depth - self._commits[since].depth, len(subjects))
        listed = list(subjects.items())[:MOST_LISTED]
        return Change(since, at, row_key, finding, changed, listed, length, is_creep)

    def _subjects_between(self, since: int, at: int) -> dict[str, str]:
        """The subject of each known commit after `since` up to `at`, by hash, the latest first."""
        subjects = {}
        for number in range(at, since, -1):
            commit = self._commits[number]
            record = self._record_of[number]
            listed = record.commits if record.head.id == commit.id else []
            for commit_id, subject in listed or [(commit.id, commit.subject)]:
                if self._number_of.get(commit_id, number) < number:
                    break  # the record's base lies further back than the commit before this one
                subjects[commit_id] = subject
        return subjects


def _sides_by_authority(records: Sequence[Record]) -> list[tuple[Commit, Record]]:
    """Each side of each record, in such an order that the last for a commit is its best source.

    That is the commit's own job. One that had no job is known from the first record it is base of.
    """
    as_base = [(record.base, record) for record in reversed(records) if record.base]
    in_later_checks = [(record.head, record) for record in records if record.purpose != "chain"]
    in_own_job = [(record.head, record) for record in records if record.purpose == "chain"]
    return [*as_base, *in_later_checks, *in_own_job]


def _tracked_status_verdict(old: str, new: str) -> Verdict:
    """As the gate's verdict, but a record also has the status "gone", which is the worst."""
    if new == "gone":
        return "regressed"
    if old == "gone":
        return "improved"
    return status_verdict(old, new)
