"""The measure `train`: steps of Adam on minibatches of experiments.

Adam would train as well with a gradient that is twice too large. So a training is scored by the
gradients that its steps used, and its held-out loss is only reported.
"""

import math
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from odearena.base.errors import NoReferenceError, SolverError
from odearena.fitting.adam import BETA1
from odearena.measures.builders import SolverBuilder
from odearena.measures.context import ScoringContext
from odearena.measures.contract import Measure, OwnSettings, TimedRound, Timer
from odearena.measures.features import Sighting
from odearena.measures.fit import NOT_FOR_BATCHES
from odearena.measures.gradient_scores import PartialGradient
from odearena.measures.references import References
from odearena.measures.scoring import Score, Scored, Unscored, worst_of
from odearena.measures.solve import NOT_FOR_NETWORKS
from odearena.model.arrays import Array, Indices
from odearena.model.problem import Problem
from odearena.programs.minibatches import MinibatchTrainer, minibatches, with_held_out
from odearena.programs.training_steps import import_optimiser
from odearena.reference.at_guess import solve_at_guess
from odearena.reference.cache import cached_at_guess
from odearena.reference.validation import validate
from odearena.store.measurement import rounded

# The fewest experiments of a problem that is trained without being asked.
_FEWEST_BY_DEFAULT = 10
# The most steps at which the parameters are kept.
_MOST_SNAPSHOTS = 60
# The snapshots whose held-out loss is solved for the curve. More are solved around the target.
_SNAPSHOTS_ON_CURVE = 8
# The most points of the stored curve of the minibatches' losses.
_MOST_LOSSES = 1000
# The default target, as a share of the held-out loss at the guess.
_TARGET_SHARE = 0.01


class CheckedStep(NamedTuple):
    """A step at the parameters `p`, with the very gradient that the optimiser was given."""

    number: int
    members: Indices
    p: Array
    loss: float
    gradient: Array


class TimedTraining:
    """A training under way. Its clock starts with the building, and runs only while a step does.

    Attributes:
        problem: The experiments that are trained on. The others are its `held_out`.
        seconds: The time that building took, and then the time of each step.
        losses: The loss of each step's minibatch.
        checked: The steps that are kept for scoring.
        snapshots: The parameters after some of the steps, by the step's number. 0 is the guess.
    """

    def __init__(self, builder: SolverBuilder) -> None:
        self.config = builder.cell.training
        self.problem = with_held_out(builder.cell.problem)
        self._batches = minibatches(len(self.problem.experiments), self.config.minibatch)
        self._members = next(self._batches)
        import_optimiser(builder.backend.framework)
        began = perf_counter()
        self._trainer = MinibatchTrainer(
            builder.backend, self.problem, builder.settings, self.config.lr, self._members
        )
        self.seconds = [perf_counter() - began]
        self.losses: list[float] = []
        self.checked: list[CheckedStep] = []
        self.snapshots = {0: self.problem.guess}

    def step(self, timed_round: TimedRound, *, checked: bool) -> None:
        """Takes the next step inside `timed_round`. A `checked` step is kept for scoring."""
        number = len(self.losses) + 1
        members = self._members
        if checked:
            p, mean_before = self._trainer.state()
        try:
            loss = timed_round(self._step)
            if not math.isfinite(loss):
                raise SolverError("the loss is not finite")
        except SolverError as error:
            if number == 1:
                raise
            raise SolverError(f"step {number} failed, so --lr may be too high: {error}") from None
        self.losses.append(loss)
        self._members = next(self._batches)
        snapshot_interval = math.ceil(self.config.steps / _MOST_SNAPSHOTS)
        if checked or number % snapshot_interval == 0:
            self.snapshots[number], mean = self._trainer.state()
        if checked:
            # Adam's mean = β₁ × the mean before + (1 − β₁) × the gradient.
            by_coordinates = (mean - BETA1 * mean_before) / (1 - BETA1)
            gradient = self._trainer.by_parameters(by_coordinates, p)
            self.checked.append(CheckedStep(number, members, p, loss, gradient))

    def _step(self) -> float:
        began = perf_counter()
        loss = self._trainer.step(self._members)
        self.seconds.append(perf_counter() - began)
        return loss

    def untimed_step(self) -> None:
        """Takes a further step, of which nothing is kept."""
        self._trainer.step(self._members)

    def progress(self) -> str:
        """Says how far the training is."""
        return f"step {len(self.losses)} of {self.config.steps}, loss {self.losses[-1]:.3g}"

    def check_placement(self) -> None:
        """Raises SolverError if the steps ran on another device than was asked for."""
        self._trainer.check_placement()

    def columns(self) -> dict[str, object]:
        """The columns that say how the training was done."""
        return {
            "iterations": len(self.losses),
            "minibatch": len(self._members),
            "batching": self._trainer.batching,
        }


