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


class Piece(NamedTuple):
    """Part of a segment, up to a switch. Two switches at one time leave a single time between."""

    segment: Segment  # its level and slope go on with the switches' inputs
    kept: int  # how many of its times after the first are the experiment's
    switch: int | None  # at its end
    after: Array  # the inputs just after its end


class TimedSwitches(NamedTuple):
    """A solver stops at each switch's time s. Across it, ∂y/∂p gains (f before − f after) ∂s/∂p.

    smooth: a model whose `rate` takes `number` further inputs, 0 before a switch and 1 after.
    times: one whose `rate` gives the times s. It takes those inputs too, and ignores them.
    """

    smooth: Model
    times: Model
    number: int

    def padded(self, level: Array) -> Array:
        return np.append(level, np.zeros(self.number))

    def pieces(self, segment: Segment, switch_times: Array) -> Iterator[Piece]:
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
    """If g is linear in t, the time at which it is 0, and its slope."""
    if any(graph.nodes[n].op in SWITCHES for n in depending(graph, [g], {"t"})):
        return None
    f, zero, one = graph.apply, graph.constant(0), graph.constant(1)
    (slope,) = push_forward(graph, [g], lambda leaf: one if graph.nodes[leaf].op == "t" else None)
    if "t" in graph.depends_on([slope]):
        return None
    (at_zero,) = graph.rewrite([g], lambda n, _: zero if graph.nodes[n].op == "t" else None)
    return f("negative", f("divide", at_zero, slope)), slope


def timed_switches(model: Model, experiment: Experiment) -> TimedSwitches | None:
    """Those whose condition is linear in t and free of the state, if the rate has any."""
    graph, inputs = Graph(model.nodes), experiment.levels.shape[-1]
    f, zero, one = graph.apply, graph.constant(0), graph.constant(1)
    varying = set(depending(graph, model.rate_nodes, {"t"}))
    steady = {"t", "p"} if experiment.slopes.any() else {"t", "p", "u"}
    places: dict[int, int] = {}  # of each time's node among the new inputs

    def with_input(node: int, _: list[int]) -> int | None:
        op = graph.nodes[node].op
        if op not in ("less", "less_equal", "sign") or node not in varying or graph.shape(node):
            return None
        g = surface(graph, node)
        is_timed = {"t", "p"} <= graph.depends_on([g]) <= steady
        if not is_timed or (crossing := zero_crossing(graph, g)) is None:
            return None
        time, slope = crossing
        place = places.setdefault(time, len(places))
        later = f("where", f("less", slope, zero), graph.constant(-1), one)
        is_past = f("less", graph.constant(0.5), graph.variable("u", inputs + place))
        sign = f("where", is_past, later, f("negative", later))
        return sign if op == "sign" else f("less", sign, zero)

    rate = graph.rewrite(model.rate_nodes, with_input)
    if not places:
        return None
    graph.variable("u", 0, (inputs + len(places),))
    return TimedSwitches(
        with_rate(model, graph, rate),
        with_rate(model, graph, places, name="switch_times"),
        len(places),
    )
