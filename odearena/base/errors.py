"""The ways in which things go wrong that are not bugs."""

import difflib
from collections.abc import Iterable

from odearena.base.privacy import learn_secrets, redacted


class InputError(Exception):
    """A file or an argument is wrong. The message names the place and the cause."""


class WriteError(OSError):
    """A file of ours cannot be written, as on a full disk. No backend is to blame."""

    def __str__(self) -> str:
        return f"{self.filename}: cannot be written: {self.strerror}"


class StoppedError(OSError):
    """The work cannot go on, as when its cluster has gone. What had finished is sound."""


class SolverError(Exception):
    """A solve did not succeed. The message becomes the reason of a `failed` row."""

    @classmethod
    def step_limit(cls, max_steps: int) -> "SolverError":
        return cls(
            f"it reached the limit of {max_steps} steps; the problem may be stiff or unstable, "
            "or need a higher --max-steps"
        )


class UnsupportedError(Exception):
    """The backend cannot do this. The message becomes the reason of an `unsupported` row."""


class UnavailableError(Exception):
    """A library or a device is not on this machine."""


class ExportError(Exception):
    """A program is not written, because it is wrong, fails or cannot be checked."""


class NoReferenceError(Exception):
    """The reference cannot be solved, so nothing can be scored."""


class ReferenceTimeoutError(NoReferenceError):
    """The reference has used up its time, which says nothing about the model."""


def nearest(name: str, valid: Iterable[str]) -> str | None:
    folded = {other.casefold(): other for other in valid}
    return next(map(folded.get, difflib.get_close_matches(name.casefold(), folded, n=1)), None)


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else a list."""
    names = list(valid)
    if meant := nearest(name, names):
        return f"did you mean {meant!r}?"
    if not names:
        return "there are none"
    listed = ", ".join(map(repr, names[:12]))
    return f"choose from {listed}{', ...' if len(names) > 12 else ''}"


def as_clause(message: str) -> str:
    """A library's whole message, fit to stand within a sentence of odearena's."""
    return " ".join(message.split()).removesuffix(".")


def one_line(error: BaseException) -> str:
    """An unexpected exception, short enough for a table."""
    learn_secrets()  # the code that raised it may have loaded some into the environment
    lines = redacted(str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
