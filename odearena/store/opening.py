"""Opens stored runs and studies to read them, and says what is wrong with them."""

import csv
import io
from pathlib import Path
from typing import Any

from odearena.base.errors import InputError
from odearena.store.formats import read_json
from odearena.store.run import Run
from odearena.store.study import Study

_ENTRANCES = ("run.json", "results.csv", "benchmark.json", "report.md", "report.html", "study.json")
_OF_ALL: dict[str, type] = {"started": str, "machine": dict, "versions": dict, "command": list}
_OF_A_RUN = _OF_ALL | {"options": dict, "problems": dict, "backends": dict}
_OF_A_STUDY = _OF_ALL | {"kind": str, "problem": dict, "shown": dict}


def stored_under(path: Path) -> list[Run | Study]:
    """The run or the study there, or else all those below. A run need not be whole."""
    folder = _folder_of(path)
    names = ("run.json", "study.json")
    markers = [file for name in names for file in folder.glob(name)]
    markers = markers or sorted(file for name in names for file in folder.rglob(name))
    if not markers:
        cause = "holds no run.json or study.json" if folder.is_dir() else "is no folder"
        raise InputError(f"{folder}: is not a stored run or study: it {cause}")
    return [_study(m.parent) if m.name == "study.json" else _run(m.parent) for m in markers]


def _folder_of(path: Path) -> Path:
    return path.parent if path.name in _ENTRANCES and path.is_file() else path


def _run(folder: Path) -> Run:
    run = Run.load(folder)
    _require(folder / "run.json", run.about, _OF_A_RUN)
    return run


def _study(folder: Path) -> Study:
    if "summary" not in (study := Study.load(folder)).tables:
        raise InputError(f"{folder}: has no tables yet; finish the study with --resume")
    _require(folder / "study.json", study.about, _OF_A_STUDY)
    return study


def _require(marker: Path, about: dict[str, Any], facts: dict[str, type]) -> None:
    for name, kind in facts.items():
        if not isinstance(about.get(name), kind):
            raise InputError(f"{marker}: is damaged: it has no {name!r}")


def load_whole(path: Path) -> Run:
    """Only if nothing of it is missing, since a verdict on a part could pass by mistake.

    `path` is the run's folder, or one of the files at its top.
    """
    run = _run(folder := _folder_of(path))
    orders = [each.order for each in run.measurements.values() if each.planned]
    found = run.planned_found
    planned = run.about.get("planned", found)  # the first release did not record it
    empty = not found and "regress" not in run.about  # a side can have lost all its rows
    if empty or found != planned or orders != list(range(len(orders))):
        share = f"{found} of its {planned}" if planned and found < planned else "not all of its"
        raise InputError(
            f"{folder}: is incomplete: it holds {share} measurements. It was interrupted, is still "
            "running, or has lost files"
        )
    if (summary := folder / "benchmark.json").exists():
        read_json(summary)
    if (table := folder / "results.csv").exists():
        _check_table(table, len(run.measurements))
    return run


def _check_table(path: Path, rows: int) -> None:
    text = path.read_text(encoding="utf-8", errors="replace")
    try:
        found = max(sum(map(bool, csv.reader(io.StringIO(text)))) - 1, 0)
    except csv.Error as error:
        raise InputError(f"{path}: is damaged: {error}") from None
    if found != rows:
        raise InputError(
            f"{path}: has {found} rows and measurements/ has {rows}, so one of them is cut short"
        )
    if not text.endswith("\n"):
        raise InputError(f"{path}: is cut short in its last row")
