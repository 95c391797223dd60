"""Where the `odearena` command starts."""

from collections.abc import Sequence

from odearena.cli.signals import ending_at_once


def main(argv: Sequence[str] | None = None) -> int:
    with ending_at_once():
        from odearena.cli.dispatch import dispatch  # only now, since Ctrl-C may come meanwhile

        return dispatch(argv)
