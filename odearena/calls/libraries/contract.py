"""What odearena must know about a call of one solver library."""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import numpy as np

from odearena.model.codegen import Framework

# It takes the time and the parts of the state, and gives the rate of each part.
Field = Callable[[Any, Sequence[Any]], list[Any]]

NO_EVENTS = "it has events, which odearena cannot measure"


class StepHints(NamedTuple):
    """What a call tells its solver of brief features in the field. Each may be None.

    Attributes:
        marked: Arrays of times at which the solver must stop.
        longest: The longest step that it may take.
    """

    marked: list[Any]
    longest: Any

    @property
    def briefest_feature(self) -> float:
        """The shortest time that a solve must not step over. It is infinite without a hint."""
        given = [np.ravel(times) for times in self.marked if times is not None]
        gaps = np.diff(np.unique(np.concatenate([np.empty(0), *given])))
        longest = np.ravel(math.inf if self.longest is None else self.longest)
        lengths = np.abs(np.concatenate([gaps, longest]))
        return float(lengths[lengths > 0].min(initial=math.inf))


@dataclass
class LibraryCall(ABC):
    """The arguments of one call. They are the user's own objects, and are pickled as they are.

    Attributes:
        entry: Which of `entries` was called.
        arguments: All its arguments by name, with their defaults.
    """

    module: ClassVar[str]
    framework: ClassVar[Framework]
    entries: ClassVar[tuple[str, ...]]  # the functions to watch, by their paths from the module

    entry: str
    arguments: dict[str, Any]

    @abstractmethod
    def take_start(self) -> list[Any]:
        """Takes the start out of the arguments, and gives its parts. Its structure stays."""

    @abstractmethod
    def field(self) -> Field:
        """The user's own field. Raises UnsupportedError if the call solves no ODE."""

    @abstractmethod
    def solve(self, start: Sequence[Any], tighter_by: float = 1.0) -> Any:
        """Makes the call from that start, with its tolerances divided by `tighter_by`."""

    @abstractmethod
    def states(self, result: Any) -> list[Any]:
        """The parts of the state in a result, each with the times as its first axis."""

    @abstractmethod
    def times(self, result: Any) -> tuple[Any, Any]:
        """The time of the start, and the times of those states."""

    @abstractmethod
    def tolerances(self) -> tuple[Any, Any] | None:
        """Its rtol and its atol, or None if it takes fixed steps."""

    @abstractmethod
    def step_hints(self) -> StepHints:
        """The options by which the call keeps its solver from stepping over something."""

    @abstractmethod
    def method(self) -> str:
        """The function, its method and its way to differentiate, in a few words."""

    @abstractmethod
    def holders(self) -> dict[str, Any]:
        """The arguments that hold the field's parameters, under the names to call them by."""

    def require_supported(self) -> None:
        """Raises UnsupportedError if the call is of a kind that cannot be measured."""
        self.field()

    def require_success(self, result: Any) -> None:  # noqa: B027
        """Raises SolverError if the result tells of a failure that its library does not raise."""

    def save_at(self, times: Any) -> None:  # noqa: B027
        """Makes later calls save at these times, if they would otherwise choose their own."""

    def work(self, result: Any) -> dict[str, Any]:
        """The columns `steps` and `rate_evaluations`, as far as the result tells them."""
        return {}

    def function(self) -> Any:
        """The library's function that was called."""
        return reduce(getattr, self.entry.split("."), importlib.import_module(self.module))


class JaxLibraryCall(LibraryCall):
    """A call in JAX, whose state may be any tree."""

    framework = "jax"

    def take_start(self) -> list[Any]:
        import jax

        parts, structure = jax.tree.flatten(self.arguments["y0"])
        self.arguments["y0"] = jax.tree.unflatten(structure, range(len(parts)))
        return list(parts)

    def tree_of(self, parts: Sequence[Any]) -> Any:
        """The state in the structure that the user's field takes."""
        import jax

        return jax.tree.map(lambda place: parts[place], self.arguments["y0"])

    def with_states(self, result: Any, parts: Sequence[Any]) -> Any:
        """The result with other arrays in the place of its `states`."""
        return self.tree_of(parts)

    def with_plain_result(self) -> "JaxLibraryCall | None":
        """A call that gives the states at known times, if this one gives something else."""
        return None


class TorchLibraryCall(LibraryCall):
    """A call in PyTorch."""

    framework = "torch"
    time_axis: ClassVar[int] = 0  # of each of its `outputs`

    @abstractmethod
    def outputs(self, result: Any) -> list[Any]:
        """The very tensors of a result that the script's loss is computed from."""

    def states(self, result: Any) -> list[Any]:
        outputs = self.outputs(result)
        return [part.movedim(self.time_axis, 0) for part in outputs] if self.time_axis else outputs

    def follow(self, derived: Sequence[tuple[Any, Sequence[Any]]]) -> None:
        """Is told of tensors that had been computed from others, and are now leaves themselves."""
