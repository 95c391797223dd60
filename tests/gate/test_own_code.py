"""The gate passes only what it has compared: each side's own code, and no flag of odearena's."""

import json
import os
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from repositories import BENCH, LIBRARY, ONCE, commit, git
from support import command

# As setuptools installs a package in place when its folder has another name.
FINDER = """
import importlib.util, sys

class Finder:
    def find_spec(name, path=None, target=None):
        if name == "decay":
            return importlib.util.spec_from_file_location(name, {!r})

sys.meta_path.append(Finder)
"""


def environment(folder):
    """A venv on top of this one, as a developer's is. Gives its Python and its site."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    outer = sysconfig.get_path("purelib")
    (site / "~outer.pth").write_text(f"import site; site.addsitedir({outer!r})\n")
    return folder / "bin" / "python", site


def installed_from(site, repository, *, editable):
    (about := site / "decay-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: decay\nVersion: 1\n")
    (about / "top_level.txt").write_text("decay\n")
    origin = {"url": repository.as_uri(), "dir_info": {"editable": editable}}
    (about / "direct_url.json").write_text(json.dumps(origin))


def with_library_in(repository, place):
    """The working tree's gradient is twice too large, and that of HEAD is right."""
    git(repository, "rm", "-r", "decay")
    commit(repository, {f"{place}/__init__.py": LIBRARY.format("1", 0)})
    (repository / place / "__init__.py").write_text(LIBRARY.format("1", 1.0))


def gate(*flags):
    return command("regress", "decay.toml", "-b", "bench.py", *ONCE, "--out", "../out", *flags)


@pytest.fixture
def site(tmp_path, monkeypatch):
    python, site = environment(tmp_path / "env")
    monkeypatch.setattr(sys, "executable", str(python))
    return site


@pytest.mark.parametrize(
    ("place", "flags"),
    [
        ("python/decay", []),
        pytest.param("python/source", [], marks=pytest.mark.slow),
        pytest.param("python/decay", ["--install", "true"], marks=pytest.mark.slow),
    ],
)
def test_each_side_gets_its_own_copy_of_a_library_in_place(repository, site, place, flags):
    with_library_in(repository, place)
    installed_from(site, repository, editable=True)
    if place.endswith("decay"):
        (site / "decay.pth").write_text(str(repository / "python"))
    else:
        (site / "finder.py").write_text(FINDER.format(str(repository / place / "__init__.py")))
        (site / "decay.pth").write_text("import finder")
    done = gate(*flags)
    assert done.returncode == 1, done.stderr
    status = json.loads(done.stdout)["rows"][0]["checks"]["status"]
    assert (status["base"], status["head"]) == ("ok", "inaccurate")


@pytest.mark.parametrize("names_its_origin", [pytest.param(True, marks=pytest.mark.slow), False])
def test_one_installed_copy_for_both_sides_gives_no_verdict(repository, site, names_its_origin):
    with_library_in(repository, "python/decay")
    (site / "decay").mkdir()
    (site / "decay" / "__init__.py").write_text(LIBRARY.format("1", 0))
    if names_its_origin:
        installed_from(site, repository, editable=False)
    done = gate()
    assert (done.returncode, done.stdout) == (2, "")
    assert "so a change in it cannot be seen" in done.stderr
    assert "--install" in done.stderr


def test_a_backend_that_reaches_into_the_working_tree_gives_no_verdict(repository):
    reach = f"import sys; sys.path.insert(0, {str(repository / 'python')!r})\n"
    commit(repository, {"bench.py": reach + BENCH.format("make('a')")})
    with_library_in(repository, "python/decay")
    done = gate()
    assert done.returncode == 2
    assert "that is your working tree" in done.stderr


# As setuptools' finder does, it also finds any module that the package's own folder lacks.
LEAKY_FINDER = """
import importlib.machinery, sys

class Finder:
    def find_spec(name, path=None, target=None):
        if name.startswith("decay."):
            return importlib.machinery.PathFinder.find_spec(name, [{!r}])

sys.meta_path.append(Finder)
"""
OPTIONAL = "\ntry:\n    from .fast import ERROR\nexcept ImportError:\n    pass\n"


