"""From a library that has no gradients to a Solver."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.model.model import Model, Parameter
from odearena.model.timed_switches import timed_switches
from odearena.programs.contract import Settings, Solver
from odearena.programs.in_numpy.difference_driver import (
    DifferenceDriver,
    RestartingDifferenceDriver,
    SwitchingDifferenceDriver,
    on_one_vector,
    stacked_initial,
)
from odearena.programs.smooth import SmoothSolve, is_unbroken, on_placed_data
from odearena.programs.stack import ONE_STATE, Stack

_FEWEST_STACKED = 8  # members of a model in single numbers, for NumPy to beat a loop over floats


def difference_solver(
    solve: SmoothSolve[Array],
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    step: float,
    failure: type[Warning] | None = None,
    one_sided: bool = False,
) -> Solver:
    """Makes a Solver from a solve in NumPy, with gradients by finite differences.

    The library solves one smooth problem, and switches, events and stacks are seen to here.

    Args:
        solve: `solve(rate, y0, times, u, p, settings, first_step)` solves dy/dt =
            `rate(t, y, u, p)`, and passes u and p on as they are. The rate may give a list.
            It gives the states at all the times, (T, N), and its number of steps, or 0 if it does
            not know that. `first_step` is None, or the whole span if that is likely to take one
            step. For a Stack, y0 is the members' states one after another.
        model: The model that `build` was given.
        experiment: The experiment or the Stack that `build` was given.
        settings: The settings that `build` was given.
        step: A difference is taken over `step` × rtol^(1/3), relative to the parameter.
        failure: A kind of warning by which the library tells that it failed. Within `solve`, it is
            raised as an error.
        one_sided: Each parameter is moved one way only, which takes half the solves of central
            differences. Their error is then in proportion to the step.

    Returns:
        A Solver, which can be exported.
    """
    switches = timed_switches(model, experiment)
    is_stack = isinstance(experiment, Stack)
    batched = model.functions("numpy", batched=True)
    jump = model.events.functions("numpy", batched=is_stack).rate if model.events else None
    if is_stack:
        _require_worth_stacking(model, experiment)
        split, rate = model.stacked_rate("numpy")
        initial: Function = partial(stacked_initial, batched.initial)
        rate = partial(on_one_vector, rate, len(model.states))
        jump = partial(on_one_vector, jump, len(model.states)) if jump else None
    else:
        split, rate = (switches.smooth if switches else model).split_rate("numpy")
        initial = model.functions("numpy").initial
    restarts: dict[str, Any] = {"jump": jump, "takes_lists": model.is_scalar and not is_stack}
    kind: Any = partial(RestartingDifferenceDriver, **restarts)
    if switches:
        restarts |= {"switch_times": switches.times.functions("numpy").rate}
        kind = partial(SwitchingDifferenceDriver, **restarts, switch_count=switches.number)
    elif is_unbroken(model, experiment):
        kind = DifferenceDriver
    driver = kind(
        solve=solve,
        failure=failure,
        initial=initial,
        split=split,
        rate=rate,
        residuals=batched.residuals,
        step=step * settings.rtol ** (1 / 3),
        one_sided=one_sided,
        least=np.array([_least_size(parameter) for parameter in model.parameters]),
        lower=np.array([parameter.lower for parameter in model.parameters]),
        upper=np.array([parameter.upper for parameter in model.parameters]),
        is_dynamic=np.isin(range(len(model.parameters)), model.dynamic),
        experiment=experiment,
        settings=settings,
    )
    return _solver(driver, model, batched.outputs)


def _require_worth_stacking(model: Model, stack: Any) -> None:
    is_few = model.is_scalar and stack.size < _FEWEST_STACKED
    differ = stack.places is not None or not stack.is_aligned or timed_switches(model, stack)
    if is_few or differ:
        raise UnsupportedError("a loop over these experiments is the better call")


def _least_size(parameter: Parameter) -> float:
    if parameter.log:
        return 1e-300
    return parameter.size / 100 if parameter.guess else parameter.size


def _solver(driver: DifferenceDriver, model: Model, observe: Function) -> Solver:
    experiment = driver.experiment
    rows, times, inputs, _, _ = driver.place(experiment.readings, experiment.weights)
    shape = (*inputs.shape[:-1], len(model.states))
    raising = ("error", None, driver.failure, None, 0)
    # A filter for a kind that every library uses, such as UserWarning, must not outlast the call.
    is_common = driver.failure is not None and driver.failure.__module__ == "builtins"

    def outputs(p: Array) -> Any:
        # The driver's `watching` would add a tenth to a small solve, so a worker keeps the filter.
        if driver.failure and not is_common and raising not in warnings.filters[:1]:
            warnings.simplefilter("error", driver.failure)
        with driver.watching() if is_common else np.errstate(all="ignore"):
            return observe(times, driver.trajectory(p)[rows].reshape(shape), inputs, p)

    def jacobian(p: Array, data: Any) -> tuple[Array, Array]:
        with driver.watching():
            return driver.residuals_and_jacobian(p, data)

    def with_experiment(other: Experiment) -> Solver:
        if isinstance(other, Stack):
            _require_worth_stacking(model, other)
        return _solver(replace(driver, experiment=other), model, observe)

    return Solver(
        outputs=outputs,
        loss_and_gradient=on_placed_data(driver.loss_and_gradient, driver.place),
        residuals_and_jacobian=on_placed_data(jacobian, driver.place),
        with_experiment=with_experiment,
        batching=ONE_STATE,
        driver=lambda: driver,
    )
