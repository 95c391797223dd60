"""Chooses a fixed step for a tolerance, as a careful user would: by refining it at the guess."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from odearena.base.errors import SolverError, UnsupportedError
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.model import Model
from odearena.programs.contract import Settings
from odearena.programs.in_numpy.difference_solver import difference_solver
from odearena.programs.stack import Stack

# Each has the later stages' factors, and then the weights of the step.
TABLEAUX = {
    "RK4": ((0.5,), (0, 0.5), (0, 0, 1), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
    "Tsit5": (
        (0.161,),
        (-0.008480655492356989, 0.335480655492357),
        (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
        (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
        (
            5.86145544294642,
            -12.92096931784711,
            8.159367898576159,
            -0.071584973281401,
            -0.028269050394068383,
        ),
        (
            0.09646076681806523,
            0.01,
            0.4798896504144996,
            1.379008574103742,
            -3.290069515436081,
            2.324710524099774,
        ),
    ),
}

# The finer solve cuts each step at this share. Halves could miss what the whole steps miss, as they
# do if the rate has a period that divides the step.
_GOLDEN = (3 - math.sqrt(5)) / 2
_BESIDE = 0.1  # of each parameter's size

_Tableau = Sequence[Sequence[float]]


def longest_step(
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    tableau: _Tableau | Literal["RK4", "Tsit5"] = "RK4",
    order: int = 4,
    interpolates: bool = False,
    interpolant: Array | None = None,
) -> float:
    """Gives the longest fixed step with which an explicit Runge-Kutta method meets the tolerances.

    The backend should cut the span between two times into the fewest equal steps that are no longer
    than this. The step is found in NumPy, by shortening it until a finer solve gives the same
    states. That is done for every member of a stack, at the guess and at a point beside it, since
    the state may be at rest at the guess. Nothing controls the error at other parameters, or in
    another experiment.

    Args:
        model: The model that `build` was given.
        experiment: The experiment or the Stack that `build` was given.
        settings: The settings that `build` was given.
        tableau: The factors of each stage after the first, and then the weights of the step. The
            classical method of four stages and Tsitouras's can be given by their names.
        order: The method's order.
        interpolates: The backend interpolates at the times, and cuts a whole segment into equal
            steps. A step may then be longer than the span between two times.
        interpolant: It is needed if the interpolation is far less accurate than a step. It has a
            row for each stage and one for the rate at the step's end. A row gives the weight at the
            share θ of the step as θ times a polynomial, with the highest power first.

    Raises:
        SolverError: No step meets the tolerances within the step limit.
    """
    longest_gap = _gaps(experiment, interpolates).max(initial=0)
    if not longest_gap:
        return math.inf
    step = _step_for(longest_gap, 1)
    rows = TABLEAUX[tableau] if isinstance(tableau, str) else tableau
    for part in _parts(model, experiment, settings):
        pilot = _Pilot(model, part, settings, _Method(rows, order, interpolates, interpolant))
        step = pilot.step_within(step)
    return step


class _Method(NamedTuple):
    tableau: _Tableau
    order: int
    interpolates: bool
    interpolant: Array | None


def _gaps(experiment: Experiment, interpolates: bool) -> Array:
    """Gives the spans that are each cut into equal steps."""
    times = experiment.times
    return np.diff(times[experiment.edges] if interpolates else times, axis=0)


def _parts(model: Model, experiment: Experiment, settings: Settings) -> list[Experiment]:
    """Gives a stack whole if NumPy can solve it as one state, and otherwise its members."""
    if not isinstance(experiment, Stack):
        return [experiment]
    try:
        _driver(model, experiment, settings)
    except UnsupportedError:
        return [experiment.member(number) for number in range(experiment.size)]
    return [experiment]


def _driver(model: Model, experiment: Experiment, settings: Settings) -> Any:
    """Gives a driver for the record, which lacks only its `solve`."""
    solve: Any = None
    solver = difference_solver(solve, model, experiment, settings, step=1)
    assert solver.driver
    return solver.driver()


class _Pilot:
    """Tries fixed steps on one experiment, or on one stack of members with the same times."""

    def __init__(
        self, model: Model, experiment: Experiment, settings: Settings, method: _Method
    ) -> None:
        self._driver = _driver(model, experiment, settings)
        self._points = _points(model, experiment, settings)
        self._settings = settings
        self._method = method
        self._gaps = _gaps(experiment, method.interpolates)

    def step_within(self, longest: float) -> float:
        """Gives that step if it meets the tolerances here, and otherwise a shorter one."""
        gap = self._gaps.max()
        step = longest
        count = math.ceil(gap / step)
        too_few = count - 1
        while (error := self._error_at(step)) > 1:
            too_few = count
            count *= 2
            step = _step_for(gap, count)
        # The error goes with the step to the power of the order, unless that nears instability.
        fewer = max(math.ceil(count * error ** (1 / self._method.order)), too_few + 1)
        if fewer < count and self._error_at(_step_for(gap, fewer)) <= 1:
            return _step_for(gap, fewer)
        return step

    def _error_at(self, step: float) -> float:
        """Estimates the largest error in units of the tolerance, by Richardson's rule."""
        if np.ceil(self._gaps / step).sum() > self._settings.max_steps:
            raise SolverError.step_limit(self._settings.max_steps)
        shares = (_GOLDEN, 1 - _GOLDEN)
        left_in_finer = sum(share ** (self._method.order + 1) for share in shares)
        difference = _difference(
            self._states(step, (1.0,)), self._states(step, shares), self._settings
        )
        return float(difference / (1 - left_in_finer))

    def _states(self, step: float, shares: Sequence[float]) -> Array:
        self._driver.solve = partial(_solve, self._method, step, shares)
        return np.array([self._driver.states(p) for p in self._points])