class Train(Measure[TimedTraining]):
    """Its answer is the finished training."""

    options = ("lr", "minibatch", "target_loss")

    def obstacle(self) -> str:
        if self.cell.backend.is_network:
            return NOT_FOR_NETWORKS
        if self.cell.batch > 1:
            return NOT_FOR_BATCHES
        if self.problem.is_likelihood:
            return (
                "training minimises a mean square, and this loss is a likelihood; measure its fit"
            )
        if len(self.problem.experiments) < 2 and not self.problem.held_out:
            return "training needs several experiments, to draw minibatches from and to hold out"
        return ""

    def is_default(self) -> bool:
        """A problem with many experiments and no optimum is trained in place of a fit."""
        has_many = len(self.problem.experiments) >= _FEWEST_BY_DEFAULT
        return has_many and not self.problem.has_optimum

    def own_settings(self) -> OwnSettings:
        config = self.cell.training
        return OwnSettings("adam", columns={"training": str(config)}, unlisted=(config,))

    def time(self, timer: Timer, references: References) -> TimedTraining:
        assert isinstance(timer.builder, SolverBuilder)
        training = TimedTraining(timer.builder)
        timer.time_steps(training, self.cell.training.steps)
        return training

    def score(self, answer: TimedTraining, context: ScoringContext) -> Scored | Unscored:
        """Scores the gradient of the first step, and in a thorough check that of the last too."""
        outcome = context.outcome
        first = answer.checked[0]
        outcome.values |= answer.columns()
        outcome.values["loss"] = first.loss
        taken = len(answer.losses)
        asked = self.cell.training.steps
        if taken < asked:
            context.remark = f"it took {taken} of its {asked} steps; raise --timeout or --budget"
        if reason := self.why_unscored(context.references):
            return Unscored(reason, "loss or its gradient", first.gradient * answer.problem.sizes)

        if context.is_thorough:
            # It may take half of the time that is left.
            curve = HeldOutCurve(answer, deadline=(perf_counter() + context.deadline) / 2)
            outcome.values |= curve.columns()
            outcome.details["training"] = curve.details()
        steps = [_with_reference(answer.problem, first)]
        if context.is_thorough:
            with suppress(NoReferenceError):  # a training can go where the reference cannot follow
                steps.append(_with_reference(answer.problem, answer.checked[-1]))

        def score_steps(gradients: list[PartialGradient]) -> Score:
            worst = worst_of(
                [step.score(self.cell.judged_tol) for step in gradients], "gradient_error"
            )
            return replace(worst, errors=worst.errors | {"loss": first.loss})

        def score_at(tol: float) -> Score:
            return score_steps([_asked_again(step, tol, context) for step in steps])

        def sighting_at(tol: float) -> Sighting:
            return max(
                context.sighting_at_point(tol, step.problem, step.right, step.loss, step.where)
                for step in steps
            )

        return Scored(score_steps(steps), score_at, sighting_at)


def _with_reference(problem: Problem, step: CheckedStep) -> PartialGradient:
    """The step's gradient, with the reference on the same minibatch at the same parameters."""
    members = step.members.tolist()
    minibatch = problem.of_experiments(members)
    places = problem.places_of(members)
    if step.number == 1:  # which is the same for every backend
        right = cached_at_guess(minibatch, identify=False)
    else:
        right = solve_at_guess(minibatch, step.p[places], identify=False)
    where = f"in step {step.number}"
    return PartialGradient(where, minibatch, right, step.loss, step.gradient[places])


def _asked_again(step: PartialGradient, tol: float, context: ScoringContext) -> PartialGradient:
    """Gives the step with the backend's loss and gradient at another tolerance."""
    p = step.right.parameters
    about = (step.where, p.tobytes())
    loss, gradient = context.ask(
        tol, lambda objective: objective.loss_and_gradient(p), about, step.problem
    )
    return step._replace(loss=loss, gradient=gradient)


class HeldOutCurve:
    """The reference's held-out loss at some of a training's snapshots, and when it met its target.

    The first and the last snapshot are always solved, and others until the deadline. A snapshot is
    known by its place among them all.
    """

    def __init__(self, training: TimedTraining, deadline: float) -> None:
        self._training = training
        self._deadline = deadline
        self._step_numbers = sorted(training.snapshots)
        self._last = len(self._step_numbers) - 1
        self._clock = np.cumsum(training.seconds)
        self._losses: dict[int, float] = {}

        initial_loss = self._loss_at(0)
        self._loss_at(self._last)
        for place in np.geomspace(1, self._last, _SNAPSHOTS_ON_CURVE).round():
            if perf_counter() < deadline:
                self._loss_at(int(place))
        self._target = training.config.target_loss or _TARGET_SHARE * initial_loss
        self._steps_to_target = self._first_step_within_target()

    def columns(self) -> dict[str, float | None]:
        """The columns of the row. Those of the target are None if it was not met."""
        steps = self._steps_to_target
        return {
            "held_out_loss": self._losses[self._last],
            "initial_held_out_loss": self._losses[0],
            "target_loss": self._target if math.isfinite(self._target) else None,
            "steps_to_target": steps,
            "time_to_target_s": None if steps is None else float(self._clock[steps]),
        }

    def details(self) -> dict[str, list[list[float]]]:
        """Two curves to draw, each as times and losses: held out, and of the minibatches."""
        places = [place for place in sorted(self._losses) if math.isfinite(self._losses[place])]
        times = [self._clock[self._step_numbers[place]] for place in places]
        minibatch_losses = self._training.losses
        stride = math.ceil(len(minibatch_losses) / _MOST_LOSSES)
        return {
            "held_out": rounded([times, [self._losses[place] for place in places]]),
            "minibatch": rounded([self._clock[1::stride], minibatch_losses[::stride]]),
        }

    def _loss_at(self, place: int) -> float:
        if place not in self._losses:
            p = self._training.snapshots[self._step_numbers[place]]
            validation = validate(self._training.problem, p)
            assert validation
            self._losses[place] = validation.rmse**2
        return self._losses[place]

    def _first_step_within_target(self) -> int | None:
        """Bisects between the first solved snapshot within the target and the one solved before."""
        if not math.isfinite(self._target):
            return None
        places_within = [place for place, loss in self._losses.items() if loss <= self._target]
        if not places_within:
            return None
        within = min(places_within)
        above = max((place for place in self._losses if place < within), default=-1)
        while within - above > 1 and perf_counter() < self._deadline:
            middle = (above + within) // 2
            if self._loss_at(middle) <= self._target:
                within = middle
            else:
                above = middle
        return self._step_numbers[within]


MEASURE = Train
