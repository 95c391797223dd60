"""The memory that one warm call takes. The operating system counts it, alike for every library."""

import ctypes
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from odearena.frameworks.jax_solver import jax_device
from odearena.frameworks.torch_solver import torch_device
from odearena.model.codegen import Framework

_MB = 1e6


def memory_of(call: Callable[[], object], framework: Framework, device: str) -> dict[str, float]:
    """The columns for it. Only Linux lets a process's peak be reset, so others have none."""
    on_gpu = device.startswith("gpu")
    if on_gpu and framework == "torch":
        sys.modules["torch"].cuda.reset_peak_memory_stats(torch_device(device))
    before = _reset_peak()
    call()
    found = {}
    if before is not None:
        peak = _status("VmHWM")
        found = {"peak_memory_mb": peak / _MB, "call_memory_mb": max(peak - before, 0) / _MB}
    if on_gpu and (held := _device_peak(framework, device)) is not None:
        found["device_memory_mb"] = held / _MB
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


def _device_peak(framework: Framework, device: str) -> int | None:
    if framework == "torch":
        return int(sys.modules["torch"].cuda.max_memory_allocated(torch_device(device)))
    peak: int | None = (jax_device(device).memory_stats() or {}).get("peak_bytes_in_use")
    return peak
