"""The same function on Python's floats, which SciPy is fastest with, and on CasADi's columns."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from odearena.model.arrays import Indices
from odearena.model.graph import Node, Shape
from odearena.programs.export.source import (
    CASADI_NAMES,
    LOOSEST,
    PRODUCT,
    SCALAR_SPELLINGS,
    Code,
    Writer,
)


class FloatsWriter(Writer):
    """y is an array, and u and p are lists. It gives a list, and needs `rate_in_numpy`."""

    def unpack(self, needed: Collection[int]) -> None:
        self.lines += ["y = y.tolist()"] * any(self.graph.nodes[k].op == "y" for k in needed)
        super().unpack(needed)

    def call(self, node: Node, operands: list[Code]) -> Code:
        if (spelling := SCALAR_SPELLINGS.get(node.op)) is None:
            return Code(f"math.{node.op}({', '.join(each.text for each in operands)})")
        text = spelling.replace("xp.", "math.").format(*map(self.variable, node.args))
        return Code(text) if node.op in ("abs", "power") else Code(text, LOOSEST)

    def vector(self, numbers: Sequence[int], *, leads: bool = True) -> str:
        return self.listed([self.found[node].text for node in numbers])

    def enclosed(self, lines: list[str]) -> list[str]:
        inside = [f"    {line}".replace("\n", "\n    ") for line in lines]
        caught = "except (ArithmeticError, ValueError):  # NumPy goes on, with infinity or NaN"
        again = "    return rate_in_numpy(t, np.array(y), np.array(u), np.array(p))"
        return ["try:", *inside, caught, again]


class CasadiWriter(Writer):
    """Every array is a column of its entries, row by row."""

    def entries_of(self, vector: str) -> str:
        return f"ca.vertsplit({vector})"

    def array(self, values: np.ndarray) -> str:
        if values.dtype.kind == "i":
            return self.names.constant(values.tolist())
        return f"ca.DM({self.names.constant(values.ravel())})"

    def take(self, source: str, shape: Shape, positions: Indices, leads: bool) -> Code:
        if np.array_equal(flat := positions.ravel(), range(math.prod(shape))):
            return Code(source)
        return Code(f"{source}[{flat[0] if len(flat) == 1 else f'{self.index(flat)}, 0'}]")

    def structural(self, node: Node) -> Code:
        texts, shapes = [self.found[k].text for k in node.args], [*map(self.graph.shape, node.args)]
        if node.op == "concatenate":
            return Code(f"ca.vertcat({', '.join(texts)})")
        if node.op == "sum":
            return Code(f"ca.sum1(ca.reshape({texts[0]}, {shapes[0][-1]}, {node.size})).T")
        # CasADi fills by columns, so each reshaped matrix is the transpose.
        inner, *columns = shapes[1]
        a = f"ca.reshape({texts[0]}, {inner}, -1)"
        if not columns:
            return Code(f"{a}.T @ {self.atom(node.args[1])}", PRODUCT)
        return Code(f"ca.vec(ca.reshape({texts[1]}, {columns[0]}, {inner}) @ {a})")

    def elementwise(self, node: Node) -> Code:
        if node.op in CASADI_NAMES:
            return self.call(node, self.operands(node))
        return super().elementwise(node)

    def call(self, node: Node, operands: list[Code]) -> Code:
        if node.op == "expit":
            return Code(f"(1 + ca.tanh({self.atom(node.args[0])} / 2)) / 2", PRODUCT)
        if node.op == "softplus":
            x = self.variable(node.args[0])
            return Code(f"ca.fmax({x}, 0) + ca.log1p(ca.exp(-ca.fabs({x})))", LOOSEST)
        return Code(
            f"ca.{CASADI_NAMES.get(node.op, node.op)}({', '.join(e.text for e in operands)})"
        )

    def vector(self, numbers: Sequence[int], *, leads: bool = True) -> str:
        return f"ca.vertcat({self.listed([self.found[node].text for node in numbers])[1:-1]})"
