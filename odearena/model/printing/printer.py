"""The printer: one walk over the graph, which each dialect fills in with its own spellings."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from odearena.model.graph import STRUCTURAL, VARIABLES, Graph, Node
from odearena.model.operations import OPERATIONS, Dialect
from odearena.model.printing.names import NO_LABELS, Labels, Names
from odearena.model.printing.syntax import (
    ATOM,
    LONGEST,
    Code,
    definition,
    number,
    parse_spelling,
    unpacking,
    whole_exponent,
)
from odearena.model.source import function_of

_ALWAYS_UNPACKED = 12  # entries; a longer vector is unpacked only if half of it is used
_USUAL_NAME = 16  # characters; a longer name leaves less room for its expression


class Printer(ABC):
    """Prints one function, which computes some nodes of a graph from the variables.

    A node gets a statement of its own if the user named it, if it is used twice, or if the line
    that uses it would grow too long. Every other node stands inside the expression that uses it.
    Either way it is computed once, from the same operands, so the layout changes no value.

    Args:
        graph: The graph that has the nodes.
        signature: The function's arguments, such as "t, y, p". Each is one of VARIABLES.
        name: The function's name.
        labels: What the user calls the nodes.
    """

    dialect: ClassVar[Dialect]
    # The local names that a dialect's own statements use.
    reserved: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, graph: Graph, signature: str, *, name: str = "function", labels: Labels = NO_LABELS
    ) -> None:
        self.graph = graph
        self.arguments = signature.split(", ")
        self.name = name
        self.labels = labels
        self.library = self.global_names()
        self.names = Names([name, *self.library, *self.reserved])
        self.statements: list[str] = []
        self.codes: dict[int, Code] = {}  # how each node is referred to from now on
        self._data: dict[str, object] = {}
        self._data_names: dict[int, str] = {}
        self._use_counts: Counter[int] = Counter()

    def compile(self, roots: Sequence[int]) -> Callable[..., Any]:
        """The function that returns the roots as one vector. They are numbers, or one vector."""
        needed = self.graph.needed(roots)
        nodes = self.graph.nodes
        self._use_counts.update(roots)
        self._use_counts.update([arg for node in needed for arg in nodes[node].args])

        self.read_arguments(needed)
        opening = self.statements
        self.statements = []
        for node in needed:
            if node not in self.codes:
                self._print(node)
        result = self.result(roots)
        body = self.enclosed([*self.statements, f"return {result}"])
        return self.function([*opening, *body])

    def function(self, body: Sequence[str]) -> Callable[..., Any]:
        """Compiles these statements, with only the global names that they use."""
        source = definition(self.name, self.arguments, body)
        used = {
            name: value
            for name, value in self.library.items()
            if name in source and re.search(rf"\b{name}\b", source)
        }
        return function_of(source, used | self._data)

    # What a dialect supplies.

    def global_names(self) -> dict[str, object]:
        """The modules and helpers that the dialect's spellings may use."""
        return {"math": math}

    def spelling(self, node: Node) -> str:
        """The expression in a, b and c for an elementwise node."""
        if node.op == "power":
            exponent = whole_exponent(self.graph.value(node.args[1]))
            if exponent is not None:
                return f"a ** {exponent}"
        return OPERATIONS[node.op].spelling(self.dialect)

    def operands(self, node: Node, *, is_call: bool) -> list[Code]:
        """The arguments of an elementwise node, for a function call or else for an operator."""
        return [self.codes[arg] for arg in node.args]

    def as_sequence(self, vector: str, used: int) -> str | None:
        """The vector as a Python sequence, if that is the fast way to `used` of its entries."""
        return None

    def entry(self, vector: str, position: int) -> str:
        """One entry of a vector that is not made a sequence first."""
        return f"{vector}[{position}]"

    def array_expression(self, position: int) -> Code:
        """The expression for a constant array, a stretch of a vector or a structural node."""
        raise NotImplementedError(f"the dialect {self.dialect} has only single numbers")

    @abstractmethod
    def result(self, roots: Sequence[int]) -> str:
        """The expression that the function returns."""

    def enclosed(self, statements: list[str]) -> list[str]:
        """The statements that compute the result, within any `with` or `try`."""
        return statements

    # What a dialect can use.

    def read_arguments(self, needed: Sequence[int]) -> None:
        """Prints the opening statements, which take single numbers out of the vectors."""
        entries: dict[str, dict[int, int]] = {vector: {} for vector in VARIABLES}
        for position in needed:
            node = self.graph.nodes[position]
            if node.op in entries and not node.shape and position not in self.codes:
                entries[node.op][int(node.value)] = position
        for time in entries.pop("t").values():
            self.read_time()
            self.codes[time] = Code("t")
        for vector, leaves in entries.items():
            if leaves:
                self._read_entries(vector, leaves)

    def read_time(self) -> None:  # noqa: B027 (most dialects take t as it comes)
        """Prints any statement that converts t."""

    def label(self, position: int) -> str | None:
        """What the user calls that node, if anything."""
        return self.labels.of(position, self.graph.nodes[position])

    def new_name(self, position: int) -> str:
        """A name for that node: the user's, or one such as u0 for an entry, or one such as v1."""
        label = self.label(position)
        if label is not None:
            return self.names.like(label)
        node = self.graph.nodes[position]
        if node.op in VARIABLES and not node.shape:
            return self.names.like(f"{node.op}{node.value}")
        return self.names.numbered("v")

    def variable(self, position: int) -> str:
        """The node as a name or a literal, which can be repeated at no cost."""
        is_literal = self.graph.nodes[position].op == "constant"
        if not is_literal and not self.codes[position].text.isidentifier():
            self._assign(position)
        return self.codes[position].at_least(ATOM)

    def data(self, position: int, kind: str, value: object) -> str:
        """The global name of the node's array, such as RATE_INDEX_1 if `kind` is "index"."""
        if position not in self._data_names:
            name = self.names.numbered(f"{self.name}_{kind}_".upper())
            self._data_names[position] = name
            self._data[name] = value
        return self._data_names[position]

    # The walk.

    def _read_entries(self, vector: str, leaves: dict[int, int]) -> None:
        """`leaves` has the node of each entry that is used, by its place in the vector."""
        sequence = self.as_sequence(vector, len(leaves))
        length = len(self.labels.entries.get(vector, ()))
        if sequence and max(leaves) < length <= max(_ALWAYS_UNPACKED, 2 * len(leaves)):
            names = ["_"] * length
            for place, leaf in sorted(leaves.items()):
                names[place] = self.new_name(leaf)
                self.codes[leaf] = Code(names[place])
            self.statements.append(unpacking(names, sequence))
            return
        if sequence and not sequence.isidentifier():
            name = self.names.like(f"{vector}_entries")
            self.statements.append(f"{name} = {sequence}")
            sequence = name
        for place, leaf in sorted(leaves.items()):
            text = f"{sequence}[{place}]" if sequence else self.entry(vector, place)
            self.codes[leaf] = Code(text)
            if self._use_counts[leaf] > 1 or self.label(leaf) is not None:
                self._assign(leaf)

    def _print(self, position: int) -> None:
        node = self.graph.nodes[position]
        if node.op == "constant":
            self.codes[position] = number(node.value)
            return
        label = self.labels.nodes.get(position)
        room = LONGEST if label is None else LONGEST - max(len(label) - _USUAL_NAME, 0)
        code = self._expression(position)
        if len(code.text) > room and node.op != "concatenate":  # which has a line for each part
            for arg in sorted(node.args, key=lambda arg: -len(self.codes[arg].text)):
                self.variable(arg)
                code = self._expression(position)
                if len(code.text) <= room:
                    break
        self.codes[position] = code
        if label is not None and label != code.text:
            self._assign(position)
        elif self._use_counts[position] > 1:
            self.variable(position)

    def _expression(self, position: int) -> Code:
        node = self.graph.nodes[position]
        if not node.args or node.op in STRUCTURAL:
            return self.array_expression(position)
        spelling = parse_spelling(self.spelling(node))
        for k in spelling.repeated:
            self.variable(node.args[k])
        return spelling.of(self.operands(node, is_call=spelling.precedence == ATOM))

    def _assign(self, position: int) -> None:
        name = self.new_name(position)
        self.statements.append(f"{name} = {self.codes[position].text}")
        self.codes[position] = Code(name)
