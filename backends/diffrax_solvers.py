"""diffrax: adaptive Runge-Kutta methods. The method and the gradient are separate choices."""

import math
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from odearena import (
    Backend,
    Experiment,
    Model,
    Settings,
    Solver,
    Stack,
    jax_solver,
    timed_switches,
)

# Those that diffrax advises for stiff problems.
_IMPLICIT_GAINS = {"pcoeff": 0.3, "icoeff": 0.4}


class _Call:
    """How diffrax is called on an experiment or a stack. The exported program is told the same."""

    def __init__(
        self, model: Model, experiment: Experiment, settings: Settings, method: str, gradient: str
    ) -> None:
        self.timed, self.is_implicit = timed_switches(model, experiment), method == "Kvaerno5"
        self.smooth = self.timed.smooth if self.timed else model
        self.is_tridiagonal = self.is_implicit and max(self.smooth.band or [2]) < 2
        # Under vmap, each member has its own copy of the parameters' cotangent. But an implicit
        # method would make one large system of a batched state.
        is_aligned = isinstance(experiment, Stack) and experiment.is_aligned
        self.one_state = is_aligned and not (self.is_implicit or self.timed)
        # A jump of the state needs a new solve. Kvaerno5 has a stage past the end of its step,
        # which would see across `jump_ts`. And a backsolve takes a traced table of inputs into its
        # adjoint system. So each of these is given one row of inputs at a time.
        row_by_row = self.is_implicit or self.timed or (gradient == "backsolve" and settings.shared)
        switches = len(experiment.levels) - 1
        self.restarts = bool(model.events or (switches and row_by_row))
        self.places, self.segments, self.kept = _pieces(experiment)
        # Then there is nothing to interpolate.
        self.only_ends = self.restarts and self.places.shape[1] == 2 and not self.timed
        # diffrax keeps √(2 max_steps) checkpoints. Ours is a far higher limit than its own 4096,
        # and that must not cost it time: on a short solve, the larger buffers have cost 15%.
        self.checkpoints = math.isqrt(2 * (4096 + 10 * switches))

    def tables(self, each: Experiment) -> tuple[Any, ...]:
        inputs = (each.levels, each.slopes, each.times[each.edges[:-1]])
        if self.restarts:
            return each.times[self.places], tuple(table[self.segments, None] for table in inputs)
        return each.times, inputs


