"""`odearena bisect`: the first commit at which a row got worse. Each is measured against GOOD."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import InputError
from odearena.base.terminal import tell
from odearena.gate import checkout
from odearena.gate.checkout import Logged
from odearena.gate.comparison import Comparison, GateOptions, Loan, Workspace
from odearena.gate.judge import Judge, status_verdict
from odearena.gate.rounds import Goal, doubtful
from odearena.gate.rules import CHECKS
from odearena.gate.verdict import Finding, Judgement, RowVerdict, severity
from odearena.gate.version import Version
from odearena.store.measurement import MEASURED, RowKey

# The risk of putting a commit on the wrong side, and the fewest rounds: at first, and in doubt.
_PLAIN, _STRICT = (0.02, 2), (0.002, 4)
_BROKEN = re.compile(r"(Syntax|Indentation|Tab|Import)Error\b")


class Target(NamedTuple):
    row_key: RowKey
    finding: Finding  # of BAD against GOOD

    def __str__(self) -> str:
        return f"{self.row_key} {self.finding.check}"


@dataclass
class Culprit:
    """`commits` has several if all but the last of them could not be measured."""

    commits: list[Logged]
    before: str  # the last commit that is good
    findings: list[Target]  # of the last of `commits` against `before`
    is_whole: bool = True  # if not, it only takes a gradual change across the line
    merge: str | None = None  # that brought it to the branch


@dataclass
class Bisection:
    overall: Judgement  # of BAD against GOOD
    culprits: list[Culprit] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # the cause, by commit

    @property
    def is_exact(self) -> bool:
        return bool(self.culprits) and all(len(each.commits) == 1 for each in self.culprits)


def line_between(root: Path, good: str, bad: str) -> list[Logged]:
    """The commits after `good`, the oldest first, by first parents wherever those lead to it."""
    between = {each.id: each for each in checkout.log(root, "--ancestry-path", f"{good}..{bad}")}
    line, commit = [], between.get(bad)
    while commit:
        line.append(commit)
        parent = next(each for each in commit.parents if each in between or each == good)
        commit = between.get(parent)
    return line[::-1]


class Bisector:
    def __init__(self, args: GateOptions, root: Path, good: Version, bad: Version) -> None:
        self._args, self._root, self._good, self._bad = args, root, good, bad
        self._line = line_between(root, str(good.commit), str(bad.commit))
        if not self._line:
            raise InputError(
                f"GOOD, {good}, is not an earlier commit of BAD, {bad}; name the older one first, "
                "and one that leads to the other"
            )

    def search(self, work: Workspace) -> Bisection:
        self._work = work
        overall = work.compare(self._good, self._bad, Goal(doubtful)).judgement
        self._found = Bisection(overall)
        targets = [
            Target(row.row_key, x) for row in overall.rows for x in row.failures("regressed")
        ]
        targets.sort(key=lambda each: severity(each.finding))
        while targets:
            culprit = self._first_bad(str(self._good.commit), self._line, targets)
            explained = {(x.row_key, x.finding.check) for x in [targets[0], *culprit.findings]}
            targets = [x for x in targets if (x.row_key, x.finding.check) not in explained]
            self._found.culprits.append(culprit)
        places = {each.id: k for k, each in enumerate(self._line)}
        self._found.culprits.sort(key=lambda x: places[x.merge or x.commits[-1].id])
        return self._found

    def _first_bad(self, good: str, line: list[Logged], targets: list[Target]) -> Culprit:
        """For the first target. The others that the same commit explains go with it."""
        target = targets[0]
        is_bad: dict[int, bool | None] = {-1: False, len(line) - 1: True}  # None: it is skipped
        sure = set(is_bad)
        while True:
            high = min(k for k, found in is_bad.items() if found)
            low = max(k for k, found in is_bad.items() if found is False and k < high)
            if left := [k for k in range(low + 1, high) if k not in is_bad]:
                k = min(left, key=lambda k: abs(2 * k - low - high))
                tell(f"{target}: {len(left)} commit(s) left; trying {line[k]}")
                is_bad[k] = self._probe(good, line[k], target, _PLAIN)
                continue
            before = line[low].id if low >= 0 else good
            own = self._own_change(before, line[high].id, targets)
            is_whole = bool(own[:1]) and own[0].finding.verdict == "regressed"
            for k in () if is_whole else sorted({low, high} - sure):
                tell(f"{target}: in doubt, so measuring {line[k]} again")
                earlier, is_bad[k] = is_bad[k], self._probe(good, line[k], target, _STRICT)
                sure.add(k)
                if is_bad[k] != earlier:
                    break
            else:
                culprit = Culprit(line[low + 1 : high + 1], before, own, is_whole)
                return self._within_merge(culprit) or culprit

    def _within_merge(self, culprit: Culprit) -> Culprit | None:
        """The commit on the merged branch, if that branch is bad by itself."""
        merge, *others = culprit.commits
        if others or not culprit.is_whole:
            return None
        for tip in (each for each in merge.parents if each != culprit.before):
            branch = checkout.log(self._root, "--first-parent", f"{culprit.before}..{tip}")[::-1]
            fork = branch[0].parents[0] if branch and branch[0].parents else None
            own = self._own_change(fork, tip, culprit.findings) if fork else []
            if fork and own and own[0].finding.verdict == "regressed":
                return replace(self._first_bad(fork, branch, own), merge=merge.id)
        return None

    def _own_change(self, before: str, commit: str, targets: list[Target]) -> list[Target]:
        """That of the first target, whatever it is, and of the others that have regressed."""
        if (before, commit) == (self._good.commit, self._bad.commit):
            return targets
        tell(f"{targets[0]}: checking {commit[:10]} against {before[:10]}")
        wanted = {(each.row_key, each.finding.check) for each in targets}

        def open_checks(judge: Judge, row: RowVerdict) -> list[str]:
            return [name for name in doubtful(judge, row) if (row.row_key, name) in wanted]

        with suppress(InputError):
            found = self._compare(before, commit, Goal(open_checks, {key for key, _ in wanted}))
            rows = {row.row_key: row.findings for row in found.judgement.rows}
            own = [(key, rows.get(key, {}).get(each.check)) for key, each in targets]
            if own[0][1]:
                return [
                    Target(key, each)
                    for k, (key, each) in enumerate(own)
                    if each and (not k or each.verdict == "regressed")
                ]
        return []

    def _probe(
        self, good: str, commit: Logged, target: Target, care: tuple[float, int]
    ) -> bool | None:
        """Whether it is bad. None if that cannot be told, as when it does not build."""
        row_key, name = target.row_key, target.finding.check

        def open_checks(judge: Judge, row: RowVerdict) -> list[str]:
            if not (found := row.findings.get(name)) or name not in CHECKS:
                return []
            if not found.interval:
                return [name] * (found.verdict == "inconclusive")
            estimate = judge.estimate(CHECKS[name], row_key, wary=False)
            risk = replace(estimate, mean=estimate.mean - _cut(judge, target)).p_value
            return [name] * (risk > care[0] or min(row.processes) < care[1])

        try:
            found = self._compare(good, commit.id, Goal(open_checks, [row_key]))
            is_bad = _is_bad(found, target, self._found.overall)
        except InputError as error:
            self._found.skipped[commit.id] = str(error)
            tell(f"skipping {commit.id[:10]}: {error}")
            return None
        tell(f"{commit.id[:10]} is {'bad' if is_bad else 'good'}")
        return is_bad

    def _compare(self, base: str, head: str, goal: Goal) -> Comparison:
        old = self._args.version("base", self._root, base, "a commit")
        new = self._args.version("head", self._root, head, "a commit")
        return self._work.compare(old, new, goal, Loan(self._bad, self._good))


def _cut(judge: Judge, target: Target) -> float:
    """The log ratio that parts good from bad: the threshold, or half of a small slowdown."""
    limit = judge.limit(CHECKS[target.finding.check], target.row_key)
    return min(math.log(limit), math.log(target.finding.ratio or limit) / 2)


def _is_bad(found: Comparison, target: Target, overall: Judgement) -> bool:
    """Raises InputError, with the cause, for a commit that says nothing about the target."""
    name, wanted = target.finding.check, target.finding
    row = next((each for each in found.judgement.rows if each.row_key == target.row_key), None)
    if row is None:
        raise InputError("it does not have the row")
    status, own = row.findings["status"], row.findings.get(name)
    # The warnings say why a file cannot be loaded.
    unloaded = [each for each in found.judgement.warnings if each.startswith("On the head")]
    unloaded = [each for each in unloaded if each not in overall.warnings]
    is_broken = bool(_BROKEN.match(status.note)) and not _BROKEN.match(wanted.note)
    is_broken |= bool(unloaded) and status.head == "gone"
    if name == "status" and not is_broken:
        if status.head == wanted.head:
            return True
        is_better = (
            status.head in MEASURED and status_verdict(status.head, wanted.head) == "regressed"
        )
        if is_better or status.head == wanted.base:
            return False
    elif name != "status" and own:
        if own.interval:
            return math.log(own.ratio or 1) > _cut(found.judge, target)
        return own.verdict == "regressed"
    cause = status.note or next(iter(unloaded), f"it has no {name}")
    raise InputError(f"its row is {status.head}: {cause}")
