"""A cell of a script, built: the call to time, and the same call on the sample that is scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from odearena.calls.call import Call
from odearena.calls.replay import Replay, framework_of
from odearena.measures.of_scripts.task import ScriptCell
from odearena.model.arrays import Array, Indices
from odearena.programs import runtime
from odearena.programs.contract import Backend, Settings
from odearena.programs.objective import Objective

# It takes p, and gives the states, (T, B, N), or the gradient by p.
TimedCall = Callable[[Array], NDArray[Any]]


class CallObjective(ABC):
    def __init__(self, call: Call) -> None:
        self.call = call

    @abstractmethod
    def timed_call(self, measure: str) -> TimedCall:
        """The call of that measure on the whole batch."""

    def gradient_of(self, members: Indices) -> Array:
        """The share of those members in the gradient, from a solve of the whole batch.

        The others' cotangent is set to zero. Theirs is enlarged so that the whole keeps its size,
        since an adjoint's steps depend on that.
        """
        factor = (self.call.members / len(members)) ** 0.5
        gradient = self._masked_gradient(members, factor)
        return np.asarray(gradient[self.call.places_of(members)] / factor, float)

    @abstractmethod
    def _masked_gradient(self, members: Indices, factor: float) -> NDArray[Any]: ...

    @abstractmethod
    def work(self) -> dict[str, int]:
        """The columns of the latest call's work, as far as the library tells them."""

    @abstractmethod
    def check_placement(self) -> None:
        """Raises SolverError if the latest call ran on another device than the cell's."""


class _OfFunction(CallObjective):
    """The script's own function, in its own call or in a backend's."""

    def __init__(self, call: Call, replay: Replay) -> None:
        super().__init__(call)
        self._replay = replay

    def timed_call(self, measure: str) -> TimedCall:
        if measure == "solve":
            return self._replay.states
        return self._replay.gradient_for(self.call.cotangent)

    def _masked_gradient(self, members: Indices, factor: float) -> NDArray[Any]:
        cotangent = [np.zeros_like(part) for part in self.call.cotangent]
        for masked, part in zip(cotangent, self.call.cotangent, strict=True):
            masked[:, members] = factor * part[:, members]
        return self._replay.gradient_for(cotangent)(self.call.point)

    def work(self) -> dict[str, int]:
        return self._replay.work()

    def check_placement(self) -> None:
        self._replay.check_placement()


class _OfGraph(CallObjective):
    """A backend on the problem that the script's call makes in the graph."""

    def __init__(self, cell: ScriptCell, backend: Backend, settings: Settings) -> None:
        super().__init__(cell.problem.call)
        assert cell.problem.graph is not None
        self._graph = cell.problem.graph
        self._problem = self._graph.whole
        self._objective = Objective(backend, self._problem, settings)

    def timed_call(self, measure: str) -> TimedCall:
        repeated = self._objective.for_repeats()
        if measure == "solve":
            return lambda p: self._graph.states_of(repeated.outputs(p), self._problem)
        return lambda p: repeated.loss_and_gradient(p)[1]

    def _masked_gradient(self, members: Indices, factor: float) -> NDArray[Any]:
        enlarged = self._problem.with_data(weights=factor * self._problem.weights)
        objective = self._objective.with_data(enlarged).of_experiments(members.tolist())
        return objective.loss_and_gradient(self.call.point)[1]

    def work(self) -> dict[str, int]:
        work = self._objective.work()._asdict()
        return {name: count for name, count in work.items() if count is not None}

    def check_placement(self) -> None:
        self._objective.check_placement()


def prepare(cell: ScriptCell) -> str:
    """Does all that comes before a first call's clock, and gives the name of the device."""
    call = cell.problem.call
    device_name = runtime.start(cell.backend.load(), cell.device, cell.dtype)
    if cell.is_own_call:
        framework_of(call).apply_flags(call)
    elif cell.takes_function:
        framework_of(call)
    elif cell.problem.graph:
        _ = cell.problem.graph.whole
    return device_name


def built(cell: ScriptCell, tol: float | None = None) -> CallObjective:
    """Builds the cell's call, at another tolerance if one is given."""
    call = cell.problem.call
    if cell.is_own_call:
        tighter_by = cell.tol / tol if tol else 1.0
        return _OfFunction(call, framework_of(call).own_call(call, tighter_by))
    settings = replace(cell, tol=tol or cell.tol).settings()
    backend = cell.backend.load()
    assert isinstance(backend, Backend)
    if cell.takes_function and backend.on_functions:
        replay = framework_of(call).by_backend(call, backend.on_functions, settings)
        return _OfFunction(call, replay)
    return _OfGraph(cell, backend, settings)
