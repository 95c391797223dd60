"""The model, and its forward sensitivities, as loops for Numba to compile.

The source is put together from operation names and numbers alone: no text of the user's is in it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from odearena.model.codegen import OPERATORS, SCALAR_SPELLINGS
from odearena.model.derivative import derivatives, pull_back, push_forward
from odearena.model.features import depending
from odearena.model.graph import VARIABLES, Graph
from odearena.model.problem import Model

_SPELLINGS = (
    OPERATORS
    | SCALAR_SPELLINGS
    | {"logical_and": "({0} != 0) & ({1} != 0)", "logical_or": "({0} != 0) | ({1} != 0)"}
)
_STEEP = {"sqrt", "power", "log", "log10", "asin", "acos", "divide", "atan2"}  # slope may be ∞


class Kernels(NamedTuple):
    """Compiled functions that write m values to `out`, for one row. `scratch` is theirs to use.

    With sensitivities, y continues with ∂y[i]/∂p[k] at n + i × P + k, and `out` likewise from m on.
    """

    initial: Any  # (t, u, p, scratch, out)
    rate: Any  # (t, y, u, p, scratch, out)
    outputs: Any  # (t, y, u, p, scratch, out)
    residuals: Any  # (t, y, u, p, readings, weights, scratch, out)
    scratch_size: int


def numba_kernels(model: Model, *, sensitivities: bool) -> Kernels:
    import numba

    functions, scratch_size = [], 0
    for roots, signature in (
        (model.initial_nodes, "t, u, p"),
        (model.rate_nodes, "t, y, u, p"),
        (model.output_nodes, "t, y, u, p"),
        (model.residual_nodes, "t, y, u, p, readings, weights"),
    ):
        writer = _Writer(model)
        body = "".join(f"\n    {line}" for line in writer.body(roots, sensitivities))
        source = f"def kernel({signature}, scratch, out):{body}"
        exec(compile(source, "<model>", "exec"), writer.names)
        # Without reference counts, which would cost more than a small model's arithmetic.
        options = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
        functions.append(numba.njit(**options, forceinline=True)(writer.names["kernel"]))
        scratch_size = max(scratch_size, writer.used)
    return Kernels._make([*functions, scratch_size])


class _Writer:
    """A number is a local variable, and an array a stretch of `scratch`. A take copies nothing."""

    def __init__(self, model: Model) -> None:
        self.graph = Graph(model.nodes)
        self.states, self.parameters = len(model.states), len(model.parameters)
        self.names: dict[str, Any] = {"xp": math, "inf": math.inf, "nan": math.nan}
        self.starts: dict[int, int] = {}
        self.written: set[int] = set()
        self.used = 0

    def body(self, roots: Sequence[int], sensitivities: bool) -> Iterator[str]:
        graph = self.graph
        if graph.has_arrays(roots):
            whole = graph.concatenate(roots)
            yield from self.compute([whole])
            yield f"for i in range({len(roots)}): out[i] = {self.at(whole, 'i')}"
            if sensitivities:  # a sweep for each parameter, or one for each entry of the result
                is_few = self.parameters < len(roots)
                yield from (self.by_pushing_forward if is_few else self.by_pulling_back)(whole)
            return
        yield from self.compute(roots)
        yield from (f"out[{i}] = {self.at(root)}" for i, root in enumerate(roots))
        yield from self.by_entries(roots) if sensitivities else ()

    def by_entries(self, roots: Sequence[int]) -> Iterator[str]:
        """out = f_y S + f_p, without the terms that are always zero."""
        graph, count = self.graph, self.parameters
        leaves = [node for node in graph.needed(roots) if graph.nodes[node].op in ("y", "p")]
        for i, found in enumerate(derivatives(graph, roots, leaves)):
            yield from self.compute(found.values())
            row = len(roots) + i * count
            slopes = [(graph.nodes[leaves[k]], slope) for k, slope in found.items()]
            terms = [
                self.product(slope, "0", f"y[{self.states + leaf.value * count} + k]")
                for leaf, slope in slopes
                if leaf.op == "y"
            ]
            yield f"for k in range({count}): out[{row} + k] = {' + '.join(terms) or '0.0'}"
            for leaf, slope in slopes:
                yield from [f"out[{row + leaf.value}] += {self.at(slope)}"] * (leaf.op == "p")

    def by_pushing_forward(self, whole: int) -> Iterator[str]:
        """The same, with each column of it from one forward sweep."""
        graph, count, size = self.graph, self.parameters, self.graph.nodes[whole].size

        def tangent(leaf: int) -> int | None:
            op, _, start, shape, _ = graph.nodes[leaf]
            return graph.variable(f"d{op}", int(start), shape) if op in ("y", "p") else None

        (change,) = push_forward(graph, [whole], tangent)
        yield from self.compute(self.without([change], "dy", "dp"))
        yield f"for k in range({count}):"
        yield from (f"    {line}" for line in self.compute([change]))
        yield f"    for i in range({size}): out[{size} + i * {count} + k] = {self.at(change, 'i')}"

    def without(self, roots: Iterable[int], *variables: str) -> set[int]:
        """What the roots need that does not depend on those, and can stand before a loop."""
        needed = self.graph.needed(roots := [*roots])
        return {*needed} - {*depending(self.graph, roots, variables)}

    def by_pulling_back(self, whole: int) -> Iterator[str]:
        """The same, with each row of f_y and f_p from one reverse sweep."""
        graph, count, size = self.graph, self.parameters, self.graph.nodes[whole].size
        seed = graph.variable("seed", 0, (size,))
        blocks = pull_back(graph, whole, seed)
        yield from self.compute(self.without(blocks.values(), "seed"))
        lines = [f"row = {size} + root * {count}", f"for k in range({count}): out[row + k] = 0.0"]
        lines += self.compute(blocks.values())
        for variable, slopes in blocks.items():
            op, _, start, *_ = block = graph.nodes[variable]
            loop = f"for i in range({block.size}):"
            if op == "p":
                lines.append(f"{loop} out[row + {start} + i] += {self.at(slopes, 'i')}")
            elif op == "y":
                term = self.product(slopes, "i", f"y[{self.states} + ({start} + i) * {count} + k]")
                lines += [loop, f"    for k in range({count}): out[row + k] += {term}"]
        yield f"for root in range({size}):"
        yield from (f"    {line}" for line in lines)

    def product(self, slope: int, index: str, sensitivity: str) -> str:
        plain = f"{self.at(slope, index)} * {sensitivity}"
        if _STEEP.isdisjoint(self.graph.nodes[node].op for node in self.graph.needed([slope])):
            return plain
        return f"({plain} if {sensitivity} != 0 else 0.0)"  # an exact zero beats an infinite slope

    def at(self, node: int, index: str = "0") -> str:
        """The expression for one of the node's entries."""
        op, args, value, shape, entries = self.graph.nodes[node]
        index = index if shape else "0"
        if op == "constant":
            return f"({value!r})"
        if op == "seed":
            return f"(1.0 if {value} + {index} == root else 0.0)"
        if op == "dp":
            return f"(1.0 if {value} + {index} == k else 0.0)"
        if op == "dy":
            return f"y[{self.states} + ({value} + {index}) * {self.parameters} + k]"
        if op in VARIABLES:
            return "t" if op == "t" else f"{op}[{value} + {index}]"
        if op == "take" and len(steps := set(np.diff(entries).tolist())) <= 1:
            return self.at(args[0], f"{entries[0]} + {max(steps, default=0)} * ({index})")
        if op in ("take", "array"):
            self.names[f"c{node}"] = np.array(entries)
            return self.at(args[0], f"c{node}[{index}]") if args else f"c{node}[{index}]"
        return f"scratch[{self.starts[node]} + {index}]" if shape else f"v{node}"

    def compute(self, roots: Iterable[int]) -> Iterator[str]:
        for node in self.graph.needed(roots):
            each = self.graph.nodes[node]
            if each.args and each.op != "take" and node not in self.written:
                self.written.add(node)
                if each.shape:
                    self.starts[node], self.used = self.used, self.used + each.size
                yield from self.statements(node)

    def statements(self, node: int) -> Iterator[str]:
        graph = self.graph
        op, args, _, shape, _ = each = graph.nodes[node]
        loop, target = f"for i in range({each.size}):", self.at(node, "i")
        if op == "concatenate":
            start = 0
            for part in args:
                size, entry = graph.nodes[part].size, self.at(node, f"{start} + i")
                yield f"for i in range({size}): {entry} = {self.at(part, 'i')}"
                start += size
        elif op in ("sum", "matmul"):
            terms = graph.shape(args[0])[-1]
            columns = math.prod(graph.shape(args[1])[1:]) if op == "matmul" else 1
            factors = [self.at(args[0], f"i // {columns} * {terms} + j")]
            factors += [self.at(arg, f"j * {columns} + i % {columns}") for arg in args[1:]]
            yield from (loop, "    total = 0.0")
            yield f"    for j in range({terms}): total += {' * '.join(factors)}"
            yield f"    {target} = total"
        else:
            operands = [self.at(arg, "i") for arg in args]
            spelling = _SPELLINGS.get(op, f"xp.{op}({', '.join(['{}'] * len(args))})")
            if op == "power" and (exponent := graph.value(args[1])) in range(-99, 100):
                whole = int(exponent or 0)  # Numba's own negative power raises at 0
                spelling = f"{'1.0 / ' * (whole < 0)}{{0}} ** {abs(whole)}"
            yield f"{loop * bool(shape)} {target} = {spelling.format(*operands)}".lstrip()
