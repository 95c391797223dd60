"""Jumps of the rate at times that the parameters decide, as in where(t < lag, 0, k)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array
from odearena.model.derivative import push_forward
from odearena.model.experiment import Experiment, Segment
from odearena.model.features import SWITCHES, depending, surface
from odearena.model.graph import Graph
from odearena.model.model import Model, with_rate
from odearena.model.terms import Term, call


class Piece(NamedTuple):
    """The part of a segment up to a switch. Two switches at one time leave a single time between.

    Attributes:
        segment: Its times and inputs. The level and the slope go on with the switches' inputs.
        kept: How many of its times after the first are the experiment's.
        switch: The number of the switch at its end, or None if the segment ends there.
        after: The inputs just after its end.
    """

    segment: Segment
    kept: int
    switch: int | None
    after: Array


class TimedSwitches(NamedTuple):
    """A model's switches at fitted times, in a form that lets a solver stop at each.

    Across a switch at the time s, ∂y/∂p gains (f before − f after) ∂s/∂p, where f is the rate.

    Attributes:
        smooth: The model without those switches. Its `rate` takes `number` further inputs, each of
            which is 0 before its switch and 1 after it.
        times: A model whose `rate` gives the times s. It takes the further inputs too, and ignores
            them.
        number: The number of switches.
    """

    smooth: Model
    times: Model
    number: int

    def padded(self, level: Array) -> Array:
        """The experiment's inputs, with a 0 for each switch after them."""
        return np.append(level, np.zeros(self.number))

    def pieces(self, segment: Segment, switch_times: Array) -> Iterator[Piece]:
        """Cuts a segment at those of the `number` switch times that lie within it."""
        return cut_at_switches(segment, switch_times)


def cut_at_switches(segment: Segment, switch_times: Array) -> Iterator[Piece]:
    """Cuts a segment at the switches within it. Each switch has an input, which is 1 after it."""
    times, level, slope = segment
    start = times[0]
    later = times[1:]
    u = np.append(level, switch_times < start)
    slope = np.append(slope, np.zeros(len(switch_times)))
    due = np.flatnonzero((start <= switch_times) & (switch_times < times[-1]))
    for k in due[np.argsort(switch_times[due])].tolist():
        end = switch_times[k]
        kept = int(np.searchsorted(later, end, side="right"))
        after = u + slope * (end - start)
        after[len(level) + k] = 1
        piece_times = np.unique(np.concatenate([[start], later[:kept], [end]]))
        yield Piece(Segment(piece_times, u, slope), kept, k, after)
        start = end
        later = later[kept:]
        u = after
    yield Piece(Segment(np.append(start, later), u, slope), len(later), None, u)


def zero_crossing(graph: Graph, g: int) -> tuple[int, int] | None:
    """The nodes of the time at which g is 0 and of its slope, or None unless g is linear in t."""
    if any(graph.nodes[node].op in SWITCHES for node in depending(graph, [g], {"t"})):
        return None
    zero = graph.constant(0)
    one = graph.constant(1)
    (slope,) = push_forward(graph, [g], lambda leaf: one if graph.nodes[leaf].op == "t" else None)
    if "t" in graph.depends_on([slope]):
        return None
    (at_zero,) = graph.rewrite([g], lambda node, _: zero if graph.nodes[node].op == "t" else None)
    return graph.apply("negative", graph.apply("divide", at_zero, slope)), slope


def timed_switches(model: Model, experiment: Experiment) -> TimedSwitches | None:
    """Finds the jumps of the rate at times that the parameters decide, such as a fitted lag.

    A library that differentiates through its steps misses how such a jump moves with the
    parameters. It gets the right gradient if it stops at the jump and starts again there. A
    switch counts if its condition is linear in t, and uses a parameter but not the state.

    Args:
        model: The model whose rate is searched.
        experiment: The experiment to be solved. A condition may use its inputs if none has a ramp.

    Returns:
        None if the rate has no such switch. Otherwise `smooth`, the model with a further input in
        place of each switch; `times`, a model whose rate gives the switches' times; and their
        `number`. Its methods `padded` and `pieces` make the inputs and the segments for those.
    """
    graph = Graph(model.nodes)
    inputs = experiment.levels.shape[-1]
    varying = set(depending(graph, model.rate_nodes, {"t"}))
    allowed = {"t", "p"} if experiment.slopes.any() else {"t", "p", "u"}
    places: dict[int, int] = {}  # the place among the new inputs, by the node of the time

    def with_input(node: int, _: list[int]) -> int | None:
        op = graph.nodes[node].op
        if op not in ("less", "less_equal", "sign") or node not in varying or graph.shape(node):
            return None
        g = surface(graph, node)
        used = graph.depends_on([g])
        if not {"t", "p"} <= used <= allowed:
            return None
        crossing = zero_crossing(graph, g)
        if crossing is None:
            return None
        time, slope = crossing
        place = places.setdefault(time, len(places))
        sign_after = call("where", call("less", Term(graph, slope), 0), -1, 1)
        is_past = call("less", 0.5, Term(graph, graph.variable("u", inputs + place)))
        sign = call("where", is_past, sign_after, -sign_after)
        return sign.node if op == "sign" else call("less", sign, 0).node

    rate = graph.rewrite(model.rate_nodes, with_input)
    if not places:
        return None
    graph.variable("u", 0, (inputs + len(places),))  # which declares the new length of u
    return TimedSwitches(
        with_rate(model, graph, rate),
        with_rate(model, graph, places, name="switch_times"),
        len(places),
    )
