"""jax.experimental.ode.odeint: Dormand-Prince 5(4), with the continuous adjoint."""

from itertools import groupby, pairwise
from typing import Any

import numpy as np

from odearena import Array, Backend, Experiment, Model, Settings, Solver, jax_solver

_MOST_SCANS = 4  # each one is compiled on its own


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    import jax
    import jax.numpy as jnp
    from jax.experimental.ode import odeint

    split, rate = model.split_rate("jax")
    jump = model.events and model.events.functions("jax").rate
    # Every traced argument joins the adjoint system, so inputs are passed only if there are any.
    passed = 3 if experiment.slopes.any() else 1 if experiment.levels.size else 0

    def tables(each: Experiment) -> list[tuple[Array, Any, list[Array]]]:
        """For each run of pieces: their times, which of them start a segment, and their inputs."""
        inputs = (each.levels, each.slopes, each.times[each.edges[:-1]])
        return [
            (ts, ts[:, 0] == inputs[2][segments], [table[segments] for table in inputs[:passed]])
            for ts, segments in _batches(each)
        ]

    def field(y: Any, t: Any, p: Any, level: Any = None, *ramp: Any) -> Any:
        if ramp:
            slope, start = ramp
            level = level + slope * (t - start)
        return rate(t, y, level, p)

    def trajectory(y0: Any, p: Any, *, tables: Any) -> tuple[Any, bool]:
        def solve(y: Any, piece: Any) -> tuple[Any, Any]:
            ts, starts_a_segment, inputs = piece
            if jump:
                y = jnp.where(starts_a_segment, jump(ts[0], y, inputs[0], p), y)
            options = {"rtol": settings.rtol, "atol": settings.atol, "mxstep": settings.max_steps}
            ys = odeint(field, y, ts, split(p), *inputs, **options)  # type: ignore[no-untyped-call]
            return ys[-1], ys[1:]

        # odeint cannot be told of a switch, so it is restarted at each.
        y, states = y0, [y0[None]]
        for pieces in tables:
            if len(pieces[0]) == 1:
                y, ys = solve(y, jax.tree.map(lambda table: table[0], pieces))
            else:
                y, ys = jax.lax.scan(solve, y, pieces)
            states.append(ys.reshape(-1, len(y0)))
        return jnp.concatenate(states), False  # odeint does not say when its steps run out

    failure = (
        "odeint's backward solve is not finite; solving the state backwards is unstable under "
        "strong damping, so try diffrax-tsit5"
    )
    return jax_solver(
        trajectory, model, experiment, settings, tables=tables, backward_failure=failure
    )


def _batches(experiment: Experiment) -> list[tuple[Array, list[int]]]:
    """Runs of pieces with equally many times, as lax.scan needs: their times and their segments.

    Padding will not do, since a repeated time makes the gradient NaN. Where the segments are too
    uneven, a piece is one interval: the adjoint restarts at each reading in any case.
    """
    pieces = [(segment.times, k) for k, segment in enumerate(experiment.segments)]
    if np.count_nonzero(np.diff(experiment.edges, 2)) >= _MOST_SCANS:
        pieces = [(np.array(ends), k) for times, k in pieces for ends in pairwise(times)]
    runs = [list(run) for _, run in groupby(pieces, key=lambda piece: len(piece[0]))]
    return [(np.array([times for times, _ in run]), [k for _, k in run]) for run in runs]


BACKENDS = [
    Backend(
        name="jax-odeint",
        description="jax.experimental.ode.odeint: Dormand-Prince 5(4), continuous adjoint",
        framework="jax",
        requires=("jax.experimental.ode",),
        build=build,
        events=True,
        caveat="odeint extrapolates silently past --max-steps, and its adjoint solves backwards",
    )
]
