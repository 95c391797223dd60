"""The dialects of NumPy, JAX and PyTorch.

A value has its node's shape. If the node depends on a variable that has leading axes, for rows or
for the members of a batch, those axes come first, and the node is said to lead.
"""

import importlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import numpy as np
import scipy

from odearena.model.array_ops import TorchConstant, chain, join_vectors, with_leading_axes
from odearena.model.arrays import Array, Indices, slice_of
from odearena.model.graph import VARIABLES, Graph, Node, Shape
from odearena.model.printing.names import NO_LABELS, Labels
from odearena.model.printing.printer import Printer
from odearena.model.printing.syntax import (
    ATOM,
    LONGEST,
    Code,
    indented,
    listed,
    parse_spelling,
    slice_text,
    unpacking,
)


class ArrayPrinter(Printer):
    """Prints for a library that spells things as NumPy does.

    Args:
        leading: The variables that have leading axes. These broadcast, and the result has them.
        parts: If it is given, the function takes a tuple `parts` in place of p. That holds the
            values of these nodes, or p itself if there are none.
    """

    module: ClassVar[str]
    xp: ClassVar[str]  # the module's usual alias
    reserved = ("parts", "columns")

    def __init__(
        self,
        graph: Graph,
        signature: str,
        *,
        name: str = "function",
        labels: Labels = NO_LABELS,
        leading: Collection[str] = (),
        parts: Sequence[int] | None = None,
    ) -> None:
        super().__init__(graph, signature, name=name, labels=labels)
        self.leading = frozenset(self.arguments).intersection(leading)
        self.parts = parts
        # A constant gets the dtype and the device of `like`, never the library's defaults.
        self.like = next(name for name in ("y", "p", "t") if name in self.arguments)
        # The result has at least the leading axes of `anchor`.
        self.anchor = next((name for name in ("y", "p", "t") if name in self.leading), None)
        self._leading_of: dict[int, frozenset[str]] = {}
        if parts is not None:
            self.arguments[self.arguments.index("p")] = "parts"

    def compile(self, roots: Sequence[int]) -> Callable[..., Any]:
        if self.leading and self.is_start_of_state(roots):
            return self.function([f"return y[..., :{len(roots)}]"])
        return super().compile(roots)

    def compile_split(self, parts: Sequence[int], *, of_first_row: bool) -> Callable[..., Any]:
        """The function that cuts p into the tuple `parts`. It may take p's first row for p."""
        self._find_leading(parts)
        body = []
        if of_first_row:
            body.append("p = p[0]")
        names = [self.new_name(part) for part in parts]
        for name, part in zip(names, parts, strict=True):
            body.append(f"{name} = {self.array_expression(part).text}")
        names = names or ["p"]
        result = f"({names[0]},)" if len(names) == 1 else listed("(", names, ")")
        return self.function([*body, f"return {result}"])

    def global_names(self) -> dict[str, object]:
        return super().global_names() | {
            self.xp: importlib.import_module(self.module),
            "join_vectors": join_vectors,
            "with_leading_axes": with_leading_axes,
        }

    def is_start_of_state(self, roots: Sequence[int]) -> bool:
        """Whether the roots are the first states in order, so that a view of y will do."""
        return all(self.graph.nodes[root] == Node("y", value=k) for k, root in enumerate(roots))

    def leading_of(self, position: int) -> frozenset[str]:
        """The variables whose leading axes the node has."""
        return self._leading_of.get(position, frozenset())

    def _find_leading(self, needed: Sequence[int]) -> None:
        if not self.leading:
            return
        for position in needed:
            node = self.graph.nodes[position]
            variables = frozenset([node.op]) if node.op in self.leading else frozenset()
            for arg in node.args:
                variables |= self._leading_of[arg]
            self._leading_of[position] = variables

    def read_arguments(self, needed: Sequence[int]) -> None:
        self._find_leading(needed)
        if self.parts:
            names = [self.new_name(part) for part in self.parts]
            self.statements.append(unpacking(names, "parts"))
            self.codes.update(zip(self.parts, map(Code, names), strict=True))
        elif self.parts is not None:
            self.statements.append(unpacking(["p"], "parts"))
        super().read_arguments(needed)

    def entry(self, vector: str, position: int) -> str:
        return f"{vector}[..., {position}]" if vector in self.leading else f"{vector}[{position}]"

    def operands(self, node: Node, *, is_call: bool) -> list[Code]:
        operands = [self.codes[arg] for arg in node.args]
        if node.shape:
            for k, arg in enumerate(node.args):
                # A number that leads gets further axes, so as to broadcast against an array.
                if self.leading_of(arg) and not self.graph.shape(arg):
                    operands[k] = Code(_with_new_axes(operands[k].at_least(ATOM), node.shape))
        return operands

    def array_expression(self, position: int) -> Code:
        node = self.graph.nodes[position]
        if node.op in VARIABLES:
            return self._take(position, node.op, (self.graph.length(node.op),), node.positions)
        match node.op:
            case "array":
                return self.constant(position, np.reshape(node.entries, node.shape))
            case "take":
                (source,) = node.args
                if self.leading_of(source):  # then its shape may be asked for
                    self.variable(source)
                text = self.codes[source].at_least(ATOM)
                positions = self.graph.positions(position)
                return self._take(position, text, self.graph.shape(source), positions)
            case "sum":
                return parse_spelling("a.sum(-1)").of([self.codes[node.args[0]]])
            case "matmul":
                spelling = parse_spelling(self._matmul_spelling(*node.args))
                return spelling.of([self.codes[arg] for arg in node.args])
        return Code(self._concatenation(node.args))

    def constant(self, position: int, values: Array) -> Code:
        """The expression for a constant array."""
        name = self.data(position, "array", values)
        return Code(f"{self.xp}.asarray({name}, dtype={self.like}.dtype)")

    def _take(self, position: int, source: str, shape: Shape, positions: Indices) -> Code:
        """Picks those flat positions from a source of that shape, for the node at `position`.

        It is a view wherever one will do, since a gather costs a scatter on the way back.
        """
        leads = bool(self.leading_of(position))
        dots = "..., " if leads else ""
        wanted = positions.shape
        size = math.prod(shape)

        def full(trailing: Shape) -> str:
            if not leads:
                return str(trailing)
            leading = f"{source}.shape[:-{len(shape)}]" if shape else f"{source}.shape"
            return f"(*{leading}, {', '.join(map(str, trailing))})"

        once = _without_repeats(positions)
        if once.shape != wanted:
            distinct = self._take(position, source, shape, once)
            return Code(f"{self.xp}.broadcast_to({distinct.text}, {full(wanted)})")
        if not shape:
            return Code(_with_new_axes(source, wanted))
        if not wanted:
            index = ", ".join(map(str, np.unravel_index(positions, shape)))
            return Code(f"{source}[{dots}{index}]")
        if len(shape) == 2 and np.array_equal(positions, np.arange(size).reshape(shape).T):
            return Code(f"{source}.mT")
        picked = slice_of(positions.ravel())
        if picked and positions.size == size:
            return Code(source if shape == wanted else f"{source}.reshape({full(wanted)})")
        flat = source if len(shape) == 1 else f"{source}.reshape({full((size,))})"
        index = slice_text(picked) if picked else self.data(position, "index", positions.flatten())
        text = f"{flat}[{dots}{index}]"
        return Code(text if len(wanted) == 1 else f"{text}.reshape({full(wanted)})")

    def _matmul_spelling(self, a: int, b: int) -> str:
        """With leading axes, `@` would take a vector for a matrix."""
        axes = (len(self.graph.shape(a)), len(self.graph.shape(b)))
        if not self.leading_of(b) or axes == (2, 2):
            return "a @ b"
        if axes == (1, 1):
            return "(a * b).sum(-1)"
        if axes == (1, 2):
            return "(a[..., None, :] @ b)[..., 0, :]"
        return "(a @ b[..., None])[..., 0]" if self.leading_of(a) else "b @ a.T"

    def _concatenation(self, vectors: Sequence[int]) -> str:
        texts = [self.codes[vector].text for vector in vectors]
        leading = {self.leading_of(vector) for vector in vectors}
        if len(leading) > 1:
            return listed(f"join_vectors({self.xp}, [", texts, "])")
        closing = "], axis=-1)" if leading.pop() else "])"
        return listed(f"{self.xp}.concatenate([", texts, closing)

    def lacks_leading_axes(self, root: int) -> bool:
        """Whether the root may have fewer leading axes than the result must have."""
        return self.anchor is not None and self.anchor not in self.leading_of(root)

    def result(self, roots: Sequence[int]) -> str:
        if not roots or not self.graph.shape(roots[0]):
            return self.stack(roots)
        (root,) = roots
        if not self.lacks_leading_axes(root):
            return self.codes[root].text
        leading = "t.shape" if self.anchor == "t" else f"{self.anchor}.shape[:-1]"
        return f"with_leading_axes({self.xp}, {self.variable(root)}, {leading})"

    def stack(self, roots: Sequence[int]) -> str:
        """The expression for a vector of these numbers."""
        texts = [self.codes[root].text for root in roots]
        if not self.leading:
            return listed(f"{self.xp}.array([", texts, f"], dtype={self.like}.dtype)")
        leading = {self.leading_of(root) for root in roots}
        if len(leading) > 1 or self.anchor not in leading.pop():
            # One more column, which is dropped again, brings in the anchor's leading axes.
            texts.append("t" if self.anchor == "t" else f"{self.anchor}[..., 0]")
            self.statements.append(
                "columns = " + listed(f"{self.xp}.broadcast_arrays(", texts, ")")
            )
            return f"{self.xp}.stack(columns[:-1], axis=-1)"
        return listed(f"{self.xp}.stack([", texts, "], axis=-1)")


