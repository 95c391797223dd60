"""The model's outputs at the guess: time, and solution_error."""

from odearena import Trial


def test_solve(trial: Trial) -> None:
    outputs = trial.time(lambda objective: objective.outputs(trial.guess))
    trial.score_outputs(outputs)
