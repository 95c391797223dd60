"""A process that stays for many requests. A hang or a crash costs only the request in hand."""

import base64
import math
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, NamedTuple

from odearena.errors import InputError, NoReferenceError, WriteError
from odearena.files import write_atomically
from odearena.workers.child import START_UP_S, Child, OverMemoryError, Parent
from odearena.workers.usage import default_memory

SCRATCH_VARIABLE = "ODEARENA_SCRATCH"  # in a warm process, a folder that ends with it
Servant = Callable[[int], Any]  # gives the answer to the request of that number

_parents: list[Parent] = []  # in a warm process, its own


class Limits(NamedTuple):
    timeout: float = math.inf  # between two signs of life
    memory: float | None = math.inf  # bytes; None for most of what is free


class Loss(NamedTuple):
    """Stands for the answer that a process did not live to give."""

    status: Literal["failed", "timeout"]
    reason: str


class Warm:
    """`servant` is a pickled Servant. The process starts when it is needed, and after a loss."""

    def __init__(
        self,
        servant: bytes,
        variables: Mapping[str, str | None],
        limits: Limits,
        log: Path,
        on_progress: Callable[..., None] | None = None,
    ) -> None:
        self._servant, self._variables, self._log = servant, variables, log
        self._timeout, self._memory = limits.timeout, limits.memory or default_memory()
        self._on_progress = on_progress
        self._child: Child | None = None
        self._held, self._called_off = ExitStack(), False

    def ask(self, number: int) -> Any:
        """The servant's answer, or a Loss. Bad input and a full disk are raised here too."""
        answer, killed = self._attempt(number)
        return self._attempt(number)[0] if killed and not self._called_off else answer

    def call_off(self) -> None:
        """From another thread: makes `ask` return."""
        self._called_off = True
        if child := self._child:
            child.kill()

    def close(self) -> None:
        if self._child:
            self._child.ask_to_end(patience=2)
        self._drop()

    def _drop(self) -> None:
        self._child = None
        self._held.close()

    def _attempt(self, number: int) -> tuple[Any, bool]:
        killed = False
        try:
            child = self._child or self._start()
            child.tell(str(number))
            while not self._called_off and (event := child.next_event(self._timeout, self._memory)):
                if "answer" in event:
                    return _unpacked(event["answer"]), False
                if "error" in event:
                    raise _unpacked(event["error"])
                if self._on_progress and event.get("progress"):
                    self._on_progress(*event["progress"])
            loss, killed = Loss("failed", f"its process {child.ending()}"), child.was_killed
        except TimeoutError:
            loss = Loss("timeout", f"it was stopped after {self._timeout:g} s; raise --timeout")
        except OverMemoryError as error:
            loss = Loss("failed", str(error))
        self._drop()
        return loss, killed

    def _start(self) -> Child:
        scratch = self._held.enter_context(tempfile.TemporaryDirectory(prefix="odearena-"))
        write_atomically(file := Path(scratch, "servant"), self._servant)
        variables = {**self._variables, SCRATCH_VARIABLE: scratch}
        child = Child(__name__, str(file), variables, self._log, scratch=scratch)
        self._child = self._held.enter_context(child)
        child.next_event(max(self._timeout, START_UP_S))
        return child


def still_alive(*progress: float) -> None:
    """In a warm process: starts its timeout afresh, and passes any progress on."""
    for parent in _parents:
        parent.send(progress=progress)


def _packed(value: Any) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


def _unpacked(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


def serve(file: Path) -> None:
    _parents.append(parent := Parent())
    signal.signal(signal.SIGTERM, _unwind)
    servant: Servant = pickle.loads(file.read_bytes())
    parent.send(ready=True)
    while True:
        try:
            parent.send(answer=_packed(servant(parent.listen())))
        except (InputError, NoReferenceError, WriteError) as error:
            parent.send(error=_packed(error))
        except _Terminated:  # by now a training has saved its checkpoint
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)


class _Terminated(BaseException):
    pass


def _unwind(*_: object) -> None:
    raise _Terminated


if __name__ == "__main__":
    # By its own name, so that `still_alive` and `serve` are of one module.
    from odearena.workers import warm

    warm.serve(Path(sys.argv[1]))
