"""The forms of a model that a library with sensitivities or an adjoint is given."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import Function, generate
from odearena.model.derivative import push_forward
from odearena.model.graph import Graph, Node
from odearena.model.guard import guard_branches
from odearena.model.model import Model, Parameter, with_rate
from odearena.model.vectorised import vectorised
from odearena.programs.in_numpy.restarts import Rescaling, WithSlopes

# Up to so many nodes, a NumPy call for each is no slower than a table of them, and can be read.
_MOST_PRINTED = 80


def scaled(model: Model, scaling: Rescaling, u: Array | None, y0: Array | None) -> Model:
    """Gives the model in the library's time and units, with inputs that are constant on a segment.

    A ramp becomes two inputs, its value at the time 0 and its slope. Given their values `u`, the
    model has no inputs. Without a `y0` that always holds, its initial state is the y it is given.
    """
    graph = Graph()
    t = graph.variable("t")
    y = graph.variable("y", 0, (len(model.states),))
    graph.variable("p", 0, scaling.units.shape)
    input_count = Graph(model.nodes).length("u")
    if u is None and input_count:
        graph.variable("u", 0, (2 * input_count if scaling.has_ramps else input_count,))

    def level(variable: Node, offset: int) -> int:
        if u is None:
            return graph.variable("u", offset + int(variable.value), variable.shape)
        return graph.array(u[offset + variable.positions])

    def inputs(variable: Node) -> int:
        if not scaling.has_ramps:
            return level(variable, 0)
        rise = graph.apply("multiply", level(variable, input_count), t)
        return graph.apply("add", level(variable, 0), rise)

    start = graph.constant(scaling.t0)
    span = graph.constant(scaling.span)
    rate = scaled_rate(graph, model, start, span, scaling.units, inputs)
    initial = graph.entries(y if y0 is None else graph.array(y0))
    return only_equations(model, graph, initial, rate)


def scaled_rate(
    graph: Graph, model: Model, start: int, span: int, units: Array, inputs: Callable[[Node], int]
) -> list[int]:
    """Copies the model's rate into a graph whose t is (t − start) / span, and whose p is p / units.

    `start` and `span` are nodes of that graph, and `inputs` gives its node for a variable of u.
    """
    old = Graph(model.nodes)
    elapsed = graph.apply("multiply", span, graph.variable("t"))
    time = graph.apply("add", start, elapsed)

    def leaf(node: int) -> int | None:
        variable = old.nodes[node]
        match variable.op:
            case "t":
                return time
            case "p" if (units[variable.positions] != 1).any():
                in_units = graph.variable("p", int(variable.value), variable.shape)
                return graph.apply("multiply", graph.array(units[variable.positions]), in_units)
            case "u":
                return inputs(variable)
        return None

    def regrouped(node: int, args: list[int]) -> int | None:
        """As (start − c) + elapsed, t − c keeps its digits where the start is a date near c."""
        op = graph.nodes[node].op
        if op not in ("add", "subtract") or args.count(time) != 1:
            return None
        if graph.depends_on(arg for arg in args if arg != time) & {"t", "y"}:
            return None
        at_start = graph.apply(op, *(start if arg == time else arg for arg in args))
        return graph.apply("add" if args[0] == time else op, at_start, elapsed)

    parts = graph.copied(old, old.parts(model.rate_nodes), leaf)
    if time != elapsed:
        parts = graph.rewrite(parts, regrouped)
    return _entries(graph, [graph.apply("multiply", span, part) for part in parts])


def _entries(graph: Graph, parts: Sequence[int]) -> list[int]:
    return [entry for part in parts for entry in graph.entries(part)]


def with_dynamic_only(model: Model) -> Model:
    """Gives the model's equations and events with only the parameters in `model.dynamic`."""
    old = Graph(model.nodes)
    graph = Graph()
    lengths = {"y": len(model.states), "u": old.length("u"), "p": len(model.dynamic)}
    for name, length in lengths.items():
        if length:
            graph.variable(name, 0, (length,))

    new_places = {place: k for k, place in enumerate(model.dynamic)}

    def leaf(node: int) -> int | None:
        variable = old.nodes[node]
        if variable.op != "p":
            return None
        return graph.variable("p", new_places[int(variable.value)], variable.shape)

    initial = graph.copied(old, model.initial_nodes, leaf)
    rate = graph.copied(old, model.rate_nodes, leaf)
    jumps = graph.copied(old, model.jump_nodes, leaf)
    return replace(
        only_equations(model, graph, initial, rate),
        jump_nodes=tuple(jumps),
        parameters=tuple(model.parameters[k] for k in model.dynamic),
    )


def with_start_as_parameters(model: Model) -> Model:
    """Gives a model without inputs, whose parameters are p, the initial state and u."""
    old = Graph(model.nodes)
    graph = Graph()
    count = len(model.parameters)
    states = len(model.states)
    names = [f"{state} at the restart" for state in model.states]
    names += [f"input {k}" for k in range(old.length("u"))]
    further = [Parameter(name, 1.0) for name in names]
    graph.variable("y", 0, (states,))
    graph.variable("p", 0, (count + len(further),))

    def leaf(node: int) -> int | None:
        variable = old.nodes[node]
        if variable.op != "u":
            return None
        return graph.variable("p", count + states + int(variable.value), variable.shape)

    initial = [graph.variable("p", count + k) for k in range(states)]
    rate = graph.copied(old, model.rate_nodes, leaf)
    equations = only_equations(model, graph, initial, rate)
    return replace(equations, parameters=(*model.parameters, *further))


def only_equations(model: Model, graph: Graph, initial: list[int], rate: list[int]) -> Model:
    """Gives a model on a new graph, which has none of the other parts."""
    return replace(
        with_rate(model, graph, rate),
        initial_nodes=tuple(initial),
        output_nodes=tuple(rate),
        residual_nodes=tuple(rate),
        names=(),
    )


def with_slopes(
    model: Model, name: str, roots: Sequence[int], signature: str, *, by_member: bool = False
) -> WithSlopes:
    """Gives the roots and their slopes, as a function of s and the variables in the signature.

    With `by_member`, p has leading axes like the other variables.
    """
    graph = Graph(model.nodes)
    sizes = np.array([parameter.size for parameter in model.parameters])
    graph.variable("dy", 0, (len(model.states),))
    graph.variable("dp", 0, sizes.shape)
    roots = guard_branches(graph, [graph.concatenate(roots)] if graph.has_arrays(roots) else roots)

    def tangent(leaf: int) -> int | None:
        variable = graph.nodes[leaf]
        if variable.op not in ("y", "p"):
            return None
        return graph.variable(f"d{variable.op}", int(variable.value), variable.shape)

    both = [*roots, *push_forward(graph, roots, tangent)]
    signature = f"{signature}, dy, dp"
    name = f"{name}_and_tangents"
    if not by_member:
        return WithSlopes(at_many_points(model, graph, both, signature, name), sizes)
    leading = signature.split(", ")
    labels = model.labels
    function = generate(graph, both, signature, "numpy", leading=leading, name=name, labels=labels)
    return WithSlopes(function, sizes)


def at_many_points(
    model: Model, graph: Graph, roots: Sequence[int], signature: str, name: str
) -> Function:
    """Gives a function for the roots, all of whose arguments but p may have leading axes."""
    if len(graph.needed(roots)) > _MOST_PRINTED:
        return vectorised(graph, roots, signature, name=name)
    leading = [variable for variable in signature.split(", ") if variable != "p"]
    labels = model.labels
    return generate(graph, roots, signature, "numpy", leading=leading, name=name, labels=labels)
