"""The calls between a backend's first and its timed rounds, which decide how those are made."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from odearena.measure.late import FAR, require_finished
from odearena.measure.points import OwnPoints
from odearena.model.arrays import Array

_CLEARLY = 2  # times as fast
_TRIES = 3  # that must agree on it, since noise only ever adds time
_QUICK_S = 0.5  # a call that takes longer is not looked at for a late result


class Probed(NamedTuple):
    warm_s: float  # of one call
    remembers: bool = False  # it is faster at any point that it has seen
    # The guess is a balance, such as a steady state, and the least move from it changes the work.
    keeps_guess: bool = False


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
        found = self._by_times(self._seconds)
        if found.warm_s < _QUICK_S and not found.keeps_guess:
            far = self._points.shifted(self._guess, FAR)
            require_finished(self._objective, lambda own: self._ask(own, far), near, first_call_s)
        return found

    def _by_times(self, at_new: float) -> Probed:
        """If a new point is slower than the guess, a second call there tells why."""
        at_guess = self._timed(self._guess)
        at_known = math.inf
        for _ in range(_TRIES):
            if at_new < _CLEARLY * at_guess:
                return Probed(at_new)
            p = self._points.near(self._guess)
            try:
                at_new = min(at_new, self._timed(p))
                at_known = min(at_known, self._timed(p))
            except Exception:
                return Probed(at_guess, keeps_guess=True)
            if at_new > _QUICK_S:  # where noise is no such factor
                break
        if at_new > _CLEARLY * at_known:
            return Probed(at_new, remembers=True)
        return (
            Probed(at_guess, keeps_guess=True) if at_new > _CLEARLY * at_guess else Probed(at_new)
        )

    def _timed(self, p: Array) -> float:
        self._call(p)
        return self._seconds

    def _call(self, p: Array) -> object:
        p = p.copy()
        began = perf_counter()
        self._answer = self._ask(self._objective, p)
        self._seconds = perf_counter() - began
        return self._answer
