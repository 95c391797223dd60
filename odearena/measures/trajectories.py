"""A fitted trajectory, whether a solver's or a network's, and how far it is from the true one."""

from collections.abc import Callable
from functools import cache

import numpy as np

from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, resampled
from odearena.model.problem import Problem
from odearena.model.structure import positions
from odearena.reference.solver import ReferenceSolver

# Gives the states at an experiment's rows, (R, N).
States = Callable[[Experiment], Array]

_DENSE_POINTS = 1000


def solved(problem: Problem, p: Array) -> States:
    """The model's own trajectory at these parameters, as the reference solves it on request."""
    solver = cache(lambda: ReferenceSolver(problem))
    return lambda experiment: solver().states(experiment, p)


def outputs_of(problem: Problem, experiment: Experiment, states: States, p: Array) -> Array:
    """The observed quantities of a trajectory at the experiment's rows, (R, K)."""
    outputs = problem.model.in_numpy(problem.model.output_nodes, "t, y, u, p", rows=True)
    t = experiment.times[experiment.rows]
    u = experiment.inputs[experiment.rows]
    return np.asarray(outputs(t, states(experiment), u, experiment.own(p)))


def trajectory_errors(
    problem: Problem, states: States, p: Array, target: Array
) -> dict[str, float | None]:
    """The columns `trajectory_rmse` and `energy_drift` of a trajectory with the parameters `p`.

    The error is against the model's trajectory at the parameters `target`. The drift is the most
    by which the energy rises, and None if the model has no energy.
    """
    model = problem.model
    true_states = solved(problem, target)
    mean_squares = []
    drifts = []
    for experiment in problem.experiments:
        dense = resampled(experiment, _DENSE_POINTS)
        y = states(dense)
        errors = (y - true_states(dense))[:, positions(model)]
        mean_squares.append(np.mean(errors**2))
        if model.energy_node is not None:
            energy_of = model.in_numpy((model.energy_node,), "t, y, u, p", rows=True)
            t = dense.times[dense.rows]
            u = dense.inputs[dense.rows]
            energy = energy_of(t, y, u, experiment.own(p))[:, 0]
            drifts.append(float((energy - np.minimum.accumulate(energy)).max()))
    rmse = float(np.sqrt(np.mean(mean_squares)))
    return {"trajectory_rmse": rmse, "energy_drift": max(drifts, default=None)}
