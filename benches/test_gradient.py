"""Times and scores the loss and its gradient, as odearena/measures/gradient.py defines it."""

from odearena import Trial


def test_gradient(trial: Trial) -> None:
    trial.measure()
