"""The priors that a row and an exported program add, against the reference's closed forms."""

import numpy as np
import pytest
from support import DECAY_DATA, one_state

from odearena.model.likelihood import Likelihood
from odearena.model.priors import DISTRIBUTIONS
from odearena.programs.total import posterior_of, printed_prior


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_each_printed_prior_has_its_closed_forms_value_and_slope(name, make_problem):
    values = ", ".join(
        f"{key} = {x}" for key, x in zip(DISTRIBUTIONS[name], (1.5, 3), strict=False)
    )
    k = f'{{ guess = 2, min = 1.7, max = 2.9, prior = {{ distribution = "{name}", {values} }} }}'
    problem = make_problem(
        one_state(k=k, extra="other = { guess = 1 }", rate="-k*other*y"), DECAY_DATA
    )
    likelihood = Likelihood(problem)
    posterior = posterior_of(problem, likelihood)
    prior = printed_prior(problem, "numpy")
    for p in np.array([[1.8, 1.0], [2.7, 5.0]]):
        value, slopes, _ = likelihood.priors(p)
        loss, gradient = posterior(p, 0.0, np.zeros(2))
        assert loss - posterior.constant == pytest.approx(value, rel=1e-12)
        assert gradient == pytest.approx(slopes, rel=1e-12)
        assert prior(p) == pytest.approx([value], rel=1e-12)
    assert prior(np.array([1.6, 1.0])) == prior(np.array([3.0, 1.0])) == np.inf
