"""diffsol's adjoint, on what its driver adds to one smooth solve, and diffsol's panics."""

import many_experiments
import numpy as np
import pydiffsol
import pytest
from closed_forms import FOR_BACKENDS, FOR_REFERENCE, ClosedForm
from hard_models import HARD, T, after, model
from support import DECAY_DATA, ROOT, gradient_error, objective, one_state, table

import odearena
from odearena import Settings, SolverError, xp
from odearena.catalog.backends import builtin_backends
from odearena.measures.failures import outcome_of
from odearena.programs.objective import Objective
from odearena.reference.cache import cached_at_guess

ADJOINTS = ["diffsol-bdf-adjoint", "diffsol-tsit45-adjoint"]
EXACT = {
    "inputs, gaps and a fitted start": FOR_BACKENDS["everything"],
    "a fitted switch on an input's": FOR_REFERENCE["fitted switching time on an input's switch"],
    "a fitted switch at the start": FOR_REFERENCE["delay guessed to be zero"],
    "two fitted switches at one time": HARD["two equal lags"],
    "a piece that is a ten millionth of the record": model(
        lambda a, k: np.exp(-k * after(T - (a - 0.9999999))),
        guess={"a": 1.0, "k": 0.5},
        y=(1, "where(t > a - 0.9999999, -k*y, 0)"),
    ),
    "a state that changes by less than 1%": model(
        lambda k: np.exp(-k * T), guess={"k": 1e-4}, y=(1, "-k*y")
    ),
    "no parameter in the solve": model(lambda k: k * np.exp(-T), "k*y", y=(1, "-y")),
    "a clock that shows a date": ClosedForm(
        one_state("k*cos(1e3*(t - 1.7e9))", initial=0),
        table(t=1.7e9 + np.arange(4) / 512, y=np.zeros(4)),
        lambda k: k * np.sin(1e3 * np.arange(4) / 512) / 1e3,
    ),
}


def built(problem, backend, tol):
    """It is built without the reference, which would take longer than the test."""
    settings = Settings(rtol=tol, atol=tol, max_steps=1000)
    return Objective(builtin_backends()[backend].load(), problem, settings)


@pytest.fixture
def compiled(monkeypatch):
    """The codes that diffsol has compiled."""
    codes = []
    compile_ode = pydiffsol.Ode

    def counting(code, **choices):
        codes.append(code)
        return compile_ode(code, **choices)

    monkeypatch.setattr(pydiffsol, "Ode", counting)
    return codes


@pytest.mark.parametrize("name", EXACT)
def test_the_adjoint_gives_the_closed_form(make_problem, name):
    exact = EXACT[name]
    problem = make_problem(exact.toml, exact.data)
    loss, gradient = built(problem, "diffsol-bdf-adjoint", 1e-11).loss_and_gradient(problem.guess)
    right_loss, right_gradient = exact.loss_and_gradient(problem.guess)
    assert loss == pytest.approx(right_loss, rel=1e-6, abs=0)
    assert gradient_error(problem, gradient, right_gradient) < 1e-6


@pytest.mark.parametrize("backend", ADJOINTS)
def test_experiments_with_doses_and_ramps_share_their_code(backend, compiled):
    problem = many_experiments.problem("shifted", 6, each="F")
    solver = built(problem, backend, 1e-10)
    outputs, loss, gradient = many_experiments.exact(problem)
    computed = np.hstack(solver.loss_and_gradient(problem.guess))
    assert computed == pytest.approx([loss, *gradient], rel=1e-6)
    assert len(compiled) <= len({experiment.layout for experiment in problem.experiments}) < 6
    assert solver.outputs(problem.guess)[problem.weights > 0] == pytest.approx(outputs, rel=1e-7)


