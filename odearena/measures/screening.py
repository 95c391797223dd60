"""A quick solve of all experiments, which shows where to look for a fault outside the sample.

Nothing confirms this solve, so no error is ever measured against it. It only names experiments,
which the reference then solves. If it is wrong, the backend is scored on a few harmless ones.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.integrate import ODEintWarning, odeint

from odearena.base.errors import NoReferenceError, SolverError, UnsupportedError
from odearena.measures.references import Need
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.model import Model
from odearena.model.problem import Problem
from odearena.programs.contract import Backend, Settings, Solver
from odearena.programs.in_numpy.difference_solver import difference_solver
from odearena.programs.objective import Objective
from odearena.reference.at_guess import AtGuess
from odearena.reference.time_limit import ticker

_TOL = 1e-10
_MAX_STEPS = 100_000
# The step of the central difference, relative to each parameter's size. Its truncation error is of
# the order of step², and the solver's noise adds tol / step.
_STEP = 3e-5
# The most states that are solved as one system, which bounds the memory for its Jacobian.
_STATES_AT_ONCE = 2048


@dataclass(frozen=True)
class Screening:
    """What the quick solve gives at the guess.

    Attributes:
        outputs: The outputs at the readings of all experiments.
        losses: Each experiment's part of the loss.
        direction: A random change of the parameters, with each entry as large as its parameter.
        slopes: The derivative of each of those losses along that direction.
    """

    outputs: Array
    losses: Array
    direction: Array
    slopes: Array

    def suspect(
        self,
        numbers: list[int],
        answer: tuple[float, Array],
        ask: Callable[[list[int]], tuple[float, Array]],
        gradient_size: float,
        threshold: float,
    ) -> int | None:
        """Bisects for an experiment whose loss or gradient a backend gets wrong.

        Args:
            numbers: The experiments to search.
            answer: Their part of the loss and of the gradient, by the backend.
            ask: Gives the backend's answer for some of them. It is called once for each halving.
            gradient_size: What an error of the whole gradient is relative to.
            threshold: There is no search, and no suspect, unless the relative gap is above this.
        """
        whole_loss = self.losses.sum() or 1.0

        def gap(some: list[int], loss: float, gradient: Array) -> float:
            # Along a random direction, the slope of an error is about as large as its norm.
            slope_gap = abs(gradient @ self.direction - self.slopes[some].sum()) / gradient_size
            loss_gap = abs(loss - self.losses[some].sum()) / whole_loss
            return float(max(slope_gap, loss_gap))

        if gap(numbers, *answer) <= threshold:
            return None
        while len(numbers) > 1:
            middle = len(numbers) // 2
            of_first = ask(numbers[:middle])
            of_second = (answer[0] - of_first[0], answer[1] - of_first[1])
            if gap(numbers[:middle], *of_first) < gap(numbers[middle:], *of_second):
                numbers = numbers[middle:]
                answer = of_second
            else:
                numbers = numbers[:middle]
                answer = of_first
        return numbers[0]


def screen(problem: Problem, at_guess: AtGuess) -> Screening:
    """Solves all experiments at the guess and on either side of it, many in one system."""
    guess = problem.guess
    direction = _direction(problem)
    points = [guess, guess + _STEP * direction, guess - _STEP * direction]
    try:
        outputs, ahead, behind = _outputs_at(problem, points, at_guess.survey.state_scale)
    except (SolverError, UnsupportedError) as error:
        raise NoReferenceError(f"the quick solve fails: {str(error).partition(';')[0]}") from None
    losses = _losses(problem, outputs)
    slopes = (_losses(problem, ahead) - _losses(problem, behind)) / (2 * _STEP)
    if not np.isfinite([losses, slopes]).all():
        raise NoReferenceError("the quick solve gives a loss that is not finite")
    return Screening(outputs[problem.weights > 0], losses, direction, slopes)


SCREENING = Need(
    "screening", screen, fallback="the experiments outside the sample are not searched for faults"
)


def _direction(problem: Problem) -> Array:
    """A random direction, which leaves out any parameter that a step would take past a bound."""
    rng = np.random.default_rng(0)
    count = len(problem.parameters)
    direction = problem.sizes * rng.choice([-1, 1], count) * rng.uniform(0.6, 1.4, count)
    lower, upper = problem.bounds
    room = np.minimum(problem.guess - lower, upper - problem.guess)
    return np.where(room > _STEP * np.abs(direction), direction, 0.0)


def _outputs_at(problem: Problem, points: list[Array], state_scale: float) -> Array:
    """The outputs of all experiments, by point, row and column."""
    backend = Backend(name="screening", build=_build, events=True, stacks=True)
    settings = Settings(rtol=_TOL, atol=_TOL * min(state_scale, 1.0), max_steps=_MAX_STEPS)
    numbers = range(len(problem.experiments))
    at_once = max(_STATES_AT_ONCE // len(problem.model.states), 1)
    blocks = []
    for first in numbers[::at_once]:
        part = problem.of_experiments(numbers[first : first + at_once])
        objective = Objective(backend, part, settings)
        blocks.append([objective.outputs(p) for p in points])
    return np.concatenate(blocks, axis=1)


def _build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    """Builds LSODA, which takes stiff models too, and controls the largest error of any member."""
    # Each member of a stack is a block on the diagonal of the Jacobian.
    lower_band, upper_band = model.band or (len(model.states) - 1, len(model.states) - 1)

    def solve(
        rate: Callable[..., Any],
        y0: Array,
        times: Array,
        u: Any,
        p: Any,
        settings: Settings,
        first_step: float | None,
    ) -> tuple[Array, int]:
        tick = ticker("a quick solve outside the sample")

        def rate_within_time_limit(t: float, y: Array) -> Any:
            tick((t - times[0]) / (times[-1] - times[0]))
            return rate(t, y, u, p)

        with warnings.catch_warnings():
            warnings.simplefilter("error", ODEintWarning)
            try:
                ys = odeint(
                    rate_within_time_limit,
                    y0,
                    times,
                    ml=lower_band,
                    mu=upper_band,
                    rtol=settings.rtol,
                    atol=settings.atol,
                    tcrit=times[-1:],
                    mxstep=settings.max_steps,
                    tfirst=True,
                )
            except ODEintWarning:
                raise SolverError(f"LSODA gave up before t = {times[-1]:.6g}") from None
        return ys, 0

    return difference_solver(solve, model, experiment, settings, step=1.0)


@np.errstate(all="ignore")  # in a gap
def _losses(problem: Problem, outputs: Array) -> Array:
    """Each experiment's part of the mean square, from the outputs at all rows."""
    model = problem.model
    readings = problem.readings
    weights = problem.weights
    misfits = [law.difference(outputs[:, k], readings[:, k]) for k, law in enumerate(model.noise)]
    residuals = np.column_stack(misfits) / model.spreads(readings)
    by_row = np.where(weights > 0, weights * residuals**2, 0).sum(axis=1)
    row_counts = [len(experiment.rows) for experiment in problem.experiments]
    experiment_of_row = np.repeat(np.arange(len(row_counts)), row_counts)
    return np.bincount(experiment_of_row, by_row) / problem.reading_count
