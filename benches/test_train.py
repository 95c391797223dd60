"""Times and scores steps of Adam on minibatches, as odearena/measures/train.py defines it."""

from odearena import Trial


def test_train(trial: Trial) -> None:
    trial.measure()