def build(
    model: Model, experiment: Experiment, settings: Settings, *, method: str, gradient: str
) -> Solver:
    import diffrax
    import jax
    import jax.numpy as jnp

    call = _Call(model, experiment, settings, method, gradient)
    timed, has_inputs, ramps = call.timed, call.smooth.has_inputs, bool(experiment.slopes.any())
    split, rate = (call.smooth.stacked_rate if call.one_state else call.smooth.split_rate)("jax")
    when = timed and timed.times.functions("jax").rate
    jump = model.events and model.events.functions("jax", batched=call.one_state).rate
    solver, gains = getattr(diffrax, method)(), dict[str, Any]()
    if call.is_implicit:
        import optimistix

        # Its default iteration keeps one Jacobian for a step, and fails so often that it takes
        # many times the steps.
        newton = _tridiagonal_newton() if call.is_tridiagonal else optimistix.Newton
        solver = type(solver)(root_finder=diffrax.with_stepsize_controller_tols(newton)())
        gains = _IMPLICIT_GAINS

    def solve(y0: Any, table: Any, *, parts: Any, tolerances: Any, adjoint: Any) -> Any:
        ts, inputs = table
        # What is traced must reach the field as an argument. A constant is faster if it does not.
        is_traced, jump_ts = has_inputs and not isinstance(inputs[0], np.ndarray), inputs[2][1:]

        def field(t: Any, y: Any, args: Any) -> Any:
            if not has_inputs:
                return rate(t, y, None, args[0])
            levels, slopes, starts = args[1] or inputs
            # Looked up in the very times that the controller stops at, so the two cannot disagree.
            k = jnp.searchsorted(starts[1:], t, side="right") if len(starts) > 1 else 0
            u = jnp.asarray(levels)[k]
            if ramps:
                u = u + jnp.asarray(slopes)[k] * (t - jnp.asarray(starts)[k])
            return rate(t, y, u, args[0])

        # Every release takes the jumps in this way, and one from 0.7 on wraps the controller.
        jumps: dict[str, Any] = {"jump_ts": jnp.asarray(jump_ts)} if len(jump_ts) else {}
        controller = cast("Any", diffrax).PIDController(*tolerances, **gains, **jumps)
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            solver,
            t0=ts[0],
            t1=ts[-1],
            dt0=None,
            y0=y0,
            args=(parts, inputs if is_traced else None),
            saveat=diffrax.SaveAt(t1=True)
            if call.only_ends
            else diffrax.SaveAt(ts=jnp.asarray(ts)),
            stepsize_controller=controller,
            adjoint=adjoint,
            max_steps=settings.max_steps,
            throw=False,  # raising needs a call back to the host; any other failure gives inf
        )
        exhausted = solution.result == diffrax.RESULTS.max_steps_reached
        return solution.ys, exhausted, solution.stats["num_steps"]

    def trajectory(y0: Any, p: Any, *tolerances: Any, tables: Any, adjoint: Any) -> Any:
        parts = split(p)
        smooth = partial(solve, parts=parts, tolerances=tolerances, adjoint=adjoint)

        def through(y: Any, table: Any) -> Any:
            if not (timed and when):
                return smooth(y, table)
            ts, inputs = jax.tree.map(jnp.asarray, table)
            moving = when(ts[0], y, jnp.pad(inputs[0][0], (0, timed.number)), p)
            return _restarted(smooth, lambda *at: rate(*at, parts), moving, y, ts, inputs)

        if not call.restarts:
            return through(y0, tables)

        def piece(y: Any, table: Any) -> tuple[Any, Any]:
            ts, (levels, _, starts) = table
            if jump:
                y = jnp.where(ts[0] == starts[0], jump(ts[0], y, levels[0], p), y)
            found = through(y, table)
            return found[0][-1], found

        ys, exhausted, steps = jax.lax.scan(piece, y0, tables)[1]
        later = ys[:, 0] if call.only_ends else ys[:, 1:][call.kept]
        return jnp.concatenate([y0[None], later]), exhausted.any(), steps.sum()

    adjoint: Any
    if gradient == "checkpoints":
        adjoint = diffrax.RecursiveCheckpointAdjoint(call.checkpoints)
    elif gradient == "backsolve":
        adjoint = cast("Any", diffrax).BacksolveAdjoint(throw=True)
    else:
        adjoint = diffrax.ForwardMode()
    chosen = partial(trajectory, adjoint=adjoint)
    twin = chosen if gradient == "forward" else None
    # Only the Jacobian needs forward mode, which diffrax 0.6.0 does not have.
    if gradient == "checkpoints" and hasattr(diffrax, "ForwardMode"):
        twin = partial(trajectory, adjoint=diffrax.ForwardMode())
    options: dict[str, Any] = {"forward_mode": twin, "takes_tolerances": True}
    options |= {"tables": call.tables, "vmap": not call.one_state}
    if gradient == "backsolve":  # with EQX_ON_ERROR=nan, as diffrax advises for timing
        options["backward_failure"] = (
            "diffrax gave up in its backward solve; solving the state backwards is unstable under "
            "strong damping, so try diffrax-tsit5"
        )
    return jax_solver(chosen, model, experiment, settings, **options)


def program(
    model: Model, experiment: Experiment, settings: Settings, *, method: str, gradient: str
) -> dict[str, Any]:
    call = _Call(model, experiment, settings, method, gradient)
    return {
        "template": "diffrax",
        "tables": call.tables,
        "vmap": not call.one_state,
        "constants": {"kept": call.kept} if call.restarts and not call.only_ends else {},
        "call": call,
        "method": method,
        "gradient": gradient,
        "gains": _IMPLICIT_GAINS if call.is_implicit else {},
    }


