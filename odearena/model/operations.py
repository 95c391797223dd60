"""The table of elementwise operations: what each means, its slopes, its spellings and its facts.

Everything that depends on which operation a node has reads it from here. Only the reference's
second solve, in reference/complex_step.py, keeps rules of its own, so that it stays independent.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Protocol

import numpy as np
from scipy import special

from odearena.base.errors import UnsupportedError
from odearena.model.array_ops import chain
from odearena.model.terms import Term, call

Dialect = Literal["numpy", "jax", "torch", "floats", "numba", "casadi", "diffsl"]
# How an argument can make a brief feature. model/features.py explains the scale of each kind.
Scale = Literal["exp", "tanh", "atan", "sin", "pole"]
# An expression of SymPy's, which has no type annotations.
Symbolic = Any

_MODULE_ALIASES: dict[Dialect, str] = {
    "numpy": "np",
    "jax": "jnp",
    "torch": "torch",
    "floats": "math",
    "casadi": "ca",
}


class Symbols(Protocol):
    """What a rule for SymPy builds its expression with."""

    def call(self, function: str, *args: Symbolic) -> Symbolic:
        """Applies SymPy's function of that name."""

    def side(self, surface: Symbolic) -> Symbolic:
        """The symbol that stands for the sign of the surface, which is −1, 0 or 1."""

    def where(self, condition: Symbolic, a: Symbolic, b: Symbolic) -> Symbolic:
        """A branch, which is a if the condition is 1 and b if it is 0."""


@dataclass(frozen=True)
class Operation:
    """One elementwise operation of the graph.

    Attributes:
        name: The `op` of its nodes. It is part of a problem's digest, so it must never change.
        meaning: The function on NumPy arrays that defines it.
        arity: The number of its arguments.
        slopes: Given the result and the arguments, the result's derivative by each argument.
            It is None where the result is piecewise constant.
        operator: Its spelling in every dialect that has no other. A spelling is a Python
            expression in the arguments a, b and c. Without any, a dialect calls its library's
            function of the same name, such as `jnp.sin(a)` or `math.sin(a)`.
        numpy, jax, torch, floats, casadi: Its spelling in that dialect.
        numba: Its spelling for Numba, if that is not the one for floats.
        diffsl: Its spelling in diffsol's language, or None if that has none. There a condition is
            1 or 0, heaviside(0) is 1, and piecewise(c, x, y) is x if c ≥ 0, and else y. A bound
            has the term 0 * a, or LLVM would move the choice past the function that it protects.
        sympy: Given `Symbols` and the arguments, its expression. By default it is SymPy's
            function of the same name.
        is_function: Whether problem files call it by this name, as do the libraries and
            languages whose models are read.
        is_condition: Whether its result is true or false.
        is_comparison: Whether it is a condition on two numbers.
        is_exact: Whether it adds no rounding error.
        is_regular: Whether it is certain to be finite for all moderate arguments.
        is_steep: Whether it can be infinite, or have an infinite slope, at a finite argument.
        clips: Whether its result can stay at exactly 0, where a root of it has no finite slope.
        risky: The arguments that can make it or its slope infinite or undefined. In a branch that
            is not taken they are replaced by 0.5, which must therefore be harmless.
        switch: Whether its value jumps or only its slope does, if either.
        scales: Given the arguments, the quantities that decide how fast it can change, each with
            its kind. A step that lets none of them travel far cannot miss a pulse.
    """

    name: str
    meaning: Callable[..., Any]
    arity: int = 1
    _: KW_ONLY
    slopes: Callable[..., Sequence[Term | float]] | None
    operator: str = ""
    numpy: str = ""
    jax: str = ""
    torch: str = ""
    floats: str = ""
    numba: str = ""
    casadi: str = ""
    diffsl: str | None = ""
    sympy: Callable[..., Symbolic] | None = None
    is_function: bool = False
    is_condition: bool = False
    is_comparison: bool = False
    is_exact: bool = False
    is_regular: bool = False
    is_steep: bool = False
    clips: bool = False
    risky: tuple[int, ...] = ()
    switch: Literal["jump", "kink"] | None = None
    scales: Callable[..., Sequence[tuple[Scale, Term]]] | None = None

    def spelling(self, dialect: Dialect) -> str:
        """The Python expression that computes it from a, b and c in that dialect."""
        if dialect == "numba":
            return self.numba or self.spelling("floats")
        spelling: str = getattr(self, dialect) or self.operator
        if spelling:
            return spelling
        arguments = ", ".join("abc"[: self.arity])
        module = f"{_MODULE_ALIASES[dialect]}." if dialect in _MODULE_ALIASES else ""
        return f"{module}{self.name}({arguments})"


