"""Takes a library that solves one smooth stretch through an experiment's switches and events."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.derivative import push_forward
from odearena.model.experiment import Experiment, Segment
from odearena.model.graph import Graph
from odearena.model.guard import guard_branches
from odearena.model.model import Model, with_rate
from odearena.model.timed_switches import TimedSwitches, timed_switches
from odearena.model.vectorised import vectorised

Stretch = tuple[Array, Array]  # its times, and its inputs
Solve = Callable[[list[Stretch], Array, Any, Array], tuple[Array, Any]]
Prepare = Callable[[Model, bool], Solve]
Trajectory = Callable[[Array], tuple[Array, Any]]


def trajectory(
    prepare: Prepare,
    model: Model,
    experiment: Experiment,
    span: float,
    *,
    sensitivities: bool,
    shared: bool = False,
) -> Trajectory:
    """A function of p that gives y at the experiment's times, and ∂y/∂(p / size) or None.

    The library's unit of time is `span`.
    """
    switches, segments = timed_switches(model, experiment), experiment.segments
    sizes, t0 = np.array([each.size for each in model.parameters]), experiment.times[0]
    ramps = bool(experiment.slopes.any())
    initial, n = _part(model, model.initial_nodes, sensitivities), len(model.states)
    at = (np.zeros((n, len(sizes))), t0, np.zeros(n), experiment.inputs[0])
    is_fitted = "p" in Graph(model.nodes).depends_on(model.initial_nodes)
    start = None if is_fitted else initial(*at, sizes)

    def scaled(segment: Segment) -> Stretch:
        times, level, slope = segment
        u = np.append(level - slope * (times[0] - t0), slope * span) if ramps else level
        return (times - t0) / span, u

    units = sizes if sensitivities else np.ones(len(sizes))  # only their error control needs it
    in_units = partial(_scaled, units=units, t0=t0, span=span, ramps=ramps)
    stretches, is_unbroken = [*map(scaled, segments)], not switches and not model.events
    if start and is_unbroken and len(segments) == 1 and not shared:
        ((times, u),) = stretches
        only = prepare(in_units(model, u, start[0]), sensitivities)
        (y, s), stretches = start, [(times, np.empty(0))]
        if not sensitivities:
            return partial(only, stretches, y, s)
        return lambda p: only(stretches, y, s, p / units)

    smooth = switches.smooth if switches else model
    solve = prepare(in_units(smooth, None, None), sensitivities)
    if is_unbroken:

        def unbroken(p: Array) -> tuple[Array, Any]:
            y, s = start or initial(*at, p)
            return solve(stretches, y, s, p / units)

        return unbroken

    jump = model.events and _part(model, model.jump_nodes, sensitivities)
    across = switches and _across_switches(switches, solve, scaled, sensitivities)

    def function(p: Array) -> tuple[Array, Any]:
        (y, s), q = start or initial(*at, p), p / units
        ys: list[Any] = [y[None]]
        ss: list[Any] = [s[None]] if sensitivities else []
        for segment, stretch in zip(segments, stretches, strict=True):
            if jump:
                y, s = jump(s, segment.times[0], y, segment.level, p)
            found, slopes = across(segment, y, s, p, q) if across else solve([stretch], y, s, q)
            y, s = found[-1], slopes[-1] if sensitivities else None
            ys.append(found[1:])
            ss.append(slopes[1:] if sensitivities else None)
        return np.concatenate(ys), np.concatenate(ss) if sensitivities else None

    return function


def _scaled(
    model: Model,
    u: Array | None,
    y0: Array | None,
    *,
    units: Array,
    t0: float,
    span: float,
    ramps: bool,
) -> Model:
    """In the time (t − t0) / span, with p / units for p, and with constant inputs on a segment.

    A ramp becomes two inputs, its value at time 0 and its slope. Given their values, it has none.
    Without a y0 that always holds, its initial state is whatever y it is given.
    """
    old, graph = Graph(model.nodes), Graph()
    f, t, inputs = graph.apply, graph.variable("t"), old.length("u")
    y = graph.variable("y", 0, (len(model.states),))
    graph.variable("p", 0, units.shape)
    if u is None and inputs:
        graph.variable("u", 0, (inputs * (1 + ramps),))

    def level(node: int, offset: int) -> int:
        each = old.nodes[node]
        if u is None:
            return graph.variable("u", offset + int(each.value), each.shape)
        return graph.array(u[offset + each.positions])

    def leaf(node: int) -> int | None:
        each = old.nodes[node]
        match each.op:
            case "t":
                return f("add", graph.constant(t0), f("multiply", graph.constant(span), t))
            case "p":
                own = graph.variable("p", int(each.value), each.shape)
                return f("multiply", graph.array(units[each.positions]), own)
            case "u" if ramps:
                return f("add", level(node, 0), f("multiply", level(node, inputs), t))
        return level(node, 0) if each.op == "u" else None

    rate = [
        f("multiply", graph.constant(span), each)
        for each in graph.copied(old, model.rate_nodes, leaf)
    ]
    return only_equations(model, graph, graph.entries(y if y0 is None else graph.array(y0)), rate)


def only_equations(model: Model, graph: Graph, initial: list[int], rate: list[int]) -> Model:
    """A model on a new graph, which has none of the other parts."""
    made = with_rate(model, graph, rate)
    nodes = made.rate_nodes
    return replace(
        made, initial_nodes=tuple(initial), output_nodes=nodes, residual_nodes=nodes, names=()
    )


def _across_switches(
    switches: TimedSwitches, solve: Solve, scaled: Callable[[Segment], Any], sensitivities: bool
) -> Callable[..., tuple[Array, Any]]:
    when = _part(switches.times, switches.times.rate_nodes, sensitivities)
    rate = switches.smooth.functions("numpy").rate

    def across(segment: Segment, y: Array, s: Any, p: Array, q: Array) -> tuple[Array, Any]:
        at, moves = when(s, segment.times[0], y, switches.padded(segment.level), p)
        ys, ss = [y], [s]
        for piece, kept, switch, after in switches.pieces(segment, at):
            if len(piece.times) > 1:
                found, slopes = solve([scaled(piece)], y, s, q)
                ys, y = [*ys, *found[1 : 1 + kept]], found[-1]
                if sensitivities:
                    ss, s = [*ss, *slopes[1 : 1 + kept]], slopes[-1]
            if sensitivities and switch is not None:
                before, t = after.copy(), at[switch]
                before[len(segment.level) + switch] = 0
                s = s + np.outer(rate(t, y, before, p) - rate(t, y, after, p), moves[switch])
        return np.array(ys), np.array(ss) if sensitivities else None

    return across


def _part(model: Model, roots: Sequence[int], sensitivities: bool) -> Callable[..., Any]:
    if sensitivities:
        return with_slopes(model, roots)
    function = model.in_numpy(tuple(roots), "t, y, u, p")
    return lambda _, *at: (function(*at), None)


def with_slopes(model: Model, roots: Sequence[int], further: str = "") -> Callable[..., Any]:
    """A function of s, t, y, u, p and any `further`: the roots, and their slopes by p / size."""
    graph, sizes = Graph(model.nodes), np.diag([each.size for each in model.parameters])
    for name, length in (("dy", len(model.states)), ("dp", len(sizes))):
        graph.variable(name, 0, (length,))
    roots = guard_branches(graph, [graph.concatenate(roots)] if graph.has_arrays(roots) else roots)

    def tangent(leaf: int) -> int | None:
        op, _, start, shape, _ = graph.nodes[leaf]
        return graph.variable(f"d{op}", int(start), shape) if op in ("y", "p") else None

    both = [*roots, *push_forward(graph, roots, tangent)]
    function = vectorised(graph, both, f"t, y, u, p{further}, dy, dp")

    def call(s: Array, *at: Any) -> tuple[Array, Array]:
        dp = sizes[:, None] if s.ndim == 3 else sizes
        values, slopes = np.split(function(*at, np.moveaxis(s, -1, 0), dp), 2, axis=-1)
        return values[0], np.moveaxis(slopes, 0, -1)

    return call
