"""Starting one of our modules in a process of its own, hearing from it, and ending it."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TextIO

from odearena.requirements import project
from odearena.workers.log import keep_log
from odearena.workers.usage import Usage

# PYTHONOPTIMIZE would strip the asserts by which torchdiffeq reports a failure.
_WITHHELD = ("PYTEST_", "PYTHONOPTIMIZE", "PYTHONWARNINGS", "PYTHONINSPECT")
# Its input ends when we do, however we die. A thread in the child could not do this job, since a
# backend that hangs in compiled code may never let another thread run.
_GUARD = 'read _; kill -s KILL -- "-$0"; [ -z "$1" ] || rm -rf -- "$1"'
_LOOK_EVERY_S = 0.05
START_UP_S = 120  # at least, for Python and the imports, which no limit counts


class OverMemoryError(Exception):
    """The process, with all that it started, holds more memory than it may."""

    def __init__(self, limit: float) -> None:
        super().__init__(f"it went over its memory budget of {limit / 1e9:.3g} GB; raise --memory")


class Child:
    """Its standard output is a stream of JSON events, and its standard error goes to `log`.

    It ends when this process does. If that is killed, the folder `scratch` goes too.
    """

    def __init__(
        self,
        module: str,
        argument: str,
        variables: Mapping[str, str | None],  # None takes one away
        log: Path | None,
        *,
        python: Path | None = None,
        folder: Path | None = None,
        scratch: str = "",
    ) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_WITHHELD)}
        wanted = {**inherited, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
        if not python and (checkout := _checkout_on_the_path()):
            paths = [checkout, wanted.get("PYTHONPATH")]
            wanted["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self._process = subprocess.Popen(
            # -P keeps the user's files from hiding a library.
            [python or sys.executable, "-P", "-u", "-m", module, argument],
            cwd=folder,
            env={name: value for name, value in wanted.items() if value is not None},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if log else subprocess.DEVNULL,
            start_new_session=True,
        )
        self._guard = _guard(self._process.pid, scratch)
        self.usage, self._weighed_at = Usage(self._process.pid), 0.0
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        self._logger = threading.Thread(
            target=keep_log, args=(self._process.stderr, log), daemon=True
        )
        self._logger.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        if self._guard:
            self._guard.kill()
            self._guard.communicate()
        self._process.wait()
        self._logger.join(1)
        assert self._process.stdin is not None
        self._process.stdin.close()

    def kill(self) -> None:
        kill_group(self._process.pid)

    def next_event(self, timeout: float, memory: float | None = None) -> dict[str, Any] | None:
        """None once the process has ended. Raises TimeoutError if it stays silent."""
        deadline, ended_at = time.monotonic() + timeout, None
        while (remaining := deadline - time.monotonic()) > 0:
            self._hold_to(memory)
            try:
                line = self._lines.get(timeout=min(remaining, _LOOK_EVERY_S if memory else 0.5))
            except queue.Empty:
                if self._process.poll() is not None:
                    ended_at = ended_at or time.monotonic()
                    if time.monotonic() > ended_at + 1:  # what it forked keeps the pipe open
                        return None
                continue
            if not line:
                return None
            with suppress(ValueError):  # not an event: printed while Python was starting
                if isinstance(event := json.loads(line), dict):
                    return event
        raise TimeoutError

    def _hold_to(self, memory: float | None) -> None:
        """By the clock, since a process that answers quickly can grow too."""
        if memory and time.monotonic() >= self._weighed_at + _LOOK_EVERY_S:
            self._weighed_at = time.monotonic()
            if self.usage.memory() > memory:
                self.kill()
                raise OverMemoryError(memory)

    def tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # that it has died is found out by listening
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())

    def ask_to_end(self, patience: float) -> None:
        """So that it can save its work, and end what it has started in sessions of their own."""
        self._process.terminate()
        self.ending(patience)

    def ending(self, patience: float = 5) -> str:
        """How the process ended, given that long to do so."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
            self._logger.join(1)
        code = self._process.returncode
        if code is None:
            return "stopped answering"
        if code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    @property
    def was_killed(self) -> bool:
        """From outside, which unlike a crash says nothing of what it was doing."""
        return self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM)

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as stream:
            for line in stream:
                self._lines.put(line)
        self._lines.put(b"")


def _checkout_on_the_path() -> str | None:
    """If that is how this process found odearena, a child would find none, or another."""
    checkout = project().checkout
    found = checkout and checkout.resolve() in (Path(each).resolve() for each in sys.path)
    return str(checkout) if found else None


def _guard(pid: int, scratch: str) -> subprocess.Popen[bytes] | None:
    if sys.platform == "win32":
        return None
    return subprocess.Popen(
        ["/bin/sh", "-c", _GUARD, str(pid), scratch],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


class Parent:
    """In a child, the other end. Nothing else can print to it or read from it from now on."""

    def __init__(self) -> None:
        self._events: TextIO = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._orders: TextIO = os.fdopen(os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(self, **event: Any) -> None:
        print(json.dumps(event), file=self._events, flush=True)

    def listen(self) -> Any:
        """Its next line, which is JSON."""
        if not (line := self._orders.readline()):  # it has gone
            kill_group(os.getpid())
            raise SystemExit
        return json.loads(line)


def kill_group(pid: int) -> None:
    """The process, and all that it started."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)
