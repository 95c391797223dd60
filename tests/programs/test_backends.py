"""One set of checks over every built-in backend, with the real libraries."""

import warnings
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from closed_forms import FOR_BACKENDS
from support import (
    COMPILED,
    CORE,
    DECAY_DATA,
    NETWORKS,
    NOTHING_TO_COMPILE,
    SOLVERS,
    case,
    gradient_error,
    objective,
    one_state,
    slow_if,
)

from odearena import Backend, Settings, Solver, SolverError, UnsupportedError
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.fitting.optimizer import Optimizer, minimise
from odearena.measures.gradient_scores import score_gradient
from odearena.programs import runtime
from odearena.programs.objective import Objective
from odearena.reference.cache import cached_at_guess

every_backend = pytest.mark.parametrize("backend", SOLVERS + NOTHING_TO_COMPILE)


def limit_for(backend):
    """BDF's global error is some hundred times its tolerance, and differences magnify it."""
    return 1e-5 if backend == "scipy-vode-fd" else 1e-6


def test_these_checks_cover_every_built_in_backend():
    assert set(builtin_backends()) == {*SOLVERS, *NOTHING_TO_COMPILE, *COMPILED, *NETWORKS}


@pytest.mark.parametrize("backend", SOLVERS)
@pytest.mark.parametrize("name", slow_if(CORE, lambda name: name == "pinn-pendulum"))
def test_gradient_and_fit_of_the_built_in_problems(name, backend):
    problem, expected = case("core", name)
    solver = objective(problem, backend)
    loss, gradient = solver.loss_and_gradient(problem.guess)
    assert loss == pytest.approx(expected["loss"], rel=1e-6)
    assert gradient_error(problem, gradient, expected["gradient"]) <= 1e-5
    if backend.startswith("torch") and name != "pvtol":
        return  # half a minute each; `odearena run --tol 1e-8` makes these fits
    fit = minimise(solver, problem.parameters, Optimizer("lbfgs", 500), 1e-8)
    optimum = list(expected["optimum"].values())
    assert problem.scored(fit.parameters) == pytest.approx(optimum, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *product(FOR_BACKENDS, SOLVERS[1:] + NOTHING_TO_COMPILE),
        ("everything", "diffrax-tsit5"),
        *(
            pytest.param(name, "diffrax-tsit5", marks=pytest.mark.slow)
            for name in FOR_BACKENDS
            if name != "everything"
        ),
        *(pytest.param("everything", name, marks=pytest.mark.slow) for name in COMPILED[:-2]),
        pytest.param("uneven steps", "numba-dopri5", marks=pytest.mark.slow),
        pytest.param("nanomoles", "torchode-tsit5-compiled", marks=pytest.mark.slow),
        pytest.param("uneven steps", "torchode-tsit5-fixed", marks=pytest.mark.slow),
    ],
)
def test_closed_forms(make_problem, name, backend):
    exact = FOR_BACKENDS[name]
    problem = make_problem(exact.toml, exact.data)
    loss, gradient = exact.loss_and_gradient(problem.guess)
    solver = objective(problem, backend, tol=1e-9)
    found = solver.loss_and_gradient(problem.guess)
    # BDF's global error is some hundred times its tolerance.
    is_cvodes_bdf = backend in ("casadi-cvodes", "casadi-cvodes-adjoint")
    assert found[0] == pytest.approx(loss, rel=1e-6 if is_cvodes_bdf else 1e-7, abs=0)
    # An adjoint that grows a billionfold gathers its relative error all the way.
    is_steep = (name, backend) == ("growth from a seed", "diffsol-bdf-adjoint")
    assert gradient_error(problem, found[1], gradient) < (1e-5 if is_steep else limit_for(backend))
    if name == "everything":
        outputs = solver.outputs(problem.guess)[problem.weights > 0]
        assert cached_at_guess(problem).outputs.error(outputs) < 1e-7
        if solver.has_jacobian:
            residuals, jacobian = solver.residuals_and_jacobian(problem.guess)
            assert gradient_error(problem, 2 * residuals @ jacobian, gradient) < limit_for(backend)


