"""A captured call as a problem in the graph, which backends of every framework can solve.

A problem's loss is a sum of squares, and the call's is Σ cotangent × states. So each reading is set
far to one side of the solution, with the weight at which its square has the cotangent as its slope.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from odearena.calls.call import Call, Leaf
from odearena.calls.replay import Float64Field, Grid
from odearena.model.arrays import Array, Indices, norm
from odearena.model.experiment import Design, Experiment, Simulation, lay_out
from odearena.model.graph import Graph
from odearena.model.model import Model, Parameter
from odearena.model.noise import Noise, noise_fields
from odearena.model.problem import Problem
from odearena.model.xp import Traced, node_of
from odearena.readers import limits
from odearena.readers.bounded_graph import BoundedGraph
from odearena.readers.expression import entry_names
from odearena.readers.tracing.errors import UntraceableError

# A reading lies this many times the state's size from it. A backend's error in the state then
# changes the cotangent by only a thousandth as much.
_DISTANCE = 1e3
_AGREEMENT = 1e-7
_MOST_SINGLE_COLUMNS = 16  # with more, the residuals are printed as one array


@dataclass(frozen=True, eq=False)
class GraphOfCall:
    """The model of one member. Each member is an experiment, and p is as in `Call.point`."""

    name: str
    call: Call
    model: Model

    @cached_property
    def whole(self) -> Problem:
        return self.problem(np.arange(self.call.members))

    @property
    def uses_time(self) -> bool:
        return "t" in Graph(self.model.nodes).depends_on(self.model.rate_nodes)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the problem, which most workers do not need and the others soon make."""
        return {name: value for name, value in vars(self).items() if name != "whole"}

    def problem(self, members: Indices, states: Array | None = None) -> Problem:
        """The problem of those members. `states` is their solution, if not the script's own."""
        call = self.call.of_members(members)
        if states is None:
            states = np.nan_to_num(call.by_member(call.states), posinf=0, neginf=0)
        readings = states
        weights = np.ones_like(states)
        if call.mode:
            cotangent = call.by_member(call.cotangent)
            distances = _DISTANCE * call.peaks
            readings = states - np.copysign(distances, cotangent)
            # Each state keeps a weight, so that a problem has all of them among its outputs.
            slopes = np.maximum(np.abs(cotangent), 1e-20 * np.abs(cotangent).max())
            weights = slopes * states.size / (2 * distances)

        has_individual = call.members > 1 and any(leaf.is_batched for leaf in call.arguments)
        sign = -1 if Grid.of(call).is_backwards else 1
        designs = []
        experiments = []
        for member in range(call.members):
            start_time, times = call.times_of(member)
            alone = np.array([member])
            design = Design(
                t0=sign * start_time,
                signals=(),
                times=sign * times,
                weights=weights[:, member],
                name=str(members[member]) if call.members > 1 else "",
                places=call.places_of(alone) if has_individual else None,
            )
            designs.append(design)
            experiments.append(_with_inputs(lay_out(design, readings[:, member]), call, member))

        model = self.model
        if not has_individual:
            model = replace(model, parameters=_parameters(call.of_members(np.arange(1))))
        columns = np.zeros(call.state_count)
        return Problem(
            name=self.name,
            description="",
            model=model,
            experiments=tuple(experiments),
            simulation=Simulation(tuple(designs), None, None, columns, 0, (), replaces_data=False),
            fitted=_all_parameters(call) if has_individual else (),
        )

    def states_of(self, outputs: Array, problem: Problem) -> Array:
        """Turns the outputs of one of its problems into states, (T, B, N)."""
        by_member = outputs.reshape(len(problem.experiments), -1, self.call.state_count)
        return by_member.swapaxes(0, 1)


def graph_of(name: str, field: Float64Field) -> GraphOfCall:
    """Traces the field of one member, and holds the trace against the field itself.

    Raises UntraceableError, whose message says what the field does, if the graph cannot hold it.
    """
    call = field.call
    _require_room(call)
    graph = BoundedGraph(name)
    shapes = [leaf.member_shape for leaf in call.arguments]
    arguments = _variables(graph, "p", shapes)
    inputs = _variables(graph, "u", [leaf.member_shape for leaf in _inputs(call).values()])
    parts = _variables(graph, "y", [leaf.member_shape for leaf in call.start])
    slots = dict(zip(call.parameter_slots, arguments, strict=False))
    slots |= {place: x for place, x in zip(_inputs(call), inputs, strict=True) if place >= 0}

    is_backwards = Grid.of(call).is_backwards
    t = Traced(graph, graph.variable("t"))
    given = [part.copy() for part in parts]
    rates = field.of_members(np.arange(1)).traced(-t if is_backwards else t, given, slots)
    nodes = [
        _rate_node(graph, rate, part.shape, is_backwards=is_backwards)
        for rate, part in zip(rates, parts, strict=True)
    ]

    if call.start_is_argument:
        start = [part.node for part in arguments[len(call.parameters) :]]
    elif call.batching:
        start = [part.node for part in inputs[-len(call.start) :]]
    else:
        start = [graph.array(leaf.value) for leaf in call.start]
    names = [(call.slots[place].name, x.node) for place, x in slots.items()]
    model = _model(Graph(graph.nodes), call, start, nodes, names)
    _require_same(model, field, is_backwards=is_backwards)
    return GraphOfCall(name, call, model)


