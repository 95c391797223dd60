"""SciPy's other solvers, and other ways to take differences."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from backends.scipy_fd import build_lsoda, build_rk45, rk45
from choices import EVERY, NOT_STIFF, STIFF, Choice
from odearena import Array, Experiment, Model, Settings, Solver, SolverError, difference_solver
from odearena.programs.in_numpy.difference_driver import DifferenceDriver
from odearena.programs.smooth import on_placed_data

_Build = Callable[[Model, Experiment, Settings], Solver]


def by_solve_ivp(method: str, model: Model, experiment: Experiment, settings: Settings) -> Solver:
    from scipy.sparse import diags_array

    options: dict[str, Any] = {}
    if model.band and method == "LSODA":
        options = dict(zip(("lband", "uband"), model.band, strict=True))
    elif model.band and method in ("BDF", "Radau"):
        offsets = range(-model.band[0], model.band[1] + 1)
        shape = (len(model.states), len(model.states))
        options = {"jac_sparsity": diags_array([1.0] * len(offsets), offsets=offsets, shape=shape)}
    step = 0.3 if method in ("BDF", "LSODA") else 0.01
    solve = partial(rk45, method=method, **options)
    return difference_solver(solve, model, experiment, settings, step=step)


def by_ode(
    name: str, model: Model, experiment: Experiment, settings: Settings, **options: Any
) -> Solver:
    """Calls a compiled solver of `scipy.integrate.ode`, which stops at each of the times."""
    from scipy.integrate import ode

    if model.band and name == "vode":
        options |= dict(zip(("lband", "uband"), model.band, strict=True))
    options |= {"rtol": settings.rtol, "atol": settings.atol, "nsteps": settings.max_steps}

    def solve(
        rate: Callable[..., Any], y0: Array, times: Array, u: Any, p: Any, *_: Any
    ) -> tuple[Array, int]:
        solver = ode(lambda t, y: rate(t, y, u, p)).set_integrator(name, **options)
        solver.set_initial_value(y0, times[0])
        try:
            return np.array([y0, *(solver.integrate(t).copy() for t in times[1:].tolist())]), 0
        except UserWarning as warning:
            raise SolverError(str(warning)) from None

    step = 0.3 if name == "vode" else 0.01
    return difference_solver(solve, model, experiment, settings, step=step, failure=UserWarning)


def one_sided(
    build: _Build, factor: float, model: Model, experiment: Experiment, settings: Settings
) -> Solver:
    """Takes one solve for each parameter, as the default "2-point" of `least_squares` does."""
    solver = build(model, experiment, settings)
    driver = solver.driver and solver.driver()
    assert isinstance(driver, DifferenceDriver)

    def loss_and_gradient(p: Array, data: Any) -> tuple[float, Array]:
        rows, times, inputs, readings, weights = data
        steps = factor * settings.rtol**0.5 * np.maximum(np.abs(p), driver.least)
        points = np.vstack([p, p + np.diag(steps)])
        with driver.watching():
            ys = np.array([driver.trajectory(point)[rows] for point in points])
        at = points.reshape(len(points), *[1] * (readings.ndim - 1), -1)
        states = ys.reshape(len(points), *inputs.shape[:-1], -1)
        residuals = driver.residuals(times, states, inputs, at, readings, weights)
        residuals = residuals.reshape(len(points), -1)
        weighted = weights.ravel() * residuals[0]
        return weighted @ residuals[0], 2 * (residuals[1:] - residuals[0]) @ weighted / steps

    return replace(solver, loss_and_gradient=on_placed_data(loss_and_gradient, driver.place))


CHOICES = [
    Choice("RK23", "scipy-fd", partial(by_solve_ivp, "RK23")),
    Choice("DOP853", "scipy-fd", partial(by_solve_ivp, "DOP853")),
    Choice("Radau", "scipy-fd", partial(by_solve_ivp, "Radau"), STIFF),
    Choice("BDF", "scipy-fd", partial(by_solve_ivp, "BDF"), STIFF),
    Choice("LSODA", "scipy-fd", partial(by_solve_ivp, "LSODA"), ("small", *STIFF)),
    Choice("ode's dopri5", "scipy-fd", partial(by_ode, "dopri5")),
    Choice("ode's dop853", "scipy-fd", partial(by_ode, "dop853")),
    Choice("VODE's Adams", "scipy-lsoda-fd", partial(by_ode, "vode", method="adams")),
    Choice(
        "VODE's BDF",
        "scipy-lsoda-fd",
        partial(by_ode, "vode", method="bdf", with_jacobian=True),
        STIFF,
    ),
    Choice("one-sided differences", "scipy-fd", partial(one_sided, build_rk45, 1e-3), NOT_STIFF),
    Choice("one-sided differences", "scipy-lsoda-fd", partial(one_sided, build_lsoda, 1), EVERY),
]
