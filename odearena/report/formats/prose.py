"""Finds the flags and commands in a report's sentences, which a format may set as code."""

import re
from collections.abc import Iterator

# Any other backtick may be a user's, and stays as it is.
_CODE = re.compile(r"`((?:--|odearena |taskset )[^`]+)`")


def pieces(text: str) -> Iterator[tuple[str, bool]]:
    """Yields the parts of the text in order, each with whether it is code."""
    for number, piece in enumerate(_CODE.split(text)):
        yield piece, number % 2 == 1
