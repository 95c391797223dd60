"""[events]: jumps of the state at known times, and the infusions that spread one over a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from odearena.base.errors import suggest
from odearena.model.codegen import generate
from odearena.model.derivative import push_forward
from odearena.model.graph import Graph
from odearena.readers.experiments import Event
from odearena.readers.expression import NAME, names_in
from odearena.readers.scope import Scope
from odearena.readers.section import Section

_ON_THE_STATE = (
    "state-triggered events are not supported; an event happens at the times that a column or "
    "`at` gives, and where(...) can switch a rate on the state"
)
_DELAYED = "fitted delays are not supported, so an event's time cannot depend on a parameter"


@dataclass
class Jump:
    """What one event does."""

    entry: Section
    graph: Graph
    amount: int
    values: dict[int, int]  # the new value of each state that it sets, by the state's place

    @property
    def name(self) -> str:
        return self.entry.path[-1]

    @property
    def column(self) -> str:
        """Where a recording keeps its amounts. That is no user's column."""
        return f"\0event {self.name}"

    @cached_property
    def gains(self) -> dict[int, int] | None:
        """What each state gains by a unit of the amount, if that is all that the event does."""
        graph = self.graph
        values = [*self.values.values()]
        one = graph.constant(1)
        slopes = push_forward(graph, values, lambda node: one if node == self.amount else None)
        if self.amount in graph.needed(slopes) or not self._is_nothing_without_an_amount():
            return None
        return dict(zip(self.values, slopes, strict=True))

    @cached_property
    def adds(self) -> bool:
        """Whether two of it at one time do the same as one with their sum, in any order."""
        return self.gains is not None and "y" not in self.graph.depends_on(self.gains.values())

    def _is_nothing_without_an_amount(self) -> bool:
        graph = self.graph
        rng = np.random.default_rng(0)
        y = rng.uniform(0.5, 1, graph.length("y"))
        u = rng.uniform(0.5, 1, graph.length("u"))
        p = rng.uniform(0.5, 1, graph.length("p"))
        u[int(graph.nodes[self.amount].value)] = 0
        after = generate(graph, [*self.values.values()], "t, y, u, p", "numpy")(0.5, y, u, p)
        return not (np.abs(after - y[[*self.values]]) > 1e-12).any()


def read_events(
    events: Section, scope: Scope, states: Sequence[str], count: int
) -> tuple[list[Jump], list[int]]:
    """Each event, and the state after all at one time, taken in the file's order."""
    graph = scope.graph
    jumps = []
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
        happens = graph.apply("less", graph.constant(0), scope.feed([Event(entry, "flag")]))
        scope.declare(events, name, scope.feed([Event(entry, "amount")]))
        changes, above = entry.table("set"), list(current)
        jump = Jump(entry, graph, scope.nodes[name], {})
        if not changes.entries:
            raise entry.error(
                None, f'should set a state, as in set = {{ {states[0]} = "{states[0]} + {name}" }}'
            )
        for state in changes:
            if state not in states:
                raise changes.error(None, f"{state!r} is no state; {suggest(state, states)}")
            target = graph.nodes[scope.nodes[state]]
            places = target.positions.ravel().tolist()
            alone = scope.expression(changes, state, target.shape)
            jump.values.update(zip(places, graph.entries(alone), strict=True))
            (value,) = graph.rewrite([alone], after_those_above)
            for k, node in zip(places, graph.entries(value), strict=True):
                current[k] = graph.apply("where", happens, node, above[k])
        del scope.nodes[name]  # its amount means nothing at other times
        jumps.append(jump)
    return jumps, current


def _check(entry: Section, scope: Scope) -> None:
    entry.refuse(("when", "if", "condition", "trigger", "state"), _ON_THE_STATE)
    entry.refuse(("delay", "lag", "tlag"), f"{_DELAYED}; for a known delay, shift the times")
    entry.allow("column", "at", "value", "set", "where")
    if ("column" in entry) == ("at" in entry):
        raise entry.error(None, "should have either a column, or times as in at = [0, 12]")
    if "column" in entry:
        entry.refuse(("value",), "goes with `at`; a column gives the values itself")
    else:
        entry.refuse(("where",), "goes with a `column`, since it chooses among the table's rows")
    given = entry.entries.get("at", [])
    for text in given if isinstance(given, list) else [given]:
        if not isinstance(text, str):
            continue
        named = [n for n in names_in(text) if NAME.fullmatch(n) and n in scope.nodes]
        if used := scope.graph.depends_on(scope.nodes[name] for name in named) & {"y", "p"}:
            raise entry.error("at", _ON_THE_STATE if "y" in used else _DELAYED)
