"""Logs that hold no secret and cannot fill the disk. One that cannot be written is no error."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, TextIO

from odearena.base.errors import InputError
from odearena.base.files import before_writing, free_name
from odearena.base.privacy import redacted

Log = Path | TextIO | None  # where a worker's output goes

LOGS_VARIABLE = "ODEARENA_WORKER_LOGS"
_HEAD, _TAIL = 200_000, 50_000  # bytes that are kept of what one process prints
_LONGEST_SECRET = 2000  # characters
_LARGEST = 4_000_000  # of a file, to which many processes add


class LogReader(threading.Thread):
    """Reads to the end. The start goes to the log at once, and the last of the rest at the end.

    It passes on whole lines, so that no secret is split between two pieces.
    """

    def __init__(self, stream: IO[bytes] | None, log: Log) -> None:
        super().__init__(daemon=True)
        self._stream = stream
        self._log = log
        self.latest = b""
        self.start()

    def run(self) -> None:
        assert self._stream is not None
        seen = 0
        written = 0
        waiting = b""  # what has been read and not yet written
        with self._stream:
            while chunk := os.read(self._stream.fileno(), 1 << 16):
                if seen < _HEAD:
                    waiting += chunk[: _HEAD - seen]
                    end = max(waiting.rfind(b"\n"), waiting.rfind(b"\r")) + 1
                    add_to_log(self._log, waiting[:end])
                    written += end
                    waiting = waiting[end:]
                seen += len(chunk)
                self.latest = (self.latest + chunk)[-_TAIL:]
        if seen <= _HEAD + _TAIL:
            add_to_log(self._log, waiting + (self.latest[_HEAD - seen :] if seen > _HEAD else b""))
            return
        # What lies at a cut is dropped, since it may be a part of a secret.
        head = _safe(waiting)[:-_LONGEST_SECRET]
        tail = _safe(self.latest)[_LONGEST_SECRET:]
        skipped = seen - written - len(head) - len(tail)
        add_to_log(self._log, f"{head}\n[{skipped:,} bytes are left out here]\n{tail}".encode())


def add_to_log(log: Log, output: bytes) -> None:
    with suppress(OSError, ValueError, InputError):
        if output and isinstance(log, Path):
            log.parent.mkdir(parents=True, exist_ok=True)
            before_writing(log := free_name(log))
            with log.open("ab") as file:
                file.write(_safe(output).encode()[: max(_LARGEST - file.tell(), 0)])
        elif output and log and not isinstance(log, Path):
            print(_safe(output), end="", file=log, flush=True)


def _safe(output: bytes) -> str:
    return redacted(output.decode(errors="replace"))


def own_log(log: Path) -> Path:
    """Where this process writes that log. On a cluster, the slot sends its folder's news home."""
    folder = os.environ.get(LOGS_VARIABLE)
    return Path(folder, log.name) if folder else log


def last_line(output: bytes) -> str:
    lines = _safe(output[-_TAIL:]).strip().splitlines()
    return lines[-1][:300] if lines else "it printed nothing"


def where(log: Path) -> str:
    return f"see logs/{log.name}"
