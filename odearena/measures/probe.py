"""The calls between a backend's first and its timed rounds, which decide how those are made."""

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from odearena.measures.late import FAR, require_finished
from odearena.measures.points import OwnPoints, numbers
from odearena.model.arrays import Array
from odearena.reference.at_guess import AtGuess

_CLEARLY = 2  # times as fast
_TRIES = 3  # that must agree on it, since noise only ever adds time
_CLEAR_CHANGE = 1e-4  # of a loss, which even float32 shows
_QUICK_S = 0.1  # a call that takes longer is made as seldom as it can be


class Probed(NamedTuple):
    warm_s: float  # of one call
    remembers: bool = False  # it is faster at any point that it has seen
    # The guess is a balance, such as a steady state, and the least move from it changes the work.
    keeps_guess: bool = False
    constant_at: Array | None = None  # a point well away, if it gave the guess's answer there


def should_have_changed(right: AtGuess, p: Array) -> bool:
    """Whether the reference's loss at `p` is clearly not that at its own point."""
    change = float(right.gradient.value @ (p - right.parameters))
    return abs(change) > _CLEAR_CHANGE * abs(float(right.loss.value))


class Probe:
    """`ask` calls an objective at a point. The first call, at `guess`, has been made."""

    def __init__(
        self, objective: Any, ask: Callable[[Any, Array], object], guess: Array, points: OwnPoints
    ) -> None:
        self._objective = objective
        self._ask = ask
        self._guess = guess
        self._points = points
        self._answer: object = None  # of the latest call
        self._seconds = 0.0  # that it took

    def result(self, first_answer: object, first_call_s: float) -> Probed:
        try:
            self._points.tell_apart(self._guess, first_answer, self._call)
        except Exception:  # the backend was only asked for the guess
            return Probed(self._timed(self._guess), keeps_guess=True)
        near = [first_answer, self._answer]
        is_quick = self._seconds < _QUICK_S
        found = self._by_times(self._seconds)
        if is_quick:
            far = self._points.shifted(self._guess, FAR)
            require_finished(self._objective, partial(self._call_with, p=far), near, first_call_s)
            is_constant = np.array_equal(numbers(self._answer), numbers(first_answer))
            found = found._replace(constant_at=far if is_constant else None)
        return found

    def _by_times(self, at_new: float) -> Probed:
        """If a new point is slower than the guess, a second call there tells why."""
        is_quick = at_new < _QUICK_S
        at_guess = min(self._timed(self._guess) for _ in range(_TRIES if is_quick else 1))
        at_known = math.inf
        try:
            if is_quick:  # that point was nearer than those of the rounds will be
                at_new = self._timed(self._points.near(self._guess))
            for _ in range(_TRIES if is_quick else 1):
                if at_new > _CLEARLY * at_guess:
                    p = self._points.near(self._guess)
                    at_new = min(at_new, self._timed(p))
                    at_known = min(at_known, self._timed(p))
        except Exception:
            return Probed(at_guess, keeps_guess=True)
        if at_new > _CLEARLY * at_known:
            return Probed(at_new, remembers=True)
        if at_new > _CLEARLY * at_guess:
            return Probed(at_guess, keeps_guess=True)
        return Probed(at_new)

    def _timed(self, p: Array) -> float:
        self._call(p)
        return self._seconds

    def _call(self, p: Array) -> object:
        return self._call_with(self._objective, p)

    def _call_with(self, objective: Any, p: Array) -> object:
        p = p.copy()
        self._answer = None
        began = perf_counter()
        self._answer = self._ask(objective, p)
        self._seconds = perf_counter() - began
        return self._answer
