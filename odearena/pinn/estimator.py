"""The contract between the harness and a framework that trains networks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from odearena.model.arrays import Array
from odearena.programs.contract import Plugin, Settings

if TYPE_CHECKING:  # it imports SciPy, which a worker that only lists a file's backends can spare
    from odearena.pinn.network import Network


class Training(NamedTuple):
    """Where Adam stands in the training of an ensemble of M networks with W weights each.

    Attributes:
        weights: The weights, (M, W).
        mean: Adam's running mean of the gradient, (M, W).
        square: Its running mean of the gradient's square, (M, W).
        epoch: The number of steps so far, which is the count for Adam's bias correction.
    """

    weights: Array
    mean: Array
    square: Array
    epoch: int


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """One network's loss in one framework, with NumPy arrays in and out.

    Attributes:
        loss_and_gradient: `loss_and_gradient(weights, reading_weights)` gives the loss of one
            member, and its gradient by the weights, (W,).
        fit: `fit(training, reading_weights, rates)` takes one step of Adam at each of these
            learning rates, for all members, and gives the new Training. After each step it clips
            the weights to the network's `lower` and `upper`. `reading_weights` is (M, R, K). It is
            called with no rates to compile, and is given 100 at most. Between calls the harness may
            change the reading weights, and set back the moments and `epoch`, so it must keep none
            of them from call to call.
        ran_on: Gives the device that held the latest result, spelt as in Settings.
    """

    loss_and_gradient: Callable[[Array, Array], tuple[float, Array]]
    fit: Callable[[Training, Array, Array], Training]
    ran_on: Callable[[], str] = lambda: "cpu"


@dataclass(frozen=True, kw_only=True)
class Estimator(Plugin):
    """A backend that fits by training a physics-informed network, and solves no ODE.

    Like a Backend, it has a `name`, a `description`, a `framework`, and the modules it `requires`.

    Attributes:
        build: `build(network, settings)` gives the Trainer. Of the settings, only the device and
            the dtype concern it.
    """

    build: Callable[["Network", Settings], Trainer]
