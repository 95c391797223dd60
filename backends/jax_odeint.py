"""jax.experimental.ode.odeint: Dormand-Prince 5(4), with the continuous adjoint."""

from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from odearena import Backend, Experiment, Model, Settings, Solver, Stack, jax_solver

_MOST_SCANS = 4  # each one is compiled on its own


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    import jax
    import jax.numpy as jnp
    from jax.experimental.ode import odeint

    call = program(model, experiment, settings)
    split, rate = (model.split_rate if call["vmap"] else model.stacked_rate)("jax")
    jump = model.events and model.events.functions("jax", batched=not call["vmap"]).rate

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
            args = (split(p), *inputs[: call["passed"]])
            ys = odeint(field, y, ts, *args, **options)  # type: ignore[no-untyped-call]
            return ys[-1], ys[1:]

        # odeint cannot be told of a switch, so it is restarted at each.
        y, states = y0, [y0[None]]
        for pieces in tables:
            if len(pieces[0]) == 1:
                y, ys = solve(y, jax.tree.map(lambda table: table[0], pieces))
            else:
                y, ys = jax.lax.scan(solve, y, pieces)
            states.append(ys.reshape(-1, *y0.shape))
        return jnp.concatenate(states), False  # odeint does not say when its steps run out

    failure = (
        "odeint's backward solve is not finite; solving the state backwards is unstable under "
        "strong damping, so try diffrax-tsit5"
    )
    options = {"tables": call["tables"], "vmap": call["vmap"], "backward_failure": failure}
    return jax_solver(trajectory, model, experiment, settings, **options)


def program(model: Model, experiment: Experiment, settings: Settings) -> dict[str, Any]:
    # Every traced argument joins the adjoint system, so only what the rate needs is passed.
    passed = model.has_inputs * (3 if experiment.slopes.any() else 1)
    return {
        "template": "odeint",
        "tables": partial(_tables, _runs(experiment), max(passed, bool(model.events))),
        # Under vmap, each member's adjoint system has its own copy of the parameters.
        "vmap": not (isinstance(experiment, Stack) and experiment.is_aligned),
        "passed": passed,
    }


def _tables(runs: list[tuple[Any, Any]], count: int, each: Experiment) -> list[tuple[Any, ...]]:
    """For each run of pieces: their times, which of them start a segment, and their inputs."""
    inputs = (each.levels, each.slopes, each.times[each.edges[:-1]])[:count]
    return [
        (each.times[places], places[:, 0] == each.edges[k], [table[k] for table in inputs])
        for places, k in runs
    ]


def _runs(experiment: Experiment) -> list[tuple[Any, Any]]:
    """Of pieces with equally many times, as lax.scan needs: their places and their segments.

    Padding will not do, since a repeated time makes the gradient NaN. Where the segments are too
    uneven, a piece is one interval: the adjoint restarts at each reading in any case.
    """
    pieces = [([*range(a, b + 1)], k) for k, (a, b) in enumerate(pairwise(experiment.edges))]
    if np.count_nonzero(np.diff(experiment.edges, 2)) >= _MOST_SCANS:
        pieces = [([*ends], k) for places, k in pieces for ends in pairwise(places)]
    runs = [list(run) for _, run in groupby(pieces, key=lambda piece: len(piece[0]))]
    return [(np.array([at for at, _ in run]), np.array([k for _, k in run])) for run in runs]


BACKENDS = [
    Backend(
        name="jax-odeint",
        description="jax.experimental.ode.odeint: Dormand-Prince 5(4), continuous adjoint",
        framework="jax",
        requires=("jax.experimental.ode",),
        build=build,
        program=program,
        events=True,
        stacks=True,
        caveat="odeint extrapolates silently past --max-steps, and its adjoint solves backwards",
    )
]