def _power_slopes(result: Term, a: Term, b: Term) -> list[Term]:
    lowered = a ** (b - 1)
    return [call("chain", b, lowered), call("chain", result, call("log", a))]


def _atan2_slopes(result: Term, a: Term, b: Term) -> list[Term]:
    radius_squared = a * a + b * b
    return [b / radius_squared, -(a / radius_squared)]


def _maximum_slopes(result: Term, a: Term, b: Term) -> list[Term]:
    """A tie is shared evenly, as a central difference has it."""
    lead = 0.5 * call("sign", a - b)
    return [0.5 + lead, 0.5 - lead]


def _blend(lead: Symbolic, a: Symbolic, b: Symbolic) -> Symbolic:
    """It is a where `lead` is 1, b where it is −1, and their mean where it is 0."""
    return (1 + lead) / 2 * a + (1 - lead) / 2 * b


def _no_floor(symbols: Symbols, a: Symbolic) -> Symbolic:
    """A switch in SymPy's equations has one surface, and this has one at each whole number."""
    raise UnsupportedError("the model rounds a value or takes a remainder")


def _comparison(
    name: str,
    operator: str,
    diffsl: str,
    of_side: Callable[[Symbolic], Symbolic],
    switch: Literal["jump"] | None = None,
) -> Operation:
    """`of_side` is the polynomial in the sign of a − b that is 1 where it holds, and else 0."""
    return Operation(
        name,
        getattr(np, name),
        2,
        slopes=None,
        operator=operator,
        diffsl=diffsl,
        sympy=lambda symbols, a, b: of_side(symbols.side(a - b)),
        is_condition=True,
        is_comparison=True,
        switch=switch,
    )


_ARITHMETIC = [
    Operation(
        "add",
        np.add,
        2,
        slopes=lambda result, a, b: [1, 1],
        operator="a + b",
        sympy=lambda symbols, a, b: a + b,
        is_regular=True,
    ),
    Operation(
        "subtract",
        np.subtract,
        2,
        slopes=lambda result, a, b: [1, -1],
        operator="a - b",
        sympy=lambda symbols, a, b: a - b,
        is_regular=True,
    ),
    Operation(
        "negative",
        np.negative,
        slopes=lambda result, a: [-1],
        operator="-a",
        sympy=lambda symbols, a: -a,
        is_exact=True,
        is_regular=True,
    ),
    Operation(
        "multiply",
        np.multiply,
        2,
        slopes=lambda result, a, b: [b, a],
        operator="a * b",
        sympy=lambda symbols, a, b: a * b,
        is_regular=True,
    ),
    # The product in our own derivatives. A library with its own chain rule just multiplies.
    Operation(
        "chain",
        chain,
        2,
        slopes=lambda result, a, b: [b, a],
        operator="a * b",
        numpy="chain(a, b)",
        floats="a * b if a and b else 0.0",
        sympy=lambda symbols, a, b: a * b,
    ),
    # The scales of a quotient and of a power depend on which argument varies: see features.py.
    Operation(
        "divide",
        np.divide,
        2,
        slopes=lambda result, a, b: [1 / b, -(result / b)],
        operator="a / b",
        sympy=lambda symbols, a, b: a / b,
        is_steep=True,
        risky=(1,),
    ),
    Operation(
        "power",
        np.power,
        2,
        slopes=_power_slopes,
        torch="a ** b",
        floats="math.pow(a, b)",  # since ** would make a complex number of a negative base
        diffsl="pow(a, b)",
        sympy=lambda symbols, a, b: a**b,
        is_steep=True,
        risky=(0, 1),
    ),
]

