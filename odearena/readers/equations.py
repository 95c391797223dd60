"""The model's half of a problem file: parameters, inputs, states, events and what is observed."""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from odearena.base.errors import suggest
from odearena.model.graph import Shape
from odearena.model.model import Model, Parameter
from odearena.model.noise import noise_fields
from odearena.model.schedule import extract_schedule
from odearena.readers import limits
from odearena.readers.bulk import in_bulk
from odearena.readers.events import Jump, read_events
from odearena.readers.experiments import Clocked, Column, Event, Logged, Overrides, Settling, Steady
from odearena.readers.expression import entry_names
from odearena.readers.modelica.model import Imported, declare_modelica
from odearena.readers.observations import Observation, read_observation
from odearena.readers.parameters import Parameters
from odearena.readers.scope import Scope
from odearena.readers.section import Section
from odearena.readers.steady_state import SteadyState
from odearena.readers.table import dialect

_INPUT_KEYS = ("column", "hold", "extend", "file", "time", "offset", *dialect.KEYS)


class Equations(NamedTuple):
    model: Model
    scope: Scope
    parameters: Parameters
    observations: list[Observation]
    notes: list[str]
    jumps: list[Jump]

    @property
    def column_jumps(self) -> list[Jump]:
        """These events take their times and amounts from a column."""
        return [jump for jump in self.jumps if "column" in jump.entry]

    def used(self, vector: str, roots: Iterable[int]) -> set[int]:
        """The places in y or u on which the roots depend."""
        graph = self.scope.graph
        leaves = (graph.nodes[node] for node in graph.needed(roots))
        return {k for leaf in leaves if leaf.op == vector for k in leaf.positions.ravel().tolist()}

    def with_infusions(self, jumps: Sequence[Jump]) -> "Equations":
        """Adds an input for each of these events, which is the rate at which it is infused."""
        if not jumps:
            return self
        graph = self.scope.graph
        rate = list(self.model.rate_nodes)
        for jump in jumps:
            flow = self.scope.feed([Event(jump.entry, "flow")])
            gains = jump.gains or {}
            for k, gain in zip(gains, _scheduled(self.scope, [*gains.values()]), strict=True):
                rate[k] = graph.apply("add", rate[k], graph.apply("multiply", gain, flow))
        model = replace(self.model, nodes=tuple(graph.nodes), rate_nodes=tuple(rate))
        return self._replace(model=model)


@in_bulk()
def read_equations(root: Section, overrides: Mapping[str, Overrides]) -> Equations:
    modelica = "model" in root
    scope = Scope(root.table("define"), qualified_names=modelica)
    graph, states, observe = scope.graph, root.table("states"), root.table("observe")
    shapes = {} if modelica else _state_shapes(states)
    parameters = Parameters(root, scope, overrides, first=int(modelica))
    if not observe.entries:
        raise observe.error(None, "at least one observed column is needed")
    state_names: list[str] = []
    for name, shape in shapes.items():
        scope.declare(states, name, graph.variable("y", len(state_names), shape))
        state_names += entry_names(name, shape)
    steady_state = SteadyState.of(root, scope)
    _declare_inputs(root.table("inputs"), scope, overrides, steady_state)
    imported = declare_modelica(root, scope) if modelica else Imported({}, [], ())
    given = imported.states
    if modelica:
        state_names, shapes = list(given), dict.fromkeys(given, ())
    for name in scope.definitions:
        scope.declare(scope.definitions, name, scope.expression(scope.definitions, name))

    for section in (states, *(each.initial for each in overrides.values())):
        for name in section:
            if name not in shapes:
                raise section.error(None, f"{name!r} is no state; {suggest(name, shapes)}")
    initial, rate = [], []
    for name, shape in shapes.items():
        entry, (start, change) = states.table(name), given.get(name, (None, None))
        entry.refuse(
            ["rate", "shape"] * modelica, "comes from the Modelica model; only initial can be set"
        )
        entry.allow("initial", "rate", "shape")
        initial += graph.entries(_initial(root, entry, start, scope, overrides))
        rate += graph.entries(scope.expression(entry, "rate", shape) if change is None else change)
    observations = [read_observation(root, column, k, scope) for k, column in enumerate(observe)]
    jumps, after_jumps = read_events(root.table("events"), scope, list(shapes), len(state_names))
    rate = _scheduled(scope, rate)
    speed = None
    if steady_state:
        initial, (rate, speed) = steady_state.frozen(initial), steady_state.rate(rate)
    noise = noise_fields(graph, *zip(*((x.output, x.noise) for x in observations), strict=True))
    scored = _read_score(root, scope, parameters.fitted)
    energy = scope.expression(root, "energy", ()) if "energy" in root else None
    model = Model(
        parameters=tuple(parameters.fitted),
        states=tuple(state_names),
        columns=tuple(observe),
        scored=tuple(scored),
        nodes=tuple(graph.nodes),
        initial_nodes=tuple(initial),
        rate_nodes=tuple(rate),
        scored_nodes=tuple(scored.values()),
        energy_node=energy,
        jump_nodes=tuple(after_jumps),
        names=tuple(
            ChainMap(scope.nodes, *(each.nodes for each in scope.modules.values())).items()
        ),
        speed_input=speed,
        assertions=imported.assertions,
        **noise,
    )
    return Equations(model, scope, parameters, observations, imported.notes, jumps)


