"""A problem of many experiments is scored on a sample, and a fault outside it is still found."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import command, rows_of

import odearena
from odearena.base.errors import SolverError
from odearena.catalog.backends import builtin_backends, find_backends
from odearena.catalog.problems import load_problem
from odearena.measures import screening
from odearena.measures.builders import solver_builder
from odearena.measures.cell import Cell
from odearena.measures.context import ScoringContext
from odearena.measures.looks import Looks
from odearena.measures.sample import SAMPLE_SIZE, is_sampled, sample_of
from odearena.measures.task import Task, references_for
from odearena.measures.tightening import Pace
from odearena.reference.survey import surveyed
from odearena.store.measurement import Outcome

COUNT = 400
TIMES = np.arange(4.0)
STARTS = np.random.default_rng(1).uniform(1, 2, COUNT)
SMALLEST = 123
LARGEST = 321
STARTS[SMALLEST] = 0.003
STARTS[LARGEST] = 2.5
VICTIM = 200  # an experiment outside the sample

# y' = c − k y
DECAYS = """
score = []
[parameters]
k = { guess = 1.0 }
c = { guess = 0.1 }
[states]
y = { initial = { column = "y" }, rate = "c - k*y" }
[observe]
y = "y"
[data]
file = "data.csv"
time = "t"
group = "id"
"""

# Each backend has the closed form, and all but the first have one fault.
FAULTS = f"""
import numpy as np
from odearena import Backend, Solver

def variant(fault):
    def build(model, stack, settings):
        t = stack.times[stack.rows, None, None]
        y0 = stack.inputs[0].copy()
        if fault == "wrong-start":
            y0[{VICTIM}] *= 1.05

        def outputs(p):
            k, c = p
            y = c / k + (y0 - c / k) * np.exp(-k * t)
            if fault == "not-finite":
                y[-1, {VICTIM}] = np.nan
            return y

        def loss_and_gradient(p, readings, weights):
            is_masked = not weights.all()
            weights = weights.copy()
            weights[:, {VICTIM}] *= {{"drops": 0, "doubles": 2}}.get(fault, 1)
            misfits = outputs(p) - readings
            seeds = 2 * weights * misfits
            if fault == "detaches":
                seeds[:, {VICTIM}] = 0
            slopes = [outputs(p + 1e-30j * unit).imag / 1e-30 for unit in np.eye(2)]
            gradient = np.array([(seeds * slope).sum() for slope in slopes])
            if fault == "scales" or (fault == "right-if-masked" and not is_masked):
                gradient *= 1.002
            return (weights * misfits**2).sum(), gradient

        return Solver(outputs=outputs, loss_and_gradient=loss_and_gradient)

    return Backend(name=fault, build=build, stacks=True)

NAMES = "right drops doubles detaches wrong-start right-if-masked scales not-finite"
BACKENDS = [variant(name) for name in NAMES.split()]
"""


def decay_table(count=COUNT):
    readings = np.outer(STARTS[:count], np.exp(-TIMES / 2))
    numbers = np.repeat(np.arange(count), len(TIMES))
    return pd.DataFrame({"id": numbers, "t": np.tile(TIMES, count), "y": readings.ravel()})


def exact_losses(p):
    """Each experiment's part of the loss."""
    k, c = p
    outputs = c / k + np.outer(STARTS - c / k, np.exp(-k * TIMES))
    misfits = outputs - np.outer(STARTS, np.exp(-TIMES / 2))
    return (misfits**2).sum(axis=1) / misfits.size


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    (folder / "decays.toml").write_text(DECAYS)
    (folder / "faults.py").write_text(FAULTS)
    decay_table().to_csv(folder / "data.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def problem(folder):
    return load_problem(str(folder / "decays.toml"))


@pytest.fixture(scope="module")
def backends(folder):
    return {ref.name: ref for ref in find_backends([str(folder / "faults.py")])}


def judged(cell, name, **circumstances):
    """Scores a cell in this process, and gives the judgement with the row's columns."""
    task = Task(cell, name)
    references = references_for([task])

    def objective_at(tol, problem):
        return solver_builder(replace(cell, tol=tol), references.survey.state_scale).build()

    builder = solver_builder(cell, references.survey.state_scale)
    objective = builder.build()
    if name == "solve":
        answer = objective.outputs(builder.start)
    else:
        answer = [objective.loss_and_gradient(builder.start)]
    context = ScoringContext(builder, references, Outcome("failed"), objective_at, **circumstances)
    looks = Looks(context, lambda: Pace(0, 0, math.inf))
    return looks.judged(task.load_measure().score(answer, context)), context


def test_the_sample_has_the_ends_and_the_extremes_and_keeps_the_absolute_tolerance(problem):
    sample = sample_of(problem)
    assert len(set(sample.numbers)) == SAMPLE_SIZE
    assert {0, COUNT - 1, SMALLEST, LARGEST} <= set(sample.numbers)
    assert VICTIM not in sample.numbers
    assert sample_of(problem).numbers == sample.numbers
    np.testing.assert_array_equal(problem.readings[sample.rows], sample.problem.readings)
    assert surveyed(sample.problem, problem.guess).state_scale == pytest.approx(STARTS[SMALLEST])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("score = []", ""),
        ("k = { guess = 1.0 }", "k = { guess = 1.0, each = true }"),
        ('y = "y"', 'y = { model = "y", sigma = "c" }'),
    ],
    ids=["an optimum", "own parameters", "a likelihood"],
)
def test_a_problem_that_a_sample_cannot_stand_for_keeps_its_whole_reference(old, new, make_problem):
    assert not is_sampled(make_problem(DECAYS.replace(old, new), decay_table().to_csv(index=False)))


