"""The calls between a backend's first and its timed rounds, which decide how those are made."""

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from odearena.measures.builders import Built
from odearena.model.arrays import Array
from odearena.reference.at_guess import AtGuess
from odearena.timing.late import FAR, require_finished
from odearena.timing.points import OwnPoints, numbers

# One call is clearly faster than another if it is this many times as fast.
_CLEARLY = 2
# The least time of this many tries counts, since noise only ever adds time.
_TRIES = 3
# Even float32 shows a change of this share of a loss.
_CLEAR_CHANGE = 1e-4
# A call that takes longer than this is made as seldom as it can be.
_QUICK_S = 0.1


class Probed(NamedTuple):
    """What the probe has found out about a backend.

    Attributes:
        warm_s: The seconds of one warm call.
        remembers: It is faster at any point that it has seen.
        keeps_guess: The guess is a balance, such as a steady state, and the least move from it
            changes the work. So the rounds stay at the guess.
        constant_at: A point well away from the guess, if it gave the guess's answer there.
    """

    warm_s: float
    remembers: bool = False
    keeps_guess: bool = False
    constant_at: Array | None = None


def should_have_changed(right: AtGuess, p: Array) -> bool:
    """Whether the reference's loss at `p` is clearly not that at its own point."""
    change = float(right.gradient.value @ (p - right.parameters))
    return abs(change) > _CLEAR_CHANGE * abs(float(right.loss.value))


class Probe:
    """Probes an objective whose first call, at `guess`, has been made.

    `call_at` makes the timed call of an objective at a point.
    """

    def __init__(
        self,
        objective: Built,
        call_at: Callable[[Built, Array], object],
        guess: Array,
        points: OwnPoints,
    ) -> None:
        self._objective = objective
        self._call_at = call_at
        self._guess = guess
        self._points = points
        self._latest_answer: object = None
        self._latest_s = 0.0

    def result(self, first_answer: object, first_call_s: float) -> Probed:
        """Makes the calls. Raises SolverError if a result changes after its call has returned."""
        try:
            self._points.tell_apart(self._guess, first_answer, self._call)
        except Exception:  # the backend was only asked for the guess
            return Probed(self._seconds_at(self._guess), keeps_guess=True)
        near_answers = [first_answer, self._latest_answer]
        is_quick = self._latest_s < _QUICK_S
        probed = self._by_times(self._latest_s)
        if not is_quick:
            return probed
        far = self._points.shifted(self._guess, FAR)
        call_far = partial(self._call_with, p=far)
        require_finished(self._objective, call_far, near_answers, first_call_s)
        if np.array_equal(numbers(self._latest_answer), numbers(first_answer)):
            return probed._replace(constant_at=far)
        return probed

    def _by_times(self, at_new: float) -> Probed:
        """Compares the seconds at a new point with those at the guess.

        If the new point is slower, a second call there tells whether the backend remembers.
        """
        is_quick = at_new < _QUICK_S
        tries = _TRIES if is_quick else 1
        at_guess = min(self._seconds_at(self._guess) for _ in range(tries))
        at_known = math.inf
        try:
            if is_quick:  # that point was nearer than those of the rounds will be
                at_new = self._seconds_at(self._points.near(self._guess))
            for _ in range(tries):
                if at_new > _CLEARLY * at_guess:
                    p = self._points.near(self._guess)
                    at_new = min(at_new, self._seconds_at(p))
                    at_known = min(at_known, self._seconds_at(p))
        except Exception:  # the backend was only asked for the guess
            return Probed(at_guess, keeps_guess=True)
        if at_new > _CLEARLY * at_known:
            return Probed(at_new, remembers=True)
        if at_new > _CLEARLY * at_guess:
            return Probed(at_guess, keeps_guess=True)
        return Probed(at_new)

    def _seconds_at(self, p: Array) -> float:
        self._call(p)
        return self._latest_s

    def _call(self, p: Array) -> object:
        return self._call_with(self._objective, p)

    def _call_with(self, objective: Built, p: Array) -> object:
        p = p.copy()
        self._latest_answer = None
        began = perf_counter()
        self._latest_answer = self._call_at(objective, p)
        self._latest_s = perf_counter() - began
        return self._latest_answer
