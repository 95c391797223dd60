"""The baseline's own integrators, its sines, and CyRK's band."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from closed_forms import FOR_BACKENDS
from scipy.linalg import expm
from support import gradient_error, objective, one_state

import odearena
from odearena import Settings, SolverError
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.model.numba_model import numba_source
from odearena.model.printing.sines import sin_and_cos
from odearena.programs.objective import Objective

CELLS = 40
FLOW = np.eye(CELLS, k=-2) + 2 * np.eye(CELLS, k=1) - 3 * np.eye(CELLS)
START = np.sin(np.linspace(0.1, 3, CELLS))
TIMES = np.array([0, 0.1, 0.5, 1])


def test_sines_are_within_two_units_in_the_last_place():
    draw = np.random.default_rng(0)
    sizes = 10 ** draw.uniform(-8, 9, 1500) * draw.choice([-1, 1], 1500)
    near_zeros = np.pi / 2 * draw.integers(-600_000, 600_000, 300)
    between_quadrants = np.pi / 4 * np.arange(-9, 10)
    with mpmath.workdps(40):
        for angle in [*sizes, *near_zeros, *between_quadrants, *draw.uniform(-7, 7, 1000)]:
            exact = (mpmath.sin(angle), mpmath.cos(angle))
            for value, right in zip(sin_and_cos(angle), exact, strict=True):
                assert abs(value - right) <= 2 * np.spacing(abs(float(right)))


def test_a_long_constant_start_is_printed_as_one_loop():
    model = load_problem("fisher:n=200").model
    kernels = numba_source(model, sensitivities=True)
    z = np.full(600, np.nan)
    kernels.initial(0.0, np.empty(0), np.ones(2), np.empty(kernels.scratch_size), z)
    assert z[:200] == pytest.approx(np.sin(np.pi * np.arange(1, 201) / 201))
    assert not z[200:].any()
    assert len(kernels.initial.source.splitlines()) < 10


def test_dop853_interpolates_to_its_tolerance_between_long_steps(make_problem):
    times = np.linspace(0, 6, 121)
    data = "t,y\n" + "".join(f"{t},0\n" for t in times)
    problem = make_problem(one_state("-k*sin(y)"), data)
    solver = objective(problem, "numba-dop853", tol=1e-10)
    _, gradient = solver.loss_and_gradient(problem.guess)
    y = 2 * np.arctan(np.tan(1) * np.exp(-times))
    assert gradient == pytest.approx([np.mean(2 * y * -times * np.sin(y))], rel=1e-9)
    assert solver.work().steps < 35


@pytest.mark.slow
@pytest.mark.parametrize("name", FOR_BACKENDS)
def test_dop853_on_closed_forms(make_problem, name):
    exact = FOR_BACKENDS[name]
    problem = make_problem(exact.toml, exact.data)
    _, gradient = objective(problem, "numba-dop853", tol=1e-9).loss_and_gradient(problem.guess)
    assert gradient_error(problem, gradient, exact.loss_and_gradient(problem.guess)[1]) < 1e-7


def banded_chain(max_steps):
    """A stiff chain with an uneven band, a fitted start, and an input that steps."""
    problem = odearena.load(
        {
            "parameters": {"k": {"guess": 3.0}, "a": {"guess": 1.5}},
            "inputs": {"speed": {"column": "speed", "hold": "step"}},
            "states": {
                "y": {
                    "shape": CELLS,
                    "initial": lambda a: a * START,
                    "rate": lambda y, k, speed: k * speed * (FLOW @ y),
                }
            },
            "data": {
                "file": pd.DataFrame({"t": TIMES, "speed": [1, 1, 1e3, 1e3], "x": 0.0}),
                "time": "t",
            },
            "observe": {"x": "y[7]"},
        }
    )
    assert problem.model.band == (2, 1)
    settings = Settings(rtol=1e-9, atol=1e-9, max_steps=max_steps)
    return problem, Objective(builtin_backends()["cyrk-lsoda"].load(), problem, settings)


def chain_gradient(k, a):
    elapsed = np.array([0, 0.1, 0.5, 500.5])
    ys = np.array([expm(k * time * FLOW) @ START for time in elapsed])
    x = a * ys[:, 7]
    return [np.mean(2 * x * a * elapsed * (ys @ FLOW[7])), np.mean(2 * x * ys[:, 7])]


def test_lsoda_solves_a_stiff_band_with_its_sensitivities():
    problem, solver = banded_chain(10_000)
    _, gradient = solver.loss_and_gradient(problem.guess)
    assert gradient == pytest.approx(chain_gradient(3, 1.5), rel=1e-6)
    # A dense Jacobian takes 2,300 steps, and a band that is too narrow takes twice as many.
    assert solver.work().steps < 2600


@pytest.mark.slow
def test_lsoda_with_a_band_takes_a_batch():
    _, solver = banded_chain(10_000)
    points = np.array([[3, 1.5], [2, 1], [4, 0.5], [1, 2]])
    expected = np.array([chain_gradient(*point) for point in points])
    assert solver.loss_and_gradient(points)[1] == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_lsoda_with_a_band_keeps_the_step_limit():
    problem, solver = banded_chain(20)
    with pytest.raises(SolverError, match="limit of 20 steps"):
        solver.loss_and_gradient(problem.guess)
