"""The search for better calls, apart from its times."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from better_calls import LIBRARIES
from equal_error import Ladder, Workload
from support import CASES, ROOT, case, gradient_error

from odearena import SolverError
from odearena.catalog.backends import builtin_backends


@pytest.fixture(scope="module")
def workload():
    return Workload(str(CASES / "traps" / "replicates.toml"))


def with_error(error_at):
    """Gives a backend whose gradient is off by that share at each tolerance."""
    exact = builtin_backends()["casadi-cvodes-adams"].load()

    def build(model, experiment, settings):
        share = error_at(settings.rtol)
        solver = exact.build(model, experiment, replace(settings, rtol=1e-12, atol=1e-12))

        def loss_and_gradient(*arguments):
            loss, gradient = solver.loss_and_gradient(*arguments)
            return loss, gradient * (1 + share)

        return replace(solver, loss_and_gradient=loss_and_gradient)

    return replace(exact, build=build)


@pytest.mark.parametrize("start", [1, 6, 12])
def test_the_ladder_ends_just_within_the_error(workload, start):
    attempt = Ladder(workload, with_error(lambda tol: 30 * tol)).loosest(1e-5, start=start)
    assert 0.69e-5 <= 30 * attempt.tol <= 1.001e-5
    problem, expected = case("traps", "replicates")
    at_guess = gradient_error(problem, attempt.call()[0], expected["gradient"])
    assert at_guess == pytest.approx(30 * attempt.tol, rel=0.01)


def test_an_error_that_stays_is_never_reached(workload):
    ladder = Ladder(workload, with_error(lambda tol: 1e-3))
    assert (ladder.loosest(1e-5), ladder.failure) == (None, "no tolerance reaches the error")


def test_it_goes_on_past_loose_solves_that_fail(workload):
    def error_at(tol):
        if tol > 1e-4:
            raise SolverError("it gave up")
        return tol

    assert Ladder(workload, with_error(error_at)).loosest(1e-6).tol == pytest.approx(1e-6, rel=0.3)


def test_a_lucky_tolerance_gives_way_to_the_trend(workload):
    ladder = Ladder(workload, with_error(lambda tol: tol / 4 if np.isclose(tol, 4e-5) else tol))
    lucky = ladder.attempt(-np.log10(4e-5))
    assert ladder.without_luck(lucky, 1e-5).tol == pytest.approx(1e-5, rel=0.3)


def test_every_library_has_choices_that_vary_its_own_backends():
    solvers = [ref for ref in builtin_backends().values() if not ref.is_network]
    library_of = {ref.name: "baseline" if ref.is_baseline else ref.library for ref in solvers}
    assert set(LIBRARIES) == set(library_of.values())
    listing = (
        "import importlib, sys\n"
        "for name in sys.argv[1:]:\n"
        "    for choice in importlib.import_module(f'choices.of_{name}').CHOICES:\n"
        "        print(name, choice.backend)"
    )
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT / "scripts"), str(ROOT)])}
    command = [sys.executable, "-c", listing, *LIBRARIES]
    printed = subprocess.check_output(command, env=os.environ | paths, text=True)
    pairs = [line.split() for line in printed.splitlines()]
    assert {library for library, _ in pairs} == set(LIBRARIES)
    assert [library_of[backend] for _, backend in pairs] == [library for library, _ in pairs]