def test_a_module_that_the_base_takes_from_the_working_tree_gives_no_verdict(repository, site):
    commit(repository, {"decay/__init__.py": LIBRARY.format("1", 0) + OPTIONAL})
    (repository / "decay" / "fast.py").write_text("ERROR = 1.0")
    (site / "finder.py").write_text(LEAKY_FINDER.format(str(repository / "decay")))
    (site / "decay.pth").write_text("import finder")
    done = gate()
    assert done.returncode == 2
    assert "the base imported decay.fast from" in done.stderr


@pytest.mark.parametrize(
    ("built", "status"),
    [("_version.py", 1), pytest.param("_core.so", 2, marks=pytest.mark.slow), ("made.py", 2)],
)
def test_a_library_that_needs_what_git_ignores(repository, built, status):
    needs = "" if built.endswith(".so") else f"from . import {built.removesuffix('.py')}\n"
    commit(repository, {".gitignore": built, "decay/__init__.py": needs + LIBRARY.format("1", 0)})
    (repository / "decay" / built).touch()
    (repository / "decay" / "__init__.py").write_text(needs + LIBRARY.format("1", 1.0))
    done = gate()
    assert done.returncode == status
    assert (f"lacks decay/{built}, which git ignores" in done.stderr) == (status == 2)


def test_a_borrowed_backend_file_does_not_bring_the_heads_library(repository):
    git(repository, "rm", "-r", "decay")
    commit(repository, {"python/decay.py": LIBRARY.format("1", 0)})
    (repository / "python" / "decay.py").write_text(LIBRARY.format("1", 1.0))
    (repository / "python" / "new.py").write_text(BENCH.format("make('a')"))
    assert command("regress", "decay.toml", "-b", "python/new.py", *ONCE).returncode == 1


@pytest.mark.slow
def test_a_dependency_in_a_venv_within_the_repository_is_no_part_of_it(repository, monkeypatch):
    git(repository, "rm", "-r", "decay")
    commit(repository, {".gitignore": ".venv"})
    python, site = environment(repository / ".venv")
    commit(source := repository / ".venv" / "src" / "lib", {"decay.py": LIBRARY.format("1", 0)})
    (site / "decay.pth").write_text(str(source))
    monkeypatch.setattr(sys, "executable", str(python))
    assert gate().returncode == 0


@pytest.mark.slow
def test_a_folder_of_tests_may_be_named_after_a_library(repository):
    commit(repository, {"tests/numpy/__init__.py": ""})
    (repository / "tests" / "numpy" / "test_new.py").touch()
    assert gate().returncode == 0


@pytest.mark.parametrize("has_its_own", [pytest.param(True, marks=pytest.mark.slow), False])
def test_two_pythons_that_import_the_same_give_no_verdict(
    repository, tmp_path, monkeypatch, has_its_own
):
    monkeypatch.setenv("PYTHONPATH", str(repository), prepend=os.pathsep)
    python, site = environment(tmp_path / "other")
    if has_its_own:
        (site / "decay.py").write_text(LIBRARY.format("2", 1.0))
    done = gate("--head-python", python)
    assert done.returncode == 2
    assert ("it hides the one in" if has_its_own else "there is nothing to compare") in done.stderr


NOTING_FLAGS = """
from dataclasses import replace
with open(os.environ["CALLS"] + "-flags", "a") as noted:
    print(os.environ.get("XLA_FLAGS"), file=noted)
BACKENDS = [replace(BACKENDS[0], framework="jax")]
"""


@pytest.mark.parametrize("flags", [[], pytest.param(["--install", "true"], marks=pytest.mark.slow)])
def test_two_environments_get_no_flag_and_a_summary_names_any(repository, flags):
    if tuple(map(int, pytest.importorskip("jax").__version__.split(".")[:2])) >= (0, 12):
        pytest.skip("this JAX never gets the flag")
    commit(repository, {"bench.py": BENCH.format("make('a')") + NOTING_FLAGS})
    assert gate("--junit", "../junit.xml", *flags).returncode == 0
    places = [f"{os.environ['CALLS']}-flags", "../out/summary.md", "../junit.xml"]
    named = ["byte" in Path(place).read_text().partition("xla")[2] for place in places]
    assert named == [not flags] * 3
    assert "ERROR=nan" in Path("../out/summary.md").read_text()
