"""Catches a backend that returns an array at once, and fills it when the clock has stopped."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar, cast

import numpy as np

from odearena.base.errors import SolverError
from odearena.measures.network import NetworkObjective
from odearena.model.arrays import Array, norm
from odearena.programs.objective import Objective
from odearena.timing.points import numbers

# No earlier answer will do for a point that differs by this share of each parameter.
FAR = 1e-3
# How long a result is watched: briefly if it looks finished, and otherwise within these bounds.
_BRIEF_WAIT_S = 0.005
_SHORTEST_WAIT_S = 1.0
_LONGEST_WAIT_S = 10.0

_Objective = TypeVar("_Objective", bound=Objective | NetworkObjective)


class _LastResult:
    """Keeps what a backend's function returned last, and a copy that was taken at that moment."""

    def __init__(self) -> None:
        self._arrays_and_copies: list[tuple[Array, Array]] = []

    def watching(self, function: Callable[..., object]) -> Callable[..., object]:
        """The same function, whose results are kept here."""

        def watched(*arguments: object) -> object:
            result = function(*arguments)
            parts = result if isinstance(result, tuple | list) else [result]
            arrays = [np.asarray(part) for part in parts]
            self._arrays_and_copies = [(array, array.copy()) for array in arrays]
            return result

        return watched

    @property
    def has_changed(self) -> bool:
        """Whether the result is no longer what it was when its call returned."""
        return not all(
            np.array_equal(array, copy, equal_nan=True) for array, copy in self._arrays_and_copies
        )


def require_finished(
    objective: _Objective,
    call_far: Callable[[_Objective], object],
    near_answers: Sequence[object],
    first_call_s: float = 0.0,
) -> None:
    """Raises SolverError if the backend's result changes after its call has returned.

    Args:
        objective: The built backend.
        call_far: Calls an objective at a point that is FAR from those of `near_answers`.
        near_answers: Two answers at points close to each other. An array that is reused, or not
            initialised, may hold one of these, and so would look right at their points.
        first_call_s: A backend that waited for its first answer has shown by this how long its
            work may take.
    """
    last = _LastResult()
    try:
        answer = numbers(call_far(cast(_Objective, objective.wrapped(last.watching))))
    except Exception:  # that point is no part of the row
        return
    first, second = map(numbers, near_answers)
    with np.errstate(all="ignore"):
        looks_finished = 10 * norm(second - first) < norm(answer - second) < norm(second) / 2
    with suppress(SolverError):
        objective.check_placement()  # a backend might wait for its result only here
    wait_s = _BRIEF_WAIT_S
    if not looks_finished:
        wait_s = min(max(1.5 * first_call_s, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)
    deadline = time.perf_counter() + wait_s
    while not last.has_changed and time.perf_counter() < deadline:
        time.sleep(0.001)
    if last.has_changed:
        raise SolverError(
            "its result changed after the call had returned, so its time would be false; wait for "
            "the work to end, and then return"
        )
