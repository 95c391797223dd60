"""From a JAX trajectory to the functions that are compiled: outputs, gradient and Jacobian."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from odearena.model.experiment import Experiment
from odearena.model.model import Model, ModelFunctions
from odearena.programs.stack import Stack, as_slice

Trajectory = Callable[..., tuple[Any, ...]]


@dataclass(frozen=True)
class JaxLoss:
    """`given` is what is traced: None, or the tolerances and the `numbers`, each perhaps None.

    A packed result is one array, so that one transfer brings it all. It ends in the steps, and
    whether they ran out.
    """

    trajectory: Trajectory
    forward_mode: Trajectory | None
    model: Model
    experiment: Experiment
    tables: Callable[[Experiment], Any] | None
    tolerances: tuple[float, ...]
    dtype: Any
    vmap: bool

    def numbers(self, experiment: Experiment) -> Any:
        import jax

        found: Any
        if isinstance(experiment, Stack):
            names = ["inputs", "levels", "slopes", *["times"] * (not experiment.is_aligned)]
            found = {name: getattr(experiment, name) for name in names}
        else:
            found = experiment.times, experiment.inputs, self.tables and self.tables(experiment)
        return jax.tree.map(lambda a: a.astype(self.dtype) if a.dtype.kind == "f" else a, found)

    @property
    def differentiate(self) -> Any:
        import jax

        return partial(
            jax.jacfwd if self.forward_mode is self.trajectory else jax.grad, has_aux=True
        )

    def loss(self, p: Any, given: Any, readings: Any, weights: Any, *, axes: Any = None) -> Any:
        """Summed over those axes, and the status."""
        values, status = self._residuals(self.trajectory, p, given, readings, weights)
        return (weights * values**2).sum(axes), status

    def packed_outputs(self, p: Any, given: Any, bare: bool = False) -> Any:
        """With `bare`, just the table of outputs if the library has no status to go with it."""
        arguments, (steps, exhausted) = self._at_rows(self.trajectory, p, given)
        outputs, has_none = self._functions.outputs(*arguments), exhausted is False
        is_bare = bare and has_none and type(steps) is int and not steps
        return outputs if is_bare else packed(outputs, steps, exhausted)

    def packed_gradient(self, p: Any, given: Any, *data: Any) -> Any:
        import jax.numpy as jnp

        def loss(q: Any) -> tuple[Any, Any]:
            value, status = self.loss(q, given, *data)
            return value, (value, status)

        def by_member(shift: Any) -> tuple[Any, Any]:
            values, status = self.loss(p + shift, given, *data, axes=(0, 2))
            return values, (values.sum(), status)

        # Members share no parameter, so going forwards, one shift serves for all of them.
        if p.ndim == 2 and self.forward_mode is self.trajectory:
            gradient, (value, status) = self.differentiate(by_member)(jnp.zeros_like(p[0]))
        else:
            gradient, (value, status) = self.differentiate(loss)(p)
        return packed(value, gradient, *status)

    def packed_jacobian(self, p: Any, given: Any, *data: Any) -> Any:
        import jax

        def residuals(q: Any) -> tuple[Any, Any]:
            assert self.forward_mode is not None
            own = q if p.ndim == 1 else p + q
            values, status = self._residuals(self.forward_mode, own, given, *data)
            return values, (values, status)

        at = p if p.ndim == 1 else jax.numpy.zeros_like(p[0])
        slopes, (values, status) = jax.jacfwd(residuals, has_aux=True)(at)
        return packed(values, slopes, *status)

    @cached_property
    def _functions(self) -> ModelFunctions:
        return self.model.functions("jax", batched=isinstance(self.experiment, Stack))

    def _residuals(self, solve: Trajectory, p: Any, given: Any, *data: Any) -> tuple[Any, Any]:
        arguments, status = self._at_rows(solve, p, given)
        return self._functions.residuals(*arguments, *data), status

    def _at_rows(self, solve: Trajectory, p: Any, given: Any) -> tuple[tuple[Any, ...], Any]:
        tolerances, numbers = given or (None, None)
        tolerances = self.tolerances if tolerances is None else tolerances
        numbers = self.numbers(self.experiment) if numbers is None else numbers

        def solved(y0: Any, p: Any, tables: Any) -> tuple[Any, Any, Any]:
            keywords = {} if tables is None else {"tables": tables}
            ys, exhausted, *steps = solve(y0, p, *tolerances, **keywords)
            return ys, steps[0] if steps else 0, exhausted

        if isinstance(self.experiment, Stack):
            return self._of_stack(self.experiment, solved, p, numbers)
        (times, inputs, tables), rows = numbers, self.experiment.rows
        ys, *status = solved(self._functions.initial(times[0], inputs[0], p), p, tables)
        return (times[rows], ys[as_slice(rows)], inputs[rows], p), status

    def _of_stack(self, stack: Stack, solved: Any, p: Any, numbers: Any) -> tuple[Any, Any]:
        import jax
        import jax.numpy as jnp

        stack = replace(stack, times=stack.times.astype(self.dtype))
        own = replace(stack, **numbers)

        def from_numbers(y0: Any, p: Any, numbers: Any) -> Any:
            return solved(y0, p, self.tables and self.tables(replace(stack, **numbers)))

        rows_of_p = jnp.broadcast_to(p, (own.inputs.shape[1], p.shape[-1]))
        y0 = self._functions.initial(own.times[0], own.inputs[0], rows_of_p)
        if self.vmap:
            each = jax.vmap(from_numbers, (0, 0 if p.ndim == 2 else None, 1), (1, 0, 0))
            ys, steps, exhausted = each(y0, p, numbers)
            status = [steps.max(), exhausted.any()]
        else:
            ys, *status = from_numbers(y0, p, numbers)
        return (*own.at_rows(ys), p), status


def packed(*parts: Any) -> Any:
    import jax.numpy as jnp

    return jnp.concatenate([jnp.ravel(part) for part in parts])
