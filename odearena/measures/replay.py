"""Repeats a fit step for step, while the backend works at points that it has not seen."""

import math
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

from odearena.measures.points import OwnPoints
from odearena.model.arrays import Array
from odearena.programs.objective import Objective


class _Call(NamedTuple):
    function: Callable[[Array], Any]
    p: Array
    answer: Any  # or the exception


class Replay:
    """An objective whose first fit is recorded, if that ends within `seconds`.

    A fit from another start would take another number of steps. So in a later fit the optimiser
    is given the recorded answers, and the backend is called near each recorded point.
    """

    def __init__(self, objective: Objective, points: OwnPoints, seconds: float) -> None:
        self._objective = objective
        self._points = points
        self._seconds = seconds
        self._deadline = math.inf
        self._recorded: list[_Call] = []
        self._to_come: list[_Call] | None = None  # the last first
        self.likelihood = objective.likelihood

    def loss_and_gradient(self, p: Array) -> Any:
        return self._answer(self._objective.loss_and_gradient, p)

    def residuals_and_jacobian(self, p: Array) -> Any:
        return self._answer(self._objective.residuals_and_jacobian, p)

    def rewind(self) -> None:
        """Prepares for another fit. It is called off the clock."""
        if self._to_come is None and self._recorded:
            first = self._recorded[0]
            with suppress(Exception):
                self._points.tell_apart(first.p, first.answer, first.function)
        self._to_come = [x._replace(p=self._points.near(x.p)) for x in reversed(self._recorded)]

    def _answer(self, function: Callable[[Array], Any], p: Array) -> Any:
        if self._to_come:
            call = self._to_come.pop()
            _tried(function, call.p)
        else:
            call = _Call(function, p, _tried(function, p))
            self._record(call)
        if isinstance(call.answer, Exception):
            raise call.answer
        return call.answer

    def _record(self, call: _Call) -> None:
        """A fit that takes long is not repeated, and its Jacobians could fill the memory."""
        self._deadline = min(self._deadline, perf_counter() + self._seconds)
        if self._to_come is None and perf_counter() < self._deadline:
            self._recorded.append(call)


def _tried(function: Callable[[Array], Any], p: Array) -> Any:
    try:
        return function(p)
    except Exception as error:  # an optimiser steps back from it
        return error
