"""`odearena bisect`: finds the first commit at which a row got worse."""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import InputError
from odearena.base.terminal import tell
from odearena.gate import checkout
from odearena.gate.checkout import LogEntry
from odearena.gate.comparison import Comparison, Fallback, Workspace
from odearena.gate.definitions import scoring_difference
from odearena.gate.judge import Judge
from odearena.gate.options import GateOptions
from odearena.gate.rounds import Goal, inconclusive_checks
from odearena.gate.rules import CHECKS
from odearena.gate.values import by_row_key
from odearena.gate.verdict import Finding, Judgement, RowVerdict, severity, status_verdict
from odearena.gate.version import Version
from odearena.store.measurement import MEASURED, RowKey


class _Precision(NamedTuple):
    """How well a commit is measured before it is called good or bad."""

    risk: float  # of putting it on the wrong side
    fewest_rounds: int


_USUAL = _Precision(risk=0.02, fewest_rounds=2)
_STRICT = _Precision(risk=0.002, fewest_rounds=4)  # for a commit that is measured again
_BROKEN_CODE = re.compile(r"(Syntax|Indentation|Tab|Import)Error\b")


class RowFinding(NamedTuple):
    """One check of one row, and what a comparison found for it."""

    row_key: RowKey
    finding: Finding

    @property
    def subject(self) -> tuple[RowKey, str]:
        return self.row_key, self.finding.check

    def __str__(self) -> str:
        return f"{self.row_key} {self.finding.check}"


@dataclass
class Culprit:
    """The first bad commit for some regressions."""

    commits: list[LogEntry]  # several if all but the last of them could not be measured
    before: str  # the last commit that is good
    findings: list[RowFinding]  # of the last of `commits` against `before`
    is_gradual: bool = False  # whether it only takes a gradual change across the threshold
    merge: str | None = None  # the merge that brought it to the branch


@dataclass
class Bisection:
    """The result of a whole search."""

    overall: Judgement  # of BAD against GOOD
    culprits: list[Culprit] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # the cause, by commit

    @property
    def is_exact(self) -> bool:
        """Whether there is a regression, and each has been traced to a single commit."""
        return bool(self.culprits) and all(len(culprit.commits) == 1 for culprit in self.culprits)


def line_between(root: Path, good: str, bad: str) -> list[LogEntry]:
    """The commits after `good` up to `bad`, the oldest first.

    It follows first parents wherever those lead to `good`.
    """
    entries = checkout.log(root, "--ancestry-path", f"{good}..{bad}")
    between = {entry.id: entry for entry in entries}
    line = []
    commit = between.get(bad)
    while commit:
        line.append(commit)
        parent = next(parent for parent in commit.parents if parent in between or parent == good)
        commit = between.get(parent)
    return line[::-1]


