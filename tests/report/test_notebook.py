"""What the DataFrame of a run shows in a notebook, while it stays a plain DataFrame."""

import pickle

import pandas as pd
import pytest
from planted_runs import planted, row

import odearena
from odearena.report.compose import composed
from odearena.report.evidence import gathered
from odearena.report.formats.notebook import show_answer_with

NASTY = "<script>alert(1)</script>"


@pytest.fixture
def run(tmp_path):
    failed = row("c", status="failed", reason=NASTY)
    dropped = row("laggard", status="dropped")
    return planted(tmp_path / "run", row("a"), row(NASTY, 1.0), failed, dropped, problem=NASTY)


@pytest.fixture
def rows(run):
    table = run.table()
    show_answer_with(table, composed(gathered([run])))
    return table


def test_it_shows_the_answer_and_then_the_main_columns(rows):
    shown = rows._repr_html_()
    assert shown.index("Use a at tol") < shown.index("<th>gradient_error</th>")
    assert "problem_digest" not in shown
    assert "laggard" not in shown
    assert "<script>" not in shown


def test_it_is_the_plain_frame_and_others_show_as_usual(run, rows):
    plain = run.table()
    assert type(rows) is pd.DataFrame
    pd.testing.assert_frame_equal(rows, plain)
    assert repr(rows) == repr(plain)
    for derived in (rows.copy(), rows.head(), pickle.loads(pickle.dumps(rows))):
        assert derived._repr_html_() == plain._repr_html_()


def test_a_changed_frame_shows_as_usual(rows):
    rows["mine"] = 1
    assert rows._repr_html_() == rows.copy()._repr_html_()


def test_a_real_run_has_its_answer_and_tells_its_progress(tmp_path, capfd):
    options = {"measure": "gradient", "tol": 1e-8, "time_budget": 0, "out": tmp_path / "run"}
    rows = odearena.run("equilibrium", "scipy-lsoda-fd", verbose=True, **options)
    assert rows.attrs["answer"].startswith("equilibrium\nUse scipy-lsoda-fd at tol 1e-08.")
    assert "<code>odearena export equilibrium" in rows._repr_html_()
    printed = capfd.readouterr()
    assert "[1/1] equilibrium" in printed.err
    assert printed.out == ""


def test_a_problem_from_python_gets_a_call_to_take_away(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    definition = {
        "parameters": {"k": {"guess": 1.0}},
        "states": {"y": {"initial": 2, "rate": "-k*y"}},
        "data": {"time": "t"},
        "observe": {"y": "y"},
    }
    problem = odearena.load(definition, {"t": [0, 1, 2], "y": [2, 1.2, 0.7]})
    rows = odearena.run(problem, "scipy-fd", measure="gradient", tol=1e-8, max_steps=500)
    code = rows.attrs["answer"].partition("Code to take away: ")[2].splitlines()[0]
    assert code == "odearena.export(problem, 'scipy-fd', tol=1e-08, max_steps=500, out='fit.py')"
    assert eval(code, {"odearena": odearena, "problem": problem}).program.exists()
