"""From a trajectory in JAX to the compiled loss and gradient. Exported programs hold this code."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from odearena.base.errors import SolverError
from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.programs.contract import Settings
from odearena.programs.stack import Stack, as_slice


def packed(*parts: Any) -> Any:
    """Joins results into one array, so that one transfer brings them all to the host."""
    import jax.numpy as jnp

    return jnp.concatenate([jnp.ravel(part) for part in parts])


def in_reverse_too(loss: Function) -> Function:
    """Lets `jax.grad` differentiate a function that has only a forward derivative."""
    import jax

    def tangent(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        gradient, value = jax.jacfwd(lambda p: (loss(p),) * 2, has_aux=True)(*primals)
        return value, (gradient * tangents[0]).sum()

    wrapped = jax.custom_jvp(loss)
    wrapped.defjvp(tangent)
    return wrapped


@dataclass(eq=False, kw_only=True)
class JaxDriver:
    """Solves one experiment, and differentiates its loss in one compiled call.

    The tolerances and the experiment's numbers are constants of the compiled code, which is
    fastest. Where one compilation is to serve several, they are arguments, and are in `traced`.
    """

    trajectory: Function  # (y0, p, rtol, atol, tables=) -> states, whether steps ran out, steps
    tables: Callable[[Experiment], Any]  # the arrays that the trajectory needs of an experiment
    differentiate: Function  # jax.grad or jax.jacfwd
    initial: Function
    residuals: Function
    experiment: Experiment
    settings: Settings
    backward_failure: str = ""  # the reason to give if the loss is finite and its gradient is not
    traces_tolerances: bool = False
    traces_numbers: bool = False
    compiled_by: Self | None = None
    reversible: Function | None = None  # makes the objective fit for jax.grad, if it is not
    steps: int = field(default=0, init=False)

    def numbers(self) -> Any:
        return self.experiment.times, self.experiment.inputs, self.tables(self.experiment)

    @cached_property
    def dtype(self) -> Any:
        return np.dtype(self.settings.dtype)

    def in_dtype(self, tree: Any) -> Any:
        import jax

        return jax.tree.map(lambda x: x.astype(self.dtype) if x.dtype.kind == "f" else x, tree)

    def solve(self, p: Any, tolerances: Any, numbers: Any) -> tuple[Any, ...]:
        """Gives the times, the states and the inputs, whether the steps ran out, and the steps."""
        times, inputs, tables = numbers
        y0 = self.initial(times[0], inputs[0], p)
        ys, exhausted, steps = self.trajectory(y0, p, *tolerances, tables=tables)
        return times, ys, inputs, exhausted, steps

    def at_rows(self, p: Any, traced: dict[str, Any]) -> tuple[list[Any], Any]:
        """Gives t, y and u at the rows of the data, and then the steps and whether they ran out."""
        tolerances = traced.get("tolerances", (self.settings.rtol, self.settings.atol))
        numbers = traced.get("numbers") or self.in_dtype(self.numbers())
        *columns, exhausted, steps = self.solve(p, tolerances, numbers)
        rows = as_slice(self.experiment.rows)
        return [column[rows] for column in columns], (steps, exhausted)

    def loss(self, p: Any, traced: Any, readings: Any, weights: Any, axes: Any = None) -> Any:
        arguments, status = self.at_rows(p, traced)
        residuals = self.residuals(*arguments, p, readings, weights)
        loss = (weights * residuals**2).sum(axes)
        return loss, (loss.sum(), status)

    def packed_gradient(self, p: Any, *data: Any) -> Any:
        gradient, (loss, status) = self.differentiate(self.loss, has_aux=True)(p, *data)
        return packed(loss, gradient, *status)

    @cached_property
    def device(self) -> Any:
        import jax

        platform, _, index = self.settings.device.partition(":")
        return jax.devices(platform)[int(index or 0)]

    def jit(self, function: Function) -> Any:
        import jax

        return jax.jit(function, in_shardings=jax.sharding.SingleDeviceSharding(self.device))

    @cached_property
    def compiled(self) -> Any:
        return self.compiled_by.compiled if self.compiled_by else self.jit(self.packed_gradient)

    def place(self, *arrays: Array) -> Any:
        import jax

        traced = {}
        if self.traces_tolerances:
            traced["tolerances"] = np.array([self.settings.rtol, self.settings.atol])
        if self.traces_numbers:
            traced["numbers"] = self.numbers()
        return jax.device_put(self.in_dtype((traced, *arrays)), self.device)

    def loss_and_gradient(self, p: Array, data: Any) -> tuple[float, Array]:
        self.latest = self.compiled(p if p.dtype is self.dtype else p.astype(self.dtype), *data)
        result = np.asarray(self.latest)  # this waits for the device
        if result.item(-1):
            raise SolverError.step_limit(self.settings.max_steps)
        if self.backward_failure and not math.isfinite(result.sum()) and math.isfinite(result[0]):
            raise SolverError(self.backward_failure)
        self.steps = int(result.item(-2))
        return result.item(0), result[1:-2] if p.ndim == 1 else result[1:-2].reshape(p.shape)

    def objective(self, p: Any) -> Any:
        def loss(p: Any) -> Any:
            experiment = self.experiment
            return self.loss(experiment.own(p), {}, experiment.readings, experiment.weights)[0]

        return self.reversible(loss)(p) if self.reversible else loss(p)

    def states(self, p: Array) -> Array:
        _, ys, _, exhausted, _ = self.compiled_solve(p.astype(self.dtype))
        if exhausted:
            raise SolverError.step_limit(self.settings.max_steps)
        return np.asarray(ys)

    @cached_property
    def compiled_solve(self) -> Any:
        tolerances = (self.settings.rtol, self.settings.atol)
        return self.jit(lambda p: self.solve(p, tolerances, self.in_dtype(self.numbers())))


@dataclass(eq=False, kw_only=True)
class JaxStackDriver(JaxDriver):
    """Solves several experiments at once, under `vmap` or as one batched state."""

    experiment: Stack
    vmap: bool

    def numbers(self) -> Any:
        """Gives the arrays that differ between the members, which are their second axis."""
        stack = self.experiment
        numbers = {"inputs": stack.inputs, "levels": stack.levels, "slopes": stack.slopes}
        return numbers if stack.is_aligned else numbers | {"times": stack.times}

    def solve(self, p: Any, tolerances: Any, numbers: Any) -> tuple[Any, ...]:
        import jax
        import jax.numpy as jnp

        stack = replace(self.experiment, times=self.in_dtype(self.experiment.times))

        def solve_members(y0: Any, p: Any, numbers: Any) -> Any:
            tables = self.tables(replace(stack, **numbers))
            return self.trajectory(y0, p, *tolerances, tables=tables)

        if self.vmap:
            axis_of_p = 0 if p.ndim == 2 else None
            solve_members = jax.vmap(solve_members, (0, axis_of_p, 1), (1, 0, 0))
        times = numbers.get("times", stack.times[:, None])
        inputs = numbers["inputs"]
        rows_of_p = jnp.broadcast_to(p, (inputs.shape[1], p.shape[-1]))
        y0 = self.initial(times[0], inputs[0], rows_of_p)
        ys, exhausted, steps = solve_members(y0, p, numbers)
        return times, ys, inputs, jnp.any(exhausted), jnp.max(steps)

    def packed_gradient(self, p: Any, *data: Any) -> Any:
        import jax

        if p.ndim == 1 or self.differentiate is jax.grad:
            return super().packed_gradient(p, *data)

        # The members share no parameter, so going forwards, one shift serves for all of them.
        def by_member(shift: Any) -> Any:
            return self.loss(p + shift, *data, axes=(0, 2))  # type: ignore[misc]

        gradient, (loss, status) = self.differentiate(by_member, has_aux=True)(0 * p[0])
        return packed(loss, gradient, *status)
