"""The measure `fit`: a whole fit from the guess, scored against the reference's optimum."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from odearena.base.errors import NoReferenceError, SolverError
from odearena.fitting.optimizer import minimise
from odearena.fitting.search import Ending, Fit
from odearena.measures.blas import single_threaded_optimiser
from odearena.measures.builders import Builder, Built, SolverBuilder
from odearena.measures.cell import Cell
from odearena.measures.context import ScoringContext
from odearena.measures.contract import Measure, OwnSettings, Searchable, Timer
from odearena.measures.failures import unfollowed_switch
from odearena.measures.features import Sighting
from odearena.measures.network import NetworkFit, NetworkObjective
from odearena.measures.references import Need, References
from odearena.measures.scoring import Deviation, Score, Scored, Unscored, joined
from odearena.measures.trajectories import outputs_of, solved, trajectory_errors
from odearena.model.arrays import Array
from odearena.model.baselines import Baselines
from odearena.model.experiment import resampled
from odearena.model.likelihood import loss_scale
from odearena.model.problem import MOST_ANALYSED, Problem
from odearena.reference.assertions import failed_assertion
from odearena.reference.at_guess import AtGuess
from odearena.reference.cache import cached_at_guess, cached_optimum
from odearena.reference.misfit import misfit_of
from odearena.reference.optimum import Optimum, at_bounds, distance, refine
from odearena.reference.time_limit import with_goal
from odearena.reference.validation import validate
from odearena.store.measurement import CURVE_POINTS, Outcome, rounded

NOT_FOR_BATCHES = "a batch has no fit; measure its gradient, or use --batch 1"
# The largest `optimum_gap` of a fit that is `ok`.
_LARGEST_GAP = 0.01
_LARGEST_NETWORK_GAP = 0.05
# Two log-likelihoods this close are equally good. It is a tenth of a standard error.
_AS_LIKELY = 0.005


class FitReference(NamedTuple):
    """The reference's optimum, and its solve there, which shows the brief features."""

    optimum: Optimum
    at_optimum: AtGuess | None


def _solve_optimum(problem: Problem, at_guess: AtGuess) -> FitReference:
    try:
        optimum = cached_optimum(problem)
        cause = failed_assertion(problem, optimum.parameters)
    except SolverError as error:
        raise NoReferenceError(str(error)) from None
    if cause:
        raise NoReferenceError(f"at the optimum, {cause}")
    at_optimum = None
    with suppress(NoReferenceError), with_goal("at the optimum"):
        at_optimum = cached_at_guess(problem.with_guess(optimum.parameters), identify=False)
    return FitReference(optimum, at_optimum)


OPTIMUM = Need("optimum", _solve_optimum, can_wait=True)


