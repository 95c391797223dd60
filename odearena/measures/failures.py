"""Words for what went wrong: the row of a backend that raised, and the causes that are known."""

import re

import numpy as np

from odearena.base.errors import (
    NoReferenceError,
    SolverError,
    UnavailableError,
    UnsupportedError,
    one_line,
)
from odearena.model.graph import Graph
from odearena.model.problem import Problem
from odearena.model.timed_switches import timed_switches
from odearena.model.vectorised import vectorised
from odearena.programs.contract import Backend
from odearena.reference.equations import equations_of
from odearena.store.measurement import Outcome

_AT_THE_START = (
    "the rate is singular at the start, where it divides by zero or takes a root or a fitted power "
    "of zero, so its derivative there is not finite; write the term in a form that stays finite, "
    "as x^2/(K^2 + x^2) does, or start just above zero"
)
_AT_SOME_TIME = (
    "the rate has a term like (t - lag)^b, which a library may not get past if it is infinite at "
    "the lag; write the term's integral in an observable, or keep its exponent above 0"
)


def outcome_of(error: BaseException) -> Outcome:
    """The outcome of a measurement that raised this error."""
    message = " ".join(str(error).split())
    if isinstance(error, UnsupportedError):
        return Outcome("unsupported", message)
    if isinstance(error, UnavailableError | ModuleNotFoundError):
        return Outcome("unavailable", message)
    if isinstance(error, NoReferenceError):
        return Outcome("failed", f"there is no reference to score against: {message}")
    return Outcome("failed", message if isinstance(error, SolverError) else one_line(error))


def on_path(problem: Problem) -> str:
    """Says that something happened at a point other than the guess."""
    if problem.is_nominal:
        return "at a point near the nominal one"
    return "at a point that a fit passes through"


def unfollowed_switch(problem: Problem, backend: Backend) -> str:
    """Says why the backend's gradient must be wrong, if it cannot follow a fitted switch."""
    if backend.fitted_switches or not timed_switches(problem.model, problem.experiments[0]):
        return ""
    return (
        "the rate jumps at a fitted time, and this backend has no way to be told of that switch, "
        "so its gradient leaves the switch's movement out"
    )


def explained(failure: str, problem: Problem) -> str:
    """A solver's message, with other advice if the rate is singular at the start or at some time.

    A library can only say that it met a NaN, and guess why. The model's graph may show the cause.
    """
    if not re.search("not finite|gave up|shrank|limit of", failure):
        return failure
    if _starts_singular(problem):
        return f"{failure.partition(';')[0]}; {_AT_THE_START}"
    if equations_of(problem).warp:  # the rate may well be finite there, so other advice stands
        return f"{failure.rstrip('.')}; {_AT_SOME_TIME}"
    return failure


def _starts_singular(problem: Problem) -> bool:
    """Whether a term of the rate, or its slope, is not finite at the start of some experiment."""
    model = problem.model
    graph = Graph(model.nodes)
    terms = [node for node in graph.needed(model.rate_nodes) if graph.nodes[node].args]
    if not terms:
        return False
    if any(graph.nodes[node].op == "where" for node in terms):  # it may lie in the other branch
        return False
    steep_arguments = [graph.nodes[node].args[0] for node in terms if _is_steep(graph, node)]
    function = vectorised(graph, [*terms, *steep_arguments], "t, y, u, p")
    initial = model.in_numpy(model.initial_nodes, "t, u, p")
    entries_of_terms = sum(graph.nodes[node].size for node in terms)
    for experiment in problem.experiments:
        t = experiment.times[0]
        p = experiment.own(problem.guess)
        values = function(t, initial(t, experiment.inputs[0], p), experiment.levels[0], p)
        if not np.isfinite(values).all() or not values[entries_of_terms:].all():
            return True
    return False


def _is_steep(graph: Graph, node: int) -> bool:
    """Whether the node's slope is not finite where its first argument is zero."""
    op, args, *_ = graph.nodes[node]
    return op == "sqrt" or (op == "power" and (graph.value(args[1]) or 0) < 1)
