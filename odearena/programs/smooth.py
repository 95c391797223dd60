"""What the drivers share in handing a library one smooth problem at a time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.model.model import Model
from odearena.programs.contract import Settings

if TYPE_CHECKING:
    import jax

_Array = TypeVar("_Array")
_Result = TypeVar("_Result")

# The first of so many pieces is short, and is tried in one step.
MANY_PIECES = 10


class SmoothSolve(Protocol[_Array]):
    """A library's solve of dy/dt = rate(t, y, u, p), in NumPy or in PyTorch."""

    def __call__(
        self,
        rate: Function,
        y0: _Array,
        times: _Array,
        u: Any,
        p: Any,
        settings: Settings,
        first_step: float | None,
        /,
    ) -> tuple[_Array, int]:
        """Gives the states at all the times, and its number of steps or 0."""


class SmoothJaxSolve(Protocol):
    """A library's solve of dy/dt = rate(t, y, u, p), in JAX."""

    def __call__(
        self, rate: Function, y0: "jax.Array", times: Any, u: Any, p: Any, settings: Settings, /
    ) -> "tuple[jax.Array, jax.Array | bool, jax.Array | int]":
        """Gives the states at all the times, whether the steps ran out, and their number or 0."""


def ramped(rate: Function, t: Any, y: Any, ramp: tuple[Any, Any, Any], p: Any) -> Any:
    """Gives the rate under inputs that change linearly from a level at a time of start."""
    level, slope, start = ramp
    return rate(t, y, level + slope * (t - start), p)


def easy_span_after(span: float, steps: int) -> float:
    """After a piece of two steps at most, any piece up to this long is tried in one step."""
    return 1.01 * span if steps <= 2 else 0.0


def is_unbroken(model: Model, experiment: Experiment) -> bool:
    """Tells whether the whole record is one solve, of a rate that uses no inputs."""
    return len(experiment.levels) == 1 and not model.has_inputs and not model.events


def on_placed_data(
    function: Callable[[Array, Any], _Result], place: Callable[[Array, Array], Any]
) -> Callable[[Array, Array, Array], _Result]:
    """Turns a driver's `function(p, data)` into a Solver's function of p, readings and weights.

    The data are placed again only when other arrays are given, or ones that may have changed.
    """
    last_readings: Array | None = None
    last_weights: Array | None = None
    data = None

    def call(p: Array, readings: Array, weights: Array) -> _Result:
        nonlocal last_readings, last_weights, data
        if readings is not last_readings or weights is not last_weights:
            data = place(readings, weights)
            may_change = readings.flags.writeable or weights.flags.writeable
            last_readings = None if may_change else readings
            last_weights = weights
        return function(p, data)

    return call
