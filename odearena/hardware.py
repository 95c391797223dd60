"""This machine's processor."""

import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*:(.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return platform.processor() or platform.machine()


def usable_cores() -> int:
    """JAX and PyTorch size their thread pools by the affinity, not by the machine."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
