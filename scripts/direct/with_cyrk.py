"""CyRK from inside Numba, on sensitivity equations that SymPy derives."""

import math
from functools import partial
from typing import Any

import numpy as np

from direct.cases import Builder, Calls, Case, symbolic


def _callback(case: Case, sensitivities: bool) -> Any:
    import CyRK
    import sympy

    y, p, u, rate = symbolic(case)
    f, count = sympy.Matrix(rate), len(p) * sensitivities
    s = sympy.Matrix(len(y), count, sympy.symbols(f"s:{len(y) * count}"))
    shared, values = sympy.cse([*f, *(f.jacobian(y) * s + f.jacobian(p) if count else ())])
    lines = [f"{x} = z[{k}]" for k, x in enumerate([*y, *s])]
    lines += [f"{x} = args[{k}]" for k, x in enumerate([*p, *u])]
    lines += [f"{name} = {sympy.pycode(x)}" for name, x in shared]
    lines += [f"dz[{k}] = {sympy.pycode(x)}" for k, x in enumerate(values)]
    names: dict[str, Any] = {"math": math}
    exec("def field(dz, t, z, args):\n    " + "\n    ".join(lines), names)
    return CyRK.cyjit(names["field"])


def cyrk_solve(case: Case, tol: float, *, method: str) -> Calls:
    import CyRK
    import numba

    ts, data, n, count = case.ts, case.data, len(case.y0), len(case.guess)
    inputs = np.empty((0, 0)) if case.inputs is None else case.inputs.copy()
    (rows, columns), solve_ivp = data.shape, CyRK.nbsolve2_ivp

    def compiled(sensitivities: bool) -> tuple[Any, Any]:
        callback, size = _callback(case, sensitivities), n * (1 + count * sensitivities)
        address, z0 = callback.address, np.append(case.y0, np.zeros(size - n))
        atols = tol * np.append(np.ones(n), np.tile(1 / np.abs(case.guess), n))[:size]

        def solve(p: Any) -> Any:
            zs, args = np.empty((len(ts), size)), np.empty(count + inputs.shape[1])
            zs[0], args[:count] = z0, p
            for k in range(max(len(inputs), 1)):
                if len(inputs):
                    args[count:], span, grid = inputs[k], (ts[k], ts[k + 1]), ts[:0].copy()
                else:
                    span, grid = (ts[0], ts[-1]), ts.copy()
                first = (span[1] - span[0]) / 2 * (k > 0 and method == "DOP853")
                found = solve_ivp(
                    address, span, zs[k], method, grid, False, args, tol,
                    atols=atols.copy(), first_step=first, expected_size=len(grid) + 3,
                )  # fmt: skip
                assert found.success
                if len(grid):
                    zs[:] = found.y.T
                else:
                    zs[k + 1] = found.y[:, -1]
                found.free()
            return zs

        return numba.njit(solve), callback

    (plain, _), (sensitive, _) = kept = compiled(False), compiled(True)

    def outputs(p: Any) -> Any:
        return plain(p)[-rows:, :columns]

    def loss_and_gradient(p: Any) -> Any:
        zs, loss, gradient = sensitive(p)[-rows:], 0.0, np.zeros(count)
        for r in range(rows):
            for i in range(columns):
                residual = zs[r, i] - data[r, i]
                loss += residual**2
                for k in range(count):
                    gradient[k] += 2 * residual * zs[r, n + i * count + k]
        return loss / data.size, gradient / data.size

    calls = numba.njit(outputs), numba.njit(loss_and_gradient)
    calls[0].callbacks = kept  # which must live as long as their addresses are used
    return calls


BUILDERS: dict[str, Builder] = {
    "cyrk-dop853": partial(cyrk_solve, method="DOP853"),
    "cyrk-lsoda": partial(cyrk_solve, method="LSODA"),
}
