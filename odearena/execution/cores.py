"""The cores that a timed worker has. Only Linux holds a process to them."""

import ctypes
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import psutil

from odearena.hardware import own_cores

Threads = int | Literal["all"]

_POOLS = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"),
    "VECLIB_MAXIMUM_THREADS",
)
_WATCH_S = 0.05


def thread_variables(threads: Threads | None) -> dict[str, str | None]:
    """A variable of the user's would hold some libraries and not others, so none is passed on."""
    size = None if threads == "all" else str(count_of(threads))
    return dict.fromkeys(_POOLS, size) if threads else {}


def count_of(threads: Threads | None) -> int:
    return min(threads, len(own_cores())) if isinstance(threads, int) else len(own_cores())


def cores_from(first: int, count: int, cores: Sequence[int]) -> set[int]:
    """`first` is a place in `cores`."""
    return {cores[(first + k) % len(cores)] for k in range(count)}


@contextmanager
def held_to(cores: set[int] | None) -> Iterator[None]:
    """A process that this thread starts meanwhile has those cores from its first instruction."""
    if not (cores and hasattr(os, "sched_getaffinity") and hasattr(os, "sched_setaffinity")):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def idlest_core() -> int:
    """Of equally idle ones, any, so that two runs on one machine seldom choose the same."""
    loads = dict(enumerate(psutil.cpu_percent(_WATCH_S, percpu=True)))
    return min(own_cores(), key=lambda core: (loads.get(core, 0), random.random()))


@contextmanager
def handing_over(core_file: Path, cores: Sequence[int]) -> Iterator[None]:
    """Around a wait for other processes that do the same: go on where the last one stopped.

    Two cores of a shared machine can differ by half for seconds on end. `cores` are the runner's.
    A process that is held to fewer takes all its threads along, and keeps their number.
    """
    if not hasattr(os, "sched_getaffinity") or not hasattr(os, "sched_setaffinity"):
        yield
        return
    with suppress(OSError, AttributeError):
        if len(os.sched_getaffinity(0)) == len(cores):
            core_file.write_text(str(ctypes.CDLL(None).sched_getcpu()))
    yield
    with suppress(OSError, ValueError, psutil.Error):
        held, core = os.sched_getaffinity(0), int(core_file.read_text())
        if (wanted := cores_from(cores.index(core), len(held), cores)) != held:
            for process in (own := psutil.Process(), *own.children(recursive=True)):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, wanted)
        if len(wanted) > 1:
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, wanted)
