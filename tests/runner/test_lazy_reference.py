"""A run solves only as much of the reference as its rows prove to need."""

import numpy as np
import pytest
from support import DECAY_DATA, command, one_state, rows_of

from odearena.base.errors import NoReferenceError
from odearena.measures import fit, references
from odearena.runner.row_progress import RowProgress

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def run(write_problem, tmp_path, monkeypatch):
    monkeypatch.setenv("ODEARENA_CACHE", str(tmp_path / "cache"))
    file = write_problem(one_state(), DECAY_DATA)
    return lambda *words: command("run", file, "--out", tmp_path / "out", *words)


@pytest.mark.parametrize("has_optimum", [True, False])
def test_other_rows_are_shown_before_the_optimum_is_sought(run, tmp_path, monkeypatch, has_optimum):
    events = []
    find = fit.cached_optimum

    def noted(problem):
        events.append("optimum")
        if not has_optimum:
            raise NoReferenceError("it is too hard")
        return find(problem)

    monkeypatch.setattr(fit, "cached_optimum", noted)
    monkeypatch.setattr(RowProgress, "show", lambda _, row: events.append(row.row()["measure"]))
    done = run("-b", "scipy-fd", "-b", "scipy-lsoda-fd", "--tol", "1e-6")
    assert events[:2] == ["gradient"] * 2
    assert events.count("optimum") == 1
    assert events.index("optimum") < events.index("fit")
    statuses = rows_of(tmp_path / "out").loc["scipy-fd", "status"].to_dict()
    assert statuses == {"solve": "ok", "gradient": "ok", "fit": "ok" if has_optimum else "unscored"}
    assert done.returncode == (0 if has_optimum else 1)
    assert ("cannot be solved: it is too hard" in done.stderr) != has_optimum


@pytest.mark.parametrize(("backend", "is_near"), [("scipy-fd", False), ("heyoka-taylor", True)])
def test_the_reference_is_tightened_only_for_a_backend_that_comes_near(
    run, tmp_path, monkeypatch, backend, is_near
):
    pytest.importorskip("heyoka")
    asked = []
    solve = references.cached_at_guess

    def noted(*args, enough=0.0, **options):
        asked.append(enough)
        found = solve(*args, enough=enough, **options)
        if enough:  # it may be that far off
            object.__setattr__(found.gradient, "own_error", enough)
        return found

    monkeypatch.setattr(references, "cached_at_guess", noted)
    tol = 1e-5 if is_near else 1e-2
    assert not run("-b", backend, "--tol", tol, "--measure", "gradient", "--batch", 2).returncode
    (row,) = rows_of(tmp_path / "out").itertuples()
    assert np.unique(asked) == pytest.approx([0.0] * is_near + [tol / 100])
    assert row.gradient_error > 100 * row.error_floor


def test_the_first_result_of_tuning_is_told_at_once(run):
    told = run("-b", "scipy-fd", "-b", "scipy-lsoda-fd", "--measure", "gradient").stderr
    first, then = (told.index(words) for words in ("in a first try, with an error of", "timing 2"))
    assert first < then
    assert told.count("in a first try") == 1
