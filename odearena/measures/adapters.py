"""The two kinds of backend behind one face: how each is built, made to fit, and scored."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.fitting.optimizer import minimise
from odearena.fitting.search import Fit
from odearena.measures import scoring
from odearena.measures.cell import Cell
from odearena.measures.cost import Calls, Clock, memory_of, solver_cost
from odearena.measures.points import OwnPoints
from odearena.measures.references import GradientCheck
from odearena.measures.replay import Replay
from odearena.measures.scoring import (
    States,
    outputs_of,
    solved,
    trajectory_errors,
    unfollowed_switch,
)
from odearena.measures.training import TimedTraining
from odearena.model.arrays import Array, require_finite
from odearena.model.experiment import resampled
from odearena.model.problem import Problem
from odearena.pinn.estimator import Estimator
from odearena.pinn.network import Network
from odearena.pinn.training import Callbacks, train, untrained
from odearena.programs.contract import Backend, Settings
from odearena.programs.objective import LOOP, Objective, require_on, shaped
from odearena.reference.at_guess import AtGuess, members
from odearena.reference.optimum import Optimum
from odearena.store.measurement import CURVE_POINTS, rounded


class SolverAdapter:
    def __init__(self, cell: Cell, backend: Backend, settings: Settings) -> None:
        self._cell, self._backend, self._settings = cell, backend, settings
        self.start = cell.problem.guess if cell.batch == 1 else members(cell.problem, cell.batch)
        self.points = OwnPoints(cell.dtype, cell.problem.bounds, cell.problem.sizes)
        self.caveat = backend.caveat
        self.columns = {"atol": settings.atol}

    def build(self, earlier: Objective | None = None) -> Objective:
        """`earlier` is of another tolerance, and lends what it has compiled if it can."""
        reused = earlier and earlier.with_tolerance(self._settings)
        return reused or self.build_for(self._cell.problem)

    def build_for(self, problem: Problem) -> Objective:
        return Objective(self._backend, problem, self._settings, stacks=self._cell.stacks)

    def training(self) -> TimedTraining:
        return TimedTraining(self._cell, self._backend, self._settings)

    def facts(self, objective: Objective) -> dict[str, str]:
        """The column that says how the many solves of one call were made, if there are many."""
        if self._cell.batch > 1 and objective.batching == LOOP:
            return {"batching": "library" if objective.has_batching else LOOP}
        return {"batching": objective.batching} if self._cell.stacks else {}

    def cost(self, objective: Objective, calls: Calls, clock: Clock) -> dict[str, Any]:
        return solver_cost(self._cell, self._settings, objective, calls, clock)

    def warm_up(self, objective: Objective) -> None:
        p = self.points.near(self.start)
        objective.warm_up(p, jacobian=self._cell.optimizer.needs_jacobian)

    def repeatable(self, objective: Objective, seconds: float) -> Replay:
        """An objective for fits that are timed again, if the first takes less than that long."""
        return Replay(objective, self.points, seconds)

    def fit(self, objective: Objective | Replay) -> Fit:
        cell = self._cell
        return minimise(objective, cell.problem.parameters, cell.optimizer, cell.tol)

    def score_outputs(
        self, references: Sequence[AtGuess], outputs: Array, *, by_experiment: bool = False
    ) -> scoring.Score:
        one = scoring.score_worst_experiment if by_experiment else scoring.score_outputs
        score = partial(one, self._cell.problem, tol=self._cell.tol)
        return self._worst("solution_error", score, references, outputs)

    def score_gradient(
        self, references: Sequence[AtGuess], loss: Any, gradient: Array
    ) -> scoring.Score:
        problem = self._cell.problem
        score = partial(scoring.score_whole_gradient, problem, tol=self._cell.tol)
        worst = self._worst("gradient_error", score, references, loss, gradient)
        return replace(worst, cause=unfollowed_switch(problem, self._backend))

    def _worst(
        self, error: str, score: Any, references: Sequence[AtGuess], *answers: Any
    ) -> scoring.Score:
        """A batch is as good as its worst member."""
        by_member = zip(*answers, strict=True) if self._cell.batch > 1 else [answers]
        scores = [score(right, *answer) for right, answer in zip(cycle(references), by_member)]
        return scoring.worst_of(scores, error)

    def score_fit(self, optimum: Optimum, fit: Fit) -> scoring.Score:
        problem, p = self._cell.problem, fit.parameters
        score = scoring.score_fit(problem, optimum, fit, unfollowed_switch(problem, self._backend))
        if np.isfinite(problem.truth).all():
            with suppress(NoReferenceError):  # a wrong fit can end where there is no solution
                score.errors.update(
                    trajectory_errors(problem, solved(problem, p), p, problem.truth)
                )
        return score

    def details(self, fit: Fit | None) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class NetworkFit(Fit):
    """`loss` is that of the network's trajectory against the data, as a solver's is.

    The losses in `history` are the training's.
    """

    states: States


class NetworkObjective:
    """An Estimator's functions, with the checks that an Objective makes."""

    def __init__(self, estimator: Estimator, network: Network, settings: Settings) -> None:
        self.trainer = estimator.build(network, settings)
        self._loss_and_gradient = self.trainer.loss_and_gradient
        self._weights = network.problem.experiments[0].weights
        self._device = settings.device
        self._points = OwnPoints(settings.dtype)
        self.reading_weights = self._weights  # of the next fit

    def loss_and_gradient(self, weights: Array) -> tuple[float, Array]:
        loss, gradient = self._loss_and_gradient(weights.copy(), self._weights)
        return float(loss), shaped("gradient", gradient, weights.shape)

    def wrapped(self, wrap: Callable[[Any], Any]) -> "NetworkObjective":
        other = copy(self)
        other._loss_and_gradient = wrap(self._loss_and_gradient)
        return other

    def rewind(self) -> None:
        """Gives the next fit data of its own. Its epochs are fixed, so its work stays the same."""
        self.reading_weights = self._points.near(self._weights)

    def check_placement(self) -> None:
        require_on(self._device, self.trainer.ran_on())


