"""Counts the evaluations of a model's rate, for a backend whose library does not."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from time import perf_counter
from typing import Any

import numpy as np

from odearena.base.errors import SolverError
from odearena.model.codegen import Framework, Function
from odearena.model.model import Model, ModelFunctions
from odearena.model.problem import Problem


@dataclass
class RateCounter:
    """Counts the calls of the rates that it has been put around.

    Attributes:
        deadline: When it gives up, by `perf_counter`. A call back from JAX costs far more than a
            small rate does, so counting can take very long.
        count: The calls so far.
        was_traced: torch has traced the rate into a program, whose evaluations cannot be seen.
    """

    deadline: float
    count: int = 0
    was_traced: bool = False

    @property
    def total(self) -> int | None:
        """The count, or None if the evaluations could not be seen."""
        if self.was_traced or self.count == 0:
            return None
        return self.count

    def around(self, rate: Function, framework: Framework) -> Function:
        """The same rate, with each of its evaluations counted."""

        def counted(*args: Any) -> Any:
            if framework == "torch":
                torch = sys.modules["torch"]
                self.was_traced |= torch.jit.is_tracing() or torch.compiler.is_compiling()
            self._tick()
            return rate(*args)

        def counted_in_jax(t: Any, y: Any, *rest: Any) -> Any:
            zero = self._counted_zero((t, y, *rest))
            return rate(t, y + zero, *rest) + zero

        return counted_in_jax if framework == "jax" else counted

    def _tick(self) -> None:
        self.count += 1
        if perf_counter() > self.deadline:
            raise SolverError("counting takes too long")

    def _counted_zero(self, args: tuple[Any, ...]) -> Any:
        """A zero that JAX can compute only by calling back, which counts one evaluation.

        It depends on the rate's arguments, and the rate on it, so JAX treats the two alike.
        `grad` would lift a callback without arguments out of its loop, and `vmap` would repeat a
        debugging one for each member.
        """
        import jax
        import jax.numpy as jnp

        def tick(x: Any) -> Any:
            self._tick()
            return np.zeros(x.shape, x.dtype)

        first_entries = (jnp.ravel(leaf)[:1].sum() for leaf in jax.tree.leaves(args))
        state_dtype = jnp.result_type(args[1])
        x = jax.lax.stop_gradient(jnp.asarray(sum(first_entries), state_dtype))
        return jax.pure_callback(tick, x, x, vmap_method="expand_dims")


@dataclass(frozen=True, kw_only=True)
class _CountingModel(Model):
    """A model whose rates are counted, in whichever form a backend asks for them."""

    counter: RateCounter

    def functions(self, framework: Framework, *, batched: bool = False) -> ModelFunctions:
        plain = super().functions(framework, batched=batched)
        return plain._replace(rate=self.counter.around(plain.rate, framework))

    def split_rate(
        self, framework: Framework, leading: Collection[str] = ()
    ) -> tuple[Function, Function]:
        split, rate = super().split_rate(framework, leading)
        return split, self.counter.around(rate, framework)


def counting(problem: Problem, counter: RateCounter) -> Problem:
    """The same problem, with a rate that is counted.

    It is for a second build of the backend, so that the timed one pays nothing for counting.
    """
    content = {field.name: getattr(problem.model, field.name) for field in fields(Model)}
    return replace(problem, model=_CountingModel(**content, counter=counter))
