"""The [simulate] section of a problem file."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Array
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.readers import limits
from odearena.readers.expression import ExpressionError, names_in, parse
from odearena.readers.section import Section


class Times(NamedTuple):
    candidates: Array
    drawn: int | None


def read_times(section: Section) -> Times:
    wanted = "a list of times, or { from = 0, to = 10, count = 100 }"
    if isinstance(section.get("times", (list, dict), wanted), list):
        return Times(np.array(read_numbers(section, "times")), None)
    spec = section.table("times")
    spec.allow("from", "to", "count", "among")
    start, end = spec.number("from"), spec.number("to")
    if start >= end:
        raise spec.error(None, f"from ({start:g}) should be below to ({end:g})")
    count = _whole(spec, "count", 2, limits.TIMES)
    if "among" not in spec:
        return Times(np.linspace(start, end, count), None)
    return Times(np.linspace(start, end, _whole(spec, "among", count, limits.TIMES)), count)


def require_room(section: Section, times: Times, experiments: int, columns: int) -> None:
    """Each experiment is laid out at all the times, before any are drawn from them."""
    count = len(times.candidates) * experiments * columns
    what = f"readings in {experiments:,} experiment(s) and {columns:,} column(s)"
    section.require_at_most("times", count, limits.SIMULATED_READINGS, what)


def read_options(section: Section, model: Model) -> dict[str, Any]:
    """All but the times, as fields of a Simulation."""
    section.allow("times", "noise", "relative_noise", "seed", "grid")
    grid = section.table("grid")
    entries = tuple((name, tuple(read_numbers(grid, name))) for name in grid)
    for name, values in entries:
        if cause := grid_complaint(model, name, values):
            raise grid.error(name, cause)
    given = "noise" in section or "relative_noise" in section
    return {
        "noise": _levels(section, "noise", model) if given else None,
        "relative_noise": _levels(section, "relative_noise", model),
        "seed": _whole(section, "seed", 0, 2**63) if "seed" in section else 0,
        "grid": entries,
    }


def grid_complaint(model: Model, name: str, values: tuple[float, ...]) -> str | None:
    """What is wrong with varying this, if anything. A user's name wins over ours."""
    if name in model.states:
        start = model.initial_nodes[model.states.index(name)]
        if "p" in Graph(model.nodes).depends_on([start]):  # the fit would be handed the answer
            return "its start depends on a fitted parameter; vary that parameter instead"
    if name in (*model.states, *(each.name for each in model.parameters)):
        return None
    if name == "noise":
        return "a noise level should be at least 0" if min(values) < 0 else None
    if name == "readings":
        good = all(value % 1 == 0 and 2 <= value <= limits.TIMES for value in values)
        return None if good else f"each should be a whole number from 2 to {limits.TIMES}"
    names = [*model.states, *(each.name for each in model.parameters)]
    valid = ", ".join(names[:12]) + (", ..." if names[12:] else "")
    return f"can vary only noise, readings, a state's start or a fitted parameter ({valid})"


def constant(text: str, known: Callable[[str], float | None] = lambda _: None) -> float:
    """The value of an expression such as "10*pi/180"."""
    graph = Graph()
    names = {n: graph.constant(v) for n in names_in(text) if (v := known(n)) is not None}
    value = graph.value(parse(text, graph, names))
    if value is None:
        raise ExpressionError("it should be a constant")
    return value


def read_numbers(
    section: Section, key: str, known: Callable[[str], float | None] = lambda _: None
) -> list[float]:
    entries = section.get(key, (list,), "a list of numbers")
    if not entries:
        raise section.error(key, "should list at least one number")
    section.require_at_most(key, len(entries), limits.TIMES, "entries")
    if set(map(type, entries)) <= {int, float}:
        numbers: list[float] = section.numbers(key).tolist()
        return numbers
    try:
        return [constant(str(entry), known) for entry in entries]
    except ExpressionError as error:
        raise section.error(key, f"should list numbers or constant expressions: {error}") from None


def _levels(section: Section, key: str, model: Model) -> Array:
    """One number for all observed columns, or a table by column."""
    if key not in section:
        return np.zeros(len(model.columns))
    if section.is_table(key):
        section.table(key).allow(*model.columns)
        levels = [section.table(key).number(column) for column in model.columns]
    else:
        levels = [section.number(key)] * len(model.columns)
    if min(levels) < 0:
        raise section.error(key, "should be at least 0")
    return np.array(levels)


def _whole(section: Section, key: str, low: int, high: int) -> int:
    value = int(section.get(key, (int,), "a whole number"))
    if not low <= value <= high:
        raise section.error(key, f"should be from {low} to {high}, not {value}")
    return value