class Bisector:
    """Searches the commits between GOOD and BAD, by measuring each candidate against GOOD."""

    def __init__(self, options: GateOptions, root: Path, good: Version, bad: Version) -> None:
        self._options = options
        self._root = root
        self._good = good
        self._bad = bad
        self._line = line_between(root, str(good.commit), str(bad.commit))
        if not self._line:
            raise InputError(
                f"GOOD, {good}, is not an earlier commit of BAD, {bad}; name the older one first, "
                "and one that leads to the other"
            )

    def search(self, work: Workspace) -> Bisection:
        """Finds a culprit for each regression of BAD against GOOD, the worst one first."""
        self._work = work
        overall = work.compare(self._good, self._bad, Goal(inconclusive_checks)).judgement
        self._result = Bisection(overall)
        regressions = [
            RowFinding(row.row_key, finding)
            for row in overall.rows
            for finding in row.failures("regressed")
        ]
        regressions.sort(key=lambda regression: severity(regression.finding))
        while regressions:
            culprit = self._first_bad(str(self._good.commit), self._line, regressions)
            self._result.culprits.append(culprit)
            explained = {finding.subject for finding in culprit.findings}
            regressions = [other for other in regressions[1:] if other.subject not in explained]
        places = {commit.id: place for place, commit in enumerate(self._line)}
        self._result.culprits.sort(
            key=lambda culprit: places[culprit.merge or culprit.commits[-1].id]
        )
        return self._result

    def _first_bad(self, good: str, line: list[LogEntry], regressions: list[RowFinding]) -> Culprit:
        """The culprit for the first regression, with any others that the same commit explains."""
        sought = regressions[0]
        # By the place in the line, where -1 is `good`. None stands for a commit that was skipped.
        is_bad: dict[int, bool | None] = {-1: False, len(line) - 1: True}
        confirmed = set(is_bad)
        while True:
            low, high = self._narrow_down(good, line, sought, is_bad)
            before = line[low].id if low >= 0 else good
            own_change = self._own_change(before, line[high].id, regressions)
            is_gradual = not _shows_regression(own_change)
            # If the step between the two ends does not show it, one of them may be misjudged.
            suspects = sorted({low, high} - confirmed) if is_gradual else []
            was_misjudged = False
            for place in suspects:
                tell(f"{sought}: in doubt, so measuring {line[place]} again")
                first_answer = is_bad[place]
                is_bad[place] = self._probe(good, line[place], sought, _STRICT)
                confirmed.add(place)
                if is_bad[place] != first_answer:
                    was_misjudged = True
                    break
            if not was_misjudged:
                culprit = Culprit(line[low + 1 : high + 1], before, own_change, is_gradual)
                return self._within_merge(culprit) or culprit

    def _narrow_down(
        self, good: str, line: list[LogEntry], sought: RowFinding, is_bad: dict[int, bool | None]
    ) -> tuple[int, int]:
        """Halves the line, and gives the places of the last good commit and the first bad one.

        Each commit that it measures is added to `is_bad`.
        """
        while True:
            high = min(place for place, answer in is_bad.items() if answer)
            low = max(place for place, answer in is_bad.items() if answer is False and place < high)
            untried = [place for place in range(low + 1, high) if place not in is_bad]
            if not untried:
                return low, high
            middle = min(untried, key=lambda place: abs(place - (low + high) / 2))
            tell(f"{sought}: {len(untried)} commit(s) left; trying {line[middle]}")
            is_bad[middle] = self._probe(good, line[middle], sought, _USUAL)

    def _within_merge(self, culprit: Culprit) -> Culprit | None:
        """If the culprit merges a branch that is bad by itself, the culprit on that branch."""
        if len(culprit.commits) > 1 or culprit.is_gradual:
            return None
        (merge,) = culprit.commits
        for tip in merge.parents:
            if tip == culprit.before:
                continue
            branch = checkout.log(self._root, "--first-parent", f"{culprit.before}..{tip}")[::-1]
            if not branch or not branch[0].parents:
                continue
            fork = branch[0].parents[0]
            change = self._own_change(fork, tip, culprit.findings)
            if _shows_regression(change):
                return replace(self._first_bad(fork, branch, change), merge=merge.id)
        return None

    def _own_change(
        self, before: str, commit: str, regressions: list[RowFinding]
    ) -> list[RowFinding]:
        """Compares `commit` with `before` in the checks of those regressions.

        The result has the first check's finding, whatever it is, and then those of the others that
        have regressed. It is empty if the first check could not be made.
        """
        if (before, commit) == (self._good.commit, self._bad.commit):
            return regressions
        tell(f"{regressions[0]}: checking {commit[:10]} against {before[:10]}")
        subjects = {regression.subject for regression in regressions}

        def open_checks(judge: Judge, row: RowVerdict) -> list[str]:
            names = inconclusive_checks(judge, row)
            return [name for name in names if (row.row_key, name) in subjects]

        goal = Goal(open_checks, {regression.row_key for regression in regressions})
        try:
            judgement = self._compare(before, commit, goal).judgement
        except InputError:
            return []
        by_subject = {
            (row.row_key, name): RowFinding(row.row_key, finding)
            for row in judgement.rows
            for name, finding in row.findings.items()
        }
        first, *others = (by_subject.get(regression.subject) for regression in regressions)
        if first is None:
            return []
        return [first, *(other for other in others if other and _shows_regression([other]))]

    def _probe(
        self, good: str, commit: LogEntry, sought: RowFinding, precision: _Precision
    ) -> bool | None:
        """Whether the commit is bad. It is None if that cannot be told, as when it won't build."""
        name = sought.finding.check

        def open_checks(judge: Judge, row: RowVerdict) -> list[str]:
            finding = row.findings.get(name)
            if finding is None or name == "status":
                return []
            if finding.interval is None:
                return [name] if finding.verdict == "inconclusive" else []
            estimate = judge.estimate(CHECKS[name], sought.row_key, wary=False)
            distance = estimate.mean - _dividing_line(judge, sought)
            is_sure = replace(estimate, mean=distance).p_value <= precision.risk
            has_enough_rounds = min(row.processes) >= precision.fewest_rounds
            return [] if is_sure and has_enough_rounds else [name]

        try:
            comparison = self._compare(good, commit.id, Goal(open_checks, [sought.row_key]))
            is_bad = _is_bad(comparison, sought, self._result.overall)
        except InputError as error:
            self._result.skipped[commit.id] = str(error)
            tell(f"skipping {commit.id[:10]}: {error}")
            return None
        tell(f"{commit.id[:10]} is {'bad' if is_bad else 'good'}")
        return is_bad

    def _compare(self, base: str, head: str, goal: Goal) -> Comparison:
        old = self._options.version("base", self._root, base, "a commit")
        new = self._options.version("head", self._root, head, "a commit")
        return self._work.compare(old, new, goal, Fallback(self._bad, oldest=self._good))


