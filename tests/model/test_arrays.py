"""Models in array code, against the same code run on NumPy's arrays."""

import array_model
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from support import DECAY_DATA, ROOT, gradient_error, objective

from odearena.base.errors import InputError
from odearena.catalog.problems import load_problem, load_problems
from odearena.cli.main import main
from odearena.model.derivative import derivatives
from odearena.model.graph import Graph
from odearena.reference.cache import cached_at_guess

pytestmark = pytest.mark.usefixtures("fits_here")

PROBLEM = load_problem(str(ROOT / "tests" / "array_model.py"))


@np.errstate(invalid="ignore")  # in the branch that is not taken
def plain_rate(t, y, p):
    v, m, s, k, big, w = y[:3], y[3:7].reshape(2, 2), y[7], p[0], p[1:7].reshape(2, 3), p[7:]
    parts = (
        array_model.rate_of_v(t, v, m, s, big, w, k),
        array_model.rate_of_M(v, m, big, s),
        array_model.rate_of_s(v, m, s),
    )
    return np.concatenate([np.ravel(part) for part in parts])


def plain_loss(p):
    ys = {0: np.r_[2 * p[7:] / 3 + 0.1, 0.5, 0, 0, 0.5, p[0]]}
    for start in (0, 0.5, 1, 1.5):
        span = (start + 1e-14, start + 0.5 - 1e-14)
        ys[start + 0.5] = solve_ivp(
            plain_rate, span, ys[start], args=(p,), rtol=1e-11, atol=1e-11
        ).y[:, -1]
    a = [ys[t][:3] @ p[7:] - reading for t, reading in [(0, 1), (1, 0.5), (2, 0.3)]]
    b = [ys[t][5] * ys[t][7] - reading for t, reading in [(1, 0.2), (2, 0.1), (2, 0.4)]]
    return np.mean(np.square(a + b))


@pytest.fixture(scope="module")
def exact():
    p = PROBLEM.guess
    slopes = [(plain_loss(p + h) - plain_loss(p - h)) / 2e-4 for h in 1e-4 * np.eye(len(p))]
    return plain_loss(p), np.array(slopes)


def test_entries_are_named_and_a_matrix_product_stays_one_node():
    assert [each.name for each in PROBLEM.parameters][:3] == ["k", "W[0,0]", "W[0,1]"]
    assert PROBLEM.model.states[2:4] == ("v[2]", "M[0,0]")
    small, large = load_problems(["neural-ode:width=3,2000"])
    assert (len(small.parameters), len(large.parameters)) == (17, 10_002)
    assert len(small.model.nodes) == len(large.model.nodes)
    assert large.name == "neural-ode:width=2000"


def test_the_reference(exact):
    reference = cached_at_guess(PROBLEM)
    assert float(reference.loss.value) == pytest.approx(exact[0], rel=1e-8)
    assert gradient_error(PROBLEM, reference.gradient.value, exact[1]) < 1e-5


@pytest.mark.parametrize(
    "backend",
    [
        "scipy-lsoda-fd",
        "jax-odeint",
        "torchdiffeq-adjoint",
        "casadi-cvodes",
        pytest.param("numba-dopri5", marks=pytest.mark.slow),
        "heyoka-taylor",
    ],
)
def test_each_frameworks_gradient(exact, backend):
    loss, gradient = objective(PROBLEM, backend, tol=1e-9).loss_and_gradient(PROBLEM.guess)
    assert loss == pytest.approx(exact[0], rel=1e-6)
    assert gradient_error(PROBLEM, gradient, exact[1]) < 1e-4


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("shared", [False, True], ids=["own parameters", "shared parameters"])
def test_the_rate_with_a_leading_axis(framework, shared):
    import torch

    rng = np.random.default_rng(0)
    t, y, p = rng.uniform(0, 0.4, 3), rng.uniform(0.3, 1, (3, 8)), rng.uniform(0.3, 1, (3, 10))
    cast = torch.tensor if framework == "torch" else np.asarray
    split, rate = PROBLEM.model.split_rate(framework, ["t", "y"] if shared else ["t", "y", "p"])
    found = rate(cast(t), cast(y), cast(np.ones(3)), split(cast(p[0] if shared else p)))
    expected = [plain_rate(t[k], y[k], p[0 if shared else k]) for k in range(3)]
    assert np.asarray(found) == pytest.approx(np.array(expected))