class NetworkAdapter:
    caveat = ""

    def __init__(
        self, cell: Cell, estimator: Estimator, settings: Settings, callbacks: Callbacks
    ) -> None:
        self._cell, self._estimator, self._settings = cell, estimator, settings
        self._callbacks = callbacks
        self._network = Network(cell.problem, cell.config)
        self._all_readings = cell.problem.experiments[0].weights[None]
        self.start = self._network.initial_weights()
        self.points = OwnPoints(cell.dtype)
        self.columns: dict[str, float] = {}

    def build(self, earlier: NetworkObjective | None = None) -> NetworkObjective:
        return earlier or NetworkObjective(self._estimator, self._network, self._settings)

    def facts(self, objective: NetworkObjective) -> dict[str, str]:
        return {}

    def cost(self, objective: NetworkObjective, calls: Calls, clock: Clock) -> dict[str, Any]:
        if not clock.allows(clock.warm_s):
            return {}
        call = partial(calls.at_own_point, objective)
        return memory_of(call, self._estimator.framework, self._cell.device)

    def warm_up(self, objective: NetworkObjective) -> None:
        objective.trainer.fit(untrained(self._network, 1), self._all_readings, np.empty(0))

    def repeatable(self, objective: NetworkObjective, seconds: float) -> NetworkObjective:
        return copy(objective)

    def fit(self, objective: NetworkObjective) -> NetworkFit:
        (fit,) = self.fit_together(objective, objective.reading_weights[None])
        require_finite("network's trajectory", fit.loss)
        return fit

    def fit_together(self, objective: NetworkObjective, reading_weights: Array) -> list[NetworkFit]:
        """A member for each set of weights. One that diverged has a loss that is not finite."""
        network = self._network
        members, history = train(network, objective.trainer, reading_weights, self._callbacks)
        epochs = network.config.epochs

        def finish(weights: Array) -> NetworkFit:
            def states(experiment: Any) -> Array:
                return network.states(weights, experiment.times[experiment.rows])

            with np.errstate(all="ignore"):
                p = network.parameters(weights)
                stop = f"its {epochs} epochs were done"
                return NetworkFit(p, self.misfit(states, p), epochs, history, stop, states)

        return [finish(weights) for weights in members]

    def misfit(self, states: States, p: Array) -> float:
        problem = self._cell.problem
        (experiment,) = problem.experiments
        outputs = outputs_of(problem, experiment, states, p)
        squares = experiment.weights * problem.model.misfits(outputs, experiment.readings) ** 2
        return float(np.mean(squares[experiment.weights > 0]))

    def score_gradient(
        self, references: Sequence[AtGuess], loss: float, gradient: Array
    ) -> scoring.Score:
        check = GradientCheck(self._network, self.start)
        score = scoring.score_gradient(check, loss, check.project(gradient), self._cell.tol)
        return replace(score, cause="the check is by differences of the same loss in NumPy")

    def score_fit(self, optimum: Optimum, fit: NetworkFit) -> scoring.Score:
        problem = self._cell.problem
        score = scoring.score_network_fit(problem, optimum, fit)
        target = problem.truth if np.isfinite(problem.truth).all() else optimum.parameters
        score.errors.update(trajectory_errors(problem, fit.states, fit.parameters, target))
        return score

    def details(self, fit: NetworkFit | None) -> dict[str, Any]:
        problem = self._cell.problem
        details: dict[str, Any] = {"network": asdict(self._cell.config)}
        if fit:
            dense = resampled(problem.experiments[0], CURVE_POINTS)
            details["curve"] = rounded(outputs_of(problem, dense, fit.states, fit.parameters).T)
        return details


def adapter_for(cell: Cell, state_scale: float, callbacks: Callbacks | None = None) -> Any:
    """A SolverAdapter or a NetworkAdapter. Each takes only the objectives and fits that it made."""
    backend, settings = cell.backend.load(), cell.settings(state_scale)
    if isinstance(backend, Estimator):
        return NetworkAdapter(cell, backend, settings, callbacks or Callbacks())
    assert isinstance(backend, Backend)
    return SolverAdapter(cell, backend, settings)