@every_backend
@pytest.mark.parametrize("name", ["pulse", "replicates"])
def test_traps_that_every_backend_must_get_right(name, backend):
    problem, expected = case("traps", name)
    _, gradient = objective(problem, backend).loss_and_gradient(problem.guess)
    assert gradient_error(problem, gradient, expected["gradient"]) < limit_for(backend)


@pytest.mark.parametrize("backend", SOLVERS)
@pytest.mark.parametrize("name", ["damped-backward", "equilibrium", "stiff-tracking"])
def test_no_wrong_gradient_passes_as_ok(name, backend):
    problem, expected = case("traps", name)
    try:
        found = objective(problem, backend, max_steps=1000).loss_and_gradient(problem.guess)
        score = score_gradient(cached_at_guess(problem), *found, tol=1e-8)
    except SolverError:
        assert name != "equilibrium"
    else:
        right = gradient_error(problem, found[1], expected["gradient"]) <= 1e-4
        assert right == (not score.complaint)


@pytest.mark.parametrize(
    "backend",  # diffsol has none
    [
        *SOLVERS,
        *(x for x in NOTHING_TO_COMPILE if "diffsol" not in x),
        "numba-dopri5",
        "cyrk-lsoda",
    ],
)
def test_the_step_limit_reaches_the_library(make_problem, backend):
    # An eighth-order method needs a faster decay to take three steps between two readings.
    rate = "-30*k*y" if backend == "scipy-dop853-fd" else "-k*y"
    problem = make_problem(one_state(rate), DECAY_DATA)
    if backend == "jax-odeint":  # which extrapolates without a word
        solver = objective(problem, backend, max_steps=2)
        assert abs(solver.outputs(problem.guess)[-1, 0] - 2 * np.exp(-2)) > 1e-3
    else:
        with pytest.raises(SolverError, match="limit of 2 steps"):
            objective(problem, backend, max_steps=2).outputs(problem.guess)


@every_backend
def test_readings_and_weights_are_arguments(make_problem, backend):
    problem = make_problem(one_state(), DECAY_DATA)
    settings = Settings(rtol=1e-9, atol=1e-9, max_steps=1000)
    solver = builtin_backends()[backend].load().build(problem.model, *problem.experiments, settings)
    readings, weights = np.zeros((3, 1)), np.zeros((3, 1))
    for t, reading in [(1, 0.5), (2, 3.0)]:
        weights[:], weights[t], readings[t] = 0, 2, reading  # in place, so no copy may be kept
        y = 2 * np.exp(-t)
        loss, (slope,) = solver.loss_and_gradient(problem.guess, readings, weights)
        assert [loss, slope] == pytest.approx(
            [2 * (y - reading) ** 2, -4 * (y - reading) * t * y], rel=1e-5
        )


@pytest.mark.parametrize(
    "backend", [*(name for name in SOLVERS if name != "scipy-fd"), "torchode-tsit5"]
)
def test_float32_is_really_float32(backend):
    problem, expected = case("core", "pvtol")
    solver = objective(problem, backend, tol=1e-5, dtype="float32")
    _, gradient = solver.loss_and_gradient(problem.guess)
    solver.check_placement()
    assert (gradient.astype("float32") == gradient).all()
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-3


def test_times_that_float32_cannot_separate_are_unsupported(make_problem):
    problem = make_problem(one_state(), "t,y\n1e8,2\n100000001,1\n")
    with pytest.raises(UnsupportedError, match="cannot tell the times apart"):
        objective(problem, "jax-odeint", dtype="float32")


def test_the_harness_adds_up_experiments(make_problem):
    first = make_problem(one_state(), "t,y\n0,2\n1,1\n")
    second = make_problem(one_state(top="t0 = 5"), "t,y\n7,1\n")
    both = replace(first, experiments=first.experiments + second.experiments)
    solver = objective(both, "scipy-fd")
    t = np.array([0, 1, 2])
    y = 2 * np.exp(-t)
    loss, (slope,) = solver.loss_and_gradient(both.guess)
    assert solver.outputs(both.guess)[:, 0] == pytest.approx(y)
    misfit = y - [2, 1, 1]
    assert [loss, slope] == pytest.approx([np.mean(misfit**2), np.mean(-2 * misfit * t * y)])


