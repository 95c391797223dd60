"""heyoka, with its variational equations."""

from functools import partial
from typing import Any

import numpy as np

from direct.cases import Builder, Calls, Case, loss_and_gradient, symbolic


def taylor(case: Case, tol: float, *, unrolled: bool = False) -> Calls:
    import heyoka as hy

    y, p, u, rate = symbolic(case)
    n, count, known = len(y), len(p), {x: hy.par[k] for k, x in enumerate([*p, *u])}
    system = [(hy.from_sympy(a), hy.from_sympy(b, known)) for a, b in zip(y, rate, strict=True)]
    options = {"tol": tol, "opt_level": 1 if unrolled else 3}
    plain = hy.taylor_adaptive(system, **options)
    variational = hy.var_ode_sys(system, [known[x] for x in p])
    is_compact = case.rate is None and not unrolled
    sensitive = hy.taylor_adaptive(variational, compact_mode=is_compact, **options)
    z0 = np.append(case.y0, np.zeros(n * count))
    times = case.ts.tolist()  # which heyoka reads quicker than an array

    def solve(ta: Any, start: Any, p: Any) -> Any:
        ta.time, ta.state[:], ta.pars[:count] = times[0], start, p
        if case.inputs is None:
            outcome, *_, zs = ta.propagate_grid(times)
            assert outcome == hy.taylor_outcome.time_limit
            return zs
        zs = np.empty((len(case.ts), len(start)))
        zs[0] = start
        for k, row in enumerate(case.inputs, 1):
            ta.pars[count:] = row
            assert ta.propagate_until(times[k])[0] == hy.taylor_outcome.time_limit
            zs[k] = ta.state
        return zs

    def gradient(p: Any) -> Any:
        zs = solve(sensitive, z0, p)
        return loss_and_gradient(case, zs[:, :n], zs[:, n:].reshape(-1, n, count))

    return lambda p: case.observed(solve(plain, case.y0, p)), gradient


BUILDERS: dict[str, Builder] = {
    "heyoka-taylor": taylor,
    "heyoka-taylor-unrolled": partial(taylor, unrolled=True),
}
