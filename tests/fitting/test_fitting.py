"""The optimisers: the published fits, bounds, units and failed trial steps."""

import numpy as np
import pytest
from support import case, objective

from odearena import SolverError
from odearena.catalog.problems import load_problem
from odearena.fitting.optimizer import Optimizer, minimise
from odearena.measures.fit import score_fit
from odearena.model.model import Parameter
from odearena.reference.cache import cached_optimum

pytestmark = pytest.mark.usefixtures("fits_here")

LBFGS, LEAST_SQUARES = Optimizer("lbfgs", 500), Optimizer("least-squares", 200)
GD = Optimizer("gd", 2000, 0.01)


def fit(problem, optimizer, backend="jax-odeint"):
    return minimise(objective(problem, backend), problem.parameters, optimizer, 1e-8)


def test_the_published_pendulum_fit():
    assert fit(load_problem("pendulum"), GD).parameters == pytest.approx(
        [0.23510, 5.03360], abs=1e-5
    )


def test_the_published_pvtol_fit():
    found = fit(load_problem("pvtol"), Optimizer("adam", 60, 0.05))
    assert found.history[0].loss == pytest.approx(115.6, abs=0.05)
    assert found.loss == pytest.approx(2.1e-4, abs=5e-6)
    assert found.loss < found.history[-1].loss  # the best is kept, not the last
    assert found.parameters[0] == pytest.approx(2.4985, abs=5e-5)
    assert found.parameters[1] == pytest.approx(0.03454, abs=5e-6)


def test_the_default_optimisers_get_past_where_gradient_descent_stalls():
    problem = load_problem("pendulum").with_guess([3.42, 7.81])
    assert fit(problem, Optimizer("gd", 1000, 0.01)).parameters == pytest.approx(
        [2.1, 8.25], abs=0.01
    )
    for optimizer, backend in [(LBFGS, "jax-odeint"), (LEAST_SQUARES, "scipy-fd")]:
        found = fit(problem, optimizer, backend)
        assert found.parameters == pytest.approx([0.2350956, 5.033633], rel=1e-5)


@pytest.mark.parametrize("name", ["alpha-pinene", "encoder-pendulum", "heater", "lynx-hare"])
def test_real_measurements(name):
    problem, expected = case("measured", name)
    optimum = list(expected["optimum"].values())
    assert fit(problem, LBFGS).parameters == pytest.approx(optimum, rel=1e-4)


def test_least_squares_does_not_wander_where_the_data_cannot_see():
    g, length, _ = fit(load_problem("pinn-pendulum"), LEAST_SQUARES, "scipy-fd").parameters
    assert g / length == pytest.approx(9.810214, rel=1e-6)
    assert 9 < g < 11


class Bowl:
    """Residuals unit × (p − target), and a solver that fails beyond `wall`."""

    likelihood = None

    def __init__(self, target, unit=1.0, wall=np.inf):
        self.target, self.unit, self.wall, self.seen = np.array(target), unit, wall, []

    def residuals_and_jacobian(self, p):
        self.seen.append(p)
        if (p > self.wall).any():
            raise SolverError("blew up")
        return self.unit * np.expm1(p - self.target), self.unit * np.diag(np.exp(p - self.target))

    def loss_and_gradient(self, p):
        residuals, jacobian = self.residuals_and_jacobian(p)
        return residuals @ residuals, 2 * residuals @ jacobian


@pytest.mark.parametrize("optimizer", [LBFGS, LEAST_SQUARES, GD, Optimizer("adam", 500, 0.05)])
def test_no_evaluation_leaves_the_bounds(optimizer):
    bowl = Bowl([-1, 3])
    parameters = [Parameter("a", 0.3, lower=0.1), Parameter("b", 1.1, upper=2.3, log=True)]
    found = minimise(bowl, parameters, optimizer, 1e-8)
    assert found.parameters == pytest.approx([0.1, 2.3], rel=1e-5)
    assert all(a >= 0.1 and b <= 2.3 for a, b in bowl.seen)
    assert found.evaluations == len(bowl.seen)
    assert found.history[0].parameters == pytest.approx([0.3, 1.1])


@pytest.mark.parametrize("optimizer", [LBFGS, LEAST_SQUARES])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_the_stopping_rule_ignores_the_units_of_the_data(optimizer, unit):
    found = minimise(Bowl([2, -1], unit), [Parameter("a", 1), Parameter("b", 0)], optimizer, 1e-8)
    assert found.parameters == pytest.approx([2, -1], rel=1e-6)


@pytest.mark.parametrize("optimizer", [LBFGS, LEAST_SQUARES])
def test_a_failed_trial_step_does_not_end_the_fit(optimizer):
    bowl = Bowl([2.9], wall=3)
    assert minimise(bowl, [Parameter("a", 2)], optimizer, 1e-8).parameters == pytest.approx([2.9])
    assert max(bowl.seen) > 3


def test_a_search_can_go_on_from_a_log_parameter_that_ran_off_to_zero():
    bowl, parameters = Bowl([-1]), [Parameter("a", 1, log=True)]
    ended = minimise(bowl, parameters, Optimizer("gd", 1, 100.0), 1e-8).parameters
    found = minimise(bowl, parameters, LEAST_SQUARES, 1e-8, ended)
    assert found.loss == pytest.approx(np.expm1(1) ** 2)


def test_a_descent_steps_back_from_where_the_solver_fails():
    fit = minimise(Bowl([2.9], wall=3), [Parameter("a", 2)], Optimizer("gd", 9, 10.0), 1e-8)
    assert len(fit.history) == 10
    assert 2 < fit.parameters[0] <= 3


def test_a_descent_that_cannot_step_back_far_enough_blames_the_learning_rate():
    with pytest.raises(SolverError, match="step 1 failed, so --lr may be too high: blew up"):
        minimise(Bowl([2.9], wall=3), [Parameter("a", 2)], Optimizer("gd", 9, 1e9), 1e-8)


@pytest.mark.parametrize(
    ("steps", "stop", "stopped_short"),
    [(1, "its 1 steps were used up", False), (200, "the parameters had settled", True)],
)
def test_only_a_fit_with_steps_to_spare_has_stopped_short(steps, stop, stopped_short):
    problem = load_problem("pendulum")
    astray = minimise(Bowl([1, 3]), problem.parameters, Optimizer("least-squares", steps), 1e-8)
    score = score_fit(problem, cached_optimum(problem), astray)
    assert f"when {stop}" in score.complaint
    assert score.stopped_short == stopped_short


def test_any_exception_at_a_trial_point_counts_as_a_failed_solve():
    class Overflowing(Bowl):
        def residuals_and_jacobian(self, p):
            return super().residuals_and_jacobian(p) if p[0] < 3 else 1 / 0

    fit = minimise(Overflowing([2.9]), [Parameter("a", 2)], LEAST_SQUARES, 1e-8)
    assert fit.parameters == pytest.approx([2.9])