_SMOOTH_FUNCTIONS = [
    Operation(
        "sin",
        np.sin,
        slopes=lambda result, a: [call("cos", a)],
        is_function=True,
        is_regular=True,
        scales=lambda a: [("sin", a)],
    ),
    Operation(
        "cos",
        np.cos,
        slopes=lambda result, a: [-call("sin", a)],
        is_function=True,
        is_regular=True,
        scales=lambda a: [("sin", a)],
    ),
    Operation(
        "tan",
        np.tan,
        slopes=lambda result, a: [1 + result * result],
        diffsl="sin(a) / cos(a)",  # since its own tan has no derivative, and ends the process
        is_function=True,
        scales=lambda a: [("sin", a), ("pole", call("cos", a))],
    ),
    Operation(
        "asin",
        np.asin,
        slopes=lambda result, a: [1 / call("sqrt", 1 - a * a)],
        diffsl=None,
        is_function=True,
        is_steep=True,
        risky=(0,),
        scales=lambda a: [("pole", 1 - call("abs", a))],
    ),
    Operation(
        "acos",
        np.acos,
        slopes=lambda result, a: [-1 / call("sqrt", 1 - a * a)],
        diffsl=None,
        is_function=True,
        is_steep=True,
        risky=(0,),
        scales=lambda a: [("pole", 1 - call("abs", a))],
    ),
    Operation(
        "atan",
        np.atan,
        slopes=lambda result, a: [1 / (1 + a * a)],
        diffsl=None,
        is_function=True,
        scales=lambda a: [("atan", a)],
    ),
    Operation(
        "sinh",
        np.sinh,
        slopes=lambda result, a: [call("cosh", a)],
        is_function=True,
        risky=(0,),
        scales=lambda a: [("exp", a)],
    ),
    Operation(
        "cosh",
        np.cosh,
        slopes=lambda result, a: [call("sinh", a)],
        is_function=True,
        risky=(0,),
        scales=lambda a: [("exp", a)],
    ),
    Operation(
        "tanh",
        np.tanh,
        slopes=lambda result, a: [1 - result * result],
        # Its own tanh takes two exponentials, and their quotient overflows.
        diffsl="2 * sigmoid(2 * piecewise(-150 - a, 0 * a - 150, a)) - 1",
        is_function=True,
        is_regular=True,
        scales=lambda a: [("tanh", a)],
    ),
    Operation(
        "exp",
        np.exp,
        slopes=lambda result, a: [result],
        is_function=True,
        risky=(0,),
        scales=lambda a: [("exp", a)],
    ),
    Operation(
        "log",
        np.log,
        slopes=lambda result, a: [1 / a],
        is_function=True,
        is_steep=True,
        risky=(0,),
        scales=lambda a: [("pole", a)],
    ),
    Operation(
        "log10",
        np.log10,
        slopes=lambda result, a: [1 / math.log(10) / a],
        sympy=lambda symbols, a: symbols.call("log", a) / math.log(10),
        is_function=True,
        is_steep=True,
        risky=(0,),
        scales=lambda a: [("pole", a)],
    ),
    Operation(
        "sqrt",
        np.sqrt,
        slopes=lambda result, a: [0.5 / result],
        is_function=True,
        is_steep=True,
        risky=(0,),
        scales=lambda a: [("pole", a)],
    ),
]

# Only traced networks have these.
_ACTIVATIONS = [
    Operation(
        "erf",
        special.erf,
        slopes=lambda result, a: [2 / math.sqrt(math.pi) * call("exp", -(a * a))],
        numpy="scipy.special.erf(a)",
        jax="jax.lax.erf(a)",
        diffsl=None,
        scales=lambda a: [("tanh", a)],
    ),
    Operation(
        "expit",
        special.expit,
        slopes=lambda result, a: [result * call("expit", -a)],
        numpy="scipy.special.expit(a)",
        jax="jax.nn.sigmoid(a)",
        torch="torch.sigmoid(a)",
        floats="math.exp(min(a, 0.0)) / (1 + math.exp(-abs(a)))",
        casadi="(1 + ca.tanh(a / 2)) / 2",
        diffsl="sigmoid(piecewise(-300 - a, 0 * a - 300, a))",  # or its slope overflows
        sympy=lambda symbols, a: (1 + symbols.call("tanh", a / 2)) / 2,
        scales=lambda a: [("tanh", a)],
    ),
    Operation(
        "softplus",
        special.softplus,
        slopes=lambda result, a: [call("expit", a)],
        numpy="scipy.special.softplus(a)",
        jax="jax.nn.softplus(a)",
        torch="torch.nn.functional.softplus(a)",
        floats="max(a, 0.0) + math.log1p(math.exp(-abs(a)))",
        casadi="ca.fmax(a, 0) + ca.log1p(ca.exp(-ca.fabs(a)))",
        diffsl="piecewise(a - 36, a, log(1 + exp(piecewise(a - 36, 0 * a, a))))",
        sympy=lambda symbols, a: symbols.call("log", 1 + symbols.call("exp", a)),
        scales=lambda a: [("tanh", a)],
    ),
]

