"""Cases on which a library goes wrong if it is called badly, and the causes that rows name."""

import numpy as np
import pytest
import sympy
from closed_forms import FOR_REFERENCE
from hard_models import HARD, T, after, model
from support import CASES, DECAY_DATA, case, gradient_error, objective, one_state

import odearena
from odearena import Backend, Settings, SolverError, UnsupportedError, torch_solver
from odearena.catalog.backends import builtin_backends
from odearena.measures.builders import solver_builder
from odearena.measures.cell import Cell
from odearena.measures.failures import explained, unfollowed_switch
from odearena.measures.gradient_scores import score_entries
from odearena.programs.objective import Objective
from odearena.reference.cache import cached_at_guess

FITTED_SWITCHES = {
    "on an input's switch": FOR_REFERENCE["fitted switching time on an input's switch"],
    "at the start": FOR_REFERENCE["delay guessed to be zero"],
    "two at one time": HARD["two equal lags"],
    "just after the start": model(
        lambda a, k: np.exp(-k * after(T - (a - 0.9999999))),
        guess={"a": 1.0, "k": 0.5},
        y=(1, "where(t > a - 0.9999999, -k*y, 0)"),
    ),
    "a window whose end is a quotient": model(
        lambda a, k: np.exp(-k * (after(T - a) - after(T - 2 / k))),
        guess={"a": 1.1, "k": 0.5},
        y=(1, "where(a < t, where(2 - k*t > 0, -k*y, 0), 0)"),
    ),
}


def assert_right(problem, exact, backend):
    loss, gradient = exact.loss_and_gradient(problem.guess)
    found = objective(problem, backend, tol=1e-9).loss_and_gradient(problem.guess)
    assert found[0] == pytest.approx(loss, rel=1e-6)
    assert gradient_error(problem, found[1], gradient) < 1e-6


@pytest.mark.parametrize("name", FITTED_SWITCHES)
@pytest.mark.parametrize(
    "backend",
    [
        *("casadi-cvodes", "casadi-cvodes-adjoint", "diffsol-bdf", "heyoka-taylor"),
        *("diffrax-tsit5-forward", "torchdiffeq-adjoint", "torchode-tsit5", "casadi-rk4"),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                *("cyrk-dop853", "numba-dopri5", "jax-odeint", "torchdiffeq-backprop"),
                *("diffrax-dopri5-backsolve", "diffrax-kvaerno5", "diffrax-tsit5"),
            )
        ),
    ],
)
def test_the_gradient_follows_a_fitted_switch(make_problem, backend, name):
    exact = FITTED_SWITCHES[name]
    assert_right(make_problem(exact.toml, exact.data), exact, backend)


@pytest.mark.parametrize("backend", ["casadi-cvodes", "casadi-cvodes-adjoint", "diffsol-bdf"])
def test_a_fitted_switch_at_the_very_time_of_a_reading(make_problem, backend):
    """A guess is often a round number. The last of these leaves no room for a step after it."""
    toml = one_state("where(t < k, 0, 1)", initial=0, k="{ guess = 1 }")
    solver = objective(make_problem(toml, "t,y\n0,0\n1,0\n2,0\n4,0\n"), backend, tol=1e-9)
    for k in (1.0, 2.0, np.nextafter(4, 0)):
        y = np.maximum(np.array([0, 1, 2, 4]) - k, 0)
        loss, gradient = solver.loss_and_gradient(np.array([k]))
        assert [loss, *gradient] == pytest.approx([np.mean(y**2), -2 * np.mean(y)], abs=1e-6)


@pytest.mark.parametrize("backend", ["jax-odeint", "numba-dopri5", "scipy-fd"])
def test_the_fitted_window_in_the_other_ways_of_restarting(make_problem, backend):
    exact = FITTED_SWITCHES["a window whose end is a quotient"]
    assert_right(make_problem(exact.toml, exact.data), exact, backend)


