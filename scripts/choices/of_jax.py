"""The little that JAX's odeint offers: a longest step, and the way to batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

from backends.jax_odeint import solve
from choices import Choice
from odearena import Experiment, Model, Settings, Solver, jax_solver


def with_hmax(
    rate: Callable[..., Any], y0: Any, times: Any, u: Any, p: Any, settings: Settings
) -> tuple[Any, bool, int]:
    """No step is longer than the mean gap between two times."""
    hmax = float(times[-1] - times[0]) / (len(times) - 1)
    return solve(rate, y0, times, u, p, settings, hmax=hmax)


def build(
    trajectory: Any, model: Model, experiment: Experiment, settings: Settings, *, vmap: bool
) -> Solver:
    return jax_solver(trajectory, model, experiment, settings, smooth=True, vmap=vmap)


CHOICES = [
    Choice("hmax", "jax-odeint", partial(build, with_hmax, vmap=False)),
    Choice("vmap", "jax-odeint", partial(build, solve, vmap=True), ("batched",)),
]
