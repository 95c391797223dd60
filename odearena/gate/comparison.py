"""Two versions, set up apart and measured now, in turns: what regress, track and bisect share."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from odearena.base.errors import InputError
from odearena.base.hardware import may_have_a_gpu, what_is_lacking
from odearena.base.inputs import require_no_input
from odearena.base.privacy import HIDDEN, learn_secrets_of_command
from odearena.base.terminal import tell
from odearena.executors.devices import says_card_is_busy
from odearena.gate import checkout
from odearena.gate.judge import Judge
from odearena.gate.own_code import require_own_code, require_some_difference
from odearena.gate.pythons import find_python
from odearena.gate.rounds import Goal, Rounds
from odearena.gate.rules import Rules
from odearena.gate.side import Side, imported_lines, sameness_warnings, started
from odearena.gate.verdict import Judgement
from odearena.gate.version import Version, with_place
from odearena.store.columns import DEFINITION
from odearena.store.formats import write_json
from odearena.store.output import output
from odearena.store.provenance import versions
from odearena.store.run import Run

_EARLIER_DEFINITION = "The {} defines a row differently: {}. Both sides were measured in that way."
_DEFINED_AS = {
    1: "on all cores, with the gradient at the guess alone, and with no second look at a tighter "
    "tolerance",
    2: "it judges a problem's experiments together, and trains none",
}
_Pair = tuple[Version, Version]


@dataclass(frozen=True, kw_only=True)
class GateOptions:
    """The flags that the three commands share, by their names."""

    command: str
    words: list[str]  # the whole command
    run_words: list[str]  # those that each side reads as the flags of a run
    problems: list[str]
    backend: list[str]
    network: str | None
    base_python: str | None
    head_python: str | None
    install: str | None
    time_budget: float
    out: Path | None
    overwrite: bool
    fail_on: str
    markdown: Path | None
    junit: Path | None

    @property
    def has_environments(self) -> bool:
        """Whether the two sides may differ in what is installed."""
        return bool(self.install or self.base_python or self.head_python)

    @property
    def recorded_words(self) -> list[str]:
        """The command without the text of --install, which may hold a password in any form."""
        words = list(self.words)
        for k, word in enumerate(self.words):
            if word.startswith("--install="):
                words[k] = f"--install={HIDDEN}"
            elif k and self.words[k - 1] == "--install":
                words[k] = HIDDEN
        return words

    def version(self, side: str, root: Path | None, ref: str | None, flag: str) -> Version:
        """Of the working tree, if there is no ref."""
        version = Version(side, root=root)
        if python := getattr(self, f"{side}_python"):
            version.python = find_python(python, f"--{side}-python")
        if root and ref:
            version.ref, version.commit = ref, checkout.commit_of(root, ref, flag)
        return version


class Comparison(NamedTuple):
    base: Run
    head: Run
    judge: Judge
    judgement: Judgement


class Loan(NamedTuple):
    """Where the base gets a problem or backend file that it lacks."""

    lender: Version
    # With it, the head borrows too, and a file that this one lacks is the lender's on both sides.
    oldest: Version | None = None


class Workspace:
    """A command's folder, and the versions that it has set up, each of them once."""

    def __init__(self, args: GateOptions, rules: Rules, out: Path, scratch: Path, id: str) -> None:
        self._id = id  # by which a judge knows that two runs took turns
        self.out, self._args, self._rules, self._scratch = out, args, rules, scratch
        self._ready: dict[tuple[object, ...], Version | InputError] = {}
        self._is_single = args.command == "regress"
        self._made = 0
        self._core_file = scratch / "core"

    def ready(self, version: Version) -> Version:
        """Raises InputError if it cannot be built."""
        # `regress` sets a commit up for each side, since its --install may look at the side.
        name = version.side if self._is_single else f"{len(self._ready) + 1}-{version.commit:.10}"
        key = (version.commit, version.python, version.side * self._is_single)
        if key not in self._ready:
            tell(f"{version.side}: {version}")
            log = self.out / "logs" / f"{name}-install.log"
            named = [Path(word) for word in (*self._args.problems, *self._args.backend)]
            try:
                own = replace(version, variables={}, warnings=[])
                own.set_up(self._scratch / name, self._args.install, named, log, tell)
                self._ready[key] = own
            except InputError as error:
                self._ready[key] = error
        if isinstance(found := self._ready[key], InputError):
            raise found
        return replace(found, side=version.side, ref=version.ref)

    def compare(
        self, old: Version, new: Version, goal: Goal, loan: Loan | None = None
    ) -> Comparison:
        """By default the head lends."""
        args = self._args
        pair = self.ready(old), self.ready(new)
        notes = what_is_lacking()
        requests = [self._request(each, pair, loan or Loan(new), notes) for each in pair]
        named = (word for request in requests for word in request["backends"])
        files = [Path(word).resolve() for word in named if word.endswith(".py")]
        with ExitStack() as stack:
            base, head = self._planned_sides(stack, pair, requests, notes)
            warnings = _obstacles(base, head)
            if goal.is_head_alone:
                base.row_keys.clear()
            rounds = Rounds(base, head, self._rules, self._core_file, tell, goal)

            def check() -> None:
                require_own_code(base, head, files)
                _require_shared_card(base, head)

            if undecided := rounds.measure(args.time_budget, check):
                notes.append(f"The rounds ended with {undecided} row(s) still in doubt.")
        require_some_difference(base, head)
        for side in (base, head):
            side.finish()
        judge = Judge(base.run, head.run, self._rules)
        judgement = judge.judgement()
        judgement.notes.extend([f"Base: {pair[0]}. Head: {pair[1]}.", *dict.fromkeys(notes)])
        judgement.notes.extend(imported_lines(base, head))
        judgement.warnings.extend(
            [*warnings, *sameness_warnings(base, head, installs=args.has_environments)]
        )
        return Comparison(base.run, head.run, judge, judgement)

    def _planned_sides(
        self, stack: ExitStack, pair: _Pair, requests: list[dict[str, Any]], notes: list[str]
    ) -> list[Side]:
        """Starts both sides, and has them agree on what a row means."""
        out = self._folder_for(*pair)
        sides = []
        for version, request in zip(pair, requests, strict=True):
            sides.append(stack.enter_context(started(version, request, out)))
            if may_have_a_gpu():  # a card in exclusive mode would be found by only one at a time
                sides[-1].await_plan()
        known = [side.await_plan() for side in sides]
        for side in sides:
            side.open(self._id if self._is_single else f"{self._id}-{self._made}", min(known))
        for summary in filter(None, [self._args.markdown, self._args.junit]):
            require_no_input(summary)
        if min(known) < DEFINITION:
            older = "base" if known[0] == min(known) else "head"
            notes.append(_EARLIER_DEFINITION.format(older, _DEFINED_AS[min(known)]))
        return sides

    def _request(
        self, version: Version, pair: _Pair, loan: Loan, notes: list[str]
    ) -> dict[str, Any]:
        def move(path: Path) -> Path:
            """Without a loan for both, a file that only the head lacks has gone."""
            own = version.place(path)
            is_pinned = loan.oldest and not self.ready(loan.oldest).place(path).exists()
            borrows = is_pinned or (not own.exists() and (loan.oldest or version.side == "base"))
            if borrows and (lent := self.ready(loan.lender).place(path)).exists():
                notes.extend(
                    [f"The {version.side} uses the {path} of {loan.lender}."] * (lent != own)
                )
                return lent
            is_outside = not own.exists() and path.exists()
            if version.root and is_outside and not checkout.is_tracked(version.root, path):
                notes.append(f"git does not track {path}, so both sides use it as it is.")
                return path.absolute()
            return own

        args = self._args
        # The flag speeds some releases of JAX up and not others, which would hide the difference.
        is_stock = args.has_environments or any("jax" in each.provides for each in pair)
        return {
            "words": [*args.run_words, "--stock"] if is_stock else args.run_words,
            "core_file": str(self._core_file),
            "problems": [with_place(word, move) for word in args.problems],
            "backends": [with_place(word, move) for word in args.backend],
            "network": args.network and str(move(Path(args.network))),
        }

    def _folder_for(self, old: Version, new: Version) -> Path:
        if self._is_single:
            return self.out
        self._made += 1
        return self.out / "comparisons" / f"{self._made}-{old.commit:.10}-{new.commit:.10}"


