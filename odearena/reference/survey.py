"""What a rough solve tells of a problem: its scales, its stiffness, and its parameters' sizes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, finite_or_zero, norm
from odearena.model.model import Parameter
from odearena.model.problem import Problem
from odearena.reference.equations import StepEquations, equations_of
from odearena.reference.solver import ROUGH, ReferenceSolver, Solution
from odearena.reference.trajectory import Trajectory

_STIFF = 15_000  # steps that an explicit method would take for its stability alone
_LEAST_SCALE = 1e-24  # so that atol is still a normal number in float32
_MOST_PARAMETERS = 50  # more are a network's weights, whose size is 1
_NEAR_ENOUGH = 1e3  # to 1, for steps and tolerances to work


def is_stiff(trajectory: Trajectory) -> bool:
    """Tells whether stability would force very many steps on an explicit method."""
    return trajectory.explicit_steps > _STIFF + 10 * len(trajectory.experiment.times)


@dataclass(frozen=True)
class Survey:
    """The facts about a problem from which the backends' settings are chosen."""

    state_scale: float  # the size of state that atol must resolve
    stiff: bool
    steps: int
    switches_move: bool
    failure: str = ""  # why the model could not be solved

    @classmethod
    def of(cls, problem: Problem, trajectories: Sequence[Trajectory] = ()) -> "Survey":
        """Surveys the trajectories. Without any, it goes by the initial state alone."""
        equations = equations_of(problem)
        stiff = problem.stiff or any(map(is_stiff, trajectories))
        return cls(
            state_scale=_state_scale(problem, equations, trajectories, stiff=stiff),
            stiff=stiff,
            steps=sum(trajectory.step_count for trajectory in trajectories),
            switches_move=equations.switches_move,
        )


def surveyed(problem: Problem, *starts: Array) -> Survey:
    """Surveys the problem at the first of these parameters at which the model has a solution."""
    failures = []
    for p in starts:
        try:
            return Survey.of(problem, ReferenceSolver(problem).trajectories(p, ROUGH))
        except NoReferenceError as error:
            failures.append(str(error))
    return replace(Survey.of(problem), failure=failures[0])


def _state_scale(
    problem: Problem, equations: StepEquations, trajectories: Sequence[Trajectory], *, stiff: bool
) -> float:
    """Returns the smallest size of a state that matters to the solution or to the residuals."""
    first_states = [trajectory.y[0] for trajectory in trajectories if trajectory.step_count]
    starts = np.abs(first_states or initial_states(problem))
    by_experiment = [trajectory.peaks[: equations.states] for trajectory in trajectories]
    peaks = np.max([*starts, *by_experiment], axis=0)
    highest = float(peaks.max()) or 1.0
    rounding = 1e-13 * highest
    # What grows from a small seed, as an epidemic does, needs error control while it is small.
    scale = float(starts[starts > rounding].min(initial=highest))
    if stiff:  # a short-lived species is tiny, and yet drives the rest
        lowest = peaks[peaks > rounding].min(initial=highest)
        scale = min(scale, max(float(lowest), 1e-6 * highest))
    felt = min((_least_felt(equations, trajectory) for trajectory in trajectories), default=scale)
    return max(felt, _LEAST_SCALE) if felt < 1e-3 * scale else scale


def _least_felt(equations: StepEquations, trajectory: Trajectory) -> float:
    """Returns the least change of a state that moves a residual by the largest signal."""
    at = trajectory.at_readings()
    scales = np.sqrt(at.weights)
    is_log = [noise.log for noise in equations.model.noise]
    columns, states, entries = equations.residuals.by_state
    with np.errstate(all="ignore"):  # in a gap
        sizes = np.fmax(np.abs(equations.outputs.values(*at.without_data)), np.abs(at.readings))
        signals = scales * np.where(is_log, 1, sizes) / equations.sigmas(at)
        largest_signal = np.fmax.reduce(signals.ravel(), initial=0)
        slopes = np.abs(scales[:, columns] * entries(*at))
        felt = np.maximum(largest_signal / slopes, np.abs(at.y[:, states]))
    return float(felt[felt > 0].min(initial=np.inf))


def initial_states(problem: Problem) -> list[Array]:
    """Returns each experiment's initial state at the guess, with 0 for what is not finite."""
    initial = problem.model.in_numpy(problem.model.initial_nodes, "t, u, p")
    guess = problem.guess
    states = []
    for experiment in problem.experiments:
        y = initial(experiment.times[0], experiment.inputs[0], experiment.own(guess))
        states.append(finite_or_zero(y))
    return states


def with_sizes(problem: Problem) -> Problem:
    """Gives a size to each parameter whose guess is 0, and so does not say how large it is.

    That size is the change that would explain the misfit, or the outputs' own variation.
    """
    if problem.guess.all() or len(problem.parameters) > _MOST_PARAMETERS:
        return problem
    try:
        sizes = _sizes_at_zero(problem)
    except NoReferenceError:
        return problem
    if (sizes == 1).all():
        return problem
    of_model = np.min([experiment.own(sizes) for experiment in problem.experiments], axis=0)
    model = replace(problem.model, parameters=_sized(problem.model.parameters, of_model))
    fitted = _sized(problem.fitted, sizes[: len(problem.fitted)])
    return replace(problem, model=model, fitted=fitted)


def _sized(parameters: tuple[Parameter, ...], sizes: Array) -> tuple[Parameter, ...]:
    pairs = zip(parameters, sizes.tolist(), strict=True)
    return tuple(replace(parameter, at_zero=size) for parameter, size in pairs)


def _sizes_at_zero(problem: Problem) -> Array:
    """Returns a power of ten for each parameter. It is 1 unless one far from that is needed."""
    solver = ReferenceSolver(problem)
    solution = solver.solve(problem.guess, ROUGH)
    effect = max(solution.variation, norm(solution.residuals))
    sizes = np.ones(len(problem.parameters))
    needs_size = (problem.guess == 0) & solution.jacobian.any(axis=0) & (effect > 0)
    for k in np.flatnonzero(needs_size):
        size = 10.0 ** np.round(np.log10(effect / norm(solution.jacobian[:, k])))
        is_small = size < 1 / _NEAR_ENOUGH
        # A weak effect may level off long before a large size is reached.
        if is_small or (size > _NEAR_ENOUGH and _is_linear(solver, solution, int(k), float(size))):
            sizes[k] = size
    return sizes


def _is_linear(solver: ReferenceSolver, solution: Solution, k: int, size: float) -> bool:
    """Tells whether parameter k still acts linearly at a hundredth of this size."""
    problem = solver.problem
    can_rise = problem.parameters[k].upper != 0
    step = np.eye(len(problem.parameters))[k] * size / (100 if can_rise else -100)
    with suppress(NoReferenceError):
        change = solver.residuals(problem.guess + step, ROUGH) - solution.residuals
        return norm(change - step[k] * solution.jacobian[:, k]) < 0.2 * norm(change)
    return False
