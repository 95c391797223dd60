"""Capturing a call of SciPy, and making it again. Such a call is never differentiated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from odearena.base.errors import SolverError
from odearena.calls.call import Call, Leaf, shared_times
from odearena.calls.libraries.contract import Field, LibraryCall
from odearena.calls.recorder import Recorder, place_of_call
from odearena.calls.replay import Float64Field, Grid, Replay
from odearena.calls.snapshot import restored
from odearena.calls.taking import Arguments, arguments_of, scalar_tolerances
from odearena.model.arrays import Array, Indices
from odearena.model.xp import Traced
from odearena.programs.contract import FunctionSolver, Settings


def tapped(library: LibraryCall, solve: Callable[[], Any], recorder: Recorder) -> Any:
    """Makes the script's call, and tells the recorder of it."""
    place = place_of_call() if recorder.wants_solve else ""
    arguments: Arguments | Exception | None = None
    if recorder.wants_solve:
        try:
            arguments = arguments_of(library, lambda _: False)
        except Exception as error:  # it matters only if this call turns out to be the workload
            arguments = error
    result = solve()

    def call() -> Call:
        if isinstance(arguments, Exception):
            raise arguments
        assert arguments is not None
        library.require_success(result)
        start_times, times = shared_times(*library.times(result))
        return Call(
            library=library.module,
            framework="numpy",
            place=place,
            method=library.method(),
            code=arguments.code,
            slots=(),
            start=(Leaf("y0", arguments.start[0]),),
            start_times=start_times,
            times=times,
            states=tuple(library.states(result)),
            tolerances=scalar_tolerances(library.tolerances()),
        )

    recorder.solved(place, call)
    return result


def apply_flags(call: Call) -> None:
    """NumPy has no settings that a call depends on."""


class _NumpyReplay(Replay):
    def __init__(self, solve: Callable[[Array], Array]) -> None:
        self._solve = solve

    def states(self, p: Array) -> Array:
        return self._solve(p)[:, None]


class _OwnCall(_NumpyReplay):
    def __init__(self, call: Call, tighter_by: float) -> None:
        self._library: LibraryCall = restored(call.code, [])
        self._tighter_by = tighter_by
        self._result = None
        if tighter_by != 1:
            self._library.save_at(call.times[0])
        self._shape = call.states[0].shape
        super().__init__(self._states)

    def _states(self, start: Array) -> Array:
        self._result = self._library.solve([start], self._tighter_by)
        self._library.require_success(self._result)
        states: Array = self._library.states(self._result)[0]
        if states.shape != self._shape:
            raise SolverError("it takes other steps when it is made again")
        return states

    def work(self) -> dict[str, int]:
        return self._library.work(self._result)


def own_call(call: Call, tighter_by: float) -> Replay:
    """The script's own call."""
    return _OwnCall(call, tighter_by)


def by_backend(call: Call, solver: FunctionSolver, settings: Settings) -> Replay:
    """The script's own field, solved by a backend's call of SciPy."""
    field = _field_of(call)
    solve = solver.make()
    grid = Grid.of(call)

    def forwards(t: float, y: Array, *_: object) -> Any:
        return field(t, (y,))[0]

    def backwards(t: float, y: Array, *_: object) -> Any:
        return np.negative(field(-t, (y,))[0])

    rate = backwards if grid.is_backwards else forwards
    times = grid.times[0]
    return _NumpyReplay(lambda p: solve(rate, p, times, None, None, settings, None)[0][grid.rows])


def _field_of(call: Call) -> Field:
    library: LibraryCall = restored(call.code, [])
    return library.field()


class _NumpyField(Float64Field):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._field = _field_of(call)

    def of_members(self, members: Indices) -> "_NumpyField":
        return self

    def rate(self, t: float, y: Array, p: Array) -> Array:
        # A field may change its argument, or give a buffer that it fills again.
        rate = np.array(self._field(t, [y[0].copy()])[0], float)
        return rate.reshape(y.shape) if rate.size > 1 else np.full(y.shape, rate.item())

    def briefest_feature(self) -> float:
        library: LibraryCall = restored(self.call.code, [])
        return library.step_hints().briefest_feature

    def traced(self, t: Traced, parts: list[Traced], slots: dict[int, Traced]) -> list[Any]:
        from odearena.readers.tracing.plain import trace_plain  # which no timed worker needs

        return [trace_plain(partial(_only_rate, self._field), [t, *parts])]


def _only_rate(field: Field, t: Traced, y: Traced) -> Any:
    return field(t, [y])[0]


def own_rates(call: Call, t: float, y: Array) -> list[Any]:
    return _field_of(call)(t, [y[0]])


def float64_field(call: Call) -> Float64Field:
    return _NumpyField(call)
