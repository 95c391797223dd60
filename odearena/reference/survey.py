"""What a rough solve tells of a problem: its scales, its stiffness, and its parameters' sizes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, norm
from odearena.model.model import Parameter
from odearena.model.problem import Problem
from odearena.reference.equations import Equations, equations_of
from odearena.reference.solver import ROUGH, ReferenceSolver
from odearena.reference.trajectory import Trajectory

_STIFF = 15_000  # steps that an explicit method would take for its stability alone
_LEAST = 1e-24  # so that atol is still a normal number in float32
_MOST_PARAMETERS = 50  # more are a network's weights, whose size is 1
_NEAR_ENOUGH = 1e3  # to 1, for steps and tolerances to work


def is_stiff(trajectory: Trajectory) -> bool:
    return trajectory.explicit_steps > _STIFF + 10 * len(trajectory.experiment.times)


@dataclass(frozen=True)
class Survey:
    state_scale: float  # the size of state that atol must resolve
    stiff: bool
    steps: int
    switches_move: bool
    failure: str = ""  # why the model could not be solved

    @classmethod
    def of(cls, problem: Problem, trajectories: Sequence[Trajectory] = ()) -> "Survey":
        """Without trajectories, as far as the initial state tells."""
        equations, n = equations_of(problem), len(problem.model.states)
        stiff = problem.stiff or any(map(is_stiff, trajectories))
        starts = np.abs([each.y[0] for each in trajectories if len(each.y)] or _initial(problem))
        peaks = np.max([*starts, *(each.peaks[:n] for each in trajectories)], axis=0)
        highest = float(peaks.max()) or 1.0
        # What grows from a small seed, as an epidemic does, needs error control while it is small.
        scale = float(starts[starts > 1e-13 * highest].min(initial=highest))
        if stiff:  # a short-lived species is tiny, and yet drives the rest
            lowest = peaks[peaks > 1e-13 * highest].min(initial=highest)
            scale = min(scale, max(float(lowest), 1e-6 * highest))
        felt = min((_felt(equations, each) for each in trajectories), default=scale)
        scale = max(felt, _LEAST) if felt < 1e-3 * scale else scale
        steps = sum(len(each.starts) for each in trajectories)
        return cls(scale, stiff, steps, equations.switches_move)


def surveyed(problem: Problem, *starts: Array) -> Survey:
    """At the first of these parameters at which the model has a solution."""
    failures = []
    for p in starts:
        try:
            solver = ReferenceSolver(problem)
            return Survey.of(problem, [solver.trajectory(e, p, ROUGH) for e in problem.experiments])
        except NoReferenceError as error:
            failures.append(str(error))
    return replace(Survey.of(problem), failure=failures[0])


def _felt(equations: Equations, trajectory: Trajectory) -> float:
    """The least change of a state that moves a residual by as much as the largest signal."""
    model, experiment = equations.model, trajectory.experiment
    at, root = trajectory.at_readings(), np.sqrt(experiment.weights)
    columns, states, entries = equations.residuals.by_state
    with np.errstate(all="ignore"):  # in a gap
        sizes = np.fmax(np.abs(equations.outputs.values(*at[:4])), np.abs(experiment.readings))
        signals = root * np.where([each.log for each in model.noise], 1, sizes)
        signal = np.fmax.reduce((signals / equations.sigmas(at)).ravel(), initial=0)
        felt = np.maximum(signal / np.abs(root[:, columns] * entries(*at)), abs(at[1][:, states]))
    return float(felt[felt > 0].min(initial=np.inf))


def _initial(problem: Problem) -> list[Array]:
    function = problem.model.in_numpy(problem.model.initial_nodes, "t, u, p")
    found = (function(e.times[0], e.inputs[0], e.own(problem.guess)) for e in problem.experiments)
    return [np.nan_to_num(each, posinf=0, neginf=0) for each in found]


def with_sizes(problem: Problem) -> Problem:
    """A guess says how large a parameter is, unless it is 0.

    Then the size is the change that would explain the misfit, or the outputs' own variation.
    """
    if problem.guess.all() or len(problem.parameters) > _MOST_PARAMETERS:
        return problem
    sizes = np.ones(len(problem.parameters))
    with suppress(NoReferenceError):
        sizes = _sizes(problem)
    if (sizes == 1).all():
        return problem

    def sized(parameters: tuple[Parameter, ...], found: Array) -> tuple[Parameter, ...]:
        return tuple(replace(e, at_zero=x) for e, x in zip(parameters, found.tolist(), strict=True))

    shared = np.min([each.own(sizes) for each in problem.experiments], axis=0)
    model = replace(problem.model, parameters=sized(problem.model.parameters, shared))
    return replace(problem, model=model, fitted=sized(problem.fitted, sizes[: len(problem.fitted)]))


def _sizes(problem: Problem) -> Array:
    solver, guess = ReferenceSolver(problem), problem.guess
    solution = solver.solve(guess, ROUGH)
    effect, sizes = max(solution.variation, norm(solution.residuals)), np.ones(len(guess))
    for k in np.flatnonzero((guess == 0) & solution.jacobian.any(axis=0) & (effect > 0)):
        size = 10.0 ** np.round(np.log10(effect / norm(slopes := solution.jacobian[:, k])))
        if size > _NEAR_ENOUGH:  # a weak effect may level off long before that
            step = np.eye(len(guess))[k] * size / (100 if problem.parameters[k].upper else -100)
            with suppress(NoReferenceError):
                change = solver.residuals(guess + step, ROUGH) - solution.residuals
                sizes[k] = size if norm(change - step[k] * slopes) < 0.2 * norm(change) else 1
        elif size < 1 / _NEAR_ENOUGH:
            sizes[k] = size
    return sizes
