"""Repeats a fit step for step, while the backend works on numbers that it has not seen."""

import math
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import NamedTuple, TypeVar

from odearena.measures.builders import Built
from odearena.measures.contract import Searchable
from odearena.measures.network import NetworkObjective
from odearena.model.arrays import Array
from odearena.programs.objective import Objective
from odearena.timing.points import OwnPoints
from odearena.timing.rounds import SLOW_S, WarmRounds

_Answer = TypeVar("_Answer")


class Replay(NamedTuple):
    """An objective for fits that are timed repeatedly. `rewind` prepares it for the next one."""

    objective: Searchable
    rewind: Callable[[], None]


def replay_of(objective: Built, points: OwnPoints, rounds: WarmRounds) -> Replay:
    """Makes an objective's fit repeatable if it is quick, and has it take turns if it is slow."""
    if isinstance(objective, NetworkObjective):
        return _with_moving_data(objective, points)
    recording = _RecordedObjective(objective, points, rounds)
    return Replay(recording, recording.rewind)


def _with_moving_data(objective: NetworkObjective, points: OwnPoints) -> Replay:
    """Gives each training its own data. Its epochs are fixed, so its work stays the same."""
    repeated = copy(objective)

    def rewind() -> None:
        repeated.reading_weights = points.near(objective.reading_weights)

    return Replay(repeated, rewind)


class _RecordedCall(NamedTuple):
    """A call of the first fit. Its `answer` is the exception if it raised one."""

    function: Callable[[Array], object]
    p: Array
    answer: object


class _RecordedObjective:
    """A solver's objective whose first fit is recorded, if that ends within SLOW_S.

    A fit from another start would take another number of steps. So in a later fit the optimiser
    is given the recorded answers, and the backend is called near each recorded point.
    """

    def __init__(self, objective: Objective, points: OwnPoints, rounds: WarmRounds) -> None:
        self.likelihood = objective.likelihood
        self._objective = objective
        self._points = points
        self._rounds = rounds
        self._deadline = math.inf
        self._recorded: list[_RecordedCall] = []
        # The calls that the fit in hand has yet to make, the last first. None in the first fit.
        self._to_come: list[_RecordedCall] | None = None

    def loss_and_gradient(self, p: Array) -> tuple[float, Array]:
        return self._answer(self._objective.loss_and_gradient, p)

    def residuals_and_jacobian(self, p: Array) -> tuple[Array, Array]:
        return self._answer(self._objective.residuals_and_jacobian, p)

    def rewind(self) -> None:
        """Prepares for another fit. It is called between the rounds."""
        if self._to_come is None and self._recorded:
            first = self._recorded[0]
            with suppress(Exception):
                self._points.tell_apart(first.p, first.answer, first.function)
        self._to_come = [
            call._replace(p=self._points.near(call.p)) for call in reversed(self._recorded)
        ]

    def _answer(self, function: Callable[[Array], _Answer], p: Array) -> _Answer:
        if self._to_come:
            call = self._to_come.pop()
            _answer_or_error(function, call.p)
        else:
            call = _RecordedCall(function, p, _answer_or_error(function, p))
            self._record(call)
        self._rounds.give_way_within_round()
        if isinstance(call.answer, Exception):
            raise call.answer
        return call.answer  # type: ignore[return-value]  # a cast would be a call in a timed round

    def _record(self, call: _RecordedCall) -> None:
        """Keeps a call of the first fit until the time is up.

        A fit that takes longer is not repeated, and its Jacobians could fill the memory.
        """
        now = self._rounds.clock()
        self._deadline = min(self._deadline, now + SLOW_S)
        if self._to_come is None and now < self._deadline:
            self._recorded.append(call)


def _answer_or_error(function: Callable[[Array], object], p: Array) -> object:
    try:
        return function(p)
    except Exception as error:  # an optimiser steps back from it
        return error
