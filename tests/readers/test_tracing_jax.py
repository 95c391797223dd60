"""Code in JAX against its trace, in value and gradient. t is a number, x 4 long, and m 3 × 3."""

import random

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from framework_traces import assert_traced_rightly, operations_in, traced
from jax import lax

from odearena.readers.tracing.errors import UntraceableError

KNOTS = np.array([-2.5, -0.4, 0.1, 0.9, 2.6])
LEVELS = np.sin(np.arange(10.0)).reshape(5, 2)
TWICE = np.array([0, 0, 2])


def looked_up(t, x, m):
    k = jnp.abs(x[:3]).astype(int)
    return (
        *(
            m[k],
            m[:, k],
            m[k, k[::-1]],
            m[k[0], 1:],
            x[jnp.argmin(x)],
            x[-k[0]],
            x.at[5 * k].get(mode="clip"),
        ),
        *(lax.dynamic_slice(x, [3 * k[1]], [2]), jnp.take_along_axis(m, k[:, None], 1)),
        *(x.at[k[0]].set(t), x.at[5 * k[1]].add(t), lax.dynamic_update_slice(x, m[0, :2], [k[2]])),
    )


def interpolated(t, x, m):
    return (
        *(jnp.interp(t, KNOTS, LEVELS[:, 0]), jnp.interp(x, KNOTS[1:4], m[0])),
        jnp.interp(x, KNOTS[1:4], m[1], left="extrapolate", right=3.0),
        jnp.searchsorted(KNOTS, x),
        *(jnp.searchsorted(np.arange(-2.0, 3), jnp.floor(x), side) for side in ("left", "right")),
    )


def paths(t, x, m):
    knots = jnp.asarray(KNOTS)
    levels = LEVELS * x[0]
    linear = diffrax.LinearInterpolation(knots, levels)
    rows = levels[1:]
    cubic = diffrax.CubicInterpolation(knots, (rows, 2 * rows, rows**2, -rows))
    return (
        linear.evaluate(t),
        cubic.evaluate(t),
        cubic.derivative(t),
        linear.evaluate(t, left=False),
    )


def control_flow(t, x, m):
    def step(carry, row):
        return jnp.tanh(m @ carry + row), carry.sum()

    options = [jnp.sin, jnp.cos, lambda v: t * v]
    return (
        lax.cond(t > 0, lambda v: (v * t).sum(), lambda v: v[0], x),
        lax.switch(jnp.floor(t + 1).astype(int), options, x),
        *lax.scan(step, x[1:], m),
        *lax.scan(step, x[1:], m, reverse=True),
        lax.fori_loop(0, 3, lambda k, v: v.at[k + 1].add(v[k] * t), x),
        jnp.select([x < -1, x < 1], [t, x], 2.0),
    )


@jax.custom_jvp
def cube(x):
    return x**3


cube.defjvps(lambda tangent, _, x: 3 * x**2 * tangent)


def differentiated(t, x, m):
    def energy(v):
        hidden = m @ v[1:]
        total = jax.nn.softplus(hidden) + jax.nn.elu(hidden) + jax.nn.leaky_relu(hidden)
        return (t * total + jnp.tanh(v[TWICE])).sum() + cube(v).sum()

    return jax.grad(energy)(x), jax.jacfwd(jax.grad(energy))(x)


def checked(t, x, m):
    jax.debug.callback(lambda _: None, x)
    x = eqx.error_if(x, t > 100, "too late")
    return jnp.nan_to_num(x), jnp.median(x), jax.checkpoint(jnp.sin)(x)


def positive(m):
    return m @ m.T + jnp.eye(3)


CASES = {
    "arithmetic": lambda t, x, m: (
        *(jnp.arcsinh(x), jnp.arctanh(x / 3), jnp.arccosh(2 + x * x), jnp.exp2(x), jnp.cbrt(x)),
        *(jnp.hypot(x, t), jnp.logaddexp(x, t), jax.nn.logsumexp(x), jnp.polyval(x, t)),
        *(x % 0.7, x % t, jnp.fmod(x, 0.7), x // 0.3, jnp.floor(x), jnp.ceil(x), jnp.round(x)),
        *(
            lax.round(x),
            (3 * x).astype(int) // 2,
            lax.div((3 * x).astype(int), 2),
            (x > 0) ^ (x < 1),
        ),
    ),
    "reductions": lambda t, x, m: (
        *(m.prod(), m.min(1), m.argmax(0), (x > 1).any(), (x > -1).all(), jnp.trace(m)),
        *(x.cumsum(), m.cumprod(1), lax.cumsum(x, reverse=True), lax.cummax(x), jnp.sort(x)),
        *(jnp.linalg.norm(m, axis=0), jnp.linalg.norm(x, jnp.inf), jnp.diff(x), jnp.trapezoid(x)),
    ),
    "assigning": lambda t, x, m: (
        *(x.at[0].set(t), x.at[1:].add(m[0]), x.at[TWICE].add(m[1]), m.at[:, 1].multiply(t)),
        *(x.at[1].subtract(t), x.at[9].add(t), jnp.roll(m, 1, 0), jnp.diag(x), jnp.tril(m)),
        *(jnp.pad(x, 1, "edge"), jnp.pad(x, 1, "wrap"), jnp.repeat(x, 2), jnp.hstack([t, x])),
    ),
    "linear algebra": lambda t, x, m: (
        *(jnp.linalg.solve(m, x[:3]), jnp.linalg.solve(m, m.T), jnp.linalg.inv(m)),
        *(jnp.linalg.det(m), jnp.linalg.det(jnp.outer(x, x) + jnp.eye(4)), jnp.cross(m, x[1:])),
        *(jnp.einsum("ij,j,k->ki", m, x[1:], x), jnp.linalg.cholesky(positive(m))),
        jnp.linalg.pinv(m[:2]),
        jax.scipy.linalg.solve_triangular(positive(m), m, trans=1),
    ),
    "differentiated solve": lambda t, x, m: jax.grad(
        lambda matrix: jnp.linalg.solve(matrix, x[1:]).sum()
    )(m),
    "looked up": looked_up,
    "interpolated": interpolated,
    "paths": paths,
    "control flow": control_flow,
    "differentiated": differentiated,
    "checked": checked,
}


# These take long to compile.
SLOW = ("arithmetic", "reductions", "linear algebra", "differentiated solve", "paths", "checked")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in CASES]
)
def test_a_trace_has_jaxs_values_and_gradient(name):
    assert_traced_rightly("jax", CASES[name])


