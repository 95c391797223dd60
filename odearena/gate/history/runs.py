"""A history of stored runs, which took no turns with each other."""

import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from odearena.base.errors import InputError
from odearena.gate.definitions import timed_as
from odearena.gate.differences import Difference, commit_of, differences, machine_of
from odearena.gate.history.timeline import History, Point, Series, Step
from odearena.gate.judge import (
    LEVEL,
    RISK,
    Judge,
    by_row_key,
    predecessors,
    time_verdict,
    values_of,
)
from odearena.gate.rules import CHECKS, Check, Rules
from odearena.gate.verdict import Finding
from odearena.stats import noise
from odearena.store.measurement import MEASURED, Measurement, RowKey
from odearena.store.opening import load_whole
from odearena.store.run import Run


def from_runs(runs: Sequence[Run], source: Path, rules: Rules) -> History:
    rows: dict[RowKey, dict[int, Measurement]] = {}
    for number, run in enumerate(runs):
        for row_key, measurement in by_row_key(run).items():
            rows.setdefault(row_key, {})[number] = measurement
    judges: dict[tuple[int, int], Judge] = {}
    changes: dict[tuple[int, int], list[Difference]] = {}
    steps, before = [], [predecessors(by_row_key(run)) for run in runs]
    for row_key, series in rows.items():
        found = list(_time_steps(runs, before, series, rules, RISK / (2 * len(rows))))
        for pair in pairwise(series):
            if pair not in judges:
                judges[pair] = Judge(runs[pair[0]], runs[pair[1]], Rules(rules.thresholds))
            found += [
                (pair, each)
                for each in judges[pair].row(row_key).notable
                if each.interval is None and each.verdict in ("regressed", "improved")
            ]
        for pair, finding in found:
            if pair not in changes:
                changes[pair] = differences(runs[pair[0]], runs[pair[1]])
            steps.append(Step(*pair, row_key, finding, changes[pair]))
    points = [
        Point(
            started(run),
            commit_of(run),
            "",
            os.path.relpath(run.folder, source),
            str(run.about["machine"].get("cpu_name") or ""),
            differences(runs[number - 1], run) if number else [],
        )
        for number, run in enumerate(runs)
    ]
    return History(points, {row_key: _series(each) for row_key, each in rows.items()}, steps)


def _series(measurements: dict[int, Measurement]) -> Series:
    series = Series({number: each.worst.status for number, each in measurements.items()})
    for number, each in measurements.items():
        for check in CHECKS.values():
            if (value := level(check, each)) is not None:
                series.values.setdefault(check.name, {})[number] = value
    return series


def started(run: Run) -> datetime:
    try:
        return datetime.fromisoformat(run.about["started"]).astimezone(UTC)
    except ValueError:
        raise InputError(f"{run.folder / 'run.json'}: is damaged: it has no start time") from None


def level(check: Check, measurement: Measurement) -> float | None:
    """A row's one value for a run."""
    values = values_of(check, measurement) if measurement.worst.status in MEASURED else []
    return float(np.median(values)) if values else None


def read_runs(folder: Path) -> tuple[list[Run], list[str]]:
    """By their start; and why any other was skipped."""
    runs, skipped = [], []
    for marker in sorted(folder.rglob("run.json")):
        if marker.parent.parent.parent.name == "comparisons":  # of a track or a bisect
            continue
        try:
            started(run := load_whole(marker.parent))
        except InputError as error:
            skipped.append(str(error))
            continue
        if (run.about.get("regress") or {}).get("side") != "base":  # that is an older version
            runs.append(run)
    return sorted(runs, key=started), skipped


def _time_steps(
    runs: Sequence[Run],
    before: Sequence[dict[RowKey, tuple[RowKey, ...]]],
    series: dict[int, Measurement],
    rules: Rules,
    risk: float,
) -> Iterator[tuple[tuple[int, int], Finding]]:
    """A time is followed by machine and definition, and a first call only while it stays first."""
    row_key = next(iter(series.values())).row_key

    def context(number: int, check: Check) -> str:
        earlier = before[number][row_key] if check.name == "cold" else None
        row = series[number]
        return repr((machine_of(runs[number], row), earlier, timed_as(row)))

    for check in (CHECKS["warm"], CHECKS["cold"]):
        known = sorted((context(k, check), k) for k in series if level(check, series[k]))
        for _, alike in groupby(known, key=lambda each: each[0]):
            numbers = [number for _, number in alike]
            values = [values_of(check, series[number]) for number in numbers]
            limit = rules.time_limit(check, row_key, float(np.median(values[0])))
            for at, finding in _splits(check, values, limit, risk):
                yield (numbers[at - 1], numbers[at]), finding


def _splits(
    check: Check, values: list[list[float]], limit: float, risk: float
) -> Iterator[tuple[int, Finding]]:
    """Merges the two neighbouring stretches that differ least, until all that are left differ.

    So many runs at one level show a step that no two single runs could.
    """
    stretches = [(at, list(each)) for at, each in enumerate(values)]
    risk /= max(len(values) - 1, 1)  # the step could have been anywhere

    def weigh(k: int) -> tuple[bool, float, noise.Estimate]:
        estimate = noise.unpaired(*(noise.LogTimes.of(stretches[n][1]) for n in (k, k + 1)))
        real = time_verdict(estimate, limit, risk) in ("regressed", "improved")
        return real, -estimate.p_value, estimate

    gaps = [weigh(k) for k in range(len(stretches) - 1)]
    while gaps and not gaps[k := min(range(len(gaps)), key=lambda k: gaps[k][:2])][0]:
        stretches[k][1].extend(stretches.pop(k + 1)[1])
        del gaps[k]
        for near in {k - 1, k} & set(range(len(gaps))):
            gaps[near] = weigh(near)
    for ((_, before), (at, after)), (*_, estimate) in zip(pairwise(stretches), gaps, strict=True):
        shown = check.show(float(np.median(before))), check.show(float(np.median(after)))
        verdict = time_verdict(estimate, limit, risk)
        yield at, Finding(check.name, verdict, *shown, estimate.ratio, estimate.interval(LEVEL))