def _scheduled(scope: Scope, rate: list[int]) -> list[int]:
    """The rate with an input in the place of each switch on time alone."""
    graph = scope.graph
    steady = {k for k, feed in enumerate(scope.feeds) if isinstance(feed, Steady | Settling)}
    return extract_schedule(
        graph,
        rate,
        steady,
        lambda node: scope.feed([*map(Clocked, graph.entries(node))], graph.shape(node)),
    )


def _state_shapes(states: Section) -> dict[str, Shape]:
    if not states.entries:
        raise states.error(None, "at least one state is needed, or a Modelica [model]")
    shapes = {name: _state_shape(states, name) for name in states}
    if (count := sum(map(math.prod, shapes.values()))) > limits.STATES:
        raise states.error(None, f"there are {count:,} states, and the limit is {limits.STATES:,}")
    return shapes


def _state_shape(states: Section, name: str) -> Shape:
    entry = states.table(name, 'a table such as { initial = 1, rate = "-k*y" }')
    if "shape" not in entry:
        listed = entry.entries.get("initial")
        if isinstance(listed, list) and len(listed) > limits.STATES:
            return (len(listed),)
        return entry.numbers("initial").shape if isinstance(listed, list) else ()
    sizes = entry.numbers("shape").ravel()
    if (sizes < 1).any() or (sizes % 1).any():
        raise entry.error("shape", "should be whole numbers, from 1 on")
    return tuple(map(int, sizes))


def _declare_inputs(
    inputs: Section, scope: Scope, overrides: Mapping[str, Overrides], steady: SteadyState | None
) -> None:
    for each in overrides.values():
        each.inputs.allow(*inputs)
    for name in inputs:
        sections: dict[str | None, Section] = {None: inputs}
        sections |= {key: each.inputs for key, each in overrides.items() if name in each.inputs}
        base = inputs.table(name) if inputs.is_table(name) else None
        entries = {key: _logged(section, name, base) for key, section in sections.items()}
        logged = (
            scope.feed([Logged(entries)]) if any(e is not None for e in entries.values()) else 0
        )
        choices = {}
        for key, section in sections.items():
            choices[key] = scope.expression(section, name, ()) if entries[key] is None else logged
            if "y" in scope.graph.depends_on([choices[key]]):
                raise section.error(name, "an input cannot use a state; put feedback in [define]")
        node = scope.by_experiment(choices)
        scope.inputs[name] = node
        scope.declare(inputs, name, steady.input(name, node) if steady else node)


def _logged(section: Section, name: str, base: Section | None) -> Section | None:
    if not section.is_table(name):
        return None
    entry = section.table(name)
    entry.refuse(("delay", "lag"), "fitted delays are not supported; shift a known one in the data")
    entry.allow(*_INPUT_KEYS)
    return entry if base is None else base.under(entry)


def _initial(
    root: Section,
    entry: Section,
    start: int | None,
    scope: Scope,
    overrides: Mapping[str, Overrides],
) -> int:
    name = entry.path[-1]
    shape = scope.graph.shape(scope.nodes[name])

    def read(section: Section, key: str) -> int | Column:
        value = scope.value(section, key, shape)
        if isinstance(value, int) and "y" in scope.graph.depends_on([value]):
            raise section.error(key, "can use parameters and inputs, but no state")
        return value

    own = {key: read(each.initial, name) for key, each in overrides.items() if name in each.initial}
    covered = own and len(own) == len(overrides) and "group" not in root.table("data")
    default: int | Column
    if "initial" in entry or (start is None and not covered):
        default = read(entry, "initial")
    else:
        default = next(iter(own.values())) if start is None else start
    return scope.by_experiment({None: default, **own}, shape)  # type: ignore[dict-item]


def _read_score(root: Section, scope: Scope, parameters: list[Parameter]) -> dict[str, int]:
    graph = scope.graph
    if "score" not in root:
        if scope.modules:  # a network can stand in for any other parameter
            return {}
        return {each.name: graph.variable("p", k) for k, each in enumerate(parameters)}
    names = root.get("score", (list,), 'a list of names such as ["k"]')
    if not all(isinstance(name, str) for name in names):
        raise root.error("score", "should list names, each in quotes")
    valid = [name for name, node in scope.nodes.items() if graph.depends_on([node]) == {"p"}]
    scored: dict[str, int] = {}
    for name in names:
        if name not in valid:
            cause = f"{name!r} is neither a fitted parameter nor defined from parameters alone"
            raise root.error("score", f"{cause}; {suggest(name, valid)}")
        node = scope.nodes[name]
        labels = entry_names(name, graph.shape(node), first=int("model" in root))
        scored |= zip(labels, graph.entries(node), strict=True)
    return scored
