"""CVODES, with forward sensitivities or the adjoint."""

from functools import partial
from typing import Any

import numpy as np

from direct.cases import Builder, Calls, Case, layers, network


def cvodes(case: Case, tol: float, *, method: str, adjoint: bool = False) -> Calls:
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


BUILDERS: dict[str, Builder] = {
    "casadi-cvodes": partial(cvodes, method="bdf"),
    "casadi-cvodes-adams": partial(cvodes, method="adams"),
    "casadi-cvodes-adjoint": partial(cvodes, method="bdf", adjoint=True),
}
