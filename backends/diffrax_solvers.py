"""diffrax: an adaptive Runge-Kutta method, differentiated through its steps."""

import math
from functools import partial
from typing import Any

from odearena import Backend, Experiment, Model, Settings, Solver, jax_solver


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    import diffrax
    import jax.numpy as jnp

    rate = model.functions("jax").rate
    ts, levels, slopes = (
        array.astype(settings.dtype)
        for array in (experiment.times, experiment.levels, experiment.slopes)
    )
    starts = ts[experiment.edges[:-1]]
    switches = starts[1:]

    def field(t: Any, y: Any, p: Any) -> Any:
        # Looked up in the very times that the controller stops at, so the two cannot disagree.
        k = jnp.searchsorted(switches, t, side="right") if len(switches) else 0
        u = jnp.asarray(levels)[k]
        if slopes.any():
            u = u + jnp.asarray(slopes)[k] * (t - jnp.asarray(starts)[k])
        return rate(t, y, u, p)

    def trajectory(y0: Any, p: Any, adjoint: Any) -> tuple[Any, Any]:
        controller: Any = diffrax.PIDController(rtol=settings.rtol, atol=settings.atol)
        if len(switches):
            controller = diffrax.ClipStepSizeController(controller, jump_ts=jnp.asarray(switches))
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            t0=ts[0],
            t1=ts[-1],
            dt0=None,
            y0=y0,
            args=p,
            saveat=diffrax.SaveAt(ts=jnp.asarray(ts)),
            stepsize_controller=controller,
            adjoint=adjoint,
            max_steps=settings.max_steps,
            throw=False,  # raising needs a call back to the host; any other failure gives inf
        )
        return solution.ys, solution.result == diffrax.RESULTS.max_steps_reached

    # diffrax keeps √(2 max_steps) checkpoints. Ours is a far higher limit than its own 4096, and
    # that must not cost it time: on a short solve, the larger buffers have cost 15%.
    checkpoints = math.isqrt(2 * (4096 + 10 * len(switches)))
    reverse = partial(trajectory, adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints))
    forward = partial(trajectory, adjoint=diffrax.ForwardMode())
    return jax_solver(reverse, model, experiment, settings, forward_mode=forward)


BACKENDS = [
    Backend(
        name="diffrax-tsit5",
        description="diffrax: Tsitouras 5(4), checkpointed reverse mode (its default adjoint)",
        framework="jax",
        requires=("diffrax",),
        build=build,
        caveat="its steps control the state's error, not the sensitivity's",
    )
]