def test_derivatives_of_single_entries():
    graph = Graph()
    y = graph.variable("y", 0, (2,))
    square = graph.matmul(graph.array([3, 5]), y)
    (found,) = derivatives(graph, [square], graph.entries(y))
    assert {k: graph.value(node) for k, node in found.items()} == {0: 3, 1: 5}


def test_a_large_model_in_casadi_and_the_reference():
    problem = load_problem("neural-ode:width=150")
    _, gradient = objective(problem, "torchdiffeq-backprop").loss_and_gradient(problem.guess)
    reference = cached_at_guess(problem)
    assert reference.gradient.error(gradient) < 1e-5
    assert (
        reference.outputs.error(objective(problem, "casadi-cvodes").outputs(problem.guess).ravel())
        < 1e-5
    )


FILE = """
import numpy as np
from odearena import xp

def problem(size=2):
    return {{
        "parameters": {{"k": {{"guess": np.ones(size)}}}},
        "states": {{"y": {{"initial": [2.0, 1.0], "rate": lambda {}}}}},
        "data": {{"file": "data.csv", "time": "t"}},
        "observe": {{"y": lambda y: y[0]}},
    }}
"""


@pytest.mark.parametrize(
    ("rate", "options", "message"),
    [
        ("y, kk: y", "", "unknown name 'kk'; did you mean 'k'"),
        ("y, k: -k * y", ":size=3", "line 8: ValueError: shape mismatch"),
        ("y, k: k @ y", ":size=3", "not shapes"),
        ("y, k: k", ":size=3", r"should have the shape \(2,\), but has the shape \(3,\)"),
        ("y, k: None", "", "expected finite numbers"),
        ("y, k: y[5]", "", "line 8: IndexError"),
        ("y, k: y +", "", "SyntaxError.*line 8"),
        ("y, k: y", ":size=1.5", "line 7: TypeError"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, rate, options, message):
    (tmp_path / "data.csv").write_text(DECAY_DATA)
    (tmp_path / "mine.py").write_text(FILE.format(rate))
    with pytest.raises(InputError, match=f"mine.py.*{message}"):
        load_problem(f"{tmp_path / 'mine.py'}{options}")


def test_a_fit_with_nothing_to_score_claims_no_optimum(capsys):
    assert main(["fit", "neural-ode:width=1", "--steps", "2"]) == 1
    assert "had not settled" in capsys.readouterr().err


@pytest.mark.parametrize(
    "rate",
    [
        "y, k: -k * y * (1 + xp.where(y[::-1] > 3, xp.sqrt(y - 3)[::-1], 0))",
        "y, k: -k * y * (1 + xp.where(y > 3, xp.concatenate([xp.log(y[:1] - 3), y[1:]]), 0))",
        "y, k: -k * y * (1 + xp.where(y > 3, xp.sqrt(y[0] - 3), 0))",
    ],
)
def test_a_branch_that_is_not_taken_may_be_rearranged_first(tmp_path, rate):
    (tmp_path / "data.csv").write_text("t,y\n0,2\n1,0\n")
    header = "from __future__ import annotations\nimport dataclasses\n"
    (tmp_path / "mine.py").write_text(
        f"{header}@dataclasses.dataclass\nclass Unused:\n    x: int\n{FILE.format(rate)}"
    )
    problem = load_problem(str(tmp_path / "mine.py"))
    _, gradient = objective(problem, "torchdiffeq-backprop").loss_and_gradient(problem.guess)
    assert gradient == pytest.approx([-4 * np.exp(-2), 0], abs=1e-6)  # the loss is 2 exp(−2k)


@pytest.mark.parametrize("module", ["start", "lib.start"])
def test_each_problem_file_imports_the_module_beside_it(module, tmp_path):
    source = """
import MODULE

def problem():
    return {
        "parameters": {"k": {"guess": MODULE.GUESS}},
        "states": {"y": {"initial": 2, "rate": "-k*y"}},
        "data": {"file": "../data.csv", "time": "t"},
        "observe": {"y": "y"},
    }
"""
    (tmp_path / "data.csv").write_text(DECAY_DATA)
    for guess in (3, 4):
        folder = tmp_path / str(guess)
        (folder / "lib").mkdir(parents=True)
        (folder / f"{module.replace('.', '/')}.py").write_text(f"GUESS = {guess}")
        (folder / "decay.py").write_text(source.replace("MODULE", module))
        assert load_problem(str(folder / "decay.py")).guess.tolist() == [guess]
