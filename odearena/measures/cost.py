"""What a call costs besides time: memory, and steps or evaluations. No timed round is used."""

import ctypes
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from odearena.base.hardware import can_reset_peak_memory
from odearena.measures.cell import Cell
from odearena.measures.counting import Counter, counting
from odearena.model.codegen import Framework
from odearena.programs.contract import Backend, Settings, Work
from odearena.programs.jax_solver import jax_device
from odearena.programs.objective import Objective
from odearena.programs.torch_solver import torch_device

_LONGEST_COUNT_S = 15.0
_MB = 1e6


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


class Calls(NamedTuple):
    """The call that was timed. A count must repeat exactly, and so is taken at the guess."""

    at_guess: Callable[[Any], object]
    at_own_point: Callable[[Any], object]


def solver_cost(
    cell: Cell,
    settings: Settings,
    objective: Objective,
    calls: Calls,
    clock: Clock,
) -> dict[str, Any]:
    """The columns for it, as far as they can be had without running into the deadline."""
    backend = cell.backend.load()
    assert isinstance(backend, Backend)
    columns: dict[str, Any] = {}
    is_looped = cell.batch > 1 and not objective.has_batching  # so `work` is of one member
    work = Work() if is_looped else objective.work()
    if work == Work() and clock.allows(clock.first_call_s):  # nothing could interrupt its compiling
        counter = Counter(perf_counter() + min(clock.spare, _LONGEST_COUNT_S + 3 * clock.warm_s))
        with suppress(Exception):  # a row is not lost for want of a count
            counted = Objective(
                backend, counting(cell.problem, counter), settings, stacks=cell.stacks
            )
            if backend.framework != "jax":
                calls.at_own_point(counted)  # a first call may probe the rate, or trace it
            counter.count = 0
            if backend.framework == "jax" or clock.warm_s < 0.1:
                calls.at_guess(counted)
            else:  # a slow call, with nothing to compile: one more serves for both
                memory = memory_of(lambda: calls.at_guess(counted), backend.framework, cell.device)
                columns |= memory if counter.total else {}  # else the rate was compiled after all
            work = Work(rate_evaluations=counter.total)
    if "peak_memory_mb" not in columns and clock.allows(clock.warm_s):
        columns |= memory_of(lambda: calls.at_own_point(objective), backend.framework, cell.device)
    return columns | work._asdict()


def memory_of(call: Callable[[], object], framework: Framework, device: str) -> dict[str, float]:
    """Of one warm call. The system counts the host's, and only Linux lets a peak be reset."""
    watch = _watch_torch if framework == "torch" else _watch_jax
    added = watch(device) if device.startswith("gpu") else None
    before = _reset_peak()
    call()
    found = {}
    if before is not None:
        peak = _status("VmHWM")
        found["peak_memory_mb"] = peak / _MB
        # XLA's threads keep what they have freed, so a warm call of JAX's would seem to take none.
        if framework != "jax":
            found["call_memory_mb"] = max(peak - before, 0) / _MB
    if added:
        found["device_memory_mb"] = added() / _MB
    return found


def _reset_peak() -> int | None:
    if not can_reset_peak_memory():
        return None
    with suppress(OSError, AttributeError):  # or the call would reuse freed memory unseen
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
        return _status("VmRSS")
    except OSError:
        return None


def _status(field: str) -> int:
    found = re.search(rf"^{field}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.M)
    return 1024 * int(found[1]) if found else 0


def _watch_torch(device: str) -> Callable[[], int]:
    """Gives how far the card's memory has risen since now, when cuBLAS has its workspace."""
    import torch

    card = torch_device(device)
    torch.cuda.reset_peak_memory_stats(card)
    held = torch.cuda.memory_allocated(card)
    return lambda: torch.cuda.max_memory_allocated(card) - held


def _watch_jax(device: str) -> Callable[[], int] | None:
    """The same. JAX's peak cannot be reset, and may be that of compiling or of an earlier row.

    So ballast first fills the card up to that peak, and whatever the call takes lies above it.
    """
    import jax

    card = jax_device(device)
    stats = card.memory_stats() or {}
    peak = stats.get("peak_bytes_in_use")
    if peak is None or 2 * peak > stats.get("bytes_limit", math.inf):  # the call might not fit
        return None
    with jax.default_device(card):
        ballast = [jax.numpy.zeros(peak - stats["bytes_in_use"], "uint8").block_until_ready()]
    filled = card.memory_stats()
    held = filled["bytes_in_use"]
    if filled["peak_bytes_in_use"] > held + _MB:  # making the ballast raised the peak again
        return None

    def added() -> int:
        ballast.clear()
        return int(card.memory_stats()["peak_bytes_in_use"] - held)

    return added