def test_diffrax_needs_only_what_it_uses(monkeypatch):
    for name in ("ForwardMode", "ClipStepSizeController"):  # which diffrax 0.6.0 does not have
        monkeypatch.delattr(f"diffrax.{name}")
    problem, expected = case("core", "pvtol")
    _, gradient = objective(problem, "diffrax-tsit5").loss_and_gradient(problem.guess)
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-5


def repeated(make_problem, outputs, loss_and_gradient):
    problem = make_problem(one_state(), DECAY_DATA)
    solver = Solver(outputs=outputs, loss_and_gradient=loss_and_gradient)
    backend = Backend(name="mine", build=lambda *_: solver)
    return Objective(backend, problem, Settings(rtol=1, atol=1, max_steps=1)).for_repeats()


def test_timed_repeats_protect_p_from_a_backend_that_writes_to_it(make_problem):
    def doubled(p):
        p *= 2
        return p

    timed = repeated(
        make_problem, lambda p: np.full((3, 1), doubled(p)), lambda p, *_: (0.0, doubled(p))
    )
    p = np.ones(1)
    for _ in range(3):
        assert timed.outputs(p).tolist() == [[2]] * 3
        assert timed.loss_and_gradient(p)[1].tolist() == [2]


def test_timed_repeats_include_the_conversion_of_a_result(make_problem):
    timed = repeated(make_problem, lambda p: [[1], [2], [3]], lambda p, *_: (np.ones(()), 2 * p))
    p = np.ones(1)
    for _ in range(3):
        assert type(timed.outputs(p)) is np.ndarray
        assert type(timed.loss_and_gradient(p)[0]) is float


def test_timed_repeats_copy_nothing_for_a_backend_that_needs_no_care(make_problem):
    timed = repeated(make_problem, lambda p: np.ones(3), lambda p, *_: (0.0, p))
    p = np.ones(1)
    assert [timed.loss_and_gradient(p)[1] is p for _ in range(3)] == [False, True, True]
    with pytest.raises(SolverError, match=r"shape \(3,\), not \(3, 1\)"):
        timed.outputs(p)


def test_differences_stay_within_the_bounds(make_problem):
    problem = make_problem(
        one_state("k + sqrt(k)^6", k="{ guess = 0, min = 0 }"), "t,y\n0,2\n1,3\n"
    )
    _, gradient = objective(problem, "scipy-fd").loss_and_gradient(problem.guess)
    assert gradient == pytest.approx([-1])


def test_numba_takes_a_negative_power_of_zero_in_a_branch_that_is_not_taken(make_problem):
    problem = make_problem(one_state("k + where(y > 9, y^-2, 0)", initial=0), DECAY_DATA)
    assert objective(problem, "numba-dopri5").outputs(problem.guess)[:, 0] == pytest.approx(
        [0, 1, 2]
    )


@pytest.mark.parametrize(
    "backend", ["numba-dopri5", "casadi-cvodes", "diffsol-bdf", "diffsol-tsit45", "heyoka-taylor"]
)
def test_sensitivities_under_error_control_are_right_at_an_equilibrium(backend):
    problem, expected = case("traps", "equilibrium")
    _, gradient = objective(problem, backend).loss_and_gradient(problem.guess)
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-6


@pytest.mark.parametrize(
    "backend", ["casadi-cvodes", "cyrk-lsoda", "diffrax-kvaerno5", "diffsol-bdf", "scipy-lsoda-fd"]
)
def test_stiff_backends_give_the_figures_of_sundials(backend):
    problem = load_problem("robertson")
    solver = objective(problem, backend, tol=1e-9)
    assert solver.outputs(problem.truth)[-1] == pytest.approx([0.71583, 9.1856e-6, 0.28416], 2e-5)
    _, jacobian = solver.residuals_and_jacobian(problem.truth)
    assert jacobian[-3, 0] * problem.reading_count**0.5 == pytest.approx(-4.2475, 2e-5)


