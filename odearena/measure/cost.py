"""What a call costs besides time: memory, and steps or evaluations. No timed round is used."""

import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from time import perf_counter
from typing import Any, NamedTuple

from odearena.backend import Backend, Settings, Work
from odearena.errors import SolverError
from odearena.measure.cell import Cell
from odearena.measure.memory import memory_of
from odearena.model.codegen import Framework, Function
from odearena.model.problem import Model, ModelFunctions, Problem
from odearena.objective import Objective

_LONGEST_COUNT_S = 10.0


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


class Clock(NamedTuple):
    warm_s: float
    first_call_s: float
    deadline: float  # by perf_counter

    @property
    def spare(self) -> float:
        """Half of what is left, since a call's time varies."""
        return (self.deadline - perf_counter()) / 2

    def allows(self, seconds: float) -> bool:
        return seconds < self.spare


def solver_cost(
    cell: Cell,
    settings: Settings,
    objective: Objective,
    call: Callable[[Objective], object],
    clock: Clock,
) -> dict[str, Any]:
    """The columns for it, as far as they can be had without running into the deadline."""
    backend = cell.backend.load()
    assert isinstance(backend, Backend)
    columns: dict[str, Any] = {}
    if cell.batch > 1:
        columns["batching"] = "library" if objective.has_batching else "loop"
    work = objective.work() if columns.get("batching") != "loop" else Work()
    if work == Work() and clock.allows(clock.first_call_s):  # nothing could interrupt its compiling
        counter = Counter(perf_counter() + min(clock.spare, _LONGEST_COUNT_S + 3 * clock.warm_s))
        with suppress(Exception):  # a row is not lost for want of a count
            counted = Objective(backend, counting(cell.problem, counter), settings)
            if backend.framework == "jax" or clock.warm_s < 0.1:
                call(counted)
            else:  # a slow call, with nothing to compile: one more serves for both
                memory = memory_of(lambda: call(counted), backend.framework, cell.device)
                columns |= memory if counter.count else {}  # else the rate was compiled after all
            work = Work(rate_evaluations=counter.total())
    if "peak_memory_mb" not in columns and clock.allows(clock.warm_s):
        columns |= memory_of(lambda: call(objective), backend.framework, cell.device)
    return columns | work._asdict()
