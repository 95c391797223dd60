"""Times and scores the model's outputs at the guess, as odearena/measures/solve.py defines it."""

from odearena import Trial


def test_solve(trial: Trial) -> None:
    trial.measure()
