"""NumPy's functions on traced values, against NumPy itself in value and in derivative."""

import random
import warnings

import numpy as np
import pytest
from scipy import integrate, linalg, special

import odearena.model.numpy_rules.table  # noqa: F401
from odearena.model import xp
from odearena.model.codegen import generate
from odearena.model.derivative import push_forward
from odearena.model.graph import Graph

KNOTS = np.array([-1.5, -0.6, 0.1, 0.3, 0.9])
TABLE = np.array([0.4, -1.0, 0.0, 2.0, 0.5])
# In a call, s is a number, u and v are vectors of 3, M is 3 × 3, W is 5 × 5 and B is 2 × 3 × 3.
SHAPES = {"s": (), "u": (3,), "v": (3,), "M": (3, 3), "W": (5, 5), "B": (2, 3, 3)}
UNARY = """sin cos tan arctan sinh cosh tanh exp exp2 expm1 arcsinh abs fabs sign square cbrt sinc
    reciprocal negative positive deg2rad rad2deg floor ceil trunc rint round real signbit"""
BINARY = """add subtract multiply divide arctan2 hypot maximum minimum fmax fmin logaddexp copysign
    heaviside remainder fmod floor_divide greater greater_equal less not_equal logical_xor"""
REDUCING = "sum mean prod max min ptp var std cumsum cumprod argmax argmin sort diff average"
CALLS = [
    *(f"np.{name}(2 * u)" for name in UNARY.split()),
    *(f"np.{name}(2 * M, v)" for name in BINARY.split()),
    *(f"np.{name}(TABLE, s)" for name in BINARY.split()),
    *(f"np.{name}(W)" for name in REDUCING.split()),
    *(f"np.{name}(B, axis=1)" for name in REDUCING.split()),
    *(f"np.{name}(u / 2)" for name in ("arcsin", "arccos", "arctanh", "log1p")),
    *(f"np.{name}(u + 3)" for name in ("log", "log2", "log10", "sqrt", "arccosh")),
    *(f"special.{name}(u)" for name in ("expit", "erf", "erfc", "ndtr", "exprel", "log_expit")),
    *(f"np.linalg.norm(v, {order})" for order in (None, 0, 1, 2, 3, "np.inf", "-np.inf")),
    *(f"np.linalg.norm(M, {order})" for order in (None, 1, "np.inf")),
    *(f"np.pad(M, (1, 2), {mode!r})" for mode in ("constant", "edge", "wrap", "reflect")),
    *(f"np.convolve(W[0], u[:{n}], {m!r})" for m in ("full", "same", "valid") for n in (2, 3)),
    *"""
    np.round(u, 1); (3 * u).astype(int); s % 0.3; 2 // s; divmod(s, 0.3); round(5 * s)
    np.clip(M, -0.3, v + 2); u.clip(min=0); np.clip(u, 0, np.inf); np.minimum(u, np.inf)
    np.where(u > 0, v, 2); np.select([u > 0.3, u > -0.3], [v, 2], s); np.isclose(u, v, atol=0.5)
    np.piecewise(u, [u < 0, u < -0.5], [lambda x: x * x, 3, np.sin]); np.polyval(v, u)
    np.any(M > 0.5, 0); (M > -0.5).all(1); np.count_nonzero(M > 0); (u > 0) ^ (v > 0)
    np.divide(u, v, out=np.ones_like(u), where=v > 0); u[v > 0].sum(); np.sum(np.exp(s * u[u < 0]))
    B.sum((0, 2), keepdims=True); B.max((1, 2)); B.var(0, ddof=1); np.average(M, 0, v + 2)
    np.add.reduce(M); np.maximum.accumulate(W); np.subtract.outer(u, M); np.multiply.reduce(M, 1)
    np.diff(W, 2, 0, prepend=s); np.diff(u, append=v); np.gradient(W, 0.1); np.gradient(u[:2])
    np.gradient(W[0], KNOTS, edge_order=2); np.gradient(W, s + 2, axis=0); np.trapezoid(W, KNOTS)
    np.hstack([s, u, 1]); np.vstack([M, v]); np.column_stack([u, v]); np.stack([u, v], -1)
    np.concatenate([u[:0], v, []]); np.block([[M, u[:, None]], [v, s]]); np.append(u, s)
    np.insert(u, 1, s); np.delete(u, 1); np.pad(u, 1, constant_values=(s, 2)); np.tile(u, 2)
    np.repeat(u, 2); np.roll(M, (1, 2), (0, 1)); np.flip(M); M.flatten("F"); B.transpose(2, 0, 1)
    np.split(W[0], [2, 4])[1]; np.meshgrid(u, v); np.atleast_1d(s); np.squeeze(B[:1]); B.mT
    np.diag(u, 1); np.diag(M); np.triu(M); np.full_like(u, s); np.linspace(s, u[0], 4); u.tolist()
    np.bincount([0, 2, 0], u); np.take(M, [2, 0], axis=1); W[np.argmax(u)]; v[(2 * s).astype(int)]
    np.dot(M, v); u.dot(v); np.dot(B, M); np.dot(s, u); np.inner(M, B); np.outer(u, v); B @ M; u @ B
    np.kron(M, u); np.tensordot(B, M); np.vdot(M, M); np.trace(B, 0, 1, 2); np.vecdot(M, v)
    np.cross(u, v); np.cross(M, v); np.cross(M, M.T, axis=0); np.cross(u[:2], v[:2])
    np.einsum("ii", M); np.einsum("i,j,j->i", u, v, v); np.einsum("bij,bjk->bki", B, B)
    np.einsum("...ij,j", B, v); np.einsum("ij,kj", M, M); np.einsum("bii->ib", B)
    np.einsum("i,j", u, v); np.einsum(",i", s, u); np.einsum("...i,...i->...", B, M)
    np.linalg.det(M); np.linalg.det(W); np.linalg.det(B); np.linalg.norm(B, axis=-1, keepdims=True)
    np.linalg.solve(M, v); np.linalg.solve(W, W[::-1, :2] ** 2); np.linalg.solve(B, M)
    np.linalg.inv(M[:2, :2]); np.linalg.inv(W); np.linalg.inv(np.stack([W, W.T])); np.linalg.inv(B)
    np.linalg.solve(W - np.diag(np.diag(W)), TABLE); np.linalg.solve(np.eye(3)[::-1] + 0.1, v)
    np.linalg.matrix_power(M, -2); np.linalg.multi_dot([u, M, M, v]); np.linalg.inv(M[:1, :1])
    np.interp(M, KNOTS, TABLE); np.interp(s, KNOTS, W[0]); np.interp(2 * u, KNOTS, TABLE, 7, s)
    np.interp(TABLE, KNOTS + s, TABLE); np.interp(5 * u, KNOTS, TABLE, period=3)
    np.interp(W, [-1, 0, 0, 1], [1, 2, 5, 3]); np.searchsorted(KNOTS, u); np.digitize(u, KNOTS)
    by_rule(special.softmax, M, 1); by_rule(special.logsumexp, W); by_rule(linalg.block_diag, M, s)
    by_rule(linalg.solve, M, v, assume_a="sym"); by_rule(integrate.trapezoid, u, dx=s)
    """.replace("\n", ";").split(";"),
]
CALLS = [call.strip() for call in CALLS if call.strip()]
LIBRARIES = {"np": np, "special": special, "linalg": linalg, "integrate": integrate}
SIZE = sum(int(np.prod(shape)) for shape in SHAPES.values())


