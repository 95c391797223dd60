"""A history of tracked commits, from their records."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from odearena.base.progress import Counters
from odearena.gate.differences import Difference, between
from odearena.gate.history.chain import Chain, Link, connected
from odearena.gate.history.timeline import History, Point, Ratio, Series, Step
from odearena.gate.judge import LEVEL, MOST_ROUNDS, RISK, exact, status_verdict
from odearena.gate.rules import CHECKS, Check, Rules, negligible_error
from odearena.gate.verdict import Finding
from odearena.store.measurement import RowKey
from odearena.store.record import Commit, Reading, Record, RecordedRow

MOST_LISTED = 20  # of the commits in a record or a step
_TIMES = [check for check in CHECKS.values() if check.group == "time"]
_NOT_THE_CODE = "the earlier commit now shows it too, so the environment is the cause"


def on_branch(records: Sequence[Record]) -> list[Record]:
    """Without those of commits that a forced push has dropped.

    Such a commit is missing from a later record that spans its place, or builds on one that is.
    """
    chained = [each for each in records if each.purpose == "chain"]
    heads: dict[int, set[str]] = {}  # so far, by their depth
    dropped: set[str] = set()
    for each in chained:
        if each.base and each.count <= len(each.commits):
            places = range(each.base.depth + 1, each.head.depth + 1)
            dropped |= {id for k in places for id in heads.get(k, ())} - dict(each.commits).keys()
        heads.setdefault(each.head.depth, set()).add(each.head.id)
    bases = {each.head.id: each.base.id for each in chained if each.base}
    known = chained[-1].head.id if chained else None  # the latest job's, and all that it builds on
    while known:
        dropped.discard(known)
        known = bases.pop(known, None)
    for each in sorted(chained, key=lambda each: each.head.depth):
        if each.head.id in bases and bases[each.head.id] in dropped:
            dropped.add(each.head.id)
    return [each for each in records if each.head.id not in dropped]


def latest(records: Sequence[Record], count: int) -> list[Record]:
    """The records of that many commits."""
    kept = {commit.id for commit in _in_order([each.head for each in records])[-count:]}
    return [each for each in records if each.head.id in kept]


def _in_order(commits: Sequence[Commit]) -> list[Commit]:
    """Of one commit that is given twice, the last."""
    once = {each.id: each for each in commits}
    return sorted(once.values(), key=lambda each: (each.time, each.depth, each.id))


class Tracked:
    """Adds the commits to `history`, after the points that it has."""

    def __init__(self, records: Sequence[Record], rules: Rules, history: History) -> None:
        self._history, self._rules = history, rules
        # A commit's own job has the last word on it. One without a job is known as a base.
        own = sorted(records, key=lambda each: each.purpose == "chain")
        bases = [(each.base, each) for each in reversed(records) if each.base]
        sides = [*bases, *((each.head, each) for each in own)]
        first = len(history.points)
        self._commits = dict(enumerate(_in_order([commit for commit, _ in sides]), first))
        self._number = {commit.id: k for k, commit in self._commits.items()}
        self._record = {self._number[commit.id]: record for commit, record in sides}
        self._pairs = [
            (self._number[r.base.id], self._number[r.head.id], r) for r in records if r.base
        ]
        self._direct = {(base, head): record for base, head, record in self._pairs}
        releases = [base for base, _, record in self._pairs if record.purpose == "release"]
        self._release = releases[-1] if releases else None
        # The rows that a comparison with an earlier commit would settle, by the ids of the two.
        self.doubts: dict[tuple[str, str], set[RowKey]] = {}
        self._urgent: set[tuple[str, str]] = set()

        for k, commit in self._commits.items():
            changed = self._changed(k - 1, k) if k > first else []
            machine = self._record[k].machine
            history.points.append(
                Point(commit.date, commit.id, commit.subject, None, machine, changed)
            )
        self._readings: dict[RowKey, dict[int, Reading]] = {}
        for commit, record in sides:
            for row_key, row in record.rows.items():
                if reading := row.head if commit is record.head else row.base:
                    self._readings.setdefault(row_key, {})[self._number[commit.id]] = reading
        with Counters() as counters:
            for done, (row_key, readings) in enumerate(self._readings.items()):
                counters.show("rows", done, len(self._readings), "following the rows")
                self._add_row(row_key, dict(sorted(readings.items())))

    @property
    def urgent_first(self) -> list[tuple[str, str]]:
        """The pairs in doubt. A first call is so noisy that most doubts about one are idle."""
        return sorted(self.doubts, key=lambda pair: pair not in self._urgent)

    def _add_row(self, row_key: RowKey, readings: dict[int, Reading]) -> None:
        series = self._history.rows.setdefault(row_key, Series())
        for k, reading in readings.items():
            series.status[k] = reading.status
            for name in reading.values.keys() & CHECKS:
                series.values.setdefault(name, {})[k] = reading.values[name]
        steps = self._history.steps
        steps += self._statuses(row_key, readings)
        for check in CHECKS.values():
            known = {k: each for k, each in readings.items() if check.name in each.values}
            if known and check.group == "time":
                steps += self._times(row_key, check, known, series)
            elif known and check.group == "memory":
                steps += self._memory(row_key, check)
            else:
                steps += self._exact(row_key, check, known)

    def _times(
        self, row_key: RowKey, check: Check, readings: dict[int, Reading], series: Series
    ) -> Iterator[Step]:
        links = [
            Link(base, head, own, record.risk, row.usual_errors.get(check.name, own.standard_error))
            for base, head, record, row in self._compared(row_key)
            if (own := row.ratios.get(check.name))
        ]
        typical = median(each.values[check.name] for each in readings.values())
        limit = self._rules.time_limit(check, row_key, typical)
        # The share of each time, commit and look.
        risk = RISK / (len(_TIMES) * len(self._readings) * len(self._commits) * MOST_ROUNDS)
        ratios = series.ratios.setdefault(check.name, {})
        ratios |= {k: Ratio(1.0, 1.0, 1.0, k) for k in readings}
        for group in connected(links) if links else ():
            chain = Chain(group, limit, risk)
            origin = self._release if self._release in chain.commits else chain.commits[0]
            for k in chain.commits:
                estimate = chain.between(origin, k)
                ratios[k] = Ratio(estimate.ratio, *estimate.interval(LEVEL), origin)
            for since, at, estimate, is_creep in chain.changes:
                is_faster = estimate.ratio < 1
                if is_faster and series.status[at] != "ok":  # a wrong answer wins nothing
                    continue
                # Seconds from two machines would not show the ratio.
                found = Finding(check.name, "improved" if is_faster else "regressed", "", "")
                found = replace(found, ratio=estimate.ratio, interval=estimate.interval(LEVEL))
                yield self._step(since, at, row_key, found, is_creep=is_creep, as_paired=True)
            for since, at in pairwise(chain.commits):  # as when their jobs overlapped
                if abs(chain.between(since, at).mean) > math.log(limit):
                    self._doubt(since, at, row_key)
            if chain.suspect is not None:
                self._doubt(*chain.suspect, row_key, is_urgent=check.name == "warm")
        for since, at in pairwise(readings):  # as when the row failed in between
            if ratios[since].origin != ratios[at].origin:
                self._doubt(since, at, row_key)

    def _doubt(self, since: int, at: int, row_key: RowKey, *, is_urgent: bool = True) -> None:
        if not self._row(since, at, row_key):
            pair = self._commits[since].id, self._commits[at].id
            self.doubts.setdefault(pair, set()).add(row_key)
            self._urgent.update([pair] * is_urgent)

    def _statuses(self, row_key: RowKey, readings: dict[int, Reading]) -> Iterator[Step]:
        for (since, old), (at, new) in pairwise(readings.items()):
            if old.status == new.status:
                continue
            row = self._row(since, at, row_key)
            verdict = status_verdict(old.status, new.status)
            if "gone" in (old.status, new.status):
                verdict = "regressed" if new.status == "gone" else "improved"
            # Another machine may meet a time limit, and another definition gives another status.
            is_alike = old.definition == new.definition or "" in (old.definition, new.definition)
            is_paired = "timeout" in (old.status, new.status) or not is_alike
            if is_paired:
                self._doubt(since, at, row_key)
            if verdict not in ("regressed", "improved") or (
                is_paired and not (row and row.verdicts.get("status") == verdict)
            ):
                continue
            is_shared = row and row.base and row.base.status == new.status
            note = "; ".join(filter(None, [new.reason, _NOT_THE_CODE * bool(is_shared)]))
            found = Finding("status", verdict, old.status, new.status, note=note)
            yield self._step(since, at, row_key, found)

    def _exact(self, row_key: RowKey, check: Check, readings: dict[int, Reading]) -> Iterator[Step]:
        """An error or a count hardly depends on the machine, so two jobs' can be compared too."""
        limit = self._rules.limit(check, row_key)

        def judged(old: Reading, new: Reading) -> Finding:
            least = negligible_error(check, row_key, max(old.reference_error, new.reference_error))
            return exact(check, limit, old.values[check.name], new.values[check.name], least)

        lowest = next(iter(readings), 0)  # since the last step
        for (since, old), (at, new) in pairwise(readings.items()):
            is_alike = old.definition == new.definition
            row = self._row(since, at, row_key)
            again = row.base if row and row.base and check.name in row.base.values else None
            if len({x.values[check.name] for x in (old, again or old, new)}) == 1:
                lowest = at if lowest == since or not is_alike else lowest
                continue
            if row and check.name in row.ungated:
                lowest = at
                continue
            found = judged(again or (old if is_alike else new), new)
            # With no version or flag changed, the difference is the machine's rounding.
            if again and is_alike and found.verdict == "unchanged":
                outside = replace(judged(old, new), note=_NOT_THE_CODE)
                is_alike = outside.verdict == "unchanged"
                found = outside if self._changed(since, at) else found
            if found.verdict != "unchanged":
                yield self._step(since, at, row_key, found)
            elif is_alike and (found := judged(readings[lowest], new)).verdict == "regressed":
                yield self._step(lowest, at, row_key, found, is_creep=True)
            elif is_alike and (found.ratio or 0) > 1:
                continue
            lowest = at

    def _memory(self, row_key: RowKey, check: Check) -> Iterator[Step]:
        """It differs between machines, so only the two sides of a record are compared."""
        marked: set[int] = set()
        limit = self._rules.limit(check, row_key)
        for base, head, _, row in sorted(self._compared(row_key), key=lambda x: x[1] - x[0]):
            span = range(base + 1, head + 1)
            if row.verdicts.get(check.name) == "inconclusive" or check.name in row.ungated:
                continue
            if row.base and check.name in row.base.values.keys() & row.head.values:
                old, new = row.base.values[check.name], row.head.values[check.name]
                found = exact(check, limit, old, new, 0.0)
                if found.verdict != "unchanged" and span and marked.isdisjoint(span):
                    marked.update(span)
                    is_creep = found.verdict == "regressed" and len(span) > 1
                    yield self._step(base, head, row_key, found, is_creep=is_creep, as_paired=True)

    def _compared(self, row_key: RowKey) -> Iterator[tuple[int, int, Record, RecordedRow]]:
        return (
            (b, h, each, each.rows[row_key]) for b, h, each in self._pairs if row_key in each.rows
        )

    def _row(self, since: int, at: int, row_key: RowKey) -> RecordedRow | None:
        return record.rows.get(row_key) if (record := self._direct.get((since, at))) else None

    def _changed(self, since: int, at: int) -> list[Difference]:
        return between(self._commits[since].facts, self._commits[at].facts)

    def _step(
        self,
        since: int,
        at: int,
        row_key: RowKey,
        finding: Finding,
        *,
        is_creep: bool = False,
        as_paired: bool = False,
    ) -> Step:
        """`as_paired`: what changed in the environment was on both sides, and so is not in it."""
        record, changed = self._direct.get((since, at)), self._changed(since, at)
        if as_paired and record and record.base:
            changed = between(record.base.facts, record.head.facts)
        commits: dict[str, str] = {}
        for k in range(at, since, -1):
            own, commit = self._record[k], self._commits[k]
            listed = own.commits if own.head.id == commit.id else []
            for id, subject in listed or [(commit.id, commit.subject)]:
                if self._number.get(id, k) < k:  # its base was not the commit before it
                    break
                commits[id] = subject
        count = max(self._commits[at].depth - self._commits[since].depth, len(commits))
        shown = [*commits.items()][:MOST_LISTED]
        return Step(since, at, row_key, finding, changed, shown, count, is_creep)