class WholeFit(Measure[Fit]):
    """Its answer is where the optimiser ended, or the trained network."""

    def obstacle(self) -> str:
        if self.cell.batch > 1:
            return NOT_FOR_BATCHES
        if not self.problem.has_optimum:
            return (
                f"the problem scores no parameter, or has over {MOST_ANALYSED}, so there is no "
                "optimum to check a fit against; measure its gradient"
            )
        return ""

    def is_default(self) -> bool:
        """A PEtab problem is fitted only on request, since its optimum may take hours to find."""
        return not self.problem.is_nominal

    def own_settings(self) -> OwnSettings:
        if self.cell.backend.is_network:
            return OwnSettings(optimizer="adam")
        optimizer = self.cell.optimizer
        return OwnSettings(optimizer.name, optimizer_settings=(optimizer.steps, optimizer.lr))

    def needs(self) -> Sequence[Need[Any]]:
        return [OPTIMUM]

    def time(self, timer: Timer, references: References) -> Fit:
        cell = self.cell
        calls_only_the_gradient = not (cell.optimizer.needs_jacobian or cell.backend.is_network)
        with single_threaded_optimiser():
            return timer.time_search(
                partial(fit_from_guess, cell),
                partial(warm_up, cell),
                compiled_by="gradient" if calls_only_the_gradient else None,
            )

    def score(self, answer: Fit, context: ScoringContext) -> Scored | Unscored:
        problem = self.problem
        outcome = context.outcome
        self._describe(answer, outcome)
        reference = context.references.get(OPTIMUM)
        if reference is None:
            at_guess = np.abs(problem.scored(problem.guess))
            scaled = problem.scored(answer.parameters) / np.where(at_guess > 0, at_guess, 1.0)
            return Unscored(self.why_unscored(context.references), "fitted parameters", scaled)

        optimum = fairest_optimum(problem, reference.optimum, answer)
        outcome.details["fit"]["optimum"] = problem.named(optimum.parameters)
        if validation := validate(problem, answer.parameters):
            outcome.values["validation_rmse"] = validation.rmse
        score = score_with_trajectory(context.builder, optimum, answer)
        if isinstance(answer, NetworkFit):
            return Scored(score)

        def score_at(tol: float) -> Score:
            fit = context.ask(tol, partial(fit_from_guess, replace(self.cell, tol=tol)))
            return score_fit(problem, fairest_optimum(problem, optimum, fit), fit)

        def sighting_at(tol: float) -> Sighting:
            right = reference.at_optimum
            if right is None or not right.features:
                return Sighting()
            loss = None
            if tol == self.cell.tol:
                p = right.parameters
                loss, _ = context.ask(tol, lambda objective: objective.loss_and_gradient(p), "loss")
            return context.sighting_at_point(tol, problem, right, loss, "at the optimum")

        return Scored(score, score_at, sighting_at)

    def _describe(self, fit: Fit, outcome: Outcome) -> None:
        """Writes into the row all that is known of a fit without a reference."""
        problem = self.problem
        iterations = len(fit.history) - 1
        if isinstance(fit, NetworkFit):
            iterations = fit.evaluations
            dense = resampled(problem.experiments[0], CURVE_POINTS)
            curve = outputs_of(problem, dense, fit.states, fit.parameters)
            outcome.details["curve"] = rounded(curve.T)
        outcome.values |= {
            "loss": fit.loss,
            "evaluations": fit.evaluations,
            "iterations": iterations,
        }
        outcome.details["fit"] = {
            "parameters": problem.named(fit.parameters),
            "stop": fit.stop,
            "history": [[evaluations, loss, *p.tolist()] for evaluations, loss, p in fit.history],
        }


def warm_up(cell: Cell, objective: Built, p: Array) -> None:
    """Has the backend compile what a fit is about to call. A solver is called at `p` for that."""
    if isinstance(objective, NetworkObjective):
        objective.compile_training()
    else:
        objective.warm_up(p, jacobian=cell.optimizer.needs_jacobian)


def fit_from_guess(cell: Cell, objective: Searchable) -> Fit:
    """Trains the network, or has the cell's optimiser minimise the solver's loss."""
    if isinstance(objective, NetworkObjective):
        return objective.fit()
    return minimise(objective, cell.problem.parameters, cell.optimizer, cell.judged_tol)


def fairest_optimum(problem: Problem, optimum: Optimum, fit: Fit) -> Optimum:
    """The reference's optimum, unless the fit has led to another minimum that is no higher."""
    gap = distance(problem, fit.parameters, optimum.parameters, optimum.identifiable)
    if gap is None or gap <= _LARGEST_GAP:
        return optimum
    scale = loss_scale(problem, optimum.loss)
    negligible = 1e-8 * loss_scale(problem, fit.history[0].loss)
    if fit.loss > optimum.loss + 1e-3 * scale + negligible:
        return optimum
    try:
        other = refine(problem, [fit.parameters])
    except NoReferenceError:
        return optimum
    is_as_low = other.loss <= optimum.loss + 1e-6 * scale + 1e-4 * negligible
    return other if is_as_low else optimum


def score_with_trajectory(builder: Builder, optimum: Optimum, fit: Fit) -> Score:
    """Scores a solver's or a network's fit, and adds the errors of its trajectory if it has any."""
    problem = builder.cell.problem
    p = fit.parameters
    knows_truth = np.isfinite(problem.truth).all()
    if isinstance(fit, NetworkFit):
        score = _score_network_fit(problem, optimum, fit)
        target = problem.truth if knows_truth else optimum.parameters
        score.errors.update(trajectory_errors(problem, fit.states, p, target))
        return score
    assert isinstance(builder, SolverBuilder)
    score = score_fit(problem, optimum, fit, unfollowed_switch(problem, builder.backend))
    if knows_truth:
        with suppress(NoReferenceError):  # a wrong fit can end where there is no solution
            score.errors.update(trajectory_errors(problem, solved(problem, p), p, problem.truth))
    return score


