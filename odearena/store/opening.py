"""Opens stored runs and studies, to read them or to go on with them, and says what is wrong."""

import csv
import io
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from odearena.errors import InputError
from odearena.files import remove_drafts, writing
from odearena.store.folder import holds_earlier, read_json, read_marker, remove, safe_name
from odearena.store.measurement import Measurement
from odearena.store.run import ARCHIVE, CONTENTS, FORMAT, Run, read_measurement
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
    orders = [each.order for each in run.measurements.values()]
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


class Resumed(NamedTuple):
    run: Run
    set_aside: int  # rows that are not of this work


def resumed(
    folder: Path, about: dict[str, Any], works: Mapping[str, str], repeats: int, *, retry: bool
) -> Resumed:
    """`works` has each planned row's key and work, in order.

    Any other row moves to stale/, and comes back if a later command plans it again.
    """
    if not holds_earlier(folder, "run", CONTENTS):
        return Resumed(Run.create(folder, about, overwrite=False), 0)
    earlier = read_marker(folder, "run", FORMAT)
    if "regress" in earlier:
        raise InputError(f"{folder}: is one side of a regress, which cannot be resumed")
    if (folder / ARCHIVE).exists():
        raise InputError(f"{folder}: is a published run, which cannot be resumed")
    _require_room(folder, works, repeats)
    remove_drafts(folder)
    run, set_aside = Run(folder, earlier), 0
    for path in sorted(folder.glob("measurements/*.json")):
        stored = _readable(path)
        if stored is None or works.get(path.stem) != stored.work:
            _move(path, _stale_file(folder, path.stem, stored.work if stored else "damaged"))
            set_aside += 1
    for order, (key, work) in enumerate(works.items()):
        path, spare = folder / "measurements" / f"{key}.json", _stale_file(folder, key, work)
        if spare.exists() and not path.exists():
            _move(spare, path)
        if stored := _readable(path):
            _keep(run, stored, order, retry=retry)
    dates = {"started": earlier.get("started", about["started"]), "resumed": about["started"]}
    run.note(**about | dates)
    if set_aside:  # what was drawn from them is made again at the end
        remove(*(folder / name for name in ("curves", "figures", "report.md", "report.html")))
    run.write_summaries()
    return Resumed(run, set_aside)


def _require_room(folder: Path, works: Mapping[str, str], repeats: int) -> None:
    """Before anything is moved, so that a refusal leaves the run as it was."""
    files = [folder / "measurements" / f"{key}.json" for key in works]
    files += [_stale_file(folder, key, work) for key, work in works.items()]
    stored = filter(None, map(_readable, filter(Path.exists, files)))
    counts = [len(each.planned) for each in stored if each.work == works.get(each.identity["key"])]
    if (most := max(counts, default=0)) > repeats:
        raise InputError(f"{folder}: has {most} processes in a row; give --repeats {most} or more")


def _keep(run: Run, stored: Measurement, order: int, *, retry: bool) -> None:
    key = stored.identity["key"]
    outcomes = [each for each in stored.outcomes if not (retry and each.may_go_better)]
    if not outcomes:
        remove(run.folder / "measurements" / f"{key}.json")
        return
    kept = run.measurements[key] = Measurement(order, stored.identity, outcomes, stored.work)
    if (order, len(outcomes)) != (stored.order, len(stored.outcomes)):
        run.write(kept)


def _readable(path: Path) -> Measurement | None:
    with suppress(InputError):
        return read_measurement(path)
    return None


def _stale_file(folder: Path, key: str, work: str) -> Path:
    return folder / "stale" / f"{key}-{safe_name(work or 'early')}.json"


def _move(source: Path, target: Path) -> None:
    with writing(target):
        target.parent.mkdir(exist_ok=True)
        source.replace(target)
