"""Opens a stored run to go on with it, so that it holds only rows of the work now planned."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from odearena.errors import InputError
from odearena.files import remove_drafts, writing
from odearena.store.folder import holds_earlier, read_marker, remove, safe_name
from odearena.store.measurement import Measurement
from odearena.store.run import CONTENTS, FORMAT, Run, read_measurement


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
    counts = [len(each.outcomes) for each in stored if each.work == works.get(each.identity["key"])]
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
