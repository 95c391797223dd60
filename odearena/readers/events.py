"""[events]: jumps of the state at known times."""

from collections.abc import Sequence

from odearena.errors import suggest
from odearena.readers.experiments import Event
from odearena.readers.expression import NAME, names_in
from odearena.readers.scope import Scope
from odearena.readers.section import Section

_ON_THE_STATE = (
    "state-triggered events are not supported; an event happens at the times that a column or "
    "`at` gives, and where(...) can switch a rate on the state"
)
_DELAYED = "fitted delays are not supported, so an event's time cannot depend on a parameter"


def read_events(events: Section, scope: Scope, states: Sequence[str], count: int) -> list[int]:
    """The state after all events at one time, taken in the file's order. Empty without any."""
    graph = scope.graph
    current = [graph.variable("y", k) for k in range(count if events.entries else 0)]

    def after_those_above(node: int, _: list[int]) -> int | None:
        each = graph.nodes[node]
        if each.op != "y":
            return None
        return (
            graph.take(graph.concatenate(above), each.positions)
            if each.shape
            else above[int(each.value)]
        )

    for name in events:
        entry = events.table(
            name, 'a table such as { column = "AMT", set = { gut = "gut + dose" } }'
        )
        _check(entry, scope)
        happens = graph.apply("less", graph.constant(0), scope.feed([Event(entry, is_flag=True)]))
        scope.declare(events, name, scope.feed([Event(entry, is_flag=False)]))
        changes, above = entry.table("set"), list(current)
        if not changes.entries:
            raise entry.error(
                None, f'should set a state, as in set = {{ {states[0]} = "{states[0]} + {name}" }}'
            )
        for state in changes:
            if state not in states:
                raise changes.error(None, f"{state!r} is no state; {suggest(state, states)}")
            target = graph.nodes[scope.nodes[state]]
            (value,) = graph.rewrite(
                [scope.expression(changes, state, target.shape)], after_those_above
            )
            for k, node in zip(target.positions.flat, graph.entries(value), strict=True):
                current[k] = graph.apply("where", happens, node, above[k])
        del scope.nodes[name]  # its amount means nothing at other times
    return current


def _check(entry: Section, scope: Scope) -> None:
    entry.refuse(("when", "if", "condition", "trigger", "state"), _ON_THE_STATE)
    entry.refuse(("delay", "lag", "tlag"), f"{_DELAYED}; for a known delay, shift the times")
    entry.allow("column", "at", "value", "set")
    if ("column" in entry) == ("at" in entry):
        raise entry.error(None, "should have either a column, or times as in at = [0, 12]")
    if "column" in entry:
        entry.refuse(("value",), "goes with `at`; a column gives the values itself")
    given = entry.entries.get("at", [])
    for text in given if isinstance(given, list) else [given]:
        named = [n for n in names_in(str(text)) if NAME.fullmatch(n) and n in scope.nodes]
        if used := scope.graph.depends_on(scope.nodes[name] for name in named) & {"y", "p"}:
            raise entry.error("at", _ON_THE_STATE if "y" in used else _DELAYED)