def test_the_jacobian_is_compiled_only_when_it_is_asked_for(make_problem, compiled):
    problem = make_problem(one_state(), DECAY_DATA)
    solver = built(problem, "diffsol-bdf-adjoint", 1e-9)
    _, gradient = solver.loss_and_gradient(problem.guess)
    assert len(compiled) == 1
    residuals, jacobian = solver.residuals_and_jacobian(problem.guess)
    assert len(compiled) == 2
    assert 2 * residuals @ jacobian == pytest.approx(gradient, rel=1e-6)


@pytest.mark.parametrize("backend", ["diffsol-bdf", "diffsol-bdf-adjoint"])
def test_a_tall_matrix_of_parameters_keeps_its_order(backend):
    """y' = W c, so y = t W c."""
    c = np.array([1.0, -2.0])
    definition = {
        "parameters": {"W": {"guess": np.arange(1.0, 7).reshape(3, 2)}},
        "states": {"y": {"initial": np.zeros(3), "rate": lambda W: W @ c}},
        "data": {"time": "t"},
        "observe": {"z": lambda y: y @ np.array([1.0, 2, 4])},
    }
    problem = odearena.load(definition, {"t": [0, 1], "z": [0, 0]})
    _, gradient = built(problem, backend, 1e-9).loss_and_gradient(problem.guess)
    z = np.array([1, 2, 4]) @ problem.guess.reshape(3, 2) @ c
    assert gradient == pytest.approx(z * np.outer([1, 2, 4], c).ravel())


@pytest.mark.parametrize("backend", ["diffsol-bdf", "diffsol-bdf-adjoint"])
def test_a_ring_without_a_band_is_solved_with_sparse_matrices(backend):
    """A wave on the ring decays at the rate D λ, for an eigenvalue −λ of the differences."""
    angles = 2 * np.pi * np.arange(64) / 64
    ring = {"initial": np.cos(8 * angles), "rate": lambda u, D: D * differences(u)}
    definition = {
        "parameters": {"D": {"guess": 2.0}},
        "states": {"u": ring},
        "data": {"time": "t"},
        "observe": {"z": "u[0]"},
    }
    problem = odearena.load(definition, {"t": [0, 1], "z": [1, 0]})
    assert problem.model.band is None
    assert problem.model.is_sparse
    eigenvalue = 2 - 2 * np.cos(8 * angles[1])
    _, gradient = built(problem, backend, 1e-9).loss_and_gradient(problem.guess)
    assert gradient == pytest.approx([-eigenvalue * np.exp(-4 * eigenvalue)], rel=1e-5)


def differences(u):
    return xp.roll(u, 1) - 2 * u + xp.roll(u, -1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["diffsol-bdf", *ADJOINTS])
def test_every_array_operation_gives_the_references_gradient(backend):
    problem = odearena.load(str(ROOT / "tests" / "array_model.py"))
    _, gradient = objective(problem, backend, tol=1e-10).loss_and_gradient(problem.guess)
    assert cached_at_guess(problem).gradient.error(gradient) < 1e-5


def test_a_panic_is_a_failure_after_which_the_solver_still_works(make_problem, monkeypatch):
    """Without its clock, diffsol panics where the state hardly changes."""
    backend = builtin_backends()["diffsol-bdf-adjoint"].load()
    names = backend.build.func.__globals__
    print_model = names["diffsl_model"]
    monkeypatch.setitem(names, "diffsl_model", lambda model, clock: print_model(model, clock=1e-30))
    problem = make_problem(one_state(), "t,y\n0,2\n1,0\n")
    solver = Objective(backend, problem, Settings(rtol=1e-9, atol=1e-9, max_steps=1000))
    with pytest.raises(SolverError, match=r"panicked.*outside of the checkpoints") as failure:
        solver.loss_and_gradient(np.array([1e-4]))
    assert outcome_of(failure.value).status == "failed"
    _, gradient = solver.loss_and_gradient(np.array([1.0]))
    assert gradient == pytest.approx([-4 * np.exp(-2)], rel=1e-6)
