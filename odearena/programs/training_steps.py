"""Adam on minibatches, as a user of each framework would write it, and in NumPy for the rest."""

import importlib
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from odearena.fitting.adam import adam_move
from odearena.model.arrays import Array, Indices
from odearena.programs.contract import Adam, TrainingSteps

# Torch's optimisers import its compiler when the first of them is made.
_OPTIMISERS = {"jax": "optax", "torch": "torch._dynamo"}


def import_optimiser(framework: str) -> None:
    """Imports the framework's optimiser, so that this is off the clock as every import is."""
    if framework in _OPTIMISERS:
        importlib.import_module(_OPTIMISERS[framework])


def parameters_of(xp: Any, x: Any, log: Any) -> Any:
    """Gives p from Adam's coordinates. `log` is None where no parameter is on a log scale."""
    return x if log is None else xp.where(log, xp.exp(x * log), x)


def _is_bounded(adam: Adam) -> bool:
    return bool(np.isfinite([adam.lower, adam.upper]).any())


def jax_training(
    adam: Adam,
    gradient_of: Callable[[Callable[[Any], Any], Any, Any, Any], Any],
    data: Any,
    place: Callable[[Array], Any],
    loss_in: Callable[[Any], float],
) -> TrainingSteps:
    """Trains with Optax, in one compiled step.

    `gradient_of(to_p, x, members, data)` gives the gradient, and a result that `loss_in` reads.
    """
    import jax
    import jax.numpy as jnp
    import optax

    optimiser = optax.adam(adam.lr)
    log = adam.log if adam.log.any() else None

    @jax.jit
    def update(x: Any, state: Any, members: Any, data: Any) -> Any:
        gradient, result = gradient_of(lambda x: parameters_of(jnp, x, log), x, members, data)
        move, state = optimiser.update(gradient, state)
        x = optax.apply_updates(x, move)
        if _is_bounded(adam):
            x = jnp.clip(x, adam.lower, adam.upper)
        return x, state, result

    x = place(adam.start)
    # The state is committed to the device, as the later ones are, or the second step would compile.
    state = jax.device_put(optimiser.init(x), x.sharding)

    def step(members: Indices) -> float:
        nonlocal x, state
        x, state, result = update(x, state, members, data)
        return loss_in(result)

    return TrainingSteps(step, lambda: (np.array(x, float), np.array(state[0].mu, float)))


def torch_training(
    adam: Adam, loss: Callable[[Any, Any], Any], place: Callable[[Array], Any]
) -> TrainingSteps:
    """Trains with torch's own Adam on `loss(p, members)`."""
    import torch

    x = place(adam.start).requires_grad_()
    lower = place(adam.lower)
    upper = place(adam.upper)
    log = torch.tensor(adam.log, device=x.device) if adam.log.any() else None
    optimiser = torch.optim.Adam([x], lr=adam.lr)
    is_bounded = _is_bounded(adam)

    def step(members: Indices) -> float:
        optimiser.zero_grad()
        value = loss(parameters_of(torch, x, log), torch.as_tensor(members, device=x.device))
        value.backward()
        optimiser.step()
        if is_bounded:
            x.detach().clamp_(lower, upper)
        return float(value.item())

    def state() -> tuple[Array, Array]:
        mean = optimiser.state[x].get("exp_avg", torch.zeros_like(x))
        return x.detach().cpu().numpy().astype(float), mean.cpu().numpy().astype(float)

    return TrainingSteps(step, state)


def numpy_training(
    adam: Adam, loss_and_gradient: Callable[[Array, Indices], tuple[float, Array]]
) -> TrainingSteps:
    """Trains with Adam in NumPy on `loss_and_gradient(p, members)`."""
    x = adam.start
    moments = np.zeros((2, len(x)))
    step_numbers = count(1)

    def step(members: Indices) -> float:
        nonlocal x
        p = parameters_of(np, x, adam.log)
        loss, by_p = loss_and_gradient(p, members)
        by_x = by_p * np.where(adam.log, p, 1)
        move = adam_move(moments, by_x, next(step_numbers))
        x = np.clip(x - adam.lr * move, adam.lower, adam.upper)
        return float(loss)

    return TrainingSteps(step, lambda: (x, moments[0].copy()))
