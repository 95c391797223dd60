"""Fitted sigmas, priors and a start at steady state, in odearena's own problem files."""

import json

import numpy as np
import pytest
from scipy import optimize, stats
from support import command, objective, one_state, rows_of, table

import odearena
from odearena.model.priors import DISTRIBUTIONS, Prior
from odearena.reference.agreement import confirmed
from odearena.reference.at_guess import solve_at_guess
from odearena.reference.solver import ReferenceSolver

T = np.linspace(0, 2, 21)
Y = 2 * T + 1e-1 * np.random.default_rng(0).normal(size=len(T))
DATA = table(t=T, y=Y)
FITTED = '{ model = "y", sigma = "s" }'
S = 's = { guess = 1, scale = "log" }'
LINE = one_state("k", initial=0, observe=FITTED, extra=S)


def differences(function, p):
    return [(function(p + h) - function(p - h)) / 2e-6 for h in 1e-6 * np.eye(len(p))]


@pytest.mark.parametrize("optimizer", ["least-squares", "lbfgs"])
@pytest.mark.parametrize("unit", [1, 1e-12])
def test_a_fitted_sigma_and_the_standard_errors(write_problem, fits_here, optimizer, unit):
    text = LINE.replace("guess = 1", f"guess = {unit}")
    found = odearena.fit(write_problem(text, table(t=T, y=Y * unit)), optimizer=optimizer)
    k = T @ Y / (T @ T)
    s = np.sqrt(np.mean((Y - k * T) ** 2))
    assert found.status == "ok"
    assert found.parameters == pytest.approx({"k": k * unit, "s": s * unit}, 1e-5, 0)
    errors = {"k": unit * s / np.sqrt(T @ T), "s": unit * s / np.sqrt(2 * len(T))}
    assert found.stderr == pytest.approx(errors, 1e-4, 0)
    right = stats.norm.logpdf(Y * unit, k * T * unit, s * unit).sum()
    assert (found.loss, found.llh, found.sse) == pytest.approx((-right, right, len(T)), 1e-4)


def test_a_normal_prior_gives_the_conjugate_posterior(write_problem, fits_here):
    k = '{ guess = 1, prior = { distribution = "normal", mean = 1.8, sd = 0.02 } }'
    text = one_state("k", initial=0, k=k, observe='{ model = "y", sigma = 0.1 }')
    found = odearena.fit(write_problem(text, DATA))
    precision = T @ T / 0.1**2 + 1 / 0.02**2
    mean = (T @ Y / 0.1**2 + 1.8 / 0.02**2) / precision
    assert found.parameters["k"] == pytest.approx(mean, 1e-7)
    assert found.stderr["k"] == pytest.approx(precision**-0.5, 1e-6)
    assert found.loss == pytest.approx(-found.llh - stats.norm.logpdf(mean, 1.8, 0.02))