def _points(model: Model, experiment: Experiment, settings: Settings) -> Array:
    """Gives the experiment's own guess and a point beside it, within the bounds."""
    guess = np.array([parameter.guess for parameter in model.parameters])
    if settings.problem_guess is not None:
        guess = experiment.own(settings.problem_guess)
    sizes = np.where(guess, abs(guess), [parameter.size for parameter in model.parameters])
    lower = np.minimum(guess, [parameter.lower for parameter in model.parameters])
    upper = np.maximum(guess, [parameter.upper for parameter in model.parameters])
    shares = np.random.default_rng(0).uniform(-_BESIDE, _BESIDE, len(guess))
    return np.array([guess, np.clip(guess + shares * sizes, lower, upper)])


def _step_for(gap: float, count: int) -> float:
    """Gives a step of which that many cover the gap, and also a gap that rounding made longer."""
    return float(gap / count * (1 + 1e-5))


def _difference(coarse: Array, fine: Array, settings: Settings) -> float:
    """Gives the largest one in units of the tolerance. Both have the point and the time first."""
    with np.errstate(all="ignore"):
        scale = settings.atol + settings.rtol * np.abs(fine).max(axis=1, keepdims=True)
        at_guess, beside = (np.abs(coarse - fine) / scale).reshape(2, -1).max(axis=1)
    if not math.isfinite(at_guess):
        return math.inf
    # The model may have no solution beside the guess.
    return float(max(at_guess, beside) if math.isfinite(beside) else at_guess)


def _solve(
    method: _Method,
    step: float,
    shares: Sequence[float],
    rate: Callable[..., Any],
    y0: Array,
    times: Array,
    u: Any,
    p: Any,
    settings: Settings,
    first_step: float | None,
) -> tuple[Array, int]:
    """Solves one smooth problem, as `difference_solver` asks. A failed solve gives NaN.

    Each step is taken in pieces with those shares of its length.
    """
    rows = [np.array(row) for row in method.tableau]
    offsets = [float(row.sum()) for row in rows]
    slopes = np.empty((len(rows), len(y0)))
    ys = np.full((len(times), len(y0)), np.nan)
    ys[0] = y = y0

    def after_piece(t: float, y: Array, h: float) -> Array:
        stage = y
        offset = 0.0
        for known, row in enumerate(rows, 1):
            slopes[known - 1] = rate(t + offset * h, stage, u, p)
            stage = y + h * (row @ slopes[:known])
            offset = offsets[known - 1]
        return stage

    def after_step(t: float, y: Array, h: float) -> Array:
        for share in shares:
            y = after_piece(t, y, share * h)
            t += share * h
        return y

    def within_step(t: float, y: Array, h: float, elapsed: float) -> Array:
        if method.interpolant is None or len(shares) > 1:  # a shorter step stands for it
            return after_step(t, y, elapsed)
        at_end = rate(t + h, after_piece(t, y, h), u, p)
        powers = np.arange(method.interpolant.shape[1], 0, -1)
        weights = method.interpolant @ (elapsed / h) ** powers
        state: Array = y + h * (weights @ np.vstack([slopes, at_end]))
        return state

    moments = times.tolist()
    stops = [0, len(times) - 1] if method.interpolates else range(len(times))
    try:
        for first, last in pairwise(stops):
            span = moments[last] - moments[first]
            count = math.ceil(span / step)
            k = first + 1
            for number in range(count):
                h = span / count
                t = moments[first] + number * h
                while k < last and moments[k] < t + h:
                    ys[k] = within_step(t, y, h, moments[k] - t)
                    k += 1
                y = after_step(t, y, h)
            ys[k : last + 1] = y
    except (ArithmeticError, ValueError):  # as `math` raises them outside a function's domain
        pass
    return ys, 0