def test_experiments_that_differ_in_kind_are_not_sampled(make_problem):
    toml = DECAYS.replace('y = "y"', 'y = "y"\nz = "2*y"')
    table = decay_table().assign(z=1.0)
    assert is_sampled(make_problem(toml, table.to_csv(index=False)))
    table.loc[table["id"] == VICTIM, "z"] = np.nan
    assert not is_sampled(make_problem(toml, table.to_csv(index=False)))


def test_the_cost_of_the_reference_decides_and_not_the_count_alone():
    assert is_sampled(load_problem("spirals:n=100"))
    assert not is_sampled(load_problem("spirals:n=100:width=4"))
    assert not is_sampled(load_problem("hybrid"))


def test_only_the_rows_that_are_scored_on_a_sample_have_a_new_definition(problem):
    def definition(problem, backend, measure):
        return Task(Cell(problem, builtin_backends()[backend]), measure).identity()["definition"]

    assert definition(problem, "scipy-fd", "gradient") == 4
    assert definition(problem, "scipy-fd", "solve") == 4
    assert definition(problem, "scipy-fd", "train") == 3
    assert definition(problem, "pinn-jax", "gradient") == 3
    assert definition(problem.of_experiments(range(100)), "scipy-fd", "gradient") == 3


def test_the_screening_has_each_experiments_loss_and_slope(problem, backends):
    references = references_for([Task(Cell(problem, backends["right"]), "gradient")])
    screened = references.get(screening.SCREENING)
    slopes = exact_losses(problem.guess + 1e-30j * screened.direction).imag / 1e-30
    np.testing.assert_allclose(screened.losses, exact_losses(problem.guess), rtol=1e-7)
    np.testing.assert_allclose(screened.slopes, slopes, rtol=1e-5)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("measure", ["gradient", "solve"])
def test_a_right_backend_is_ok(measure, batch, problem, backends):
    cell = Cell(problem, backends["right"], batch=batch)
    judgement, context = judged(cell, measure, is_thorough=True)
    values = context.outcome.values
    assert (judgement.status, judgement.reason, context.remark) == ("ok", "", "")
    assert values["scored_members"] == SAMPLE_SIZE
    assert max(value for name, value in values.items() if name.endswith("_error")) < 1e-8
    if measure == "gradient":
        assert values["loss"] == pytest.approx(exact_losses(problem.guess).sum())


@pytest.mark.parametrize(
    ("fault", "measure", "reason"),
    [
        ("drops", "gradient", f"in experiment {VICTIM}, the gradient is off"),
        ("doubles", "gradient", f"in experiment {VICTIM}, the gradient is off"),
        ("detaches", "gradient", f"in experiment {VICTIM}, the gradient is off"),
        ("wrong-start", "gradient", f"in experiment {VICTIM}, the gradient is off"),
        ("wrong-start", "solve", f"in experiment {VICTIM}, the solution is off by 4"),
        ("right-if-masked", "gradient", "the gradient is off by 2.0e-03"),
        ("scales", "gradient", "the gradient is off by 2.0e-03"),
    ],
)
def test_a_fault_is_found_wherever_it_is(fault, measure, reason, problem, backends):
    judgement, _ = judged(Cell(problem, backends[fault]), measure)
    assert judgement.status == "inaccurate"
    assert judgement.reason.startswith(reason)
    assert judgement.columns == {"loose": False}


