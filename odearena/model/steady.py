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
    factor = graph.apply("add", graph.constant(1), speed)
    return [graph.apply("multiply", factor, node) for node in rate]


def settling_segments(model: Model, experiment: Experiment) -> Indices:
    """Those at whose end the state should be steady."""
    if model.speed_input is None:
        return np.empty(0, np.intp)
    is_fast = experiment.levels[:, model.speed_input] > 0
    return np.flatnonzero(is_fast)


def speed_of(problem: Problem) -> float:
    """0 if nothing settles."""
    k = problem.model.speed_input
    return 0.0 if k is None else max(float(e.levels[:, k].max()) for e in problem.experiments)


def at_speed(model: Model, experiment: Experiment, speed: float) -> Experiment:
    k = model.speed_input
    inputs = experiment.inputs.copy()
    levels = experiment.levels.copy()
    for each in (inputs, levels):
        each[:, k] = speed * (each[:, k] > 0)
    return replace(experiment, inputs=inputs, levels=levels)


def with_speed(problem: Problem, speed: float) -> Problem:
    k = problem.model.speed_input
    assert k is not None

    def designed(old: Design) -> Design:
        times, values = old.signals[k].times, old.signals[k].values
        signal = Signal(times, np.where(values > 0, speed, 0.0), linear=False)
        return replace(old, signals=(*old.signals[:k], signal, *old.signals[k + 1 :]))

    designs = tuple(map(designed, problem.simulation.designs))
    return replace(
        problem,
        experiments=tuple(at_speed(problem.model, each, speed) for each in problem.experiments),
        simulation=replace(problem.simulation, designs=designs),
        held_out=problem.held_out and with_speed(problem.held_out, speed),
    )
