"""What the extras install on each system, and libraries that cannot give a right gradient."""

import tomllib

import pytest
from packaging.requirements import Requirement
from support import ROOT, case, gradient_error, objective

from odearena import UnsupportedError
from odearena.requirements import shortfall

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def test_the_casadi_extra_begins_at_the_first_release_with_a_right_adjoint():
    (casadi,) = map(Requirement, EXTRAS["casadi"])
    assert list(casadi.specifier.filter(["3.7.0", "3.7.2", "3.8.0"])) == ["3.8.0"]


def test_a_library_that_is_older_than_its_extra_allows_is_named(tmp_path, monkeypatch):
    assert shortfall("casadi") == ""
    (old := tmp_path / "casadi-3.7.2.dist-info").mkdir()
    (old / "METADATA").write_text("Name: casadi\nVersion: 3.7.2\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert shortfall("casadi") == "casadi 3.7.2 is too old, since odearena needs 3.8 or newer"


@pytest.mark.parametrize("version", ["3.7.0", "3.7.2+"])
def test_an_old_casadis_adjoint_refuses_a_fitted_switch(monkeypatch, version):
    monkeypatch.setattr("casadi.__version__", version)
    problem, _ = case("hard", "fitted-switch")
    with pytest.raises(UnsupportedError, match=r"upgrade to 3\.8 or newer"):
        objective(problem, "casadi-cvodes-adjoint").loss_and_gradient(problem.guess)


@pytest.mark.parametrize(
    ("version", "backend", "folder", "name"),
    [
        ("3.8.0", "casadi-cvodes-adjoint", "hard", "fitted-switch"),
        ("3.10.0", "casadi-cvodes-adjoint", "hard", "fitted-switch"),
        ("3.7.2", "casadi-cvodes", "hard", "fitted-switch"),
        ("3.7.2", "casadi-cvodes-adjoint", "core", "pendulum"),
    ],
)
def test_casadi_is_refused_nothing_else(monkeypatch, version, backend, folder, name):
    monkeypatch.setattr("casadi.__version__", version)
    problem, expected = case(folder, name)
    _, gradient = objective(problem, backend).loss_and_gradient(problem.guess)
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-4
