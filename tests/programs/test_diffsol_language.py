"""The model in diffsol's language gives NumPy's rate, and keeps arrays whole."""

import numpy as np
import pydiffsol
import pytest

from odearena import UnsupportedError, diffsl_model, load, xp
from odearena.model.graph import Graph
from odearena.model.model import Model, Parameter
from odearena.model.operations import OPERATIONS

N = 72
DRAW = np.random.default_rng(0)
SHUFFLED = DRAW.permutation(N)
DENSE = DRAW.normal(size=(6, 12)) * (DRAW.random((6, 12)) < 0.9)
SPARSE = np.zeros((6, 12))  # with an empty row, and an empty last column
SPARSE[[0, 0, 2, 3, 4], [1, 5, 2, 2, 10]] = DRAW.normal(size=5)


def model_of(rate, states, parameters, initial=lambda p: 0.0):
    """`rate(t, y, p)` gives a list of arrays, which are padded with zeros to the states' number."""
    graph = Graph()
    t = xp.Traced(graph, graph.variable("t"))
    y = xp.Traced(graph, graph.variable("y", 0, (states,)))
    p = xp.Traced(graph, graph.variable("p", 0, (parameters,)))

    def entries(values):
        nodes = [entry for value in values for entry in graph.entries(xp.node_of(graph, value))]
        return (*nodes, *[graph.constant(0)] * (states - len(nodes)))

    rate_nodes = entries(rate(t, y, p))
    initial_nodes = entries([initial(p)])
    return Model(
        parameters=tuple(Parameter(f"p[{k}]", 1.0) for k in range(parameters)),
        states=tuple(f"y[{k}]" for k in range(states)),
        columns=(),
        sigmas=(),
        scored=(),
        nodes=tuple(graph.nodes),
        initial_nodes=initial_nodes,
        rate_nodes=rate_nodes,
        output_nodes=(),
        residual_nodes=(),
        scored_nodes=(),
        energy_node=None,
    )


def compiled(model):
    code, order = diffsl_model(model)
    return pydiffsol.Ode(code), slice(None) if order is None else order


def in_numpy(rate, t, y, p):
    values = np.concatenate([np.ravel(value) for value in rate(t, y, p)])
    return np.pad(values, (0, len(y) - len(values)))


def assert_is_numpys(rate, states=N, parameters=24):
    """The derivatives are checked too, by a complex step. The start is given after p."""

    def of_fewer(t, y, p):
        return rate(t, y, p[:parameters])

    model = model_of(of_fewer, states, parameters + states, lambda p: p[parameters:])
    code, order = diffsl_model(model, clock=1e6)
    order = slice(None) if order is None else order
    ode = pydiffsol.Ode(code)
    draw = np.random.default_rng(1)
    p = draw.normal(size=parameters + states)
    direction = draw.normal(size=parameters + states)
    moved = p + 1e-30j * direction

    expected = in_numpy(of_fewer, 0.3, moved[parameters:], p)
    y = np.append(p[parameters:], 0)
    assert ode.rhs(p[order], 0.3, y)[:-1] == pytest.approx(expected.real, rel=1e-10, abs=1e-12)
    slope = ode.rhs_jac_mul(p[order], 0.3, y, np.append(direction[parameters:], 0))[:-1]
    assert slope == pytest.approx(expected.imag / 1e-30, rel=1e-10, abs=1e-12)

    # The library shows its reverse mode only in a solve, so one is set against the midpoint rule.
    span = 1e-5
    halfway = moved[parameters:] + span / 2 * in_numpy(of_fewer, 0.3, moved[parameters:], moved)
    weights = draw.normal(size=states)
    change = weights @ in_numpy(of_fewer, 0.3 + span / 2, halfway, moved).imag / 1e-30
    ode.t0 = 0.3
    ode.rtol = ode.atol = ode.param_rtol = ode.param_atol = 1e-12
    forwards = ode.solve_adjoint_fwd(p[order], np.array([0.3 + span]))
    gradient = ode.solve_adjoint_bkwd(*forwards, np.append(weights, 0)[:, None]).ravel()
    at_once = weights @ direction[parameters:]
    assert (gradient @ direction[order] - at_once) / span == pytest.approx(change, 1e-3, 1e-8)


