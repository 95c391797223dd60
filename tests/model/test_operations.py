"""Every entry of the table of operations, in every dialect, against mpmath."""

import operator

import jax
import mpmath
import numpy as np
import pytest
import sympy
import torch

import odearena
from odearena import xp
from odearena.model.derivative import slopes
from odearena.model.graph import Graph
from odearena.model.machine_code import for_many_points
from odearena.model.model import Model, Parameter
from odearena.model.operations import FUNCTIONS, OPERATIONS
from odearena.model.vectorised import vectorised
from odearena.readers.expression import parse

# The operations that mpmath lacks, or has under another name.
DEFINITIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "negative": operator.neg,
    "multiply": operator.mul,
    "chain": operator.mul,
    "divide": operator.truediv,
    "expit": mpmath.sigmoid,
    "softplus": lambda a: mpmath.log(1 + mpmath.exp(a)),
    "abs": abs,
    "minimum": min,
    "maximum": max,
    "where": lambda a, b, c: b if a > 0 else c,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "logical_and": lambda a, b: a > 0 and b > 0,
    "logical_or": lambda a, b: a > 0 or b > 0,
    "logical_not": lambda a: not a > 0,
}
# They have every pair of signs, and both orders. An operation is left out where it is not real.
POINTS = np.array([[0.3, 0.8, 0.5], [0.7, -0.4, 0.2], [-0.6, 0.9, -0.1], [-0.2, -0.5, 0.4]])


def definition(name):
    function = DEFINITIONS.get(name) or getattr(mpmath, name)
    return lambda *point: mpmath.mpmathify(1 * function(*point[: OPERATIONS[name].arity]))


def exact(name, point):
    """The value and its three partial derivatives, or NaN where the value is not real."""
    function = definition(name)
    with mpmath.workdps(30):
        point = [mpmath.mpf(x) for x in point]
        if function(*point).imag:
            return [np.nan] * 4
        orders = np.eye(3, dtype=int).tolist()
        return [float(function(*point)), *(float(mpmath.diff(function, point, n)) for n in orders)]


EXACT = np.array([[exact(name, point) for name in OPERATIONS] for point in POINTS])
VALUES = EXACT[..., 0]
SLOPES = EXACT[..., 1:]


def applied(graph, name):
    """The operation on the three states. Where it needs a condition, that is y > 0."""
    args = [graph.variable("y", k) for k in range(OPERATIONS[name].arity)]
    for k, arg in enumerate(args):
        if name.startswith("logical") or (name == "where" and k == 0):
            args[k] = graph.apply("less", graph.constant(0), arg)
    return graph.apply(name, *args)


def model_of(graph, rate):
    y = [graph.variable("y", k) for k in range(3)]
    p = graph.variable("p")
    return Model(
        parameters=(Parameter("k", 1.0),),
        states=("a", "b", "c"),
        columns=("a",),
        sigmas=(1.0,),
        scored=(),
        nodes=tuple(graph.nodes),
        initial_nodes=(p, p, p),
        rate_nodes=tuple(rate),
        output_nodes=(y[0],),
        residual_nodes=(y[0],),
        scored_nodes=(),
        energy_node=None,
    )


GRAPH = Graph()
MODEL = model_of(GRAPH, [GRAPH.as_number(applied(GRAPH, name)) for name in OPERATIONS])
REST = (np.empty(0), np.ones(1))


def on_floats():
    """Each operation is printed alone, or one domain error would hand them all to NumPy."""
    functions = [MODEL.in_numpy((node,), "y") for node in MODEL.rate_nodes]
    return [[function(y)[0] for function in functions] for y in POINTS]


def in_numpy():
    return MODEL.functions("numpy", batched=True).rate(np.zeros(4), POINTS, *REST)


def by_depth():
    return vectorised(GRAPH, MODEL.rate_nodes, "y")(POINTS)


def in_llvm():
    return for_many_points(GRAPH, MODEL.rate_nodes, "y")(POINTS)


def in_jax():
    with jax.enable_x64():
        return jax.jit(MODEL.functions("jax", batched=True).rate)(0.0, POINTS, *REST)


def in_torch():
    return MODEL.functions("torch", batched=True).rate(0.0, torch.tensor(POINTS), *REST)


def in_casadi():
    rate = odearena.casadi_functions(MODEL).rate
    return [rate(0.0, y, *REST).full().ravel() for y in POINTS]


def in_numba():
    rate = odearena.numba_kernels(MODEL, sensitivities=False).rate
    values = np.zeros_like(VALUES)
    for y, out in zip(POINTS, values, strict=True):
        rate(0.0, y, *REST, np.empty(0), out)
    return values


def in_sympy():
    """SymPy's equations refuse a floor, so its right values are put in."""
    place = list(OPERATIONS).index("floor")
    with pytest.raises(odearena.UnsupportedError, match="rounds a value"):
        odearena.sympy_equations(MODEL)
    others = [node for k, node in enumerate(MODEL.rate_nodes) if k != place]
    equations = odearena.sympy_equations(model_of(GRAPH, others))
    values = []
    for y in POINTS:
        known = dict(zip(equations.y, map(sympy.Float, y), strict=True))
        for symbol, surface in equations.switches.items():
            known[symbol] = sympy.sign(surface.xreplace(known))
        numbers = [
            expression.xreplace(known).replace(
                sympy.Function("where"), lambda c, a, b: a if c else b
            )
            for expression in equations.rate
        ]
        values.append([complex(number).real for number in numbers])
    return np.insert(values, place, VALUES[:, place], axis=1)


def mismatches(values, expected):
    """The names of the operations that are wrong at any point where they are defined."""
    is_right = np.isclose(np.asarray(values), expected, rtol=1e-13, atol=1e-15) | np.isnan(expected)
    return [name for k, name in enumerate(OPERATIONS) if not is_right[:, k].all()]


def test_every_operation_is_defined_at_two_points_or_more():
    assert np.isfinite(VALUES).sum(axis=0).min() >= 2


@pytest.mark.parametrize(
    "evaluate",
    [on_floats, in_numpy, by_depth, in_llvm, in_jax, in_torch, in_casadi, in_numba, in_sympy],
)
def test_the_values_in_each_dialect(evaluate):
    assert mismatches(evaluate(), VALUES) == []


def test_the_slopes():
    graph = Graph()
    roots = []
    for name in OPERATIONS:
        own = slopes(graph, applied(graph, name))
        assert len(own) == OPERATIONS[name].arity
        roots += own + [graph.constant(0)] * (3 - len(own))
    values = vectorised(graph, roots, "y")(POINTS).reshape(SLOPES.shape)
    assert mismatches(values, SLOPES) == []


@pytest.mark.parametrize("name", [name for name, op in OPERATIONS.items() if op.risky])
def test_the_number_that_guards_a_branch_is_harmless(name):
    assert np.isfinite(exact(name, [0.5, 0.5, 0.5])).all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_its_name_in_expressions_and_in_xp(name):
    graph = Graph()
    expected = applied(graph, name)
    names = dict(zip("abc", graph.nodes[expected].args, strict=False))
    assert parse(f"{name}({', '.join(names)})", graph, names) == expected
    assert name in xp.__all__
    assert getattr(xp, name)(*(xp.Traced(graph, arg) for arg in names.values())).node == expected
