"""The error for code that the graph cannot hold, and the line of the user's that it names."""

import inspect
import re
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb

from odearena.base.errors import InputError, one_line

_LIBRARIES = (Path(__file__).parents[2], Path(sysconfig.get_path("stdlib")))
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_RANDOM = re.compile(r"dropout|rand|bernoulli|\bnormal\b|uniform|threefry")


class UntraceableError(Exception):
    """Its message is a clause that starts with a verb, and continues "the module 'net' …"."""

    @classmethod
    def of(
        cls, operation: str, place: str | None = None, *, reason: Exception | None = None
    ) -> "UntraceableError":
        """The refusal of an operation, at a place that `users_place` gave, or else right here.

        `reason` is the error that stopped an operation which can be traced in other uses.
        """
        if place is None:
            place = users_place()
        if reason is not None:
            return cls(
                f"uses {operation}{place} in a way that cannot be traced: {one_line(reason)}"
            )
        if _RANDOM.search(operation):
            cause = "which is random; draw numbers beforehand, or put the module in evaluation mode"
        else:
            cause = "which odearena cannot trace"
        return cls(f"uses {operation}{place}, {cause}")

    @classmethod
    def at(cls, error: BaseException, deed: str) -> "UntraceableError":
        """The refusal of what the user's code did where it ran into that error."""
        return cls(f"{deed}{_place_of(error)}, which odearena cannot trace")


@contextmanager
def as_untraceable() -> Iterator[None]:
    """Turns whatever the user's code raises into a refusal that names its line."""
    try:
        yield
    except (UntraceableError, InputError):
        raise
    except Exception as error:
        cause = f"fails{_place_of(error)} when it is traced: {one_line(error)}"
        raise UntraceableError(cause) from error


def _place_of(error: BaseException) -> str:
    lines = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    return users_place(reversed(lines))


def is_users_file(file: str) -> bool:
    """Whether it is neither Python's, nor odearena's, nor that of an installed package."""
    path = Path(file)
    if file.startswith(("<frozen", "<model>")) or _PACKAGE_FOLDERS.intersection(path.parts):
        return False
    return not any(map(path.is_relative_to, _LIBRARIES))


def users_place(lines: Iterable[tuple[str, int]] | None = None) -> str:
    """The words " on line 21 of train.py", or nothing if no line is the user's.

    Args:
        lines: The file and line of each call, from the innermost on. By default they are those of
            the calls that are now running.
    """
    for file, line in _running_lines() if lines is None else lines:
        if is_users_file(file):
            return f" on line {line} of {Path(file).name}"
    return ""


def _running_lines() -> Iterator[tuple[str, int]]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
