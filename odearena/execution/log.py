"""Logs that a backend cannot fill the disk with. One that cannot be written is no error."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, TextIO

Log = Path | TextIO | None  # where a worker's output goes

LOGS_VARIABLE = "ODEARENA_WORKER_LOGS"
_HEAD, _TAIL = 200_000, 50_000  # bytes that are kept of what one process prints
_LARGEST = 4_000_000  # of a file, to which many processes add


class LogReader(threading.Thread):
    """Reads to the end. The start goes to the log at once, and the last of the rest at the end."""

    def __init__(self, stream: IO[bytes] | None, log: Log) -> None:
        super().__init__(daemon=True)
        self._stream, self._log, self.latest = stream, log, b""
        self.start()

    def run(self) -> None:
        assert self._stream is not None
        seen = 0
        with self._stream:
            while chunk := os.read(self._stream.fileno(), 1 << 16):
                add_to_log(self._log, chunk[: max(_HEAD - seen, 0)])
                seen, self.latest = seen + len(chunk), (self.latest + chunk)[-_TAIL:]
        if (skipped := seen - _HEAD - _TAIL) > 0:
            add_to_log(self._log, f"\n[{skipped:,} bytes are left out here]\n".encode())
        if seen > _HEAD:
            add_to_log(self._log, self.latest[_HEAD - seen :])


def add_to_log(log: Log, text: bytes) -> None:
    with suppress(OSError, ValueError):
        if text and isinstance(log, Path):
            log.parent.mkdir(exist_ok=True)
            with log.open("ab") as file:
                file.write(text[: max(_LARGEST - file.tell(), 0)])
        elif text and log and not isinstance(log, Path):
            print(text.decode(errors="replace"), end="", file=log, flush=True)


def own_log(log: Path) -> Path:
    """Where this process writes that log. On a cluster, the slot sends its folder's news home."""
    folder = os.environ.get(LOGS_VARIABLE)
    return Path(folder, log.name) if folder else log


def last_line(output: bytes) -> str:
    lines = output.decode(errors="replace").strip().splitlines()
    return lines[-1][:300] if lines else "it printed nothing"


def where(log: Path) -> str:
    return f"see logs/{log.name}"
