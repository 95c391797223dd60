"""The conformance check: over the built-in backends and faulty ones."""

import json

import pytest
from support import COMPILED, NETWORKS, NOTHING_TO_COMPILE, SOLVERS

from odearena.catalog.backends import builtin_backends, find_backends
from odearena.cli.main import main
from odearena.cli.new import template
from odearena.conformance.checks import conformance

SLOW = (*COMPILED, "diffrax-tsit5", "jax-odeint", "pinn-torch")  # each check compiles again
FAULTY = """
from dataclasses import replace
import numpy as np
from odearena.backends.scipy_fd import BACKENDS

lsoda = BACKENDS[1]

def build(model, experiment, settings):
    solver = lsoda.build(model, experiment, settings)
    gradient, buffer = solver.loss_and_gradient, np.zeros(3)
    return {}

BACKENDS = [replace(lsoda, name="mine", build=build)]
"""


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW))
        for name in (*SOLVERS, *NOTHING_TO_COMPILE, *COMPILED, *NETWORKS)
    ],
)
def test_every_built_in_backend_conforms(name):
    results = list(conformance(builtin_backends()[name], "cpu"))
    assert len(results) == (4 if name in NETWORKS else 14)
    assert [each for each in results if each.status not in ("ok", "absent", "warning")] == []
    assert results[-1 if name in NETWORKS else -2].status == "ok"
    if name not in NETWORKS:
        assert (results[-1].status == "ok") == builtin_backends()[name].load().stacks


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("replace(solver, outputs=lambda p: solver.outputs(p)[::-1])", "outputs"),
        (
            "replace(solver, loss_and_gradient=lambda p, r, w: "
            "gradient(p, experiment.readings, w))",
            "other readings and weights",
        ),
        (
            "replace(solver, loss_and_gradient=lambda *a: "
            "(gradient(*a)[0], np.add(gradient(*a)[1], 0, out=buffer)))",
            "other parameters, with no compiling",
        ),
        (
            "lsoda.build(replace(model, jump_nodes=()), experiment, settings)",
            "two runs with events",
        ),
    ],
)
def test_a_broken_contract_is_named(tmp_path, fault, check):
    (file := tmp_path / "mine.py").write_text(FAULTY.format(fault))
    results = conformance(*find_backends([str(file)]), "cpu")
    assert [each.check for each in results if each.status == "failed"] == [check]


def test_a_crash_is_a_failed_check(tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(FAULTY.format("__import__('os')._exit(3)"))
    assert main(["conform", str(file)]) == 1
    assert "exited with status 3" in capsys.readouterr().out


def test_the_backend_that_new_writes_conforms(tmp_path, capsys):
    assert len(template("backend.py.txt").splitlines()) <= 40
    assert main(["new", "--backend", str(tmp_path / "mine.py")]) == 0
    capsys.readouterr()
    assert main(["conform", str(tmp_path / "mine.py"), "--json"]) == 0
    last = json.loads(capsys.readouterr().out)["mine"][-2:]
    assert [each["status"] for each in last] == ["ok", "absent"]  # events, and stacks
