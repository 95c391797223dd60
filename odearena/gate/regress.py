"""`odearena regress`: one comparison, of refs, the working tree or two Pythons."""

from odearena.base.files import write_atomically
from odearena.gate import checkout
from odearena.gate.comparison import GateOptions, workspace
from odearena.gate.rounds import Goal
from odearena.gate.rules import Rules
from odearena.gate.summary import as_markdown
from odearena.gate.verdict import Judgement


def regress(args: GateOptions, base: str | None, head: str | None, rules: Rules) -> Judgement:
    pythons = args.base_python or args.head_python
    root = checkout.repository() if base or head or args.install or not pythons else None
    old = args.version("base", root, base or ("HEAD" if head or not pythons else None), "--base")
    new = args.version("head", root, head, "--head")
    with workspace(args, rules) as work:
        judgement = work.compare(old, new, Goal()).judgement
        write_atomically(work.out / "summary.md", as_markdown(judgement, args.fail_on))
    return judgement
