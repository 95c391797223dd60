"""diffrax's sensitivities, fixed steps and use of a Jacobian's structure, against closed forms."""

import many_experiments
import numpy as np
import pandas as pd
import pytest
from closed_forms import FOR_REFERENCE
from scipy.linalg import expm
from support import gradient_error, objective, one_state, table

import odearena
from odearena import xp
from odearena.catalog.backends import builtin_backends
from odearena.programs import runtime
from odearena.programs.objective import Objective

SENSITIVITIES = "diffrax-tsit5-sensitivities"
FIXED = "diffrax-dopri8-fixed"
slow = pytest.mark.slow


def built(problem, name, tol=1e-9, dtype="float64"):
    """Needs no reference, since these problems' states are near 1."""
    backend = builtin_backends()[name].load()
    runtime.start(backend, "cpu", dtype)
    settings = odearena.Settings(rtol=tol, atol=tol, max_steps=2000, dtype=dtype)
    return Objective(backend, problem, settings)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (1e9, "float64"),
        pytest.param(1e-9, "float64", marks=slow),
        pytest.param(1, "float32", marks=slow),
    ],
)
def test_sensitivities_are_right_at_rest_for_a_parameter_of_any_size(make_problem, size, dtype):
    toml = one_state(f"k/{size} - y", initial=1, k=f"{{ guess = {size} }}", top="t0 = 0")
    problem = make_problem(toml, "t,y\n10,0\n")
    tol = 1e-8 if dtype == "float64" else 1e-5
    _, (slope,) = built(problem, SENSITIVITIES, tol, dtype).loss_and_gradient(problem.guess)
    assert slope * size == pytest.approx(2 * (1 - np.exp(-10)), rel=10 * tol)


@slow
def test_a_plain_solve_takes_no_steps_for_the_sensitivities(make_problem):
    problem = make_problem(one_state("k - y", initial=1, top="t0 = 0"), "t,y\n10,0\n")
    solver = built(problem, SENSITIVITIES)
    solver.outputs(problem.guess)
    plain_steps = solver.work().steps
    solver.loss_and_gradient(problem.guess)
    assert plain_steps <= 5 < 20 <= solver.work().steps


@slow
def test_a_start_at_rest_has_its_sensitivity_controlled_beside_an_array_of_parameters():
    definition = {
        "t0": 0,
        "parameters": {"k": {"guess": np.array([0.1, 0.2])}, "y0": {"guess": 0}},
        "states": {"y": {"initial": "y0", "rate": lambda y, k: -xp.sum(k) * y}},
        "data": {"time": "t"},
        "observe": {"y": "y"},
    }
    problem = odearena.load(definition, pd.DataFrame({"t": [20.0], "y": [1.0]}))
    _, gradient = built(problem, SENSITIVITIES).loss_and_gradient(problem.guess)
    np.testing.assert_allclose(gradient, [0, 0, -2 * np.exp(-6)], rtol=1e-5)


@slow
@pytest.mark.parametrize("backend", [SENSITIVITIES, "diffrax-kvaerno5-forward", FIXED])
@pytest.mark.parametrize("name", ["everything", "fitted switching time on an input's switch"])
def test_gradients_cross_inputs_and_switches(make_problem, name, backend):
    exact = FOR_REFERENCE[name]
    problem = make_problem(exact.toml, exact.data)
    _, gradient = objective(problem, backend, tol=1e-9).loss_and_gradient(problem.guess)
    assert gradient_error(problem, gradient, exact.loss_and_gradient(problem.guess)[1]) < 1e-6


@slow
@pytest.mark.parametrize("backend", [SENSITIVITIES, FIXED])
@pytest.mark.parametrize("kind", ["aligned", "uneven"])
def test_the_gradient_of_a_stack_with_doses(kind, backend):
    problem = many_experiments.problem(kind, 4, "k")
    _, _, expected = many_experiments.exact(problem)
    _, gradient = built(problem, backend).loss_and_gradient(problem.guess)
    np.testing.assert_allclose(gradient, expected, atol=1e-7 * np.abs(expected).max())