def run(program, y):
    """The result of the last line, on variables that are cut from y."""
    by_rule = xp.by_rule if isinstance(y, xp.Traced) else lambda f, *args, **kw: f(*args, **kw)
    names = LIBRARIES | {"KNOTS": KNOTS, "TABLE": TABLE, "by_rule": by_rule}
    start = 0
    for name, shape in SHAPES.items():
        size = int(np.prod(shape))
        names[name] = y[start : start + size].reshape(shape).copy()[()]
        start += size
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        exec("\n".join(program[:-1]), names)
        return eval(program[-1], names)


def compare(program, rng):
    graph = Graph()
    root = xp.node_of(graph, run(program, xp.Traced(graph, graph.variable("y", 0, (SIZE,)))))

    graph.variable("dy", 0, (SIZE,))  # which declares its length

    def direction_of(leaf):
        return graph.variable("dy", graph.nodes[leaf].value, graph.shape(leaf))

    function = generate(graph, [root, *push_forward(graph, [root], direction_of)], "y, dy", "numpy")
    for _ in range(2):
        y = rng.uniform(-1, 1, SIZE)
        direction = rng.normal(size=SIZE)
        values, slopes = np.split(function(y, direction), 2)
        below, wanted, above = (
            np.asarray(run(program, y + step * direction), float) for step in (-1e-7, 0, 1e-7)
        )
        assert graph.shape(root) == wanted.shape, program
        size = max(np.abs(wanted).max(), 1)
        np.testing.assert_allclose(values, wanted.ravel(), 1e-10, 1e-12 * size, err_msg=program)
        differences = (above - below).ravel() / 2e-7
        np.testing.assert_allclose(slopes, differences, 1e-4, 1e-6 * size, err_msg=program)