# On floats, `sign`, `minimum` and `maximum` are spelt so that they pass on a NaN, as NumPy does.
_PIECEWISE = [
    Operation(
        "abs",
        np.abs,
        slopes=lambda result, a: [call("sign", a)],
        floats="abs(a)",
        casadi="ca.fabs(a)",
        diffsl="(heaviside(a) - heaviside(-a)) * a",
        sympy=lambda symbols, a: symbols.side(a) * a,
        is_function=True,
        is_exact=True,
        clips=True,
        switch="kink",
    ),
    Operation(
        "sign",
        np.sign,
        slopes=None,
        floats="1.0 if a > 0 else -1.0 if a < 0 else a",
        diffsl="piecewise(a, 1 - heaviside(-a), -a, -1, a)",
        sympy=lambda symbols, a: symbols.side(a),
        is_function=True,
        switch="jump",
    ),
    # The reference continues it for half a unit past a jump, so a step must go less far than that.
    Operation(
        "floor",
        np.floor,
        slopes=None,
        floats="a // 1.0",  # since math.floor passes on no NaN
        diffsl=None,
        sympy=_no_floor,
        switch="jump",
        scales=lambda a: [("sin", 8 * math.pi * a)],
    ),
    Operation(
        "atan2",
        np.atan2,
        2,
        slopes=_atan2_slopes,
        diffsl=None,
        is_function=True,
        is_steep=True,
        risky=(1,),
        switch="jump",
        scales=lambda a, b: [("pole", a * a + b * b)],
    ),
    Operation(
        "minimum",
        np.minimum,
        2,
        slopes=lambda result, a, b: _maximum_slopes(result, a, b)[::-1],
        floats="a if a < b or a != a else b",
        casadi="ca.fmin(a, b)",
        diffsl="piecewise(b - a, piecewise(a - b, (a + b) / 2, a), a - b, b, a + b)",
        sympy=lambda symbols, a, b: _blend(-symbols.side(a - b), a, b),
        is_exact=True,
        clips=True,
        switch="kink",
    ),
    Operation(
        "maximum",
        np.maximum,
        2,
        slopes=_maximum_slopes,
        floats="a if a > b or a != a else b",
        casadi="ca.fmax(a, b)",
        diffsl="piecewise(a - b, piecewise(b - a, (a + b) / 2, a), b - a, b, a + b)",
        sympy=lambda symbols, a, b: _blend(symbols.side(a - b), a, b),
        is_exact=True,
        clips=True,
        switch="kink",
    ),
    # derivative.py selects a branch's tangent, and does not multiply it by these slopes, so that a
    # NaN in the other branch cannot get through.
    Operation(
        "where",
        np.where,
        3,
        slopes=lambda result, a, b, c: [0, call("where", a, 1, 0), call("where", a, 0, 1)],
        floats="b if a else c",
        casadi="ca.if_else(a, b, c)",
        diffsl="piecewise(a - 0.5, b, c)",
        sympy=lambda symbols, a, b, c: symbols.where(a, b, c),
        is_exact=True,
        clips=True,
    ),
]

_CONDITIONS = [
    _comparison(
        "less", "a < b", "1 - heaviside(a - b)", lambda side: side * (side - 1) / 2, switch="jump"
    ),
    _comparison(
        "less_equal",
        "a <= b",
        "heaviside(b - a)",
        lambda side: 1 - side * (side + 1) / 2,
        switch="jump",
    ),
    _comparison("equal", "a == b", "heaviside(-abs(a - b))", lambda side: 1 - side * side),
    _comparison("not_equal", "a != b", "1 - heaviside(-abs(a - b))", lambda side: side * side),
    Operation(
        "logical_and",
        np.logical_and,
        2,
        slopes=None,
        operator="a & b",
        numba="(a != 0) & (b != 0)",  # since its scratch array holds a condition as a float
        casadi="ca.logic_and(a, b)",
        diffsl="a * b",
        sympy=lambda symbols, a, b: a * b,
        is_condition=True,
    ),
    Operation(
        "logical_or",
        np.logical_or,
        2,
        slopes=None,
        operator="a | b",
        numba="(a != 0) | (b != 0)",
        casadi="ca.logic_or(a, b)",
        diffsl="heaviside(a + b - 0.5)",
        sympy=lambda symbols, a, b: 1 - (1 - a) * (1 - b),
        is_condition=True,
    ),
    Operation(
        "logical_not",
        np.logical_not,
        slopes=None,
        floats="not a",
        casadi="ca.logic_not(a)",
        diffsl="1 - a",
        sympy=lambda symbols, a: 1 - a,
        is_condition=True,
    ),
]

OPERATIONS = {
    operation.name: operation
    for operation in (*_ARITHMETIC, *_SMOOTH_FUNCTIONS, *_ACTIVATIONS, *_PIECEWISE, *_CONDITIONS)
}


def names_where(holds: Callable[[Operation], object]) -> tuple[str, ...]:
    """The names of the operations for which a fact holds, in the order of the table."""
    return tuple(name for name, operation in OPERATIONS.items() if holds(operation))


FUNCTIONS = names_where(lambda operation: operation.is_function)
CONDITIONS = names_where(lambda operation: operation.is_condition)
COMPARISONS = names_where(lambda operation: operation.is_comparison)
PIECEWISE_CONSTANT = names_where(lambda operation: operation.slopes is None)


def meaning(op: str) -> Callable[..., Any]:
    """The function on NumPy arrays that defines the operation of that name, or "matmul"."""
    return np.matmul if op == "matmul" else OPERATIONS[op].meaning
