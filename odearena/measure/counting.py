"""Counts the rate's evaluations in a library that does not, through a second build of its solver.

The timed one is left as it is, so counting costs it nothing.
"""

import sys
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from time import perf_counter
from typing import Any

from odearena.errors import SolverError
from odearena.model.codegen import Framework, Function
from odearena.model.problem import Model, ModelFunctions, Problem


@dataclass
class Counter:
    """It gives up at the deadline, since a call back from JAX costs far more than a small rate."""

    deadline: float
    count: int = 0

    def tick(self) -> None:
        self.count += 1
        if perf_counter() > self.deadline:
            raise SolverError("counting takes too long")

    def total(self) -> int | None:
        if self.count and "jax" in sys.modules:
            sys.modules["jax"].effects_barrier()
        return self.count or None

    def around(self, rate: Function, framework: Framework) -> Function:
        def counted(*args: Any) -> Any:
            if framework == "jax":
                sys.modules["jax"].debug.callback(self.tick)
            else:
                self.tick()
            return rate(*args)

        return counted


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
    content = {field.name: getattr(problem.model, field.name) for field in fields(Model)}
    return replace(problem, model=_CountingModel(**content, counter=counter))
