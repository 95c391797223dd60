"""What a call costs besides time: memory, and steps or evaluations. No timed round is used."""

from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

from odearena.backend import Backend, Settings, Work
from odearena.measure.cell import Cell
from odearena.measure.counting import Counter, counting
from odearena.measure.memory import memory_of
from odearena.objective import Objective

_LONGEST_COUNT_S = 10.0


def solver_cost(
    cell: Cell,
    settings: Settings,
    objective: Objective,
    call: Callable[[Objective], object],
    warm_s: float,
    deadline: float,
) -> dict[str, Any]:
    """The columns for it, as far as they can be had without running into the deadline."""
    backend = cell.backend.load()
    assert isinstance(backend, Backend)
    columns: dict[str, Any] = {}
    if cell.batch > 1:
        columns["batching"] = "library" if objective.has_batching else "loop"
    work = objective.work() if columns.get("batching") != "loop" else Work()
    if (spare := (deadline - perf_counter()) / 2) < 2 * warm_s:
        return columns | work._asdict()

    if work == Work():
        counter = Counter(perf_counter() + min(spare, _LONGEST_COUNT_S + 3 * warm_s))
        with suppress(Exception):  # a row is not lost for want of a count
            counted = Objective(backend, counting(cell.problem, counter), settings)
            if backend.framework == "jax" or warm_s < 0.1:
                call(counted)
            else:  # a slow call, with nothing to compile: one more serves for both
                columns |= memory_of(lambda: call(counted), backend.framework, cell.device)
            work = Work(rate_evaluations=counter.total())
    if "peak_memory_mb" not in columns and deadline - perf_counter() > 2 * warm_s:
        columns |= memory_of(lambda: call(objective), backend.framework, cell.device)
    return columns | work._asdict()
