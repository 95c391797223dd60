"""`odearena regress`: two versions, measured now, in turns."""

import argparse
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from odearena.cli.arguments import words_for_run
from odearena.cli.gate import conclude
from odearena.cli.output import tell
from odearena.compare.judge import Judge
from odearena.compare.rules import Rules
from odearena.compare.summary import as_markdown
from odearena.compare.verdict import Judgement
from odearena.errors import InputError
from odearena.files import write_atomically
from odearena.regress import checkout
from odearena.regress.agent import Agent, started
from odearena.regress.environment import find_python
from odearena.regress.origins import imported_lines, sameness_warnings
from odearena.regress.rounds import Rounds
from odearena.regress.version import Version, with_place
from odearena.results.folder import claim, locked
from odearena.results.installation import versions

_CONTENTS = ("base", "head", "logs", "summary.md")


def command(args: argparse.Namespace) -> int:
    return conclude(args, lambda rules: _measure(args, rules))


def _measure(args: argparse.Namespace, rules: Rules) -> Judgement:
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
        for side in (base, head):
            side.await_plan(pairing)
        warnings = _obstacles(base, head)
        if undecided := Rounds(base, head, rules, tell).measure(args.time_budget):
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


def _versions(args: argparse.Namespace) -> tuple[Version, Version]:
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
    args: argparse.Namespace, version: Version, head: Version, notes: list[str]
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
        "words": ["--profile", args.profile, *words_for_run(args.words[2:])],
        "problems": [with_place(word, move) for word in args.problems],
        "backends": [with_place(word, move) for word in args.backend],
        "network": args.network and str(move(args.network)),
    }


def _obstacles(base: Agent, head: Agent) -> list[str]:
    """What only one side cannot load is a difference between them. Otherwise it is bad input."""

    def as_typed(side: Agent, message: str) -> str:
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
