"""The model's half of a problem file: parameters, definitions, states and what is observed."""

import math
from types import FunctionType

import numpy as np

from odearena.errors import suggest
from odearena.model.arrays import Array
from odearena.model.graph import Graph, Shape
from odearena.model.problem import Model, Parameter
from odearena.model.schedule import extract_schedule
from odearena.readers.expression import NAME, ExpressionError, UnknownNameError, parse
from odearena.readers.python_file import traced
from odearena.readers.section import Section

_MOST_STATES = 10_000


def read_model(root: Section) -> tuple[Model, list[int]]:
    """The model, and the nodes that its scheduled inputs follow."""
    scope = _Scope(root.table("define"))
    graph = scope.graph
    states, inputs, observe = root.table("states"), root.table("inputs"), root.table("observe")
    parameters = _read_parameters(root.table("parameters"), scope)
    for section, what in ((states, "state"), (observe, "observed column")):
        if not section.entries:
            raise section.error(None, f"at least one {what} is needed")
    state_names: list[str] = []
    for name in states:
        shape = _state_shape(states, name)
        scope.declare(states, name, graph.variable("y", len(state_names), shape))
        state_names += _entry_names(name, shape)
    for position, name in enumerate(inputs):
        scope.declare(inputs, name, graph.variable("u", position))
    for name in scope.definitions:
        scope.declare(scope.definitions, name, scope.expression(scope.definitions, name))

    pairs = [pair for name in states for pair in _read_state(states, name, scope)]
    initial, rate = zip(*pairs, strict=True)
    outputs, residuals, sigmas = zip(
        *(_read_observation(observe, column, k, scope) for k, column in enumerate(observe)),
        strict=True,
    )
    scheduled_rate, schedule = extract_schedule(graph, rate, first_input=len(inputs.entries))
    scored = _read_score(root, scope, parameters)
    energy = scope.expression(root, "energy", ()) if "energy" in root else None
    model = Model(
        parameters=tuple(parameters),
        states=tuple(state_names),
        columns=tuple(observe),
        sigmas=sigmas,
        scored=tuple(scored),
        nodes=tuple(graph.nodes),
        initial_nodes=initial,
        rate_nodes=tuple(scheduled_rate),
        output_nodes=outputs,
        residual_nodes=residuals,
        scored_nodes=tuple(scored.values()),
        energy_node=energy,
    )
    return model, schedule


class _Scope:
    """The names declared so far."""

    def __init__(self, definitions: Section) -> None:
        self.graph = Graph()
        self.definitions = definitions
        self.nodes: dict[str, int] = {}
        self._homes: dict[str, str] = {}

    def declare(self, section: Section, name: str, node: int) -> None:
        if not NAME.fullmatch(name):
            raise section.error(name, "a name is letters, digits and _, and starts with no digit")
        if name in self.nodes:
            raise section.error(name, f"the name is already taken in [{self._homes[name]}]")
        self.nodes[name], self._homes[name] = node, section.path[0]

    def expression(self, section: Section, key: str, shape: Shape | None = None) -> int:
        """If a shape is given, the value must have it or be one number for all entries."""
        node = self._node(section, key)
        if shape is None:
            return node
        if (found := self.graph.shape(node)) not in ((), shape):
            wanted = f"have the shape {shape}" if shape else "be one number"
            raise section.error(key, f"should {wanted}, but has the shape {found}")
        return self.graph.broadcast(node, shape)

    def _node(self, section: Section, key: str) -> int:
        kinds = (str, int, float, list, FunctionType)
        given = section.get(key, kinds, "a number or an expression in quotes")
        if not isinstance(given, str | FunctionType):
            return self.graph.array(section.numbers(key))
        try:
            if isinstance(given, str):
                return parse(given, self.graph, self.nodes)
            return traced(given, self.graph, self.nodes)
        except (ExpressionError, ValueError) as error:  # the latter for shapes that do not match
            if isinstance(error, UnknownNameError) and error.name in self.definitions:
                cause = (
                    f"{error.name!r} is used before it is defined; a definition can use only "
                    "those above it, so none can be circular"
                )
                raise section.error(key, cause) from None
            where = f"in {given!r:.80}: " if isinstance(given, str) else ""
            raise section.error(key, f"{where}{error}") from None


def _entry_names(name: str, shape: Shape) -> list[str]:
    return [f"{name}[{','.join(map(str, at))}]" if at else name for at in np.ndindex(shape)]


