"""Trains in stretches of epochs. Between them come history, progress, checkpoints and logs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from odearena.base.errors import InputError, SolverError
from odearena.fitting.search import Iterate
from odearena.model.arrays import Array
from odearena.pinn import checkpoint
from odearena.pinn.config import PinnConfig
from odearena.pinn.estimator import Trainer, Training
from odearena.pinn.network import Network

_STRETCH = 100
_BETAS = (0.9, 0.999)  # Adam's
_CHECKPOINT_EVERY_S = 5.0
# The weights fall over this share of the epochs. Any earlier, light data would slow the search.
_SPAN = (0.45, 0.65)
_LEAD = 2.0  # a column's term is kept at least this many times the other terms


@dataclass(frozen=True)
class Callbacks:
    progress: Callable[[int, int, float], None] | None = None  # epoch, epochs, loss
    checkpoint: Path | None = None  # to go on from, if it exists
    tensorboard: Path | None = None


def untrained(network: Network, members: int) -> Training:
    weights = np.array([network.initial_weights(member) for member in range(members)])
    return Training(weights, np.zeros_like(weights), np.zeros_like(weights), 0)


def train(
    network: Network, trainer: Trainer, reading_weights: Array, callbacks: Callbacks
) -> tuple[Array, list[Iterate]]:
    """Each member's weights, and the first member's history."""
    config, file = network.config, callbacks.checkpoint
    about = checkpoint.describe(network.problem, config, reading_weights)
    loss, continuation = network.loss("numpy", np.asarray), Continuation(network)

    def observe(training: Training) -> Iterate:
        first = training.weights[0].astype(float)
        with np.errstate(all="ignore"):
            value = float(loss(first, reading_weights[0]))
            return Iterate(training.epoch, value, network.parameters(first))

    training = start = untrained(network, len(reading_weights))
    history = [observe(training)]

    def is_alike(stored: Training, seen: list[Iterate]) -> bool:
        """Simulated readings differ in their last digits between releases and machines.

        So such a problem is known by its loss at the first and at the last weights.
        """
        if (
            not network.problem.simulation.replaces_data
            or stored.weights.shape != start.weights.shape
        ):
            return False
        then, now = np.sqrt(
            [[seen[0].loss, seen[-1].loss], [history[0].loss, observe(stored).loss]]
        )
        return bool(np.abs(then - now).max() <= 1e-6 * now[0])

    if file and file.exists():
        training, history = checkpoint.load(file, about, is_alike)

    saved_at = -np.inf  # so that a file that cannot be written is found out at once
    with _logger(network, callbacks.tensorboard) as log:
        try:
            while training.epoch < config.epochs:
                data = continuation(training.epoch, training.weights, reading_weights)
                after = _stretch(trainer, config, training, data)
                if not np.isfinite(after.weights).all(axis=1).any():
                    raise SolverError(
                        f"the weights are not finite by epoch {after.epoch}; lower "
                        "--learning-rate, or keep the model defined for any state"
                    )
                training, history = after, [*history, observe(after)]
                log(history[-1])
                if callbacks.progress:
                    callbacks.progress(training.epoch, config.epochs, history[-1].loss)
                if file and time.monotonic() - saved_at > _CHECKPOINT_EVERY_S:
                    checkpoint.save(file, about, training, history)
                    saved_at = time.monotonic()
        finally:
            if file:
                checkpoint.save(file, about, training, history)
    return training.weights.astype(float), history


def _stretch(trainer: Trainer, config: PinnConfig, training: Training, data: Array) -> Training:
    """Adam is told of fewer steps than it has made, so that new gradients count for more.

    The first gradients are orders of magnitude larger than the later ones. In the second moment
    they would shrink the steps for thousands of epochs, and a weak parameter would never arrive.
    """
    start, stop = training.epoch, min(training.epoch + _STRETCH, config.epochs)
    shortened = _recounted(training, min(start, config.adam_memory or start))
    return _recounted(trainer.fit(shortened, data, config.rates(start, stop)), stop)


def _recounted(training: Training, steps: int) -> Training:
    """The same bias-corrected moments, as if they came from so many steps."""
    if steps == training.epoch:
        return training
    first, second = ((1 - beta**steps) / (1 - beta**training.epoch) for beta in _BETAS)
    return Training(training.weights, first * training.mean, second * training.square, steps)


@contextmanager
def _logger(network: Network, folder: Path | None) -> Iterator[Callable[[Iterate], None]]:
    if folder is None:
        yield lambda _: None
        return
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise InputError("--tensorboard: install odearena's tensorboard extra first") from None

    def log(point: Iterate) -> None:
        writer.add_scalar("loss", point.loss, point.evaluations)
        for name, value in network.problem.named(point.parameters).items():
            writer.add_scalar(f"parameters/{name}", value, point.evaluations)

    with SummaryWriter(str(folder)) as writer:
        yield log


class Continuation:
    """Lowers the readings' weights in the course of a training.

    Heavy data lead a network to the signal, but it then follows their noise by breaking the
    equations. Its minimum nears a solver's only as the data get light, and only if the columns
    are weighed as in the solver's loss.

    That has a limit. A network cannot solve the equations exactly, and once what is left of their
    term outweighs the data, the parameters drift to whichever solution is easiest to represent.
    """

    def __init__(self, network: Network) -> None:
        self._config, self._terms = network.config, network.terms("numpy", np.asarray)
        sizes = network.column_sizes
        shares = sizes / sizes.mean() if self._config.pool_columns else np.ones_like(sizes)
        self._final = shares / self._config.continuation

    def __call__(self, epoch: int, weights: Array, reading_weights: Array) -> Array:
        """The weights that the members' readings have at this epoch, (members, R, K)."""
        planned = self._final ** np.interp(epoch / self._config.epochs, _SPAN, (0, 1))
        if (planned == 1).all():
            return reading_weights
        with np.errstate(all="ignore"):  # a member may have diverged, or a column be met exactly
            terms = map(self._terms, weights.astype(float), reading_weights)
            least = np.fmin([_LEAD * others / columns for columns, others in terms], 1)
        return np.asarray(reading_weights * np.maximum(planned, least)[:, None])
