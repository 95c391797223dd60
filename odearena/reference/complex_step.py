"""The model on complex numbers: f(x + iεv) = f(x) + iε f'(x) v, with no rule of differentiation.

That holds for an analytic function, so a comparison or a kink goes by the real part. Whether the
model has a value is the first solve's to say. Here a root just outside its domain is held at the
edge, and what overflows has no imaginary part.
"""

import cmath
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.graph import Graph, Node
from odearena.model.guard import guard_branches
from odearena.model.operations import COMPARISONS, meaning
from odearena.model.printing.array_dialects import NumPyPrinter
from odearena.model.printing.floats import ListsPrinter
from odearena.reference.linearised import Linearised, Point

STEP = 1e-100


def _bounded(function: Callable[..., Any], *args: Any) -> Any:
    """Complex arithmetic makes NaN of an infinity, from which real arithmetic would recover."""
    value = function(*args)
    if (is_finite := np.isfinite(value)).all():
        return value
    return np.where(is_finite, value, function(*map(np.real, args)))


def _within(function: Callable[[Any], Any], lowest: float, highest: float, a: Any) -> Any:
    real = np.real(a)
    edge = function(np.clip(real, lowest, highest))
    return np.where((lowest < real) & (real < highest), function(a), edge)


def _power(a: Any, b: Any) -> Any:
    is_whole = (np.imag(b) == 0) & (np.real(b) % 1 == 0)
    is_negative = (np.real(a) < 0) & is_whole  # its angle of π would swamp the imaginary part
    base = np.where(is_negative, -a, np.where((np.real(a) > 0) | is_whole, a, 0))
    sign = np.where(is_negative & (np.real(b) % 2 == 1), -1, 1)
    value = _bounded(np.power, base, b)
    return np.where(sign < 0, -value, value)


def _extreme(sign: float, a: Any, b: Any) -> Any:
    lead = sign * np.real(a - b)
    return np.where(lead > 0, a, np.where(lead < 0, b, (a + b) / 2))


def _atan2(a: Any, b: Any) -> Any:
    """The angle of the real parts, and the small one from there."""
    y, x = np.real(a), np.real(b)
    return np.atan2(y, x) + np.atan(_bounded(np.divide, x * a - y * b, x * b + y * a))


def _softplus(a: Any) -> Any:
    is_high = np.real(a) > 0
    return np.where(is_high, a, 0) + np.log1p(np.exp(np.where(is_high, -a, a)))


def _on_real_parts(op: str, *args: Any) -> Any:
    return meaning(op)(*map(np.real, args))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op: partial(_on_real_parts, op) for op in (*COMPARISONS, "sign")},
    **{op: partial(_bounded, meaning(op)) for op in ("divide", "exp", "sinh", "cosh")},
    **{op: partial(_within, meaning(op), 5e-324, np.inf) for op in ("log", "log10")},
    **{op: partial(_within, meaning(op), -1, 1) for op in ("asin", "acos")},
    "sqrt": partial(_within, np.sqrt, 0, np.inf),
    "power": _power,
    "abs": lambda a: a * np.sign(np.real(a)),
    "maximum": partial(_extreme, 1),
    "minimum": partial(_extreme, -1),
    "atan2": _atan2,
    "erf": special.erf,
    "expit": lambda a: np.exp(-_softplus(-a)),
    "softplus": _softplus,
}
_ARITHMETIC = {op: partial(_bounded, meaning(op)) for op in ("add", "subtract", "multiply")}
# On single numbers: the plain operation, and where it can be trusted.
_PLAIN = {
    **{op: (f"math.{op}(a)", "a.real > 0") for op in ("sqrt", "log", "log10")},
    **{op: (f"math.{op}(a)", "-1 < a.real < 1") for op in ("asin", "acos")},
    **{op: (f"math.{op}(a)", "-660 < a.real < 660") for op in ("sinh", "cosh")},
    "exp": ("math.exp(a)", "a.real < 660"),
    "divide": ("a / b", "1e-140 < abs(b) < 1e290"),
    "power": ("a ** b", "a.real > 0"),
    "less": ("a.real < b.real", "True"),
    "less_equal": ("a.real <= b.real", "True"),
    "equal": ("a.real == b.real", "True"),
    "not_equal": ("a.real != b.real", "True"),
}


def _is_product(graph: Graph, node: Node) -> bool:
    return node.op == "power" and graph.value(node.args[1]) in (2, 3, 4)


def _careful_call(node: Node) -> str:
    """The spelling that calls this module's own function for the node's operation."""
    arguments = ", ".join("abc"[: len(node.args)])
    return f"careful_{node.op}({arguments})"


class _Arrays(NumPyPrinter):
    operations = _OPERATIONS

    def global_names(self) -> dict[str, object]:
        careful = {f"careful_{op}": function for op, function in self.operations.items()}
        return super().global_names() | careful

    def spelling(self, node: Node) -> str:
        return _careful_call(node) if node.op in self.operations else super().spelling(node)


class _Careful(_Arrays):
    """Slower, and right where an infinity comes and goes."""

    operations = _OPERATIONS | _ARITHMETIC


class _Numbers(ListsPrinter):
    """y is an array, and u and p are lists. It gives a list, and its `math` is `cmath`."""

    def global_names(self) -> dict[str, object]:
        careful = {f"careful_{op}": partial(_as_number, f) for op, f in _OPERATIONS.items()}
        return {"math": cmath, **careful}

    def fallback(self) -> str:
        return "[math.nan]"

    def spelling(self, node: Node) -> str:
        if node.op not in _OPERATIONS or _is_product(self.graph, node):
            return super().spelling(node)
        if node.op not in _PLAIN:
            return _careful_call(node)
        plain, is_trusted = _PLAIN[node.op]
        return f"{plain} if {is_trusted} else {_careful_call(node)}"


def _as_number(function: Callable[..., Any], *args: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(function(*map(np.asarray, args))).item()


class ComplexModel:
    def __init__(self, rate: Linearised) -> None:
        graph, roots = rate.graph, guard_branches(rate.graph, rate.roots)
        self._careful, self._has_arrays = (
            _Careful(graph, rate.signature).compile(roots),
            rate.has_arrays,
        )
        fast = (
            _Arrays(graph, rate.signature)
            if rate.has_arrays
            else _Numbers(graph, rate.signature, self._careful)
        )
        self._fast = fast.compile(roots)
        self._parts: dict[Linearised, Function] = {}

    def rate(self, u: Array, p: Any) -> Function:
        """A function of t and y, at one point. Where it is singular, it gives 0."""
        fast, total = self._fast, np.sum if self._has_arrays else sum
        own_u, own_p = (u, p) if self._has_arrays else (u.tolist(), p.tolist())

        def rate(t: float, y: Any) -> Any:
            if not cmath.isfinite(total(found := fast(t, y, own_u, own_p))):
                found = np.nan_to_num(self._careful(t, y, u, p), posinf=0, neginf=0)
            return np.array(found, complex)

        return rate

    def values(self, part: Linearised, at: Point) -> Any:
        if part not in self._parts:
            leading = set(part.signature.split(", ")) - {"p"}
            dialect = _Careful(part.graph, part.signature, leading=leading)
            self._parts[part] = dialect.compile(guard_branches(part.graph, part.roots))
        return self._parts[part](*at).astype(complex)
