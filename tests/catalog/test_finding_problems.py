"""Problems by their names or paths, and the options that follow those."""

import pytest
from support import DECAY_DATA, one_state

from odearena.base.errors import InputError
from odearena.catalog.problems import load_problem, load_problems

SIZED = """
def problem(size=2, guess=1):
    return {
        "parameters": {"k": {"guess": guess * size}},
        "states": {"y": {"initial": 2, "rate": "-k*y"}},
        "data": {"file": "data.csv", "time": "t"},
        "observe": {"y": "y"},
    }
"""


@pytest.fixture
def sized(tmp_path):
    (tmp_path / "data.csv").write_text(DECAY_DATA)
    (tmp_path / "mine.py").write_text(SIZED)
    return tmp_path / "mine.py"


def test_options_with_several_values_give_every_combination(sized):
    problems = load_problems([f"{sized}:size=2,3:guess=0.5,5"])
    assert [problem.guess[0] for problem in problems] == [1, 10, 1.5, 15]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (":sizes=3", "has no option 'sizes'; did you mean 'size'"),
        (":size=big", "size should be numbers"),
        (":size=1,2", "give each option one value"),
    ],
)
def test_a_wrong_option_is_named_with_its_file(sized, options, message):
    with pytest.raises(InputError, match=f"mine.py.*{message}"):
        load_problem(f"{sized}{options}")


def test_a_name_stands_for_one_problem(write_problem):
    assert len(load_problems(["pendulum", "pendulum"])) == 1
    namesake = write_problem(one_state(), DECAY_DATA, "pendulum")
    with pytest.raises(InputError, match="another problem is named 'pendulum' too"):
        load_problems(["pendulum", str(namesake)])
