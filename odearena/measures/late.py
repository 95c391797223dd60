"""Catches a backend that returns an array at once, and fills it when the clock has stopped."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from odearena.base.errors import SolverError
from odearena.measures.points import numbers
from odearena.model.arrays import Array, norm

FAR = 1e-3  # of each parameter; no earlier answer will do for a point so far from the others
_BRIEF_WAIT_S = 0.005
_LONG_WAIT_S = (1.0, 10.0)  # at least and at most


class _LastResult:
    """Keeps what a backend's function returned last, and a copy that was taken at that moment."""

    def __init__(self) -> None:
        self._arrays: list[tuple[Array, Array]] = []

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            result = function(*arguments)
            parts = result if isinstance(result, tuple | list) else [result]
            self._arrays = [(x, x.copy()) for x in map(np.asarray, parts)]
            return result

        return watched

    @property
    def has_changed(self) -> bool:
        return not all(np.array_equal(*pair, equal_nan=True) for pair in self._arrays)


def require_finished(
    objective: Any, ask: Callable[[Any], object], near: Sequence[object], first_call_s: float = 0.0
) -> None:
    """Raises SolverError if the backend's result changes after its call has returned.

    `ask` calls the objective at a point that is FAR from those of the two answers in `near`. An
    array that is reused, or not initialised, may hold one of those, and so look right at them.
    A backend that waited for its first answer has shown by that how long its work may take.
    """
    last = _LastResult()
    try:
        answer = numbers(ask(objective.wrapped(last.watching)))
    except Exception:  # that point is no part of the row
        return
    first, second = map(numbers, near)
    with np.errstate(all="ignore"):
        is_new = 10 * norm(second - first) < norm(answer - second) < norm(second) / 2
    with suppress(SolverError):
        objective.check_placement()  # a backend might wait for its result only here
    wait = _BRIEF_WAIT_S if is_new else float(np.clip(1.5 * first_call_s, *_LONG_WAIT_S))
    deadline = time.perf_counter() + wait
    while not last.has_changed and time.perf_counter() < deadline:
        time.sleep(0.001)
    if last.has_changed:
        raise SolverError(
            "its result changed after the call had returned, so its time would be false; wait for "
            "the work to end, and then return"
        )
