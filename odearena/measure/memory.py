"""The memory that one warm call takes. The system counts the host's, alike for all libraries."""

import ctypes
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from odearena.frameworks.jax_solver import jax_device
from odearena.frameworks.torch_solver import torch_device
from odearena.model.codegen import Framework

_MB = 1e6


def memory_of(call: Callable[[], object], framework: Framework, device: str) -> dict[str, float]:
    """The columns for it. Only Linux lets a process's peak be reset, so others have none."""
    watch = _watch_torch if framework == "torch" else _watch_jax
    added = watch(device) if device.startswith("gpu") else None
    before = _reset_peak()
    call()
    found = {}
    if before is not None:
        peak = _status("VmHWM")
        found = {"peak_memory_mb": peak / _MB, "call_memory_mb": max(peak - before, 0) / _MB}
    if added:
        found["device_memory_mb"] = added() / _MB
    return found


def _reset_peak() -> int | None:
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
