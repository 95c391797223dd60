"""A whole fit from the guess: time, evaluations, recovery_error, optimum_gap and its history."""

from odearena import Trial


def test_fit(trial: Trial) -> None:
    fit = trial.time_fit()
    trial.score_fit(fit)