def _shows_regression(change: list[RowFinding]) -> bool:
    """Whether there is a first finding, and it is a regression."""
    return bool(change) and change[0].finding.verdict == "regressed"


def _dividing_line(judge: Judge, sought: RowFinding) -> float:
    """The log ratio that parts good from bad: the threshold, or half of a small slowdown."""
    limit = judge.time_limit(CHECKS[sought.finding.check], sought.row_key)
    slowdown = sought.finding.ratio or limit
    return min(math.log(limit), math.log(slowdown) / 2)


def _is_bad(comparison: Comparison, sought: RowFinding, overall: Judgement) -> bool:
    """Whether the head has the regression that is sought.

    It raises InputError, with the cause, for a commit that says nothing about that regression.
    """
    row = next((row for row in comparison.judgement.rows if row.row_key == sought.row_key), None)
    if row is None:
        raise InputError("it does not have the row")
    base = by_row_key(comparison.base).get(sought.row_key)
    head = by_row_key(comparison.head).get(sought.row_key)
    if base and head and (reason := scoring_difference(base, head)):
        raise InputError(f"its row is defined differently: {reason}")

    name = sought.finding.check
    status = row.findings["status"]
    # These warnings say why the commit cannot load a file that BAD can.
    load_errors = [
        warning
        for warning in comparison.judgement.warnings
        if warning.startswith("On the head") and warning not in overall.warnings
    ]
    if name == "status":
        answer = _has_bad_status(status, sought.finding, fails_to_load=bool(load_errors))
        if answer is not None:
            return answer
    elif finding := row.findings.get(name):
        if finding.interval:
            return math.log(finding.ratio or 1) > _dividing_line(comparison.judge, sought)
        return finding.verdict == "regressed"
    cause = status.note or next(iter(load_errors), f"it has no {name}")
    raise InputError(f"its row is {status.head}: {cause}")


def _has_bad_status(status: Finding, sought: Finding, *, fails_to_load: bool) -> bool | None:
    """Whether a commit has BAD's status. It is None if the commit is broken in another way."""
    if _BROKEN_CODE.match(status.note) and not _BROKEN_CODE.match(sought.note):
        return None
    if fails_to_load and status.head == "gone":
        return None
    if status.head == sought.head:
        return True
    is_better_than_bad = status_verdict(status.head, sought.head) == "regressed"
    if status.head == sought.base or (status.head in MEASURED and is_better_than_bad):
        return False
    return None