@pytest.mark.parametrize(
    "backend", ["casadi-cvodes", "cyrk-lsoda", "diffsol-bdf", "scipy-lsoda-fd"]
)
def test_a_fast_transient_in_a_long_record(backend, make_problem):
    # y = 1 - exp(-1e9 k t) rises within 1e-13 of the record.
    toml = one_state("1e9*k*(1 - y)", initial=0)
    problem = make_problem(toml, "t,y\n0,0\n1e-9,0\n1e4,1\n")
    solver, k = objective(problem, backend, tol=1e-9), problem.guess[0]
    assert solver.outputs(problem.guess).ravel() == pytest.approx([0, 1 - np.exp(-k), 1], abs=1e-6)
    slope = 2 / 3 * (1 - np.exp(-k)) * np.exp(-k)
    assert solver.loss_and_gradient(problem.guess)[1] == pytest.approx([slope], rel=1e-4)


@pytest.mark.parametrize("backend", ["casadi-cvodes", "diffrax-kvaerno5", "scipy-lsoda-fd"])
def test_stiff_backends_on_measurements(backend):
    problem, expected = case("measured", "stat5")
    _, gradient = objective(problem, backend).loss_and_gradient(problem.guess)
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-5


@pytest.mark.parametrize(
    "backend", ["numba-dopri5", "casadi-cvodes", "scipy-lsoda-fd", "torchode-tsit5"]
)
def test_one_member_that_blows_up_fails_its_batch(make_problem, backend):
    problem = make_problem(one_state("k*y^2", k="{ guess = 0.1 }"), DECAY_DATA)
    with pytest.raises(SolverError):  # y = 2 / (1 − 2kt)
        objective(problem, backend, 1e-4, max_steps=300).outputs(np.array([[0.1], [1.0], [0.1]]))


def test_another_tolerance_compiles_nothing(make_problem):
    problem = make_problem(one_state(), "t,y\n0,2\n9,0\n")
    loose = objective(problem, "diffrax-tsit5-forward", tol=1e-3, sweep=True)
    rough, few = loose.outputs(problem.guess)[1, 0], loose.work().steps
    compilations = runtime.compilation_counter("jax")
    before = compilations()
    tight = loose.with_tolerance(Settings(rtol=1e-11, atol=1e-11, max_steps=1000))
    assert (
        abs(tight.outputs(problem.guess)[1, 0] - 2 * np.exp(-9))
        < 1e-10
        < abs(rough - 2 * np.exp(-9))
    )
    assert (compilations(), tight.work().steps > 5 * few) == (before, True)


@pytest.mark.parametrize("bounds", ["", ", max = 1"])
def test_a_loose_tolerance_takes_one_sided_differences(make_problem, bounds):
    rate = "-k*y" if not bounds else "-k*y + sqrt(1 - k)^4"  # which has no value above the bound
    problem = make_problem(one_state(rate, k=f"{{ guess = 1{bounds} }}"), "t,y\n0,2\n1,0\n")
    solver = objective(problem, "scipy-dop853-fd", tol=1e-5)
    assert len(solver.parts[0].solver.driver().shifts(0, 1.0)) == 1
    assert solver.loss_and_gradient(problem.guess)[1] == pytest.approx([-4 * np.exp(-2)], rel=1e-4)


def test_vode_takes_the_band_of_a_large_stiff_model():
    problem = load_problem("fisher:n=100")
    _, gradient = objective(problem, "scipy-vode-fd").loss_and_gradient(problem.guess)
    assert cached_at_guess(problem).gradient.error(gradient) < 1e-4


@pytest.mark.parametrize("backend", ["scipy-dop853-fd", "scipy-vode-fd"])
def test_a_solve_turns_no_other_librarys_warning_into_an_error(make_problem, backend):
    problem = make_problem(one_state(), DECAY_DATA)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        objective(problem, backend).outputs(problem.guess)
        warnings.warn("from elsewhere", UserWarning, stacklevel=1)
    assert [str(each.message) for each in caught] == ["from elsewhere"]
