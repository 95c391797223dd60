"""pydiffsol, with its forward sensitivities or its adjoint."""

import math
from functools import partial
from typing import Any

import numpy as np

from direct.cases import Builder, Calls, Case, loss_and_gradient, symbolic

INPUT_UNIT = 2.0**-100  # in which the gradient by an input is too small to cost the adjoint a step


def listed(entries: Any) -> str:
    return ", ".join(map(str, entries))


def scalar_code(case: Case, clock: str, clock_rate: str, input_unit: float) -> str:
    """With inputs, the code's parameters go on with the first state and those inputs."""
    import sympy

    y, p, u, rate = symbolic(case)
    scaled = {x: size * x for x, size in zip(p, np.abs(case.guess).tolist(), strict=True)}
    scaled |= {x: input_unit * x for x in u}
    shared, rate = sympy.cse(
        [sympy.S(x).xreplace(scaled) for x in rate], sympy.numbered_symbols("c")
    )
    y0 = [f"x{k}" for k in range(len(y))] if u else case.y0.tolist()
    code = f"in_i {{ {listed(f'{x} = 0' for x in ([*p, *y0, *u] if u else p))} }}\n"
    code += f"u_i {{ {listed(map('{} = {}'.format, y, y0))}{clock} }}\n"
    code += "".join(f"{name} {{ {sympy.ccode(x)} }}\n" for name, x in shared)
    return code + f"F_i {{ {listed(map(sympy.ccode, rate))}{clock_rate} }}"


def network_code(case: Case, order: Any, clock: str, clock_rate: str) -> str:
    n = (len(order) - 2) // 5

    def weights(index: str, start: int, count: int = n) -> str:
        span = f"{index}[{start}:{start + count}]"
        return f"size_{span} * p_{span}"

    return f"""
        in_i {{ (0:{len(order)}): p = 0 }}
        size_i {{ {listed(np.abs(case.guess)[order].tolist())} }}
        start_i {{ {listed(case.y0.tolist())} }}
        u_i {{ (0:2): y = start_i{clock} }}
        A_ij {{ (0:1, 0:{n}): {weights("j", 0)}, (1:2, 0:{n}): {weights("j", n)} }}
        B_ij {{ (0:1, 0:{n}): {weights("j", 3 * n)}, (1:2, 0:{n}): {weights("j", 4 * n)} }}
        a_i {{ A_ji * y_j }}
        h_i {{ 2 * sigmoid(2 * (a_i + {weights("i", 2 * n)})) - 1 }}
        b_i {{ B_ij * h_j }}
        F_i {{ b_i + {weights("i", 5 * n, 2)}{clock_rate} }}
    """


