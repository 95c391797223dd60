"""Solves equations one unknown at a time, which is all that a model without loops needs."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching

from odearena.model.derivative import derivatives
from odearena.model.graph import CONDITIONS, Graph
from odearena.readers.modelica.flat import Flat


class Equation(NamedTuple):
    residual: int
    source: Any  # for the line


def solved(
    flat: Flat, graph: Graph, equations: Sequence[Equation], unknowns: Mapping[int, str]
) -> dict[int, int]:
    """For each unknown that an equation is matched to, its value without any other that is."""
    leaves = list(unknowns)
    column = {leaf: k for k, leaf in enumerate(leaves)}
    uses = [
        [node for node in graph.needed([each.residual]) if node in column] for each in equations
    ]
    incidence = sparse.lil_array((len(equations), len(leaves) + 1))
    for row, used in enumerate(uses):
        incidence[row, [column[node] for node in used]] = 1
    matched = maximum_bipartite_matching(sparse.csr_matrix(incidence), perm_type="column")
    if (matched < 0).any():
        raise flat.error(
            equations[int(np.argmin(matched))].source,
            "this equation constrains what others already decide. A constraint between states (a "
            "DAE of higher index) is not supported; write the model in independent states",
        )
    rows = {leaves[k]: row for row, k in enumerate(matched)}
    needs = {leaf: [n for n in uses[row] if n != leaf and n in rows] for leaf, row in rows.items()}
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
    switches = [n for n in graph.needed([residual]) if graph.nodes[n].op in (*CONDITIONS, "sign")]
    if slope is None or unknown in graph.needed([slope, *switches]):
        return None
    (rest,) = substituted(graph, [residual], {unknown: graph.constant(0)})
    (slope,) = graph.rewrite(
        [slope],
        lambda n, args: graph.apply("multiply", *args) if graph.nodes[n].op == "chain" else None,
    )
    return graph.apply("divide", graph.apply("negative", rest), slope)
