"""Backends by their names, through entry points, and by default."""

import pytest
from support import SOLVERS, odearena

from odearena import InputError
from odearena.catalog.backends import default_backends, find_backends
from odearena.catalog.problems import load_problem

INSTALLED = """
from dataclasses import replace
from odearena.catalog.backends import builtin_backends

BACKENDS = [replace(builtin_backends()["scipy-fd"].load(), name="mine")]
"""


def test_further_stiff_solvers_enter_a_default_run_only_where_installed(monkeypatch):
    monkeypatch.setattr("odearena.catalog.backends.is_installed", lambda _: False)
    names = {ref.name for ref in default_backends(load_problem("robertson"))}
    assert names == {*SOLVERS, "casadi-cvodes", "diffrax-kvaerno5", "scipy-lsoda-fd"}


@pytest.mark.slow
def test_a_backend_is_found_through_an_entry_point(tmp_path):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack" / "inner.py").write_text(INSTALLED)
    (tmp_path / "pack" / "__init__.py").write_text("from .inner import BACKENDS")
    (info := tmp_path / "pack-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: pack\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[odearena.backends]\nmine = pack\nbad = no_such_module\n"
    )
    where = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path)}}
    done = odearena("run", "pendulum", "-b", "mine", "--measure", "solve", **where)
    assert "mine solve (cpu, float64, tol 1e-06): ok" in done.stderr
    assert "no_such_module: cannot be loaded" in odearena("run", "-b", "bad", **where).stderr


def test_a_librarys_name_stands_for_all_its_backends():
    names = [ref.name for ref in find_backends(["cyrk-lsoda", "cyrk", "jax"])]
    assert names == ["cyrk-lsoda", "cyrk-dop853", "jax-odeint"]
    baselines = {ref.name for ref in find_backends(["baseline"])}
    assert baselines == {"cyrk-dop853", "cyrk-lsoda", "numba-dopri5", "numba-dop853"}
    with pytest.raises(InputError, match="did you mean 'diffrax'"):
        find_backends(["difrax"])
