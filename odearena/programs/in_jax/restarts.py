"""Takes a JAX library through a record, by one smooth solve after another in `lax.scan`.

Exported programs hold this code. Each class is a trajectory: `tables` gives the arrays that it
needs of an experiment, and a call gives the states, whether the steps ran out, and their number.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Indices
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.programs.contract import Settings
from odearena.programs.smooth import ramped

_MOST_SCANS = 4  # each one is compiled on its own


def times_of(experiment: Experiment) -> Any:
    return experiment.times


@dataclass(frozen=True, kw_only=True)
class JaxUnbroken:
    """Solves a whole record in one call of the library."""

    solve: Function
    rate: Function
    split: Function
    settings: Settings

    def __call__(self, y0: Any, p: Any, rtol: float, atol: float, *, tables: Any) -> Any:
        settings = replace(self.settings, rtol=rtol, atol=atol)
        return self.solve(self.rate, y0, tables, None, self.split(p), settings)


def padded_pieces(edges: Indices) -> list[Indices]:
    """Cuts the segments into pieces of equally many times, by repeating the last of a short one.

    A segment far longer than the rest is cut up, so that padding at most triples the outputs.
    """
    lengths = np.diff(edges)
    most = min(lengths.max(), math.ceil(2 * lengths.mean()))
    pieces = [
        np.minimum(start + np.arange(most + 1), end)
        for first, end in pairwise(edges)
        for start in range(first, end, most)
    ]
    return [np.array(pieces)]


def even_pieces(edges: Indices) -> list[Indices]:
    """Gives the segments in runs of equally many times, or single intervals if they are uneven."""
    if np.count_nonzero(np.diff(edges, 2)) >= _MOST_SCANS:
        return single_intervals(edges)
    segments = [np.arange(first, last + 1) for first, last in pairwise(edges)]
    return [np.array(list(run)) for _, run in groupby(segments, key=len)]


def single_intervals(edges: Indices) -> list[Indices]:
    return [np.arange(edges[-1])[:, None] + np.arange(2)]


class JaxPiece(NamedTuple):
    """The arguments of one smooth solve, or of several along a first axis."""

    times: Any
    starts_a_segment: Any
    level: Any
    slope: Any
    start: Any  # of its segment


def piece_tables(cut: Callable[[Indices], list[Indices]], experiment: Experiment) -> Any:
    """Gives runs of pieces, and which of their later times are no padding if any are."""
    edges = experiment.edges
    runs = []
    is_new: list[bool] = []
    for places in cut(edges):
        segments = np.searchsorted(edges, places[:, 0], side="right") - 1
        run = JaxPiece(
            times=experiment.times[places],
            starts_a_segment=places[:, 0] == edges[segments],
            level=experiment.levels[segments],
            slope=experiment.slopes[segments],
            start=experiment.times[edges[segments]],
        )
        runs.append(run)
        is_new.extend(np.diff(places).ravel() > 0)
    return runs, None if all(is_new) else np.flatnonzero(is_new)


@dataclass(frozen=True, kw_only=True)
class JaxRestarts:
    """Starts a new solve at each switch of an input, and applies any event there."""

    solve: Function
    rate: Function
    split: Function
    settings: Settings
    has_inputs: bool
    has_ramps: bool
    jump: Function | None = None

    def field(self, piece: JaxPiece) -> tuple[Function, Any]:
        """Gives the rate and only the inputs that it needs, since each would join an adjoint."""
        if not self.has_inputs:
            return self.rate, None
        if self.has_ramps:
            return partial(ramped, self.rate), (piece.level, piece.slope, piece.start)
        return self.rate, piece.level

    def through(self, piece: JaxPiece, y: Any, p: Any, parts: Any, settings: Settings) -> Any:
        rate, u = self.field(piece)
        return self.solve(rate, y, piece.times, u, parts, settings)

    def __call__(self, y0: Any, p: Any, rtol: float, atol: float, *, tables: Any) -> Any:
        import jax
        import jax.numpy as jnp

        runs, kept = tables
        parts = self.split(p)
        settings = replace(self.settings, rtol=rtol, atol=atol)

        def advance(y: Any, piece: JaxPiece) -> tuple[Any, Any]:
            if self.jump:
                jumped = self.jump(piece.times[0], y, piece.level, p)
                y = jnp.where(piece.starts_a_segment, jumped, y)
            ys, exhausted, steps = self.through(piece, y, p, parts, settings)
            # A status that says nothing would still be stored at each pass, which costs a fifth.
            is_silent = exhausted is False and isinstance(steps, int) and not steps
            return ys[-1], (ys[1:], None if is_silent else (exhausted, steps))

        y = y0
        states = []
        any_exhausted: Any = False
        total: Any = 0
        for run in runs:
            if len(run.times) == 1:
                y, (ys, status) = advance(y, JaxPiece(*(table[0] for table in run)))
            else:
                y, (ys, status) = jax.lax.scan(advance, y, run)
            states.append(ys.reshape(-1, *y0.shape))
            if status:
                any_exhausted |= jnp.any(status[0])
                total += jnp.sum(status[1])
        later = jnp.concatenate(states)
        if kept is not None:
            later = later[kept]
        return jnp.concatenate([y0[None], later]), any_exhausted, total


@dataclass(frozen=True, kw_only=True)
class JaxSwitchingRestarts(JaxRestarts):
    """Also starts a new solve at each switch whose time s depends on the parameters.

    Across a switch, ∂y/∂p gains (f before − f after) ∂s/∂p.
    """

    switch_times: Function
    switch_count: int

    def through(self, piece: JaxPiece, y: Any, p: Any, parts: Any, settings: Settings) -> Any:
        import jax
        import jax.numpy as jnp

        times = jnp.asarray(piece.times)
        room = (0, self.switch_count)  # the rate has an input for each switch, which is 1 after it
        switches = self.switch_times(times[0], y, jnp.pad(piece.level, room), p)
        fixed = jax.lax.stop_gradient(switches)
        order = jnp.argsort(fixed)
        is_due = (times[0] <= fixed) & (fixed < times[-1])
        moves = jnp.where(is_due, switches - fixed, 0)[order]  # zero, with the derivative of s
        ends = jnp.concatenate([times[:1], fixed[order].clip(times[0], times[-1]), times[-1:]])
        flags = jnp.argsort(order) < jnp.arange(self.switch_count + 2)[:, None]

        def field(is_past: Any) -> tuple[Function, Any]:
            level = jnp.append(piece.level, is_past.astype(times.dtype))
            return self.field(piece._replace(level=level, slope=jnp.pad(piece.slope, room)))

        def up_to_switch(ys: Any, stretch: Any) -> tuple[Any, Any]:
            begin, end, past_before, past_after, move = stretch
            rate, before = field(past_before)
            _, after = field(past_after)
            solved, *status = self.solve(
                rate, ys[-1], times.clip(begin, end), before, parts, settings
            )
            kick = rate(end, solved[-1], before, parts) - rate(end, solved[-1], after, parts)
            solved += (times > end)[:, None] * jax.lax.stop_gradient(jnp.nan_to_num(kick)) * move
            return jnp.where((times > begin)[:, None], solved, ys), status

        stretches = (ends[:-1], ends[1:], flags[:-1], flags[1:], jnp.append(moves, 0))
        ys, (exhausted, steps) = jax.lax.scan(up_to_switch, jnp.tile(y, (len(times), 1)), stretches)
        return ys, exhausted.any(), steps.sum()


def never_empty(solve: Function, rate: Function, y0: Any, times: Any, *others: Any) -> Any:
    """Solves between two times, and moves the second by a rounding error if they are the same."""
    import jax.numpy as jnp

    least = 2 * np.finfo(times.dtype).eps * jnp.maximum(abs(times[0]), 1e-20)
    return solve(rate, y0, times.at[1].max(times[0] + least), *others)
