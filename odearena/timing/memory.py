"""The memory that one call takes, on the host and on a GPU."""

import ctypes
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from odearena.base.hardware import can_reset_peak_memory
from odearena.model.codegen import Framework
from odearena.programs.in_jax.devices import jax_device
from odearena.programs.in_torch.devices import torch_device

_MB = 1e6


def memory_of(call: Callable[[], object], framework: Framework, device: str) -> dict[str, float]:
    """Makes one warm call, and returns those columns of its memory that can be had.

    The operating system counts the host's memory, and only Linux lets its peak be reset.
    """
    bytes_added_on_card = None
    if device.startswith("gpu"):
        watch = _watch_torch if framework == "torch" else _watch_jax
        bytes_added_on_card = watch(device)
    resident_before = _reset_peak()
    call()
    columns = {}
    if resident_before is not None:
        peak = _status_bytes("VmHWM")
        columns["peak_memory_mb"] = peak / _MB
        # XLA's threads keep what they have freed, so a warm call of JAX's would seem to take none.
        if framework != "jax":
            columns["call_memory_mb"] = max(peak - resident_before, 0) / _MB
    if bytes_added_on_card:
        columns["device_memory_mb"] = bytes_added_on_card() / _MB
    return columns


def _reset_peak() -> int | None:
    """Resets the peak of resident memory, and returns the bytes now resident. None if it cannot."""
    if not can_reset_peak_memory():
        return None
    # Without trimming, the call would reuse freed memory unseen.
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
        return _status_bytes("VmRSS")
    except OSError:
        return None


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    match = re.search(rf"^{field}:\s*(\d+) kB", status, re.MULTILINE)
    return 1024 * int(match[1]) if match else 0


def _watch_torch(device: str) -> Callable[[], int]:
    """Returns a function that tells by how many bytes torch's use of the card has peaked since now.

    By now cuBLAS has its workspace, so that does not count.
    """
    import torch

    card = torch_device(device)
    torch.cuda.reset_peak_memory_stats(card)
    held = torch.cuda.memory_allocated(card)
    return lambda: torch.cuda.max_memory_allocated(card) - held


def _watch_jax(device: str) -> Callable[[], int] | None:
    """Does for JAX what `_watch_torch` does for torch. Returns None if that is not possible.

    JAX's peak cannot be reset, and may be that of compiling or of an earlier row. So ballast first
    fills the card up to that peak, and whatever the call takes lies above it.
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

    def bytes_added() -> int:
        ballast.clear()
        return int(card.memory_stats()["peak_bytes_in_use"] - held)

    return bytes_added
