"""This machine's name, processor and graphics card."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class Place(NamedTuple):
    """Where a row was measured. These are two of its columns."""

    host: str
    hardware: str


def here() -> Place:
    return Place(host_name(), hardware_name(cpu_name(), usable_cores()))


def host_name() -> str:
    """Containers on one machine have different names, unless they are told the machine's."""
    return os.environ.get("ODEARENA_HOST") or platform.node()


def hardware_name(cpu: str, cores: int) -> str:
    return f"{cpu} ({cores} core{'s' * (cores != 1)})"


@cache
def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*:(.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return platform.processor() or platform.machine()


def card_name() -> str | None:
    """Of the first NVIDIA card, whether or not any framework can use it."""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        asked = subprocess.run(command, capture_output=True, check=True, timeout=30)
        return asked.stdout.decode(errors="replace").strip().splitlines()[0]
    for device in _PCI_DEVICES.glob("*"):  # which lists a card that has no working driver too
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return "an NVIDIA card"
    return None


def may_have_a_gpu() -> bool:
    """On Linux, a process reaches one through a file of NVIDIA's driver, of AMD's or of WSL."""
    files = (
        file for name in ("nvidia*", "nvhost*", "kfd", "dxg") for file in Path("/dev").glob(name)
    )
    return platform.system() != "Linux" or any(files) or card_name() is not None


def can_reset_peak_memory() -> bool:
    return os.access("/proc/self/clear_refs", os.W_OK)


def what_is_lacking() -> list[str]:
    """Notes on the measures that this system cannot give."""
    memory = "This system cannot measure the memory of a single call, so those columns are empty."
    cores = (
        "This system cannot hold a process to cores, so only the libraries' own settings limit "
        "their threads, and JAX may use more than one."
    )
    return [memory] * (not can_reset_peak_memory()) + [cores] * (
        not hasattr(os, "sched_setaffinity")
    )


def usable_cores() -> int:
    """JAX and PyTorch size their thread pools by the affinity, not by the machine."""
    return len(own_cores())


def own_cores() -> list[int]:
    """Those that this thread may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
