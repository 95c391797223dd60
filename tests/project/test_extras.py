"""What the extras install on each system, and libraries that cannot give a right gradient."""

import sys
import tomllib

import pytest
from packaging.markers import Marker
from packaging.requirements import Requirement
from support import ROOT, case, command, gradient_error, objective, rows_of

from odearena import UnsupportedError
from odearena.base.errors import UnavailableError
from odearena.base.requirements import shortfall
from odearena.catalog.backends import builtin_backends
from odearena.programs.runtime import require_usable

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
SYSTEMS = {
    "linux": {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"},
    "windows": {"sys_platform": "win32", "platform_system": "Windows", "platform_machine": "AMD64"},
    "macos": {"sys_platform": "darwin", "platform_system": "Darwin", "platform_machine": "arm64"},
}
AS_WINDOWS = """
import platform
from odearena.catalog.backends import builtin_backends

platform.system = lambda: "Windows"
BACKENDS = [builtin_backends()["diffsol-tsit45"].load()]
"""


def installed_by(extra, system):
    """The packages that it names on that system, each with its own extras, as in jax[cuda13]."""
    found = set()
    for each in map(Requirement, EXTRAS[extra]):
        if each.marker and not each.marker.evaluate(SYSTEMS[system]):
            continue
        if each.name == "odearena":
            found.update(*(installed_by(inner, system) for inner in each.extras))
        else:
            found.add(each.name)
            found.update(f"{each.name}[{inner}]" for inner in each.extras)
    return found


@pytest.mark.parametrize("system", ["windows", "macos"])
def test_no_extra_asks_for_what_only_linux_has_wheels_for(system):
    only_on_linux = {"heyoka", "jax[cuda13]"}
    assert only_on_linux <= installed_by("all", "linux") | installed_by("cuda", "linux")
    assert [extra for extra in EXTRAS if installed_by(extra, system) & only_on_linux] == []
    assert installed_by("all", system) == installed_by("all", "linux") - {"heyoka"}


@pytest.mark.parametrize(
    ("system", "advice"),
    [
        ("linux", "install odearena's heyoka extra"),
        ("windows", "it has no wheel for this system"),
        ("macos", "it has no wheel for this system"),
    ],
)
def test_an_extra_is_advised_only_where_it_installs_the_library(monkeypatch, system, advice):
    backend = builtin_backends()["heyoka-taylor"]
    evaluate = Marker.evaluate
    monkeypatch.setattr(
        Marker, "evaluate", lambda self, given: evaluate(self, SYSTEMS[system] | given)
    )
    monkeypatch.setitem(sys.modules, "heyoka", None)
    with pytest.raises(UnavailableError, match=f"heyoka is not installed; {advice}"):
        require_usable(backend, "cpu", "float64")


def test_on_windows_diffsol_solves_and_its_gradient_is_unsupported(tmp_path, no_figures):
    (tmp_path / "windows.py").write_text(AS_WINDOWS)
    words = ["run", "pendulum", "-b", "windows.py", "--measure=solve,gradient"]
    command(*words, "--time-budget=0", "--out=out", cwd=tmp_path)
    rows = rows_of(tmp_path / "out").droplevel("backend")
    assert rows["status"].to_dict() == {"solve": "ok", "gradient": "unsupported"}
    assert "pydiffsol has no sensitivities on Windows" in rows.loc["gradient", "reason"]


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