def _read_parameters(section: Section, scope: _Scope) -> list[Parameter]:
    fitted: list[Parameter] = []
    for name in section:
        section.get(name, (int, float, list, dict), "a number, or a table such as { guess = 1 }")
        if section.is_table(name):
            shape, entries = _read_fitted(section.table(name))
            scope.declare(section, name, scope.graph.variable("p", len(fitted), shape))
            fitted += entries
        else:
            scope.declare(section, name, scope.graph.array(section.numbers(name)))
    if not fitted:
        raise section.error(None, "nothing is fitted; give a parameter as name = { guess = 1 }")
    return fitted


def _read_fitted(entry: Section) -> tuple[Shape, list[Parameter]]:
    entry.allow("guess", "truth", "min", "max", "scale")
    guesses = entry.numbers("guess")

    def beside(key: str, default: float) -> Array:
        given = entry.numbers(key, finite=key == "truth") if key in entry else np.array(default)
        if given.shape not in ((), guesses.shape):
            raise entry.error(key, f"has the shape {given.shape}, and guess has {guesses.shape}")
        return np.broadcast_to(given, guesses.shape)

    columns = (
        guesses,
        beside("truth", math.nan),
        beside("min", -math.inf),
        beside("max", math.inf),
    )
    log = "scale" in entry and entry.choice("scale", ("linear", "log")) == "log"
    found = []
    for name, guess, truth, lower, upper in zip(
        _entry_names(entry.path[-1], guesses.shape),
        *(column.ravel().tolist() for column in columns),
        strict=True,
    ):
        if lower >= upper:
            raise entry.error(None, f"min ({lower:g}) should be below max ({upper:g})")
        if not lower <= guess <= upper:
            raise entry.error("guess", f"{guess:g} is outside its bounds, {lower:g} to {upper:g}")
        if log and guess <= 0:
            raise entry.error("guess", f'should be above 0 with scale = "log", not {guess:g}')
        found.append(Parameter(name, guess, truth if "truth" in entry else None, lower, upper, log))
    return guesses.shape, found


def _state_shape(states: Section, name: str) -> Shape:
    entry = states.table(name, 'a table such as { initial = 1, rate = "-k*y" }')
    entry.allow("initial", "rate", "shape")
    if "shape" not in entry:
        listed = isinstance(entry.entries.get("initial"), list)
        return entry.numbers("initial").shape if listed else ()
    sizes = entry.numbers("shape").ravel()
    if (sizes < 1).any() or (sizes % 1).any() or sizes.prod() > _MOST_STATES:
        raise entry.error("shape", f"should be whole numbers, for 1 to {_MOST_STATES} entries")
    return tuple(map(int, sizes))


def _read_state(states: Section, name: str, scope: _Scope) -> list[tuple[int, int]]:
    """The initial value and the rate of each of its entries."""
    entry, graph = states.table(name), scope.graph
    shape = graph.shape(scope.nodes[name])
    initial = scope.expression(entry, "initial", shape)
    if "y" in graph.depends_on([initial]):
        raise entry.error("initial", "can use parameters and inputs, but no state")
    rate = scope.expression(entry, "rate", shape)
    return list(zip(graph.entries(initial), graph.entries(rate), strict=True))


def _read_observation(
    observe: Section, column: str, k: int, scope: _Scope
) -> tuple[int, int, float]:
    """The output, its residual (output − reading) / sigma, and sigma."""
    graph, sigma = scope.graph, 1.0
    if observe.is_table(column):
        entry = observe.table(column)
        entry.allow("model", "sigma")
        output = scope.expression(entry, "model", ())
        if "sigma" in entry and (sigma := entry.number("sigma")) <= 0:
            raise entry.error("sigma", f"should be above 0, not {sigma:g}")
    else:
        output = scope.expression(observe, column, ())
    misfit = graph.apply("subtract", output, graph.variable("readings", k))
    residual = graph.apply("divide", misfit, graph.constant(sigma))
    # In a gap the output need not be finite (the log of a concentration at t = 0).
    zero = graph.constant(0)
    present = graph.apply("less", zero, graph.variable("weights", k))
    return output, graph.apply("where", present, residual, zero), sigma


def _read_score(root: Section, scope: _Scope, parameters: list[Parameter]) -> dict[str, int]:
    graph = scope.graph
    if "score" not in root:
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
        scored |= zip(_entry_names(name, graph.shape(node)), graph.entries(node), strict=True)
    return scored
