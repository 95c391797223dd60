"""From a trajectory in CasADi to the loss and its gradient. Exported programs hold this code."""

import io
import os
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from odearena.base.errors import SolverError
from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.programs.in_casadi.restarts import CasadiRestarts, as_function


def quietly() -> Any:
    """CasADi prints all its inputs when it fails, and warns that its events are experimental."""
    return redirect_stderr(io.StringIO())


def on_threads(function: Any, count: int) -> Any:
    """Maps a function over members, on the cores that this process may use."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return function.map(count, "thread", cores)


@dataclass(eq=False, kw_only=True)
class CasadiDriver:
    """Solves one experiment, and differentiates its loss in one of CasADi's functions."""

    trajectory: CasadiRestarts
    failure: Callable[[RuntimeError], SolverError]  # explains an error of the integrator
    adjoint: bool
    finish: Callable[[Any], Any] | None = None  # gives a faster form of a function
    initial: Function
    residuals: Function
    sizes: Array
    dynamic: list[int]  # the parameters that move the state
    experiment: Experiment
    steps: int = field(default=0, init=False)

    def place(self, readings: Array, weights: Array) -> list[Array]:
        experiment = self.experiment
        tables = (readings, weights, experiment.inputs, experiment.levels, experiment.slopes)
        # CasADi takes the members of a stack one after another.
        return [np.ascontiguousarray(np.moveaxis(table, 0, -2)) for table in tables]

    @cached_property
    def symbols(self) -> list[Any]:
        """Gives p, and then what `place` gives, with a column for each row of a table."""
        import casadi as ca

        tables = self.place(self.experiment.readings, self.experiment.weights)
        columns = [ca.MX.sym("table", table.shape[-1], table.shape[-2]) for table in tables]
        return [ca.MX.sym("p", len(self.sizes)), *columns]

    @cached_property
    def solution(self) -> Any:
        """Gives the states at all the times, as an expression of the symbols."""
        p, _, _, inputs, levels, slopes = self.symbols
        initial = as_function(self.initial, self.trajectory.kind, 1, inputs.size1(), p.size1())
        y0 = initial(self.experiment.times[0], inputs[:, 0], p)
        with quietly():
            return self.trajectory(self.experiment, y0, p, levels, slopes)

    def at_rows(self, printed: Function, ys: Any, *data: Any) -> Any:
        """Applies one of the model's functions to t, y, u, p and any data, at every row."""
        p, _, _, inputs, _, _ = self.symbols
        rows = self.experiment.rows.tolist()
        arguments = (ys, inputs[:, rows], p, *data)
        function = as_function(printed, self.trajectory.kind, 1, *(x.size1() for x in arguments))
        return function.map(len(rows))(self.experiment.times[rows][None], *arguments)

    def loss(self, ys: Any) -> Any:
        import casadi as ca

        _, readings, weights, *_ = self.symbols
        return ca.dot(weights, self.at_rows(self.residuals, ys, readings, weights) ** 2)

    def forwards(self, values: Any, places: Any) -> Any:
        """Differentiates along the parameters' own sizes, so that atol means the same for each."""
        import casadi as ca

        directions = ca.diag(self.sizes)[:, places]
        return ca.jtimes(values, self.symbols[0], directions) @ ca.diag(1 / self.sizes)[places, :]

    @cached_property
    def gradient(self) -> Any:
        """Gives the function from the symbols to a column of the loss and its gradient."""
        import casadi as ca

        p = self.symbols[0]
        ys = self.solution[:, self.experiment.rows.tolist()]
        # The loss's own slopes take one reverse sweep, however many parameters there are.
        y = ca.MX.sym("y", *ys.shape)
        loss = self.loss(y)
        parts = [loss, ca.vec(ca.gradient(loss, y)), ca.gradient(loss, p)]
        loss, by_y, by_p = ca.substitute(parts, [y], [ys])
        with quietly():
            if self.adjoint:
                self.trajectory.require_right_adjoint()
                through_states = ca.jtimes(ca.vec(ys), p, by_y, True)
            else:
                through_states = (by_y.T @ self.forwards(ca.vec(ys), self.dynamic)).T
        return self.function("gradient", ca.vertcat(loss, through_states + by_p))

    def function(self, name: str, expression: Any) -> Any:
        """Gives the function from the symbols to that expression of them."""
        import casadi as ca

        function = ca.Function(name, self.symbols, [ca.densify(expression)])
        return self.finish(function) if self.finish else function

    def buffered(self, function: Any) -> Callable[..., Array]:
        """Calls it through its buffer, which spares converting each array to CasADi's and back."""
        buffer, evaluate = function.buffer()
        size = function.numel_out(0)
        silence = quietly()

        def call(p: Array, data: list[Array]) -> Array:
            out = np.empty(size)
            arrays = (np.ascontiguousarray(p, float), *data)
            for k, array in enumerate(arrays):
                if array.size:
                    buffer.set_arg(k, array.data)
            buffer.set_res(0, out.data)
            try:
                with silence:
                    evaluate()
            except RuntimeError as error:
                raise self.failure(error) from None
            if buffer.ret():  # which is all that a thread or an event tells of its failure
                raise self.failure(RuntimeError("it names no cause"))
            return out

        return call

    @cached_property
    def call_gradient(self) -> Callable[..., Array]:
        return self.buffered(self.gradient)

    def loss_and_gradient(self, p: Array, data: list[Array]) -> tuple[float, Array]:
        out = self.call_gradient(p, data)
        return out[0], out[1:]

    def applied(self, expression: Any, p: Any) -> Any:
        """Gives an expression of the symbols at p, with a column of p for each member."""
        import casadi as ca

        tables = self.place(self.experiment.readings, self.experiment.weights)
        members = tables[0].shape[0] if tables[0].ndim > 2 else 1
        columns = [
            table.reshape(members * table.shape[-2], -1 if table.size else 0).T for table in tables
        ]
        return ca.Function("applied", self.symbols, [expression]).map(members)(p, *columns)

    def objective(self, p: Any) -> Any:
        import casadi as ca

        if isinstance(p, ca.MX):  # CasADi takes the gradient of one number by its adjoint
            self.trajectory.require_right_adjoint()
        if (places := self.experiment.places) is not None:
            p = ca.reshape(p[places.ravel().tolist()], places.shape[-1], -1)
        return ca.sum2(self.applied(self.loss(self.solution[:, self.experiment.rows.tolist()]), p))

    def states(self, p: Array) -> Array:
        columns = self.applied(self.solution, p.T).full().T
        by_member = columns.reshape(*self.experiment.inputs.shape[1:-1], -1, columns.shape[-1])
        return np.asarray(np.moveaxis(by_member, -2, 0))


@dataclass(eq=False, kw_only=True)
class CasadiStackDriver(CasadiDriver):
    """Maps one member's function over the members of a stack, which have the same times."""

    compiled_by: Self | None = None
    calls: dict[int, Callable[..., Array]] = field(default_factory=dict, init=False)

    def loss_and_gradient(self, p: Array, data: list[Array]) -> tuple[float, Array]:
        first = self.compiled_by or self
        members = len(data[0])
        if members not in first.calls:
            first.calls[members] = first.buffered(on_threads(first.gradient, members))
        out = first.calls[members](np.broadcast_to(p, (members, p.shape[-1])), data)
        out = out.reshape(members, -1)
        return out[:, 0].sum(), out[:, 1:] if p.ndim == 2 else out[:, 1:].sum(axis=0)
