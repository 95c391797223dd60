"""The one way to start a process, send it work, hear from it, hold it to its limits and end it."""

import json
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

from odearena.base.files import write_atomically
from odearena.base.requirements import project
from odearena.execution.connection import Connection, Progress, decoded, encoded
from odearena.execution.cores import held_to
from odearena.execution.limits import NO_LIMITS, Limits, Usage, default_memory
from odearena.execution.log import Log, LogReader, last_line
from odearena.execution.processes import APART, SCRATCH_VARIABLE, end_family, guard, to_family

_Result = TypeVar("_Result")

START_UP_S = 120  # at least, for Python and the imports, which no limit counts
_START = "from odearena.execution.connection import main; main()"
# PYTHONOPTIMIZE would strip the asserts by which torchdiffeq reports a failure.
_WITHHELD = ("PYTEST_", "PYTHONOPTIMIZE", "PYTHONWARNINGS", "PYTHONINSPECT")
_LOOK_EVERY_S = 0.05
_TO_EXIT_S = 2  # for what a backend does at exit, once its result is in


class WorkerFailure(Exception):
    """A worker crashed, was stopped or could not be had, and so gave no answer."""

    def __init__(
        self, status: Literal["failed", "timeout", "unavailable"], reason: str, printed: str = ""
    ) -> None:
        """`printed` is the last line of one that ended for no limit of ours."""
        super().__init__(status, reason, printed)
        self.status, self.reason, self.is_crash = status, reason, bool(printed)
        self.explained = reason + f": {printed}" * self.is_crash


class Program(NamedTuple):
    """A module for another Python, which may have another odearena. Its messages are plain JSON."""

    python: Path
    module: str
    argument: str
    folder: Path


