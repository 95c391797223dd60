"""Switches that depend on the clock alone, such as where(t < 5, …), become stepped inputs.

Left in the rate, they would be discontinuities that no solver was told about.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np

from odearena.model.arrays import Array, Mask
from odearena.model.codegen import generate
from odearena.model.derivative import push_forward
from odearena.model.experiment import Signal
from odearena.model.features import (
    ROUNDING,
    SAMPLES,
    SWITCHES,
    Features,
    depending,
    extent,
    subdivide,
    surface,
)
from odearena.model.graph import Graph
from odearena.model.operations import COMPARISONS
from odearena.model.vectorised import vectorised

_SEARCH_POINTS = 200_001
_MOST_CELLS = 20_000
_MOST_AT_ONCE = 1_000_000  # entries of an array, over all the times at which it is evaluated


def extract_schedule(
    graph: Graph, rate: Sequence[int], steady: Collection[int], feed: Callable[[int], int]
) -> list[int]:
    """Gives the rate with a new input in place of each switch that depends on the clock alone.

    Args:
        graph: The graph that has the rate.
        rate: The nodes of the rate.
        steady: The places of the inputs that are constant in an experiment. A switch may use them.
        feed: Makes a new input that follows the given node, and gives that input's node.
    """

    def on_the_clock(node: int) -> bool:
        if graph.depends_on([node]) - {"u"} != {"t"}:
            return False
        inputs = (graph.nodes[n] for n in graph.needed([node]) if graph.nodes[n].op == "u")
        return all(k in steady for leaf in inputs for k in leaf.positions.flat)

    # One input holds all the jumps of a floor. The switches beneath it then need none, and neither
    # do those above it that know the time only through it.
    floors = {node for node in graph.needed(rate) if graph.nodes[node].op == "floor"}
    floors = set(filter(on_the_clock, floors))
    above_floors = graph.needed(rate, floors)
    used = {*rate, *(arg for node in above_floors for arg in graph.nodes[node].args)}
    timed = set(floors)
    for node in above_floors:
        op, args, *_ = graph.nodes[node]
        if op == "t" or any(arg in timed and arg not in floors for arg in args):
            timed.add(node)

    def replace(node: int, args: list[int]) -> int | None:
        op = graph.nodes[node].op
        if op not in (*COMPARISONS, "sign", "floor") or node not in used or node not in timed:
            return None
        if not on_the_clock(node):
            return None
        if op in ("sign", "floor"):
            return feed(node)
        as_number = graph.apply("where", node, graph.constant(1), graph.constant(0))
        return graph.apply("less", graph.constant(0), feed(as_number))

    return graph.rewrite(rate, replace)


def one_of(graph: Graph, which: int, nodes: Sequence[int]) -> int:
    """A node that equals nodes[k] where the node `which` has the value k."""
    chosen, *others = nodes
    for k, node in enumerate(others, 1):
        chosen = graph.apply("where", graph.apply("equal", which, graph.constant(k)), node, chosen)
    return chosen


def with_inputs(graph: Graph, node: int, values: Mapping[int, float]) -> int:
    """The node with these values in place of the inputs at their positions."""

    def known(position: int, _: list[int]) -> int | None:
        leaf = graph.nodes[position]
        if leaf.op != "u" or not all(k in values for k in leaf.positions.flat):
            return None
        return graph.array(np.reshape([values[int(k)] for k in leaf.positions.flat], leaf.shape))

    return graph.rewrite([node], known)[0]


def _around_switches(graph: Graph, node: int, t0: float, t1: float) -> Array:
    """Times so close around each switch that no window, however brief, lies between two."""
    varying = depending(graph, [node], {"t"})
    switches = [position for position in varying if graph.nodes[position].op in SWITCHES]
    surfaces = [surface(graph, switch) for switch in switches]
    errors = push_forward(graph, surfaces, partial(graph.apply, "abs"), rounding=True)
    function = vectorised(graph, [*surfaces, *errors], "t")
    features = Features(graph, varying, "t")

    def is_rough(left: Array, right: Array) -> Mask:
        t = left + (right - left) * SAMPLES[:, None]
        values, error = np.split(function(t), 2, axis=-1)
        lowest, highest = extent(values)
        margin = ROUNDING * np.fmax.reduce(error)
        crossed = ((lowest < -margin) & (highest > margin)).any(axis=-1)
        return np.asarray(crossed | (features.argument_ranges(t).max(axis=-1) > 1))

    edges = subdivide(np.array([t0, t1]), is_rough, 1e-15 * (t1 - t0), _MOST_CELLS)
    return np.append(edges, (edges[:-1] + edges[1:]) / 2)


def scheduled_signal(graph: Graph, node: int, t0: float, t1: float) -> Signal:
    """The signal of a piecewise constant node on [t0, t1]. Each switch is found to the last bit."""
    function = generate(graph, [node], "t", "numpy", rows=True)

    def value(t: Array) -> Array:
        return np.asarray(np.nan_to_num(function(t)[:, 0]))

    grid = np.union1d(np.linspace(t0, t1, _SEARCH_POINTS), _around_switches(graph, node, t0, t1))
    widest = max(graph.nodes[part].size for part in graph.needed([node]))
    parts = np.array_split(grid, 1 + len(grid) * widest // _MOST_AT_ONCE)
    on_grid = np.concatenate([value(part) for part in parts])
    changes = np.flatnonzero(np.diff(on_grid))
    before = grid[changes]
    after = grid[changes + 1]
    for _ in range(64):  # bisects all changes at once
        middle = (before + after) / 2
        unchanged = value(middle) == on_grid[changes]
        before = np.where(unchanged, middle, before)
        after = np.where(unchanged, after, middle)
    # A switch at the very start, as in where(t > 0, …), is no segment of its own.
    after = np.where(after - t0 < 1e-15 * (t1 - t0), t0, after)
    values = np.append(on_grid[0], on_grid[changes + 1])
    return Signal(np.append(t0, after), values, linear=False)
