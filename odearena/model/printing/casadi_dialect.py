"""The dialect of CasADi, in which every array is a column of its entries in NumPy's order."""

import math
from collections.abc import Sequence

import numpy as np

from odearena.model.arrays import Indices, slice_of
from odearena.model.graph import VARIABLES
from odearena.model.printing.printer import Printer
from odearena.model.printing.syntax import ATOM, Code, listed, parse_spelling, slice_text


class CasadiPrinter(Printer):
    """Prints a function of columns, for one row of data. Printing it needs no CasADi."""

    dialect = "casadi"
    reserved = ("ca",)

    def read_arguments(self, needed: Sequence[int]) -> None:
        self.statements.append("import casadi as ca")
        super().read_arguments(needed)

    def array_expression(self, position: int) -> Code:
        node = self.graph.nodes[position]
        if node.op in VARIABLES:
            return self._take(position, Code(node.op), self.graph.length(node.op), node.positions)
        if node.op == "array":
            return Code(f"ca.DM({self.data(position, 'array', np.array(node.entries))})")
        operands = [self.codes[arg] for arg in node.args]
        first = self.graph.nodes[node.args[0]]
        match node.op:
            case "take":
                return self._take(position, operands[0], first.size, self.graph.positions(position))
            case "concatenate":
                return Code(listed("ca.vertcat(", [operand.text for operand in operands], ")"))
            case "sum":
                spelling = f"ca.sum1(ca.reshape(a, {first.shape[-1]}, {node.size})).T"
            case _:
                # CasADi fills a matrix by columns, so these are the transposes: (AB)ᵀ = BᵀAᵀ.
                inner, *rest = self.graph.shape(node.args[1])
                right = f"ca.reshape(b, {math.prod(rest)}, {inner})"
                spelling = f"ca.vec({right} @ ca.reshape(a, {inner}, -1))"
        return parse_spelling(spelling).of(operands)

    def _take(self, position: int, source: Code, size: int, positions: Indices) -> Code:
        """Picks those entries from a column of that size, for the node at `position`."""
        flat = positions.flatten()
        picked = slice_of(flat)
        if picked and len(flat) == size:
            return source
        column = source.at_least(ATOM)
        if len(flat) == 1:
            return Code(f"{column}[{flat[0]}]")
        if picked:
            return Code(f"{column}[{slice_text(picked)}]")
        # Without the 0, entries that are picked from a single number would make a row.
        return Code(f"{column}[{self.data(position, 'index', flat)}.tolist(), 0]")

    def result(self, roots: Sequence[int]) -> str:
        texts = [self.codes[root].text for root in roots]
        if roots and self.graph.shape(roots[0]):
            return texts[0]
        return listed("ca.vertcat(", texts, ")")
