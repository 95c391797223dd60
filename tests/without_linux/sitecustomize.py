"""On PYTHONPATH, it takes from every Python process what Windows or macOS lacks.

psutil and subprocess keep their own copies, since each has its own code for those systems.
"""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil

psutil.signal = subprocess.signal = SimpleNamespace(**vars(signal))
for name in ("killpg", "setsid", "getpgid", "sched_getaffinity", "sched_setaffinity", "symlink"):
    delattr(os, name)
for name in ("SIGKILL", "SIGSTOP", "SIGCONT", "SIGHUP", "SIGALRM", "setitimer", "pthread_kill"):
    delattr(signal, name)

_access = os.access
os.access = lambda path, *args, **more: _access(path, *args, **more) and "/proc/" not in str(path)


def _refuse(event, args):
    if event == "open" and str(args[0]).startswith(("/proc/", "/sys/")):
        caller = sys._getframe(1)
        while "pathlib" in caller.f_code.co_filename:
            caller = caller.f_back
        if caller.f_globals["__name__"].startswith("odearena"):
            raise FileNotFoundError(args[0])
    if event == "subprocess.Popen" and args[0] == "/bin/sh":
        raise FileNotFoundError(args[0])


sys.addaudithook(_refuse)
