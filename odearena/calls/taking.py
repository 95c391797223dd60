"""What the three frameworks share in turning a library's arguments into a Call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from odearena.calls.libraries.contract import LibraryCall
from odearena.calls.names import names_of
from odearena.calls.snapshot import snapshot_of

TWICE = (
    "The script differentiates this call twice, and only its first derivative is measured. Not "
    "every backend gives a second."
)


class Arguments(NamedTuple):
    """A call's arguments as they were before it was made.

    Attributes:
        code: Their snapshot.
        arrays: The framework's own arrays for its slots.
        names: What the script calls those.
        start: The framework's own arrays for the parts of the start.
    """

    code: bytes
    arrays: list[Any]
    names: list[str]
    start: list[Any]

    @property
    def start_names(self) -> list[str]:
        count = len(self.start)
        return ["y0"] if count == 1 else [f"y0_{number}" for number in range(count)]


def arguments_of(library: LibraryCall, is_array: Callable[[object], bool]) -> Arguments:
    """Takes the start out of the library's arguments, and pickles the rest."""
    library.require_supported()
    start = library.take_start()
    code, arrays = snapshot_of(library, is_array)
    return Arguments(code, arrays, names_of(arrays, library.holders()), start)


def scalar_tolerances(tolerances: Sequence[Any] | None) -> tuple[float, float] | None:
    """Where each state has a tolerance of its own, the tightest stands for them."""
    if tolerances is None:
        return None
    rtol, atol = (float(np.min(tolerance)) for tolerance in tolerances)
    return rtol, atol


def seeded_cotangent(states: Sequence[NDArray[Any]]) -> tuple[NDArray[Any], ...]:
    """Random weights for the states, where the script's own loss sends none back."""
    rng = np.random.default_rng(0)
    count = sum(part.size for part in states)
    return tuple((rng.normal(size=part.shape) / count**0.5).astype(part.dtype) for part in states)
