"""[observe]: each column's model, and its noise."""

from dataclasses import replace
from typing import NamedTuple

from odearena.model.noise import Noise
from odearena.readers.expression import ExpressionError, names_in, parse
from odearena.readers.scope import Scope
from odearena.readers.section import Section


class Observation(NamedTuple):
    output: int
    noise: Noise
    by_columns: Section | None  # its entry, if sigma needs other columns and goes into the weights
    missing: tuple[float, ...]  # readings that stand for none
    column: str  # of the table, or a derived one
    place: str  # that asks for the column
    selection: Section | None  # its entry, if that has a `where`


def with_lists_apart(root: Section) -> Section:
    """A column of [observe] may have a list of observations. Each is then named for its `where`."""
    observe, entries = root.table("observe"), {}
    for column, given in observe.entries.items():
        if not isinstance(given, list) or not any(isinstance(each, dict) for each in given):
            entries[column] = given
            continue
        for each in given:
            if not isinstance(each, dict) or not isinstance(each.get("where"), str):
                raise observe.error(column, 'each in a list needs a where, such as "DVID == 1"')
            if (name := f"{column} ({each['where']})") in entries:
                raise observe.error(column, f"two observations have where = {each['where']!r}")
            entries[name] = {"column": column} | each
    return replace(root, entries=root.entries | {"observe": entries})


def read_observation(root: Section, column: str, k: int, scope: Scope) -> Observation:
    graph, observe = scope.graph, root.table("observe")
    reading, by_columns, missing = graph.variable("readings", k), None, []
    source, place, selection = column, observe.place(column), None
    if observe.is_table(column):
        entry = observe.table(column)
        entry.allow("model", "sigma", "transform", "period", "missing", "column", "where")
        if "column" in entry:
            source, place = entry.text("column"), entry.place("column")
        selection = entry if "where" in entry else None
        output = scope.expression(entry, "model", ())
        sigma = _sigma(root, entry, reading, scope) if "sigma" in entry else graph.constant(1)
        fitted = None
        if sigma is not None and graph.depends_on([sigma]) & {"y", "p"}:
            sigma, fitted = graph.constant(1), sigma
        by_columns = entry if sigma is None else None
        log = "transform" in entry and entry.choice("transform", ("log", "none")) == "log"
        known = graph.constant(1) if sigma is None else sigma
        noise = Noise(known, log, _period(entry, scope), fitted)
        missing = entry.numbers("missing").ravel().tolist() if "missing" in entry else []
        if noise.log and noise.period:
            raise entry.error("period", 'cannot go with transform = "log"')
    else:
        output, noise = scope.expression(observe, column, ()), Noise(graph.constant(1))
    return Observation(output, noise, by_columns, tuple(missing), source, place, selection)


def _sigma(root: Section, entry: Section, reading: int, scope: Scope) -> int | None:
    """None if it needs more of the data than the reading."""
    graph, column = scope.graph, entry.path[-1]
    given = entry.get(
        "sigma", (int, float, str, dict), 'a number, or an expression such as "0.1*reading"'
    )
    if isinstance(given, dict):
        scope.value(entry, "sigma")
        return None
    if isinstance(given, str):
        own = dict.fromkeys(["reading", column, entry.entries.get("column", column)], reading)
        others = [name for name in names_in(given) if name not in (*own, "pi")]
        in_data = {*root.table("observe"), *root.table("columns")}
        modelled = [
            name
            for name in others
            if name in scope.nodes.keys() - in_data
            and graph.depends_on([scope.nodes[name]]) & {"y", "p"}
        ]
        if modelled:
            for name in (n for n in others if n in in_data or n not in (*scope.nodes, "t")):
                cause = "a sigma that is fitted can use the model and the reading, but no column"
                raise entry.error("sigma", f"{name!r} is not the model's; {cause}")
        elif any(
            name not in scope.nodes or graph.value(scope.nodes[name]) is None for name in others
        ):
            return None
        try:
            node = parse(given, graph, scope.nodes | own)
        except ExpressionError as error:
            raise entry.error("sigma", f"in {given!r:.80}: {error}") from None
    else:
        node = graph.constant(entry.number("sigma"))
    if graph.shape(node):
        raise entry.error("sigma", f"should be one number, but has the shape {graph.shape(node)}")
    if (value := graph.value(node)) is not None and value <= 0:
        raise entry.error("sigma", f"should be above 0, not {value:g}")
    return node


def _period(entry: Section, scope: Scope) -> float | None:
    if "period" not in entry:
        return None
    period = scope.graph.value(scope.expression(entry, "period", ()))
    if period is None or period <= 0:
        raise entry.error("period", 'should be a constant above 0, such as "2*pi" or 360')
    return period
