"""Prints a model in DiffSL, which is diffsol's language. An array stays one tensor.

The tensors are named y0, p0, v1 and so on. The only text of the user's is in comments, and is
reduced to letters, digits and a few signs.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.arrays import Indices
from odearena.model.graph import Graph, Node
from odearena.model.guard import HARMLESS, guard_branches
from odearena.model.model import Model
from odearena.model.operations import OPERATIONS
from odearena.model.printing.diffsl_tensors import Block, Formula, Operand, Tensors
from odearena.model.printing.syntax import SIGN, Code, parse_spelling, whole_exponent

_LONGEST_NUMBER = 80  # characters in the expression of a single number
_LONGEST_ARRAY = 200  # and in that of an array, since a tensor of its own costs a further loop
_HIGHEST_PRODUCT = 4  # the highest power that is written as a product


class DiffslModel(NamedTuple):
    """A model in diffsol's language.

    Attributes:
        code: The text to compile.
        order: The places in p of its inputs, so that diffsol is given `p[order]`. It is None if
            they are in the order of p.
    """

    code: str
    order: Indices | None


def diffsl_model(model: Model, *, clock: float = 0.0) -> DiffslModel:
    """Prints a model's initial state and rate in DiffSL, with a tensor for each array.

    Args:
        model: A model without inputs, whose initial state depends only on p. Such is the one that
            `adjoint_solver` gives to `prepare`, and `sensitivity_solver` unless it `resumes`.
        clock: Unless this is 0, a further state comes last, which grows from 0 at this rate.

    Returns:
        The `code`, and the `order` of its inputs. DiffSL makes a matrix row by row, so a matrix of
        parameters with more rows than columns is given to it transposed.

    Raises:
        UnsupportedError: If the model uses a function that DiffSL lacks, or has a constant that is
            not finite.
    """
    graph = Graph(model.nodes)
    rate = guard_branches(graph, graph.parts(model.rate_nodes))
    states = _stretches(graph, rate, "y", len(model.states))
    initial = [_whole(graph, model.initial_nodes[start:end]) for start, end in states]
    initial = guard_branches(graph, initial)
    parameters = _stretches(graph, [*initial, *rate], "p", len(model.parameters))
    order = _order_of_parameters(graph, [*initial, *rate], parameters)
    printer = _Printer(graph, [*initial, *rate], order)
    tensors = printer.tensors

    zeros = [Block(end - start, "0") for start, end in parameters]
    if zeros:
        names = [parameter.name for parameter in model.parameters]
        tensors.define_vector("in", printer.declared("p", zeros, names))
    starts = [tensors.block(formula) for formula in printer.formulas(initial)]
    starts = printer.declared("y", starts, model.states)
    tensors.define_vector("u", [*starts, Block(1, "clock = 0")] if clock else starts)
    rates = [block for formula in printer.formulas(rate) for block in tensors.blocks(formula)]
    tensors.define_vector("F", [*rates, Block(1, repr(float(clock)))] if clock else rates)
    is_in_order = (order == np.arange(len(order))).all()
    return DiffslModel("\n".join(tensors.definitions), None if is_in_order else order)


def _whole(graph: Graph, numbers: Sequence[int]) -> int:
    return numbers[0] if len(numbers) == 1 else graph.concatenate(numbers)


def _variables(graph: Graph, roots: Sequence[int], vector: str) -> list[Node]:
    return [graph.nodes[node] for node in graph.needed(roots) if graph.nodes[node].op == vector]


def _stretches(
    graph: Graph, roots: Sequence[int], vector: str, length: int
) -> list[tuple[int, int]]:
    """Cuts y or p where a variable starts or ends, unless that is within another one."""
    is_edge = np.zeros(length + 1, bool)
    is_inside = np.zeros(length + 1, bool)
    is_edge[[0, length]] = True
    for variable in _variables(graph, roots, vector):
        start = int(variable.value)
        is_edge[[start, start + variable.size]] = True
        is_inside[start + 1 : start + variable.size] = True
    return list(pairwise(np.flatnonzero(is_edge & ~is_inside).tolist()))


def _order_of_parameters(
    graph: Graph, roots: Sequence[int], stretches: Sequence[tuple[int, int]]
) -> Indices:
    """Transposes each matrix that has more rows than columns, and is a stretch of its own."""
    ends = dict(stretches)
    order = np.arange(max(ends.values(), default=0))
    for variable in _variables(graph, roots, "p"):
        start = int(variable.value)
        is_tall = len(variable.shape) == 2 and variable.shape[0] > variable.shape[1]
        if is_tall and ends.get(start) == start + variable.size:
            order[start : ends[start]] = variable.positions.T.ravel()
    return order


class _Printer:
    """Gives each node a formula. A node gets a tensor of its own only where that saves work."""

    def __init__(self, graph: Graph, roots: Sequence[int], order: Indices) -> None:
        self.tensors = Tensors()
        self._graph = graph
        self._places_of_p = np.argsort(order)
        self._formulas: dict[int, Formula] = {}
        self._stretches: dict[str, list[tuple[int, int]]] = {}  # the one that has each entry
        self._use_counts = Counter(roots)
        for node in graph.needed(roots):
            self._use_counts.update(graph.nodes[node].args)

    def declared(self, vector: str, blocks: Sequence[Block], names: Sequence[str]) -> list[Block]:
        """Labels the blocks that y or p consists of, by which the formulas then refer to them."""
        labelled = []
        stretches: list[tuple[int, int]] = []
        self._stretches[vector] = stretches
        for length, text in blocks:
            start = len(stretches)
            stretches += [(start, length)] * length
            self.tensors.labelled(f"{vector}{start}", length)
            name = names[start] if length == 1 else f"{names[start]} to {names[start + length - 1]}"
            comment = re.sub(r"[^A-Za-z0-9_.,\[\]]+", " ", name).strip()
            labelled.append(Block(length, f"{vector}{start} = {text} /* {comment} */"))
        return labelled

    def formulas(self, roots: Sequence[int]) -> list[Formula]:
        """The formulas of the roots, after the tensors that they use have been defined."""
        for node in self._graph.needed(roots, self._formulas):
            formula = self._formula(node)
            self._formulas[node] = self._shared(formula) if self._use_counts[node] > 1 else formula
        return [self._formulas[root] for root in roots]

    def _shared(self, formula: Formula) -> Formula:
        """The form in which to use it more than once."""
        if formula.is_plain:
            return formula
        # One such as x_i − x_j is quicker to compute again than to lay out as a vector.
        is_short = 4 * len(formula.code.text) < _LONGEST_ARRAY
        return formula if is_short and not formula.is_in_order else self.tensors.stored(formula)

    def _formula(self, position: int) -> Formula:
        node = self._graph.nodes[position]
        args = [self._formulas[arg] for arg in node.args]
        match node.op:
            case "t":
                return Formula(Code("t"))
            case "constant" | "array":
                formula = Formula.of_constants(np.array(node.entries or [node.value]))
            case "y" | "p":
                formula = self._variable(node)
            case "take":
                source = self._shared(args[0]) if node.size > args[0].size else args[0]
                formula = source.taken(self._graph.positions(position))
            case "concatenate":
                blocks = [block for arg in args for block in self.tensors.blocks(arg)]
                return self.tensors.joined(blocks)
            case "sum":
                return self._joined_sums([self.tensors.sums(args[0], node.size)])
            case "matmul":
                return self._product(args[0], args[1], self._graph.shape(node.args[1])[0])
            case _:
                return self._elementwise(position)
        if formula.size > 1:
            return formula
        text = self.tensors.block(formula).text
        precedence = formula.code.precedence
        return Formula(Code(text, min(precedence, SIGN) if text.startswith("-") else precedence))

    def _variable(self, node: Node) -> Formula:
        start, length = self._stretches[node.op][int(node.value)]
        name = f"{node.op}{start}"
        if length == 1:
            return Formula(Code(name))
        places = node.positions.ravel()
        if node.op == "p":
            places = self._places_of_p[places]
        return Formula.of(Operand(name, places - start))

    def _joined_sums(self, blocks: Sequence[Block]) -> Formula:
        if len(blocks) == 1 and blocks[0].text.isalnum():  # a single sum is a tensor already
            return Formula(Code(blocks[0].text), (), blocks[0].length)
        return self.tensors.joined(blocks)

    def _product(self, a: Formula, b: Formula, inner: int) -> Formula:
        """A product of matrices is one of a matrix and a vector for each of its columns."""
        of_a = np.arange(a.size).reshape(-1, inner)
        of_b = np.arange(b.size).reshape(inner, -1)
        rows = len(of_a)
        columns = of_b.shape[1]
        if inner == 1:
            left, right = np.broadcast_arrays(of_a, of_b)
            return _applied("a * b", [self._shared(a).taken(left), self._shared(b).taken(right)])
        if columns > rows:  # AB is the transpose of BᵀAᵀ, which has fewer columns
            transposed = self._product(b.taken(of_b.T), a.taken(of_a.T), inner)
            return transposed.taken(np.arange(rows * columns).reshape(columns, rows).T)
        by_column = b.taken(of_b.T)
        if columns > 1:
            a = self._shared(a)
        if rows > 1 and not (by_column.is_plain and by_column.is_in_order):
            by_column = self.tensors.stored(by_column)
        blocks = []
        for column in np.arange(b.size).reshape(columns, inner):
            terms = _applied("a * b", [a, by_column.taken(np.tile(column, rows))])
            blocks.append(self.tensors.sums(terms, rows, skips_zeros=a.is_plain))
        places = np.arange(rows * columns).reshape(columns, rows).T
        return self._joined_sums(blocks).taken(places)

    def _elementwise(self, position: int) -> Formula:
        node = self._graph.nodes[position]
        spelling = self._spelling(node)
        # diffsol computes a tensor only once in a solve if it depends only on the parameters.
        for arg in node.args:
            is_fixed = self._graph.depends_on([arg]) == {"p"}
            if is_fixed and not self._graph.shape(arg) and self._varies(position):
                self._formulas[arg] = self._shared(self._formulas[arg])
        formula = _applied(spelling, [self._formulas[arg] for arg in node.args])
        room = _LONGEST_ARRAY if formula.operands else _LONGEST_NUMBER
        for arg in sorted(node.args, key=lambda arg: -len(self._formulas[arg].code.text)):
            if len(formula.code.text) > room and not self._formulas[arg].is_plain:
                self._formulas[arg] = self.tensors.stored(self._formulas[arg])
                formula = _applied(spelling, [self._formulas[arg] for arg in node.args])
        return formula

    def _varies(self, node: int) -> bool:
        return bool(self._graph.depends_on([node]) - {"p"})

    def _spelling(self, node: Node) -> str:
        operation = OPERATIONS[node.op]
        if node.op == "floor":
            raise UnsupportedError("the model rounds a value or takes a remainder")
        if operation.diffsl is None:
            raise UnsupportedError(f"diffsol's language has no {node.op}")
        if node.op == "where" and self._graph.value(node.args[2]) == HARMLESS:
            # LLVM would turn f(piecewise(a, b, c)) into piecewise(a, f(b), f(c)) for a constant c.
            return "piecewise(a - 0.5, b, 0) + (1 - a) * c"
        if node.op == "power":
            exponent = whole_exponent(self._graph.value(node.args[1]))
            if exponent and 0 < exponent <= _HIGHEST_PRODUCT:
                return " * ".join(["a"] * exponent)
        return operation.spelling("diffsl")


def _applied(spelling: str, args: Sequence[Formula]) -> Formula:
    """The formula that a spelling in a, b and c makes of these."""
    parsed = parse_spelling(spelling)
    in_turn = [args[int(k)] for k in re.findall(r"\{(\d)\}", parsed.template)]
    return Formula(
        parsed.of([arg.code for arg in args]),
        tuple(operand for arg in in_turn for operand in arg.operands),
        max(arg.size for arg in args),
    )
