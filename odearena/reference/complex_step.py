"""The model on complex numbers: f(x + iεv) = f(x) + iε f'(x) v, with no rule of differentiation.

That holds for an analytic function, so a comparison or a kink goes by the real part. Whether the
model has a value is the first solve's to say. Here a root just outside its domain is held at the
edge, and what overflows has no imaginary part.
"""

import cmath
import math
from collections.abc import Callable
from functools import cached_property, lru_cache, partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.graph import Graph, Node
from odearena.model.guard import guard_branches
from odearena.model.machine_code import MachineCode, is_worth_compiling
from odearena.model.operations import COMPARISONS, meaning
from odearena.model.printing.array_dialects import NumPyPrinter
from odearena.model.printing.floats import ListsPrinter
from odearena.reference.complex_parts import in_parts
from odearena.reference.linearised import Linearised, Point

STEP = 1e-100

ComplexArray = NDArray[np.complex128]
# It takes t and a complex state, and gives its rate. Both are viewed as twice as many real numbers.
RealRate = Callable[[float, Array], Array]


def _bounded(function: Callable[..., Any], *args: Any) -> Any:
    """Applies the function, to the real parts alone where its value is not finite.

    Complex arithmetic makes NaN of an infinity, from which real arithmetic would recover.
    """
    value = function(*args)
    is_finite = np.isfinite(value)
    if is_finite.all():
        return value
    return np.where(is_finite, value, function(*map(np.real, args)))


def _within(function: Callable[[Any], Any], lowest: float, highest: float, a: Any) -> Any:
    """Applies the function inside its domain, and holds it at the value of the edge outside."""
    real = np.real(a)
    at_edge = function(np.clip(real, lowest, highest))
    return np.where((lowest < real) & (real < highest), function(a), at_edge)


def _power(a: Any, b: Any) -> Any:
    """Returns a ** b. A negative base counts as 0, unless the exponent is a whole number."""
    is_whole = (np.imag(b) == 0) & (np.real(b) % 1 == 0)
    is_negative = (np.real(a) < 0) & is_whole  # its angle of π would swamp the imaginary part
    base = np.where(is_negative, -a, np.where((np.real(a) > 0) | is_whole, a, 0))
    is_odd = np.real(b) % 2 == 1
    value = _bounded(np.power, base, b)
    return np.where(is_negative & is_odd, -value, value)


def _extreme(sign: float, a: Any, b: Any) -> Any:
    """Returns the maximum for a sign of 1 and the minimum for −1. A tie is shared evenly."""
    lead = sign * np.real(a - b)
    return np.where(lead > 0, a, np.where(lead < 0, b, (a + b) / 2))


def _atan2(a: Any, b: Any) -> Any:
    """Returns the angle of the real parts, plus the small complex angle from there to (b, a)."""
    y = np.real(a)
    x = np.real(b)
    return np.atan2(y, x) + np.atan(_bounded(np.divide, x * a - y * b, x * b + y * a))


def _softplus(a: Any) -> Any:
    """Returns log(1 + exp(a)), in a form that does not overflow."""
    is_high = np.real(a) > 0
    return np.where(is_high, a, 0) + np.log1p(np.exp(np.where(is_high, -a, a)))


def _on_real_parts(op: str, *args: Any) -> Any:
    return meaning(op)(*map(np.real, args))


# This table is apart from the model's, so that a mistake in either shows as a disagreement. An
# operation that it lacks is analytic as NumPy has it.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op: partial(_on_real_parts, op) for op in (*COMPARISONS, "sign", "floor")},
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
# For single numbers, these are the code of the plain operation and of when it can be trusted.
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
    """Tells whether the node is a small whole power, which is written as a product."""
    return node.op == "power" and graph.value(node.args[1]) in (2, 3, 4)


def _careful_call(node: Node) -> str:
    """Returns the spelling that calls this module's own function for the node's operation."""
    arguments = ", ".join("abc"[: len(node.args)])
    return f"careful_{node.op}({arguments})"


