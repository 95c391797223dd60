"""How good an estimated trajectory is: its RMSE, and the drift of its energy."""

from collections.abc import Callable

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
    return lambda experiment: ReferenceSolver(problem, p).states(experiment, p)


def outputs_of(problem: Problem, experiment: Experiment, states: States, p: Array) -> Array:
    rows = experiment.rows
    outputs = problem.model.functions("numpy").outputs
    return np.asarray(
        outputs(experiment.times[rows], states(experiment), experiment.inputs[rows], p)
    )


def trajectory_errors(
    problem: Problem, states: States, p: Array, target: Array
) -> dict[str, float | None]:
    """Against the model's trajectory at the parameters `target`."""
    model, dense = problem.model, resampled(problem.experiments[0], _POINTS)
    y = states(dense)
    misses = (y - solved(problem, target)(dense))[:, positions(model)]
    drift = None
    if model.energy_node is not None:
        function = generate(
            Graph(model.nodes), [model.energy_node], "t, y, u, p", "numpy", rows=True
        )
        energy = function(dense.times, y, dense.inputs, p)[:, 0]
        drift = float((energy - np.minimum.accumulate(energy)).max())
    return {"trajectory_rmse": float(np.sqrt(np.mean(misses**2))), "energy_drift": drift}
