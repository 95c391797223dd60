"""Takes stock of a stored run that is to go on: which of its rows still count."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from odearena.base.errors import InputError
from odearena.base.files import before_writing, remove_own, writing
from odearena.store.contents import ARCHIVE, REPORT, STALE_FILE
from odearena.store.folder import read_marker
from odearena.store.imports import StillCurrent
from odearena.store.measurement import Measurement
from odearena.store.output import Output
from odearena.store.provenance import digest
from odearena.store.run import FORMAT, Run, read_measurement, row_files


class Resumed(NamedTuple):
    run: Run
    set_aside: int  # rows that are not of this work


def resumed(
    output: Output,
    about: dict[str, Any],
    works: Mapping[str, str],
    still_current: StillCurrent,
    repeats: int,
    *,
    retry: bool,
    is_race: bool = False,
) -> Resumed:
    """`works` has each planned row's key and work, in order.

    A row counts if it is of that work, and all that its workers imported is unchanged. Any other
    moves to stale/, and comes back if it counts for a later command. Only a race takes a dropped
    row as done.
    """
    folder = output.folder
    if not output.has_earlier:
        return Resumed(Run.create(folder, about), 0)
    earlier = read_marker(folder, "run", FORMAT)
    if "regress" in earlier:
        raise InputError(f"{folder}: is one side of a regress, which cannot be resumed")
    if (folder / ARCHIVE).exists():
        raise InputError(f"{folder}: is a published run, which cannot be resumed")
    in_use = row_files(folder)
    spare = [path for path in folder.glob("stale/*") if re.fullmatch(STALE_FILE, path.name)]
    stored = {path: _readable(path) for path in [*sorted(spare), *in_use]}
    counting = _counting(stored, works, still_current)
    # This comes before anything is moved, so that a refusal leaves the run as it was.
    if (most := max((len(row.planned) for _, row in counting.values()), default=0)) > repeats:
        raise InputError(f"{folder}: has {most} processes in a row; give --repeats {most} or more")

    outdated = set(in_use) - {path for path, _ in counting.values()}
    for path in outdated:
        row = stored[path]
        version = digest(row.work, sorted(row.code)) if row else "damaged"
        _move(path, folder / "stale" / f"{path.stem}-{version}.json")
    run = Run(folder, earlier)
    for order, key in enumerate(works):
        if key in counting:
            path, row = counting[key]
            _move(path, folder / "measurements" / f"{key}.json")
            _keep(run, row, order, retry=retry, is_race=is_race)
    dates = {"started": earlier.get("started", about["started"]), "resumed": about["started"]}
    run.note(**about | dates)
    if outdated:  # what was drawn from them is made again at the end
        output.remove("curves", *REPORT)
    run.write_summaries()
    return Resumed(run, len(outdated))


def _counting(
    stored: Mapping[Path, Measurement | None], works: Mapping[str, str], still_current: StillCurrent
) -> dict[str, tuple[Path, Measurement]]:
    """The rows that count, by their keys. Of several with one key, the last is taken."""
    rows = {
        path: row
        for path, row in stored.items()
        if row and works.get(row.identity["key"]) == row.work
    }
    current = still_current({each for row in rows.values() for each in row.code})
    return {row.identity["key"]: (path, row) for path, row in rows.items() if row.code <= current}


def _keep(run: Run, stored: Measurement, order: int, *, retry: bool, is_race: bool) -> None:
    key = stored.identity["key"]
    outcomes = [each for each in stored.outcomes if not (retry and each.may_go_better)]
    outcomes = [each for each in outcomes if is_race or each.status != "dropped"]
    if not outcomes:
        remove_own([run.folder / "measurements" / f"{key}.json"])
        return
    kept = run.measurements[key] = Measurement(order, stored.identity, outcomes, stored.work)
    if (order, len(outcomes)) != (stored.order, len(stored.outcomes)):
        run.write(kept)


def _readable(path: Path) -> Measurement | None:
    with suppress(InputError):
        return read_measurement(path)
    return None


def _move(source: Path, target: Path) -> None:
    if source == target:
        return
    with writing(target):
        before_writing(target)
        target.parent.mkdir(exist_ok=True)
        source.replace(target)
