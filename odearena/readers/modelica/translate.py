"""From Rumoca's expressions and statements to the graph. A value is an array of scalar nodes."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from odearena.model.arrays import Indices
from odearena.model.graph import Graph
from odearena.model.xp import Traced, node_of
from odearena.readers.modelica.flat import Flat, Tree

Names = dict[str, Indices]

_ARITHMETIC = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Exp": "power"}
_RELATIONS = {"Lt": "less", "Le": "less_equal", "Eq": "equal", "Neq": "not_equal"}
_MIRRORED = {"Gt": "Lt", "Ge": "Le"}
_ELEMENTWISE = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("exp", "log", "log10", "sqrt", "abs", "sign"),
)
_REDUCTIONS = {"sum": "add", "product": "multiply", "min": "minimum", "max": "maximum"}
_REFUSED = {
    "delay": "delay() is not supported",
    **dict.fromkeys(
        ("sample", "pre", "edge", "change", "initial", "terminal"), "{}() needs events"
    ),
    **dict.fromkeys(
        ("floor", "ceil", "integer", "mod", "rem", "div"),
        "{}() causes events, which are not supported",
    ),
}


class Translator:
    """`variable` gives the nodes of one of the model's, and `derivative` that of an entry."""

    def __init__(
        self,
        flat: Flat,
        graph: Graph,
        variable: Callable[[str], Indices],
        derivative: Callable[[int], int | None],
    ) -> None:
        self._flat, self.graph, self._variable, self._derivative = flat, graph, variable, derivative
        self.relations: list[tuple[int, Tree]] = []  # that Modelica would stop the solver at
        self._quiet = 0

    def value(self, tree: Tree, names: Names) -> Indices:
        ((kind, part),) = tree.items()
        graph = self.graph
        match kind:
            case "Literal":
                ((sort, literal),) = part["value"].items()
                if sort != "String":
                    return np.array(graph.constant(literal))
            case "VarRef":
                whole = self._named(part["name"]["name"], names)
                return np.asarray(whole[self._index(part["subscripts"], whole, names)])
            case "Index":
                whole = self.value(part["base"], names)
                return np.asarray(whole[self._index(part["subscripts"], whole, names)])
            case "Unary":
                operand = self.value(part["rhs"], names)
                if part["op"] == "Not":
                    return self.each("logical_not", operand)
                return self.each("negative", operand) if "Minus" in part["op"] else operand
            case "Binary":
                return self._binary(
                    part, *(self.value(part[side], names) for side in ("lhs", "rhs"))
                )
            case "If":
                return self._choice(part["branches"], part["else_branch"], names)
            case "Array":
                return _joined([self.value(each, names) for each in part["elements"]], part["kind"])
            case "Range":
                start, step, end = (
                    self.whole(part[key], names) if part.get(key) else 1
                    for key in ("start", "step", "end")
                )
                return np.array(
                    [graph.constant(k) for k in range(start, end + np.sign(step), step)], int
                )
            case "ArrayComprehension":
                found = [
                    self.value(part["expr"], inner) for inner in self._loop(part["indices"], names)
                ]
                return np.array(found)
            case "BuiltinCall":
                return self._builtin(part, part["function"].lower(), names)
            case "FunctionCall":
                return self._call(part, names)
        raise self._flat.error(tree, f"this kind of expression ({kind}) is not supported")

    def whole(self, tree: Tree, names: Names) -> int:
        return int(self._numbers(self.value(tree, names), tree))

    def each(self, op: str, *values: Any) -> Indices:
        conditions = len(values) if op.startswith("logical") else op == "where"

        def one(*nodes: int) -> int:
            traced = (Traced(self.graph, int(node)) for node in nodes)
            args = (node_of(self.graph, x, condition=k < conditions) for k, x in enumerate(traced))
            return self.graph.apply(op, *args)

        return np.asarray(np.vectorize(one, otypes=[np.intp])(*values))

    def run(self, statements: list[Tree], names: Names) -> Names:
        """The names after the statements. Both sides of an `if` are followed."""
        names = dict(names)
        for statement in statements:
            kind, part = (
                next(iter(statement.items())) if isinstance(statement, dict) else (statement, {})
            )
            if kind == "Assignment":
                self._assign(part, names)
            elif kind == "For":
                for inner in self._loop(part["indices"], {}, names):
                    names = self.run(
                        part.get("equations") or part.get("stmts") or [], names | inner
                    )
            elif kind == "If":
                names = self._branch(part["cond_blocks"], part["else_block"] or [], names)
            elif kind not in ("Assert", "Empty"):
                raise self._flat.error(statement, f"a {kind.lower()} statement is not supported")
        return names

    def _named(self, name: str, names: Names) -> Indices:
        return names[name] if name in names else self._variable(name)

    def _assign(self, part: Tree, names: Names) -> None:
        parts = part["comp"]["parts"]
        name = ".".join(each["ident"] for each in parts)
        value = self.value(part["value"], names)
        if parts[-1]["subs"]:
            whole = self._named(name, names).copy()
            whole[self._index(parts[-1]["subs"], whole, names)] = value
            value = whole
        names[name] = value

    def _branch(self, blocks: list[Tree], otherwise: list[Tree], names: Names) -> Names:
        if not blocks:
            return self.run(otherwise, names)
        holds = self.value(blocks[0]["cond"], names)
        if (known := self.graph.value(int(holds))) is not None:
            return (
                self.run(blocks[0]["stmts"], names)
                if known
                else self._branch(blocks[1:], otherwise, names)
            )
        taken, rest = (
            self.run(blocks[0]["stmts"], names),
            self._branch(blocks[1:], otherwise, names),
        )
        return {
            name: self.each("where", holds, taken[name], rest[name])
            for name in taken
            if name in rest
        }

    def _loop(
        self, indices: list[Tree], names: Names, seen: Names | None = None
    ) -> Iterator[Names]:
        ranges = [self.value(each["range"], seen or names) for each in indices]
        labels = [each.get("name") or each["ident"] for each in indices]
        for point in product(*ranges):
            yield names | dict(zip(labels, map(np.array, point), strict=True))

    def _numbers(self, nodes: Indices, near: Any) -> Indices:
        values = [self.graph.value(int(node)) for node in nodes.flat]
        if None in values:
            raise self._flat.error(near, "a size, index or range should not depend on what varies")
        return np.array(values, dtype=np.intp).reshape(nodes.shape)

    def _index(self, subscripts: list[Tree], whole: Indices, names: Names) -> tuple[Any, ...]:
        axes = []
        for size, subscript in zip(whole.shape, subscripts, strict=False):
            kind, part = (
                next(iter(subscript.items())) if isinstance(subscript, dict) else ("Colon", {})
            )
            at = np.arange(1, size + 1) if kind == "Colon" else np.array(part.get("value", 0))
            if kind == "Expr":
                at = self._numbers(self.value(part["expr"], names), subscript)
            if at.size and not 1 <= at.min() <= at.max() <= size:
                raise self._flat.error(subscript, f"an index lies outside 1 to {size}")
            axes.append(at - 1)
        crossed = iter(np.ix_(*(at for at in axes if at.ndim)))
        return tuple(next(crossed) if at.ndim else int(at) for at in axes)

    def _binary(self, part: Tree, a: Indices, b: Indices) -> Indices:
        op = part["op"]
        if op in _MIRRORED:
            op, a, b = _MIRRORED[op], b, a
        if op in _RELATIONS:
            holds = self.each(_RELATIONS[op], a, b)
            self.relations += [(int(node), part) for node in holds.flat if not self._quiet]
            return holds
        if op in ("And", "Or"):
            return self.each(f"logical_{op.lower()}", a, b)
        if op == "Mul" and a.ndim and b.ndim:
            terms = self.each("multiply", *((a[..., None], b) if b.ndim == 2 else (a, b)))
            return reduce(lambda x, y: self.each("add", x, y), np.moveaxis(terms, -b.ndim, 0))
        if op.removesuffix("Elem") not in _ARITHMETIC or (op == "Exp" and a.ndim):
            raise self._flat.error(part, f"the operation {op} is not supported on these values")
        return self.each(_ARITHMETIC[op.removesuffix("Elem")], a, b)

    def _choice(self, branches: list[list[Tree]], otherwise: Tree, names: Names) -> Indices:
        if not branches:
            return self.value(otherwise, names)
        holds = self.value(branches[0][0], names)
        known = self.graph.value(int(holds))
        if known:
            return self.value(branches[0][1], names)
        rest = self._choice(branches[1:], otherwise, names)
        return (
            rest
            if known == 0
            else self.each("where", holds, self.value(branches[0][1], names), rest)
        )

    def _builtin(self, part: Tree, name: str, names: Names) -> Indices:
        quiet, constant = name in ("noevent", "smooth"), self.graph.constant
        self._quiet += quiet
        args = [self.value(each, names) for each in part["args"]]
        self._quiet -= quiet
        match name:
            case "noevent" | "smooth":
                return args[-1]
            case "homotopy":
                return args[0]
            case "der":
                found = [self._derivative(int(node)) for node in args[0].flat]
                if None in found:
                    raise self._flat.error(
                        part, "der() of an input or an expression is not supported"
                    )
                return np.array(found).reshape(args[0].shape)
            case "min" | "max" if len(args) == 2:
                return self.each(_REDUCTIONS[name], *args)
            case "sum" | "product" | "min" | "max":
                empty = [np.array(constant(name == "product"))]
                terms = [np.array(node) for node in args[0].flat] or empty
                return reduce(lambda a, b: self.each(_REDUCTIONS[name], a, b), terms)
            case "size":
                sizes = np.array([constant(size) for size in args[0].shape])
                return np.array(sizes[int(self._numbers(args[1], part)) - 1]) if args[1:] else sizes
            case "zeros" | "ones" | "fill":
                value = args.pop(0) if name == "fill" else np.array(constant(name == "ones"))
                shape = [int(self._numbers(each, part)) for each in args]
                return np.broadcast_to(value, (*shape, *value.shape)).copy()
            case "linspace":
                shares = np.linspace(0, 1, int(self._numbers(args[2], part)))
                span = self.each("subtract", args[1], args[0])
                return self.each(
                    "add", args[0], self.each("multiply", span, [*map(constant, shares)])
                )
            case "transpose":
                return args[0].swapaxes(0, 1)
            case "cat":
                return np.concatenate(args[1:], axis=int(self._numbers(args[0], part)) - 1)
            case "identity" | "diagonal":
                count = len(args[0]) if name == "diagonal" else int(self._numbers(args[0], part))
                along = args[0] if name == "diagonal" else constant(1)
                return np.where(np.eye(count, dtype=bool), along, constant(0))
            case "cross":
                a, b = ([np.roll(each, -k) for k in (1, 2)] for each in args)
                return self.each(
                    "subtract", self.each("multiply", a[0], b[1]), self.each("multiply", a[1], b[0])
                )
        if name in _ELEMENTWISE:
            return self.each(name, *args)
        raise self._flat.error(part, _REFUSED.get(name, "{}() is not supported").format(name))

    def _call(self, part: Tree, names: Names) -> Indices:
        name, args = part["name"]["name"], [self.value(each, names) for each in part["args"]]
        if name.startswith("Modelica.Math.") and name.rpartition(".")[2] in _ELEMENTWISE:
            return self.each(name.rpartition(".")[2], *args)
        function: Mapping[str, Any] = self._flat.tree["functions"].get(name, {})
        if not function.get("body") or function.get("external") or self._quiet > 50:
            raise self._flat.error(
                part, f"{name} is external, recursive or empty, which is not supported"
            )
        inner = dict(zip((each["name"] for each in function["inputs"]), args, strict=False))
        self._quiet += 1  # a function causes no events
        for each in (*function["inputs"], *function["outputs"], *function["locals"]):
            if each["name"] not in inner:
                inner[each["name"]] = self._local(each, inner)
        result = self.run(function["body"], inner)[function["outputs"][0]["name"]]
        self._quiet -= 1
        return result

    def _local(self, declared: Tree, names: Names) -> Indices:
        if declared.get("default"):
            return self.value(declared["default"], names)
        sizes = declared.get("shape_expr") or []
        shape = [
            self.whole(each["Expr"]["expr"], names) if "Expr" in each else each["Index"]["value"]
            for each in sizes
        ]
        return np.full(shape or declared["effective_type"]["dimensions"], self.graph.constant(0))


def _joined(elements: list[Indices], kind: str) -> Indices:
    """{a, b} adds an axis, and [a, b; c, d] joins matrices."""
    if kind == "Array":
        return np.array(elements)
    matrices = [each.reshape(-1, 1) if each.ndim < 2 else each for each in elements]
    return np.concatenate(matrices, axis=int(kind == "Horizontal"))