@pytest.mark.parametrize("call", CALLS)
def test_a_function_has_numpys_value_and_slope(call):
    compare([call], np.random.default_rng(0))


def random_program(rng):
    """Each line changes a variable by the result of a call, so that the calls feed one another."""
    lines = []
    for call in rng.sample(CALLS, 5):
        name = rng.choice(list(SHAPES))
        size = int(np.prod(SHAPES[name]))
        lines.append(f"x = np.ravel(np.hstack([np.ravel(part) for part in [*wrap({call})]]))")
        lines.append(f"x = np.tanh(1.0 * np.tile(x, {size})[:{size}]).reshape({SHAPES[name]})")
        lines.append(f"{name} = 0.7 * {name} + 0.3 * x")
    wrap = "wrap = lambda x: x if isinstance(x, list | tuple) else [x]"
    return [wrap, *lines, "np.hstack([s, u, v, M.ravel(), W.ravel(), B.ravel()])"]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_function_has_numpys_value_and_slope(seed):
    compare(random_program(random.Random(seed)), np.random.default_rng(seed))


def value_of(function, y):
    graph = Graph()
    result = function(xp.Traced(graph, graph.variable("y", 0, np.shape(y))))
    return generate(graph, [result.node], "y", "numpy")(np.ravel(y)).reshape(result.shape)


@pytest.mark.parametrize("function", [np.log1p, np.expm1, np.arcsinh, np.arctanh])
def test_a_tiny_argument_keeps_its_digits(function):
    tiny = np.array([1e-30, -1e-17, 3e-12, -1e-7, 0.4])
    np.testing.assert_allclose(value_of(function, tiny), function(tiny), rtol=1e-14)


@pytest.mark.parametrize("function", [np.floor, np.ceil, np.rint, np.trunc, lambda y: y % 1.5])
def test_whole_numbers_and_halves_are_rounded_as_in_numpy(function):
    halves = np.arange(-8, 9) / 2
    np.testing.assert_array_equal(value_of(function, halves), function(halves))


@pytest.mark.parametrize("size", [2, 3, 4, 12])
def test_a_solve_needs_no_pivot_and_is_indifferent_to_the_units_of_rows(size):
    rng = np.random.default_rng(size)
    matrix = np.roll(np.eye(size), 1, 0) + 0.1 * np.triu(rng.normal(size=(size, size)), 1)
    matrix *= np.logspace(-9, 9, size)[:, None]
    solution = rng.normal(size=size)
    solved = value_of(lambda a: np.linalg.solve(a, matrix @ solution), matrix)
    np.testing.assert_allclose(solved, solution, rtol=1e-12)


def test_a_table_is_exact_at_its_knots_and_takes_few_nodes():
    knots = np.linspace(0, 7, 600)
    table = np.maximum(np.sin(knots), 0)
    np.testing.assert_array_equal(value_of(lambda t: np.interp(t, knots, table), knots), table)
    graph = Graph()
    root = np.interp(xp.Traced(graph, graph.variable("t")), knots, table).node
    assert len(graph.needed([root])) < 30
