"""CyRK's C++ integrators. It has no gradients, so it solves odearena's compiled sensitivities."""

from functools import partial
from typing import Any

import numpy as np

from odearena import (
    Array,
    Backend,
    Experiment,
    Model,
    Settings,
    Solver,
    UnsupportedError,
    numba_solver,
)

_FAILED = -2
_MOST_MB = 2000  # CyRK's default
_FEWEST_BANDED = 80  # states and sensitivities, below which Python's calls cost what a band saves


def cyrk(kernels: Any, units: Array, inputs: int, *, name: str, count: int) -> tuple[Any, int]:
    """Compiles the call of CyRK's method of that name, for a model with `count` parameters."""
    import CyRK
    import numba

    # This is what its nbsolve2_ivp calls, which would look the method's name up in every solve.
    api = CyRK.nb.numba_solver
    method = CyRK.find_ode_method_int(name)
    exhausted = int(CyRK.CyrkErrorCodes.MAX_STEPS_USER_EXCEEDED)
    rate = kernels.rate
    size = len(units)
    if name == "LSODA" and 8e-6 * size**2 > _MOST_MB:
        raise UnsupportedError(
            f"LSODA's dense Jacobian of {size:,} states and sensitivities would take over "
            f"{_MOST_MB:,} MB; try an adjoint, such as casadi-cvodes-adjoint"
        )
    # CyRK's one array of arguments: p, the start, the inputs' level and slope, u, and scratch.
    ends = np.cumsum([count, 1, inputs, inputs, inputs, kernels.scratch_size]).tolist()
    at_start, at_level, at_slope, at_u, at_scratch, length = ends

    def field(dz: Any, t: float, z: Any, given: Any) -> None:
        args = numba.carray(given, length)
        for i in range(inputs):
            args[at_u + i] = args[at_level + i] + args[at_slope + i] * t
        # A kernel only indexes its arguments, so pointers will do.
        rate(given[at_start] + t, z, args[at_u:], given, args[at_scratch:], dz)

    callback = numba.cfunc(api.cyjit_sig, error_model="numpy", fastmath={"contract"})(field)
    address = callback.address

    def advance(
        start: float,
        end: float,
        times: Array,
        level: Array,
        slope: Array,
        p: Array,
        rtol: float,
        atol: float,
        most_steps: int,
        work: Array,
        z: Array,
        zs: Array,
    ) -> int:
        args = work[1 : 2 + length]
        atols = work[2 + length :]
        grid = np.empty(len(times) + 1)
        args[at_start] = start
        args[length] = rtol
        for i in range(count):
            args[i] = p[i]
        for i in range(inputs):
            args[at_level + i] = level[i]
            args[at_slope + i] = slope[i]
        for i in range(size):
            atols[i] = atol * units[i]
        for i in range(len(times)):
            grid[i] = times[i] - start
        span = grid[-1] = end - start
        grid = grid[:-1] if len(times) and times[-1] == end else grid
        inside = len(grid) > 1  # with no reading inside, there is nothing to interpolate
        # After a segment of two steps at most, one as long is tried in two, the fewest it allows.
        first_step = span / 2 if span < work[0] else 0.0
        result = api.c_numba_cysolve_ivp(
            address, 0.0, span, z.ctypes.data, size, method, len(grid) + 2, 0,
            args.ctypes.data, 8 * length, most_steps + 1, _MOST_MB, False,
            grid.ctypes.data, len(grid) if inside else 0, 0, 0, 0,
            args[length:].ctypes.data, 1, atols.ctypes.data, size, np.inf, first_step, False,
        )  # fmt: skip
        steps = int(api.c_get_steps(result))
        if api.c_get_success(result):
            states = numba.carray(api.c_get_y_ptr(result), (int(api.c_get_size(result)), size))
            for i in range(size):
                z[i] = states[-1, i]
                for k in range(len(times)):
                    # Numba frees an array after its last use, so this keeps `grid` alive too.
                    zs[k, i] = states[k if len(grid) > 1 else -1, i]
            work[0] = 1.01 * span if steps <= 2 else 0.0
        else:
            steps = most_steps + 1 if api.c_get_status(result) == exhausted else _FAILED
        api.c_free(result)
        return steps

    compiled = numba.njit(error_model="numpy")(advance)
    compiled.callback = callback  # which must live as long as its address is used
    return compiled, 2 + length + size


