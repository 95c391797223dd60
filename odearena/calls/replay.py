"""What each framework supplies for a captured call, and the times on which a backend solves it."""

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from odearena.base.errors import UnsupportedError
from odearena.calls.call import Call
from odearena.model.arrays import Array, Indices
from odearena.model.codegen import Framework
from odearena.model.experiment import distinct_times
from odearena.model.xp import Traced
from odearena.programs.contract import FunctionSolver, Settings

_MODULES: dict[Framework, str] = {
    "numpy": "odearena.calls.in_numpy",
    "jax": "odearena.calls.in_jax.replay",
    "torch": "odearena.calls.in_torch.replay",
}


class Replay(ABC):
    """A way to solve a captured call, with NumPy arrays in and out. p is as in `Call.point`."""

    @abstractmethod
    def states(self, p: Array) -> NDArray[Any]:
        """The states at the saved times, (T, B, N)."""

    def gradient_for(self, cotangent: Sequence[NDArray[Any]]) -> Callable[[Array], NDArray[Any]]:
        """Gives the function of p that pulls this cotangent back through the solve to p."""
        raise UnsupportedError("it gives no gradient of a script's own function")

    def work(self) -> dict[str, int]:
        """The steps or the evaluations of the latest call, as far as the library tells them."""
        return {}

    def check_placement(self) -> None:  # noqa: B027
        """Raises SolverError if the latest call ran on another device than was asked for."""


class Float64Field(ABC):
    """The user's own field in float64, on the members of `call`. y has the shape (B, N)."""

    def __init__(self, call: Call) -> None:
        self.call = call

    @abstractmethod
    def of_members(self, members: Indices) -> "Float64Field":
        """Returns a field that evaluates only the given members of this field's batch."""

    @abstractmethod
    def rate(self, t: float, y: Array, p: Array) -> Array:
        """dy/dt, with the field's parameters at p."""

    def pull_back(self, t: float, y: Array, p: Array, cotangent: Array) -> tuple[Array, Array]:
        """The gradient of Σ cotangent × rate by y, and that by the field's parameters."""
        raise UnsupportedError("its framework does not differentiate")

    @abstractmethod
    def briefest_feature(self) -> float:
        """The shortest time that the script's own call tells its solver not to step over."""

    def used_slots(self) -> set[int]:
        """The places of the slots that the rate may depend on."""
        return set()

    @abstractmethod
    def traced(self, t: Traced, parts: list[Traced], slots: dict[int, Traced]) -> list[Any]:
        """Traces the field of a call with one member into the graph of those traced values.

        Each has the shape of one member's share. The slots that are not given are constants.
        """


class FrameworkCalls(Protocol):
    """The module of one framework."""

    def apply_flags(self, call: Call) -> None:
        """Sets the framework up as the script had."""

    def own_call(self, call: Call, tighter_by: float) -> Replay:
        """The script's own call, with its tolerances divided by `tighter_by`."""

    def by_backend(self, call: Call, solver: FunctionSolver, settings: Settings) -> Replay:
        """The script's own field, solved by a backend of its framework."""

    def own_rates(self, call: Call, t: float, y: Array) -> list[Any]:
        """The rate of each part of the state, in the script's own precision."""

    def float64_field(self, call: Call) -> Float64Field:
        """The script's own field. It sets the whole process to float64."""


def framework_of(call: Call) -> FrameworkCalls:
    """The call's framework, in a process that can from now on import what the script could."""
    sys.path += [folder for folder in call.paths if folder not in sys.path]
    return cast(FrameworkCalls, importlib.import_module(_MODULES[call.framework]))


class Grid(NamedTuple):
    """A call's times as a backend takes them: from the start on, and rising.

    Attributes:
        times: One row for all members, or one for each. They are negated if time runs backwards.
        rows: The places of the saved times in such a row.
        is_backwards: Whether the field must be turned round for that.
    """

    times: Array
    rows: Indices | slice
    is_backwards: bool

    @classmethod
    def of(cls, call: Call) -> "Grid":
        table = np.column_stack([call.start_times, call.times])
        is_backwards = bool((np.diff(table) <= 0).all())
        if is_backwards:
            table = -table
        if (np.diff(table) < 0).any():
            raise UnsupportedError("its times neither all rise nor all fall")
        if not call.is_aligned:
            saves_start = (table[:, 0] == table[:, 1]).all()
            if saves_start:
                return cls(table[:, 1:], slice(None), is_backwards)
            return cls(table, slice(1, None), is_backwards)
        times = distinct_times(table[0])
        rows = np.searchsorted(times, table[0, 1:], side="right") - 1
        in_a_row = (np.diff(rows) == 1).all()
        return cls(times[None], slice(int(rows[0]), None) if in_a_row else rows, is_backwards)