def test_a_batch_that_is_right_only_when_masked_is_found(problem, backends):
    cell = Cell(problem, backends["right-if-masked"], batch=2, tol=1e-10)
    judgement, _ = judged(cell, "gradient")
    assert judgement.reason.startswith("beside the sum of its answers for a sample and for the")


@pytest.mark.parametrize("measure", ["gradient", "solve"])
def test_a_value_outside_the_sample_must_be_finite(measure, problem, backends):
    with pytest.raises(SolverError, match="is not finite"):
        judged(Cell(problem, backends["not-finite"]), measure)


@pytest.mark.slow
def test_a_missed_feature_is_seen_in_the_sample(make_problem, backends):
    with_pulse = DECAYS.replace("c - k*y", "c - k*y + 0.01*exp(-((t - 1.5)/0.005)^2)")
    problem = make_problem(with_pulse, decay_table().to_csv(index=False))
    for measure in ("gradient", "solve"):
        # The closed form has no pulse, and at this tolerance the limit would excuse that.
        judgement, _ = judged(Cell(problem, backends["right"], tol=1e-3), measure)
        assert judgement.status == "inaccurate"
        assert "it steps over a brief feature in the rate of y near t = 1.5" in judgement.reason


def test_a_row_says_if_there_was_no_time_to_search_the_others(problem, backends):
    _, context = judged(Cell(problem, backends["right"]), "gradient", has_time_for=lambda _: False)
    assert context.remark.startswith("there was no time to check single experiments")


def test_a_screening_that_fails_leaves_a_note_and_a_score(problem, backends, monkeypatch):
    monkeypatch.setattr(screening, "_MAX_STEPS", 2)
    judgement, context = judged(Cell(problem, backends["scales"]), "gradient", is_thorough=True)
    (note,) = context.references.notes
    assert note.startswith("the experiments outside the sample are not searched for faults")
    assert judgement.status == "inaccurate"


def test_the_screening_follows_doses_and_the_noise_of_experiments_with_their_own_times():
    rng = np.random.default_rng(0)
    tables = []
    losses = []
    for number in range(3):
        t = np.array([0, 1, 2, 3]) * (1 + number)
        readings = rng.uniform(1, 2, 4)
        dose = [np.nan, 0.5, np.nan, np.nan]
        tables.append(pd.DataFrame({"id": number, "t": t, "y": readings, "dose": dose}))
        outputs = np.exp(-0.3 * t) + np.where(t > t[1], 0.5 * np.exp(-0.3 * (t - t[1])), 0)
        losses.append(np.sum((np.log(outputs / readings) / 0.2) ** 2) / 12)
    definition = {
        "parameters": {"k": {"guess": 0.3, "min": 0.3}},
        "states": {"y": {"initial": 1, "rate": "-k*y"}},
        "events": {"shot": {"column": "dose", "set": {"y": "y + shot"}}},
        "data": {"time": "t", "group": "id"},
        "observe": {"y": {"model": "y", "sigma": 0.2, "transform": "log"}},
    }
    problem = odearena.load(definition, pd.concat(tables))
    references = references_for([Task(Cell(problem, builtin_backends()["scipy-fd"]), "solve")])
    screened = screening.screen(problem, references.members[0])
    np.testing.assert_allclose(screened.losses, losses, rtol=1e-7)
    assert not screened.direction.any()  # since k is at its bound


def test_a_run_says_how_many_were_scored_and_is_not_gated_against_whole_rows(folder, no_figures):
    words = ["decays.toml", "-b", "scipy-lsoda-fd", "--threads=1", "--measure=gradient,solve"]
    done = command("run", *words, "--tol=1e-6", "--out=sampled", cwd=folder)
    rows = rows_of(folder / "sampled")
    assert done.returncode == 0, done.stderr
    assert rows["status"].tolist() == ["ok", "ok"]
    assert rows["scored_members"].tolist() == [SAMPLE_SIZE, SAMPLE_SIZE]
    assert "its error is that of a sample" in (folder / "sampled" / "report.md").read_text()

    earlier = folder / "whole"
    shutil.copytree(folder / "sampled", earlier)
    for file in (earlier / "measurements").glob("*.json"):
        stored = json.loads(file.read_text())
        stored["identity"]["definition"] = 3
        file.write_text(json.dumps(stored))
    verdict = json.loads(command("compare", "whole", "sampled", "--json", cwd=folder).stdout)
    assert verdict["counts"] == {"inconclusive": 2}
    assert "definition 3 → 4" in verdict["notes"][0]


def test_an_exported_program_is_checked_on_the_sample(folder):
    done = command("export", "decays.toml", "-b", "scipy-lsoda-fd", "--out=fit.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "its gradient is within" in done.stderr
