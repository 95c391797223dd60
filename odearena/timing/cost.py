"""What a call costs besides time: memory, and steps or evaluations. No timed round is used."""

from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

from odearena.measures.builders import Builder, Built, SolverBuilder
from odearena.programs.contract import Work
from odearena.programs.objective import Objective
from odearena.timing.counting import RateCounter, counting
from odearena.timing.memory import memory_of

_LONGEST_COUNT_S = 15.0
# A call that takes longer than this is not made once for its count and again for its memory.
_QUICK_S = 0.1


class CallTimes(NamedTuple):
    """The seconds that a row's calls have taken, and when the row must end, by `perf_counter`."""

    warm_s: float
    first_call_s: float
    deadline: float

    @property
    def spare(self) -> float:
        """The seconds that further calls may take. It is half of what is left, as times vary."""
        return (self.deadline - perf_counter()) / 2

    def allows(self, seconds: float) -> bool:
        """Whether further work of that length can be risked."""
        return seconds < self.spare


class TimedCall(NamedTuple):
    """The call that was timed, at either of two points.

    A count must repeat exactly, and so is taken at the guess. Memory is taken at a new point, for
    which the backend cannot have kept an answer.
    """

    at_guess: Callable[[Built], object]
    at_own_point: Callable[[Built], object]


def cost_of(
    builder: Builder, objective: Built, call: TimedCall, times: CallTimes
) -> dict[str, float | None]:
    """The columns of a call's work and memory, as far as they can be had before the deadline."""
    cell = builder.cell
    columns: dict[str, float | None] = {}
    if isinstance(builder, SolverBuilder) and isinstance(objective, Objective):
        columns = _work_of(builder, objective, call, times)
    if "peak_memory_mb" not in columns and times.allows(times.warm_s):
        framework = cell.backend.framework
        columns.update(memory_of(lambda: call.at_own_point(objective), framework, cell.device))
    return columns


def _work_of(
    builder: SolverBuilder, objective: Objective, call: TimedCall, times: CallTimes
) -> dict[str, float | None]:
    """The work that the library reports, or else a count of its evaluations of the rate."""
    # In a loop over a batch, the library would report the work of the last member alone.
    is_looped = builder.cell.batch > 1 and not objective.has_batching
    work = Work() if is_looped else objective.work()
    columns: dict[str, float | None] = work._asdict()
    # Counting builds the backend again, and nothing could interrupt its compiling.
    if work == Work() and times.allows(times.first_call_s):
        with suppress(Exception):  # a row is not lost for want of a count
            columns |= _count_evaluations(builder, call, times)
    return columns


def _count_evaluations(
    builder: SolverBuilder, call: TimedCall, times: CallTimes
) -> dict[str, float | None]:
    """The column `rate_evaluations`, with those of the memory if one slow call can give both."""
    cell = builder.cell
    framework = builder.backend.framework
    seconds = min(times.spare, _LONGEST_COUNT_S + 3 * times.warm_s)
    counter = RateCounter(deadline=perf_counter() + seconds)
    counted = builder.build_for(counting(cell.problem, counter))
    if framework != "jax":
        call.at_own_point(counted)  # a first call may probe the rate, or trace it
    counter.count = 0
    if framework == "jax" or times.warm_s < _QUICK_S:
        call.at_guess(counted)
        return {"rate_evaluations": counter.total}
    memory = memory_of(lambda: call.at_guess(counted), framework, cell.device)
    if counter.total is None:  # the rate is compiled after all, so that call may not have been warm
        return {}
    return {**memory, "rate_evaluations": counter.total}
