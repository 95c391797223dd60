"""Tells a user's code from that of the libraries, and finds the user's line in an error."""

import dis
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, NamedTuple

# Code in any other package is followed as the user's own is.
_LIBRARIES = {
    *("odearena", "numpy", "scipy", "pandas", "matplotlib", "sympy", "mpmath", "numba", "casadi"),
    *("jax", "jaxlib", "equinox", "flax", "diffrax", "torch", "torchdiffeq", "torchode"),
}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the global names of a module of the user's."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if package in sys.stdlib_module_names:  # or else it is a file of the user's with such a name
        return not str(namespace.get("__file__", _STANDARD_LIBRARY)).startswith(_STANDARD_LIBRARY)
    return package not in _LIBRARIES


class Place(NamedTuple):
    """An expression in a user's file. Its text is empty if the source is not to be had."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"line {self.line} of {Path(self.file).name}"


def place_of(frame: FrameType, instruction: int) -> Place:
    """The expression that the instruction at that offset in the frame's code belongs to."""
    code = frame.f_code
    first, last, start, end = next(islice(code.co_positions(), instruction // 2, None))
    line = first or code.co_firstlineno
    source = linecache.getline(code.co_filename, line).encode()  # the columns count bytes
    text = source[start : end if last == first else None].decode(errors="replace").strip()
    if text and last != first:
        text += " …"
    return Place(code.co_filename, line, text)


def instruction_of(frame: FrameType, offset: int) -> str:
    """The name of the instruction at that offset in the frame's code."""
    return dis.opname[frame.f_code.co_code[offset]]


def users_frames() -> Iterator[FrameType]:
    """The user's frames among the present callers, from the innermost outwards."""
    callers = traceback.walk_stack(sys._getframe())
    return (frame for frame, _ in callers if is_users(frame.f_globals))


def entries_of(error: BaseException) -> list[TracebackType]:
    """The entries of an error's traceback, which end where it was raised."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def place_of_error(error: BaseException) -> Place | None:
    """The last expression of the user's through which the error passed."""
    for entry in reversed(entries_of(error)):
        if is_users(entry.tb_frame.f_globals):
            return place_of(entry.tb_frame, entry.tb_lasti)
    return None