def test_fixed_steps_meet_the_tolerance_and_may_span_several_readings(make_problem):
    times = np.linspace(0, 4, 81)
    problem = make_problem(one_state(), table(t=times, y=np.ones(81)))
    solver = built(problem, FIXED, tol=1e-6)
    np.testing.assert_allclose(solver.outputs(problem.guess)[:, 0], 2 * np.exp(-times), atol=1e-5)
    assert solver.work().steps < 20


TIMES = np.array([0.0, 0.1, 0.4, 1.0])
COUNT = 20
START = 1 + np.sin(np.arange(COUNT))
LOSSES = np.geomspace(0.5, 1e3, COUNT)


def coupling(offsets):
    """Gives a matrix with other entries on each of these diagonals, so that it is not symmetric."""
    diagonals = (np.eye(COUNT, k=offset) * (3 + offset) for offset in offsets)
    return sum(diagonals) * np.linspace(0.5, 1, COUNT)


def chain(offsets, starts):
    """Gives the problem y' = (b C − a L) y from c × start × START, for each of the starts."""
    matrix = coupling(offsets)
    tables = [
        pd.DataFrame({"id": number, "t": TIMES, "start": start, "first": 1.0, "tenth": 0.5})
        for number, start in enumerate(starts)
    ]
    definition = {
        "parameters": {
            "a": {"guess": 2.0},
            "b": {"guess": 0.7},
            "c": {"guess": 1.2},
            "start": {"column": "start"},
        },
        "states": {
            "y": {
                "shape": COUNT,
                "initial": lambda c, start: c * start * START,
                "rate": lambda y, a, b: b * (matrix @ y) - a * LOSSES * y,
            }
        },
        "data": {"time": "t", "group": "id"},
        "observe": {"first": "y[0]", "tenth": "y[9]"},
    }
    return odearena.load(definition, pd.concat(tables))


def chain_gradient(offsets, starts, p):
    def loss(a, b, c):
        matrix = b * coupling(offsets) - a * np.diag(LOSSES)
        states = np.array([expm(t * matrix) @ START for t in TIMES])[:, [0, 9]]
        return np.mean([(c * start * states - [1, 0.5]) ** 2 for start in starts])

    return np.array([loss(*(p + 1e-30j * direction)).imag / 1e-30 for direction in np.eye(3)])


@pytest.mark.parametrize(
    ("backend", "offsets", "starts", "batch"),
    [
        ("diffrax-kvaerno5-forward", (-1, 1), [1], 1),
        pytest.param("diffrax-kvaerno5-forward", (-2, -1), [1, 2], 2, marks=slow),
        pytest.param("diffrax-kvaerno5-forward", (0,), [1], 1, marks=slow),
        pytest.param("diffrax-kvaerno5-forward", (-1, 2), [1], 1, marks=slow),
        pytest.param("diffrax-kvaerno5", (-1, 1), [1, 2], 1, marks=slow),
        pytest.param("diffrax-kvaerno5", (1, 3), [1], 2, marks=slow),
    ],
)
def test_a_band_gives_the_gradient_of_the_matrix_exponential(backend, offsets, starts, batch):
    problem = chain(offsets, starts)
    assert problem.model.band == (max(0, -min(offsets)), max(0, *offsets))
    points = problem.guess * np.linspace(1, 1.5, batch)[:, None]
    _, gradients = built(problem, backend).loss_and_gradient(points.squeeze())
    expected = [chain_gradient(offsets, starts, p) for p in points]
    np.testing.assert_allclose(gradients.reshape(batch, 3), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "backend", ["diffrax-kvaerno5-forward", pytest.param("diffrax-kvaerno5", marks=slow)]
)
def test_a_tridiagonal_gradient_makes_no_dense_matrix(backend):
    import jax

    problem = odearena.load("fisher:n=123")
    driver = built(problem, backend).parts[0].solver.driver()
    program = str(jax.make_jaxpr(jax.grad(driver.objective))(problem.guess))
    assert "[123]" in program
    assert "123,123]" not in program
