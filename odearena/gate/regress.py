"""`odearena regress`: one comparison, of refs, the working tree or two Pythons."""

from odearena.base.files import write_atomically
from odearena.gate import checkout
from odearena.gate.comparison import workspace
from odearena.gate.options import GateOptions
from odearena.gate.rounds import Goal
from odearena.gate.rules import Rules
from odearena.gate.summary import as_markdown
from odearena.gate.verdict import Judgement


def regress(options: GateOptions, base: str | None, head: str | None, rules: Rules) -> Judgement:
    """Measures two versions and judges the later one. A ref is None if its flag was not given."""
    # With a Python and no ref, both sides use the working tree.
    only_pythons_differ = bool(options.base_python or options.head_python) and not (base or head)
    if not base and not only_pythons_differ:
        base = "HEAD"
    needs_clones = options.install or not only_pythons_differ
    root = checkout.repository() if needs_clones else None
    old = options.version("base", root, base, "--base")
    new = options.version("head", root, head, "--head")
    with workspace(options, rules) as work:
        judgement = work.compare(old, new, Goal()).judgement
        write_atomically(work.out / "summary.md", as_markdown(judgement, options.fail_on))
    return judgement
