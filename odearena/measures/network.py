"""A physics-informed network that has been built: its gradient, its training, and their checks."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from odearena.fitting.search import Fit, Iterate
from odearena.measures.trajectories import States, outputs_of
from odearena.model.arrays import Array, require_finite
from odearena.model.experiment import Experiment
from odearena.model.problem import Problem
from odearena.pinn.estimator import Estimator
from odearena.pinn.network import Network
from odearena.pinn.training import Callbacks, train, untrained
from odearena.programs.contract import Settings
from odearena.programs.objective import require_on, shaped
from odearena.reference.at_guess import Target

_RANDOM_DIRECTIONS = 32
_DIFFERENCE_STEP = 2e-4


@dataclass(frozen=True)
class NetworkFit(Fit):
    """A trained network, whose trajectory is `states`.

    `loss` is that of this trajectory against the data, as a solver's is. The losses in `history`
    are the training's, and so include the physics.
    """

    states: States


class NetworkObjective:
    """An Estimator's functions, with the checks that an Objective makes of a solver's.

    Attributes:
        reading_weights: The weights of the readings in the next `fit`, (R, K).
    """

    def __init__(
        self, estimator: Estimator, network: Network, settings: Settings, callbacks: Callbacks
    ) -> None:
        self.network = network
        self._trainer = estimator.build(network, settings)
        self._loss_and_gradient = self._trainer.loss_and_gradient
        self._problem_weights = network.problem.experiments[0].weights
        self._device = settings.device
        self._callbacks = callbacks
        self.reading_weights = self._problem_weights

    def loss_and_gradient(self, weights: Array) -> tuple[float, Array]:
        """The training's loss at these weights of the network, and its gradient by them."""
        loss, gradient = self._loss_and_gradient(weights.copy(), self._problem_weights)
        return float(loss), shaped("gradient", gradient, weights.shape)

    def wrapped(self, wrap: Callable[[Any], Any]) -> "NetworkObjective":
        """A copy in which `wrap` has been applied to the backend's function for the gradient."""
        other = copy(self)
        other._loss_and_gradient = wrap(self._loss_and_gradient)
        return other

    def check_placement(self) -> None:
        """Raises SolverError if the latest call ran on another device than was asked for."""
        require_on(self._device, self._trainer.ran_on())

    def compile_training(self) -> None:
        """Has the backend compile its training, by asking it for no steps."""
        self._trainer.fit(untrained(self.network, 1), self._problem_weights[None], np.empty(0))

    def fit(self) -> NetworkFit:
        """Trains one network. Raises SolverError if it diverges."""
        (fit,) = self.fit_together(self.reading_weights[None])
        require_finite("network's trajectory", fit.loss)
        return fit

    def fit_together(self, reading_weights: Array) -> list[NetworkFit]:
        """Trains a network for each set of weights of the readings, (members, R, K).

        A member that diverged has a loss that is not finite.
        """
        members, history = train(self.network, self._trainer, reading_weights, self._callbacks)
        return [self._as_fit(weights, history) for weights in members]

    def _as_fit(self, weights: Array, history: list[Iterate]) -> NetworkFit:
        network = self.network
        epochs = network.config.epochs

        def states(experiment: Experiment) -> Array:
            return network.states(weights, experiment.times[experiment.rows])

        with np.errstate(all="ignore"):
            p = network.parameters(weights)
            loss = data_loss(network.problem, states, p)
        return NetworkFit(p, loss, epochs, history, f"its {epochs} epochs were done", states)


def data_loss(problem: Problem, states: States, p: Array) -> float:
    """The mean square of a trajectory's residuals, on a problem with one experiment."""
    (experiment,) = problem.experiments
    outputs = outputs_of(problem, experiment, states, p)
    squares = experiment.weights * problem.model.misfits(outputs, experiment.readings) ** 2
    return float(np.mean(squares[experiment.weights > 0]))


class GradientCheck:
    """The reference for a network's gradient: differences of its loss in NumPy, with no autodiff.

    They are taken along each of the model's parameters, and along random directions through the
    network's other weights. `gradient` holds the slopes along all those directions.
    """

    def __init__(self, network: Network, weights: Array) -> None:
        loss = network.loss("numpy", np.asarray)
        reading_weights = network.problem.experiments[0].weights
        parameter_count = len(network.problem.parameters)
        random = np.random.default_rng(0).normal(size=(_RANDOM_DIRECTIONS, len(weights)))
        random[:, :parameter_count] = 0
        # At this length, a vector's projections have on average the vector's own norm.
        random /= np.sqrt(_RANDOM_DIRECTIONS)
        self._directions = np.vstack([np.eye(parameter_count, len(weights)), random])

        def central_differences(distance: float) -> Array:
            steps = distance / np.linalg.norm(self._directions, axis=1)
            rises = []
            for step, direction in zip(steps, self._directions, strict=True):
                above = loss(weights + step * direction, reading_weights)
                below = loss(weights - step * direction, reading_weights)
                rises.append(above - below)
            return np.asarray(rises / (2 * steps))

        near = central_differences(_DIFFERENCE_STEP)
        middle = central_differences(2 * _DIFFERENCE_STEP)
        far = central_differences(4 * _DIFFERENCE_STEP)
        # Richardson's extrapolation, twice. The coarse result shows the error of the fine one.
        fine = (4 * near - middle) / 3
        coarse = (4 * middle - far) / 3
        self.loss = Target.within(float(loss(weights, reading_weights)), 0.0)
        self.gradient = Target.within(fine, float(np.linalg.norm(fine - coarse)))

    def project(self, gradient: Array) -> Array:
        """The slopes that a gradient by all weights has along the directions of the check."""
        return np.asarray(self._directions @ gradient)
