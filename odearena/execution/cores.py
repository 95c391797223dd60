"""The cores that a timed worker has. Only Linux holds a process to them."""

import ctypes
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import psutil

from odearena.base.hardware import own_cores

Threads = int | Literal["all"]

_POOLS = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"),
    "VECLIB_MAXIMUM_THREADS",
)
_WATCH_S = 0.05
_CAN_HOLD = hasattr(os, "sched_setaffinity")


def thread_variables(threads: Threads | None) -> dict[str, str | None]:
    """A variable of the user's would hold some libraries and not others, so none is passed on."""
    size = None if threads == "all" else str(count_of(threads))
    return dict.fromkeys(_POOLS, size) if threads else {}


def count_of(threads: Threads | None) -> int:
    return min(threads, len(own_cores())) if isinstance(threads, int) else len(own_cores())


def cores_from(first: int, count: int, cores: Sequence[int]) -> set[int]:
    """`first` is a place in `cores`."""
    return {cores[(first + k) % len(cores)] for k in range(count)}


def hold(cores: set[int], thread: int = 0) -> None:
    """By default this thread. Where the system cannot, it does nothing."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(thread, cores)


@contextmanager
def held_to(cores: set[int] | None) -> Iterator[None]:
    """A process that this thread starts meanwhile has those cores from its first instruction."""
    if not cores or not _CAN_HOLD:
        yield
        return
    before = set(own_cores())
    hold(cores)
    try:
        yield
    finally:
        hold(before)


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
    if not _CAN_HOLD:
        yield
        return
    with suppress(OSError, AttributeError):
        if len(own_cores()) == len(cores):
            core_file.write_text(str(ctypes.CDLL(None).sched_getcpu()))
    yield
    with suppress(OSError, ValueError, psutil.Error):
        held, core = set(own_cores()), int(core_file.read_text())
        if (wanted := cores_from(cores.index(core), len(held), cores)) != held:
            _hold_family(wanted)
        if len(wanted) > 1:
            hold({core})
            hold(wanted)


@contextmanager
def on_any_of(cores: Sequence[int]) -> Iterator[None]:
    """Lets the system move this process among those cores, and then holds it as it was before."""
    held = set(own_cores())
    _hold_family(set(cores))
    try:
        yield
    finally:
        _hold_family(held)


def _hold_family(cores: set[int]) -> None:
    own = psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            for thread in process.threads():
                with suppress(OSError):  # it may have ended
                    hold(cores, thread.id)