@contextmanager
def workspace(args: GateOptions, rules: Rules) -> Iterator[Workspace]:
    learn_secrets_of_command(args.install or "")
    # Not under results/local, which would change the working tree.
    out = args.out or Path(tempfile.mkdtemp(prefix=f"odearena-{args.command}-"))
    id = uuid.uuid4().hex
    about = {"id": id, "command": args.recorded_words, "versions": versions(["odearena"])}
    temporary = tempfile.TemporaryDirectory(prefix="odearena-", ignore_cleanup_errors=True)
    with temporary as scratch, output(out, args.command, may_replace=args.overwrite) as opened:
        opened.start_apart()
        write_json(opened.current / opened.marker.name, about)
        yield Workspace(args, rules, opened.current, Path(scratch).resolve(), id)
        opened.take_over()
    tell(f"saved in {out}")


def _require_shared_card(base: Side, head: Side) -> None:
    """The sides are alive together, so one that finds the card busy says nothing of its code."""
    for side in (base, head):
        for row in side.run.measurements.values():
            if row.row_key.device == "gpu" and says_card_is_busy(row.worst.reason):
                raise InputError(
                    f"the {side.version.side} found the GPU busy ({row.worst.reason}); both "
                    "sides use it at once, so take it out of exclusive mode, or give --device cpu"
                )


def _obstacles(base: Side, head: Side) -> list[str]:
    """What only one side cannot load is a difference between them. Otherwise it is bad input."""

    def as_typed(side: Side, message: str) -> str:
        copy = side.version.copy
        return message.replace(f"{copy}/", "") if copy else message

    for place in sorted(base.refused.keys() & head.refused.keys()):
        message = as_typed(head, head.refused[place])
        absent = head.version.copy and "No such file" in message
        raise InputError(message + "; a side has only what git does not ignore" * bool(absent))
    return [
        *(line for side in (base, head) for line in side.version.warnings),
        *(
            f"On the {side.version.side}: {as_typed(side, message)}"
            for side in (base, head)
            for message in [*side.refused.values(), *side.unsolved]
        ),
    ]
