"""The folder that holds a run. docs/results.md describes the format."""

import re
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import pandas as pd

from odearena.base.errors import InputError, one_line
from odearena.base.hardware import Place, hardware_name
from odearena.stats.ratios import Timing, introduce, over_the_fastest
from odearena.store.columns import COLUMNS, columns_of
from odearena.store.contents import ARCHIVE, CONTENTS, CURVE_KEYS, ROW_FILE
from odearena.store.folder import read_marker, safe_name
from odearena.store.formats import read_json, write_csv, write_json
from odearena.store.measurement import TIMED, Measurement, Outcome, disagreements
from odearena.store.variables import LOOP_FLAG, added_flags

FORMAT = 1
_PARAMS = ("problem", "backend", "device", "dtype", "tol", "batch")
_RATIO_OF = {"median_s": "ratio", "first_call_s": "first_call_ratio"}


@dataclass
class Run:
    folder: Path
    about: dict[str, Any]  # run.json
    measurements: dict[str, Measurement] = field(default_factory=dict)  # by key
    _rows: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    _timings: dict[str, dict[str, Timing]] = field(default_factory=dict, repr=False)
    _json_due: float = field(default=0.0, repr=False)

    @classmethod
    def create(cls, folder: Path, about: dict[str, Any]) -> "Run":
        run = cls(folder, {"format": FORMAT, **about})
        write_json(folder / "run.json", run.about)
        run.write_summaries()
        return run

    @classmethod
    def load(cls, folder: Path) -> "Run":
        run = cls(folder, read_marker(folder, "run", FORMAT))
        for measurement in sorted(_measurements_in(folder), key=lambda each: each.order):
            run.measurements[measurement.identity["key"]] = measurement
        return run

    @property
    def files(self) -> list[Path]:
        """Its files at the top of the folder, and those of its rows."""
        names = ("run.json", *CONTENTS["run"])
        return [*(self.folder / name for name in names), *row_files(self.folder)]

    def added_flags(self, rows: Iterable[Measurement] | None = None) -> list[str]:
        """What odearena set for the backends of those rows, or of all, that a program lacks."""
        found: list[str] = []
        for row in self.measurements.values() if rows is None else rows:
            for outcome in row.outcomes:
                # The first release stored only whether a row had the flag.
                implied = {"XLA_FLAGS": LOOP_FLAG} if outcome.values.get("loop_flag") else {}
                theirs = outcome.details.get("environment", implied)
                found += added_flags(self.about.get("environment", {}), theirs)
        return sorted(set(found), reverse=True)

    def note(self, **facts: Any) -> None:
        """Adds to run.json."""
        if self.about | facts != self.about:
            self.about |= facts
            write_json(self.folder / "run.json", self.about)

    def add(
        self, identity: dict[str, Any], outcome: Outcome, order: int | None = None, work: str = ""
    ) -> Measurement:
        """`order` is the row's place in the plan, if rows can come in another."""
        key, order = identity["key"], len(self.measurements) if order is None else order
        measurement = self.measurements.setdefault(key, Measurement(order, identity, work=work))
        self.note(imported=self.about.get("imported", {}) | outcome.details.pop("imported", {}))
        measurement.outcomes.append(outcome)
        self.write(measurement)
        self.write_summaries(with_json=time.monotonic() > self._json_due)
        return measurement

    def write(self, measurement: Measurement) -> None:
        key = measurement.identity["key"]
        write_json(self.folder / "measurements" / f"{key}.json", asdict(measurement))
        self._rows.pop(key, None)

    def place_of(self, outcome: Outcome) -> Place:
        """Early runs name only the one machine of all their rows."""
        if "host" in outcome.values:
            return Place(outcome.values["host"], outcome.values["hardware"])
        machine = self.about["machine"]
        hardware = hardware_name(machine.get("cpu_name"), machine.get("usable_cores"))
        return Place(str(machine.get("node")), hardware)

    def add_curves(self, curves: dict[str, Any]) -> None:
        write_json(self.curve_files()[curves["problem"]], curves)

    def curve_files(self) -> dict[str, Path]:
        """By problem, whether written or not. They are large, so only a figure reads them."""
        stems = {problem: safe_name(problem) for problem in self.about["problems"]}
        uses = Counter(stem.casefold() for stem in stems.values())
        return {
            problem: self.folder / "curves" / f"{stem}{f'-{k}' * (uses[stem.casefold()] > 1)}.json"
            for k, (problem, stem) in enumerate(stems.items(), 1)
        }

    def rows(self) -> list[dict[str, Any]]:
        """Copies, with every column, in the order of the plan."""
        self._refresh()
        in_order = sorted(self.measurements, key=lambda key: self.measurements[key].order)
        apart = disagreements(self.measurements.values())
        return [self._rows[key] | apart.get(key, {}) for key in in_order]

    def timings(self, key: str) -> dict[str, Timing]:
        self._refresh()
        return self._timings[key]

    def _refresh(self) -> None:
        """A new outcome changes its own row, and the ratios of those that it is ranked with."""
        if len(self._rows) == len(self.measurements):
            return
        changed = self.measurements.keys() - self._rows.keys()
        for key in changed:
            measurement = self.measurements[key]
            row = self.place_of(measurement.worst)._asdict() | measurement.row()
            self._rows[key] = {name: row.get(name) for name in COLUMNS}
            self._timings[key] = measurement.timings()
        problems = {self._rows[key]["problem"] for key in changed}
        keys = [key for key in self.measurements if self._rows[key]["problem"] in problems]
        rivals: dict[object, list[str]] = {}
        for key in keys:
            rivals.setdefault(self.measurements[key].question, []).append(key)
        for which, column in _RATIO_OF.items():
            timings = {
                key: self._timings[key][which] for key in keys if which in self._timings[key]
            }
            introduce(timings.values())
            for own in rivals.values():
                ok = [key for key in own if key in timings and self._rows[key]["status"] == "ok"]
                ratios = over_the_fastest([timings[key] for key in ok])
                for key, ratio in zip(ok, ratios, strict=True):
                    names = column, f"{column}_low", f"{column}_high"
                    self._rows[key].update(zip(names, ratio.values, strict=True))

    @property
    def planned_found(self) -> int:
        """How many of the planned measurements it holds."""
        return sum(len(each.planned) for each in self.measurements.values())

    def table(self) -> pd.DataFrame:
        rows = [{k: value for k, value in row.items() if value is not None} for row in self.rows()]
        return pd.DataFrame(rows, columns=[*COLUMNS]).astype(
            dict.fromkeys(columns_of("count"), "Int64")
        )

    def write_summaries(self, *, with_json: bool = True) -> None:
        write_csv(self.folder / "results.csv", self.table())
        if with_json:
            began = time.monotonic()
            document = benchmark_json(self.about, self.measurements.values(), self._rows)
            write_json(self.folder / "benchmark.json", document)
            # It holds every sample. Once that takes long, it is written for 1% of the time at most.
            took = time.monotonic() - began
            self._json_due = began + 100 * took * (took > 0.05)


