"""What a worker may take of the machine and what it takes; and the time limit of a whole run."""

import _thread
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from odearena.base.errors import InputError

# In a worker of a cluster, the number of those that work on its machine at once.
SHARERS_VARIABLE = "ODEARENA_SHARERS"
_SEEK_EVERY_S = 0.5  # finding a process's children means reading all processes
_ALARM: signal.Signals = getattr(signal, "SIGALRM", signal.SIGABRT)  # Windows has no SIGALRM
_SHARE = 0.8  # of the free memory, that is a cell's by default
_FOR_THE_REPORT_S = 30.0  # with the command's own start, which came before the clock's


class Limits(NamedTuple):
    timeout: float = math.inf  # between two signs of life
    memory: float | None = math.inf  # bytes; None for most of what is free


NO_LIMITS = Limits()


class Spent(NamedTuple):
    """Seconds so far: on the clock, of all cores' work, and of the watched processes' work."""

    wall: float
    machine: float
    own: float

    @classmethod
    def now(cls, own: float) -> "Spent":
        machine = psutil.cpu_times()
        return cls(
            time.monotonic(), machine.user + machine.system + getattr(machine, "nice", 0), own
        )

    def other_load(self, before: "Spent") -> float:
        """How many cores other processes have kept busy since."""
        others = (self.machine - before.machine) - (self.own - before.own)
        # The system counts in ticks, and a few of them are not load.
        return round(max(others - 0.05, 0) / (self.wall - before.wall), 2)


class Usage:
    def __init__(self, pid: int) -> None:
        self._root, self._sought_at = psutil.Process(pid), 0.0
        self.members = [self._root]  # as they were last seen
        with suppress(OSError):  # if memory runs out all the same, Linux takes this one
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")

    def memory(self) -> int:
        """Resident bytes. Pages that a forked helper shares with its parent count once."""
        held = 0
        for process in self._members():
            with suppress(psutil.Error):
                # Where processes do not fork, they share little, and macOS withholds the figure.
                is_shared = psutil.LINUX and process is not self._root
                held += process.memory_full_info().uss if is_shared else process.memory_info().rss
        return held

    def seconds(self) -> float:
        own, self._sought_at = 0.0, 0.0
        for process in self._members():
            with suppress(psutil.Error):
                own += sum(process.cpu_times()[:4])  # with those of its children that have ended
        return own

    def _members(self) -> Iterator[psutil.Process]:
        if time.monotonic() > self._sought_at + _SEEK_EVERY_S:
            self.seek_members()
        return iter(self.members)

    def seek_members(self) -> None:
        """One that has lost its parent since it was last seen is kept."""
        with suppress(psutil.Error):
            found = [self._root, *self._root.children(recursive=True)]
            earlier = [each for each in self.members if each not in found and each.is_running()]
            self.members = found + earlier
        self._sought_at = time.monotonic()


def default_memory() -> float:
    """Most of what is free here, within the limit of a container or a batch job."""
    free = min([psutil.virtual_memory().available, *_group_limits()])
    return _SHARE * free / int(os.environ.get(SHARERS_VARIABLE, 1))


def _group_limits() -> Iterator[int]:
    """Of Linux's control groups, version 2 or 1, from this process's own up to the root."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (own := Path(path.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield int(Path("/sys/fs/cgroup", controllers, group, name).read_text())


class _TimeIsUp(BaseException):
    """No `except Exception` may take it for the fault of the work in hand."""


class Deadline:
    """It counts from now. Without `seconds`, it never passes."""

    def __init__(self, seconds: float | None) -> None:
        if seconds and threading.current_thread() is not threading.main_thread():
            raise InputError("--time-limit: it can be kept only in a program's main thread")
        self.seconds, self.has_passed = seconds, False
        self._began = time.monotonic()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Leaves the block as Ctrl-C would, early enough for a report, and goes on after it.

        So the row in hand is not stored as a timeout, and a resumed run measures it.
        """
        if not self.seconds:
            yield
            return
        ends = self._began + self.seconds - min(_FOR_THE_REPORT_S, self.seconds / 2)
        seconds = min(max(ends - time.monotonic(), 0.01), threading.TIMEOUT_MAX / 2)
        timer, earlier = threading.Timer(seconds, _send_alarm), signal.signal(_ALARM, _ring)
        try:
            try:
                timer.start()
                yield
            finally:
                timer.cancel()
                timer.join()
        except _TimeIsUp:
            self.has_passed = True
        finally:
            signal.signal(_ALARM, earlier)


def _send_alarm() -> None:
    if hasattr(signal, "pthread_kill"):  # which also ends a call that is waiting
        signal.pthread_kill(threading.main_thread().ident or 0, _ALARM)
    else:
        _thread.interrupt_main(_ALARM)


def _ring(*_: object) -> None:
    raise _TimeIsUp
