"""CVODES with forward sensitivities or the adjoint, and Runge-Kutta 4 in fixed steps."""

import os
import tempfile
from functools import partial
from typing import Any

import numpy as np

from direct.cases import Builder, Calls, Case, layers, network


def _model(case: Case) -> tuple[Any, Any, Any, Any]:
    """Gives the symbols for y, p and u, and the rate in them."""
    import casadi

    count, inputs = len(case.guess), 0 if case.inputs is None else case.inputs.shape[1]
    y, p, u = (casadi.SX.sym("v", size) for size in (len(case.y0), count, inputs))
    if case.rate:
        rate = casadi.vertcat(*case.rate(casadi, *map(casadi.vertsplit, (y, p, u))))
    else:
        weights = [
            p[at.ravel("F").tolist()].reshape((len(at), -1)) for at in layers(np.arange(count))
        ]
        rate = network(casadi, y, weights)
    return y, p, u, rate


def cvodes(case: Case, tol: float, *, method: str, adjoint: bool = False) -> Calls:
    import casadi

    y, p, u, rate = _model(case)
    count = p.numel()
    inputs = u.numel()
    grid = case.ts[1:2] if inputs else case.ts[1:]
    equations = {"x": y, "p": casadi.vertcat(p, u), "ode": rate}
    options = {"reltol": tol, "abstol": tol, "linear_multistep_method": method}
    options |= {"quad_err_con": True, "steps_per_checkpoint": 500}
    solve = casadi.integrator(
        "f", "cvodes", equations, 0, grid, options | {"second_order_correction": False}
    )

    q = casadi.MX.sym("q", count)
    ys = [casadi.MX(case.y0)]
    for row in case.inputs if inputs else [[]]:
        ys.append(solve(x0=ys[-1], p=casadi.vertcat(q, row))["xf"])
    observed = case.observed(casadi.horzcat(*ys).T)
    loss, sizes = casadi.sumsqr(observed - case.data) / case.data.size, np.abs(case.guess)
    forward = casadi.jtimes(loss, q, casadi.diag(sizes)).T / sizes
    gradient = casadi.jtimes(loss, q, casadi.DM(1), True) if adjoint else forward
    outputs, both = (
        casadi.Function("y", [q], [observed]),
        casadi.Function("g", [q], [loss, gradient]),
    )

    def loss_and_gradient(p: Any) -> Any:
        value, slopes = both(p)
        return float(value), slopes.full()[:, 0]

    return lambda p: outputs(p).full(), loss_and_gradient


def rk4(case: Case, tol: float, *, jit: bool) -> Calls:
    import casadi

    y, p, u, rate = _model(case)
    f = casadi.Function("f", [y, p, u], [rate])
    h = casadi.SX.sym("h")
    k1 = f(y, p, u)
    k2 = f(y + h / 2 * k1, p, u)
    k3 = f(y + h / 2 * k2, p, u)
    k4 = f(y + h * k3, p, u)
    step = casadi.Function("step", [y, h, p, u], [y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)])

    count = case.steps_per_interval
    lengths = np.repeat(np.diff(case.ts) / count, count)[None]
    inputs = np.zeros(0) if case.inputs is None else np.repeat(case.inputs, count, axis=0).T
    q = casadi.MX.sym("q", p.numel())
    ys = step.mapaccum(lengths.size)(case.y0, lengths, q, inputs)
    observed = case.observed(casadi.horzcat(case.y0, ys[:, count - 1 :: count]).T)
    loss = casadi.sumsqr(observed - case.data) / case.data.size

    def finished(name: str, results: list[Any]) -> Any:
        if not jit:
            return casadi.Function(name, [q], results).expand()
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-O1", "-Wno-int-conversion"]
            shell = {"flags": flags, "directory": folder + os.sep, "cleanup": False}
            options = {"jit": True, "compiler": "shell", "jit_cleanup": False}
            return casadi.Function(name, [q], results, options | {"jit_options": shell})

    outputs = finished("y", [observed])
    both = finished("g", [loss, casadi.gradient(loss, q)])

    def loss_and_gradient(p: Any) -> Any:
        value, slopes = both(p)
        return float(value), slopes.full()[:, 0]

    return lambda p: outputs(p).full(), loss_and_gradient


BUILDERS: dict[str, Builder] = {
    "casadi-cvodes": partial(cvodes, method="bdf"),
    "casadi-cvodes-adams": partial(cvodes, method="adams"),
    "casadi-cvodes-adjoint": partial(cvodes, method="bdf", adjoint=True),
    "casadi-rk4": partial(rk4, jit=False),
    "casadi-rk4-jit": partial(rk4, jit=True),
}
