"""Writes complex arithmetic in real and imaginary parts, so that it can be compiled.

Each rule is an identity of complex analysis, and none is a rule of differentiation. Where a rule
does not hold, it gives NaN, and the careful functions of `complex_step.py` take over.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from odearena.model.graph import STRUCTURAL, Graph
from odearena.model.operations import PIECEWISE_CONSTANT
from odearena.model.terms import Term, call

_COMPLEX_VARIABLES = ("y", "p")
_HIGHEST_PRODUCT = 8  # a whole power up to this is multiplied out


class _Complex(NamedTuple):
    """The number x + iy, where y is far too small to add anything to x."""

    x: Term
    y: Term


def _real(x: Term) -> _Complex:
    return _Complex(x, 0 * x)


def _number(value: float, like: _Complex) -> _Complex:
    graph = like.x.graph
    return _real(Term(graph, graph.constant(value)))


def _is_above(a: Term | float, b: Term | float) -> Term:
    return call("less", b, a)


def _where(condition: Term, a: _Complex, b: _Complex) -> _Complex:
    return _Complex(call("where", condition, a.x, b.x), call("where", condition, a.y, b.y))


def _add(a: _Complex, b: _Complex) -> _Complex:
    return _Complex(a.x + b.x, a.y + b.y)


def _subtract(a: _Complex, b: _Complex) -> _Complex:
    return _Complex(a.x - b.x, a.y - b.y)


def _scaled(factor: Term | float, a: _Complex) -> _Complex:
    return _Complex(factor * a.x, factor * a.y)


def _multiply(a: _Complex, b: _Complex) -> _Complex:
    return _Complex(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x)


def _divide(a: _Complex, b: _Complex) -> _Complex:
    """This is Smith's formula, in which no square can overflow."""
    ratio = b.y / b.x
    scale = b.x + b.y * ratio
    return _Complex((a.x + a.y * ratio) / scale, (a.y - a.x * ratio) / scale)


def _polar(modulus: Term, angle: Term) -> _Complex:
    return _Complex(modulus * call("cos", angle), modulus * call("sin", angle))


def _exp(a: _Complex) -> _Complex:
    return _polar(call("exp", a.x), a.y)


def _log(a: _Complex) -> _Complex:
    return _Complex(call("log", a.x), call("atan", a.y / a.x))


def _sqrt(a: _Complex) -> _Complex:
    root = call("sqrt", a.x)
    return _where(_is_above(a.x, 0), _Complex(root, a.y / (2 * root)), _number(0, a))


def _power(a: _Complex, b: _Complex) -> _Complex:
    """It is exp(b log a). A base that is not positive counts as 0, as in `complex_step.py`."""
    value = _polar(a.x**b.x, _multiply(b, _log(a)).y)
    is_whole = call("logical_and", call("equal", call("floor", b.x), b.x), call("equal", b.y, 0))
    vanishes = call("logical_and", _is_above(b.x, 0), call("logical_not", is_whole))
    otherwise = _where(vanishes, _number(0, a), _number(math.nan, a))
    return _where(_is_above(a.x, 0), value, otherwise)


def _whole_power(a: _Complex, exponent: int) -> _Complex:
    product = reduce(_multiply, [a] * abs(exponent), _number(1, a))
    return product if exponent >= 0 else _divide(_number(1, a), product)


def _sin(a: _Complex) -> _Complex:
    return _Complex(call("sin", a.x) * call("cosh", a.y), call("cos", a.x) * call("sinh", a.y))


def _cos(a: _Complex) -> _Complex:
    return _Complex(call("cos", a.x) * call("cosh", a.y), -call("sin", a.x) * call("sinh", a.y))


def _sinh(a: _Complex) -> _Complex:
    return _Complex(call("sinh", a.x) * call("cos", a.y), call("cosh", a.x) * call("sin", a.y))


def _cosh(a: _Complex) -> _Complex:
    return _Complex(call("cosh", a.x) * call("cos", a.y), call("sinh", a.x) * call("sin", a.y))


def _tanh(a: _Complex) -> _Complex:
    """By the addition theorem, with tanh(iy) = i tan(y). Far out, cosh overflows harmlessly."""
    cosh = call("cosh", a.x)
    return _Complex(call("tanh", a.x), call("tan", a.y) / cosh / cosh)


def _atan2(a: _Complex, b: _Complex) -> _Complex:
    """It is the angle of the real parts, plus the tiny complex angle from there to (b, a)."""
    across = _subtract(_scaled(b.x, a), _scaled(a.x, b))
    along = _add(_scaled(b.x, b), _scaled(a.x, a))
    return _Complex(call("atan2", a.x, b.x), _divide(across, along).y)


def _cosine_of_asin(a: _Complex) -> _Complex:
    one = _number(1, a)
    root = _sqrt(_multiply(_subtract(one, a), _add(one, a)))
    return _where(_is_above(root.x, 0), root, _number(math.nan, a))


