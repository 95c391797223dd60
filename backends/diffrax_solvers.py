"""diffrax: adaptive Runge-Kutta methods. The method and the gradient are separate choices.

`Diffrax` is the one call of the library. `build` hands it to `jax_solver`, either as it is, to be
restarted at each switch of an input, or inside `AcrossJumps`, which tells diffrax of the switches.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, cast

import numpy as np

from odearena import (
    Backend,
    Experiment,
    FunctionSolver,
    Model,
    Settings,
    Solver,
    Stack,
    jax_solver,
    timed_switches,
)

Gradient = Literal["checkpoints", "backsolve", "forward"]

_STATE_ONLY = "its steps control the state's error, not the sensitivity's"
_BACKWARD_FAILURE = (
    "diffrax gave up in its backward solve; solving the state backwards is unstable under "
    "strong damping, so try diffrax-tsit5"
)


@dataclass(frozen=True)
class Diffrax:
    """Calls diffrax on one initial value problem."""

    method: Callable[[], Any]  # makes its solver
    adjoint: Callable[[], Any]  # makes its way to differentiate
    gains: dict[str, float]  # of the step size controller

    def __call__(
        self,
        rate: Callable[..., Any],
        y0: Any,
        times: Any,
        u: Any,
        p: Any,
        settings: Settings,
        **jumps: Any,
    ) -> tuple[Any, Any, Any]:
        import diffrax
        import jax.numpy as jnp

        controller: Any = diffrax.PIDController
        only_ends = len(times) == 2  # then there is nothing to interpolate
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, args: rate(t, y, *args)),
            self.method(),
            t0=times[0],
            t1=times[-1],
            dt0=None,
            y0=y0,
            args=(u, p),
            saveat=diffrax.SaveAt(t1=True) if only_ends else diffrax.SaveAt(ts=jnp.asarray(times)),
            stepsize_controller=controller(settings.rtol, settings.atol, **self.gains, **jumps),
            adjoint=self.adjoint(),
            max_steps=settings.max_steps,
            throw=False,  # raising needs a call back to the host; any other failure gives inf
        )
        ys = jnp.concatenate([y0[None], cast("Any", solution.ys)]) if only_ends else solution.ys
        exhausted = solution.result == diffrax.RESULTS.max_steps_reached
        return ys, exhausted, solution.stats["num_steps"]


@dataclass(frozen=True)
class AcrossJumps:
    """Solves a whole record in one call, with the switches of its inputs as diffrax's `jump_ts`."""

    solve: Diffrax
    rate: Callable[..., Any]
    split: Callable[[Any], Any]
    settings: Settings
    has_inputs: bool
    has_ramps: bool

    def __call__(self, y0: Any, p: Any, rtol: float, atol: float, *, tables: Any) -> Any:
        import jax.numpy as jnp

        times, inputs = tables

        def field(t: Any, y: Any, traced_inputs: Any, parts: Any) -> Any:
            if not self.has_inputs:
                return self.rate(t, y, None, parts)
            levels, slopes, starts = map(jnp.asarray, traced_inputs or inputs)
            # These are the very times that the controller stops at, so the two cannot disagree.
            k = jnp.searchsorted(starts[1:], t, side="right") if len(starts) > 1 else 0
            u = levels[k] + slopes[k] * (t - starts[k]) if self.has_ramps else levels[k]
            return self.rate(t, y, u, parts)

        # The inputs are traced if several experiments share the compiled code, and must then reach
        # the field as an argument. As constants, they are faster if they do not.
        levels, _, starts = inputs
        is_traced = self.has_inputs and not isinstance(levels, np.ndarray)
        jumps = {"jump_ts": jnp.asarray(starts[1:])} if len(starts) > 1 else {}
        settings = replace(self.settings, rtol=rtol, atol=atol)
        traced_inputs = inputs if is_traced else None
        return self.solve(field, y0, times, traced_inputs, self.split(p), settings, **jumps)


def times_and_inputs(experiment: Experiment) -> tuple[Any, ...]:
    starts = experiment.times[experiment.edges[:-1]]
    # diffrax never gets past a jump at exactly 0, since XLA takes the floats beside it for 0.
    is_jump_at_zero = (starts == 0) & (starts[0] < 0)
    starts = starts + 1e-30 * is_jump_at_zero.astype(starts.dtype)
    return experiment.times, (experiment.levels, experiment.slopes, starts)


def explicit(name: str) -> Any:
    import diffrax

    return getattr(diffrax, name)()


def kvaerno5(newton: Callable[[], Any]) -> Any:
    """Its default iteration keeps one Jacobian for a step, and fails so often that it is slower."""
    import diffrax

    return diffrax.Kvaerno5(root_finder=diffrax.with_stepsize_controller_tols(newton())())


def dense_newton() -> Any:
    import optimistix

    return optimistix.Newton


