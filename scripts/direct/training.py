"""`spirals` and `hybrid` as people write them: a tuple of weights, and all experiments at once.

The weights and the data stay in the framework. Each builder gives a `Work` for each way in which
the library can take a batch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Workload(NamedTuple):
    rate: Callable[[Any, Any, Any], Any]  # of the array module, rows of states, and the weights
    weights: list[Any]
    ts: Any
    data: Any  # by time, experiment and state; the first time's is the start
    lr: float


class Work(NamedTuple):
    gradient: Callable[[], list[Any]]  # of the mean over all experiments, at the first weights
    step: Callable[[Any], float]  # of Adam, on those experiments; it gives their loss


def spirals(xp: Any, y: Any, weights: Any) -> Any:
    w1, b1, w2, b2, w3, b3 = weights
    return xp.tanh(xp.tanh(y @ w1.T + b1) @ w2.T + b2) @ w3.T + b3


def hybrid(xp: Any, y: Any, weights: Any) -> Any:
    a, d, w1, b1, w2, b2 = weights
    return xp.stack([a * y[..., 0], -d * y[..., 1]], -1) + xp.tanh(y @ w1.T + b1) @ w2.T + b2


def workload(name: str, guess: Any, ts: Any, data: Any, lr: float) -> Workload:
    shapes: list[tuple[int, ...]] = [(64, 2), (64,), (64, 64), (64,), (2, 64), (2,)]
    if name == "hybrid":
        shapes = [(), (), (16, 2), (16,), (2, 16), (2,)]
    parts = np.split(guess, np.cumsum([np.prod(shape, dtype=int) for shape in shapes])[:-1])
    weights = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    return Workload(hybrid if name == "hybrid" else spirals, weights, ts, data, lr)


def _in_jax(case: Workload, solve: Callable[[Any, Any], Any]) -> Work:
    import jax
    import jax.numpy as jnp
    import optax

    def loss(weights: Any, data: Any) -> Any:
        return ((solve(data[0], weights) - data) ** 2).mean()

    @jax.jit
    def update(weights: Any, state: Any, data: Any, members: Any) -> Any:
        value, gradient = jax.value_and_grad(loss)(weights, data[:, members])
        move, state = optimiser.update(gradient, state)
        return optax.apply_updates(weights, move), state, value

    first = weights = [*map(jnp.asarray, case.weights)]
    optimiser, data, both = (
        optax.adam(case.lr),
        jnp.asarray(case.data),
        jax.jit(jax.value_and_grad(loss)),
    )
    state = optimiser.init(weights)

    def step(members: Any) -> float:
        nonlocal weights, state
        weights, state, value = update(weights, state, data, members)
        return float(value)

    return Work(lambda: jax.block_until_ready(both(first, data))[1], step)  # type: ignore[no-untyped-call]


def _both_ways(case: Workload, solve: Callable[[Any, Any], Any]) -> Iterator[tuple[str, Work]]:
    import jax

    yield "one batched state", _in_jax(case, solve)
    yield "vmap", _in_jax(case, jax.vmap(solve, (0, None), 1))


def with_diffrax(case: Workload, tol: float) -> Iterator[tuple[str, Work]]:
    import diffrax
    import jax.numpy as jnp

    def solve(y0: Any, weights: Any) -> Any:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, weights: case.rate(jnp, y, weights)),
            diffrax.Tsit5(),
            *(case.ts[0], case.ts[-1], None, y0, weights),
            saveat=diffrax.SaveAt(ts=case.ts),
            stepsize_controller=diffrax.PIDController(rtol=tol, atol=tol),
            throw=False,
        ).ys

    return _both_ways(case, solve)


def with_odeint(case: Workload, tol: float) -> Iterator[tuple[str, Work]]:
    import jax.numpy as jnp
    from jax.experimental import ode

    odeint: Any = partial(ode.odeint, lambda y, t, w: case.rate(jnp, y, w), rtol=tol, atol=tol)
    return _both_ways(case, lambda y0, weights: odeint(y0, case.ts, weights))


def _in_torch(case: Workload, solve: Callable[[Any, Any], Any]) -> Work:
    import torch

    first, weights = ([torch.tensor(w, requires_grad=True) for w in case.weights] for _ in "ab")
    optimiser, data = torch.optim.Adam(weights, lr=case.lr), torch.tensor(case.data)

    def loss(weights: Any, data: Any) -> Any:
        return ((solve(data[0], weights) - data) ** 2).mean()

    def step(members: Any) -> float:
        optimiser.zero_grad()
        (value := loss(weights, data[:, members])).backward()
        optimiser.step()
        return float(value.item())

    return Work(lambda: [*torch.autograd.grad(loss(first, data), first)], step)


def with_torchdiffeq(case: Workload, tol: float, *, adjoint: bool) -> Iterator[tuple[str, Work]]:
    import torch
    from torchdiffeq import odeint, odeint_adjoint

    ts = torch.tensor(case.ts)

    def solve(y0: Any, weights: Any) -> Any:
        call = partial(odeint_adjoint, adjoint_params=weights) if adjoint else odeint
        return call(lambda t, y: case.rate(torch, y, weights), y0, ts, rtol=tol, atol=tol)

    yield "one batched state", _in_torch(case, solve)


def with_torchode(case: Workload, tol: float) -> Iterator[tuple[str, Work]]:
    import torch
    import torchode

    ts = torch.tensor(case.ts)
    term = torchode.ODETerm(
        lambda t, y, w: case.rate(torch, y, w), with_stats=False, with_args=True
    )
    solver = torchode.AutoDiffAdjoint(
        torchode.Tsit5(term=term),
        torchode.IntegralController(atol=tol, rtol=tol, term=term),
        backprop_through_step_size_control=False,
    )

    def each(y0: Any, weights: Any) -> Any:
        problem = torchode.InitialValueProblem(y0, t_eval=ts.expand(len(y0), -1))
        return solver.solve(problem, args=weights).ys.transpose(0, 1)

    yield "per-member steps", _in_torch(case, each)


TRAINERS: dict[str, Callable[[Workload, float], Iterator[tuple[str, Work]]]] = {
    "diffrax-tsit5": with_diffrax,
    "jax-odeint": with_odeint,
    "torchdiffeq-backprop": partial(with_torchdiffeq, adjoint=False),
    "torchdiffeq-adjoint": partial(with_torchdiffeq, adjoint=True),
    "torchode-tsit5": with_torchode,
}