def _require_room(call: Call) -> None:
    of_member = sum(math.prod(leaf.member_shape) for leaf in call.arguments)
    is_individual = any(leaf.is_batched for leaf in call.arguments)
    inputs = sum(math.prod(leaf.member_shape) for leaf in _inputs(call).values())
    for count, limit, what in (
        (call.state_count, limits.STATES, "states in one system"),
        (len(call.point), limits.PARAMETERS, "parameters"),
        (inputs, limits.INPUTS, "numbers of data for each member"),
        (of_member * call.members if is_individual else 0, limits.PLACES, "parameters in all"),
    ):
        if count > limit:
            raise UntraceableError(f"has {count:,} {what}, and the graph's limit is {limit:,}")


def _inputs(call: Call) -> dict[int, Leaf]:
    """What differs between the members and is not in p: slots by their places, then the start."""
    inputs = {
        place: leaf
        for place, leaf in enumerate(call.slots)
        if leaf.is_batched and place not in call.parameter_slots and leaf.is_used
    }
    if call.batching and not call.start_is_argument:
        inputs |= {-1 - number: leaf for number, leaf in enumerate(call.start)}
    return inputs


def _variables(graph: Graph, vector: str, shapes: list[tuple[int, ...]]) -> list[Traced]:
    variables = []
    position = 0
    for shape in shapes:
        variables.append(Traced(graph, graph.variable(vector, position, shape)))
        position += math.prod(shape)
    return variables


def _rate_node(graph: Graph, rate: Any, shape: tuple[int, ...], *, is_backwards: bool) -> int:
    node = node_of(graph, rate)
    is_whole = graph.nodes[node].size == math.prod(shape)
    node = graph.reshape(node, shape) if is_whole else graph.broadcast(node, shape)
    return graph.apply("negative", node) if is_backwards else node


def _model(
    graph: Graph, call: Call, start: list[int], rates: list[int], names: list[tuple[str, int]]
) -> Model:
    states = [
        name
        for leaf in call.start
        for name in entry_names(leaf.name.replace("y0", "y"), leaf.member_shape)
    ]
    count = len(states)
    outputs = [graph.variable("y", position) for position in range(count)]
    noise = noise_fields(graph, outputs, [Noise(graph.constant(1))] * count)
    if count > _MOST_SINGLE_COLUMNS:
        y = graph.variable("y", 0, (count,))
        misfits = graph.apply("subtract", y, graph.variable("readings", 0, (count,)))
        noise["residual_nodes"] = tuple(graph.entries(misfits))
        noise["output_nodes"] = tuple(graph.entries(y))
    initial_nodes = tuple(entry for node in start for entry in graph.entries(node))
    rate_nodes = tuple(entry for node in rates for entry in graph.entries(node))
    return Model(
        parameters=_parameters(call.of_members(np.arange(1)), each=call.members > 1),
        states=tuple(states),
        columns=tuple(states),
        scored=(),
        nodes=tuple(graph.nodes),
        initial_nodes=initial_nodes,
        rate_nodes=rate_nodes,
        scored_nodes=(),
        energy_node=None,
        names=tuple(names),
        **noise,
    )


def _parameters(member: Call, *, each: bool = False) -> tuple[Parameter, ...]:
    """Those of a call with one member. With `each`, the batched ones differ between members."""
    return tuple(
        Parameter(name, guess, each=each and leaf.is_batched)
        for leaf in member.arguments
        for name, guess in zip(
            entry_names(leaf.name, leaf.member_shape), _entries(leaf), strict=True
        )
    )


def _all_parameters(call: Call) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(name, guess, each=leaf.is_batched)
        for leaf in call.arguments
        for name, guess in zip(
            entry_names(leaf.name, leaf.value.shape), _entries(leaf), strict=True
        )
    )


def _entries(leaf: Leaf) -> list[float]:
    entries: list[float] = leaf.value.astype(float).ravel().tolist()
    return entries


def _levels(call: Call, member: int) -> Array:
    shares = [leaf.value[member].ravel() for leaf in _inputs(call).values()]
    return np.concatenate([np.empty(0), *shares], dtype=float)


def _with_inputs(experiment: Experiment, call: Call, member: int) -> Experiment:
    levels = _levels(call, member)[None]
    inputs = np.repeat(levels, len(experiment.times), axis=0)
    return replace(experiment, inputs=inputs, levels=levels, slopes=np.zeros_like(levels))


def _require_same(model: Model, field: Float64Field, *, is_backwards: bool) -> None:
    """Compares the two on the first and the last member, at and beside the script's solution."""
    traced = model.in_numpy(model.rate_nodes, "t, y, u, p")
    sign = -1 if is_backwards else 1
    rng = np.random.default_rng(0)
    for member in {0, field.call.members - 1}:
        alone = field.of_members(np.array([member]))
        call = alone.call
        start_time, times = call.times_of(0)
        for t, y in call.points_along(24):
            p = call.point * rng.uniform(0.99, 1.01, len(call.point))
            beside = y + 0.01 * call.peaks * rng.uniform(size=y.shape)
            between = start_time + rng.uniform() * (times[-1] - start_time)
            for time, state in ((t, y), (between, beside)):
                with np.errstate(all="ignore"):
                    wanted = alone.rate(time, state, p)[0]
                    given = sign * np.asarray(traced(sign * time, state[0], _levels(call, 0), p))
                    size = norm(wanted) + norm(alone.rate(time, beside, p))
                if np.isfinite(size) and not norm(given - wanted) <= _AGREEMENT * size:
                    raise UntraceableError(
                        f"differs from its trace by {norm(given - wanted) / size:.0e} at "
                        f"t = {time:.3g}, so it depends on more than its arguments' values"
                    )
