"""Finds the tolerance at which a backend reaches an error, and times such calls in turns.

A call is the gradient at the guess and at the points of a fit, and its error is that of its worst
point, as in a run's row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from time import process_time
from typing import NamedTuple

import numpy as np
from turns import in_turns

from odearena import Array, Backend, SolverError
from odearena.catalog.backend_ref import BackendRef
from odearena.catalog.problems import load_problem
from odearena.measures.cell import Cell
from odearena.programs import runtime
from odearena.programs.objective import Objective
from odearena.reference.cache import cached_at_guess, cached_fit_path
from odearena.reference.nearby import off_nominal

# The tolerance is 10 ** -digits.
_FEWEST_DIGITS = 1.0
_MOST_DIGITS = 13.0
_SETTLED_DIGITS = 3.0  # with fewer, a solve can be slow because so many of its steps fail
_LONGEST_STRIDE = 2.0
# Each of these two leaves about 7% of a fifth-order method's time open.
_FINEST_STRIDE = 0.15
_NEAR = 0.7  # of the error
_AROUND = (-0.9, -0.6, -0.3, 0.3, 0.6, 0.9)  # digits
_SHORT_S = 0.1  # a shorter first call can take twice as long as the next
_SHORTEST_TURN_S = 2e-3  # since the first call after another backend's starts with cold caches


class Workload:
    """A problem with the reference at each of the points where its gradient is taken."""

    def __init__(self, name: str) -> None:
        self.problem = off_nominal(load_problem(name))
        at_guess = cached_at_guess(self.problem)
        path = cached_fit_path(self.problem, at_guess).points if self.problem.has_optimum else []
        self.rights = [right.against_terms() for right in (at_guess, *path)]
        self.state_scale = at_guess.survey.state_scale

    def build(
        self, backend: Backend, tol: float, *, sweep: bool, earlier: Objective | None = None
    ) -> Objective:
        """Builds the backend as a row does. In a sweep, it may share the code of an earlier one."""
        runtime.start(backend, "cpu", "float64")
        cell = Cell(self.problem, BackendRef.of(backend, Path(__file__)), tol=tol)
        settings = replace(cell.settings(self.state_scale), sweep=sweep)
        reused = earlier.with_tolerance(settings) if earlier else None
        return reused or Objective(backend, self.problem, settings, stacks=cell.stacks)

    def call(self, objective: Objective) -> Callable[[], list[Array]]:
        """Gives the function that takes the gradient at each point."""
        loss_and_gradient = objective.for_repeats().loss_and_gradient
        points = [right.parameters for right in self.rights]
        return lambda: [loss_and_gradient(p)[1] for p in points]

    def error(self, gradients: Sequence[Array]) -> float:
        pairs = zip(self.rights, gradients, strict=True)
        errors = [right.gradient.error(gradient) for right, gradient in pairs]
        return max(errors) if np.isfinite(errors).all() else math.inf


class Attempt(NamedTuple):
    """A backend at one tolerance. If its solve failed, the error is infinite.

    Attributes:
        seconds: The rough time of one warm call.
        is_exhausted: It ran out of steps, as it would at any tighter tolerance.
    """

    tol: float
    error: float
    seconds: float
    call: Callable[[], object]
    is_exhausted: bool = False

    @property
    def digits(self) -> float:
        return -math.log10(self.tol)


class Ladder:
    """Tries one backend at ever tighter tolerances, each of them once."""

    def __init__(self, workload: Workload, backend: Backend) -> None:
        self.workload = workload
        self.backend = backend
        self.attempts: dict[float, Attempt] = {}
        self.failure = ""  # the cause of the latest solve that failed
        self._objective: Objective | None = None

    def attempt(self, digits: float) -> Attempt:
        if digits in self.attempts:
            return self.attempts[digits]
        tol = 10.0**-digits
        try:
            self._objective = self.workload.build(
                self.backend, tol, sweep=True, earlier=self._objective
            )
            call = self.workload.call(self._objective)
            compilations = runtime.compilation_counter(self.backend.framework)
            compiled_before = compilations()
            began = process_time()
            error = self.workload.error(call())
            seconds = process_time() - began
            # A library without a framework compiles at its first call, and nothing counts that.
            is_cold = self.backend.framework == "numpy" or compilations() > compiled_before
            if is_cold or seconds < _SHORT_S:
                seconds = seconds_of(call)
            attempt = Attempt(tol, error, seconds, call)
        except SolverError as failure:
            self.failure = str(failure)
            attempt = Attempt(tol, math.inf, 0.0, list, "limit of" in self.failure)
        self.attempts[digits] = attempt
        return attempt

    def loosest(
        self, error: float, patience: float = math.inf, start: float = _FEWEST_DIGITS
    ) -> Attempt | None:
        """Gives the loosest attempt that reaches the error, or None if there is none.

        It also gives None once a warm call that misses the error takes over `patience` seconds. The
        search begins at the tightest attempt so far, or else at `start` digits.
        """
        digits = max(self.attempts, default=start)
        too_few = None
        while (attempt := self.attempt(digits)).error > error:
            if digits >= _SETTLED_DIGITS and attempt.is_exhausted:
                return None
            if digits >= _SETTLED_DIGITS and attempt.seconds > patience:
                self.failure = "it is far slower than the best"
                return None
            if digits >= _MOST_DIGITS:
                self.failure = self.failure or "no tolerance reaches the error"
                return None
            too_few = digits
            digits = min(digits + _stride(attempt.error, error), _MOST_DIGITS)
        while too_few is None:
            if digits <= _FEWEST_DIGITS or attempt.error >= _NEAR * error:
                return attempt
            fewer = max(digits - _stride(attempt.error, error), _FEWEST_DIGITS)
            if self.attempt(fewer).error > error:
                too_few = fewer
            else:
                digits = fewer
                attempt = self.attempt(digits)
        if self.attempt(too_few).seconds > patience:
            return attempt
        return self._between(too_few, digits, error)

    def _between(self, too_few: float, enough: float, error: float) -> Attempt:
        """Narrows the span by the secant through its ends, on logarithmic scales."""
        while enough - too_few > _FINEST_STRIDE and self.attempt(enough).error < _NEAR * error:
            over = math.log10(self.attempt(too_few).error / error)
            under = math.log10(error / max(self.attempt(enough).error, 1e-16))
            share = np.clip(over / (over + under), 0.2, 0.8) if over < math.inf else 0.5
            middle = too_few + float(share) * (enough - too_few)
            if self.attempt(middle).error <= error:
                enough = middle
            else:
                too_few = middle
        return self.attempt(enough)

    def without_luck(self, attempt: Attempt, error: float) -> Attempt:
        """Gives the attempt at which the trend of the errors around this one reaches the error.

        The error of a difference or of a multistep method jumps about from one tolerance to the
        next, and the loosest that happens to reach the error can be a fifth too fast or too slow.
        """
        if attempt.digits <= _FEWEST_DIGITS:
            return attempt
        around = [self.attempt(attempt.digits + shift) for shift in _AROUND]
        solved = [each for each in (attempt, *around) if 0 < each.error < math.inf]
        if len(solved) <= len(_AROUND):
            return attempt
        digits = [each.digits for each in solved]
        slope, intercept = np.polyfit(digits, np.log10([each.error for each in solved]), 1)
        reached = (math.log10(error) - intercept) / slope
        return self.attempt(reached) if min(digits) < reached < max(digits) else attempt

    def as_in_a_row(self, attempt: Attempt) -> Callable[[], object]:
        """Gives the warm call with its tolerance compiled in, which a sweep may not have."""
        call = self.workload.call(self.workload.build(self.backend, attempt.tol, sweep=False))
        call()
        return call


def _stride(error: float, wanted: float) -> float:
    """Gives the digits by which to move. The error is about in proportion to the tolerance."""
    missing = abs(math.log10(max(error, 1e-16) / wanted))
    return min(missing + _FINEST_STRIDE, _LONGEST_STRIDE)


def seconds_of(call: Callable[[], object]) -> float:
    """Gives the processor's time for a warm call: the least of a few, or of one if it is long."""
    least = math.inf
    end = process_time() + 0.02
    while process_time() < end:
        began = process_time()
        call()
        least = min(least, process_time() - began)
    return least


def times_in_turns(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    fewest: int,
    turn_s: float = _SHORTEST_TURN_S,
) -> Array:
    """Gives each call's time in each round. A turn repeats a short call, and counts the mean."""
    counts = [math.ceil(turn_s / seconds_of(call)) for call in calls]

    def repeated(call: Callable[[], object], count: int) -> Callable[[], None]:
        def turn() -> None:
            for _ in range(count):
                call()

        return turn

    turns = [repeated(call, count) for call, count in zip(calls, counts, strict=True)]
    times: Array = in_turns(turns, seconds, fewest) / np.array(counts)
    return times


def ratios_to(times: Array, column: int) -> Array:
    """Gives the median over the rounds of each call's time over that of one of them."""
    ratios: Array = np.median(times / times[:, [column]], axis=0)
    return ratios
