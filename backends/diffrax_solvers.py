"""diffrax: adaptive Runge-Kutta methods. The method and the gradient are separate choices."""

import math
from functools import partial
from typing import Any, cast

from odearena import Backend, Experiment, Model, Settings, Solver, jax_solver


def build(
    model: Model, experiment: Experiment, settings: Settings, *, method: str, gradient: str
) -> Solver:
    import diffrax
    import jax.numpy as jnp
    import optimistix

    split, rate = model.split_rate("jax")
    ts, levels, slopes = (
        array.astype(settings.dtype)
        for array in (experiment.times, experiment.levels, experiment.slopes)
    )
    starts = ts[experiment.edges[:-1]]
    switches = starts[1:]

    solver = getattr(diffrax, method)()
    gains: dict[str, Any] = {}
    if isinstance(solver, diffrax.AbstractImplicitSolver):
        # Its default iteration keeps one Jacobian for a step, and fails so often that it takes
        # many times the steps. The gains are those that diffrax advises for stiff problems.
        newton = diffrax.with_stepsize_controller_tols(optimistix.Newton)()
        solver, gains = type(solver)(root_finder=newton), {"pcoeff": 0.3, "icoeff": 0.4}

    def field(t: Any, y: Any, p: Any) -> Any:
        # Looked up in the very times that the controller stops at, so the two cannot disagree.
        k = jnp.searchsorted(switches, t, side="right") if len(switches) else 0
        u = jnp.asarray(levels)[k]
        if slopes.any():
            u = u + jnp.asarray(slopes)[k] * (t - jnp.asarray(starts)[k])
        return rate(t, y, u, p)

    def trajectory(y0: Any, p: Any, rtol: Any, atol: Any, *, adjoint: Any) -> tuple[Any, ...]:
        controller: Any = diffrax.PIDController(rtol=rtol, atol=atol, **gains)
        if len(switches):
            controller = diffrax.ClipStepSizeController(controller, jump_ts=jnp.asarray(switches))
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            solver,
            t0=ts[0],
            t1=ts[-1],
            dt0=None,
            y0=y0,
            args=split(p),
            saveat=diffrax.SaveAt(ts=jnp.asarray(ts)),
            stepsize_controller=controller,
            adjoint=adjoint,
            max_steps=settings.max_steps,
            throw=False,  # raising needs a call back to the host; any other failure gives inf
        )
        exhausted = solution.result == diffrax.RESULTS.max_steps_reached
        return solution.ys, exhausted, solution.stats["num_steps"]

    # diffrax keeps √(2 max_steps) checkpoints. Ours is a far higher limit than its own 4096, and
    # that must not cost it time: on a short solve, the larger buffers have cost 15%.
    checkpoints = math.isqrt(2 * (4096 + 10 * len(switches)))
    forward = partial(trajectory, adjoint=diffrax.ForwardMode())
    chosen = {
        "checkpoints": partial(trajectory, adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints)),
        "backsolve": partial(trajectory, adjoint=cast("Any", diffrax).BacksolveAdjoint()),
        "forward": forward,
    }[gradient]
    twin = None if gradient == "backsolve" else forward
    return jax_solver(chosen, model, experiment, settings, forward_mode=twin, takes_tolerances=True)


_variant = partial(
    Backend,
    framework="jax",
    requires=("diffrax",),
    caveat="its steps control the state's error, not the sensitivity's",
)

BACKENDS = [
    _variant(
        name="diffrax-tsit5",
        description="diffrax: Tsitouras 5(4), checkpointed reverse mode (its default adjoint)",
        build=partial(build, method="Tsit5", gradient="checkpoints"),
    ),
    _variant(
        name="diffrax-tsit5-forward",
        description="diffrax: Tsitouras 5(4), forward mode",
        build=partial(build, method="Tsit5", gradient="forward"),
    ),
    _variant(
        name="diffrax-dopri5-backsolve",
        description="diffrax: Dormand-Prince 5(4), continuous adjoint (the twin of JAX's odeint)",
        build=partial(build, method="Dopri5", gradient="backsolve"),
        caveat="its adjoint solves the state backwards, and does not report a failure there",
    ),
    _variant(
        name="diffrax-kvaerno5",
        description="diffrax: Kværnø's implicit 5(4), checkpointed reverse mode",
        build=partial(build, method="Kvaerno5", gradient="checkpoints"),
        stiff=True,
    ),
]
