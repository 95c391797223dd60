"""The folder that holds a study. docs/studies.md describes the format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from odearena.results.folder import claim, is_ours, read_marker, write_csv, write_json

FORMAT = 1
_TABLES = (
    *("summary", "intervals", "trajectory", "members", "readings"),
    *("coverage", "bias", "datasets", "factors", "fits"),
)
_CONTENTS = ("report.md", "figures", *(f"{name}.csv" for name in _TABLES))


@dataclass
class Study:
    folder: Path
    about: dict[str, Any]  # study.json
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    @classmethod
    @contextmanager
    def begun(cls, folder: Path, about: dict[str, Any], *, overwrite: bool) -> Iterator["Study"]:
        """If the block raises, an earlier study is still there, and a new folder is still free."""
        study, marker = cls(folder, {"format": FORMAT, **about}), folder / "study.json"
        replacing = overwrite and is_ours(marker) and os.access(folder, os.W_OK)
        if not replacing:
            claim(folder, "study", study.about, _CONTENTS, overwrite=overwrite)
        try:
            yield study
        except BaseException:
            if not replacing:
                marker.unlink(missing_ok=True)
            raise
        claim(folder, "study", study.about, _CONTENTS, overwrite=True)

    @classmethod
    def load(cls, folder: Path) -> "Study":
        about = read_marker(folder, "study", FORMAT)
        stored = about.pop("tables", {})
        tables = {name: pd.DataFrame(columns).infer_objects() for name, columns in stored.items()}
        return cls(folder, about, tables)

    def finish(
        self, tables: dict[str, pd.DataFrame], shown: dict[str, str], notes: list[str]
    ) -> None:
        for name, table in tables.items():
            write_csv(self.folder / f"{name}.csv", table)
        # CSV cannot tell the text "nan" from a gap, so the JSON is the record.
        stored = {name: table.to_dict("list") for name, table in tables.items()}
        findings = {"shown": shown, "notes": notes, "tables": stored}
        write_json(self.folder / "study.json", self.about | findings)