def real(x):
    return x if isinstance(x, xp.Traced) else np.real(x)


ARRAYS = {
    "slices": lambda t, y, p: [
        np.roll(y[:9], 2) * p[:9] + np.concatenate([[1.0], y[:8]]) * t,
        y[3:6][::-1] - p[4],
        np.ones(3) * np.sin(y[0]),
        np.broadcast_to(y[30] * p[20], 3),
    ],
    "a gather": lambda t, y, p: [y[SHUFFLED] * np.sin(y)],
    "constant matrices": lambda t, y, p: [
        DENSE @ y[:12],
        SPARSE @ np.sin(y[1:13]),
        y[:6] @ SPARSE,
        np.diag([1.0, 2, 3]) @ y[:3],
    ],
    "matrices of parameters": lambda t, y, p: [
        p[12:].reshape(2, 6) @ np.tanh(p[:12].reshape(6, 2) @ y[:2]),
        p[:12].reshape(6, 2)[1],
    ],
    "products of matrices": lambda t, y, p: [
        y[:6].reshape(3, 2) @ y[6:10].reshape(2, 2),
        y[:6].reshape(2, 3) @ DENSE[:3, :4],
        y[:3, None] @ p[None, :2],
        y[:5] @ p[:5],
    ],
    "branches": lambda t, y, p: [
        np.where(real(y[:9]) > 0, np.sqrt(y[:9]), p[:9]),
        np.where(real(y[20]) > 9, np.sqrt(y[20] - 9), 1.0),
        np.where(real(y[0]) > real(p[:3]), y[0] * y[1], p[:3] ** 2),
    ],
    "sums": lambda t, y, p: [
        (DENSE[:5, :5] * np.sin(y[:5, None] - y[None, :5])).sum(axis=1),
        y[:12].reshape(3, 4).sum(axis=0) / (y * y).sum(),
        np.broadcast_to(y[:3, None], (3, 4)).sum(axis=1),
        np.broadcast_to(y[:3], (2, 3)).sum(axis=1),
    ],
}


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_give_numpys_rate(name):
    assert_is_numpys(ARRAYS[name])


def random_rate(seed):
    """Each step applies a random operation to earlier arrays, of one to three axes."""

    def rate(t, y, p):
        draw = np.random.default_rng(seed)
        arrays = [y[:12].reshape(3, 4), y[12:20], p[:12].reshape(6, 2), p[12:20] * t]
        arrays += [y[30:31], p[21:22]]

        def shaped(*shape):
            if draw.random() < 0.2:
                return draw.normal(size=shape) * (draw.random(shape) < draw.random()) + 0 * t
            flat = arrays[draw.integers(len(arrays))].ravel()
            steps = np.arange(np.prod(shape)) * draw.choice([0, 1, 1, 1, 2, -1])
            return flat[(draw.integers(flat.size) + steps) % flat.size].reshape(shape)

        def step(a):
            axis = draw.integers(a.ndim)
            width = draw.integers(1, 4)
            matrix = a.reshape(len(a), -1)
            operations = [
                lambda: np.sin(a) * shaped(*a.shape),
                lambda: a - shaped(a.shape[-1]),
                lambda: a.ravel()[:4, None] * np.cos(shaped(width, 1, 2)),
                lambda: np.concatenate([a, shaped(*a.shape)], axis),
                lambda: np.roll(a, width, axis).T,
                lambda: a.sum(axis, keepdims=True),
                lambda: matrix @ shaped(matrix.shape[1], width),
                lambda: shaped(width, len(a)) @ matrix,
            ]
            return operations[draw.integers(len(operations))]()

        for k in range(6):
            arrays.append(
                step(arrays[-1 if k and draw.random() < 0.7 else draw.integers(len(arrays))])
            )
        return [array.ravel()[: N // 2] for array in arrays[-2:]]

    return rate


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))]
)
def test_random_arrays_give_numpys_rate(seed):
    assert_is_numpys(random_rate(seed))