def _with_new_axes(text: str, shape: Shape) -> str:
    """Gives a number an axis of length 1 for each axis of the shape."""
    index = ", ".join(["...", *("None" for _ in shape)])
    return f"{text}[{index}]"


def _without_repeats(positions: Indices) -> Indices:
    """Shortens to 1 each axis along which the positions stay the same."""
    for axis, length in enumerate(positions.shape):
        if length > 1 and not np.diff(positions, axis=axis).any():
            positions = positions.take([0], axis=axis)
    return positions


class NumPyPrinter(ArrayPrinter):
    dialect = "numpy"
    module = "numpy"
    xp = "np"

    def global_names(self) -> dict[str, object]:
        return super().global_names() | {"scipy": scipy, "chain": chain}

    def read_time(self) -> None:
        # SciPy passes a float, which has no shape and raises an error on a division by zero.
        self.statements.append("t = np.asarray(t)")

    def enclosed(self, statements: list[str]) -> list[str]:
        # As in the other frameworks, a domain error is a silent NaN. In a solver's inner loop, the
        # caller sees to that once, and a function that only picks entries can make none.
        if self.parts or not any(self.graph.nodes[node].args for node in self.codes):
            return statements
        return ['with np.errstate(all="ignore"):', *indented(statements)]


class JaxPrinter(ArrayPrinter):
    dialect = "jax"
    module = "jax.numpy"
    xp = "jnp"

    def global_names(self) -> dict[str, object]:
        return super().global_names() | {"jax": importlib.import_module("jax")}

    def as_sequence(self, vector: str, used: int) -> str | None:
        return None if vector in self.leading else vector


