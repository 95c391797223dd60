"""Problem files, and how their experiments are laid out."""

import pickle
import re

import numpy as np
import pytest
from support import DECAY_DATA, one_state

from odearena.base.errors import InputError
from odearena.catalog.problems import load_problem

STEP = '[inputs]\nu = { column = "u", hold = "step" }'
LINEAR = STEP.replace("step", "linear")


def test_rows_are_sorted_replicates_share_a_time_and_gaps_weigh_nothing(make_problem):
    toml = one_state(top="t0 = 0", observe='"y"\nz = "2*y"')
    problem = make_problem(toml, "t,y,z\n2,5,\n1,6,7\n1,0,\n3,,\n")
    (experiment,) = problem.experiments
    assert experiment.times.tolist() == [0, 1, 2]
    assert experiment.rows.tolist() == [1, 1, 2]
    assert experiment.readings.tolist() == [[6, 7], [0, 0], [5, 0]]
    assert experiment.weights.tolist() == [[1, 1], [1, 0], [1, 0]]
    assert problem.reading_count == 4


def test_times_that_differ_by_rounding_are_one(make_problem):
    (experiment,) = make_problem(one_state(), f"t,y\n0,1\n0.3,1\n{0.1 + 0.2},1\n").experiments
    assert experiment.times.tolist() == [0, 0.3]


def test_a_step_holds_from_before_the_window_and_splits_only_where_it_changes(make_problem):
    toml = one_state("k*u", extra=STEP) + "window = [2, 6]"
    data = "t,u,y\n0,7,0\n1,3,0\n2,,1\n3,3,1\n4,5,\n5,,1\n6,9,1\n7,1,1\n"
    (experiment,) = make_problem(toml, data).experiments
    found = [(each.times.tolist(), each.level.tolist()) for each in experiment.segments]
    assert found == [([2, 3, 4], [3]), ([4, 5, 6], [5])]
    assert experiment.inputs[:, 0].tolist() == [3, 3, 5, 5, 9]


def test_a_linear_input_splits_at_its_bends_and_jumps(make_problem):
    data = "t,u,y\n0,0,0\n1,2,\n2,4,\n4,3,\n4,0,\n5,1,\n6,1,1\n"
    problem = make_problem(one_state("k*u", extra=LINEAR), data)
    found = [(s.times[0], s.level[0], s.slope[0]) for s in problem.experiments[0].segments]
    assert found == [(0, 0, 2), (2, 4, -0.5), (4, 0, 1), (5, 1, 0)]


def test_a_switch_on_the_clock_becomes_a_segment(make_problem):
    problem = make_problem(one_state("k*where(0.25 < t <= 0.250001, 1, 0)"), DECAY_DATA)
    starts = [segment.times[0] for segment in problem.experiments[0].segments]
    assert starts == pytest.approx([0, 0.25, 0.250001], abs=1e-15)


def test_a_problem_is_an_immutable_value_that_survives_pickling():
    problem = load_problem("pvtol")
    scored = problem.scored(problem.guess)  # which leaves generated code in the model
    copy = pickle.loads(pickle.dumps(problem))
    assert copy.digest() == problem.digest()
    assert copy.scored(copy.guess).tolist() == scored.tolist()
    with pytest.raises(ValueError, match="read-only"):
        copy.experiments[0].readings[0, 0] = 1
    with pytest.raises(AttributeError):
        copy.stiff = True


def test_the_digest_follows_the_content_alone(make_problem):
    digest = make_problem(one_state(), DECAY_DATA).digest()
    assert make_problem(one_state(top='description = "x"'), DECAY_DATA).digest() == digest
    assert make_problem(one_state("-k*y*y"), DECAY_DATA).digest() != digest
    assert make_problem(one_state(k="{ guess = 2 }"), DECAY_DATA).digest() != digest
    assert make_problem(one_state(), DECAY_DATA.replace("0.73", "0.74")).digest() != digest


def test_a_problem_file_saved_on_windows(write_problem):
    path = write_problem(one_state(top='description = "Höhe"'), DECAY_DATA)
    text = path.read_text(encoding="utf-8").replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        path.write_bytes(text.encode(encoding))
        problem = load_problem(str(path))
        assert problem.description == "Höhe"
        np.testing.assert_equal(problem.guess, [1])


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("k = ", "is not valid TOML"),
        (one_state(top="stif = true"), "unknown key 'stif'; did you mean 'stiff'?"),
        (one_state(top='stiff = "yes"'), "stiff: should be true or false"),
        (one_state(k="{ gues = 1 }"), "[parameters] k: unknown key 'gues'; did you mean 'guess'?"),
        (one_state(k="{ truth = 1 }"), "[parameters] k: 'guess' is missing"),
        (one_state(k="{ guess = true }"), "k.guess: should be a number"),
        (one_state(k="{ guess = nan }"), "k.guess: should be a finite number"),
        (one_state(k="{ guess = 1, min = 2 }"), "k.guess: 1 is outside its bounds"),
        (one_state(k="{ guess = 1, min = 1, max = 1 }"), "should be below max"),
        (one_state(k='{ guess = 0, scale = "log" }'), "should be above 0"),
        (one_state(k='{ guess = 1, scale = "logs" }'), "did you mean 'log'?"),
        (one_state(k="1"), "nothing is fitted"),
        (one_state(extra="y = 1"), "[states] y: the name is already taken in [parameters]"),
        (one_state(extra='"a b" = 1'), "a name is letters"),
        (one_state("-kk*y"), "[states] y.rate: in '-kk*y': unknown name 'kk'"),
        (one_state(initial='"y"'), "y.initial: can use parameters and inputs, but no state"),
        (one_state(extra='[define]\na = "b"\nb = "a"'), "[define] a: 'b' is used before"),
        (one_state(top='score = ["y"]'), "score: 'y' is neither"),
        (one_state(top='energy = "z"'), "energy: in 'z'"),
        (one_state(observe='{ model = "y", sigma = 0 }'), "y.sigma: should be above 0"),
        (one_state(observe='"y"\nyy = "y"'), "has no column 'yy'; did you mean 'y'?"),
        (one_state(top="t0 = 0.5"), "t0: 0.5 is after the first reading"),
        (one_state() + "window = [5, 6]", "[data] window: no row lies from 5 to 6"),
        (one_state() + "window = [5]", "should be two numbers"),
        (one_state() + "window = [0, 0]", "nothing to solve"),
        (one_state().replace("data.csv", "gone.csv"), "[data] file: there is no file"),
        (one_state(extra='[inputs]\nu = { column = "y" }'), "[inputs] u: 'hold' is missing"),
        (one_state().replace("initial = 2", "shape = 10001, initial = 2"), "the limit is 10,000"),
        (one_state(top="t0 = -1", extra=STEP.replace('"u"', '"y"')), "no value at or before"),
    ],
    ids=lambda value: "" if "\n" in value else value[:40],
)
def test_a_mistake_is_named_with_its_file_and_place(make_problem, toml, message):
    with pytest.raises(InputError, match=rf"model\.toml: .*{re.escape(message)}"):
        make_problem(toml, DECAY_DATA)
