"""How good an estimated trajectory is: its RMSE, and the drift of its energy."""

from collections.abc import Callable
from functools import cache

import numpy as np

from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, resampled
from odearena.model.problem import Problem
from odearena.model.structure import positions
from odearena.reference.solver import ReferenceSolver

States = Callable[[Experiment], Array]  # at the experiment's rows

_POINTS = 1000


def solved(problem: Problem, p: Array) -> States:
    """The model's own trajectory at these parameters."""
    solver = cache(lambda: ReferenceSolver(problem))
    return lambda experiment: solver().states(experiment, p)


def outputs_of(problem: Problem, experiment: Experiment, states: States, p: Array) -> Array:
    outputs = problem.model.in_numpy(problem.model.output_nodes, "t, y, u, p", rows=True)
    t, u = experiment.times[experiment.rows], experiment.inputs[experiment.rows]
    return np.asarray(outputs(t, states(experiment), u, experiment.own(p)))


def trajectory_errors(
    problem: Problem, states: States, p: Array, target: Array
) -> dict[str, float | None]:
    """Against the model's trajectory at the parameters `target`."""
    model, true_states = problem.model, solved(problem, target)
    squares, drifts = [], []
    for experiment in problem.experiments:
        y = states(dense := resampled(experiment, _POINTS))
        squares.append(np.mean((y - true_states(dense))[:, positions(model)] ** 2))
        if model.energy_node is not None:
            function = model.in_numpy((model.energy_node,), "t, y, u, p", rows=True)
            energy = function(dense.times, y, dense.inputs, experiment.own(p))[:, 0]
            drifts.append(float((energy - np.minimum.accumulate(energy)).max()))
    rmse = float(np.sqrt(np.mean(squares)))
    return {"trajectory_rmse": rmse, "energy_drift": max(drifts, default=None)}
