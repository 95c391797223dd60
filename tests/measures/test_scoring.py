"""Statuses, ranks and the merging of processes."""

import numpy as np
import pytest
from support import DECAY_DATA, one_state

from odearena.catalog.problems import load_problem
from odearena.fitting.search import Fit, Iterate
from odearena.measures.fit import fairest_optimum, score_fit
from odearena.measures.gradient_scores import score_gradient
from odearena.reference.cache import cached_at_guess, cached_optimum
from odearena.report.ranking import ranked
from odearena.report.tables.cells import seconds
from odearena.stats.ratios import Timing
from odearena.store.measurement import Measurement, Outcome


def ended_at(p, loss):
    return Fit(np.array(p), loss, 9, [Iterate(1, 1.0, np.array(p))], "the parameters had settled")


@pytest.mark.parametrize(
    ("tol", "error", "accepted"),
    [(1e-6, 0.009, True), (1e-6, 0.011, False), (1e-3, 0.09, True), (1e-3, 0.11, False)],
)
def test_the_limit_on_a_gradients_error(tol, error, accepted):
    reference = cached_at_guess(load_problem("pendulum"))
    gradient = reference.gradient.value * (1 + error)
    score = score_gradient(reference, reference.loss.value, gradient, tol)
    assert score.errors["gradient_error"] == pytest.approx(error)
    assert (not score.complaint) == accepted


def test_units_do_not_decide_which_parameter_counts():
    reference = cached_at_guess(load_problem("pvtol")).gradient
    size = np.hypot(1.248 * 364.7325825, 0.02064 * 120.6891137)
    assert reference.error(reference.value + np.array([0, 1])) == pytest.approx(0.02064 / size)


def test_noise_shows_in_the_recovery_error_and_not_in_the_gap():
    problem = load_problem("pinn-pendulum")
    score = score_fit(problem, cached_optimum(problem), ended_at([2 * 9.810214, 2, 0.05056051], 0))
    assert score.errors["optimum_gap"] < 1e-6
    assert score.errors["recovery_error"] == pytest.approx(0.05056051 / 0.05 - 1)
    assert not score.complaint


def test_an_equally_good_minimum_is_not_the_backends_fault(make_problem):
    problem = make_problem(one_state("-k^2*y"), DECAY_DATA)
    for p, accepted in [(-(0.5**0.5), True), (-0.6, False)]:
        fit = ended_at([p], 0.0)
        optimum = fairest_optimum(problem, cached_optimum(problem), fit)
        assert (not score_fit(problem, optimum, fit).complaint) == accepted


def test_with_nothing_identifiable_the_loss_decides(make_problem):
    problem = make_problem(one_state("-k*m*y", extra="m = { guess = 1 }"), DECAY_DATA)
    optimum = cached_optimum(problem)
    assert not score_fit(problem, optimum, ended_at([5, 0.1], 1e-14)).complaint
    assert score_fit(problem, optimum, ended_at([1, 1], 0.1)).complaint


def ranks(*rows, processes=1):
    same = {"measure": "gradient", "judged_tol": 1e-6, "error_floor": 1e-13}
    rows = [
        same
        | {"backend": backend, "status": status, "median_s": time, "gradient_error": error}
        | {"timings": {"median_s": Timing(time, [time] * processes)}}
        for backend, status, time, error in rows
    ]
    return [[row["backend"], row["rank"]] for row in ranked(rows)]


def test_a_fast_wrong_gradient_never_wins():
    assert ranks(
        ("wrong", "inaccurate", 1e-6, 0.5),
        ("sloppy", "ok", 1e-5, 5e-3),
        ("slow", "ok", 1.0, 1e-12),
        ("quick", "ok", 1e-3, 1e-5),
    ) == [["quick", "1"], ["slow", "2"], ["sloppy", "3"], ["wrong", ""]]


def test_like_errors_are_ranked_by_time():
    assert ranks(("a", "ok", 1.0, 0.9e-4), ("b", "ok", 0.1, 2e-4)) == [["b", "1"], ["a", "2"]]


def test_a_difference_within_the_noise_is_a_tie_until_there_are_more_processes():
    rows = [("a", "ok", 1.5, 1e-7), ("b", "ok", 1.0, 1e-7)]
    assert ranks(*rows) == [["b", "1="], ["a", "1="]]
    assert ranks(*rows, processes=20) == [["b", "1"], ["a", "2"]]


def test_rows_that_cannot_be_separated_share_a_place():
    # b is within the noise of both a and c, which differ.
    rows = [("a", "ok", 1.0, 0), ("b", "ok", 2.2, 0), ("c", "ok", 4.5, 0), ("d", "ok", 20.0, 0)]
    assert ranks(*rows) == [["a", "1–2"], ["b", "1–3"], ["c", "2–3"], ["d", "4"]]


def test_each_process_counts_once_and_the_worst_one_speaks():
    outcomes = [Outcome("ok", "", samples, 1.0) for samples in ([1.0] * 99, [2.0], [4.0, 4.0])]
    measurement = Measurement(0, {"measure": "solve"}, outcomes)
    assert measurement.row()["median_s"] == 2
    assert measurement.row()["process_spread"] == pytest.approx(np.log(2))
    outcomes.append(Outcome("timeout", "slow"))
    assert measurement.row() == {"measure": "solve", "status": "timeout", "reason": "slow"}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1.7e-5, "17.0 µs"),
        (9.996e-4, "1.00 ms"),
        (0.25, "250 ms"),
        (14.26, "14.3 s"),
        (1234, "1230 s"),
    ],
)
def test_times_have_three_digits_and_a_unit(value, text):
    assert seconds(value) == text
