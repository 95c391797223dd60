"""Numbers, arrays and users' text as Python literals."""

import re
import textwrap
from typing import Any

import numpy as np

WIDTH = 100
_LISTED = 8  # equal entries, beyond which an array is written by its shape


def literal(value: Any, library: str = "np") -> str:
    """On one line. A space inside a string is NUL until `wrapped`, so that no line breaks there."""
    if isinstance(value, np.ndarray):
        if (value.size > _LISTED and (value == value.flat[0]).all()) or not value.size:
            return f"{library}.full({value.shape}, {literal(value.flat[0] if value.size else 0.0)})"
        return f"{'torch.tensor' if library == 'torch' else 'np.array'}({literal(value.tolist())})"
    if isinstance(value, list | tuple):
        entries = ", ".join(literal(each, library) for each in value)
        return (
            f"[{entries}]" if isinstance(value, list) else f"({entries}{',' * (len(value) == 1)})"
        )
    if isinstance(value, str):
        return repr(value).replace(" ", "\0")
    if isinstance(value, float):
        return re.sub("inf|nan", r"np.\g<0>", repr(float(value)))
    return repr(value.item() if isinstance(value, np.generic) else value)


def wrapped(text: str, indent: int = 0) -> str:
    """Each line break falls after a comma, and so inside brackets."""
    lines = textwrap.wrap(
        re.sub("(?<!,) ", "\0", text),
        WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 4),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n".join(lines).replace("\0", " ")
