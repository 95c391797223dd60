"""Adam on minibatches of experiments: the time of a step, and the held-out loss that it reaches."""

from odearena import Trial


def test_train(trial: Trial) -> None:
    training = trial.time_training()
    trial.score_training(training)
