"""Part of a graph as a function that people can read, in the names that the problem gave."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Indices, slice_of
from odearena.model.graph import VARIABLES, Graph, Node, Shape
from odearena.model.operations import COMPARISONS
from odearena.programs.export.literals import literal
from odearena.programs.export.names import Names

OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "logical_and": "{} & {}",
    "logical_or": "{} | {}",
}
# On single numbers, where `xp` is `math`.
SCALAR_SPELLINGS = {
    "abs": "abs({0})",
    "power": "xp.pow({0}, {1})",
    "sign": "1.0 if {0} > 0 else -1.0 if {0} < 0 else {0}",
    "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
    "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",
    "where": "{1} if {0} else {2}",
    "logical_not": "not {0}",
    "chain": "{0} * {1} if {0} and {1} else 0.0",
    "expit": "xp.exp(min({0}, 0.0)) / (1 + xp.exp(-abs({0})))",
    "softplus": "max({0}, 0.0) + xp.log1p(xp.exp(-abs({0})))",
}
# Each from the package's top.
ACTIVATION_NAMES = {
    "jax": {"erf": "jax.lax.erf", "expit": "jax.nn.sigmoid", "softplus": "jax.nn.softplus"},
    "torch": {
        "erf": "torch.erf",
        "expit": "torch.sigmoid",
        "softplus": "torch.nn.functional.softplus",
    },
}
CASADI_NAMES = {
    "abs": "fabs",
    "minimum": "fmin",
    "maximum": "fmax",
    "where": "if_else",
    "logical_and": "logic_and",
    "logical_or": "logic_or",
    "logical_not": "logic_not",
}
LOOSEST, _COMPARISON, _OR, _AND, _SUM, PRODUCT, _SIGN, _POWER, ATOM = range(9)
_BINDING = {
    **dict.fromkeys(COMPARISONS, _COMPARISON),
    "logical_or": _OR,
    "logical_and": _AND,
    "add": _SUM,
    "subtract": _SUM,
    "multiply": PRODUCT,
    "divide": PRODUCT,
}
_ACTIVATIONS = {
    "jnp": ACTIVATION_NAMES["jax"],
    "torch": ACTIVATION_NAMES["torch"],
    "np": {op: f"scipy.special.{op}" for op in ACTIVATION_NAMES["jax"]},
}
_LONGEST, _MOST_UNPACKED = 64, 12  # characters of an expression without a name; entries


def repeated_axes(positions: Indices) -> list[bool]:
    return [n > 1 and not np.diff(positions, axis=k).any() for k, n in enumerate(positions.shape)]


class Code(NamedTuple):
    text: str
    binding: int = ATOM

    def at_least(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


class Writer:
    """For a library that spells things as NumPy does: `xp` is "np", "jnp" or "torch".

    The variables in `leading` may have leading axes, and the result has those of the first.
    With `parts`, p is a tuple of those nodes' values.
    """

    def __init__(
        self,
        graph: Graph,
        names: Names,
        xp: str,
        leading: Sequence[str] = (),
        parts: Sequence[int] = (),
    ) -> None:
        self.graph, self.names, self.xp, self.leading, self.parts = graph, names, xp, leading, parts
        self.lines: list[str] = []
        self.found: dict[int, Code] = {}
        self.uses: dict[int, set[str]] = {}

    def function(self, head: str, roots: Sequence[int], *, as_tuple: bool = False) -> str:
        """It returns a vector of the roots, which are single numbers or one array."""
        graph, needed = self.graph, self.graph.needed(roots)
        counts = Counter([*roots, *(arg for node in needed for arg in graph.nodes[node].args)])
        for node in needed:
            op, args, *_ = graph.nodes[node]
            self.uses[node] = {op}.intersection(VARIABLES).union(*(self.uses[a] for a in args))
        self.unpack(needed)
        for node in (each for each in needed if each not in self.found):
            each, is_users = graph.nodes[node], node in self.names.users
            code = self.found[node] = self.expression(node)
            is_long = len(code.text) > _LONGEST or (counts[node] > 1 and each.args)
            if (is_users or is_long) and each.op != "constant" and not as_tuple:
                self.variable(
                    node, even_if_plain=self.names.users.get(node, code.text) != code.text
                )
        if as_tuple:
            entries = self.listed([self.found[root].text for root in roots])[1:-1]
            result = f"({entries}{',' * (len(roots) == 1 and entries[-1] != ' ')})"
        elif graph.shape(roots[0]):
            result = self.spread(roots[0])
        else:
            result = self.vector(roots)
        return "\n    ".join([f"def {head}:", *self.enclosed([*self.lines, f"return {result}"])])

    def enclosed(self, lines: list[str]) -> list[str]:
        return lines

    def variable(self, node: int, *, even_if_plain: bool = False) -> str:
        """For what is used twice, or asked for its shape."""
        text = self.found[node].text
        if even_if_plain or not (text.isidentifier() or self.graph.value(node) is not None):
            self.lines.append(f"{self.names.of(node)} = {text}")
            self.found[node] = Code(self.names.of(node))
        return self.found[node].at_least(ATOM)

    def unpack(self, needed: Collection[int]) -> None:
        graph = self.graph
        if self.parts:
            self.assign([self.names.of(node) for node in self.parts], "p")
            self.found |= {node: Code(self.names.of(node)) for node in self.parts}
        for vector in ("y", "u", "p")[: 2 if self.parts else 3]:
            own = {int(graph.nodes[k].value): k for k in needed if graph.nodes[k].op == vector}
            leaves = [k for k in needed if graph.nodes[k].op == vector]
            is_short = graph.length(vector) <= _MOST_UNPACKED and not any(map(graph.shape, leaves))
            if own and is_short and (entries := self.entries_of(vector)):
                named = {at: self.names.of(node, f"{vector}{at}") for at, node in own.items()}
                self.assign([named.get(at, "_") for at in range(graph.length(vector))], entries)
                self.found |= {node: Code(named[at]) for at, node in own.items()}

    def entries_of(self, vector: str) -> str | None:
        if vector not in self.leading:
            return vector
        return f"{vector}.unbind(-1)" if self.xp == "torch" else None

    def assign(self, names: list[str], value: str) -> None:
        self.lines.append(f"{', '.join(names) if names[1:] else f'({names[0]},)'} = {value}")

    def leads(self, node: int) -> bool:
        return not self.uses[node].isdisjoint(self.leading)

    def expression(self, node: int) -> Code:
        op, args, value, shape, entries = each = self.graph.nodes[node]
        match op:
            case "constant":
                return Code(literal(value), _SIGN if np.signbit(value) else ATOM)
            case "array":
                return Code(self.array(np.reshape(entries, shape)))
            case "t":  # SciPy gives a float, which cannot be reshaped
                return Code("np.asarray(t)" if self.xp == "np" else "t")
            case "take":
                source = self.variable(args[0]) if self.leads(node) else self.atom(args[0])
                return self.take(
                    source, self.graph.shape(args[0]), each.positions, self.leads(node)
                )
            case "sum" | "matmul" | "concatenate":
                return self.structural(each)
        if op in VARIABLES:
            return self.take(op, (self.graph.length(op),), each.positions, op in self.leading)
        return self.elementwise(each)

    def atom(self, node: int) -> str:
        return self.found[node].at_least(ATOM)

    def array(self, values: np.ndarray) -> str:
        if values.dtype.kind == "i" and values.size <= _MOST_UNPACKED:
            return literal(values, self.xp)
        return self.names.constant(values)

    def take(self, source: str, shape: Shape, positions: Indices, leads: bool) -> Code:
        """A `source` that `leads` is a variable."""
        lead = (f"*{source}.shape[:{-len(shape)}], " if shape else f"*{source}.shape, ") * leads
        dots, wanted = "..., " * leads, positions.shape

        def sizes(shape: Shape) -> str:
            return f"({lead}{', '.join(map(str, shape))}{',' * (len(shape) == 1 and not leads)})"

        if any(repeats := repeated_axes(positions)):
            once = positions[tuple(slice(1 if each else None) for each in repeats)]
            inner = self.take(source, shape, once, leads).text
            return Code(f"{self.xp}.broadcast_to({inner}, {sizes(wanted)})")
        if len(shape) == 2 and np.array_equal(
            positions, np.arange(np.prod(shape)).reshape(shape).T
        ):
            return Code(f"{source}.mT")
        if not shape:
            return Code(f"{source}[...{', None' * len(wanted)}]")
        picked, size = slice_of(positions.ravel()), int(np.prod(shape))
        if picked and wanted and positions.size == size:
            return Code(source if shape == wanted else f"{source}.reshape({sizes(wanted)})")
        flat = source if len(shape) == 1 else f"{source}.reshape({sizes((size,))})"
        if not wanted:
            return Code(f"{flat}[{dots}{positions}]")
        text = f"{flat}[{dots}{self.index(positions.ravel())}]"
        return Code(text if len(wanted) == 1 else f"{text}.reshape({sizes(wanted)})")

    def index(self, flat: Indices) -> str:
        if picked := slice_of(flat):
            return f"{picked.start}:{picked.stop}:{picked.step}".removesuffix(":1")
        return self.array(flat)

    def structural(self, node: Node) -> Code:
        if node.op == "sum":
            return Code(f"{self.atom(node.args[0])}.sum(-1)")
        if node.op == "concatenate":
            sources = [self.graph.nodes[arg] for arg in node.args]
            if all(
                e.op == "take" and e.size == 1 == self.graph.nodes[e.args[0]].size for e in sources
            ):
                numbers = [each.args[0] for each in sources]
                if not any(map(self.graph.shape, numbers)):
                    return Code(self.vector(numbers, leads=any(map(self.leads, numbers))))
            spell = self.spread if any(map(self.leads, node.args)) else lambda k: self.found[k].text
            return Code(f"{self.xp}.concatenate([{', '.join(map(spell, node.args))}], axis=-1)")
        (a, b), (left, right) = map(self.atom, node.args), map(self.graph.shape, node.args)
        if not self.leads(node.args[1]) or len(left) == len(right) == 2:
            return Code(f"{a} @ {b}", PRODUCT)
        if len(left) == len(right):
            return Code(f"({a} * {b}).sum(-1)")
        if len(left) == 1:
            return Code(f"({a}[..., None, :] @ {b})[..., 0, :]")
        if self.leads(node.args[0]):
            return Code(f"({a} @ {b}[..., None])[..., 0]")
        return Code(f"{b} @ {a}.T", PRODUCT)

    def operands(self, node: Node) -> list[Code]:
        """A number with leading axes gets further ones, so as to broadcast against an array."""
        return [
            Code(f"{self.atom(arg)}[...{', None' * len(node.shape)}]")
            if node.shape and self.leads(arg) and not self.graph.shape(arg)
            else self.found[arg]
            for arg in node.args
        ]

    def elementwise(self, node: Node) -> Code:
        first, *_, last = [*(operands := self.operands(node)), operands[-1]]
        if binding := _BINDING.get(node.op):
            sides = first.at_least(binding + (node.op in COMPARISONS)), last.at_least(binding + 1)
            return Code(OPERATORS[node.op].format(*sides), binding)
        if node.op == "negative":
            return Code(f"-{first.at_least(_POWER)}", _SIGN)
        exponent = self.graph.value(node.args[-1])
        if (
            node.op == "power"
            and exponent is not None
            and exponent.is_integer()
            and abs(exponent) < 100
        ):
            return Code(f"{first.at_least(ATOM)} ** {int(exponent)}", _POWER)
        return self.call(node, operands)

    def call(self, node: Node, operands: list[Code]) -> Code:
        if node.op == "power":
            return Code(" ** ".join(each.at_least(ATOM) for each in operands), _POWER)
        texts = [
            self.tensor(arg, each.text) if node.op != "where" else each.text
            for arg, each in zip(node.args, operands, strict=True)
        ]
        name = _ACTIVATIONS[self.xp].get(node.op, f"{self.xp}.{node.op}")
        return Code(f"{name}({', '.join(texts)})")

    def tensor(self, node: int, text: str) -> str:
        """Torch's functions refuse a plain float."""
        is_float = self.xp == "torch" and self.graph.value(node) is not None
        return f"torch.tensor({text})" if is_float else text

    def spread(self, node: int) -> str:
        """With the result's leading axes."""
        text, shape = self.found[node].text, self.graph.shape(node)
        if not self.leading or self.leading[0] in self.uses[node]:
            return text
        lead = f"{self.leading[0]}.shape[:-1]"
        sizes = f"(*{lead}, {shape[0]})" if shape else lead
        return f"{self.xp}.broadcast_to({self.tensor(node, text)}, {sizes})"

    def vector(self, numbers: Sequence[int], *, leads: bool = True) -> str:
        if leads and self.leading:
            return f"{self.xp}.stack({self.listed([*map(self.spread, numbers)])}, axis=-1)"
        entries = self.listed([self.tensor(node, self.found[node].text) for node in numbers])
        return f"{'torch.stack' if self.xp == 'torch' else f'{self.xp}.array'}({entries})"

    def listed(self, entries: list[str]) -> str:
        if len(short := ", ".join(entries)) <= _LONGEST:
            return f"[{short}]"
        return "[\n" + "".join(f"        {entry},\n" for entry in entries) + "    ]"
