"""Opens a run only if nothing of it is missing. A verdict on a part could pass by mistake."""

import csv
import io
from pathlib import Path

from odearena.errors import InputError
from odearena.results.folder import read_json
from odearena.results.store import Run

_ENTRANCES = ("run.json", "results.csv", "benchmark.json", "report.md")
_FACTS = {"started": str, "machine": dict, "versions": dict, "options": dict, "problems": dict}


def load_whole(path: Path) -> Run:
    """`path` is the run's folder, or one of the files at its top."""
    folder = path.parent if path.name in _ENTRANCES and path.is_file() else path
    run = Run.load(folder)
    for name, kind in _FACTS.items():
        if not isinstance(run.about.get(name), kind):
            raise InputError(f"{folder / 'run.json'}: is damaged: it has no {name!r}")
    orders = [each.order for each in run.measurements.values()]
    found = sum(len(each.outcomes) for each in run.measurements.values())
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
        _check_table(table, len(orders))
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
