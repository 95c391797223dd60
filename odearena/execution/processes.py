"""A process with all that it started, also those that have left its group or lost their parent.

As a program, this is a guard: it waits for its input to end, and then ends a worker.
"""

import atexit
import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import psutil

# In a worker, a folder that ends with it. All that the worker starts inherits the variable, and
# can be found by it.
SCRATCH_VARIABLE = "ODEARENA_SCRATCH"
# So that Ctrl-C reaches only the command, which then ends its processes in good order.
APART: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
_SIGNALS = {"kill": "SIGKILL", "suspend": "SIGSTOP", "resume": "SIGCONT"}
_SET_CHILD_SUBREAPER = 36  # of Linux's prctl
_MOST_SWEEPS = 10  # for processes that start others while they are being killed


def family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def end_descendants_at_exit() -> None:
    """Kills all that this process starts from now on, once it exits.

    On Linux it also adopts their orphans, so that a daemon stays among its descendants.
    """
    with suppress(OSError, AttributeError):
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A shell can leave a process children of its own, such as a `tee` for the output.
    inherited = set(psutil.Process().children())

    def end() -> None:
        children = set(psutil.Process().children()) - inherited
        for process in [each for child in children for each in family(child.pid)]:
            with suppress(psutil.Error):
                process.kill()

    atexit.register(end)


def to_family(
    pid: int, action: Literal["kill", "suspend", "resume"], members: Iterable[psutil.Process]
) -> None:
    """Signals the process's group, where the system has groups, and each of those members."""
    for process in reversed(dict.fromkeys(members)):
        with suppress(psutil.Error):
            if process.pid != os.getpid():
                getattr(process, action)()
    if hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(pid, getattr(signal, _SIGNALS[action]))


def end_family(pid: int, scratch: Path, known: Iterable[psutil.Process] = ()) -> None:
    """Kills the process and all that it started. `known` are members that were seen earlier."""
    known = list(known)
    living = (each for each in known if each.is_running())
    members = [*known, *(each for parent in living for each in family(parent.pid))]
    to_family(pid, "kill", members)
    for _ in range(_MOST_SWEEPS):
        if not (strays := [*_marked(scratch)]):
            return
        to_family(pid, "kill", (each for stray in strays for each in family(stray.pid)))


def _marked(scratch: Path) -> Iterator[psutil.Process]:
    """The processes whose environment names that folder, or that of a worker within it."""
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if Path(process.environ().get(SCRATCH_VARIABLE, "")).is_relative_to(scratch):
                yield process


@contextmanager
def guard(pid: int, scratch: Path) -> Iterator[None]:
    """Ends that process's family if this one dies within the block, however it dies.

    A thread in the worker could not do this job, since a backend that hangs in compiled code may
    never let another thread run. A shell starts far sooner than Python, so it does the waiting.
    """
    waiting = ["/bin/sh", "-c", 'read _; exec "$@"', "sh"] if hasattr(os, "killpg") else []
    born = psutil.Process(pid).create_time()
    process = subprocess.Popen(
        [*waiting, sys.executable, "-P", __file__, str(pid), str(born), scratch],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        **APART,
    )
    try:
        yield
    finally:
        process.kill()
        process.communicate()


def _keep_guard(pid: int, born: float, scratch: Path) -> None:
    sys.stdin.read()
    # A later process may have been given the worker's number.
    worker = [each for each in family(pid)[:1] if abs(each.create_time() - born) < 2]
    end_family(pid, scratch, worker)
    psutil.wait_procs(worker, timeout=1)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _keep_guard(int(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3]))