def _extreme(sign: float, a: _Complex, b: _Complex) -> _Complex:
    """It is the maximum for a sign of 1 and the minimum for −1. A tie is shared evenly."""
    lead = sign * (a.x - b.x)
    otherwise = _where(_is_above(0, lead), b, _scaled(0.5, _add(a, b)))
    return _where(_is_above(lead, 0), a, otherwise)


def _abs(a: _Complex) -> _Complex:
    return _scaled(call("sign", a.x), a)


def _softplus(a: _Complex) -> _Complex:
    """It is log(1 + exp(a)), in a form that does not overflow."""
    is_high = _is_above(a.x, 0)
    small = _exp(_where(is_high, _scaled(-1, a), a))
    angle = _log(_add(_number(1, a), small)).y
    return _Complex(call("softplus", a.x), call("where", is_high, a.y, 0) + angle)


_RULES: dict[str, Callable[..., _Complex]] = {
    "add": _add,
    "subtract": _subtract,
    "negative": lambda a: _Complex(-a.x, -a.y),
    "multiply": _multiply,
    "divide": _divide,
    "power": _power,
    "exp": _exp,
    "log": _log,
    "log10": lambda a: _scaled(1 / math.log(10), _log(a)),
    "sqrt": _sqrt,
    "sin": _sin,
    "cos": _cos,
    "tan": lambda a: _divide(_sin(a), _cos(a)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asin": lambda a: _atan2(a, _cosine_of_asin(a)),
    "acos": lambda a: _atan2(_cosine_of_asin(a), a),
    "atan": lambda a: _atan2(a, _number(1, a)),
    "atan2": _atan2,
    "expit": lambda a: _exp(_scaled(-1, _softplus(_scaled(-1, a)))),
    "softplus": _softplus,
    "abs": _abs,
    "maximum": partial(_extreme, 1),
    "minimum": partial(_extreme, -1),
    "where": lambda condition, a, b: _where(condition.x, a, b),
}


def in_parts(graph: Graph, roots: Sequence[int]) -> tuple[Graph, list[int]] | None:
    """Returns a real graph for the roots at complex y and p, or None if an operation has no rule.

    In its y, its p and its roots, each real part is followed by the imaginary one. So they are
    laid out as NumPy's complex arrays are.
    """
    real = Graph()
    parts: dict[int, _Complex] = {}
    is_real: set[int] = set()
    for position in graph.needed(roots):
        node = graph.nodes[position]
        args = [parts[arg] for arg in node.args]
        exponent = graph.value(node.args[1]) if node.op == "power" else None
        if node.op in _COMPLEX_VARIABLES:
            parts[position] = _variable(real, node.op, int(node.value), node.shape)
        elif is_real.issuperset(node.args) or node.op in PIECEWISE_CONSTANT:
            x = Term(real, real.like(node, [arg.x.node for arg in args]))
            parts[position] = _Complex(x, Term(real, real.array(np.zeros(node.shape))))
            is_real.add(position)
        elif node.op in STRUCTURAL:
            parts[position] = _rearranged(real, partial(real.like, node), node.op, args)
        elif exponent is not None and exponent.is_integer() and abs(exponent) <= _HIGHEST_PRODUCT:
            parts[position] = _whole_power(args[0], int(exponent))
        elif node.op in _RULES:
            parts[position] = _RULES[node.op](*args)
        else:
            return None
        if node.shape:
            whole = (real.broadcast(part.node, node.shape) for part in parts[position])
            parts[position] = _Complex(*(Term(real, part) for part in whole))
    pairs = (
        pair
        for root in roots
        for pair in zip(*(_entries(real, part.node) for part in parts[root]), strict=True)
    )
    return real, [node for pair in pairs for node in pair]


def _entries(graph: Graph, node: int) -> list[int]:
    return graph.entries(node) if graph.shape(node) else [node]


def _variable(graph: Graph, vector: str, start: int, shape: tuple[int, ...]) -> _Complex:
    if not shape:
        x = graph.variable(vector, 2 * start)
        y = graph.variable(vector, 2 * start + 1)
    else:
        pairs = graph.variable(vector, 2 * start, (*shape, 2))
        x = graph.take(pairs, graph.places(pairs)[..., 0])
        y = graph.take(pairs, graph.places(pairs)[..., 1])
    return _Complex(Term(graph, x), Term(graph, y))


def _rearranged(
    graph: Graph, apply: Callable[[list[int]], int], op: str, args: list[_Complex]
) -> _Complex:
    """Applies a structural operation. All are linear, but for a product of matrices."""

    def of(*terms: Term) -> Term:
        return Term(graph, apply([term.node for term in terms]))

    if op == "matmul":
        a, b = args
        return _Complex(of(a.x, b.x), of(a.x, b.y) + of(a.y, b.x))
    return _Complex(of(*(arg.x for arg in args)), of(*(arg.y for arg in args)))
