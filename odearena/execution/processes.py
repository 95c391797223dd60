"""A process with all that it started: a process group on POSIX, and by psutil elsewhere.

As a program, this is a guard: it waits for its input to end, and then ends a worker.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import psutil

# So that Ctrl-C reaches only the command, which then ends its processes in good order.
APART: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
_SIGNALS = {"kill": "SIGKILL", "suspend": "SIGSTOP", "resume": "SIGCONT"}
_SHELL_GUARD = 'read _; kill -s KILL -- "-$0"; rm -rf -- "$1"'


def family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def to_family(
    pid: int, action: Literal["kill", "suspend", "resume"], known: Iterable[psutil.Process] = ()
) -> None:
    """`known` are members that were seen earlier. Once their parent is gone, none can be found."""
    if hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(pid, getattr(signal, _SIGNALS[action]))
        return
    members = [*known]
    if action == "kill" or not members:
        members += family(pid)
    for process in reversed(dict.fromkeys(members)):
        with suppress(psutil.Error):
            getattr(process, action)()


def guard(pid: int, scratch: Path) -> subprocess.Popen[bytes]:
    """Its input ends when we do, however we die.

    A thread in the worker could not do this job, since a backend that hangs in compiled code may
    never let another thread run. A shell starts far sooner than Python does.
    """
    program = ["/bin/sh", "-c", _SHELL_GUARD]
    return subprocess.Popen(
        [
            *(program if hasattr(os, "killpg") else [sys.executable, "-P", __file__]),
            str(pid),
            scratch,
        ],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        **APART,
    )


if __name__ == "__main__":
    _worker = family(int(sys.argv[1]))[:1]  # which psutil tells from a later one of its number
    sys.stdin.read()
    for _each in (each for each in _worker if each.is_running()):
        to_family(_each.pid, "kill")
    psutil.wait_procs(_worker, timeout=1)
    shutil.rmtree(sys.argv[2], ignore_errors=True)