IN_SCIPY = {
    "normal": stats.norm(1.5, 3),
    "log-normal": stats.lognorm(3, scale=np.exp(1.5)),
    "laplace": stats.laplace(1.5, 3),
    "log-laplace": stats.loglaplace(1 / 3, scale=np.exp(1.5)),
    "cauchy": stats.cauchy(1.5, 3),
    "uniform": stats.uniform(1.5, 1.5),
    "log-uniform": stats.loguniform(1.5, 3),
    "gamma": stats.gamma(1.5, scale=3),
    "chisquare": stats.chi2(1.5),
    "exponential": stats.expon(scale=1.5),
    "rayleigh": stats.rayleigh(scale=1.5),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_each_prior_is_scipys(name):
    right, x = IN_SCIPY[name], np.array([2.0])
    prior = Prior.named(name, *(1.5, 3)[: len(DISTRIBUTIONS[name])])
    value, slope, _ = prior.truncated(1.7, 9).at(x)
    assert value == pytest.approx(np.log(right.cdf(9) - right.cdf(1.7)) - right.logpdf(x))
    assert -slope == pytest.approx(differences(right.logpdf, x)[0], abs=1e-8)
    assert prior.support == pytest.approx(right.support())


MIXED = """
[parameters]
k = { guess = 1.5, each = true, prior = { distribution = "log-normal", mean = 0.5, sd = 0.4 } }
a = { guess = 0.2 }
[states]
x = { initial = 1, rate = "k" }
[observe]
y = { model = "x", sigma = "0.1 + a*x" }
z = { model = "2*x", sigma = { column = "sd" }, transform = "log" }
[data]
file = "data.csv"
time = "t"
group = "g"
"""
ROWS = {"g": [*"aaabb"], "t": [0, 1, 2, 0, 3], "y": [1.1, 2.2, 4.4, 0.8, 6]}
ROWS |= {"z": [2.1, 5.5, 7, 2.2, 12], "sd": [0.1, 0.2, 0.1, 0.3, 0.1]}


def mixed_loss(p):
    x = 1 + np.repeat(p[:2], [3, 2]) * ROWS["t"]
    llh = stats.norm.logpdf(ROWS["y"], x, 0.1 + p[2] * x).sum()
    llh += stats.lognorm.logpdf(ROWS["z"], ROWS["sd"], scale=2 * x).sum()
    return -llh - stats.lognorm.logpdf(p[:2], 0.4, scale=np.exp(0.5)).sum()


@pytest.mark.parametrize("jacobian", [True, False])
def test_a_sigma_of_the_model_beside_a_known_one(make_problem, jacobian):
    problem = make_problem(MIXED, table(**ROWS))
    found = confirmed(ReferenceSolver(problem), problem.guess, jacobian=jacobian)
    assert found.solution.loss == pytest.approx(mixed_loss(problem.guess), 1e-10)
    assert found.solution.gradient == pytest.approx(differences(mixed_loss, problem.guess), 1e-7)
    assert found.gaps.relative < 1e-8


@pytest.mark.parametrize("backend", ["jax-odeint", "torchdiffeq-adjoint", "heyoka-taylor"])
def test_backends_know_nothing_of_it(make_problem, backend):
    problem = make_problem(MIXED, table(**ROWS))
    points = problem.guess * np.array([[1.0], [1.1]])
    losses, gradients = objective(problem, backend).loss_and_gradient(points)
    assert losses == pytest.approx([*map(mixed_loss, points)], 1e-7)
    assert gradients[1] == pytest.approx(differences(mixed_loss, points[1]), 1e-5)


@pytest.mark.parametrize("backend", ["casadi-cvodes", "diffsol-bdf", "diffrax-tsit5-forward"])
def test_least_squares_on_a_likelihood(write_problem, fits_here, backend):
    found = odearena.fit(write_problem(MIXED, table(**ROWS)), backend, optimizer="least-squares")
    best = optimize.minimize(mixed_loss, [1.5, 1.5, 0.2], method="Nelder-Mead", tol=1e-9)
    assert (found.status, found.optimizer) == ("ok", "least-squares")
    assert found.loss == pytest.approx(best.fun, abs=1e-6)


@pytest.mark.slow
def test_a_run_scores_it_with_a_users_backend_and_finds_a_wrong_gradient(write_problem, no_figures):
    path = write_problem(MIXED, table(**ROWS))
    command("new", "--backend", "mine.py", cwd=path.parent)
    (path.parent / "wrong.py").write_text(
        "from dataclasses import replace\nfrom odearena.catalog.backends import builtin_backends\n"
        "right = builtin_backends()['scipy-fd'].load()\n"
        "def build(*given):\n    solver = right.build(*given)\n"
        "    def wrong(*at):\n        loss, gradient = solver.loss_and_gradient(*at)\n"
        "        return loss, 1.01 * gradient\n"
        "    return replace(solver, loss_and_gradient=wrong, with_experiment=None)\n"
        "BACKENDS = [replace(right, name='wrong', build=build)]\n"
    )
    words = ("-b", "mine.py", "-b", "wrong.py", "-b", "pinn-jax", "--measure", "gradient,fit")
    command("run", path, *words, "--out", "out", cwd=path.parent)
    rows = rows_of(path.parent / "out")
    assert set(rows.loc["mine", "status"]) == {"ok"}
    assert rows.loc[("wrong", "gradient"), "status"] == "inaccurate"
    assert set(rows.loc["pinn-jax", "status"]) == {"unsupported"}
    best = optimize.minimize(mixed_loss, [1.5, 1.5, 0.2], method="Nelder-Mead", tol=1e-9)
    assert rows.loc[("mine", "fit"), "loss"] == pytest.approx(best.fun, abs=1e-4)


def test_a_file_without_these_keeps_its_mean_square(write_problem):
    path = write_problem(one_state("k", initial=0, observe='{ model = "y", sigma = 0.5 }'), DATA)
    found = json.loads(command("check", path, "--json").stdout)
    assert found["loss"] == pytest.approx(np.mean((Y - T) ** 2) / 0.25)
    assert found["chi2"] == pytest.approx(found["loss"] * len(T))
    assert found["llh"] == pytest.approx(stats.norm.logpdf(Y, T, 0.5).sum())


def test_data_are_simulated_with_the_true_sigma():
    times = {"from": 0, "to": 1, "count": 4000}
    problem = odearena.load(
        {
            "parameters": {"k": {"guess": 1, "truth": 2}, "s": {"guess": 1, "truth": 0.05}},
            "states": {"x": {"initial": 1, "rate": "k"}},
            "observe": {"y": {"model": "x", "sigma": "s*x"}},
            "simulate": {"times": times},
        }
    )
    errors = problem.readings[:, 0] / (1 + 2 * np.linspace(0, 1, 4000)) - 1
    assert np.std(errors.reshape(2, -1), axis=1) == pytest.approx([0.05, 0.05], 0.06)


STARTS = {  # y' = q − k y, where q is 1 before the start and 3 after it
    "an input's value": ("3", "[steady_state]\nq = 1"),
    "a switch at the start": ('"where(t < 0, 1, 3)"', "steady_state = true"),
    "a log from before it": ('{ column = "q", hold = "step" }', "t0 = 0\nsteady_state = true"),
}


def stepped(q, top, extra=""):
    return one_state("q - k*y", top=top, k="{ guess = 0.5 }", extra=f"[inputs]\nq = {q}\n{extra}")


def step_response(k, t, dose=0):
    return 3 / k + (dose - 2 / k) * np.exp(-k * np.asarray(t))


@pytest.mark.parametrize("name", STARTS)
def test_a_start_at_steady_state(make_problem, name):
    data = "t,y,q\n" + "-1,,1\n" * ("log" in name) + "0,1,3\n1,1,\n2,1,\n"
    problem = make_problem(stepped(*STARTS[name]), data)

    def loss(p):
        return np.mean((step_response(p[0], [0, 1, 2]) - 1) ** 2)

    found, right = solve_at_guess(problem), differences(loss, problem.guess)
    assert found.outputs.value == pytest.approx(step_response(0.5, [0, 1, 2]), 1e-9)
    assert found.gradient.value == pytest.approx(right, 1e-7)
    assert objective(problem, "casadi-cvodes").loss_and_gradient(problem.guess)[1] == pytest.approx(
        right, 1e-5
    )


def test_a_fit_settles_for_longer_if_its_estimate_needs_that(write_problem, fits_here):
    dose = '[events]\nshot = { at = [0], value = 5, set = { y = "y + shot" } }'
    data = table(t=T[1:], y=step_response(0.002, T[1:], dose=5))
    path = write_problem(stepped("3", "t0 = 0\n[steady_state]\nq = 1", dose), data)
    found = odearena.fit(path)
    assert (found.status, found.parameters) == ("ok", {"k": pytest.approx(0.002, 1e-5)})
    times = found.plot().axes[0].lines[1].get_xdata()
    assert (times[0], times[-1]) == (0, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (one_state("k", top="steady_state = true"), "no steady state: y keeps changing"),
        (one_state(top="[steady_state]\nk = 1"), r"\[steady_state\]: unknown key 'k'"),
        (one_state(k='{ guess = 1, prior = { distribution = "gaussian" } }'), "unknown value"),
        (one_state(k='{ guess = 1, prior = { distribution = "rayleigh", scale = 0 } }'), "above 0"),
        (one_state(k='{ guess = -1, prior = { distribution = "rayleigh", scale = 1 } }'), "allow"),
        (one_state(observe='{ model = "y", sigma = "k*sd" }'), "'sd' is not the model's"),
    ],
)
def test_faults_are_named(make_problem, text, message):
    with pytest.raises(odearena.InputError, match=message):
        make_problem(text, DATA)