def test_an_if_takes_each_way():
    def function(t, x, m):
        assert t < 100
        if t > 1:
            return x * t
        if x[0] > 0 and x[1] < 1:
            return x * max(t, x[2])
        return -x

    assert_traced_rightly("jax", function, jit=False)
    with pytest.raises(jax.errors.TracerBoolConversionError):  # JAX is as it was
        jax.jit(function)(1.0, np.ones(4), None)


def test_a_while_loop_with_a_fixed_count_is_unrolled():
    def looped(t, x, m):
        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, x))[1]

    assert operations_in(*traced("jax", looped)) == ["y", "sin", "sin", "sin"]


def test_a_function_is_not_taken_for_another_of_its_name():
    @jax.jit
    def softplus(x):
        return jnp.abs(x)

    assert_traced_rightly("jax", lambda t, x, m: softplus(x))


def test_activations_and_interpolation_have_no_jumps():
    def function(t, x, m):
        return jax.nn.softplus(x), jax.nn.elu(x), jax.nn.silu(x), jnp.interp(t, KNOTS, LEVELS[:, 0])

    operations = operations_in(*traced("jax", function))
    assert "softplus" in operations and "where" not in operations


STEPS = (
    lambda a, b: a * b,
    lambda a, b: a - b[0],
    lambda a, b: a.T + b[:, :1],
    lambda a, b: a @ b / 3,
    lambda a, b: jnp.einsum("ij,ij->i", a, b) + jnp.zeros((3, 1)),
    lambda a, b: (a[:, None] * b[None]).mean(2),
    lambda a, b: jnp.tanh(jax.vmap(jnp.outer)(a, b).sum(0)),
    lambda a, b: jnp.where(a > b + 0.1, jnp.sin(a), b),
    lambda a, b: jnp.cos(jnp.roll(a, 1, 0).cumsum(1)),
    lambda a, b: jax.nn.softmax(jnp.concatenate([a[:1], b[1:]]), 0),
    lambda a, b: a.at[TWICE].add(b),
    lambda a, b: jax.grad(lambda v: jnp.sin(v @ b).sum())(a),
    lambda a, b: lax.cond(b[0, 1] > 0.1, lambda: a, lambda: b[:, ::-1]),
)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]
)
def test_a_random_program_is_traced_rightly(seed):
    def program(t, x, m):
        rng = random.Random(seed)
        values = [m, jnp.broadcast_to(x[1:], (3, 3)), t * jnp.eye(3) + x[:3, None]]
        for _ in range(8):
            values.append(rng.choice(STEPS)(values[-1], rng.choice(values)))
        return values[-1]

    assert_traced_rightly("jax", program)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t, x, m: jnp.convolve(x, x), "uses convolution"),
        (lambda t, x, m: jnp.linalg.eigvalsh(m), r"uses eigh \(in eigvalsh\)"),
        (lambda t, x, m: 2 * jnp.linalg.eigvalsh(m), r"uses eigh"),  # which JAX has seen before
        (lambda t, x, m: lax.while_loop(lambda s: s < 5, jnp.exp, t), "uses a while_loop"),
        (lambda t, x, m: jnp.linalg.slogdet(m)[1], r"uses lu"),
        (lambda t, x, m: x * float(t), "takes a plain number"),
        (lambda t, x, m: np.sin(x), "takes a plain number or a NumPy array"),
        (lambda t, x, m: jax.jit(lambda s: s if s > 0 else -s)(t), "branches on a value under"),
        (lambda t, x, m: x + jax.random.normal(jax.random.key(0)), "uses random"),
        (lambda t, x, m: jnp.fft.fft(x).real, "uses complex numbers"),
        (lambda t, x, m: x @ m, "fails"),
    ],
)
def test_a_refusal_names_the_call_and_its_line(function, message):
    line = function.__code__.co_firstlineno
    with pytest.raises(UntraceableError, match=f"^{message}.* on line {line} of test_tracing_j"):
        traced("jax", function)
