"""Times and scores a whole fit from the guess, as odearena/measures/fit.py defines it."""

from odearena import Trial


def test_fit(trial: Trial) -> None:
    trial.measure()
