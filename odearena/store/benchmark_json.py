"""A run in pytest-benchmark's format, for `pytest-benchmark compare` and the tools built on it."""

from collections.abc import Iterable
from typing import Any

from pytest_benchmark.stats import Stats

from odearena.store.measurement import TIMED, Measurement

_PARAMS = ("problem", "backend", "device", "dtype", "tol", "batch")


def benchmark_json(about: dict[str, Any], measurements: Iterable[Measurement]) -> dict[str, Any]:
    entries, unmeasured = [], []
    for measurement in measurements:
        if measurement.worst.status in TIMED:
            entries.append(_entry(measurement))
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
    row = measurement.row()
    stats = Stats()
    for sample in measurement.samples:
        stats.update(sample)
    by_process = [outcome.samples for outcome in measurement.alike]
    return {
        **measurement.worst.details["benchmark"],
        "params": {name: row[name] for name in _PARAMS},
        "extra_info": row | {"samples_by_process": by_process},
        "stats": stats.as_dict() | {"data": stats.data, "iterations": 1},
    }
