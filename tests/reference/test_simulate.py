"""A problem that makes its own data."""

import re

import numpy as np
import pytest
from support import DECAY_DATA, one_state

from odearena.base.errors import InputError
from odearena.catalog.problems import load_problem
from odearena.reference.simulate import noise, simulated


def without_data(simulate, k="{ guess = 1, truth = 0.5 }", **options):
    return one_state(k=k, **options).split("[data]")[0] + f"[simulate]\n{simulate}"


def test_the_built_in_section_makes_the_built_in_data():
    problem = load_problem("pinn-pendulum")
    (real,), (made,) = problem.experiments, simulated(problem).experiments
    assert made.times == pytest.approx(real.times, abs=1e-14)
    assert made.readings == pytest.approx(real.readings, abs=1e-10)
    assert simulated(problem, 0, 1).digest() != simulated(problem, 0, 2).digest()


def test_a_problem_needs_no_data_file(make_problem):
    toml = without_data('times = [3, "1/2", 0]', rate="-k*y*where(t < 1, 1, 2)")
    (experiment,) = make_problem(toml, "").experiments
    assert experiment.readings[:, 0] == pytest.approx(2 * np.exp([0, -0.25, -2.5]), rel=1e-11)


def test_both_kinds_of_noise(make_problem):
    section = (
        "times = { from = 0, to = 4, count = 4000 }\nnoise = { y = 0.03 }\nrelative_noise = 0.1"
    )
    (experiment,) = make_problem(without_data(section), "").experiments
    exact = 2 * np.exp(-experiment.times / 2)
    z = (experiment.readings[:, 0] - exact) / np.hypot(0.03, 0.1 * exact)
    assert [z.mean(), z[:2000].std(), z[2000:].std()] == pytest.approx([0, 1, 1], abs=0.05)


def test_without_the_section_the_data_give_the_times_and_the_noise(make_problem):
    problem = make_problem(
        one_state("0*k", k="{ guess = 1, truth = 1 }"), "t,y\n0,2.3\n1,\n4,1.7\n"
    )
    assert noise(problem) == pytest.approx([0.3])
    assert simulated(problem).experiments[0].times.tolist() == [0, 4]


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (without_data("noise = 1"), "[simulate]: 'times' is missing"),
        (without_data("times = [0, 1]\nnois = 1"), "did you mean 'noise'?"),
        (without_data("times = [0, 1]\nnoise = -1"), "noise: should be at least 0"),
        (without_data("times = [0, 1]\nnoise = { z = 1 }"), "unknown key 'z'"),
        (without_data('times = [0, "x"]'), "times: should list numbers"),
        (
            without_data("times = { from = 0, to = 1, count = 5, among = 3 }"),
            "among: should be from 5",
        ),
        (without_data("times = [0, 1]", top="t0 = 0.5"), "should be at or after t0"),
        (
            without_data("times = [0, 1]", k="{ guess = 1 }"),
            "k: simulating the data needs its truth",
        ),
        (
            without_data("times = [0, 2]", rate="k*y^2"),
            "at the true parameters, the solution fails",
        ),
        (without_data("times = [0, 1]\ngrid = { z = [1] }"), "grid.z: can vary only"),
        (without_data("times = [0, 1]\ngrid = { readings = [2.5] }"), "should be a whole number"),
    ],
    ids=lambda value: "" if "\n" in value else value[:30],
)
def test_mistakes(make_problem, toml, message):
    with pytest.raises(InputError, match=rf"model\.toml: .*{re.escape(message)}"):
        make_problem(toml, DECAY_DATA)
