"""solve_ivp and odeint, with central differences."""

import math
from functools import partial
from typing import Any

import numpy as np

from direct.cases import Builder, Calls, Case, layers, network


def differences(case: Case, tol: float, *, lsoda: bool) -> Calls:
    from scipy.integrate import odeint, solve_ivp

    def outputs(p: Any) -> Any:
        values, rate = p.tolist() if case.rate else layers(p), case.rate

        def through(y0: Any, ts: Any, u: Any) -> Any:
            def numbers(t: float, y: Any) -> Any:
                return rate(math, y.tolist(), values, u)  # type: ignore[misc]

            field = numbers if rate else lambda t, y: network(np, y, values)
            if lsoda:
                return odeint(field, y0, ts, rtol=tol, atol=tol, tfirst=True)
            how: Any = {"t_eval": ts} if u is None else {"first_step": ts[1] - ts[0]}
            solution = solve_ivp(field, (ts[0], ts[-1]), y0, rtol=tol, atol=tol, **how)
            assert solution.success
            return solution.y.T

        if case.inputs is None:
            return case.observed(through(case.y0, case.ts, None))
        ys = [case.y0]
        for k, u in enumerate(case.inputs.tolist()):
            ys.append(through(ys[-1], case.ts[k : k + 2], u)[-1])
        return np.array(ys)

    def loss(p: Any) -> Any:
        return ((outputs(p) - case.data) ** 2).mean()

    def loss_and_gradient(p: Any) -> Any:
        steps = np.diag(tol ** (1 / 3) * (0.3 if lsoda else 0.01) * np.abs(p))
        return loss(p), np.array([(loss(p + h) - loss(p - h)) / (2 * h.sum()) for h in steps])

    return outputs, loss_and_gradient


BUILDERS: dict[str, Builder] = {
    "scipy-fd": partial(differences, lsoda=False),
    "scipy-lsoda-fd": partial(differences, lsoda=True),
}
