"""The worker's own end of its pipes, and the messages on them.

Each message is a line of JSON. One between two processes of this release wraps a pickle.
"""

import base64
import gc
import json
import os
import pickle
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from odearena.base.errors import InputError, NoReferenceError, WriteError
from odearena.execution.processes import end_descendants_at_exit, family, to_family


class Progress(NamedTuple):
    """A sign of life. With `facts`, it is also passed to the Worker's `on_progress`."""

    facts: tuple[Any, ...]


def encoded(message: Any, *, pickled: bool) -> bytes:
    content = {"pickle": base64.b64encode(pickle.dumps(message)).decode()} if pickled else message
    return f"{json.dumps(content)}\n".encode()


def decoded(content: Any, *, pickled: bool) -> Any:
    return pickle.loads(base64.b64decode(content["pickle"])) if pickled else content


class Connection:
    """It takes standard input and output, so all that a backend prints goes to the log."""

    current: "Connection | None" = None

    def __init__(self, *, pickled: bool = True) -> None:
        self._pickled, Connection.current = pickled, self
        self._out, self._in = os.fdopen(os.dup(1), "wb"), os.fdopen(os.dup(0), "rb")
        end_descendants_at_exit()
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(self, message: Any) -> None:
        self._out.write(encoded(message, pickled=self._pickled))
        self._out.flush()

    def receive(self) -> Any:
        if not (line := self._in.readline()):  # the parent has gone
            to_family(os.getpid(), "kill", family(os.getpid()))
            raise SystemExit
        return decoded(json.loads(line), pickled=self._pickled)


def report_progress(*facts: Any) -> None:
    """In a worker, starts its timeout afresh. Elsewhere it does nothing."""
    if Connection.current:
        Connection.current.send(Progress(facts))


class _Terminated(BaseException):
    pass


def _unwind(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a batch system's may come before the parent's
    raise _Terminated


def main() -> None:
    """Where a worker starts. Bad input and a full disk are raised again in the parent."""
    connection = Connection()
    try:
        signal.signal(signal.SIGTERM, _unwind)
        gc.disable()  # while the imports make objects that all stay
        target: Callable[[Connection], object] = pickle.loads(Path(sys.argv[1]).read_bytes())
        gc.freeze()
        gc.enable()
        report_progress()
        target(connection)
    except (InputError, NoReferenceError, WriteError) as error:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # which the parent will answer with
        connection.send(error)
    except _Terminated:  # by now a training has saved its checkpoint
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
