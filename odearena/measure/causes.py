"""What in a model explains a backend's failure or its wrong gradient."""

import re

import numpy as np

from odearena.backend import Backend
from odearena.model.graph import Graph
from odearena.model.problem import Problem
from odearena.model.timed_switches import timed_switches
from odearena.model.vectorised import vectorised


def unfollowed_switch(problem: Problem, backend: Backend) -> str:
    if backend.fitted_switches or not timed_switches(problem.model, problem.experiments[0]):
        return ""
    return (
        "the rate jumps at a fitted time, and this backend has no way to be told of that switch, "
        "so its gradient leaves the switch's movement out"
    )


def explained(failure: str, problem: Problem) -> str:
    """A library can say only that it met a NaN, and guess why. The graph may know."""
    if not (re.search("not finite|gave up|shrank|limit of", failure) and _starts_singular(problem)):
        return failure
    return (
        f"{failure.partition(';')[0]}; the rate is singular at the start, where it divides by zero "
        "or takes a root or a fitted power of zero, so its derivative there is not finite; write "
        "the term in a form that stays finite, as x^2/(K^2 + x^2) does, or start just above zero"
    )


def _starts_singular(problem: Problem) -> bool:
    model = problem.model
    graph = Graph(model.nodes)
    terms = [node for node in graph.needed(model.rate_nodes) if graph.nodes[node].args]
    if any(graph.nodes[node].op == "where" for node in terms):  # it may lie in the other branch
        return False
    zeros = [graph.nodes[node].args[0] for node in terms if _is_steep(graph, node)]
    function = vectorised(graph, [*terms, *zeros], "t, y, u, p")
    initial = model.in_numpy(model.initial_nodes, "t, u, p")
    count = sum(graph.nodes[node].size for node in terms)
    for each in problem.experiments if terms else ():
        t, p = each.times[0], each.own(problem.guess)
        values = function(t, initial(t, each.inputs[0], p), each.levels[0], p)
        if not np.isfinite(values).all() or not values[count:].all():
            return True
    return False


def _is_steep(graph: Graph, node: int) -> bool:
    """Whether its slope is not finite where its first argument is zero."""
    op, args, *_ = graph.nodes[node]
    return op == "sqrt" or (op == "power" and (graph.value(args[1]) or 0) < 1)