class Worker:
    """A fresh process that calls `target` with its end of the connection.

    It can be paused while it waits for a message, so several live workers can take turns. It ends
    with all that it started when it is closed, and also when this process is killed.

    `limits.timeout` is the longest that `receive` waits for a sign of life. In `variables`, None
    takes one away. `grace` is the time that it gets to save its work when it is closed.
    """

    def __init__(
        self,
        target: Callable[[Connection], object] | Program,
        limits: Limits = NO_LIMITS,
        *,
        variables: Mapping[str, str | None] | None = None,
        cores: set[int] | None = None,
        log: Log = None,
        on_progress: Callable[..., None] | None = None,
        on_weighed: Callable[[], None] | None = None,
        grace: float = 3,
    ) -> None:
        self._timeout, self._memory = limits.timeout, limits.memory or default_memory()
        self._on_progress, self._on_weighed, self._grace = on_progress, on_weighed, grace
        self.memory = 0  # in bytes, when it was last weighed
        self._pickled = not isinstance(target, Program)
        self._has_started, self._weighed_at = False, 0.0
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        with ExitStack() as stack:
            # A worker's own workers have their folders within its, and so they end with it.
            outer = os.environ.get(SCRATCH_VARIABLE) if Connection.current else None
            scratch = tempfile.TemporaryDirectory(
                "", "odearena-", outer, ignore_cleanup_errors=True
            )
            self.scratch = Path(stack.enter_context(scratch))
            with held_to(cores):
                self._process = _started(target, variables or {}, self.scratch)
            self._log = LogReader(self._process.stderr, log)
            self.usage = Usage(self._process.pid)
            stack.enter_context(guard(self._process.pid, self.scratch))
            stack.callback(self._reap)
            threading.Thread(target=self._listen, daemon=True).start()
            self._held = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: Any) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # that it has died is found out by `receive`
            os.write(self._process.stdin.fileno(), encoded(message, pickled=self._pickled))

    def receive(self, timeout: float | None = None) -> Any:
        """Its next message. Raises WorkerFailure if it ends or breaks a limit first."""
        limit = self._timeout if timeout is None else timeout
        while isinstance(message := self._next_message(limit), Progress):
            if message.facts and self._on_progress:
                self._on_progress(*message.facts)
        if isinstance(message, Exception):
            raise message
        return message

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A library's threads may spin on after a call, which would slow the next one's turn."""
        self.memory = self.usage.memory()
        to_family(self._process.pid, "suspend", members := self.usage.members)
        try:
            yield
        finally:
            to_family(self._process.pid, "resume", members)

    def wait(self, seconds: float) -> None:
        """For it to end by itself."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
            self._log.join(1)

    def kill(self) -> None:
        """From any thread. A `receive` then fails."""
        end_family(self._process.pid, self.scratch, self.usage.members)

    def close(self) -> None:
        with self._held:
            self.usage.seek_members()  # while they can still be found through it
            self._process.terminate()
            self.wait(self._grace)

    @property
    def last_line(self) -> str:
        """The last that it has printed."""
        return last_line(self._log.latest)

    @property
    def was_killed(self) -> bool:
        """Unlike a fault of its own, that says nothing of what it was doing."""
        return self._process.returncode in (-9, -15)  # SIGKILL and SIGTERM

    def _next_message(self, timeout: float) -> Any:
        limit = timeout if self._has_started else max(timeout, START_UP_S)
        deadline, ended_at = time.monotonic() + limit, math.inf
        while (now := time.monotonic()) < ended_at + 1:  # what it forked keeps the pipe open
            if now >= deadline:
                self.kill()
                raise WorkerFailure("timeout", f"it was stopped after {limit:g} s; raise --timeout")
            self._hold_to_memory(now)
            try:
                line = self._lines.get(timeout=min(deadline - now, _LOOK_EVERY_S))
            except queue.Empty:
                ended_at = ended_at if self._process.poll() is None else min(ended_at, now)
                continue
            if not line:
                break
            if (content := self._content(line)) is not None:
                self._has_started = True
                return decoded(content, pickled=self._pickled)
        raise WorkerFailure("failed", f"its process {self._ending()}", self.last_line)

    def _content(self, line: bytes) -> dict[str, Any] | None:
        """None for what was printed while Python was starting."""
        with suppress(ValueError):
            content = json.loads(line)
            if isinstance(content, dict) and ("pickle" in content or not self._pickled):
                return content
        return None

    def _hold_to_memory(self, now: float) -> None:
        """By the clock, since a process that answers quickly can grow too."""
        if self._memory < math.inf and now >= self._weighed_at + _LOOK_EVERY_S:
            self._weighed_at, self.memory = now, self.usage.memory()
            if self.memory > self._memory:
                self.kill()
                budget = f"its memory budget of {self._memory / 1e9:.3g} GB"
                raise WorkerFailure("failed", f"it went over {budget}; raise --memory")
            if self._on_weighed:
                self._on_weighed()

    def _ending(self) -> str:
        self.wait(5)
        if (code := self._process.returncode) is None:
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

    def _reap(self) -> None:
        self.kill()
        self._process.wait()
        self._log.join(1)
        assert self._process.stdin is not None
        self._process.stdin.close()


def call(function: Callable[[], _Result], limits: Limits = NO_LIMITS, **options: Any) -> _Result:
    """Its result, from a Worker with these options."""
    with Worker(partial(_send_result, function), limits, **options) as worker:
        result: _Result = worker.receive()
        worker.wait(_TO_EXIT_S)
    return result


def _send_result(function: Callable[[], object], connection: Connection) -> None:
    connection.send(function())


def _started(
    target: Callable[[Connection], object] | Program,
    variables: Mapping[str, str | None],
    scratch: Path,
) -> subprocess.Popen[bytes]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_WITHHELD)}
    ours = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", SCRATCH_VARIABLE: str(scratch)}
    wanted = {**inherited, **ours, **variables}
    if isinstance(target, Program):
        python, words, folder = target.python, ["-m", target.module, target.argument], target.folder
    else:
        write_atomically(file := scratch / "target.pickle", pickle.dumps(target))
        python, words, folder = Path(sys.executable), ["-c", _START, str(file)], None
        paths = [_checkout_on_the_path(), wanted.get("PYTHONPATH")]
        wanted["PYTHONPATH"] = os.pathsep.join(filter(None, paths)) or None
    return subprocess.Popen(
        [python, "-P", "-u", *words],  # -P keeps the user's files from hiding a library
        cwd=folder,
        env={name: value for name, value in wanted.items() if value is not None},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        **APART,
    )


def _checkout_on_the_path() -> str | None:
    """If that is how this process found odearena, a worker would find none, or another."""
    checkout = project().checkout
    found = checkout and checkout.resolve() in (Path(each).resolve() for each in sys.path)
    return str(checkout) if found else None
