"""A study's finished tasks, one line each, so that it can go on and need not hold them in memory.

A line is the task's key, a tab, and its result in JSON. Lines are only ever added.
"""

import base64
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from odearena.files import writing
from odearena.store.measurement import Outcome

Result = dict[str, Any]  # with a status, a reason, and "lost" if its process died

_SYNC_EVERY_S = 1.0


class Journal:
    def __init__(self, path: Path, *, resume: bool, retry: bool = False) -> None:
        self._path, self._synced_at = path, 0.0
        self._offsets: dict[str, int] = {}
        self._end = 0  # of the last whole line
        self._file: BinaryIO | None = None
        for offset, key, result in self._lines() if resume and path.exists() else ():
            if retry and may_go_better(result):
                self._offsets.pop(key, None)
            else:
                self._offsets[key] = offset

    def __contains__(self, key: str) -> bool:
        return key in self._offsets

    def __getitem__(self, key: str) -> Result:
        with self._path.open("rb") as file:
            file.seek(self._offsets[key])
            return _parsed(file.readline())[1]

    def add(self, key: str, result: Result) -> None:
        line = f"{key}\t{json.dumps(result, default=_encoded)}\n".encode()
        with writing(self._path):
            if self._file is None:
                self._file = self._path.open("ab", buffering=0)
                self._file.truncate(self._end)  # a line that a kill or a full disk cut short
            rest = memoryview(line)
            while rest:
                rest = rest[self._file.write(rest) :]
            if time.monotonic() > self._synced_at + _SYNC_EVERY_S:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()
        self._offsets[key] = self._end
        self._end += len(line)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _lines(self) -> Iterator[tuple[int, str, Result]]:
        """A damaged one is passed over, and so its task is done again."""
        with self._path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset, self._end = self._end, self._end + len(line)
                try:
                    yield offset, *_parsed(line)
                except (ValueError, KeyError, TypeError):
                    continue


def may_go_better(result: Result) -> bool:
    return Outcome(result["status"], details=result).may_go_better


def _parsed(line: bytes) -> tuple[str, Result]:
    key, text = line.decode().split("\t", 1)
    result = json.loads(text, object_hook=_decoded)
    return key, {"status": result["status"], **result}


def _encoded(value: Any) -> Any:
    array = np.asarray(value, dtype="<f8")
    return {"shape": array.shape, "float64": base64.b64encode(array.tobytes()).decode()}


def _decoded(entries: dict[str, Any]) -> Any:
    if entries.keys() != {"shape", "float64"} or not isinstance(entries["float64"], str):
        return entries
    return np.frombuffer(base64.b64decode(entries["float64"]), "<f8").reshape(entries["shape"])
