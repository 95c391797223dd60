"""How good an estimated trajectory is: its RMSE, and the drift of its energy."""

from collections.abc import Callable
from functools import cache

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import generate
from odearena.model.experiment import Experiment, resampled
from odearena.model.graph import Graph
from odearena.model.problem import Problem
from odearena.model.structure import positions
from odearena.reference.solver import ReferenceSolver

States = Callable[[Experiment], Array]  # at the experiment's rows

_POINTS = 1000


def solved(problem: Problem, p: Array) -> States:
    """The model's own trajectory at these parameters."""
    solver = cache(lambda: ReferenceSolver(problem, p))
    return lambda experiment: solver().states(experiment, p)


def outputs_of(problem: Problem, experiment: Experiment, states: States, p: Array) -> Array:
    rows = experiment.rows
    outputs = problem.model.functions("numpy").outputs
    return np.asarray(
        outputs(
            experiment.times[rows], states(experiment), experiment.inputs[rows], experiment.own(p)
        )
    )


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
            graph, own = Graph(model.nodes), experiment.own(p)
            function = generate(graph, [model.energy_node], "t, y, u, p", "numpy", rows=True)
            energy = function(dense.times, y, dense.inputs, own)[:, 0]
            drifts.append(float((energy - np.minimum.accumulate(energy)).max()))
    rmse = float(np.sqrt(np.mean(squares)))
    return {"trajectory_rmse": rmse, "energy_drift": max(drifts, default=None)}
