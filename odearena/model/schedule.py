"""Switches that depend on the clock alone, such as where(t < 5, …), become stepped inputs.

Left in the rate, they would be discontinuities that no solver was told about.
"""

from collections.abc import Sequence

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import generate
from odearena.model.experiment import Signal
from odearena.model.graph import COMPARISONS, Graph

_SEARCH_POINTS = 200_001


def extract_schedule(
    graph: Graph, rate: Sequence[int], first_input: int
) -> tuple[list[int], list[int]]:
    """The rate with new inputs in place of such switches, and the node that each input follows."""
    schedule: list[int] = []

    def replace(node: int, args: list[int]) -> int | None:
        op = graph.nodes[node].op
        if op not in (*COMPARISONS, "sign") or graph.depends_on([node]) != {"t"}:
            return None
        stepped = graph.variable("u", first_input + len(schedule), graph.shape(node))
        if op == "sign":
            schedule.extend(graph.entries(node))
            return stepped
        as_number = graph.apply("where", node, graph.constant(1), graph.constant(0))
        schedule.extend(graph.entries(as_number))
        return graph.apply("less", graph.constant(0), stepped)

    return graph.rewrite(rate, replace), schedule


def scheduled_signal(graph: Graph, node: int, t0: float, t1: float) -> Signal:
    """A piecewise constant function of t on [t0, t1], with each switch found to the last bit."""
    function = generate(graph, [node], "t", "numpy", rows=True)

    def value(t: Array) -> Array:
        return np.asarray(np.nan_to_num(function(t)[:, 0]))

    grid = np.linspace(t0, t1, _SEARCH_POINTS)
    on_grid = value(grid)
    changes = np.flatnonzero(np.diff(on_grid))
    before, after = grid[changes], grid[changes + 1]
    for _ in range(64):
        middle = (before + after) / 2
        unchanged = value(middle) == on_grid[changes]
        before, after = np.where(unchanged, middle, before), np.where(unchanged, after, middle)
    # A switch at the very start, as in where(t > 0, …), is no segment of its own.
    after = np.where(after - t0 < 1e-15 * (t1 - t0), t0, after)
    values = np.append(on_grid[0], on_grid[changes + 1])
    return Signal(np.append(t0, after), values, linear=False)