def score_fit(problem: Problem, optimum: Optimum, fit: Fit, cause: str = "") -> Score:
    """Scores a solver's fit. `cause` is a known fault of the backend's gradient on this problem."""
    errors = _errors_of(problem, optimum, fit)
    gap = errors["optimum_gap"]
    missed = missed_signal(problem, fit)
    if _has_reached(problem, optimum, fit, gap):
        return Score(errors, missed)

    how_far = "away" if gap is None else f"{100 * gap:.3g}%"
    complaint = (
        f"the fit ended {how_far} from the optimum (loss {fit.loss:.4g} against "
        f"{optimum.loss:.4g}) when {fit.stop}"
    )
    if missed:
        complaint += ", with residuals as large as the signal"
    if fit.ending is Ending.OUT_OF_STEPS:
        return Score(errors, joined(complaint, cause or "give it more --steps"))
    advice = cause or _left_at_guess(problem, optimum, fit)
    furthest = Deviation("fit", gap or 1.0)
    return Score(errors, joined(complaint, advice), stopped_short=True, furthest=furthest)


def missed_signal(problem: Problem, fit: Fit) -> str:
    """A complaint if the fit is little better than a flat line, and otherwise nothing."""
    baselines, loss = misfit_of(problem, fit)
    if not baselines.misses_the_signal(loss):
        return ""
    return (
        f"its residuals are as large as the signal (RMS {loss**0.5:.3g}, against "
        f"{baselines.flat**0.5:.3g} for a flat line), so the model does not follow the data; try "
        "another guess, --starts in `odearena fit`, or another model"
    )


def _errors_of(problem: Problem, optimum: Optimum, fit: Fit) -> dict[str, float | None]:
    return {
        "optimum_gap": distance(problem, fit.parameters, optimum.parameters, optimum.identifiable),
        "recovery_error": distance(problem, fit.parameters, problem.truth, optimum.identifiable),
        "error_floor": optimum.own_error,
    }


def _has_reached(problem: Problem, optimum: Optimum, fit: Fit, gap: float | None) -> bool:
    """Whether a solver's fit is at the optimum. `gap` is None if nothing scored is identifiable."""
    if gap is not None and gap <= _LARGEST_GAP:
        return True
    excess = abs(fit.loss - optimum.loss)
    if problem.is_likelihood:
        # A parameter that the data hardly determine can be far off at no cost in likelihood.
        return excess <= _AS_LIKELY
    if gap is None:  # only the loss can be judged
        return excess <= _LARGEST_GAP * optimum.loss + 1e-8 * fit.history[0].loss
    return False


def _left_at_guess(problem: Problem, optimum: Optimum, fit: Fit) -> str:
    """Names a parameter that stayed where it was, although it should have moved and was free to."""
    moved = np.abs(fit.parameters - problem.guess) / problem.sizes
    needed = np.abs(optimum.parameters - problem.guess) / problem.sizes
    is_left = (moved < 1e-9) & (needed > _LARGEST_GAP) & ~at_bounds(problem, problem.guess)
    if not is_left.any():
        return ""
    name = problem.parameters[is_left.argmax()].name
    right = problem.named(optimum.parameters)[name]
    return f"{name} stayed at its guess, where the reference reaches {right:.7g}"


def _score_network_fit(problem: Problem, optimum: Optimum, fit: Fit) -> Score:
    errors = _errors_of(problem, optimum, fit)
    gap = errors["optimum_gap"]
    variance = Baselines.of(problem).flat
    follows_data = fit.loss <= 2 * optimum.loss + 0.01 * variance
    if not follows_data:  # its parameters mean nothing then, however near they happen to lie
        return Score(
            errors,
            f"the network does not fit the data: its RMS residual is {fit.loss**0.5:.3g}, the "
            f"data's own spread is {variance**0.5:.3g}, and the model can reach "
            f"{optimum.loss**0.5:.3g}; its inputs may miss the data's time scale, so try the "
            "default preset, more --harmonics or more --epochs",
        )
    if gap is None or gap <= _LARGEST_NETWORK_GAP:
        return Score(errors, missed_signal(problem, fit))
    return Score(
        errors,
        f"the network follows the data, but its parameters are {100 * gap:.3g}% from the optimum; "
        "try more --epochs or a higher --physics-weight",
    )


MEASURE = WholeFit