def banded_lsoda(
    kernels: Any, units: Array, inputs: int, *, count: int, n: int, band: tuple[int, int]
) -> tuple[Any, int]:
    """Compiles the call of LSODA for n states whose Jacobian has that band.

    Only CyRK's Python interface takes a band. It gets each state with its sensitivities right
    after it, since the Jacobian of them all is banded in that order.
    """
    import CyRK
    import numba

    size = len(units)
    if size < _FEWEST_BANDED:
        return cyrk(kernels, units, inputs, name="LSODA", count=count)
    rate = kernels.rate
    width = size // n  # a state and its sensitivities
    places = np.column_stack([np.arange(n), np.arange(n, size).reshape(n, width - 1)]).ravel()
    # A sensitivity's rate also depends on the states themselves, which stand first.
    lower = band[0] * width + width - 1
    upper = band[1] * width
    # The one array of arguments: p, the start, the inputs' level and slope, u, z, dz and scratch.
    lengths = [count, 1, inputs, inputs, inputs, size, size, kernels.scratch_size]
    at_start, at_level, at_slope, at_u, at_z, at_dz, at_scratch, length = np.cumsum(
        lengths
    ).tolist()

    def field(dy: Array, t: float, y: Array, args: Array) -> None:
        z = args[at_z:]
        dz = args[at_dz:]
        for i in range(inputs):
            args[at_u + i] = args[at_level + i] + args[at_slope + i] * t
        for i in range(n):
            z[i] = y[i * width]
            for k in range(width - 1):
                z[n + i * (width - 1) + k] = y[i * width + 1 + k]
        rate(args[at_start] + t, z, args[at_u:], args, args[at_scratch:], dz)
        for i in range(n):
            dy[i * width] = dz[i]
            for k in range(width - 1):
                dy[i * width + 1 + k] = dz[n + i * (width - 1) + k]

    vector = numba.float64[::1]
    jitted = numba.njit(field, error_model="numpy", fastmath={"contract"})
    callback = jitted.compile((vector, numba.float64, vector, vector))

    def solve(
        start: float, end: float, times: Array, level: Array, slope: Array,
        p: Array, rtol: float, atol: float, most_steps: int, z: Array, zs: Array,
    ) -> int:  # fmt: skip
        args = np.empty(length)
        args[:at_u] = np.concatenate([p, [start], level, slope])
        grid = times if len(times) and times[-1] == end else np.append(times, end)
        result = CyRK.pysolve_ivp(
            callback, (0.0, end - start), z[places], "LSODA", grid - start,
            args=(args,), pass_dy_as_arg=True, expected_size=len(grid) + 2,
            rtol=rtol, atol=atol * units[places], max_num_steps=most_steps + 1,
            lband=lower, uband=upper,
        )  # fmt: skip
        if result.success:
            z[places] = result.y[:, -1]
            zs[:, places] = result.y[:, : len(times)].T
            return int(result.steps_taken)
        is_exhausted = result.error_code == CyRK.CyrkErrorCodes.MAX_STEPS_USER_EXCEEDED
        return most_steps + 1 if is_exhausted else _FAILED

    def advance(
        start: float, end: float, times: Array, level: Array, slope: Array,
        p: Array, rtol: float, atol: float, most_steps: int, work: Array, z: Array, zs: Array,
    ) -> int:  # fmt: skip
        with numba.objmode(steps="int64"):
            steps = solve(start, end, times, level, slope, p, rtol, atol, most_steps, z, zs)
        return steps  # noqa: RET504, since Numba allows no return from within that block

    return numba.njit(advance), 1


def build(model: Model, experiment: Experiment, settings: Settings, *, name: str) -> Solver:
    count = len(model.parameters)
    if name == "LSODA" and model.band:
        method = partial(banded_lsoda, count=count, n=len(model.states), band=model.band)
    else:
        method = partial(cyrk, name=name, count=count)
    return numba_solver(method, model, experiment, settings)


_variant = partial(
    Backend, requires=("CyRK", "numba"), events=True, fitted_switches=True, floor=True, stacks=True
)

BACKENDS = [
    _variant(
        name="cyrk-dop853",
        description="CyRK: Dormand-Prince 8(5,3), on the compiled forward sensitivities",
        build=partial(build, name="DOP853"),
    ),
    _variant(
        name="cyrk-lsoda",
        description="CyRK: LSODA (Adams or BDF), on the compiled forward sensitivities",
        build=partial(build, name="LSODA"),
        stiff=True,
    ),
]
