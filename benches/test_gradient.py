"""The loss and its gradient at the guess: time, and gradient_error."""

from odearena import Trial


def test_gradient(trial: Trial) -> None:
    loss, gradient = trial.time(lambda objective: objective.loss_and_gradient(trial.guess))
    trial.score_gradient(loss, gradient)
