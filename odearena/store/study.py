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

from odearena.base.files import before_writing, free_name, remove_own, writing
from odearena.store.contents import JOURNAL, STUDY_TABLES
from odearena.store.folder import read_marker
from odearena.store.formats import redacted_values, write_csv, write_json
from odearena.store.imports import Fingerprint, StillCurrent, stored_fingerprints
from odearena.store.measurement import MEASURED, Outcome
from odearena.store.output import Output
from odearena.store.provenance import digest

Result = dict[str, Any]  # with a status, a reason, and "lost" if its process died

_SYNC_EVERY_S = 1.0
FORMAT = 1


class Journal:
    """A study's finished tasks, so that it can go on and need not hold them in memory.

    A line is the task's key, a tab, and its result in JSON. Lines are only ever added.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._synced_at = 0.0
        self._offsets: dict[str, int] = {}
        self._end = 0  # of the last whole line
        self._file: BinaryIO | None = None
        self._code: dict[str, set[Fingerprint]] = {}  # by the digest that the results name

    def resume(self, still_current: StillCurrent, *, retry: bool = False) -> None:
        """Takes in the stored tasks, except those whose code has changed since."""
        done_with: dict[str, list[tuple[str, int]]] = {}
        for offset, key, result in self._lines() if self._path.exists() else ():
            version = result.get("code_digest", "")
            if "code" in result or not version:
                self._code[version] = stored_fingerprints(result)
            if not (retry and may_go_better(result)):
                done_with.setdefault(version, []).append((key, offset))
        current = still_current(set().union(*self._code.values()))
        for version, code in self._code.items():
            if code <= current:
                self._offsets.update(done_with.get(version, []))

    def move_to(self, copy: Path) -> None:
        """Goes on in a copy of its file."""
        self.close()
        self._path = copy
        self._file = None

    def __contains__(self, key: str) -> bool:
        return key in self._offsets

    def __getitem__(self, key: str) -> Result:
        with self._path.open("rb") as file:
            file.seek(self._offsets[key])
            return _parsed(file.readline())[1]

    def add(self, key: str, result: Result) -> None:
        """The fingerprints of its code are stored only with the first result that has them."""
        code = stored_fingerprints(result)
        version = digest(sorted(code))
        result = result | {"code_digest": version, "code": sorted(code)}
        if version in self._code:
            del result["code"]
        line = f"{key}\t{json.dumps(redacted_values(result), default=_encoded)}\n".encode()
        with writing(self._path):
            if self._file is None:
                before_writing(self._path)
                self._file = self._path.open("ab", buffering=0)
                self._file.truncate(self._end)  # a line that a kill or a full disk cut short
            rest = memoryview(line)
            while rest:
                rest = rest[self._file.write(rest) :]
            if time.monotonic() > self._synced_at + _SYNC_EVERY_S:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()
        self._code[version] = code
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

    def __init__(self, output: Output, about: dict[str, Any]) -> None:
        self._output = output
        self.about = {"format": FORMAT, **about}
        self.journal = Journal(self.folder / JOURNAL)
        self.logs = output.logs
        self._has_results = False

    @property
    def folder(self) -> Path:
        return self._output.current

    @classmethod
    @contextmanager
    def begun(cls, output: Output, about: dict[str, Any], *, resume: bool) -> Iterator["OpenStudy"]:
        """Until it has a result, an earlier study is still there, and a new folder is free."""
        if resume and output.has_earlier:
            read_marker(output.folder, "study", FORMAT)
            study = cls(output, about)
        else:
            output.start_apart()
            study = cls(output, about)
            write_json(study.folder / "study.json", study.about)
        try:
            with closing(study.journal):
                yield study
        finally:
            if not output.has_earlier and not study._has_results:
                output.remove(JOURNAL, "study.json")

    def add(self, key: str, result: Result) -> None:
        self.journal.add(key, result)
        self._has_results = True
        if self._output.is_apart and result["status"] in MEASURED:
            self._output.take_over()
            self.journal.move_to(self.folder / JOURNAL)

    def finish(self, tables: dict[str, pd.DataFrame], **facts: Any) -> Study:
        # CSV cannot tell the text "nan" from a gap, so the JSON is the record.
        stored = {name: table.to_dict("list") for name, table in tables.items()}
        write_json(self.folder / "study.json", self.about | facts | {"tables": stored})
        files = {name: free_name(self.folder / f"{name}.csv") for name in STUDY_TABLES}
        for name, table in tables.items():
            write_csv(files[name], table)
        remove_own(file for name, file in files.items() if name not in tables)
        return Study.load(self.folder)
