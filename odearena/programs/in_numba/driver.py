"""From a compiled trajectory to the loss and its gradient. Exported programs hold this code."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from odearena.base.errors import SolverError
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.numba_model import inlined, jit
from odearena.programs.contract import Settings
from odearena.programs.in_numba.restarts import OUT_OF_STEPS, NumbaRestarts


def for_float_arrays(function: Any, tables: Any, out_axes: int, *, has_data: bool = True) -> Any:
    """Gives its machine code, since finding the types of its arguments would add a microsecond."""
    from numba import typeof, types

    real = types.float64
    data = types.Array(real, 2, "A", readonly=True) if has_data else types.int64
    p = types.Array(real, 1, "A", readonly=True)
    out = types.Array(real, out_axes, "C")
    return function.compile((p, typeof(tables), data, data, real, real, out))


@dataclass(eq=False, kw_only=True)
class NumbaDriver:
    """Solves one experiment and gives its loss and gradient, in one call of machine code."""

    trajectory: NumbaRestarts
    experiment: Experiment
    settings: Settings
    takes_tables: bool = False  # then the machine code serves every experiment of this layout
    compiled_by: Self | None = None
    steps: int = field(default=0, init=False)

    def tables(self) -> Any:
        experiment = self.experiment
        tables = (experiment.times, experiment.inputs, experiment.levels, experiment.slopes)
        return tuple(table.copy() for table in tables)

    def place(self, readings: Array, weights: Array) -> Any:
        tables = self.tables() if self.takes_tables else 0
        return tables, readings, weights, self.settings.rtol, self.settings.atol

    def compile_gradient(self) -> Any:
        """Gives a compiled function that writes the gradient to `out`, and gives steps and loss."""
        trajectory = self.trajectory.compile(self.experiment, takes_tables=self.takes_tables)
        residuals = inlined(self.trajectory.kernels.residuals)
        scratch_size = self.trajectory.kernels.scratch_size
        count = len(self.trajectory.sizes)
        columns = self.experiment.readings.shape[-1]
        rows = self.experiment.rows
        constants = (self.experiment.times, self.experiment.inputs)
        takes_tables = self.takes_tables

        def add_up(
            p: Array,
            tables: Any,
            readings: Array,
            weights: Array,
            zs: Array,
            spare: Array,
            out: Array,
        ) -> float:
            times, inputs = tables[:2] if takes_tables else constants
            row = spare[scratch_size:]
            loss = 0.0
            for k in range(count):
                out[k] = 0.0
            for r, at in enumerate(rows):
                residuals(times[at], zs[at], inputs[at], p, readings[r], weights[r], spare, row)
                for i in range(columns):
                    weighted = weights[r, i] * row[i]
                    loss += weighted * row[i]
                    for k in range(count):
                        out[k] += 2 * weighted * row[columns + i * count + k]
            return loss

        return after_solve(trajectory, add_up, scratch_size + columns * (1 + count))

    @cached_property
    def gradient(self) -> Any:
        return self.compiled_by.gradient if self.compiled_by else self.compile_gradient()

    @cached_property
    def call_gradient(self) -> Any:
        return for_float_arrays(self.gradient, self.tables() if self.takes_tables else 0, 1)

    def failure(self, code: int) -> SolverError:
        if code == OUT_OF_STEPS:
            return SolverError.step_limit(self.settings.max_steps)
        return SolverError("its step shrank to nothing; the solution may blow up there")

    def loss_and_gradient(self, p: Array, data: Any) -> tuple[float, Array]:
        tables, readings, weights, rtol, atol = data
        out = np.empty(len(p))
        self.steps, loss = self.call_gradient(p, tables, readings, weights, rtol, atol, out)
        if self.steps < 0:
            raise self.failure(self.steps)
        return loss, out

    @cached_property
    def solve(self) -> Any:
        return self.trajectory.compile(self.experiment, takes_tables=True)

    def member_states(self, p: Array, tables: Any) -> Array:
        zs, steps = self.solve(p, tables, self.settings.rtol, self.settings.atol)
        if steps < 0:
            raise self.failure(steps)
        return np.asarray(zs[: len(self.experiment.times), : self.trajectory.state_count])

    def states(self, p: Array) -> Array:
        return self.member_states(p, self.tables())


def after_solve(trajectory: Any, gather: Any, spare_size: int) -> Any:
    """Compiles a solve, and then `gather`, which writes what is wanted of it and gives a loss."""
    gather = jit(gather, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)

    def call(
        p: Array, tables: Any, readings: Array, weights: Array, rtol: float, atol: float, out: Array
    ) -> tuple[int, float]:
        zs, steps = trajectory(p, tables, rtol, atol)
        if steps < 0:
            return steps, 0.0
        return steps, gather(p, tables, readings, weights, zs, np.empty(spare_size), out)

    return jit(call)


def for_each_member(call: Any) -> Any:
    """Compiles a call for all members of a stack, which are the first axis of every array."""
    import numba

    def for_all(
        p: Array, tables: Any, readings: Array, weights: Array, rtol: float, atol: float, out: Array
    ) -> Any:
        steps = np.empty(len(p), dtype=np.int64)
        losses = np.empty(len(p))
        times, inputs, levels, slopes = tables
        for b in numba.prange(len(p)):
            member = (times[b], inputs[b], levels[b], slopes[b])
            steps[b], losses[b] = call(p[b], member, readings[b], weights[b], rtol, atol, out[b])
        return steps, losses

    # Threads take seconds more to compile, so a process with one core goes without.
    return jit(for_all, parallel=numba.config.NUMBA_NUM_THREADS > 1)


@dataclass(eq=False, kw_only=True)
class NumbaStackDriver(NumbaDriver):
    """Shares the members of a stack out among threads."""

    def tables(self) -> Any:
        stack = self.experiment
        times = np.broadcast_to(stack.times.T, stack.inputs.shape[1::-1])
        others = (stack.inputs, stack.levels, stack.slopes)
        return times.copy(), *(table.swapaxes(0, 1).copy() for table in others)

    def place(self, readings: Array, weights: Array) -> Any:
        return super().place(readings.swapaxes(0, 1).copy(), weights.swapaxes(0, 1).copy())

    def compile_gradient(self) -> Any:
        return for_each_member(super().compile_gradient())

    def run(
        self, function: Any, p: Array, data: Any, shape: tuple[int, ...]
    ) -> tuple[Array, Array]:
        """Gives each member's loss, and its result of that shape."""
        members = self.experiment.readings.shape[1]
        out = np.empty((members, *shape))
        steps, losses = function(np.broadcast_to(p, (members, p.shape[-1])).copy(), *data, out)
        if steps.min() < 0:
            raise self.failure(steps.min())
        self.steps = int(steps.max())
        return losses, out

    def loss_and_gradient(self, p: Array, data: Any) -> tuple[float, Array]:
        losses, gradients = self.run(self.gradient, p, data, p.shape[-1:])
        return losses.sum(), gradients if p.ndim == 2 else gradients.sum(axis=0)

    def states(self, p: Array) -> Array:
        members = list(zip(*self.tables(), strict=True))
        rows_of_p = np.broadcast_to(p, (len(members), p.shape[-1])).copy()
        return np.stack(list(map(self.member_states, rows_of_p, members)), axis=1)
