"""Finds the tolerance at which a backend reaches an error, and times such calls in turns.

A call is the gradient at the guess and at the points of a fit, and its error is that of its worst
point, as in a run's row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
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

# The tolerance is 10 ** -digits.
_FEWEST_DIGITS = 1
_MOST_DIGITS = 13
_SETTLED_DIGITS = 3  # with fewer, a solve can be slow because so many of its steps fail
_HALVINGS = 3  # of a decade, which leaves 6% of a fifth-order method's time open
_SHORTEST_TURN_S = 2e-3  # since the first call after another backend's starts with cold caches


class Workload:
    """A problem with the reference at each of the points where its gradient is taken."""

    def __init__(self, name: str) -> None:
        self.problem = load_problem(name)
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
        seconds: The time of one call, which is rough and may include compiling.
        is_exhausted: It ran out of steps, as it would at any tighter tolerance.
    """

    tol: float
    error: float
    seconds: float
    call: Callable[[], object]
    is_exhausted: bool = False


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
            began = perf_counter()
            error = self.workload.error(call())
            attempt = Attempt(tol, error, perf_counter() - began, call)
        except SolverError as failure:
            self.failure = str(failure)
            attempt = Attempt(tol, math.inf, 0.0, list, "limit of" in self.failure)
        self.attempts[digits] = attempt
        return attempt

    def loosest(self, error: float, patience: float = math.inf) -> Attempt | None:
        """Gives the loosest attempt that reaches the error, or None if there is none.

        It also gives None once a warm call that misses the error takes over `patience` seconds.
        One that reaches the error in such a time is given as it is.
        """
        for digits in range(_FEWEST_DIGITS, _MOST_DIGITS + 1):
            attempt = self.attempt(digits)
            is_slow = attempt.seconds > patience and seconds_of(attempt.call) > patience
            if attempt.error <= error:
                is_final = is_slow or digits == _FEWEST_DIGITS
                return attempt if is_final else self._between(digits, error)
            if digits >= _SETTLED_DIGITS and attempt.is_exhausted:
                return None
            if digits >= _SETTLED_DIGITS and is_slow:
                self.failure = "it is far slower than the best"
                return None
        self.failure = self.failure or "no tolerance reaches the error"
        return None

    def _between(self, enough: float, error: float) -> Attempt:
        too_few = enough - 1
        for _ in range(_HALVINGS):
            middle = (too_few + enough) / 2
            if self.attempt(middle).error <= error:
                enough = middle
            else:
                too_few = middle
        return self.attempt(enough)

    def as_in_a_row(self, attempt: Attempt) -> Callable[[], object]:
        """Gives the warm call with its tolerance compiled in, which a sweep may not have."""
        call = self.workload.call(self.workload.build(self.backend, attempt.tol, sweep=False))
        call()
        return call


def seconds_of(call: Callable[[], object]) -> float:
    """Gives the time of a warm call: the least of a few, or of one if it is long."""
    least = math.inf
    end = perf_counter() + 0.02
    while perf_counter() < end:
        began = perf_counter()
        call()
        least = min(least, perf_counter() - began)
    return least


def times_in_turns(calls: Sequence[Callable[[], object]], seconds: float, fewest: int) -> Array:
    """Gives each call's time in each round. A turn repeats a short call, and counts the mean."""
    counts = [math.ceil(_SHORTEST_TURN_S / seconds_of(call)) for call in calls]

    def repeated(call: Callable[[], object], count: int) -> Callable[[], None]:
        def turn() -> None:
            for _ in range(count):
                call()

        return turn

    turns = [repeated(call, count) for call, count in zip(calls, counts, strict=True)]
    return in_turns(turns, seconds, fewest) / np.array(counts)


def ratios_to(times: Array, column: int) -> Array:
    """Gives the median over the rounds of each call's time over that of one of them."""
    ratios: Array = np.median(times / times[:, [column]], axis=0)
    return ratios