def _tridiagonal_newton() -> Any:
    """diffrax passes no tags on. The derivative of the root is still by a dense matrix."""
    import lineax
    import optimistix

    class TridiagonalNewton(optimistix.Newton):  # type: ignore[type-arg]
        def step(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
            return super().step(fn, y, args, options, state, tags | {lineax.tridiagonal_tag})

    return TridiagonalNewton


def _restarted(solve: Any, rate: Any, switches: Any, y0: Any, ts: Any, inputs: Any) -> Any:
    """One solve up to each switch s, across which ∂y/∂p gains (f before − f after) ∂s/∂p.

    With s in `jump_ts`, the gradient would be wrong if s is at or near the start or another switch.
    """
    import jax
    import jax.numpy as jnp

    (level,), (slope,), (start,) = inputs
    held = jax.lax.stop_gradient(switches)
    order, count = jnp.argsort(held), len(held)
    moves = jnp.where((ts[0] <= held) & (held < ts[-1]), switches - held, 0)[order]
    edges = jnp.concatenate([ts[:1], held[order].clip(ts[0], ts[-1]), ts[-1:]])
    past = (jnp.argsort(order) < jnp.arange(count + 2)[:, None]).astype(ts.dtype)

    def piece(ys: Any, each: Any) -> tuple[Any, Any]:
        begin, end, before, after, move = each
        table = (jnp.append(level, before)[None], jnp.pad(slope, (0, count))[None], start[None])
        found, *status = solve(ys[-1], (ts.clip(begin, end), table))
        u, y = level + slope * (end - start), found[-1]
        kick = rate(end, y, jnp.append(u, before)) - rate(end, y, jnp.append(u, after))
        found = found + (ts > end)[:, None] * jax.lax.stop_gradient(jnp.nan_to_num(kick)) * move
        return jnp.where((ts > begin)[:, None], found, ys), status

    table = (edges[:-1], edges[1:], past[:-1], past[1:], jnp.append(moves, 0))
    ys, (exhausted, steps) = jax.lax.scan(piece, jnp.tile(y0, (len(ts), 1)), table)
    return ys, exhausted.any(), steps.sum()


def _pieces(experiment: Experiment) -> tuple[Any, Any, Any]:
    """For lax.scan: equally many places in `times` each, their segments, and which are no padding.

    A segment far longer than the rest is cut up, so that padding at most triples the outputs.
    """
    lengths = np.diff(experiment.edges)
    most = min(lengths.max(), math.ceil(2 * lengths.mean()))
    spans = [
        (start, min(start + most, end), k)
        for k, (first, end) in enumerate(pairwise(experiment.edges))
        for start in range(first, end, most)
    ]
    starts, ends, segments = np.array(spans).T
    places = starts[:, None] + np.arange(most + 1)
    return np.minimum(places, ends[:, None]), segments, places[:, 1:] <= ends[:, None]


def _variant(name: str, description: str, method: str, gradient: str, **facts: Any) -> Backend:
    facts.setdefault("caveat", "its steps control the state's error, not the sensitivity's")
    return Backend(
        name=name,
        description=f"diffrax: {description}",
        framework="jax",
        requires=("diffrax",),
        build=partial(build, method=method, gradient=gradient),
        program=partial(program, method=method, gradient=gradient),
        events=True,
        fitted_switches=True,
        stacks=True,
        **facts,
    )


BACKENDS = [
    _variant(
        "diffrax-tsit5",
        "Tsitouras 5(4), checkpointed reverse mode (its default adjoint)",
        *("Tsit5", "checkpoints"),
    ),
    _variant("diffrax-tsit5-forward", "Tsitouras 5(4), forward mode", "Tsit5", "forward"),
    _variant(
        "diffrax-dopri5-backsolve",
        "Dormand-Prince 5(4), continuous adjoint (the twin of JAX's odeint)",
        *("Dopri5", "backsolve"),
        caveat="its adjoint solves the state backwards, which is unstable under strong damping",
    ),
    _variant(
        "diffrax-kvaerno5",
        "Kværnø's implicit 5(4), checkpointed reverse mode",
        *("Kvaerno5", "checkpoints"),
        stiff=True,
    ),
]