def tridiagonal_newton() -> Any:
    """diffrax passes no tags on. The derivative of the root is still by a dense matrix."""
    import lineax
    import optimistix

    class TridiagonalNewton(optimistix.Newton):  # type: ignore[type-arg]
        def step(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
            return super().step(fn, y, args, options, state, tags | {lineax.tridiagonal_tag})

    return TridiagonalNewton


def checkpointed(checkpoints: int) -> Any:
    import diffrax

    return diffrax.RecursiveCheckpointAdjoint(checkpoints)


def backsolve() -> Any:
    """Without `throw`, a backward solve that fails would give a wrong gradient in silence."""
    import diffrax

    return diffrax.BacksolveAdjoint(throw=True)  # type: ignore[no-untyped-call]


def forward_mode() -> Any:
    import diffrax

    return diffrax.ForwardMode()


def build(
    model: Model, experiment: Experiment, settings: Settings, *, method: str, gradient: Gradient
) -> Solver:
    switches = timed_switches(model, experiment)
    is_implicit = method == "Kvaerno5"
    solve = _call(method, gradient, len(experiment.levels), switches.smooth if switches else model)
    solve_forwards = replace(solve, adjoint=forward_mode)  # for the Jacobian

    # Under vmap, each member has its own copy of the parameters' cotangent, which is slow. But an
    # implicit method would make one large system of a batched state.
    is_aligned = isinstance(experiment, Stack) and experiment.is_aligned
    one_state = is_aligned and not is_implicit

    # `jump_ts` is faster than a restart, but it will not always do. A jump of the state needs a new
    # solve. At a fitted switch, its gradient is wrong near the start or another switch. Kvaerno5
    # has a stage past the end of its step, which would see across the jump. And a backsolve would
    # take a traced table of inputs into its adjoint system.
    has_steps = len(experiment.levels) > 1
    needs_one_row = is_implicit or (gradient == "backsolve" and settings.shared)
    must_restart = bool(model.events or switches or (has_steps and needs_one_row))
    across_jumps = (has_steps or model.has_inputs) and not must_restart

    trajectory: Callable[..., Any] = solve
    forwards: Callable[..., Any] | None = solve_forwards
    if across_jumps:
        split, rate = model.stacked_rate("jax") if one_state else model.split_rate("jax")
        has_ramps = bool(experiment.slopes.any())
        whole = AcrossJumps(solve, rate, split, settings, model.has_inputs, has_ramps)
        trajectory = whole
        forwards = replace(whole, solve=solve_forwards)
    if gradient == "forward":
        forwards = trajectory
    elif gradient == "backsolve" or not _has_forward_mode():
        forwards = None
    return jax_solver(
        trajectory,
        model,
        experiment,
        settings,
        smooth=not across_jumps,
        repeats_times=True,
        tables=times_and_inputs if across_jumps else None,
        forward_mode=forwards,
        takes_tolerances=True,
        vmap=not one_state,
        backward_failure=_BACKWARD_FAILURE if gradient == "backsolve" else "",
    )


def _call(
    method: str, gradient: Gradient, segments: int = 1, model: Model | None = None
) -> Diffrax:
    # diffrax keeps √(2 max_steps) checkpoints. Ours is a far higher limit than its own 4096, and
    # that must not cost it time: on a short solve, the larger buffers have cost 15%.
    checkpoints = math.isqrt(2 * (4096 + 10 * (segments - 1)))
    adjoints: dict[Gradient, Callable[[], Any]] = {
        "checkpoints": partial(checkpointed, checkpoints),
        "backsolve": backsolve,
        "forward": forward_mode,
    }
    if method != "Kvaerno5":
        return Diffrax(partial(explicit, method), adjoints[gradient], gains={})
    is_tridiagonal = model is not None and model.band is not None and max(model.band) < 2
    newton = tridiagonal_newton if is_tridiagonal else dense_newton
    gains = {"pcoeff": 0.3, "icoeff": 0.4}  # which diffrax advises for stiff problems
    return Diffrax(partial(kvaerno5, newton), adjoints[gradient], gains)


def _has_forward_mode() -> bool:
    """The gate may be comparing with diffrax 0.6.0, which has none. Only the Jacobian needs it."""
    import diffrax

    return hasattr(diffrax, "ForwardMode")


def _variant(
    name: str,
    description: str,
    method: str,
    gradient: Gradient,
    caveat: str = _STATE_ONLY,
) -> Backend:
    is_implicit = method == "Kvaerno5"
    solver = f"{method}()"
    controller = "PIDController({rtol}, {atol})"
    if is_implicit:
        solver = "Kvaerno5(root_finder=with_stepsize_controller_tols(optimistix.Newton)())"
        controller = "PIDController({rtol}, {atol}, pcoeff=0.3, icoeff=0.4)"
    adjoint = {"backsolve": ", adjoint=BacksolveAdjoint()", "forward": ", adjoint=ForwardMode()"}
    spelling = (
        f"diffeqsolve(…, {solver}, dt0=None, stepsize_controller={controller}"
        f"{adjoint.get(gradient, '')}, throw=False)"
    )
    return Backend(
        name=name,
        description=description,
        framework="jax",
        requires=("diffrax",),
        build=partial(build, method=method, gradient=gradient),
        events=True,
        fitted_switches=True,
        stacks=True,
        stiff=is_implicit,
        caveat=caveat,
        on_functions=FunctionSolver(
            make=partial(_call, method, gradient),
            spelling=spelling,
            is_forward=gradient == "forward",
            own_steps=is_implicit,
        ),
    )


BACKENDS = [
    _variant(
        "diffrax-tsit5",
        "diffrax: Tsitouras 5(4), checkpointed reverse mode (its default adjoint)",
        method="Tsit5",
        gradient="checkpoints",
    ),
    _variant(
        "diffrax-tsit5-forward",
        "diffrax: Tsitouras 5(4), forward mode",
        method="Tsit5",
        gradient="forward",
    ),
    _variant(
        "diffrax-dopri5-backsolve",
        "diffrax: Dormand-Prince 5(4), continuous adjoint (the twin of JAX's odeint)",
        method="Dopri5",
        gradient="backsolve",
        caveat="its adjoint solves the state backwards, which is unstable under strong damping",
    ),
    _variant(
        "diffrax-kvaerno5",
        "diffrax: Kværnø's implicit 5(4), checkpointed reverse mode",
        method="Kvaerno5",
        gradient="checkpoints",
    ),
]