@pytest.mark.slow
def test_a_long_gather_is_made_in_pieces():
    assert_is_numpys(lambda t, y, p: [y[::2] * y[1::2]], states=1500)


def test_every_operation_has_its_meaning_at_ties_and_far_out():
    operations = [operation for operation in OPERATIONS.values() if operation.diffsl is not None]

    def rate(t, y, p):
        def operands(operation):
            if operation.name.startswith("logical"):
                return [y[0] > 0, y[1] > 0][: operation.arity]
            return [y[0] > 0.5, y[0], y[1]] if operation.arity == 3 else y[: operation.arity]

        return [xp.elementwise(each.name)(*operands(each)) for each in operations]

    ode, _ = compiled(model_of(rate, len(operations), 1))
    for pair in [(0.3, 0.7), (0.9, -2), (0.6, 0.6), (0, 1), (-0.4, 2), (-800, 3), (800, 0.5)]:
        y = np.resize(np.array(pair, float), len(operations))
        with np.errstate(all="ignore"):
            expected = in_numpy(rate, 0.0, y, None)
        is_defined = np.isfinite(expected)
        assert ode.rhs(np.ones(1), 0, y)[is_defined] == pytest.approx(expected[is_defined])


@pytest.mark.parametrize("name", ["tanh", "expit", "softplus"])
def test_an_activation_has_a_slope_far_out_in_reverse_mode(name):
    """Since y' = f(p) from 0, the gradient of the states' sum at the time 1 is f'(p)."""
    model = model_of(lambda t, y, p: [xp.elementwise(name)(p + 1e-300 * y)], 3, 3)
    ode = pydiffsol.Ode(diffsl_model(model, clock=10).code)
    ode.param_rtol = ode.param_atol = 1e-9
    p = np.array([-1000.0, 0.3, 1000])
    forwards = ode.solve_adjoint_fwd(p, np.ones(1))
    gradient = ode.solve_adjoint_bkwd(*forwards, np.ones((4, 1))).ravel()
    function = OPERATIONS[name].meaning
    assert gradient == pytest.approx((function(p + 1e-5) - function(p - 1e-5)) / 2e-5, abs=1e-6)


@pytest.mark.parametrize("function", [np.tanh, np.abs, np.sign, lambda x: np.maximum(x, 0.0)])
def test_no_branch_hides_a_value_that_is_not_a_number(function):
    ode, _ = compiled(model_of(lambda t, y, p: [function(y[0])], 1, 1))
    assert np.isnan(ode.rhs(np.ones(1), 0, np.array([np.nan]))).all()


def test_the_initial_state_may_be_an_array_of_constants_and_parameters():
    def initial(p):
        return np.concatenate([np.arange(3.0), np.exp(p.reshape(3, 2)).ravel()])

    ode, order = compiled(model_of(lambda t, y, p: [-y], 9, 6, initial))
    p = np.linspace(0, 1, 6)
    assert ode.y0(p[order]) == pytest.approx(initial(p))


@pytest.mark.parametrize("problem", ["fisher:n={}", "neural-ode:width={}"])
def test_a_larger_model_has_no_more_tensors_and_blocks(problem):
    small, large = (diffsl_model(load(problem.format(size)).model).code for size in (50, 500))
    assert large.count("{") == small.count("{") < 12
    assert large.count("): ") == small.count("): ")


@pytest.mark.parametrize(("function", "cause"), [(np.arctan, "no atan"), (np.floor, "rounds")])
def test_what_the_language_lacks_is_refused(function, cause):
    with pytest.raises(UnsupportedError, match=cause):
        diffsl_model(model_of(lambda t, y, p: [function(y)], 2, 1))