def compiled(case: Case, tol: float, method: str, *, adjoint: bool) -> tuple[Any, Any]:
    """Gives the solver, and the order of its parameters, in which a network's W1 is transposed."""
    import pydiffsol

    # Without a clock, the adjoint can look before the start for its first step, and panic.
    speed = 0.1 * math.sqrt(len(case.y0) + 1) / (case.ts[1] if has_inputs(case) else case.ts[-1])
    clock = (", clock = 0", f", {speed}") if adjoint else ("", "")
    order = np.arange(len(case.guess))
    if case.rate:
        code = scalar_code(case, *clock, INPUT_UNIT if adjoint else 1)
    else:
        first_layer = order[: (len(order) - 2) // 5 * 2]
        first_layer[:] = first_layer.reshape(-1, 2).T.ravel()
        code = network_code(case, order, *clock)
    ode = pydiffsol.Ode(code, ode_solver=getattr(pydiffsol, method))
    ode.rtol = ode.atol = ode.sens_rtol = ode.sens_atol = ode.param_rtol = ode.param_atol = tol
    return ode, slice(None) if case.rate else order


def has_inputs(case: Case) -> bool:
    return case.inputs is not None


def diffsol_solve(case: Case, tol: float, *, method: str) -> Calls:
    ode, order = compiled(case, tol, method, adjoint=False)
    n = len(case.y0)
    count = len(case.guess)
    sizes = np.abs(case.guess)
    interval = case.ts[:2]
    if case.inputs is None:
        ode.options.update_rhs_jacobian_after_steps = 2
    plain, _ = compiled(case, tol, method, adjoint=False)

    def outputs(p: Any) -> Any:
        q = p / sizes
        if case.inputs is None:
            return case.observed(plain.solve_dense(q[order], case.ts).ys.T)
        ys = [case.y0]
        for row in case.inputs:
            ys.append(plain.solve_dense(np.concatenate([q, ys[-1], row]), interval).ys[:, -1])
        return np.array(ys)

    def gradient(p: Any) -> Any:
        q = p / sizes
        if case.inputs is None:
            solution = ode.solve_fwd_sens(q[order], case.ts)
            loss, slopes = loss_and_gradient(case, solution.ys.T, np.array(solution.sens).T)
            slopes[order] = slopes.copy()
            return loss, slopes / sizes
        ys = [case.y0]
        ss = [np.zeros((n, count))]
        for row in case.inputs:
            solution = ode.solve_fwd_sens(np.concatenate([q, ys[-1], row]), interval)
            by = np.array(solution.sens)[..., -1].T
            ys.append(solution.ys[:, -1])
            ss.append(by[:, :count] + by[:, count : count + n] @ ss[-1])
        loss, slopes = loss_and_gradient(case, np.array(ys), np.array(ss))
        return loss, slopes / sizes

    return outputs, gradient


def diffsol_adjoint(case: Case, tol: float, *, method: str, tightening: float) -> Calls:
    ode, order = compiled(case, tol, method, adjoint=True)
    count = len(case.guess)
    sizes = np.abs(case.guess)
    interval = case.ts[:2]
    inputs = case.inputs / INPUT_UNIT if has_inputs(case) else None

    def gradient(p: Any) -> Any:
        q = p / sizes
        ode.rtol = ode.atol = tightening * tol
        if inputs is None:
            solves = [ode.solve_adjoint_fwd(q[order], case.ts)]
            ys = solves[0][0].ys.T
        else:
            solves = []
            ys = np.zeros((len(case.ts), len(case.y0) + 1))
            ys[0, :-1] = case.y0
            for k, row in enumerate(inputs):
                solves.append(ode.solve_adjoint_fwd(np.concatenate([q, ys[k, :-1], row]), interval))
                ys[k + 1] = solves[-1][0].ys[:, -1]
        residuals = case.observed(ys) - case.data
        largest = np.abs(residuals).max()
        cotangents = np.zeros(ys.shape)
        case.observed(cotangents)[:] = residuals / largest
        ode.rtol = ode.atol = tol
        slopes = np.zeros(count)
        if inputs is None:
            slopes[order] = ode.solve_adjoint_bkwd(*solves[0], cotangents.T).ravel()
        else:
            at_ends = np.zeros((2, ys.shape[1]))
            for solve, cotangent in zip(solves[::-1], cotangents[:0:-1], strict=True):
                at_ends[1] += cotangent
                by = ode.solve_adjoint_bkwd(*solve, at_ends.T).ravel()
                slopes += by[:count]
                at_ends[1, :-1] = by[count : count + len(case.y0)]
        return np.mean(residuals**2), slopes * (2 * largest / residuals.size) / sizes

    outputs, _ = diffsol_solve(case, tol, method=method)
    return outputs, gradient


BUILDERS: dict[str, Builder] = {
    "diffsol-bdf": partial(diffsol_solve, method="bdf"),
    "diffsol-bdf-adjoint": partial(diffsol_adjoint, method="bdf", tightening=0.01),
    "diffsol-tsit45": partial(diffsol_solve, method="tsit45"),
    "diffsol-tsit45-adjoint": partial(diffsol_adjoint, method="tsit45", tightening=1),
}
