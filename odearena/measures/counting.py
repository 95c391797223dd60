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
class Counter:
    """It gives up at the deadline, since a call back from JAX costs far more than a small rate."""

    deadline: float
    count: int = 0
    was_traced: bool = False  # into a program of torch's, whose evaluations cannot be seen

    @property
    def total(self) -> int | None:
        return None if self.was_traced else self.count or None

    def around(self, rate: Function, framework: Framework) -> Function:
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
        """It depends on the rate's arguments, and the rate on it, so JAX treats the two alike.

        `grad` would lift a callback without arguments out of its loop, and `vmap` would repeat a
        debugging one for each member.
        """
        import jax
        import jax.numpy as jnp

        def tick(x: Any) -> Any:
            self._tick()
            return np.zeros(x.shape, x.dtype)

        firsts = (jnp.ravel(each)[:1].sum() for each in jax.tree.leaves(args))
        x = jax.lax.stop_gradient(jnp.asarray(sum(firsts), jnp.result_type(args[1])))
        return jax.pure_callback(tick, x, x, vmap_method="expand_dims")


@dataclass(frozen=True, kw_only=True)
class _CountingModel(Model):
    counter: Counter

    def functions(self, framework: Framework, *, batched: bool = False) -> ModelFunctions:
        plain = super().functions(framework, batched=batched)
        return plain._replace(rate=self.counter.around(plain.rate, framework))

    def split_rate(
        self, framework: Framework, leading: Collection[str] = ()
    ) -> tuple[Function, Function]:
        split, rate = super().split_rate(framework, leading)
        return split, self.counter.around(rate, framework)


def counting(problem: Problem, counter: Counter) -> Problem:
    """For a second build of a solver that does not count, so that the timed one pays nothing."""
    content = {field.name: getattr(problem.model, field.name) for field in fields(Model)}
    return replace(problem, model=_CountingModel(**content, counter=counter))