class _Arrays(NumPyPrinter):
    """Writes code for complex arrays."""

    operations = _OPERATIONS

    def global_names(self) -> dict[str, object]:
        careful = {f"careful_{op}": function for op, function in self.operations.items()}
        return super().global_names() | careful

    def spelling(self, node: Node) -> str:
        return _careful_call(node) if node.op in self.operations else super().spelling(node)


class _Careful(_Arrays):
    """Writes code that is slower, but stays right where an infinity comes and goes."""

    operations = _OPERATIONS | _ARITHMETIC


class _Numbers(ListsPrinter):
    """Writes code for single complex numbers, in which `math` is `cmath`.

    The code takes y and u as arrays and p as a list, and returns a list.
    """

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
    """Evaluates the rate, and any other part of the model, at complex states and parameters."""

    def __init__(self, rate: Linearised) -> None:
        self._rate = rate
        self._parts: dict[Linearised, Function] = {}

    @cached_property
    def _guarded_roots(self) -> list[int]:
        return guard_branches(self._rate.graph, self._rate.roots)

    @cached_property
    def _careful(self) -> Function:
        return _Careful(self._rate.graph, self._rate.signature).compile(self._guarded_roots)

    @cached_property
    def _in_python(self) -> Function:
        rate = self._rate
        if rate.has_arrays:
            return _Arrays(rate.graph, rate.signature).compile(self._guarded_roots)
        return _Numbers(rate.graph, rate.signature, self._careful).compile(self._guarded_roots)

    @cached_property
    def _compiled(self) -> MachineCode | None:
        """This gives the rate's parts and then their sum, which shows whether all are finite."""
        rate = self._rate
        if not is_worth_compiling(rate.graph, rate.roots, at_one_point=True):
            return None
        parts = in_parts(rate.graph, rate.roots)
        if parts is None:
            return None
        graph, roots = parts
        total = reduce(partial(graph.apply, "add"), roots)
        return MachineCode(graph, [*roots, total], rate.signature)

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def rate(self, u: Array, p: ComplexArray) -> RealRate:
        """Returns the rate at one point, which is 0 where it is singular.

        The function reads u anew at each call, so the caller may change it in place.
        """

        def carefully(t: float, z: Array) -> Array:
            values = np.nan_to_num(self._careful(t, z.view(complex), u, p), posinf=0, neginf=0)
            return np.array(values, complex).view(float)

        if self._compiled:
            return _with_fallback(self._compiled, u, p, carefully)
        fast = self._in_python
        total = np.sum if self._rate.has_arrays else sum
        fast_p = p if self._rate.has_arrays else p.tolist()

        def rate(t: float, z: Array) -> Array:
            values = fast(t, z.view(complex), u, fast_p)
            if cmath.isfinite(total(values)):
                return np.array(values, complex).view(float)
            return carefully(t, z)

        return rate

    def values(self, part: Linearised, at: Point) -> ComplexArray:
        """Evaluates a part of the model at many points."""
        if part not in self._parts:
            leading = set(part.signature.split(", ")) - {"p"}
            printer = _Careful(part.graph, part.signature, leading=leading)
            self._parts[part] = printer.compile(guard_branches(part.graph, part.roots))
        values: ComplexArray = self._parts[part](*at).astype(complex)
        return values


def _with_fallback(code: MachineCode, u: Array, p: ComplexArray, carefully: RealRate) -> RealRate:
    """Returns the compiled rate, which turns to the careful one where it is not finite."""
    time = np.empty(1)
    state = np.empty(code.size - 1)
    out = np.empty(code.size)
    values = out[:-1]
    evaluate = code.bound(out, time, state, u, p.view(float))
    # A single number is got and set far sooner through these than through NumPy.
    time_entries: Any = time.data
    out_entries = out.data

    def rate(t: float, z: Array) -> Array:
        time_entries[0] = t
        state[:] = z
        evaluate()
        return values.copy() if math.isfinite(out_entries[-1]) else carefully(t, z)

    return rate


@lru_cache(maxsize=4)
def complex_model_of(rate: Linearised) -> ComplexModel:
    """Returns the complex model with that rate. The last few are kept, with their code."""
    return ComplexModel(rate)
