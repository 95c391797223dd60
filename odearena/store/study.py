"""The folder that holds a study. docs/results.md describes the format."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from odearena.files import remove_drafts
from odearena.store.folder import claim, holds_earlier, read_marker, remove, write_csv, write_json
from odearena.store.journal import Journal, Result

FORMAT = 1
_TABLES = (
    *("summary", "intervals", "trajectory", "members", "readings"),
    *("coverage", "bias", "datasets", "factors", "fits"),
)
_JOURNAL = "tasks.jsonl"
_CONTENTS = ("report.md", "report.html", "figures", _JOURNAL, *(f"{name}.csv" for name in _TABLES))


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
