"""The folder that holds a run. docs/results.md describes the format."""

import json
import math
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from odearena.errors import InputError
from odearena.files import write_atomically
from odearena.results.benchmark_json import benchmark_json
from odearena.results.measurement import Measurement, Outcome

FORMAT = 1
COLUMNS = [
    *("problem", "backend", "measure", "device", "dtype", "tol", "batch", "status", "reason"),
    *("median_s", "first_call_s", "solution_error", "gradient_error", "recovery_error"),
    *("optimum_gap", "loss_error", "error_floor", "iqr_s", "process_spread", "rounds", "processes"),
    *("loss", "evaluations", "iterations", "optimizer", "device_name", "loop_flag", "atol"),
    *("max_steps", "problem_digest", "key"),
]
_COUNTS = ("batch", "rounds", "processes", "evaluations", "iterations", "max_steps")
_FILES = ("run.json", "results.csv", "benchmark.json", "report.md")
_FOLDERS = ("measurements", "curves", "figures", "logs")


@dataclass
class Run:
    folder: Path
    about: dict[str, Any]  # run.json
    measurements: dict[str, Measurement] = field(default_factory=dict)  # by key
    curves: dict[str, dict[str, Any]] = field(default_factory=dict)  # by problem

    @classmethod
    def create(cls, folder: Path, about: dict[str, Any], *, overwrite: bool) -> "Run":
        run = cls(folder, {"format": FORMAT, **about})
        try:
            _make_room(folder, overwrite=overwrite)
            (folder / "logs").mkdir(parents=True)
            _write_json(folder / "run.json", run.about)
        except OSError as error:
            raise InputError(f"{folder}: cannot hold the run: {error.strerror}") from None
        run._write_summaries()
        return run

    @classmethod
    def load(cls, folder: Path) -> "Run":
        run = cls(folder, _read_json(folder / "run.json"))
        if run.about.get("format") != FORMAT:
            found = run.about.get("format")
            raise InputError(f"{folder}: has format {found}, and this odearena reads {FORMAT}")
        stored = [_read_json(path) for path in folder.glob("measurements/*.json")]
        for entry in sorted(stored, key=lambda entry: entry["order"]):
            outcomes = [Outcome(**outcome) for outcome in entry["outcomes"]]
            measurement = Measurement(entry["order"], entry["identity"], outcomes)
            run.measurements[measurement.identity["key"]] = measurement
        for path in sorted(folder.glob("curves/*.json")):
            curves = _read_json(path)
            run.curves[curves["problem"]] = curves
        return run

    def add(self, identity: dict[str, Any], outcome: Outcome) -> Measurement:
        key = identity["key"]
        measurement = self.measurements.setdefault(
            key, Measurement(len(self.measurements), identity)
        )
        measurement.outcomes.append(outcome)
        _write_json(self.folder / "measurements" / f"{key}.json", asdict(measurement))
        self._write_summaries()
        return measurement

    def add_curves(self, curves: dict[str, Any]) -> None:
        _write_json(self.folder / "curves" / f"{self.stem(curves['problem'])}.json", curves)
        self.curves[curves["problem"]] = curves

    def stem(self, problem: str) -> str:
        """A name for the problem's files, safe on any system and unlike the other problems'."""
        names = list(self.about["problems"])
        stems = [safe_name(name).casefold() for name in names]
        stem = safe_name(problem)
        return stem if stems.count(stem.casefold()) == 1 else f"{stem}-{names.index(problem) + 1}"

    def table(self) -> pd.DataFrame:
        rows = [measurement.row() for measurement in self.measurements.values()]
        return pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(_COUNTS, "Int64"))

    def _write_summaries(self) -> None:
        table = self.table()
        for column in ("problem", "backend", "reason"):
            table[column] = table[column].map(_not_a_formula)
        write_atomically(self.folder / "results.csv", table.to_csv(index=False))
        document = benchmark_json(self.about, self.measurements.values())
        _write_json(self.folder / "benchmark.json", document)


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9+=-]+", "_", text).strip("_=+-")[:80] or "_"


def strict_json(value: Any) -> Any:
    """With null for NaN and infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: strict_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _not_a_formula(text: str) -> str:
    """A spreadsheet would run a cell that starts like this."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _make_room(folder: Path, *, overwrite: bool) -> None:
    taken = [name for name in (*_FILES, *_FOLDERS) if (folder / name).exists()]
    if not taken:
        return
    try:
        is_run = "odearena" in _read_json(folder / "run.json")["versions"]
    except (InputError, KeyError, TypeError):
        is_run = False
    if not is_run:
        raise InputError(f"{folder}: has a {taken[0]!r} that is no run's; choose another --out")
    if not overwrite:
        raise InputError(
            f"{folder}: holds an earlier run; choose another --out, or add --overwrite"
        )
    for name in reversed(taken):
        (shutil.rmtree if name in _FOLDERS else Path.unlink)(folder / name)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(strict_json(content), allow_nan=False) + "\n")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as part of a run: {error}") from None
