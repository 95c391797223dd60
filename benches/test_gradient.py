"""The loss and its gradient, at the guess and along a fit: time, and gradient_error."""

from odearena import Trial


def test_gradient(trial: Trial) -> None:
    answers = trial.time_at_points(lambda objective, p: objective.loss_and_gradient(p))
    trial.score_gradients(answers)
