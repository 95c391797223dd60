"""The folder that holds a study, and its journal. docs/results.md describes the format."""

import base64
import json
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from odearena.files import remove_drafts, writing
from odearena.store.folder import claim, holds_earlier, read_marker, remove, write_csv, write_json
from odearena.store.measurement import Outcome

Result = dict[str, Any]  # with a status, a reason, and "lost" if its process died

_SYNC_EVERY_S = 1.0
FORMAT = 1
_TABLES = (
    *("summary", "intervals", "trajectory", "members", "readings"),
    *("coverage", "bias", "datasets", "factors", "fits"),
)
_JOURNAL = "tasks.jsonl"
_CONTENTS = ("report.md", "report.html", "figures", _JOURNAL, *(f"{name}.csv" for name in _TABLES))


class Journal:
    """A study's finished tasks, so that it can go on and need not hold them in memory.

    A line is the task's key, a tab, and its result in JSON. Lines are only ever added.
    """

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


@dataclass
class Study:
    folder: Path
    about: dict[str, Any]  # study.json
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> "Study":
        about = read_marker(folder, "study", FORMAT)
        stored = about.pop("tables", {})
        tables = {name: pd.DataFrame(columns).infer_objects() for name, columns in stored.items()}
        return cls(folder, about, tables)


class OpenStudy:
    """One that is being made."""

    def __init__(self, folder: Path, about: dict[str, Any], journal: Journal) -> None:
        self.folder, self.about, self.journal = folder, {"format": FORMAT, **about}, journal
        self._has_results = self._must_clear = False

    @classmethod
    @contextmanager
    def begun(
        cls, folder: Path, about: dict[str, Any], *, overwrite: bool, resume: bool, retry: bool
    ) -> Iterator["OpenStudy"]:
        """Until it has a result, an earlier study is still there, and a new folder is free."""
        earlier = holds_earlier(folder, "study", _CONTENTS)
        if resume := resume and earlier and not overwrite:
            read_marker(folder, "study", FORMAT)
            remove_drafts(folder)
        study = cls(folder, about, Journal(folder / _JOURNAL, resume=resume, retry=retry))
        study._must_clear = earlier and overwrite
        if not resume and not study._must_clear:
            claim(folder, "study", study.about, _CONTENTS, overwrite=False)
        try:
            with closing(study.journal):
                yield study
        finally:
            if not earlier and not study._has_results:
                remove(folder / _JOURNAL, folder / "study.json")

    def add(self, key: str, result: Result) -> None:
        if self._must_clear:
            claim(self.folder, "study", self.about, _CONTENTS, overwrite=True)
        self.journal.add(key, result)
        self._has_results, self._must_clear = True, False

    def finish(self, tables: dict[str, pd.DataFrame], **facts: Any) -> Study:
        # CSV cannot tell the text "nan" from a gap, so the JSON is the record.
        stored = {name: table.to_dict("list") for name, table in tables.items()}
        write_json(self.folder / "study.json", self.about | facts | {"tables": stored})
        for name, table in tables.items():
            write_csv(self.folder / f"{name}.csv", table)
        remove(*(self.folder / f"{name}.csv" for name in _TABLES if name not in tables))
        return Study.load(self.folder)
