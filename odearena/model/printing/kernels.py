"""Prints loops over single entries for Numba, with the forward sensitivities if they are wanted.

The other dialects print one expression for a node. Here an array is a loop, so this printer has a
walk of its own, and shares their spellings and names.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np

from odearena.model.derivative import derivatives, pull_back, push_forward
from odearena.model.features import depending
from odearena.model.graph import VARIABLES, Graph, Node
from odearena.model.operations import OPERATIONS, names_where
from odearena.model.printing.names import Labels, Names
from odearena.model.printing.sines import sin_and_cos
from odearena.model.printing.syntax import (
    LONGEST,
    PRODUCT,
    SUM,
    Code,
    definition,
    indented,
    number,
    parse_spelling,
    whole_exponent,
)
from odearena.model.source import function_of

# An index is a known number, or an expression in the variables of the loops.
Index = int | Code

_STEEP = frozenset(names_where(lambda operation: operation.is_steep))
_RESERVED = ("math", "sin_and_cos", "scratch", "out", "i", "j", "k", "root", "row", "total")
_MOST_LITERALS = 32  # in a row, since a thousand statements take Numba minutes
_SINES = ("sin", "cos")  # in the order of `sin_and_cos`
_I = Code("i")  # counts the entries of an array
_J = Code("j")  # counts the terms of a sum


class KernelPrinter:
    """Prints one kernel, as `Kernels` describes it.

    A number is a local variable, and an array is a stretch of `scratch`. A take copies nothing:
    it only changes the index with which its source is read.
    """

    def __init__(
        self,
        graph: Graph,
        signature: str,
        *,
        name: str,
        labels: Labels,
        states: int,
        parameters: int,
    ) -> None:
        self.scratch_size = 0
        self._graph = graph
        self._arguments = [*signature.split(", "), "scratch", "out"]
        self._name = name
        self._labels = labels
        self._states = states
        self._parameters = parameters
        self._names = Names([name, *_RESERVED])
        self._globals: dict[str, object] = {"math": math}
        self._statements: list[str] = []
        self._locals: dict[int, str] = {}  # the name of each number that has been computed
        self._starts: dict[int, int] = {}  # where in `scratch` each computed array starts
        self._tables: dict[int, str] = {}  # the global name of a node's entries
        self._sines: dict[int, str] = {}  # the name of the sine and cosine of each such number

    def compile(self, roots: Sequence[int], *, sensitivities: bool) -> Callable[..., Any]:
        """The function that writes the roots to `out`. It is not yet compiled by Numba."""
        parts = self._with_constant_arrays(roots)
        if self._graph.has_arrays(parts):
            vector = self._graph.concatenate(parts)
            self._compute([vector])
            with self._loop("i", len(roots)):
                self._write(f"out[i] = {self._at(vector, _I).text}")
            # It takes a sweep for each parameter, or else one for each entry of the result.
            if sensitivities and self._parameters < len(roots):
                self._sensitivities_by_columns(vector)
            elif sensitivities:
                self._sensitivities_by_rows(vector)
        else:
            self._compute(roots)
            for i, root in enumerate(roots):
                self._write(f"out[{i}] = {self._at(root).text}")
            if sensitivities:
                self._sensitivities_by_entries(roots)
        source = definition(self._name, self._arguments, self._statements)
        return function_of(source, self._globals)

    def _with_constant_arrays(self, roots: Sequence[int]) -> list[int]:
        """Puts one array in the place of each long run of constants, such as a grid's start."""
        graph = self._graph
        parts = []
        for is_constant, group in groupby(roots, lambda root: graph.value(root) is not None):
            run = list(group)
            if is_constant and len(run) > _MOST_LITERALS:
                parts.append(graph.array([graph.nodes[root].value for root in run]))
            else:
                parts.extend(run)
        return parts

    # Each of the next three writes f_y S + f_p, where f is the result and S is ∂y/∂p.

    def _sensitivities_by_entries(self, roots: Sequence[int]) -> None:
        """Takes each entry of f_y and f_p by itself, and leaves out those that are always 0."""
        graph = self._graph
        leaves = [node for node in graph.needed(roots) if graph.nodes[node].op in ("y", "p")]
        for i, slopes in enumerate(derivatives(graph, roots, leaves)):
            self._compute(slopes.values())
            row = len(roots) + i * self._parameters
            terms = []
            additions = []
            for column, slope in slopes.items():
                leaf = graph.nodes[leaves[column]]
                if leaf.op == "y":
                    terms.append(self._times_sensitivity(slope, 0, int(leaf.value)))
                else:
                    additions.append(f"out[{row + leaf.value}] += {self._at(slope).text}")
            with self._loop("k", self._parameters):
                self._write(f"out[{row} + k] = {_sum_text(terms)}")
            self._statements.extend(additions)

    def _sensitivities_by_columns(self, vector: int) -> None:
        """Gets the column of each parameter from one forward sweep."""
        graph = self._graph
        size = graph.nodes[vector].size

        def tangent(leaf: int) -> int | None:
            node = graph.nodes[leaf]
            if node.op not in ("y", "p"):
                return None
            return graph.variable(f"d{node.op}", int(node.value), node.shape)

        (change,) = push_forward(graph, [vector], tangent)
        self._compute_all_that_is_free_of(["dy", "dp"], [change])
        with self._loop("k", self._parameters):
            self._compute([change])
            with self._loop("i", size):
                target = f"out[{size} + i * {self._parameters} + k]"
                self._write(f"{target} = {self._at(change, _I).text}")

    def _sensitivities_by_rows(self, vector: int) -> None:
        """Gets each row of f_y and f_p from one reverse sweep."""
        graph = self._graph
        size = graph.nodes[vector].size
        cotangents = pull_back(graph, vector, graph.variable("seed", 0, (size,)))
        self._compute_all_that_is_free_of(["seed"], list(cotangents.values()))
        with self._loop("root", size):
            self._write(f"row = {size} + root * {self._parameters}")
            with self._loop("k", self._parameters):
                self._write("out[row + k] = 0.0")
            self._compute(cotangents.values())
            for variable, slopes in cotangents.items():
                block = graph.nodes[variable]
                place = _plus(int(block.value), _I)
                if block.op == "p":
                    with self._loop("i", block.size):
                        self._write(f"out[row + {_text(place)}] += {self._at(slopes, _I).text}")
                elif block.op == "y":
                    term = self._times_sensitivity(slopes, _I, place)
                    with self._loop("i", block.size), self._loop("k", self._parameters):
                        self._write(f"out[row + k] += {term.text}")

    def _sensitivity(self, state: Index) -> Code:
        """The derivative of that state by the parameter k."""
        start = _plus(self._states, _times(state, self._parameters))
        return Code(f"y[{_text(start)} + k]")

    def _times_sensitivity(self, slope: int, index: Index, state: Index) -> Code:
        """An entry of the slope, times the derivative of that state by the parameter k."""
        operations = (self._graph.nodes[node].op for node in self._graph.needed([slope]))
        # An exact zero beats an infinite slope.
        spelling = "a * b" if _STEEP.isdisjoint(operations) else "a * b if b != 0 else 0.0"
        return parse_spelling(spelling).of([self._at(slope, index), self._sensitivity(state)])

    def _at(self, position: int, index: Index = 0) -> Code:
        """The expression for one entry of a node that has been computed, by its flat index."""
        node = self._graph.nodes[position]
        if position in self._locals:
            return Code(self._locals[position])
        if not node.shape:
            index = 0
        if node.op in VARIABLES:
            return self._entry_of_variable(node.op, _plus(int(node.value), index))
        match node.op:
            case "constant":
                return number(node.value)
            case "array":
                return Code(f"{self._table(position, 'array')}[{_text(index)}]")
            case "take":
                return self._at(node.args[0], self._index_in_source(position, index))
        return Code(f"scratch[{_text(_plus(self._starts[position], index))}]")

    def _entry_of_variable(self, variable: str, place: Index) -> Code:
        match variable:
            case "t":
                return Code("t")
            case "seed":  # the unit vector that picks a row
                return Code(f"(1.0 if {_text(place)} == root else 0.0)")
            case "dp":  # the unit vector that picks a column
                return Code(f"(1.0 if {_text(place)} == k else 0.0)")
            case "dy":
                return self._sensitivity(place)
        return Code(f"{variable}[{_text(place)}]")

    def _index_in_source(self, take: int, index: Index) -> Index:
        """Positions that are evenly spaced are computed, and any others are looked up."""
        positions = self._graph.positions(take).ravel()
        steps = np.diff(positions)
        step = int(steps[0]) if len(steps) else 0
        if (steps == step).all():
            return _plus(int(positions[0]), _times(index, step))
        return Code(f"{self._table(take, 'index')}[{_text(index)}]")

    def _table(self, position: int, kind: str) -> str:
        """The global name of the array that has the node's `entries`."""
        if position not in self._tables:
            name = self._names.numbered(f"{self._name}_{kind}_".upper())
            self._tables[position] = name
            self._globals[name] = np.array(self._graph.nodes[position].entries)
        return self._tables[position]

    def _compute_all_that_is_free_of(self, variables: Sequence[str], roots: Sequence[int]) -> None:
        """Computes what the roots need and those variables leave alone, ahead of their loop."""
        varying = set(depending(self._graph, roots, variables))
        self._compute(node for node in self._graph.needed(roots) if node not in varying)

    def _compute(self, roots: Iterable[int]) -> None:
        """Writes the statements for the roots and all that they need, unless that is done."""
        for position in self._graph.needed(roots):
            if position in self._locals or position in self._starts:
                continue
            node = self._graph.nodes[position]
            label = self._labels.of(position, node)
            if node.args and node.op != "take":
                self._compute_operation(position, label)
            elif label is not None and node.op in ("y", "u", "p") and not node.shape:
                entry = self._at(position)
                self._locals[position] = self._names.like(label)
                self._write(f"{self._locals[position]} = {entry.text}")

    def _compute_operation(self, position: int, label: str | None) -> None:
        node = self._graph.nodes[position]
        if not node.shape:
            name = self._names.numbered("v") if label is None else self._names.like(label)
            self._locals[position] = name
            self._compute_entry(position, 0)
            return
        self._starts[position] = self.scratch_size
        self.scratch_size += node.size
        if node.op != "concatenate":
            with self._loop("i", node.size):
                self._compute_entry(position, _I)
            return
        start = 0
        for part in node.args:
            size = self._graph.nodes[part].size
            with self._loop("i", size):
                target = self._at(position, _plus(start, _I))
                self._write(f"{target.text} = {self._at(part, _I).text}")
            start += size

    def _compute_entry(self, position: int, index: Index) -> None:
        node = self._graph.nodes[position]
        target = self._at(position, index).text
        if node.op in _SINES:
            both = self._sine_and_cosine(node.args[0], index)
            self._write(f"{target} = {both}[{_SINES.index(node.op)}]")
            return
        if node.op not in ("sum", "matmul"):
            operands = [self._at(arg, index) for arg in node.args]
            spelling = parse_spelling(self._spelling(node))
            for k in spelling.repeated:
                is_literal = self._graph.value(node.args[k]) is not None
                if not is_literal and not operands[k].text.isidentifier():
                    name = self._names.numbered("v")
                    self._write(f"{name} = {operands[k].text}")
                    operands[k] = Code(name)
            self._write(f"{target} = {spelling.of(operands).text}")
            return
        terms = self._graph.shape(node.args[0])[-1]
        columns = math.prod(self._graph.shape(node.args[1])[1:]) if node.op == "matmul" else 1
        row, column = _divided(index, columns)
        factors = [self._at(node.args[0], _plus(_times(row, terms), _J))]
        if node.op == "matmul":
            factors.append(self._at(node.args[1], _plus(_times(_J, columns), column)))
        self._write("total = 0.0")
        with self._loop("j", terms):
            self._write("total += " + " * ".join(factor.text for factor in factors))
        self._write(f"{target} = total")

    def _sine_and_cosine(self, angle: int, index: Index) -> str:
        """The expression for both. Those of a number are computed once, since slopes need both."""
        self._globals["sin_and_cos"] = sin_and_cos
        call = f"sin_and_cos({self._at(angle, index).text})"
        if self._graph.shape(angle):
            return call
        if angle not in self._sines:
            self._sines[angle] = self._names.numbered("v")
            self._write(f"{self._sines[angle]} = {call}")
        return self._sines[angle]

    def _spelling(self, node: Node) -> str:
        constants = [self._graph.value(arg) for arg in node.args]
        if node.op == "chain" and any(value and math.isfinite(value) for value in constants):
            return "a * b"  # which cannot be zero times infinity
        exponent = whole_exponent(self._graph.value(node.args[1])) if node.op == "power" else None
        if exponent is None:
            return OPERATIONS[node.op].spelling("numba")
        if exponent < 0:  # Numba's own negative power raises an error at 0
            return f"1.0 / a ** {-exponent}"
        return f"a ** {exponent}"

    def _write(self, statement: str) -> None:
        self._statements.append(statement)

    @contextmanager
    def _loop(self, variable: str, count: int) -> Iterator[None]:
        """What is written within it becomes the body of a loop."""
        self._write(f"for {variable} in range({count}):")
        start = len(self._statements)
        yield
        self._statements[start:] = indented(self._statements[start:])


def _sum_text(terms: Sequence[Code]) -> str:
    """The sum of the terms from the left, on one line if it fits and else on a line each."""
    texts = [term.at_least(PRODUCT) for term in terms]
    text = " + ".join(texts) or "0.0"
    if len(text) <= LONGEST:
        return text
    return "(\n    " + "\n    + ".join(texts) + "\n)"


def _text(index: Index) -> str:
    return str(index) if isinstance(index, int) else index.text


def _plus(a: Index, b: Index) -> Index:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    if a == 0:
        return b
    if b == 0:
        return a
    return Code(f"{_text(a)} + {_text(b)}", SUM)


def _times(index: Index, factor: int) -> Index:
    if isinstance(index, int):
        return index * factor
    if factor == 0:
        return 0
    if factor == 1:
        return index
    return Code(f"{index.at_least(PRODUCT)} * {factor}", PRODUCT)


def _divided(index: Index, columns: int) -> tuple[Index, Index]:
    """The row and the column of a flat index."""
    if isinstance(index, int):
        return divmod(index, columns)
    if columns == 1:
        return index, 0
    text = index.at_least(PRODUCT)
    return Code(f"{text} // {columns}", PRODUCT), Code(f"{text} % {columns}", PRODUCT)
