"""Makes a history of stored runs, which took no turns with each other."""

import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from odearena.base.errors import InputError
from odearena.gate.definitions import timed_as
from odearena.gate.differences import Difference, commit_of, differences, machine_of
from odearena.gate.history.timeline import Change, History, Series, Snapshot
from odearena.gate.judge import RISK, Judge
from odearena.gate.rules import CHECKS, Check, Rules
from odearena.gate.values import by_row_key, predecessors, process_values
from odearena.gate.verdict import LEVEL, Finding, time_verdict
from odearena.stats.noise import LogTimes, RatioEstimate, unpaired
from odearena.store.measurement import MEASURED, Measurement, RowKey
from odearena.store.opening import load_whole
from odearena.store.run import Run

_CHANGED = ("regressed", "improved")


class _Plateau(NamedTuple):
    """Consecutive runs whose times do not differ."""

    start: int  # the place of its first run
    times: list[float]  # one for each process of those runs


class _Gap(NamedTuple):
    """The difference between two neighbouring plateaus."""

    estimate: RatioEstimate
    is_step: bool


def read_runs(folder: Path) -> tuple[list[Run], list[str]]:
    """The runs at any depth in order of their start, and the cause for each that was skipped."""
    runs = []
    skipped = []
    for marker in sorted(folder.rglob("run.json")):
        if marker.parent.parent.parent.name == "comparisons":  # a side of a track or a bisect
            continue
        try:
            run = load_whole(marker.parent)
            _start_time(run)
        except InputError as error:
            skipped.append(str(error))
            continue
        # The base of a regress is an earlier version than its date says.
        side = (run.about.get("regress") or {}).get("side")
        if side != "base":
            runs.append(run)
    return sorted(runs, key=_start_time), skipped


def from_runs(runs: Sequence[Run], source: Path, rules: Rules) -> History:
    """The history of runs that are in order of time, and lie under the folder `source`."""

    @cache
    def judge(since: int, at: int) -> Judge:
        return Judge(runs[since], runs[at], Rules(rules.thresholds))  # which accepts no change

    @cache
    def changed(since: int, at: int) -> list[Difference]:
        return differences(runs[since], runs[at])

    history = History()
    rows: dict[RowKey, dict[int, Measurement]] = {}
    for number, run in enumerate(runs):
        since_last = changed(number - 1, number) if number else []
        history.snapshots.append(_snapshot(run, source, since_last))
        for row_key, row in by_row_key(run).items():
            rows.setdefault(row_key, {})[number] = row

    all_predecessors = [predecessors(by_row_key(run)) for run in runs]
    for row_key, by_run in rows.items():
        history.rows[row_key] = _series(by_run)
        risk = RISK / (2 * len(rows))  # each row has two times
        steps = list(_time_steps(runs, all_predecessors, by_run, rules, risk))
        for since, at in pairwise(by_run):
            for finding in judge(since, at).row(row_key).notable:
                is_time = finding.interval is not None
                if not is_time and finding.verdict in _CHANGED:
                    steps.append((since, at, finding))
        for since, at, finding in steps:
            history.steps.append(Change(since, at, row_key, finding, changed(since, at)))
    return history


def _start_time(run: Run) -> datetime:
    try:
        return datetime.fromisoformat(run.about["started"]).astimezone(UTC)
    except ValueError:
        raise InputError(f"{run.folder / 'run.json'}: is damaged: it has no start time") from None


def _snapshot(run: Run, source: Path, changed: list[Difference]) -> Snapshot:
    return Snapshot(
        date=_start_time(run),
        commit=commit_of(run),
        subject="",
        folder=os.path.relpath(run.folder, source),
        machine=str(run.about["machine"].get("cpu_name") or ""),
        changed=changed,
    )


def _series(by_run: dict[int, Measurement]) -> Series:
    series = Series()
    for number, row in by_run.items():
        series.status[number] = row.worst.status
        for check in CHECKS.values():
            value = _median_value(check, row)
            if value is not None:
                series.values.setdefault(check.name, {})[number] = value
    return series


def _median_value(check: Check, row: Measurement) -> float | None:
    """The median of the check's value over the row's processes, if it was measured."""
    if row.worst.status not in MEASURED:
        return None
    values = process_values(check, row)
    return float(np.median(values)) if values else None


def _time_steps(
    runs: Sequence[Run],
    all_predecessors: Sequence[dict[RowKey, tuple[RowKey, ...]]],
    by_run: dict[int, Measurement],
    rules: Rules,
    risk: float,
) -> Iterator[tuple[int, int, Finding]]:
    """The steps in one row's times, each with the numbers of the runs before and after it.

    Times are compared only among runs that had the same machine and timed the row alike. For a
    first call, the same rows must also have come before it in its process.
    """
    row_key = next(iter(by_run.values())).row_key
    for check in (CHECKS["warm"], CHECKS["cold"]):
        comparable: dict[object, list[int]] = {}
        for number, row in by_run.items():
            if _median_value(check, row):
                came_before = all_predecessors[number][row_key] if check.name == "cold" else None
                conditions = machine_of(runs[number], row), came_before, timed_as(row)
                comparable.setdefault(conditions, []).append(number)
        for numbers in comparable.values():
            times = [process_values(check, by_run[number]) for number in numbers]
            limit = rules.time_limit(check, row_key, float(np.median(times[0])))
            for place, finding in _steps_between_plateaus(check, times, limit, risk):
                yield numbers[place - 1], numbers[place], finding


def _steps_between_plateaus(
    check: Check, times: list[list[float]], limit: float, risk: float
) -> Iterator[tuple[int, Finding]]:
    """Each step in a series of runs' times, with the place of the first run after it.

    Every run starts as a plateau of its own. The two neighbours that differ least are merged, until
    all that are left differ. In this way many runs show a step that no two single runs could.
    """
    plateaus = [_Plateau(place, list(of_run)) for place, of_run in enumerate(times)]
    risk /= max(len(times) - 1, 1)  # the step could have been anywhere

    def gap_after(k: int) -> _Gap:
        estimate = unpaired(LogTimes.of(plateaus[k].times), LogTimes.of(plateaus[k + 1].times))
        return _Gap(estimate, time_verdict(estimate, limit, risk) in _CHANGED)

    gaps = [gap_after(k) for k in range(len(plateaus) - 1)]
    while mergeable := [k for k, gap in enumerate(gaps) if not gap.is_step]:
        weakest = max(mergeable, key=lambda k: gaps[k].estimate.p_value)
        plateaus[weakest].times.extend(plateaus.pop(weakest + 1).times)
        del gaps[weakest]
        for neighbour in (weakest - 1, weakest):
            if 0 <= neighbour < len(gaps):
                gaps[neighbour] = gap_after(neighbour)

    for (before, after), (estimate, _) in zip(pairwise(plateaus), gaps, strict=True):
        finding = Finding(
            check.name,
            time_verdict(estimate, limit, risk),
            check.show(float(np.median(before.times))),
            check.show(float(np.median(after.times))),
            estimate.ratio,
            estimate.interval(LEVEL),
        )
        yield after.start, finding
