"""Logs that a backend cannot fill the disk with. One that cannot be written is no error."""

import os
from contextlib import suppress
from pathlib import Path
from typing import IO

LOGS_VARIABLE = "ODEARENA_WORKER_LOGS"
_HEAD, _TAIL = 200_000, 50_000  # bytes that are kept of what one process prints
_LARGEST = 4_000_000  # of a file, to which many processes add


def keep_log(stream: IO[bytes] | None, log: Path | None) -> None:
    """Reads to the end. The start goes to the log at once, and the last of the rest at the end."""
    if stream is None or log is None:
        return
    seen, tail = 0, b""
    with stream:
        while chunk := os.read(stream.fileno(), 1 << 16):
            room = max(_HEAD - seen, 0)
            add_to_log(log, chunk[:room])
            seen, tail = seen + len(chunk), (tail + chunk[room:])[-_TAIL:]
    if (skipped := seen - _HEAD - len(tail)) > 0:
        tail = f"\n[{skipped:,} bytes are left out here]\n".encode() + tail
    add_to_log(log, tail)


def add_to_log(log: Path, text: bytes) -> None:
    if not text:
        return
    with suppress(OSError):
        log.parent.mkdir(exist_ok=True)
        with log.open("ab") as file:
            file.write(text[: max(_LARGEST - file.tell(), 0)])


def own_log(log: Path) -> Path:
    """Where this process writes that log. On a cluster, the worker sends its folder's news home."""
    folder = os.environ.get(LOGS_VARIABLE)
    return Path(folder, log.name) if folder else log


def last_line(log: Path) -> str:
    with suppress(OSError, IndexError):
        return log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1][:300]
    return "it printed nothing"


def where(log: Path) -> str:
    return f"see logs/{log.name}"
