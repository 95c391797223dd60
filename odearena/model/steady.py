"""A steady state is reached by integration, as it is where some totals are conserved.

One input speeds the model up: its rate is multiplied by 1 + u. So a stretch as long as the record
can stand for any time, and the record's own times keep their digits.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from odearena.model.arrays import Indices
from odearena.model.experiment import Design, Experiment, Signal
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.model.problem import Problem


def sped_up(graph: Graph, rate: Sequence[int], speed: int) -> list[int]:
    """The rate times 1 + speed, where `speed` is the node of an input."""
    factor = graph.apply("add", graph.constant(1), speed)
    return [graph.apply("multiply", factor, node) for node in rate]


def settling_segments(model: Model, experiment: Experiment) -> Indices:
    """The numbers of the segments at whose end the state should be steady."""
    if model.speed_input is None:
        return np.empty(0, np.intp)
    is_fast = experiment.levels[:, model.speed_input] > 0
    return np.flatnonzero(is_fast)


def speed_of(problem: Problem) -> float:
    """The value of the speed input while the problem settles, or 0 if nothing settles."""
    k = problem.model.speed_input
    if k is None:
        return 0.0
    return max(float(experiment.levels[:, k].max()) for experiment in problem.experiments)


def at_speed(model: Model, experiment: Experiment, speed: float) -> Experiment:
    """The same experiment, which settles at another speed."""
    k = model.speed_input
    inputs = experiment.inputs.copy()
    levels = experiment.levels.copy()
    for table in (inputs, levels):
        table[:, k] = np.where(table[:, k] > 0, speed, 0.0)
    return replace(experiment, inputs=inputs, levels=levels)


def with_speed(problem: Problem, speed: float) -> Problem:
    """The same problem, which settles at another speed. So do its held-out and simulated data."""
    model = problem.model
    k = model.speed_input
    assert k is not None

    def redesigned(design: Design) -> Design:
        signals = list(design.signals)
        values = np.where(signals[k].values > 0, speed, 0.0)
        signals[k] = Signal(signals[k].times, values, linear=False)
        return replace(design, signals=tuple(signals))

    designs = tuple(redesigned(design) for design in problem.simulation.designs)
    return replace(
        problem,
        experiments=tuple(at_speed(model, experiment, speed) for experiment in problem.experiments),
        simulation=replace(problem.simulation, designs=designs),
        held_out=with_speed(problem.held_out, speed) if problem.held_out else None,
    )
