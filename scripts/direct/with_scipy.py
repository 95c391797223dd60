"""solve_ivp, odeint and ode, with central differences."""

import math
from functools import partial
from typing import Any

import numpy as np

from direct.cases import Builder, Calls, Case, layers, network


def differences(case: Case, tol: float, *, method: str) -> Calls:
    from scipy.integrate import ode, odeint, solve_ivp

    factor = {"LSODA": 0.6, "vode": 1.0}.get(method, 0.01)

    def outputs(p: Any) -> Any:
        values, rate = p.tolist() if case.rate else layers(p), case.rate

        def through(y0: Any, ts: Any, u: Any) -> Any:
            def numbers(t: float, y: Any) -> Any:
                return rate(math, y.tolist(), values, u)  # type: ignore[misc]

            field = numbers if rate else lambda t, y: network(np, y, values)
            if method == "LSODA":
                return odeint(field, y0, ts, rtol=tol, atol=tol, tfirst=True)
            if method == "vode" or (method == "DOP853" and rate):
                stiff: Any = {"method": "bdf", "with_jacobian": True} if method == "vode" else {}
                solver: Any = ode(field)
                solver.set_integrator(method.lower(), rtol=tol, atol=tol, **stiff)
                solver.set_initial_value(y0, ts[0])
                ys = np.array([y0, *(solver.integrate(t).copy() for t in ts[1:].tolist())])
                assert solver.successful()
                return ys
            how: Any = {"t_eval": ts} if u is None else {"first_step": ts[1] - ts[0]}
            how["method"] = method
            solution = solve_ivp(field, (ts[0], ts[-1]), y0, rtol=tol, atol=tol, **how)
            assert solution.success
            return solution.y.T

        if case.inputs is None:
            return case.observed(through(case.y0, case.ts, None))
        ys = [case.y0]
        for k, u in enumerate(case.inputs.tolist()):
            ys.append(through(ys[-1], case.ts[k : k + 2], u)[-1])
        return np.array(ys)

    def loss_and_gradient(p: Any) -> Any:
        misfit = (outputs(p) - case.data).ravel()
        steps = np.diag(tol ** (1 / 3) * factor * np.abs(p))
        slopes = np.array([(outputs(p + h) - outputs(p - h)).ravel() / h.sum() for h in steps])
        return misfit @ misfit / len(misfit), slopes @ misfit / len(misfit)

    return outputs, loss_and_gradient


BUILDERS: dict[str, Builder] = {
    "scipy-fd": partial(differences, method="RK45"),
    "scipy-lsoda-fd": partial(differences, method="LSODA"),
    "scipy-dop853-fd": partial(differences, method="DOP853"),
    "scipy-vode-fd": partial(differences, method="vode"),
}