def write_rows(path: Path, runs: Sequence[Run]) -> None:
    """Those of several runs, each with its run's name in a last column."""
    write_csv(path, pd.concat([run.table().assign(run=str(run.folder)) for run in runs]))


def read_curves(path: Path) -> dict[str, Any]:
    if not isinstance(curves := read_json(path), dict) or not curves.keys() >= CURVE_KEYS:
        raise InputError(f"{path}: is damaged: it does not hold a problem's curves")
    return curves


def row_files(folder: Path) -> list[Path]:
    """The files of a run's rows, without any that a user has put among them."""

    def is_row(path: Path) -> bool:
        with suppress(InputError):  # a damaged row must still be noticed, so its name is enough
            is_named_so = re.fullmatch(ROW_FILE, path.name)
            return bool(is_named_so) or read_measurement(path).identity["key"] == path.stem
        return False

    return sorted(filter(is_row, folder.glob("measurements/*.json")))


def _measurements_in(folder: Path) -> list[Measurement]:
    if not (file := folder / ARCHIVE).exists():
        return [read_measurement(path) for path in row_files(folder)]
    try:
        with zipfile.ZipFile(file) as archive:
            return [read_measurement(path) for path in zipfile.Path(archive).iterdir()]
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{file}: is cut short or damaged: {error}") from None


def read_measurement(path: Traversable) -> Measurement:
    entry = read_json(path)
    try:
        outcomes = [Outcome(**outcome) for outcome in entry["outcomes"]]
        measurement = Measurement(
            int(entry["order"]), entry["identity"], outcomes, entry.get("work", "")
        )
        for outcome in outcomes:
            if outcome.status in TIMED and not min(outcome.samples, default=0) > 0:
                raise ValueError("a measured row has no times")
        str(measurement.row_key), measurement.identity["key"], measurement.row()
        set(measurement.code)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path}: is not a whole measurement ({one_line(error)})") from None
    return measurement


def benchmark_json(
    about: dict[str, Any], measurements: Iterable[Measurement], rows: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    entries, unmeasured = [], []
    for measurement in measurements:
        if measurement.worst.status in TIMED:
            entries.append(entry := _entry(measurement))
            row = rows[measurement.identity["key"]]
            entry["extra_info"] |= {name: row[name] for name in row if "ratio" in name.split("_")}
        else:  # the format has no place for a benchmark without samples
            unmeasured.append(measurement.row())
    kinds = [[e["extra_info"].get(name) for name in ("hardware", "device_name")] for e in entries]
    if any(kind != kinds[0] for kind in kinds):  # pytest-benchmark ranks within a group
        for entry, kind in zip(entries, kinds, strict=True):
            entry["group"] = f"{', '.join(filter(None, kind))}: {entry.get('group')}"
    rest = {key: value for key, value in about.items() if key not in ("machine", "commit")}
    return {
        "machine_info": about["machine"],
        "commit_info": about["commit"],
        "benchmarks": entries,
        "datetime": about["started"],
        "version": about["versions"]["pytest-benchmark"],
        "odearena": rest | {"unmeasured": unmeasured},
    }


def _entry(measurement: Measurement) -> dict[str, Any]:
    from pytest_benchmark.stats import Stats  # which `check` and `list` can do without

    row, stats = measurement.row(), Stats()
    for sample in measurement.samples:
        stats.update(sample)
    by_process = [outcome.samples for outcome in measurement.alike]
    return {
        **measurement.worst.details["benchmark"],
        "params": {name: row[name] for name in _PARAMS},
        "extra_info": row | {"samples_by_process": by_process},
        "stats": stats.as_dict() | {"data": stats.data, "iterations": 1},
    }
