"""Adam on minibatches, as a user of each framework would write it, and in NumPy for the rest."""

import importlib
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from odearena.fitting.adam import adam_move
from odearena.model.arrays import Array, Indices
from odearena.programs.contract import Adam, Descent


def import_optimiser(framework: str) -> None:
    """Off the clock, as every import is. Torch's optimisers import its compiler when first made."""
    if module := {"jax": "optax", "torch": "torch._dynamo"}.get(framework):
        importlib.import_module(module)


def parameters_of(xp: Any, x: Any, log: Any) -> Any:
    """`log` is None where no parameter is on a log scale."""
    return x if log is None else xp.where(log, xp.exp(x * log), x)


def _is_bounded(adam: Adam) -> bool:
    return bool(np.isfinite([adam.lower, adam.upper]).any())


def jax_descent(
    adam: Adam,
    gradient_of: Callable[[Callable[[Any], Any], Any, Any, Any], Any],
    data: Any,
    place: Callable[[Array], Any],
    loss_in: Callable[[Any], float],
) -> Descent:
    """`gradient_of(to_p, x, members, data)` gives the gradient, and a result for `loss_in`."""
    import jax
    import jax.numpy as jnp
    import optax

    optimiser, log = optax.adam(adam.lr), adam.log if adam.log.any() else None

    @jax.jit
    def update(x: Any, state: Any, members: Any, data: Any) -> Any:
        gradient, result = gradient_of(lambda x: parameters_of(jnp, x, log), x, members, data)
        move, state = optimiser.update(gradient, state)
        x = optax.apply_updates(x, move)
        return jnp.clip(x, adam.lower, adam.upper) if _is_bounded(adam) else x, state, result

    x = place(adam.start)
    # Committed to the device, as the later ones are, or the second step would compile again.
    state = jax.device_put(optimiser.init(x), x.sharding)

    def step(members: Indices) -> float:
        nonlocal x, state
        x, state, result = update(x, state, members, data)
        return loss_in(result)

    return Descent(step, lambda: (np.array(x, float), np.array(state[0].mu, float)))


def torch_descent(
    adam: Adam, loss: Callable[[Any, Any], Any], place: Callable[[Array], Any]
) -> Descent:
    import torch

    x, lower, upper = place(adam.start).requires_grad_(), place(adam.lower), place(adam.upper)
    log = torch.tensor(adam.log, device=x.device) if adam.log.any() else None
    optimiser, is_bounded = torch.optim.Adam([x], lr=adam.lr), _is_bounded(adam)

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

    return Descent(step, state)


def numpy_descent(adam: Adam, loss_and_gradient: Callable[[Array, Indices], Any]) -> Descent:
    x, moments, counter = adam.start, np.zeros((2, len(adam.start))), count(1)

    def step(members: Indices) -> float:
        nonlocal x
        loss, by_p = loss_and_gradient(p := parameters_of(np, x, adam.log), members)
        move = adam_move(moments, by_p * np.where(adam.log, p, 1), next(counter))
        x = np.clip(x - adam.lr * move, adam.lower, adam.upper)
        return float(loss)

    return Descent(step, lambda: (x, moments[0].copy()))
