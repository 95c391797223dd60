"""Solves equations one unknown at a time, which is all that a model without loops needs."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching, min_weight_full_bipartite_matching

from odearena.model.derivative import derivatives
from odearena.model.graph import Graph
from odearena.model.operations import PIECEWISE_CONSTANT
from odearena.readers.modelica.flat import Flat

HIGHER_INDEX = "Such a DAE of higher index is not supported; write the model in independent states"


class Equation(NamedTuple):
    residual: int
    source: Any  # for the line


def solved(
    flat: Flat, graph: Graph, equations: Sequence[Equation], unknowns: Mapping[int, str]
) -> dict[int, int]:
    """For each unknown that an equation is matched to, its value without any other that is."""
    rows, uses = _matched(flat, graph, equations, dict.fromkeys(unknowns, 1))
    return _in_order(flat, graph, equations, unknowns, rows, uses, list(rows))


def dependent_states(
    flat: Flat,
    graph: Graph,
    equations: Sequence[Equation],
    unknowns: Mapping[int, str],
    states: Mapping[int, tuple[str, bool]],
) -> dict[int, int]:
    """Those that the equations make a function of the others, as a damper's length is.

    Each state comes with its name, and whether its start is fixed. Such a one stays if it can.
    """
    costs = dict.fromkeys(unknowns, 1) | {
        node: 10 + 10 * fixed for node, (_, fixed) in states.items()
    }
    rows, uses = _matched(flat, graph, equations, costs)
    names = {**unknowns, **{node: name for node, (name, _) in states.items()}}
    wanted = [node for node in states if node in rows]
    values = _in_order(flat, graph, equations, names, rows, uses, wanted)
    return {node: values[node] for node in wanted}


def _matched(
    flat: Flat, graph: Graph, equations: Sequence[Equation], costs: Mapping[int, int]
) -> tuple[dict[int, int], list[list[int]]]:
    """The equation that decides each unknown, at the least cost; and the unknowns in each."""
    leaves = list(costs)
    column = {leaf: k for k, leaf in enumerate(leaves)}
    uses = [
        [node for node in graph.needed([each.residual]) if node in column] for each in equations
    ]
    incidence = sparse.lil_array((len(equations), len(leaves) + 1))
    for row, used in enumerate(uses):
        for node in used:
            incidence[row, column[node]] = costs[node]
    matrix = sparse.csr_matrix(incidence)
    if (lost := maximum_bipartite_matching(matrix, perm_type="column") < 0).any():
        cause = "this equation constrains what others already decide"
        raise flat.error(equations[int(np.argmax(lost))].source, f"{cause}. {HIGHER_INDEX}")
    rows, columns = min_weight_full_bipartite_matching(matrix)
    return {leaves[k]: int(row) for row, k in zip(rows, columns, strict=True)}, uses


def _in_order(
    flat: Flat,
    graph: Graph,
    equations: Sequence[Equation],
    unknowns: Mapping[int, str],
    rows: Mapping[int, int],
    uses: Sequence[Sequence[int]],
    wanted: list[int],
) -> dict[int, int]:
    """The values of the wanted unknowns, and of those that they need."""
    needs: dict[int, list[int]] = {}
    waiting = list(wanted)
    while waiting:
        if (leaf := waiting.pop()) not in needs:
            needs[leaf] = [node for node in uses[rows[leaf]] if node != leaf and node in rows]
            waiting += needs[leaf]
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        loop = error.args[1][1:]
        names = ", ".join(sorted(unknowns[leaf] for leaf in loop)[:8])
        raise flat.error(
            equations[rows[loop[0]]].source,
            f"an algebraic loop is not supported: {names} can only be solved together",
        ) from None
    values: dict[int, int] = {}
    for leaf in order:
        equation = equations[rows[leaf]]
        if (value := _isolated(graph, equation.residual, leaf)) is None:
            cause = f"the equation is not linear in {unknowns[leaf]}; solve it for that"
            raise flat.error(equation.source, f"an algebraic loop is not supported: {cause}")
        (values[leaf],) = substituted(graph, [value], values)
    return values


def substituted(graph: Graph, roots: Sequence[int], values: Mapping[int, int]) -> list[int]:
    return graph.rewrite(roots, lambda node, _: values.get(node))


def _isolated(graph: Graph, residual: int, unknown: int) -> int | None:
    op, args, *_ = graph.nodes[residual]
    for side, other in (args, args[::-1]) if op == "subtract" else ():
        if side == unknown and unknown not in graph.needed([other]):
            return other
    slope = derivatives(graph, [residual], [unknown])[0].get(0)
    switches = [n for n in graph.needed([residual]) if graph.nodes[n].op in PIECEWISE_CONSTANT]
    if slope is None or unknown in graph.needed([slope, *switches]):
        return None
    (rest,) = substituted(graph, [residual], {unknown: graph.constant(0)})
    return graph.apply("divide", graph.apply("negative", rest), without_chains(graph, slope))


def without_chains(graph: Graph, root: int) -> int:
    """With plain products, which every backend has, in place of the chain rule's."""

    def plain(node: int, args: list[int]) -> int | None:
        return graph.apply("multiply", *args) if graph.nodes[node].op == "chain" else None

    return graph.rewrite([root], plain)[0]
