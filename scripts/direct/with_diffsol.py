"""pydiffsol, with its forward sensitivities."""

from functools import partial
from typing import Any

import numpy as np

from direct.cases import Builder, Calls, Case, loss_and_gradient, symbolic


def diffsol_solve(case: Case, tol: float, *, method: str) -> Calls:
    import pydiffsol
    import sympy

    y, p, u, rate = symbolic(case)
    n, count, sizes = len(y), len(p), np.abs(case.guess)
    scaled = {x: size * x for x, size in zip(p, sizes.tolist(), strict=True)}
    shared, rate = sympy.cse(
        [sympy.S(x).xreplace(scaled) for x in rate], sympy.numbered_symbols("c")
    )
    y0 = [f"x{k}" for k in range(n)] if u else case.y0.tolist()
    code = f"in_i {{ {', '.join(f'{x} = 0' for x in ([*p, *y0, *u] if u else p))} }}\n"
    code += f"u_i {{ {', '.join(map('{} = {}'.format, y, y0))} }}\n"
    code += "".join(f"{name} {{ {sympy.ccode(x)} }}\n" for name, x in shared)
    code += f"F_i {{ {', '.join(map(sympy.ccode, rate))} }}"
    ode = pydiffsol.Ode(code, ode_solver=getattr(pydiffsol, method))
    ode.rtol = ode.atol = ode.sens_rtol = ode.sens_atol = tol
    interval = case.ts[:2]

    def outputs(p: Any) -> Any:
        if not u:
            return case.observed(ode.solve_dense(p / sizes, case.ts).ys.T)
        ys, q = [case.y0], p / sizes
        for row in case.inputs:
            ys.append(ode.solve_dense(np.concatenate([q, ys[-1], row]), interval).ys[:, -1])
        return np.array(ys)

    def gradient(p: Any) -> Any:
        if not u:
            found = ode.solve_fwd_sens(p / sizes, case.ts)
            loss, slopes = loss_and_gradient(case, found.ys.T, np.array(found.sens).T)
            return loss, slopes / sizes
        ys, ss, q = [case.y0], [np.zeros((n, count))], p / sizes
        for row in case.inputs:
            found = ode.solve_fwd_sens(np.concatenate([q, ys[-1], row]), interval)
            by = np.array(found.sens)[..., -1].T
            ys.append(found.ys[:, -1])
            ss.append(by[:, :count] + by[:, count : count + n] @ ss[-1])
        loss, slopes = loss_and_gradient(case, np.array(ys), np.array(ss))
        return loss, slopes / sizes

    return outputs, gradient


BUILDERS: dict[str, Builder] = {
    "diffsol-bdf": partial(diffsol_solve, method="bdf"),
    "diffsol-tsit45": partial(diffsol_solve, method="tsit45"),
}
