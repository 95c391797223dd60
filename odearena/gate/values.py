"""Reads from stored rows the values that the gate's checks compare."""

import numpy as np

from odearena.gate.rules import TOLERANCES, Check
from odearena.store.measurement import MEASURED, Measurement, Outcome, RowKey
from odearena.store.run import Run


def by_row_key(run: Run) -> dict[RowKey, Measurement]:
    """The run's planned rows."""
    return {row.row_key: row for row in run.measurements.values() if row.planned}


def process_values(check: Check, row: Measurement) -> list[float]:
    """The check's value in each of the row's processes that has one."""
    outcomes = [outcome for outcome in row.outcomes if outcome.status in MEASURED]
    if check.group == "time":
        return [float(np.median(samples)) for samples in time_samples(check, outcomes)]
    if check in TOLERANCES:
        # Only a script's own call can change them and stay the same row. Fixed steps have none.
        has_own = not row.row_key.tol and row.identity.get("atol") is not None
        return [row.identity[check.column]] * len(outcomes) if has_own else []
    values = (outcome.values.get(check.column) for outcome in outcomes)
    return [value for value in values if isinstance(value, int | float)]


def row_value(check: Check, values: list[float]) -> float:
    """The one value that stands for those of all a row's processes."""
    if check.group == "time":
        return float(np.median(values))
    if check.group == "memory":
        return min(values)  # noise only ever adds memory
    return max(values)  # a row gets the error and the count of its worst process


def time_samples(check: Check, outcomes: list[Outcome]) -> list[list[float]]:
    """Gives each process's warm rounds, or its first call if that was made from cold."""
    if check.name == "warm":
        return [outcome.samples for outcome in outcomes]
    return [
        [outcome.first_call_s]
        for outcome in outcomes
        if outcome.first_call_s and outcome.values.get("cold", True)
    ]


def reference_error(row: Measurement) -> float:
    return float(row.worst.values.get("error_floor") or 0)


def target_error(row: Measurement) -> float:
    """The error for which the row was tuned, or 0. Below it, the size of its error is chance."""
    return float(row.worst.values.get("target_error") or 0)


def predecessors(rows: dict[RowKey, Measurement]) -> dict[RowKey, tuple[RowKey, ...]]:
    """Maps each row to the rows that its process measured before it.

    What a process has already done decides a row's first call and its peak memory.
    """
    before_row: dict[RowKey, tuple[RowKey, ...]] = {}
    done_in_process: dict[tuple[object, ...], tuple[RowKey, ...]] = {}
    for row_key in rows:
        before_row[row_key] = done_in_process.get(row_key.process, ())
        done_in_process[row_key.process] = (*before_row[row_key], row_key)
    return before_row
