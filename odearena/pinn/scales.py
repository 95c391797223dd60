"""The sizes that a network's outputs and loss terms are measured in.

They come from the data and from one solve at the guess. The truth plays no part.
"""

from dataclasses import dataclass

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import generate
from odearena.model.experiment import resampled
from odearena.model.graph import Graph
from odearena.model.problem import Problem
from odearena.model.structure import energy_slopes
from odearena.reference.solver import ReferenceSolver


@dataclass(frozen=True)
class Scales:
    centres: Array  # of the states
    states: Array
    rates: Array
    columns: Array  # of the residuals, which are in units of sigma
    power: float  # of dE/dt


def unit_scales(problem: Problem) -> Scales:
    ones = np.ones(len(problem.model.states))
    return Scales(0 * ones, ones, ones, np.ones(len(problem.model.columns)), 1.0)


def problem_scales(problem: Problem) -> Scales:
    model, (experiment,), p = problem.model, problem.experiments, problem.guess
    dense = resampled(experiment, 400)
    y = ReferenceSolver(problem).states(dense, p)
    along = (dense.times, y, dense.inputs, p)
    rates = model.in_numpy(model.rate_nodes, "t, y, u, p", rows=True)(*along)

    present = experiment.weights > 0
    readings = [experiment.readings[present[:, k], k] for k in range(len(model.columns))]
    centres, states = y.mean(axis=0), _spread(y)
    for node, values in zip(model.output_nodes, readings, strict=True):
        if model.nodes[node].op == "y" and values.std() > 0:  # the state itself is observed
            state = int(model.nodes[node].value)
            centres[state], states[state] = values.mean(), values.std()

    power = 1.0
    if model.energy_node is not None:
        graph = Graph(model.nodes)
        slopes = generate(graph, energy_slopes(model, graph), "t, y, u, p", "numpy", rows=True)
        power = float(np.abs(slopes(*along)[:, :-1] * rates).sum(axis=1).mean()) or 1.0

    pairs = zip(model.noise, readings, strict=True)
    compared = [np.log(values) if noise.log else values for noise, values in pairs]
    spreads = np.where(present, model.spreads(experiment.readings), np.nan)
    sigmas = np.nanmedian(spreads, axis=0)

    # A rate can be next to nothing at the guess while the data move.
    slowest = states / (dense.times[-1] - dense.times[0])
    return Scales(
        centres=centres,
        states=states,
        rates=np.maximum(np.sqrt((rates**2).mean(axis=0)), slowest),
        columns=np.array([_spread(values) for values in compared]) / sigmas,
        power=power,
    )


def _spread(values: Array) -> Array:
    """The standard deviation; for what is constant, its size; and for zero, 1."""
    size, spread = np.abs(values).max(axis=0), values.std(axis=0)
    return np.where(spread > 1e-6 * size, spread, np.where(size > 0, size, 1.0))
