"""From Rumoca's expressions and statements to the graph. A value is an array of scalar nodes."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Indices
from odearena.model.graph import Graph
from odearena.model.operations import FUNCTIONS
from odearena.readers.modelica.flat import Flat, Tree
from odearena.readers.modelica.operations import (
    REDUCTIONS,
    Operations,
    checked_shape,
    joined,
)
from odearena.readers.modelica.sources import DERIVATIVE
from odearena.readers.modelica.statements import REFUSED

Names = dict[str, Indices]

_RELATIONS = {"Lt": "less", "Le": "less_equal", "Eq": "equal", "Neq": "not_equal"}
_MIRRORED = {"Gt": "Lt", "Ge": "Le"}
_ROUNDING = 1e-12
_OPERATIONS_PER_CALL = 20  # that a call of a function takes as long as
_COPIES_PER_OPERATION = 200  # entries of an array that are moved in the time of one operation


class Asserted(NamedTuple):
    holds: int
    source: Tree


class Translator:
    """`variable` gives the nodes of one of the model's, and `derivative` that of a node by time."""

    def __init__(
        self,
        flat: Flat,
        graph: Graph,
        variable: Callable[[str], Indices],
        derivative: Callable[[int], int],
        operations: Operations,
    ) -> None:
        self._flat, self.graph, self._variable, self._derivative = flat, graph, variable, derivative
        self._operations = operations
        self.each = self._operations.each
        self.relations: list[tuple[int, Tree]] = []  # that Modelica would stop the solver at
        self.asserted: list[Asserted] = []
        self.has_warnings = False  # assertions of that level, which do not stop a simulation
        self._quiet = 0
        self._reached = graph.constant(1)  # the condition under which the code in hand is run

    def value(self, tree: Tree, names: Names) -> Indices:
        with self._at(tree):
            value = np.asarray(self._value(tree, names))
            self._operations.spend(1 + value.size // _COPIES_PER_OPERATION)
            return value

    def add_assertion(self, source: Tree, names: Names) -> None:
        if (message := self.text(source["message"]) or "").startswith(REFUSED):
            raise self._flat.error(source, message.removeprefix(REFUSED))
        warning = self._flat.tree["enum_literal_ordinals"]["AssertionLevel.warning"]
        if source["level"] and self.graph.value(int(self.value(source["level"], names))) == warning:
            self.has_warnings = True
            return
        self._quiet += 1  # its comparisons switch nothing
        holds = self.value(source["condition"], names)
        self._quiet -= 1
        holds = self.each("logical_or", self.each("logical_not", self._reached), holds)
        self.asserted.append(Asserted(int(holds), source))

    def add_limits(self, declared: Tree, labels: list[str], value: Indices, names: Names) -> None:
        """The language defines the attributes min and max as assertions."""
        span = declared.get("source_span") or declared["span"]
        for key, sign in (("min", -1), ("max", 1)):
            if not declared.get(key):
                continue
            limit = self.value(declared[key], names)
            # A share such as 1 − 0.9 − 0.1 misses its limit by rounding alone.
            size = self.each("maximum", self.each("abs", limit), self.graph.constant(1))
            slack = self.each("multiply", size, self.graph.constant(sign * _ROUNDING))
            loose = self.each("add", limit, slack)
            holds = self.each("less_equal", *((loose, value) if key == "min" else (value, loose)))
            holds = self.each("logical_or", self.each("logical_not", self._reached), holds)
            for label, node in zip(labels, holds.ravel().tolist(), strict=True):
                message = {"Literal": {"value": {"String": f"{label} keeps to its {key}"}}}
                source = {"span": span, "declares": label, "message": message}
                self.asserted.append(Asserted(node, source))

    def text(self, tree: Tree | None) -> str | None:
        """The value of a string that is written out, or of a parameter that is bound to one."""
        match tree:
            case {"Literal": {"value": {"String": str(text)}}}:
                return text
            case {"VarRef": {"name": {"name": name}, "subscripts": []}}:
                is_text = self._flat.tree["variable_type_names"].get(name) == "String"
                return self.text(self._flat.tree["variables"][name]["binding"]) if is_text else None
        return None

    @contextmanager
    def _only_if(self, holds: Indices) -> Iterator[None]:
        before = self._reached
        self._reached = int(self.each("logical_and", before, holds))
        yield
        self._reached = before

    @contextmanager
    def _at(self, tree: Any) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self._flat.error(tree, str(error)) from None

    def _value(self, tree: Tree, names: Names) -> Indices:
        ((kind, part),) = tree.items()
        match kind:
            case "Literal":
                ((sort, literal),) = part["value"].items()
                if sort != "String":
                    return self._operations.constants(literal)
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
                return self._chain(part, names)
            case "If":
                return self._choice(part["branches"], part["else_branch"], names)
            case "Array":
                # Rumoca has written the entries out in one row, and their shape is lost.
                if _is_repeated(part) and self._flat.sources.iterators(part["elements"][0]) > 1:
                    raise ValueError(
                        "an array with several iterators is not supported; nest them, as in "
                        "{{i*j for i in 1:2} for j in 1:3}"
                    )
                return joined([self.value(each, names) for each in part["elements"]], part["kind"])
            case "Range":
                one = self._operations.constants(1)
                ends = (part.get(key) for key in ("start", "step", "end"))
                return self._operations.range(*(self.value(x, names) if x else one for x in ends))
            case "ArrayComprehension" if not part.get("filter"):
                return self._comprehension(part["expr"], part["indices"], names)
            case "BuiltinCall":
                return self._builtin(part, part["function"].lower(), names)
            case "FunctionCall":
                return self._call(part, names)
        raise ValueError(f"this kind of expression ({kind}) is not supported")

    def _comprehension(self, expression: Tree, indices: list[Tree], names: Names) -> Indices:
        """The last iterator gives the first axis."""
        if not indices:
            return self.value(expression, names)
        inner = self._loop(indices[-1:], names)
        return joined([self._comprehension(expression, indices[:-1], x) for x in inner], "Array")

    def run(self, statements: list[Tree], names: Names) -> Names:
        """The names after the statements. Both sides of an `if` are followed."""
        names = dict(names)
        for statement in statements:
            kind, part = (
                next(iter(statement.items())) if isinstance(statement, dict) else (statement, {})
            )
            if kind == "Assignment":
                with self._at(statement):
                    self._assign(part, names)
            elif kind == "For":
                body = part.get("equations") or part.get("stmts") or []
                names = self._repeat(part["indices"], body, names)
            elif kind == "If":
                names = self._branch(part["cond_blocks"], part["else_block"] or [], names)
            elif kind == "Assert":
                self.add_assertion(part, names)
            elif kind != "Empty":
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
            self._operations.spend(whole.size // _COPIES_PER_OPERATION)
            places = self._index(parts[-1]["subs"], whole, names)
            if value.shape != np.shape(whole[places]):
                raise ValueError("the two sides of the assignment differ in size")
            whole[places] = value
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
        with self._only_if(holds):
            taken = self.run(blocks[0]["stmts"], names)
        with self._only_if(self.each("logical_not", holds)):
            rest = self._branch(blocks[1:], otherwise, names)
        return {
            name: self.each("where", holds, taken[name], rest[name])
            for name in taken
            if name in rest
        }

    def _repeat(self, indices: list[Tree], body: list[Tree], names: Names) -> Names:
        """An iterator hides a variable of its name only inside its loop."""
        if not indices:
            return self.run(body, names)
        label = _label(indices[0])
        outer = {label: names[label]} if label in names else {}
        for inner in list(self._loop(indices[:1], names)):
            names = self._repeat(indices[1:], body, names | {label: inner[label]})
        return {name: each for name, each in names.items() if name != label} | outer

    def _loop(self, indices: list[Tree], names: Names) -> Iterator[Names]:
        """The first iterator is the outermost."""
        if not indices:
            yield names
            return
        if (values := self.value(indices[0]["range"], names)).ndim != 1:
            raise self._flat.error(indices[0], "an iterator should run over a vector")
        for node in values:
            with self._at(indices[0]):
                self._operations.spend(1)
            yield from self._loop(indices[1:], names | {_label(indices[0]): np.array(node)})

    def _index(self, subscripts: list[Tree], whole: Indices, names: Names) -> tuple[Any, ...]:
        if len(subscripts) > whole.ndim:
            raise ValueError(f"there are {len(subscripts)} indices for {whole.ndim} dimension(s)")
        axes = []
        for size, subscript in zip(whole.shape, subscripts, strict=False):
            kind, part = (
                next(iter(subscript.items())) if isinstance(subscript, dict) else ("Colon", {})
            )
            at = np.arange(1, size + 1) if kind == "Colon" else np.array(part.get("value", 0))
            if kind == "Expr":
                if "Boolean" in part["expr"].get("Literal", {}).get("value", ()):
                    raise ValueError("a Boolean index is not supported")
                at = self._operations.integers(self.value(part["expr"], names))
            if at.size and not 1 <= at.min() <= at.max() <= size:
                raise ValueError(f"an index lies outside 1 to {size}")
            axes.append(at - 1)
        checked_shape([at.size for at in axes])
        crossed = iter(np.ix_(*(at for at in axes if at.ndim)))
        return tuple(next(crossed) if at.ndim else int(at) for at in axes)

    def _chain(self, part: Tree, names: Names) -> Indices:
        """A long sum is nested to the left, and that side is followed without recursion."""
        if part["op"] in ("Eq", "Neq"):
            texts = [self.text(part[side]) for side in ("lhs", "rhs")]
            if None not in texts:
                return self._operations.constants((texts[0] == texts[1]) == (part["op"] == "Eq"))
        parts = [part]
        while (inner := parts[-1]["lhs"].get("Binary")) and inner["op"] not in ("Eq", "Neq"):
            parts.append(inner)
        value = self.value(parts[-1]["lhs"], names)
        for each in reversed(parts):
            with self._at(each):
                value = self._binary(each, value, self.value(each["rhs"], names))
        return value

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
        return self._operations.arithmetic(op, a, b)

    def _choice(self, branches: list[list[Tree]], otherwise: Tree, names: Names) -> Indices:
        if not branches:
            return self.value(otherwise, names)
        holds = self.value(branches[0][0], names)
        known = self.graph.value(int(holds))
        if known:
            return self.value(branches[0][1], names)
        with self._only_if(self.each("logical_not", holds)):
            rest = self._choice(branches[1:], otherwise, names)
        if known == 0:
            return rest
        with self._only_if(holds):
            taken = self.value(branches[0][1], names)
        return self.each("where", holds, taken, rest)

    def _builtin(self, part: Tree, name: str, names: Names) -> Indices:
        if name in REDUCTIONS and (terms := self._terms(part, names)) is not None:
            # sum(v for i in 1:n) adds the vectors, and sum({v for i in 1:n}) their entries.
            by_terms = terms.ndim > 1 and "for" in self._flat.sources.arguments(part)
            return self._operations.reduced(name, terms if by_terms else terms.ravel())
        if (
            name == "smooth"
            and self.graph.value(int(self.value(part["args"][0], names))) == DERIVATIVE
        ):
            name = "der"
        quiet = name in ("noevent", "smooth")
        self._quiet += quiet
        args = [self.value(each, names) for each in part["args"]]
        self._quiet -= quiet
        if quiet:
            return args[-1]
        if name == "homotopy":  # Rumoca drops the arguments' names
            return args[self._flat.sources.arguments(part)[0] == "simplified="]
        if name == "der":
            return np.asarray(
                np.vectorize(lambda x: self._derivative(int(x)), otypes=[np.intp])(args[-1])
            )
        return self._operations.builtin(name, args)

    def _terms(self, call: Tree, names: Names) -> Indices | None:
        """Of a reduction whose one argument lists them, or has iterators."""
        ((kind, part),) = call["args"][0].items()
        if len(call["args"]) == 1 and kind == "Array" and part["kind"] == "Array":
            return joined([self.value(each, names) for each in part["elements"]], "Array")
        if len(call["args"]) == 1 and kind == "ArrayComprehension" and not part.get("filter"):
            inner = self._loop(part["indices"], names)
            return joined([self.value(part["expr"], each) for each in inner], "Array")
        return None

    def _call(self, part: Tree, names: Names) -> Indices:
        name, args = part["name"]["name"], [self.value(each, names) for each in part["args"]]
        package, _, last = name.rpartition(".")
        if package == "Modelica.Math" and last in FUNCTIONS:
            return self.each(last, *args)
        function: Mapping[str, Any] = self._flat.tree["functions"].get(name, {})
        has_value = function.get("body") or any(
            x.get("default") for x in function.get("outputs", ())
        )
        if not has_value or function.get("external") or self._quiet > 50:
            raise ValueError(f"{name} is external, recursive or empty, which is not supported")
        # The function is called for each entry of the axes that are beyond those declared.
        ranks = [len(each["effective_type"]["dimensions"]) for each in function["inputs"]]
        extra = [arg.shape[: arg.ndim - rank] for arg, rank in zip(args, ranks, strict=False)]
        if len(shapes := set(extra) - {()}) > 1 or any(
            map(int.__lt__, (x.ndim for x in args), ranks)
        ):
            raise ValueError(f"the sizes of the arguments do not fit {name}")
        shape = shapes.pop() if shapes else ()
        results = [
            self._result(
                function,
                [np.asarray(x[at if own else ()]) for x, own in zip(args, extra, strict=True)],
            )
            for at in np.ndindex(shape)
        ]
        together = joined(results, "Array")
        return together.reshape((*shape, *together.shape[1:]))

    def _result(self, function: Mapping[str, Any], args: list[Indices]) -> Indices:
        self._operations.spend(_OPERATIONS_PER_CALL)
        inner = dict(zip((each["name"] for each in function["inputs"]), args, strict=False))
        self._quiet += 1  # a function causes no events
        variables = (*function["inputs"], *function["outputs"], *function["locals"])
        for each in variables:
            if each["name"] not in inner:
                inner[each["name"]] = self._local(each, inner)
        inner = self.run(function["body"] or [], inner)
        for each in variables:
            value = inner[each["name"]]
            self.add_limits(each, [each["name"]] * value.size, value, inner)
        self._quiet -= 1
        return inner[function["outputs"][0]["name"]]

    def _local(self, declared: Tree, names: Names) -> Indices:
        if declared.get("default"):
            return self.value(declared["default"], names)

        def size(each: Any) -> int:
            if "Expr" in each:
                return int(self._operations.integers(self.value(each["Expr"]["expr"], names)))
            return int(each["Index"]["value"]) if "Index" in each else 0

        shape = [*map(size, declared.get("shape_expr") or [])]
        shape = checked_shape(shape or declared["effective_type"]["dimensions"])
        self._operations.spend(math.prod(shape) // _COPIES_PER_OPERATION)
        return np.full(shape, self.graph.constant(0))


def _label(index: Tree) -> str:
    return str(index.get("name") or index["ident"])


def _is_repeated(array: Tree) -> bool:
    """Whether its first two elements come from one place in the text."""
    spans = [part.get("span") for each in array["elements"][:2] for part in each.values()]
    return (
        len(spans) == 2
        and bool(spans[0])
        and spans[0] == spans[1]
        and "Array" not in array["elements"][0]
    )
