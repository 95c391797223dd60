"""Text on the terminal, where users' text stays text and no secret is shown."""

import re
import sys

from rich.console import Console

from odearena.base.privacy import redacted


def console(*, stderr: bool = False) -> Console:
    """One on which users' text stays text, and which wraps nothing that goes to a file."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width, made.soft_wrap = 400, True
    return made


def printable(text: str) -> str:
    """The text as it may be shown: redacted, and with its control characters spelt out."""
    hidden = r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(hidden, lambda found: ascii(found[0])[1:-1], redacted(text))


def tell(message: str) -> None:
    print(f"odearena: {printable(message)}", file=sys.stderr)
