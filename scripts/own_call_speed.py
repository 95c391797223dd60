"""Times the row `yours` beside the same call made by hand, in turns within one process.

Exits with 1 if a row takes over 1.15 times as long. Arguments name the libraries; by default, all.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from turns import until_clear

import odearena
from odearena.measures.of_scripts.objective import built, prepare
from odearena.measures.of_scripts.task import OwnCall, ScriptCell

LIMIT = 1.15
TIMES = np.linspace(0, 5, 30, dtype=np.float32)
STARTS = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)
Step = Callable[[], object]


def in_jax(library: str) -> Step:
    import diffrax
    import jax
    import jax.numpy as jnp
    from jax.experimental import ode

    odeint: Any = ode.odeint

    def rate(t: Any, y: Any, weights: Any) -> Any:
        return jnp.tanh(y @ weights[0]) @ weights[1]

    def path(start: Any, weights: Any) -> Any:
        if library == "jax-odeint":
            return odeint(
                lambda y, t, w: rate(t, y, w), start, TIMES, weights, rtol=1e-4, atol=1e-6
            )
        steps = diffrax.PIDController(rtol=1e-4, atol=1e-6)
        options = {"saveat": diffrax.SaveAt(ts=jnp.asarray(TIMES)), "stepsize_controller": steps}
        term = diffrax.ODETerm(rate)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 5, None, start, weights, **options).ys

    @jax.jit
    @jax.value_and_grad
    def step(weights: Any, starts: Any) -> Any:
        return jnp.mean(jax.vmap(path, (0, None))(starts, weights) ** 2)

    first, second = jax.random.normal(jax.random.key(0), (2, 2, 32))
    weights = (first, 0.1 * second.T)
    starts = jnp.asarray(STARTS)
    return lambda: step(weights, starts)[0].block_until_ready()


def in_torch(library: str) -> Step:
    import torch
    import torchdiffeq
    import torchode
    from torch import nn

    torch.manual_seed(0)
    torch.set_num_threads(1)
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))

    def field(t: Any, y: Any) -> Any:
        return net(y)

    times = torch.tensor(TIMES)
    starts = torch.tensor(STARTS)
    term = torchode.ODETerm(field)
    controller = torchode.IntegralController(atol=1e-6, rtol=1e-4, term=term)
    solver = torchode.AutoDiffAdjoint(torchode.Tsit5(term), controller)
    problem = torchode.InitialValueProblem(starts, t_eval=times.repeat(len(starts), 1))

    def step() -> None:
        if library == "torchode":
            path = solver.solve(problem).ys
        else:
            path = torchdiffeq.odeint(field, starts, times, rtol=1e-4, atol=1e-6)
        net.zero_grad()
        path.square().mean().backward()

    return step


def in_scipy(library: str) -> Step:
    from scipy import integrate

    def rate(t: float, y: Any) -> list[float]:
        return [y[1], -0.2 * y[1] - 5 * np.sin(y[0])]

    if library == "scipy-odeint":
        return lambda: integrate.odeint(rate, [3, 0], TIMES.astype(float), tfirst=True)
    return lambda: integrate.solve_ivp(rate, (0, 5), [3, 0], t_eval=TIMES, rtol=1e-6)


LIBRARIES = {
    "diffrax": in_jax,
    "jax-odeint": in_jax,
    "torchdiffeq": in_torch,
    "torchode": in_torch,
    "scipy-solve-ivp": in_scipy,
    "scipy-odeint": in_scipy,
}


def ratio_of(library: str) -> float:
    make = partial(LIBRARIES[library], library)
    script = odearena.capture(lambda: make()())
    call = script.call
    cell = ScriptCell(script, OwnCall.of_script(script), "cpu", call.dtype, script.tolerances[0])
    prepare(cell)
    timed_call = built(cell).timed_call("gradient" if call.mode else "solve")
    calls: list[Step] = [partial(timed_call, call.point), make()]
    for compiling in calls:
        compiling()
    times = until_clear(calls, seconds=2, limit=LIMIT)
    ratio = float(np.median(times[:, 0] / times[:, 1]))
    yours, by_hand = 1e3 * np.median(times, axis=0)
    print(f"{library}: yours {yours:.3g} ms, by hand {by_hand:.3g} ms, ratio {ratio:.2f}")
    return ratio


if __name__ == "__main__":
    ratios = [ratio_of(library) for library in sys.argv[1:] or LIBRARIES]
    raise SystemExit(max(ratios) > LIMIT)
