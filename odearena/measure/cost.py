"""What a call costs besides time: memory, and steps or evaluations. No timed round is used."""

from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

from odearena.backend import Backend, Settings, Work
from odearena.measure.cell import Cell
from odearena.measure.counting import Counter, counting
from odearena.measure.memory import memory_of
from odearena.objective import Objective

_LONGEST_COUNT_S = 10.0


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
