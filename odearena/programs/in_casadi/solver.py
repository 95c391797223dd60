"""From one of CasADi's integrators to a Solver."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from odearena.base.errors import SolverError, UnsupportedError
from odearena.model.arrays import Array
from odearena.model.casadi_model import casadi_source, symbol_kind
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.model.model import Model
from odearena.model.timed_switches import timed_switches
from odearena.programs.contract import Solver
from odearena.programs.in_casadi.driver import CasadiDriver, CasadiStackDriver, on_threads, quietly
from odearena.programs.in_casadi.fixed_steps import CasadiFixedSteps, CasadiSwitchingFixedSteps
from odearena.programs.in_casadi.restarts import CasadiRestarts, CasadiSwitchingRestarts
from odearena.programs.smooth import on_placed_data
from odearena.programs.stack import Stack

# From "outputs", "jacobian" or "gradient" and a number of members, to a call of that function.
_Calls = Callable[[str, int | None], Callable[[Array, list[Array]], Array]]


def casadi_solver(
    integrator: Callable[[dict[str, Any], tuple[float, ...], dict[str, Any]], Any],
    model: Model,
    experiment: Experiment,
    *,
    failure: Callable[[RuntimeError], SolverError],
    adjoint: bool = False,
    step: float | None = None,
    finish: Callable[[Any], Any] | None = None,
) -> Solver:
    """Makes a Solver from one of CasADi's integrators, with CasADi's own derivatives of it.

    The integrator solves one smooth problem, and switches, events, batches and stacks are seen to
    here. A switch at a fitted time becomes one of CasADi's events.

    Args:
        integrator: `integrator(equations, grid, options)` gives the `casadi.integrator` for those
            equations, from the time 0 to each time of the grid. It adds its own options to those.
        model: The model that `build` was given.
        experiment: The experiment or the Stack that `build` was given.
        failure: Turns the error of a solve that failed into the reason for its row.
        adjoint: Whether the gradient is taken in reverse. The Jacobian is always taken forwards.
        step: The longest step of a method with fixed steps. Its integrator then takes a single
            step, to the time 1, and needs no events.
        finish: Gives a faster form of a function of one experiment, as `expand` or `jit` does.

    Returns:
        A Solver, which can be exported.
    """
    if isinstance(experiment, Stack) and not experiment.is_aligned:
        raise UnsupportedError("an integrator is made for one set of times")
    functions = casadi_source(model)
    restarts: Callable[..., CasadiRestarts] = CasadiRestarts
    switching: Callable[..., CasadiRestarts] = CasadiSwitchingRestarts
    if step is not None:
        restarts = partial(CasadiFixedSteps, step=step)
        switching = partial(CasadiSwitchingFixedSteps, step=step)
    restarts = partial(restarts, rate=functions.rate)
    if switches := timed_switches(model, experiment):
        restarts = partial(
            switching,
            rate=casadi_source(switches.smooth).rate,
            switch_times=casadi_source(switches.times).rate,
            switch_count=switches.number,
        )
    trajectory = restarts(
        integrator=integrator,
        jump=casadi_source(model.events).rate if model.events else None,
        kind=symbol_kind(model),
        state_count=len(model.states),
        input_count=experiment.levels.shape[-1],
        parameter_count=len(model.parameters),
    )
    kind = CasadiStackDriver if isinstance(experiment, Stack) else CasadiDriver
    driver = kind(
        trajectory=trajectory,
        failure=failure,
        adjoint=adjoint,
        finish=finish,
        initial=functions.initial,
        residuals=functions.residuals,
        sizes=np.array([parameter.size for parameter in model.parameters]),
        dynamic=model.dynamic or [0],
        experiment=experiment,
    )
    calls = _calls(driver, functions.outputs)
    if isinstance(driver, CasadiStackDriver):
        return _of_stack(driver, calls)
    return _of_experiment(driver, calls)


def _calls(driver: CasadiDriver, outputs: Function) -> _Calls:
    @cache
    def function_for(what: str) -> Any:
        import casadi as ca

        if what == "gradient":
            return driver.gradient
        ys = driver.solution[:, driver.experiment.rows.tolist()]
        if what == "outputs":
            result = driver.at_rows(outputs, ys)
        else:
            _, readings, weights, *_ = driver.symbols
            residuals = ca.vec(driver.at_rows(driver.residuals, ys, readings, weights))
            with quietly():
                result = ca.horzcat(residuals, driver.forwards(residuals, slice(None))).T
        return driver.function(what, result)

    @cache
    def call(what: str, members: int | None) -> Callable[[Array, list[Array]], Array]:
        import casadi as ca

        function = function_for(what)
        if members and isinstance(driver, CasadiStackDriver):
            function = on_threads(function, members)
        elif members:  # in a batch, only p differs between the members
            symbols = [ca.MX.sym("p", len(driver.sizes), members), *driver.symbols[1:]]
            function = ca.Function(what, symbols, [on_threads(function, members)(*symbols)])
        return driver.buffered(function)

    return call


def _of_experiment(driver: CasadiDriver, call: _Calls) -> Solver:
    shape = driver.experiment.readings.shape
    own_data = driver.place(driver.experiment.readings, driver.experiment.weights)

    def jacobian(p: Array, data: list[Array]) -> tuple[Array, Array]:
        out = call("jacobian", None)(p, data).reshape(*shape, -1)
        return out[..., 0], out[..., 1:]

    def batch_gradient(p: Array, data: list[Array]) -> tuple[Array, Array]:
        out = call("gradient", len(p))(p, data).reshape(len(p), -1)
        return out[:, 0], out[:, 1:]

    return Solver(
        outputs=lambda p: call("outputs", None)(p, own_data).reshape(shape),
        loss_and_gradient=on_placed_data(driver.loss_and_gradient, driver.place),
        residuals_and_jacobian=on_placed_data(jacobian, driver.place),
        batch_outputs=lambda p: call("outputs", len(p))(p, own_data).reshape(-1, *shape),
        batch_loss_and_gradient=on_placed_data(batch_gradient, driver.place),
        driver=lambda: driver,
    )


def _of_stack(driver: CasadiStackDriver, call: _Calls) -> Solver:
    stack = driver.experiment
    rows, members, columns = stack.readings.shape

    def by_row(what: str, p: Array, data: list[Array]) -> Array:
        out = call(what, members)(np.broadcast_to(p, (members, p.shape[-1])), data)
        return out.reshape(members, rows, columns, -1).swapaxes(0, 1)

    def jacobian(p: Array, data: list[Array]) -> tuple[Array, Array]:
        out = by_row("jacobian", p, data)
        return out[..., 0], out[..., 1:]

    def with_experiment(other: Experiment) -> Solver:
        first = driver.compiled_by or driver
        return _of_stack(replace(driver, experiment=other, compiled_by=first), call)

    outputs = on_placed_data(partial(by_row, "outputs"), driver.place)
    return Solver(
        outputs=lambda p: outputs(p, stack.readings, stack.weights)[..., 0],
        loss_and_gradient=on_placed_data(driver.loss_and_gradient, driver.place),
        residuals_and_jacobian=on_placed_data(jacobian, driver.place),
        with_experiment=with_experiment,
        batching="map",
        driver=lambda: driver,
    )
