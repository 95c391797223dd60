"""The names that a problem has declared so far, and the graph that they stand in."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from odearena.model.graph import Graph, Shape
from odearena.model.schedule import one_of, with_inputs
from odearena.readers.bounded_graph import BoundedGraph, TooLargeError
from odearena.readers.experiments import ByExperiment, Column, Feed, Steady, for_experiment
from odearena.readers.expression import (
    NAME,
    QUALIFIED_NAME,
    ExpressionError,
    UnknownNameError,
    parse,
)
from odearena.readers.functions import Tracer
from odearena.readers.modules.module import UsersModule
from odearena.readers.section import Section


class Scope:
    def __init__(self, definitions: Section, *, qualified_names: bool) -> None:
        self.graph: Graph = BoundedGraph(str(definitions.file))
        self.definitions = definitions
        self.nodes: dict[str, int] = {}
        self.feeds: list[Feed] = []
        self.inputs: dict[str, int] = {}  # the entries of [inputs], as they are from the start on
        self.modules: dict[str, UsersModule] = {}
        self.tracer = Tracer(self.graph, self.nodes, self.modules, definitions.entries)
        self._homes: dict[str, str] = {}
        self._pattern = QUALIFIED_NAME if qualified_names else NAME

    def declare(self, section: Section, name: str, node: int) -> None:
        self.claim(section, name)
        self.nodes[name] = node

    def claim(self, section: Section, name: str) -> None:
        if not self._pattern.fullmatch(name):
            raise section.error(name, "a name is letters, digits and _, and starts with no digit")
        if name in self.nodes or name in self.modules:
            raise section.error(name, f"the name is already taken in [{self._homes[name]}]")
        self._homes[name] = section.path[0]

    def feed(self, feeds: Sequence[Feed], shape: Shape = ()) -> int:
        """New entries of u."""
        self.feeds += feeds
        return self.graph.variable("u", len(self.feeds) - len(feeds), shape)

    def by_experiment(self, choices: ByExperiment[int | Column], shape: Shape = ()) -> int:
        """One node for what each experiment gives its own way. Numbers and columns are inputs."""
        graph = self.graph
        if len(choices) == 1 and isinstance(only := choices[None], int):
            return only
        nodes = {r: c for r, c in choices.items() if isinstance(c, int) and graph.values(c) is None}

        def entries(choice: int | Column) -> list[float] | list[Column]:
            if isinstance(choice, Column):
                return [choice] * math.prod(shape)
            values = graph.values(choice)
            numbers: list[float] = (
                np.full(shape, 0.0 if values is None else values).ravel().tolist()
            )
            return numbers

        if len(nodes) < len(choices):
            by_entry = zip(*map(entries, choices.values()), strict=True)
            plain = self.feed([Steady(dict(zip(choices, x, strict=True))) for x in by_entry], shape)
            nodes = {key: nodes.get(key, plain) for key in choices}
        if len(distinct := list(dict.fromkeys(nodes.values()))) == 1:
            return distinct[0]
        which = self.feed([Steady({r: float(distinct.index(n)) for r, n in nodes.items()})])
        return one_of(graph, which, distinct)

    def constant(self, name: str, experiment: str) -> float | None:
        """The value that a name has in an experiment, if it is a number that needs no data."""
        if name not in self.nodes:
            return None
        steady = {
            k: for_experiment(f.values, experiment)
            for k, f in enumerate(self.feeds)
            if isinstance(f, Steady)
        }
        numbers = {k: value for k, value in steady.items() if not isinstance(value, Column)}
        return self.graph.value(with_inputs(self.graph, self.nodes[name], numbers))

    def value(self, section: Section, key: str, shape: Shape | None = None) -> int | Column:
        """An expression, or { column = "name" }."""
        if key not in section or not section.is_table(key):
            return self.expression(section, key, shape)
        (entry := section.table(key)).allow("column", "at")
        may_change = "at" in entry and entry.choice("at", ["start"]) == "start"
        return Column(entry.text("column"), entry.place("column"), may_change=may_change)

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
        given: Any = section.entries.get(key)
        if not callable(given):
            given = section.get(key, (str, int, float, list), "a number or an expression in quotes")
        try:
            if isinstance(given, str):
                return parse(given, self.graph, self.nodes)
            if callable(given):
                defines = key if section.path == self.definitions.path else None
                return self.tracer.trace(given, defines)
            return self.graph.array(section.numbers(key))
        except TooLargeError as error:
            raise section.error(key, error.cause) from None
        except (ExpressionError, ValueError) as error:  # the latter for shapes that do not match
            if isinstance(error, UnknownNameError) and error.name in self.definitions:
                cause = (
                    f"{error.name!r} is used before it is defined; a definition can use only "
                    "those above it, so none can be circular"
                )
                if section.path != self.definitions.path:
                    cause = f"{error.name!r} is a definition, and those cannot be used here"
                raise section.error(key, cause) from None
            where = f"in {given!r:.80}: " if isinstance(given, str) else ""
            raise section.error(key, f"{where}{error}") from None
