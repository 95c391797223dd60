"""Writes arrays as tensors of DiffSL, which is diffsol's language.

DiffSL can slice a vector, broadcast along an index and sum over one. It cannot reshape, and it
cannot slice a matrix. So every array is kept as a flat vector, and a matrix is made only to be
summed over. A tensor is a list of blocks, each of which becomes a loop or a single statement.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from odearena.base.errors import UnsupportedError
from odearena.model.arrays import Array, Indices
from odearena.model.printing.syntax import LONGEST, Code, number

# Times of compiling, as multiples of that of a single statement. For a sparse product, diffsol
# tracks what each pair of a row and a column depends on, whether or not the matrix has that entry.
_LOOP_COST = 15
_SPARSE_PRODUCT_COST = 25
_PAIRS_PER_COST = 7000
_MOST_PAIRS = 500_000  # in one product that only picks entries
_FEW_LOOPS_COST = 4 * _LOOP_COST


class Operand(NamedTuple):
    """An array that needs no arithmetic.

    Attributes:
        vector: The name of the vector that has its entries, or "" if they are constants.
        entries: Their positions in that vector, or the constants.
    """

    vector: str
    entries: NDArray[Any]


class Formula(NamedTuple):
    """A number or a flat array, as an elementwise expression that has no tensor of its own yet.

    Attributes:
        code: The expression, with {} in the place of each operand. Single numbers stand in it.
        operands: Its arrays, in that order.
        size: The number of its entries.
    """

    code: Code
    operands: tuple[Operand, ...] = ()
    size: int = 1

    @classmethod
    def of(cls, operand: Operand) -> "Formula":
        return cls(Code("{}"), (operand,), len(operand.entries))

    @classmethod
    def of_constants(cls, values: Array) -> "Formula":
        return cls.of(Operand("", values.ravel()))

    @property
    def is_plain(self) -> bool:
        """Whether it only names numbers, and computes nothing."""
        return not any(sign in self.code.text for sign in " (")

    @property
    def is_in_order(self) -> bool:
        """Whether a few blocks can compute it, without rearranging an operand first."""
        return _cost_of_runs(_edges(self)) <= _FEW_LOOPS_COST

    def taken(self, positions: Indices) -> "Formula":
        """Its entries at those positions."""
        flat = positions.ravel()
        operands = tuple(Operand(vector, entries[flat]) for vector, entries in self.operands)
        return Formula(self.code, operands, len(flat))


class Block(NamedTuple):
    """An expression for some neighbouring entries of a vector."""

    length: int
    text: str


class Tensors:
    """Collects the definitions of tensors, each after those that it uses."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._counts: Counter[str] = Counter()
        self._lengths: dict[str, int] = {}
        self._names: dict[tuple[str, ...], str] = {}  # by the indices and the elements

    def define_vector(self, name: str, blocks: Sequence[Block]) -> None:
        """Defines one of the vectors whose names have a meaning to diffsol."""
        self.definitions.append(_definition(f"{name}_i", _with_ranges(blocks)))

    def labelled(self, name: str, length: int) -> None:
        """Takes note of a block's label, which is then used as a vector's name is."""
        self._lengths[name] = length

    def stored(self, formula: Formula) -> Formula:
        """The same entries, computed once in a tensor of their own."""
        if not formula.operands or formula.size == 1:
            text = self.blocks(formula.taken(np.zeros(1, np.intp)))[0].text
            return Formula(Code(self._named("v", "", [text])), (), formula.size)
        return self.joined(self.blocks(formula))

    def joined(self, blocks: Sequence[Block]) -> Formula:
        """The vector that consists of these blocks."""
        length = sum(block.length for block in blocks)
        if length == 1:
            return Formula(Code(self._named("v", "", [blocks[0].text])))
        name = self._named("v", "_i", _with_ranges(blocks))
        self._lengths[name] = length
        return Formula.of(Operand(name, np.arange(length)))

    def blocks(self, formula: Formula) -> list[Block]:
        """The blocks that give the formula's entries in turn."""
        if not formula.is_in_order:
            return [self.block(formula)]
        runs = pairwise(_edges(formula).tolist())
        return [self.block(formula.taken(np.arange(start, end))) for start, end in runs]

    def block(self, formula: Formula) -> Block:
        """One block for all of the formula's entries."""
        references = [self._reference(operand, "i") for operand in formula.operands]
        text = formula.code.text.format(*references)
        is_uniform = all((entries == entries[0]).all() for _, entries in formula.operands)
        if is_uniform and formula.size > 1:  # diffsol panics if it has to repeat a labelled number
            text = self._named("v", "", [text])
        return Block(formula.size, text)

    def sums(self, formula: Formula, rows: int, *, skips_zeros: bool = False) -> Block:
        """The sum over each row, if the formula is taken as a matrix with that many.

        With `skips_zeros`, the formula is a product, so the zeros of a constant can be left out.
        """
        tables = [operand.entries.reshape(rows, -1) for operand in formula.operands]
        uses_i = rows == 1 or any((table != table[:1]).any() for table in tables)
        uses_j = any((table != table[:, :1]).any() for table in tables)
        if not uses_j:  # then all terms of a sum are equal
            terms = formula.size // rows
            first = formula.taken(terms * np.arange(rows))
            return Block(rows, f"{terms} * ({self.block(first).text})")
        if not uses_i:  # then all sums are equal
            return Block(rows, self.sums(formula.taken(np.arange(formula.size // rows)), 1).text)
        if rows == 1:
            return Block(1, self._named("v", "", [self.block(formula).text]))
        references = [
            self._table(Operand(operand.vector, table), skips_zeros)
            for operand, table in zip(formula.operands, tables, strict=True)
        ]
        return Block(rows, formula.code.text.format(*references))

    def _reference(self, operand: Operand, index: str) -> str:
        """The operand as a number or a slice. Entries that are neither are gathered first."""
        vector, entries = operand
        if (entries == entries[0]).all():
            return f"{vector}_i[{entries[0]}]" if vector else _literal(entries[0])
        if not vector:
            return self._named("c", "_i", [_literal(value) for value in entries]) + f"_{index}"
        if not _is_slice(entries):
            vector, entries = self._gathered(operand)
        if len(entries) == self._lengths[vector]:
            return f"{vector}_{index}"
        return f"{vector}_{index}[{entries[0]}:{entries[-1] + 1}]"

    def _gathered(self, operand: Operand) -> Operand:
        """A new vector with a variable's entries in that order."""
        return self.joined(self._gathering_blocks(operand)).operands[0]

    def _gathering_blocks(self, operand: Operand) -> list[Block]:
        """Copies each run of neighbours, or multiplies by a sparse matrix that picks entries."""
        vector, entries = operand
        edges = _edges(Formula.of(operand))
        if _cost_of_runs(edges) <= _cost_of_picking(entries):
            runs = np.split(entries, edges[1:-1])
            return [Block(len(run), self._reference(Operand(vector, run), "i")) for run in runs]
        if _pairs(entries) > _MOST_PAIRS:
            halves = (Operand(vector, half) for half in np.array_split(entries, 2))
            return [block for half in halves for block in self._gathering_blocks(half)]
        first = entries.min()
        picks = [f"({i}, {j}): 1" for i, j in enumerate((entries - first).tolist())]
        window = self._reference(Operand(vector, np.arange(first, entries.max() + 1)), "j")
        return [Block(len(entries), f"{self._named('c', '_ij', picks)}_ij * {window}")]

    def _table(self, operand: Operand, skips_zeros: bool) -> str:
        """An operand whose entries are a matrix, in the indices i and j."""
        vector, table = operand
        if (table == table[:, :1]).all():
            return self._reference(Operand(vector, table[:, 0]), "i")
        if (table == table[:1]).all():
            return self._reference(Operand(vector, table[0]), "j")
        if not vector:
            return self._named("c", "_ij", _constant_matrix(table, skips_zeros)) + "_ij"
        if _cost_of_rows(table.T) < _cost_of_rows(table):
            return self._matrix(vector, table.T) + "_ji"
        return self._matrix(vector, table) + "_ij"

    def _matrix(self, vector: str, table: Indices) -> str:
        """A new matrix with a block for each row."""
        if not all(map(_is_slice, table)):
            vector, entries = self._gathered(Operand(vector, table.ravel()))
            table = entries.reshape(table.shape)
        rows = [
            f"({i}:{i + 1}, 0:{len(row)}): {self._reference(Operand(vector, row), 'j')}"
            for i, row in enumerate(table)
        ]
        return self._named("v", "_ij", rows)

    def _named(self, stem: str, indices: str, elements: Sequence[str]) -> str:
        """The name of the tensor with these elements, which is defined unless it was before."""
        key = (indices, *elements)
        if key not in self._names:
            self._counts[stem] += 1
            self._names[key] = name = f"{stem}{self._counts[stem]}"
            self.definitions.append(_definition(name + indices, elements))
        return self._names[key]


def _definition(name: str, elements: Sequence[str]) -> str:
    """Short elements share a line."""
    lines = [elements[0]]
    for element in elements[1:]:
        if len(lines[-1]) + len(element) < LONGEST and "=" not in element:
            lines[-1] += f", {element}"
        else:
            lines.append(element)
    if len(lines) == 1:
        return f"{name} {{ {lines[0]} }}"
    return f"{name} {{\n    " + ",\n    ".join(lines) + "\n}"


def _with_ranges(blocks: Sequence[Block]) -> list[str]:
    elements = []
    start = 0
    for length, text in blocks:
        elements.append(text if length == 1 else f"({start}:{start + length}): {text}")
        start += length
    return elements


def _literal(value: float) -> str:
    if not np.isfinite(value):
        raise UnsupportedError("the model has a constant that is not finite")
    return number(float(value)).text


def _constant_matrix(values: Array, skips_zeros: bool) -> list[str]:
    """DiffSL drops an entry that is written as 0, and keeps one that is written as −0."""
    kept = np.ones(values.shape, bool)
    if skips_zeros and 2 * np.count_nonzero(values) < values.size:
        kept = values != 0
        kept[~kept.any(axis=1), 0] = True  # or the sums would be a sparse vector
        kept[-1, -1] |= not kept[:, -1].any()  # which gives the matrix its width
    return [f"({i}, {j}): {_literal(values[i, j] or -0.0)}" for i, j in np.argwhere(kept).tolist()]


def _is_slice(positions: Indices) -> bool:
    return bool((np.diff(positions) == 1).all())


def _edges(formula: Formula) -> Indices:
    """The start of each run in which every operand is a slice or one number, and then the end."""
    is_edge = np.zeros(formula.size + 1, bool)
    is_edge[[0, -1]] = True
    for vector, entries in formula.operands:
        if vector:
            steps = np.diff(entries)
            goes_on = (steps == 0) | (steps == 1)
            is_edge[1:-1] |= ~goes_on
            is_edge[2:-1] |= goes_on[:-1] & (steps[1:] != steps[:-1])
    return np.flatnonzero(is_edge)


def _pairs(positions: Indices) -> int:
    return len(positions) * int(np.ptp(positions) + 1)


def _cost_of_runs(edges: Indices) -> float:
    return float(np.where(np.diff(edges) > 1, _LOOP_COST, 1).sum())


def _cost_of_picking(positions: Indices) -> float:
    return _SPARSE_PRODUCT_COST + min(_pairs(positions), _MOST_PAIRS) / _PAIRS_PER_COST


def _cost_of_rows(table: Indices) -> float:
    cost: float = _LOOP_COST * len(table)
    if (np.diff(table) != 1).any():
        cost += _SPARSE_PRODUCT_COST + _pairs(table.ravel()) / _PAIRS_PER_COST
    return cost
