"""The model's half of a problem file: parameters, definitions, states and what is observed."""

import math

from odearena.errors import suggest
from odearena.model.graph import Graph
from odearena.model.problem import Model, Parameter
from odearena.model.schedule import extract_schedule
from odearena.readers.expression import NAME, ExpressionError, UnknownNameError, parse
from odearena.readers.section import Section


def read_model(root: Section) -> tuple[Model, list[int]]:
    """The model, and the nodes that its scheduled inputs follow."""
    scope = _Scope(root.table("define"))
    graph = scope.graph
    states, inputs, observe = root.table("states"), root.table("inputs"), root.table("observe")
    parameters = _read_parameters(root.table("parameters"), scope)
    for section, what in ((states, "state"), (observe, "observed column")):
        if not section.entries:
            raise section.error(None, f"at least one {what} is needed")
    for section, vector in ((states, "y"), (inputs, "u")):
        for position, name in enumerate(section):
            scope.declare(section, name, graph.variable(vector, position))
    for name in scope.definitions:
        scope.declare(scope.definitions, name, scope.expression(scope.definitions, name))

    initial, rate = zip(*(_read_state(states, name, scope) for name in states), strict=True)
    outputs, residuals, sigmas = zip(
        *(_read_observation(observe, column, k, scope) for k, column in enumerate(observe)),
        strict=True,
    )
    scheduled_rate, schedule = extract_schedule(graph, rate, first_input=len(inputs.entries))
    scored = _read_score(root, scope) if "score" in root else [each.name for each in parameters]
    energy = scope.expression(root, "energy") if "energy" in root else None
    model = Model(
        parameters=tuple(parameters),
        states=tuple(states),
        columns=tuple(observe),
        sigmas=sigmas,
        scored=tuple(scored),
        nodes=tuple(graph.nodes),
        initial_nodes=initial,
        rate_nodes=tuple(scheduled_rate),
        output_nodes=outputs,
        residual_nodes=residuals,
        scored_nodes=tuple(scope.nodes[name] for name in scored),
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

    def expression(self, section: Section, key: str) -> int:
        text = section.get(key, (str, int, float), "a number or an expression in quotes")
        if not isinstance(text, str):
            return self.graph.constant(section.number(key))
        try:
            return parse(text, self.graph, self.nodes)
        except ExpressionError as error:
            if isinstance(error, UnknownNameError) and error.name in self.definitions:
                cause = (
                    f"{error.name!r} is used before it is defined; a definition can use only "
                    "those above it, so none can be circular"
                )
                raise section.error(key, cause) from None
            raise section.error(key, f"in {text!r:.80}: {error}") from None


def _read_parameters(section: Section, scope: _Scope) -> list[Parameter]:
    fitted: list[Parameter] = []
    for name in section:
        section.get(name, (int, float, dict), "a number, or a table such as { guess = 1 }")
        if section.is_table(name):
            scope.declare(section, name, scope.graph.variable("p", len(fitted)))
            fitted.append(_read_fitted(section.table(name)))
        else:
            scope.declare(section, name, scope.graph.constant(section.number(name)))
    if not fitted:
        raise section.error(None, "nothing is fitted; give a parameter as name = { guess = 1 }")
    return fitted


def _read_fitted(entry: Section) -> Parameter:
    entry.allow("guess", "truth", "min", "max", "scale")
    guess = entry.number("guess")
    truth = entry.number("truth") if "truth" in entry else None
    lower = entry.number("min", finite=False) if "min" in entry else -math.inf
    upper = entry.number("max", finite=False) if "max" in entry else math.inf
    log = "scale" in entry and entry.choice("scale", ("linear", "log")) == "log"
    if lower >= upper:
        raise entry.error(None, f"min ({lower:g}) should be below max ({upper:g})")
    if not lower <= guess <= upper:
        raise entry.error("guess", f"{guess:g} is outside its bounds, {lower:g} to {upper:g}")
    if log and guess <= 0:
        raise entry.error("guess", f'should be above 0 with scale = "log", not {guess:g}')
    return Parameter(entry.path[-1], guess, truth, lower, upper, log)


def _read_state(states: Section, name: str, scope: _Scope) -> tuple[int, int]:
    entry = states.table(name, 'a table such as { initial = 1, rate = "-k*y" }')
    entry.allow("initial", "rate")
    initial = scope.expression(entry, "initial")
    if "y" in scope.graph.depends_on([initial]):
        raise entry.error("initial", "can use parameters and inputs, but no state")
    return initial, scope.expression(entry, "rate")


def _read_observation(
    observe: Section, column: str, k: int, scope: _Scope
) -> tuple[int, int, float]:
    """The output, its residual (output − reading) / sigma, and sigma."""
    graph, sigma = scope.graph, 1.0
    if observe.is_table(column):
        entry = observe.table(column)
        entry.allow("model", "sigma")
        output = scope.expression(entry, "model")
        if "sigma" in entry and (sigma := entry.number("sigma")) <= 0:
            raise entry.error("sigma", f"should be above 0, not {sigma:g}")
    else:
        output = scope.expression(observe, column)
    misfit = graph.apply("subtract", output, graph.variable("readings", k))
    residual = graph.apply("divide", misfit, graph.constant(sigma))
    # In a gap the output need not be finite (the log of a concentration at t = 0).
    zero = graph.constant(0)
    present = graph.apply("less", zero, graph.variable("weights", k))
    return output, graph.apply("where", present, residual, zero), sigma


def _read_score(root: Section, scope: _Scope) -> list[str]:
    names = root.get("score", (list,), 'a list of names such as ["k"]')
    if not names or not all(isinstance(name, str) for name in names):
        raise root.error("score", "should list at least one name, each in quotes")
    valid = [name for name, node in scope.nodes.items() if scope.graph.depends_on([node]) == {"p"}]
    for name in names:
        if name not in valid:
            cause = f"{name!r} is neither a fitted parameter nor defined from parameters alone"
            raise root.error("score", f"{cause}; {suggest(name, valid)}")
    return list(dict.fromkeys(names))
