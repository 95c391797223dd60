"""Two versions, set up apart and measured now, in turns."""

import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from odearena.errors import InputError
from odearena.files import write_atomically
from odearena.gate import checkout
from odearena.gate.judge import Judge
from odearena.gate.rounds import Rounds
from odearena.gate.rules import Rules
from odearena.gate.side import Side, imported_lines, sameness_warnings, started
from odearena.gate.summary import as_markdown
from odearena.gate.verdict import Judgement
from odearena.gate.version import Version, find_python, with_place
from odearena.progress import tell
from odearena.store.columns import DEFINITION
from odearena.store.folder import claim, locked
from odearena.store.provenance import versions

_CONTENTS = ("base", "head", "logs", "summary.md")
_EARLIER_DEFINITION = "The {} defines a row differently: {}. Both sides were measured in that way."
_DEFINED_AS = {
    1: "on all cores, with the gradient at the guess alone, and with no second look at a tighter "
    "tolerance",
    2: "it judges a problem's experiments together, and trains none",
}


@dataclass(frozen=True, kw_only=True)
class RegressOptions:
    """The flags of `odearena regress`, by their names."""

    words: list[str]  # the whole command
    run_words: list[str]  # those that each side reads as the flags of a run
    problems: list[str]
    backend: list[str]
    network: str | None
    base: str | None
    head: str | None
    base_python: str | None
    head_python: str | None
    install: str | None
    time_budget: float
    out: Path | None
    overwrite: bool
    fail_on: str


def regress(args: RegressOptions, rules: Rules) -> Judgement:
    pair, pairing = _versions(args), uuid.uuid4().hex
    # Not under results/local, which would change the working tree.
    out = args.out or Path(tempfile.mkdtemp(prefix="odearena-regress-"))
    about = {"id": pairing, "command": args.words, "versions": versions(["odearena"])}
    with ExitStack() as stack:
        stack.enter_context(locked(out))
        claim(out, "regress", about, _CONTENTS, overwrite=args.overwrite)
        (out / "logs").mkdir()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="odearena-")))
        for version in pair:
            tell(f"{version.side}: {version}")
            log = out / "logs" / f"{version.side}-install.log"
            named = [Path(word) for word in (*args.problems, *args.backend)]
            version.set_up(scratch.resolve() / version.side, args.install, named, log, tell)
        notes: list[str] = []
        shared = {"core_file": str(scratch / "core")}
        base, head = (
            stack.enter_context(started(each, shared | _request(args, each, pair[1], notes), out))
            for each in pair
        )
        known = base.await_plan(), head.await_plan()
        for side in (base, head):
            side.open(pairing, min(known))
        if min(known) < DEFINITION:
            older = "base" if known[0] == min(known) else "head"
            notes.append(_EARLIER_DEFINITION.format(older, _DEFINED_AS[min(known)]))
        warnings = _obstacles(base, head)
        if undecided := Rounds(base, head, rules, scratch / "core", tell).measure(args.time_budget):
            notes.append(f"--time-budget ran out with {undecided} row(s) still in doubt.")
    for side in (base, head):
        side.finish()
    judgement = Judge(base.run, head.run, rules).judgement()
    environments = bool(args.install or args.base_python or args.head_python)
    judgement.notes.extend([f"Base: {pair[0]}. Head: {pair[1]}.", *dict.fromkeys(notes)])
    judgement.notes.extend(imported_lines(base, head))
    judgement.warnings.extend(
        [*warnings, *sameness_warnings(base, head, environments=environments)]
    )
    write_atomically(out / "summary.md", as_markdown(judgement, args.fail_on))
    tell(f"saved in {out}")
    return judgement


def _versions(args: RegressOptions) -> tuple[Version, Version]:
    pythons = args.base_python or args.head_python
    root = checkout.repository() if args.base or args.head or args.install or not pythons else None
    refs = {"base": args.base or ("HEAD" if args.head or not pythons else None), "head": args.head}
    pair = Version("base", root=root), Version("head", root=root)
    for version in pair:
        if python := getattr(args, f"{version.side}_python"):
            version.python = find_python(python, f"--{version.side}-python")
        if root and (ref := refs[version.side]):
            version.ref, version.commit = ref, checkout.commit_of(root, ref, f"--{version.side}")
    return pair


def _request(
    args: RegressOptions, version: Version, head: Version, notes: list[str]
) -> dict[str, Any]:
    def move(path: Path) -> Path:
        """A file that the base lacks is lent to it. One that only the head lacks has gone."""
        if (own := version.place(path)).exists():
            return own
        if version is not head and head.place(path).exists():
            notes.append(f"{path} is not in the base, so both sides use the head's.")
            return head.place(path)
        if path.exists() and version.root and not checkout.is_tracked(version.root, path):
            notes.append(f"git does not track {path}, so both sides use it as it is.")
            return path.absolute()
        return own

    return {
        "words": args.run_words,
        "problems": [with_place(word, move) for word in args.problems],
        "backends": [with_place(word, move) for word in args.backend],
        "network": args.network and str(move(Path(args.network))),
    }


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
