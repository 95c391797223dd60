"""The search for a tolerance, on curves of the error whose right answer can be read off."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.measures.cell import Cell
from odearena.measures.tuning import Attempt, Tuning
from odearena.store.measurement import Outcome

TARGET = 1e-5
CELL = Cell(load_problem("pendulum"), builtin_backends()["scipy-fd"], target=TARGET)
TOLERANCES = [digit * 10.0**-power for power in range(3, 13) for digit in (5, 2, 1)][2:]


def tuned(error_at):
    """`error_at` gives an error, or the reason for a failure."""
    tuning = Tuning(CELL)
    while tol := tuning.next_tolerance():
        error = error_at(tol)
        if isinstance(error, str):
            tuning.add(Attempt(tol, failure=Outcome("failed", error)))
        else:
            tuning.add(Attempt(tol, {"gradient_error": error}, error, error <= TARGET))
    return tuning


@given(st.floats(-9, 2), st.floats(0.4, 1.6))
def test_it_finds_the_loosest_tolerance_in_a_few_attempts(log_error, order):
    def error_at(tol):
        return 10**log_error * (tol / 1e-5) ** order

    tuning = tuned(error_at)
    enough = [tol for tol in TOLERANCES if error_at(float(f"{tol:.0e}")) <= TARGET]
    assert tuning.best.is_reached == bool(enough)
    if enough:
        assert tuning.best.tol == pytest.approx(max(enough))
    assert len(tuning.attempts) <= 8


@given(st.randoms(use_true_random=False))
def test_with_a_scattered_error_the_next_looser_tolerance_misses(random):
    tuning = tuned(lambda tol: 30 * tol * math.exp(random.uniform(-1.5, 1.5)))
    assert tuning.best.error <= TARGET
    looser = min(
        (each for each in tuning.attempts if each.tol > tuning.best.tol), key=lambda x: x.tol
    )
    assert looser.error > TARGET
    assert looser.tol <= 2.5 * tuning.best.tol


@pytest.mark.parametrize(
    ("error_at", "tol"),
    [
        (lambda tol: 2e-10, 1e-3),
        (lambda tol: math.inf if tol > 1e-7 else tol, 1e-7),
        (lambda tol: "the solution is not finite" if tol > 1e-6 else tol, 1e-6),
        (lambda tol: "it reached the limit of 100 steps" if tol < 1e-4 else tol / 50, 5e-4),
        (lambda tol: "it reached the limit of 100 steps" if tol < 2e-8 else 100 * tol, 1e-7),
    ],
)
def test_a_flat_error_or_a_failure_does_not_mislead_it(error_at, tol):
    assert tuned(error_at).best[:1] == (tol,)


@pytest.mark.parametrize(
    ("error_at", "is_silently_wrong", "nearest"),
    [
        (lambda tol: 2e-3 + tol, True, "2.0e-03"),
        (lambda tol: 3e-5 + tol, False, "with 3."),
        (lambda tol: 1e9 * tol, False, "at tol 1e-12, with 1.0e-03"),
    ],
)
def test_a_miss_says_how_near_it_came(error_at, is_silently_wrong, nearest):
    status, reason, columns = tuned(error_at).verdict_on_miss()
    assert (status, not columns["loose"]) == ("inaccurate", is_silently_wrong)
    assert reason.startswith("it does not reach an error of 1e-05")
    assert nearest in reason


def test_a_backend_that_always_fails_is_given_up_soon():
    tuning = tuned(lambda tol: "it broke")
    assert (tuning.best, len(tuning.attempts)) == (None, 3)
