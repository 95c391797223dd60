"""Chooses a fixed step for a tolerance, as a careful user would: by halving it at the guess."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from odearena.base.errors import SolverError
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.model import Model
from odearena.programs.contract import Settings
from odearena.programs.in_numpy.difference_solver import difference_solver
from odearena.programs.stack import Stack

# The classical Runge-Kutta method: each later stage's factors, and then the weights of the step.
RK4 = ((0.5,), (0, 0.5), (0, 0, 1), (1 / 6, 1 / 3, 1 / 3, 1 / 6))

_MOST_MEMBERS = 8  # of a stack, which stand for the others
_BESIDE = 0.1  # of each parameter's size

_Tableau = Sequence[Sequence[float]]


def longest_step(
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    tableau: _Tableau = RK4,
    order: int = 4,
    interpolates: bool = False,
) -> float:
    """Gives the longest fixed step with which an explicit Runge-Kutta method meets the tolerances.

    The backend should cut the span between two times into the fewest equal steps that are no longer
    than this. The step is found in NumPy, by halving it until the states no longer change. That is
    done at the guess and at a point beside it, since the state may be at rest at the guess. Nothing
    controls the error at other parameters.

    Args:
        model: The model that `build` was given.
        experiment: The experiment or the Stack that `build` was given.
        settings: The settings that `build` was given.
        tableau: The factors of each stage after the first, and then the weights of the step. The
            default is the classical method of four stages.
        order: The method's order.
        interpolates: The backend interpolates at the times, and cuts a whole segment into equal
            steps. A step may then be longer than the span between two times.

    Raises:
        SolverError: No step meets the tolerances within the step limit.
    """
    members = _members(experiment)
    points = _points(model)
    gaps = [np.diff(each.times[each.edges] if interpolates else each.times) for each in members]
    longest_gap = max(of_member.max(initial=0) for of_member in gaps)
    if not longest_gap:
        return math.inf

    def states(count: int) -> Array:
        """Solves with that many steps in the longest gap that is cut into steps."""
        solve = partial(_solve, tableau, _step_for(longest_gap, count), interpolates)
        solvers = [difference_solver(solve, model, each, settings, step=1) for each in members]
        drivers = [solver.driver() for solver in solvers if solver.driver]
        return np.array([[driver.states(p) for driver in drivers] for p in points])

    count = 1
    coarse = states(count)
    while _steps_of(gaps, _step_for(longest_gap, count)) <= settings.max_steps:
        fine = states(2 * count)
        error = _error(coarse, fine, settings) / (1 - 2.0**-order)  # by Richardson's rule
        if error <= 1:
            # The error goes with the step to the power of the order, unless that nears instability.
            fewer = max(math.ceil(count * error ** (1 / order)), count // 2 + 1)
            is_enough = fewer < count and _error(states(fewer), fine, settings) <= 1
            return _step_for(longest_gap, fewer if is_enough else count)
        count *= 2
        coarse = fine
    raise SolverError.step_limit(settings.max_steps)


def _members(experiment: Experiment) -> list[Experiment]:
    if not isinstance(experiment, Stack):
        return [experiment]
    every = math.ceil(experiment.size / _MOST_MEMBERS)
    return [experiment.member(number) for number in range(0, experiment.size, every)]


def _points(model: Model) -> Array:
    """Gives the guess and a point beside it, within the bounds."""
    guess = np.array([parameter.guess for parameter in model.parameters])
    sizes = np.array([parameter.size for parameter in model.parameters])
    lower = [parameter.lower for parameter in model.parameters]
    upper = [parameter.upper for parameter in model.parameters]
    shares = np.random.default_rng(0).uniform(-_BESIDE, _BESIDE, len(guess))
    return np.array([guess, np.clip(guess + shares * sizes, lower, upper)])


def _step_for(gap: float, count: int) -> float:
    """Gives a step of which that many cover the gap, and also a gap that rounding made longer."""
    return float(gap / count * (1 + 1e-5))


def _steps_of(gaps: Sequence[Array], step: float) -> int:
    return max(int(np.ceil(of_member / step).sum()) for of_member in gaps)


def _error(coarse: Array, fine: Array, settings: Settings) -> float:
    """Gives the largest difference in units of the tolerance. Each array is (2, B, T, N)."""
    with np.errstate(all="ignore"):
        scale = settings.atol + settings.rtol * np.abs(fine).max(axis=2, keepdims=True)
        at_guess, beside = (np.abs(coarse - fine) / scale).max(axis=(1, 2, 3))
    if not math.isfinite(at_guess):
        return math.inf
    # The model may have no solution beside the guess.
    return float(max(at_guess, beside) if math.isfinite(beside) else at_guess)


def _solve(
    tableau: _Tableau,
    step: float,
    interpolates: bool,
    rate: Callable[..., Any],
    y0: Array,
    times: Array,
    u: Any,
    p: Any,
    settings: Settings,
    first_step: float | None,
) -> tuple[Array, int]:
    """Solves one smooth problem, as `difference_solver` asks. A failed solve gives NaN."""
    rows = [np.array(row) for row in tableau]
    offsets = [float(row.sum()) for row in rows]
    slopes = np.empty((len(rows), len(y0)))
    ys = np.full((len(times), len(y0)), np.nan)
    ys[0] = y = y0

    def after_step(t: float, y: Array, h: float) -> Array:
        stage = y
        offset = 0.0
        for known, row in enumerate(rows, 1):
            slopes[known - 1] = rate(t + offset * h, stage, u, p)
            stage = y + h * (row @ slopes[:known])
            offset = offsets[known - 1]
        return stage

    moments = times.tolist()
    stops = [0, len(times) - 1] if interpolates else range(len(times))
    try:
        for first, last in pairwise(stops):
            span = moments[last] - moments[first]
            count = math.ceil(span / step)
            k = first + 1
            for number in range(count):
                h = span / count
                t = moments[first] + number * h
                # A shorter step stands for the interpolation, at each time within this step.
                while k < last and moments[k] < t + h:
                    ys[k] = after_step(t, y, moments[k] - t)
                    k += 1
                y = after_step(t, y, h)
            ys[k : last + 1] = y
    except (ArithmeticError, ValueError):  # as `math` raises them outside a function's domain
        pass
    return ys, 0