class TorchPrinter(ArrayPrinter):
    dialect = "torch"
    module = "torch"
    xp = "torch"

    def is_start_of_state(self, roots: Sequence[int]) -> bool:
        """The result is always stacked, so that a caller may change it in place."""
        return False

    def as_sequence(self, vector: str, used: int) -> str:
        # One unbind costs less than an index for each entry, unless few of many are used.
        is_sparse = self.graph.length(vector) > 16 + 4 * used
        entries = f"{vector}.movedim(-1, 0)" if is_sparse else f"{vector}.unbind(-1)"
        if vector in ("u", "p"):  # which a solver can unbind once for all its steps
            return f"{vector} if type({vector}) is tuple else {entries}"
        return entries

    def constant(self, position: int, values: Array) -> Code:
        name = self.data(position, "array", TorchConstant(values))
        return Code(f"{name}.like({self.like})")

    def operands(self, node: Node, *, is_call: bool) -> list[Code]:
        operands = super().operands(node, is_call=is_call)
        if is_call:
            return list(map(self._tensor, node.args, operands))
        return operands

    def _tensor(self, position: int, code: Code) -> Code:
        """Torch's functions refuse a plain float, or take it for float32 on the CPU."""
        if self.graph.value(position) is None:
            return code
        return Code(f"{self.like}.new_full((), {code.text})")

    def stack(self, roots: Sequence[int]) -> str:
        return listed("torch.stack([", [self._column(root) for root in roots], "], dim=-1)")

    def _column(self, root: int) -> str:
        if not self.lacks_leading_axes(root):
            return self._tensor(root, self.codes[root]).text
        expand = f".expand({self.like}.shape[:-1])"
        if len(self.codes[root].text) + len(expand) > LONGEST:
            self.variable(root)
        return self._tensor(root, self.codes[root]).at_least(ATOM) + expand