@pytest.mark.parametrize(
    "exact",
    [
        FOR_REFERENCE["switch on the state"],
        FOR_REFERENCE["band on a ramped input"],
        HARD["window in a decaying state"],
        HARD["switch within a switch"],
        model(
            lambda k: 1 - k * T + after(k * T - 1) ** 2 / 2 / k,
            "x + y",
            x=(1, "-k"),
            y=(0, "max(-x, 0)"),
        ),
    ],
    ids=["jump", "ramp", "window", "nested", "kink"],
)
def test_heyoka_stops_at_a_switch_on_the_state(make_problem, exact):
    assert_right(make_problem(exact.toml, exact.data), exact, "heyoka-taylor")


def test_a_switch_at_the_time_of_a_reading_in_float32(make_problem):
    """In float64, the reading's 0.3 is another time than the switch's 0.3 in float32."""
    toml = one_state("where(t < k, 0, 1)", initial=0, k="{ guess = 0.3 }")
    problem = make_problem(toml, "t,y\n0,0\n0.3,0\n1,0\n")
    solver = objective(problem, "torchdiffeq-backprop", tol=1e-5, dtype="float32")
    _, gradient = solver.loss_and_gradient(problem.guess)
    assert gradient == pytest.approx([-2 * 0.7 / 3], rel=1e-4)


def test_a_backend_that_cannot_be_told_of_the_switch_is_said_to_be_so():
    problem, _ = case("hard", "fitted-switch")

    def build(model, experiment, settings):
        import torch
        import torchdiffeq

        rate = model.functions("torch").rate

        def trajectory(y0, p):
            times = torch.tensor(experiment.times)
            return torchdiffeq.odeint(lambda t, y: rate(t, y, None, p), y0, times, atol=1e-7)

        return torch_solver(trajectory, model, experiment, settings)

    backend = Backend(name="straight through", framework="torch", build=build)
    settings = Settings(rtol=1e-7, atol=1e-7, max_steps=1000)
    found = Objective(backend, problem, settings).loss_and_gradient(problem.guess)
    score = score_entries(problem, cached_at_guess(problem), *found, settings.rtol)
    assert "finds no gradient by s" in score.complaint
    assert "has no way to be told of that switch" in unfollowed_switch(problem, backend)


def test_diffrax_gets_past_a_step_at_the_time_zero(make_problem):
    """Such a record has its baseline at negative times, and then a stimulus."""
    toml = one_state("u - k*y", extra='[inputs]\nu = { column = "u", hold = "step" }')
    problem = make_problem(toml, "t,u,y\n-3,0,1\n0,1,1\n2,1,1\n")
    outputs = objective(problem, "diffrax-tsit5", tol=1e-9).outputs(np.array([1.0]))
    assert outputs.ravel() == pytest.approx([2, 2 * np.exp(-3), 1 + 2 * np.exp(-5) - np.exp(-2)])


def test_kvaerno5_restarts_at_each_switch():
    problem, _ = case("core", "pvtol")
    solver = objective(problem, "diffrax-kvaerno5", tol=1e-6)
    outputs = solver.outputs(problem.truth)
    assert outputs == pytest.approx(problem.readings, abs=1e-5)
    assert solver.work().steps <= 300


@pytest.mark.slow
def test_a_backward_solve_that_fails_is_reported(tmp_path):
    problem, backend = CASES / "hard" / "hidden-backsolve.toml", "diffrax-dopri5-backsolve"
    rows = odearena.run(problem, backend, measure="gradient", out=tmp_path / "run")
    assert rows["status"].tolist() == ["failed"]
    assert "gave up in its backward solve" in rows["reason"].item()


