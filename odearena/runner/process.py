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
from typing import IO, Any, Self, TextIO

# PYTHONOPTIMIZE would strip the asserts by which torchdiffeq reports a failure.
_WITHHELD = ("PYTEST_", "PYTHONOPTIMIZE", "PYTHONWARNINGS", "PYTHONINSPECT")


class Child:
    """Its standard output is a stream of JSON events, and its standard error goes to `log`."""

    def __init__(
        self,
        module: str,
        argument: str,
        variables: Mapping[str, str],
        log: IO[bytes] | int,
        *,
        python: Path | None = None,
        folder: Path | None = None,
    ) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_WITHHELD)}
        # -P keeps the user's files from hiding a library, unless odearena itself came from there.
        safe_path = [] if Path(__file__).parents[2] == Path.cwd() and not python else ["-P"]
        self._process = subprocess.Popen(
            [python or sys.executable, *safe_path, "-u", "-m", module, argument],
            cwd=folder,
            env={**inherited, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        kill_group(self._process.pid)
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()

    def next_event(self, timeout: float) -> dict[str, Any] | None:
        """None once the process has ended. Raises TimeoutError if it stays silent."""
        deadline = time.monotonic() + timeout
        while (remaining := deadline - time.monotonic()) > 0:
            ended = self._process.poll() is not None
            try:
                line = self._lines.get(timeout=min(remaining, 1.0))
            except queue.Empty:
                if ended:  # though a process that it forked keeps the pipe open
                    return None
                continue
            if not line:
                return None
            with suppress(ValueError):  # not an event: printed while Python was starting
                if isinstance(event := json.loads(line), dict):
                    return event
        raise TimeoutError

    def tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # that it has died is found out by listening
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())

    def ask_to_end(self, patience: float) -> None:
        """So that it can end what it has started in sessions of their own."""
        self._process.terminate()
        self.ending(patience)

    def ending(self, patience: float = 5) -> str:
        """How the process ended, given that long to do so."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        code = self._process.returncode
        if code is None:
            return "stopped answering"
        if code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as stream:
            for line in stream:
                self._lines.put(line)
        self._lines.put(b"")


def event_stream() -> TextIO:
    """In a child: its standard output, to which nothing else can print from now on."""
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return events


def private_input() -> TextIO:
    """In a child: its standard input, which nothing else can read from now on."""
    lines = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return lines


def kill_group(pid: int) -> None:
    """The process, and all that it started."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)
