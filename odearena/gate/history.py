"""Each measure over a series of runs, and the runs at which it stepped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from odearena import noise
from odearena.errors import InputError
from odearena.gate.definitions import timed_as
from odearena.gate.differences import Difference, differences, machine_of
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
from odearena.store.measurement import MEASURED, Measurement, RowKey
from odearena.store.opening import load_whole
from odearena.store.run import Run


class Step(NamedTuple):
    run: int  # the first with the new value
    row_key: RowKey
    finding: Finding
    changed: list[Difference]  # since the row's run before


@dataclass(frozen=True)
class History:
    runs: list[Run]  # by their start
    rows: dict[RowKey, dict[int, Measurement]]  # by the number of the run
    steps: list[Step]
    skipped: list[str]


def read_history(folder: Path, rules: Rules) -> History:
    runs, skipped = _read_runs(folder)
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
            steps.append(Step(pair[1], row_key, finding, changes[pair]))
    return History(runs, rows, sorted(steps, key=lambda step: step.run), skipped)


def started(run: Run) -> datetime:
    try:
        return datetime.fromisoformat(run.about["started"]).astimezone(UTC)
    except ValueError:
        raise InputError(f"{run.folder / 'run.json'}: is damaged: it has no start time") from None


def level(check: Check, measurement: Measurement) -> float | None:
    """A row's one value for a run."""
    values = values_of(check, measurement) if measurement.worst.status in MEASURED else []
    return float(np.median(values)) if values else None


def _read_runs(folder: Path) -> tuple[list[Run], list[str]]:
    if not folder.is_dir():
        raise InputError(f"{folder}: there is no such folder")
    runs, skipped = [], []
    for marker in sorted(folder.rglob("run.json")):
        try:
            started(run := load_whole(marker.parent))
        except InputError as error:
            skipped.append(str(error))
            continue
        if (run.about.get("regress") or {}).get("side") != "base":  # that is an older version
            runs.append(run)
    if not runs:
        raise InputError("; ".join([f"{folder}: holds no run that can be read", *skipped[:1]]))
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
            limit = max(rules.limit(check, row_key), 1 + check.slack / np.median(values[0]))
            for at, finding in _splits(check, values, float(limit), risk):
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
        estimate = noise.unpaired(stretches[k][1], stretches[k + 1][1])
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
