"""The contract between the harness and a framework that trains networks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from odearena.model.arrays import Array
from odearena.programs.contract import Plugin, Settings

if TYPE_CHECKING:  # it imports SciPy, which a worker that only lists a file's backends can spare
    from odearena.pinn.network import Network


class Training(NamedTuple):
    """Where Adam stands. Each array has one row for each member of an ensemble."""

    weights: Array
    mean: Array  # of the gradient
    square: Array  # the mean of its square
    epoch: int


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """One network's loss in one framework, NumPy in and NumPy out.

    loss_and_gradient(weights, reading_weights): of one member.
    fit(training, reading_weights, rates): one Adam step at each of these learning rates, for all
        members, with the weights clipped to the network's `lower` and `upper`. `reading_weights`
        is (members, R, K). It is called with no rates to compile, and may be given 100 at most.
        Between calls the harness may change those weights, and set back the moments and `epoch`,
        which is the count for Adam's bias correction. So keep none of them from call to call.
    ran_on(): the device that held the latest result, spelt as in Settings.
    """

    loss_and_gradient: Callable[[Array, Array], tuple[float, Array]]
    fit: Callable[[Training, Array, Array], Training]
    ran_on: Callable[[], str] = lambda: "cpu"


@dataclass(frozen=True, kw_only=True)
class Estimator(Plugin):
    """A backend that fits by training a network. Of the Settings, device and dtype concern it."""

    build: Callable[["Network", Settings], Trainer]