@pytest.mark.parametrize("backend", ["jax-odeint", "torchdiffeq-adjoint"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_other_adjoints_name_their_backward_solve(backend, batch):
    problem, _ = case("hard", "hidden-backsolve")
    with pytest.raises(SolverError, match=r"backward solve.*unstable under strong damping"):
        objective(problem, backend, 1e-6).loss_and_gradient(np.tile(problem.guess, (*batch, 1)))


def test_a_forward_solve_that_fails_is_not_blamed_on_the_adjoint(make_problem):
    problem = make_problem(one_state("k*y^2"), DECAY_DATA)
    cell = Cell(problem, builtin_backends()["torchdiffeq-adjoint"])
    with pytest.raises(SolverError, match="may blow up") as failure:
        solver_builder(cell, 1.0).build().loss_and_gradient(problem.guess)
    assert "backward" not in str(failure.value)


@pytest.mark.parametrize(
    "backend",
    ["casadi-cvodes", "casadi-cvodes-adjoint", "diffsol-bdf", "heyoka-taylor", "scipy-fd"],
)
@pytest.mark.parametrize("name", ["nanoseconds", "guess-zero"])
def test_odd_scales_of_time_and_of_a_parameter(name, backend):
    problem, expected = case("hard", name)
    _, gradient = objective(problem, backend).loss_and_gradient(problem.guess)
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-5


@pytest.mark.parametrize("backend", ["casadi-cvodes", "heyoka-taylor", "scipy-fd"])
def test_atol_resolves_a_tiny_state_that_is_read(backend):
    problem, expected = case("hard", "tiny-beside-large")
    _, gradient = objective(problem, backend).loss_and_gradient(problem.guess)
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-4


def test_atol_resolves_a_long_decay_that_is_read_on_a_log_scale(make_problem):
    toml = one_state(observe='{ model = "y", transform = "log" }')
    problem = make_problem(toml, "t,y\n0,2\n20,2\n40,2\n")
    loss, (slope,) = objective(problem, "scipy-fd", tol=1e-6).loss_and_gradient(problem.guess)
    assert [loss, slope] == pytest.approx([2000 / 3, 4000 / 3], rel=1e-4)  # the residuals are −k t


def test_atol_ignores_a_tiny_state_that_the_loss_cannot_feel(make_problem):
    toml = one_state().replace(
        "[observe]", 'x = { initial = 0, rate = "1e-15*y" }\n[observe]\nx = "x"'
    )
    problem = make_problem(toml, "t,y,x\n0,2,0\n1,1,0\n")
    assert cached_at_guess(problem).survey.state_scale == 2


def test_casadi_reaches_a_reading_that_is_early_in_a_long_record(make_problem):
    problem = make_problem(one_state(), "t,y\n0,2\n1,1\n1e11,0\n")
    assert objective(problem, "casadi-cvodes").outputs(problem.guess)[1, 0] == pytest.approx(
        2 / np.e
    )


@pytest.mark.parametrize("k", [5e-9, 3e9])
def test_a_fit_from_a_guess_of_zero_finds_any_size(k):
    t = np.linspace(0, 2 / k, 9)
    problem = {
        "parameters": {"k": {"guess": 0}},
        "states": {"y": {"initial": 1, "rate": "-k*y"}},
        "data": {"time": "t"},
        "observe": {"y": "y"},
    }
    found = odearena.fit(problem, data={"t": t, "y": np.exp(-k * t)})
    assert (found.status, found.parameters["k"]) == ("ok", pytest.approx(k, rel=1e-5))


def test_a_weak_effect_that_levels_off_leaves_the_size_at_one(make_problem):
    problem = make_problem(one_state("1e-6*tanh(k) - y", k="{ guess = 0 }"), DECAY_DATA)
    assert problem.sizes.tolist() == [1]


@pytest.mark.parametrize("backend", ["casadi-cvodes", "diffsol-bdf", "heyoka-taylor"])
def test_a_singular_start_is_named_and_no_blow_up_is_suggested(backend):
    problem, _ = case("hard", "hill-ratio-form")
    with pytest.raises(SolverError) as failure:
        objective(problem, backend).loss_and_gradient(problem.guess)
    reason = explained(str(failure.value), problem)
    assert "singular at the start" in reason
    assert "blow" not in reason
    assert explained(str(failure.value), odearena.load("pendulum")) == str(failure.value)


def test_a_rate_that_is_infinite_after_a_lag_is_named():
    problem, _ = case("singular", "weibull-fitted-lag")
    with pytest.raises(SolverError) as failure:
        objective(problem, "scipy-fd").loss_and_gradient(problem.guess)
    assert "infinite at the lag" in explained(str(failure.value), problem)


def test_diffsol_refuses_what_it_lacks_and_what_it_would_hang_on(make_problem):
    lacking = make_problem(one_state("atan(k*y)"), DECAY_DATA)
    with pytest.raises(UnsupportedError, match="atan"):
        objective(lacking, "diffsol-bdf").outputs(lacking.guess)
    undefined = make_problem(one_state("sqrt(k)*y"), DECAY_DATA)
    with pytest.raises(SolverError, match="not finite"):
        objective(undefined, "diffsol-tsit45").outputs(-undefined.guess)


@pytest.mark.parametrize("backend", ["diffsol-bdf", "diffsol-tsit45"])
@pytest.mark.parametrize(
    ("rate", "k"),
    [
        ("-y/(u + k)", 0.0),
        ("sqrt(u + k - 0.5)", 0.0),
        ("where(u < 0.5, sqrt(k), 1)", -1.0),
        ("u*sqrt(k)", -1.0),
        ("u*(k - 1)*y*y", 1e3),
    ],
)
def test_diffsol_ends_where_the_rate_is_not_finite_at_a_restart(make_problem, backend, rate, k):
    text = one_state(rate) + '[inputs]\nu = { column = "u", hold = "step" }\n'
    problem = make_problem(text, "t,y,u\n0,2,1\n1,1,0\n2,1,1\n3,1,1\n")
    with pytest.raises(SolverError):
        objective(problem, backend).outputs(np.array([k]))


def test_lsoda_refuses_a_jacobian_that_would_not_fit():
    problem = odearena.load("neural-ode:width=2000")
    solver = solver_builder(Cell(problem, builtin_backends()["cyrk-lsoda"]), 1.0).build()
    with pytest.raises(UnsupportedError, match="dense Jacobian of 20,006"):
        solver.loss_and_gradient(problem.guess)


def test_the_initial_state_in_sympy(make_problem):
    eq = odearena.sympy_equations(make_problem(one_state(initial='"3*k^2"'), DECAY_DATA).model)
    assert float(eq.initial[0].subs(eq.p[0], 2)) == 12


@pytest.mark.parametrize("y", [-2.0, 0.0, 0.5, 1.0, 3.0])
def test_the_model_in_sympy(make_problem, y):
    rate = (
        "where(0 < y <= 1, k, 2) + where(y == 3, 5, 0) + max(y, k) - min(y, 0) + abs(y)*sign(y - 1)"
    )
    eq = odearena.sympy_equations(make_problem(one_state(rate), DECAY_DATA).model)
    known = {eq.y[0]: y, eq.p[0]: 0.7}
    for symbol, surface in eq.switches.items():
        known[symbol] = sympy.sign(surface.subs(known))
    found = eq.rate[0].subs(known).replace(sympy.Function("where"), lambda c, a, b: a if c else b)
    steps = (0.7 if 0 < y <= 1 else 2) + 5 * (y == 3)
    assert float(found) == pytest.approx(steps + max(y, 0.7) - min(y, 0) + abs(y) * np.sign(y - 1))


def test_dopri8_keeps_stopping_at_readings_that_are_evenly_spaced(make_problem):
    """At some of these tolerances a step is as long as a gap, and would land on the next stop."""
    times = 0.7 * np.arange(41)
    spring = model(
        lambda w: np.cos(np.sqrt(w) * times),
        times=times,
        guess={"w": 1.0},
        y=(1, "v"),
        v=(0, "-w*y"),
    )
    problem = make_problem(spring.toml, spring.data)
    for tol in np.logspace(-7, -8, 11):
        found = objective(problem, "torchdiffeq-dopri8", tol=tol).outputs(problem.guess)
        np.testing.assert_allclose(found.ravel(), np.cos(times), rtol=0, atol=10 * tol)
