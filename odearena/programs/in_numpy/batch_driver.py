"""From a batch's states and sensitivities to its losses. Exported programs hold this code."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from queue import SimpleQueue
from typing import Any

import numpy as np

from odearena.base.hardware import own_cores
from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.programs.in_numpy.batch_restarts import BatchTrajectory, Lanes, joined
from odearena.programs.stack import Stack, as_slice

# These count the states and sensitivities at all times. A block of members has about so many, so
# that it is still in the cache when its loss is taken, and a large batch needs little memory.
_NUMBERS_IN_BLOCK = 100_000
_MOST_JOINED = 20_000  # in one call of the library; copying more costs more than a block of its own
_FEWEST_FOR_THREAD = 30_000


@dataclass(eq=False, kw_only=True)
class BatchDriver:
    """Solves the members of a Stack, or one experiment for each row of p, block by block."""

    trajectory: Callable[[Experiment], BatchTrajectory]
    lanes: Lanes
    numbers_per_time: int  # of one member
    experiment: Experiment
    steps: int = field(default=0, init=False)

    @cached_property
    def trajectories(self) -> dict[object, BatchTrajectory]:
        return {}

    def trajectory_of(self, block: slice) -> BatchTrajectory:
        experiment = self.experiment
        key = (block.start, block.stop) if isinstance(experiment, Stack) else None
        if key not in self.trajectories:
            if isinstance(experiment, Stack) and block.stop - block.start < experiment.size:
                experiment = experiment.take(block)
            self.trajectories[key] = self.trajectory(experiment)
        return self.trajectories[key]

    def by_blocks(self, reduce: Function, p: Array, data: tuple[Array, ...]) -> list[Any]:
        """Gives `reduce(ys, ss, p, *data)` for each block, on threads if there are cores for them.

        The data have the members on their second axis, or a length of 1 there.
        """
        if p.ndim == 1:
            p = np.broadcast_to(p, (self.experiment.inputs.shape[1], len(p)))
        width = self.lanes.width
        numbers = len(self.experiment.times) * self.numbers_per_time
        threads = max(min(len(own_cores()), len(p) * numbers // _FEWEST_FOR_THREAD), 1)
        size = width
        if width * numbers <= _MOST_JOINED:
            size *= math.ceil(min(_NUMBERS_IN_BLOCK / numbers, len(p) / threads) / width)
        blocks = [slice(first, first + size) for first in range(0, len(p), size)]
        solves = self.lanes.solves(min(threads, len(blocks)))
        idle: SimpleQueue[Function] = SimpleQueue()
        for solve in solves:
            idle.put(solve)

        def of_block(block: slice) -> Any:
            solve = idle.get()
            try:
                ys, ss = self.trajectory_of(block)(solve, p[block])
            finally:
                idle.put(solve)
            return reduce(ys, ss, p[block], *(x if x.shape[1] == 1 else x[:, block] for x in data))

        if len(solves) == 1:
            return [of_block(block) for block in blocks]
        with ThreadPoolExecutor(len(solves)) as pool:
            return list(pool.map(of_block, blocks))

    def states(self, p: Array) -> Array:
        return joined(self.by_blocks(lambda ys, ss, p: ys, p, ()))

    @cached_property
    def rows(self) -> Any:
        return as_slice(self.experiment.rows)

    def at_rows(self, *tables: Array) -> tuple[Array, ...]:
        """Gives the rows' times, their inputs and those tables, each with an axis for members."""
        times = self.experiment.times[self.rows]
        tables = (self.experiment.inputs[self.rows], *tables)
        with_axis = (table if table.ndim == 3 else table[:, None] for table in tables)
        return times.reshape(len(times), -1), *with_axis


@dataclass(eq=False, kw_only=True)
class ChainRuleBatchDriver(BatchDriver):
    """Gives the gradient of any loss, from the slopes of its residuals."""

    residuals: Function  # (s, t, y, u, p, readings, weights) -> the residuals and their slopes
    sizes: Array

    def place(self, readings: Array, weights: Array) -> Any:
        return self.at_rows(readings, weights)

    def with_slopes(self, ys: Array, ss: Array, p: Array, *data: Array) -> tuple[Array, Array]:
        """Gives a block's residuals, (R, B, K), and their slopes by p / size."""
        times, inputs, readings, weights = data
        rows = self.rows
        values, slopes = self.residuals(ss[rows], times, ys[rows], inputs, p, readings, weights)
        return values, slopes

    def residuals_and_jacobian(self, p: Array, data: Any) -> tuple[Array, Array]:
        values, slopes = zip(*self.by_blocks(self.with_slopes, p, data), strict=True)
        return joined(list(values)), joined(list(slopes)) / self.sizes

    def losses_and_gradients(self, p: Array, data: Any) -> tuple[Array, Array]:
        """Gives each member's loss, (B,), and its gradient, (B, P)."""

        def of_block(ys: Array, ss: Array, p: Array, *data: Array) -> tuple[Array, Array]:
            values, slopes = self.with_slopes(ys, ss, p, *data)
            weighted = data[-1] * values
            losses = np.einsum("rbk,rbk->b", weighted, values)
            return losses, np.einsum("rbk,rbkp->bp", weighted, slopes)

        losses, gradients = zip(*self.by_blocks(of_block, p, data), strict=True)
        return np.concatenate(losses), np.concatenate(gradients) * (2 / self.sizes)

    def loss_and_gradient(self, p: Array, data: Any) -> tuple[float, Array]:
        losses, gradients = self.losses_and_gradients(p, data)
        return losses.sum(), gradients.sum(axis=0) if p.ndim == 1 else gradients


@dataclass(eq=False, kw_only=True)
class QuadraticBatchDriver(ChainRuleBatchDriver):
    """Where states are read directly, the loss is Σ w (y − reading)², with sigma within w."""

    residuals: Any = None
    sigmas: Function  # (t, readings) -> the sigma of each reading
    observed: Any  # picks the state of each column

    def place(self, readings: Array, weights: Array) -> Any:
        with np.errstate(all="ignore"):
            sigmas = self.sigmas(np.zeros(readings.shape[:-1]), readings)
            weights = np.where(weights > 0, weights / sigmas**2, 0.0)
        return self.at_rows(readings, weights)[2:]

    def with_slopes(self, ys: Array, ss: Array, p: Array, *data: Array) -> tuple[Array, Array]:
        readings, _ = data
        return ys[:, :, self.observed][self.rows] - readings, ss[:, :, self.observed][self.rows]
