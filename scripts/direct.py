"""The built-in problems written by hand for each library, with no odearena in them.

Each builder gives two functions of the parameters, NumPy in and NumPy out: the outputs, and the
loss with its gradient. They are the yardstick for scripts/overhead.py.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Calls = tuple[Callable[[Any], Any], Callable[[Any], Any]]


def pendulum(xp: Any, y: Any, p: Any, u: Any) -> list[Any]:
    (theta, omega), (b, c) = y, p
    return [omega, -b * omega - c * xp.sin(theta)]


def pinn_pendulum(xp: Any, y: Any, p: Any, u: Any) -> list[Any]:
    (theta, omega), (g, length, c) = y, p
    return [omega, -c * omega - g / length * xp.sin(theta)]


def pvtol(xp: Any, y: Any, p: Any, u: Any) -> list[Any]:
    (_, _, theta, x_dot, z_dot, theta_dot), (m, inertia), (thrust, moment) = y, p, u
    ax, az = -thrust * xp.sin(theta) / m, thrust * xp.cos(theta) / m - 9.80665
    return [x_dot, z_dot, theta_dot, ax, az, moment / inertia]


@dataclass(frozen=True)
class Case:
    rate: Callable[..., list[Any]]
    y0: Any
    ts: Any  # from the start
    data: Any  # of the first states, at the last times
    inputs: Any = None  # one row for each interval

    def observed(self, ys: Any) -> Any:
        return ys[-len(self.data) :, : self.data.shape[1]]


def load(name: str) -> Case:
    file = Path(__file__).parents[1] / "problems" / f"{name}.csv"
    table = np.loadtxt(file, delimiter=",", skiprows=1)
    ts, data = table[:, 0].copy(), table[:, 1:].copy()
    if name == "pendulum":
        return Case(pendulum, np.array([math.pi - 0.1, 0]), ts, data)
    if name == "pinn-pendulum":
        return Case(pinn_pendulum, np.array([math.pi / 6, 0]), np.append(0, ts), data)
    return Case(pvtol, np.zeros(6), ts, data[:, 2:], inputs=data[:-1, :2])


def _jitted(case: Case, solve: Callable[[Any], Any]) -> Calls:
    import jax

    outputs = jax.jit(lambda p: case.observed(solve(p)))
    both = jax.jit(jax.value_and_grad(lambda p: ((outputs(p) - case.data) ** 2).mean()))

    def loss_and_gradient(p: Any) -> Any:
        loss, gradient = both(p)
        return np.asarray(loss), np.asarray(gradient)

    return lambda p: np.asarray(outputs(p)), loss_and_gradient


def jax_odeint(case: Case, tol: float) -> Calls:
    import jax
    import jax.numpy as jnp
    from jax.experimental import ode

    odeint: Any = ode.odeint

    def field(y: Any, t: Any, p: Any, u: Any = None) -> Any:
        return jnp.array(case.rate(jnp, y, p, u))

    def solve(p: Any) -> Any:
        if case.inputs is None:
            return odeint(field, case.y0, case.ts, p, rtol=tol, atol=tol)

        def interval(y: Any, piece: Any) -> tuple[Any, Any]:
            y = odeint(field, y, piece[0], p, piece[1], rtol=tol, atol=tol)[1]
            return y, y

        spans = np.column_stack([case.ts[:-1], case.ts[1:]])
        return jnp.vstack([case.y0, jax.lax.scan(interval, case.y0, (spans, case.inputs))[1]])

    return _jitted(case, solve)


def diffrax_tsit5(case: Case, tol: float) -> Calls:
    import diffrax
    import jax.numpy as jnp

    jumps = None if case.inputs is None else jnp.asarray(case.ts[1:-1])

    def field(t: Any, y: Any, p: Any) -> Any:
        u = None if jumps is None else jnp.asarray(case.inputs)[jnp.searchsorted(jumps, t, "right")]
        return jnp.array(case.rate(jnp, y, p, u))

    def solve(p: Any) -> Any:
        controller: Any = diffrax.PIDController(rtol=tol, atol=tol)
        if jumps is not None:
            controller = diffrax.ClipStepSizeController(controller, jump_ts=jumps)
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            *(case.ts[0], case.ts[-1], None, case.y0, p),
            saveat=diffrax.SaveAt(ts=case.ts),
            stepsize_controller=controller,
            throw=False,
        ).ys

    return _jitted(case, solve)


def torchdiffeq_adjoint(case: Case, tol: float) -> Calls:
    import torch
    from torchdiffeq import odeint_adjoint

    y0, ts, data = (torch.tensor(array) for array in (case.y0, case.ts, case.data))

    def solve(p: Any) -> Any:
        def through(y: Any, times: Any, u: Any) -> Any:
            def field(t: Any, y: Any) -> Any:
                return torch.stack(case.rate(torch, y.unbind(), p.unbind(), u))

            return odeint_adjoint(field, y, times, rtol=tol, atol=tol, adjoint_params=(p,))

        if case.inputs is None:
            return case.observed(through(y0, ts, None))
        ys = [y0]
        for k, u in enumerate(case.inputs.tolist()):
            ys.append(through(ys[-1], ts[k : k + 2], u)[1])
        return torch.stack(ys)

    def outputs(p: Any) -> Any:
        with torch.no_grad():
            return solve(torch.tensor(p)).numpy()

    def loss_and_gradient(p: Any) -> Any:
        leaf = torch.tensor(p, requires_grad=True)
        loss = ((solve(leaf) - data) ** 2).mean()
        return loss.item(), torch.autograd.grad(loss, leaf)[0].numpy()

    return outputs, loss_and_gradient


def scipy_fd(case: Case, tol: float) -> Calls:
    from scipy.integrate import solve_ivp

    def outputs(p: Any) -> Any:
        values = p.tolist()

        def through(y0: Any, span: Any, u: Any, t_eval: Any = None) -> Any:
            def field(t: float, y: Any) -> Any:
                return case.rate(math, y.tolist(), values, u)

            return solve_ivp(field, span, y0, t_eval=t_eval, rtol=tol, atol=tol).y.T

        if case.inputs is None:
            return case.observed(through(case.y0, case.ts[[0, -1]], None, case.ts))
        ys = [case.y0]
        for k, u in enumerate(case.inputs.tolist()):
            ys.append(through(ys[-1], case.ts[k : k + 2], u)[-1])
        return np.array(ys)

    def loss(p: Any) -> Any:
        return ((outputs(p) - case.data) ** 2).mean()

    def loss_and_gradient(p: Any) -> Any:
        steps = np.diag(tol ** (1 / 3) / 100 * p)
        return loss(p), np.array([(loss(p + h) - loss(p - h)) / (2 * h.sum()) for h in steps])

    return outputs, loss_and_gradient


BUILDERS = {
    "diffrax-tsit5": diffrax_tsit5,
    "jax-odeint": jax_odeint,
    "scipy-fd": scipy_fd,
    "torchdiffeq-adjoint": torchdiffeq_adjoint,
}
