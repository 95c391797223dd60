"""What the rows of a dosing table ask for: occasions, further doses and infusions."""

from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from odearena.model.arrays import Array, Indices, Mask
from odearena.readers.recording import Recording
from odearena.readers.table.roles import LAGS, STRUCK
from odearena.readers.table.steps import Kind

MOST_DOSES = 100_000  # of one event in one experiment, with the further ones
_DOSES = ("1", "4", "101")  # of EVID; the last is rxode2's older code for a bolus
_RESETS = ("3", "4")
_OTHERS = ("0", "2")


class Doses(NamedTuple):
    rows: Indices  # that give them
    times: Array
    is_further: Mask
    durations: Array  # 0 for a bolus


def is_dose(recording: Recording) -> Mask:
    """Tells for each row whether it is a dose. Only a dosing table has any."""
    if "EVID" in recording.roles:
        return np.isin(recording.roles["EVID"], _DOSES)
    return np.asarray(recording.role("AMT") != 0)


def check_columns(recording: Recording) -> None:
    """Refuses what the table asks for and cannot be applied."""
    if not recording.is_dosing:
        return
    role = recording.role
    refuse = recording.refuse
    dosed = is_dose(recording)
    if "EVID" in recording.roles:
        refuse(~np.isin(role("EVID"), _DOSES + _RESETS + _OTHERS), "EVID", "should be from 0 to 4")
    refuse(
        dosed & (role("SS") != 0),
        "SS",
        "doses at steady state are not supported; give the earlier doses by ADDL and II, from a "
        "time that is long enough before",
    )
    for name in LAGS:
        refuse(dosed & (role(name) != 0), name, "lags are not supported; add it to the dose's time")
    is_reset = _is_reset(recording)
    for name in STRUCK:
        refuse(
            is_reset & (role(name) != 0), name, "a reset is flagged as struck out; remove the row"
        )
    _require_days_in_times(recording)
    further = role("ADDL")
    refuse((further < 0) | (further % 1 != 0), "ADDL", "should be a whole number, from 0 on")
    refuse(dosed & (further > 0) & (role("II") <= 0), "ADDL", "needs an interval above 0 in II")
    for name in ("ADDL", "RATE", "DUR", "TINF"):
        refuse(~dosed & (role(name) != 0), name, "is not 0, but the row gives no dose")
    for name in ("DUR", "TINF"):
        refuse(role(name) < 0, name, "should be 0 or more")
    rate = role("RATE")
    given = _given_durations(recording)
    refuse(
        (rate < 0) & ((rate != -2) | (given == 0)),
        "RATE",
        "a rate or duration that the model gives is not supported; write the rate itself, or "
        "the duration in a column DUR",
    )
    refuse((rate > 0) & (role("AMT") < 0), "RATE", "needs an amount above 0")
    differs = np.abs(rate * given - role("AMT")) > 0.01 * np.abs(role("AMT"))
    refuse((rate > 0) & (given > 0) & differs, "RATE", "times the duration is not the amount")
    if "CMT" in recording.roles:
        is_off = np.char.startswith(role("CMT").astype(str), "-")
        refuse(is_off, "CMT", "turning a compartment off is not supported; write it as an event")
    if recording.time_unit is None:
        cause = "its unit of time is not known; give the times in a column, and [data] time_unit"
        for name in ("ADDL", "RATE", "DUR", "TINF"):
            refuse(role(name) != 0, name, cause)


def _is_reset(recording: Recording) -> Mask:
    return np.isin(recording.role("EVID").astype(str), _RESETS)


def _steps_back(recording: Recording) -> Mask:
    return np.diff(recording.times, prepend=-np.inf) < 0


def _require_days_in_times(recording: Recording) -> None:
    """NONMEM adds a column of days to the times, which then start again each day."""
    if "DATE" not in recording.roles:
        return
    labels = recording.roles["DATE"]
    days = pd.Series(labels).mask(labels == "").ffill().bfill().fillna("")
    is_another = days.to_numpy() != days.shift(fill_value=days[0]).to_numpy()
    is_of_day = recording.origin is not None and recording.origin.kind is Kind.UNDATED
    if is_of_day or (recording.origin is None and recording.times.max() <= 24):
        recording.refuse(
            is_another & (_steps_back(recording) | is_of_day) & ~_is_reset(recording),
            "DATE",
            "another day begins, and the times do not count the days; give the time since the "
            'start, as [columns] hours = "24*DAY + TIME" would',
        )


def _given_durations(recording: Recording) -> Array:
    return np.asarray(np.maximum(recording.role("DUR"), recording.role("TINF")))


def durations(recording: Recording) -> Array:
    """Gives the length of each row's infusion in the model's time, and 0 on any other row."""
    rate = recording.role("RATE")
    own = np.divide(recording.role("AMT"), rate, out=_given_durations(recording), where=rate > 0)
    return np.asarray(own * (recording.time_unit or 1))


def occasions(recording: Recording, carried: Collection[str]) -> list[Recording]:
    """The rows from each reset on. The columns that are `carried` keep their values across one."""
    is_reset = _is_reset(recording)
    starts = [0, *(np.flatnonzero(is_reset[1:]) + 1).tolist(), len(is_reset)]
    if not is_reset.any():
        return [recording]
    recording.refuse(
        _steps_back(recording) & ~is_reset,
        None,
        "the time goes back without a reset; in a table with resets, the rows must be in order",
    )
    columns = dict(recording.columns)
    for name in carried:
        latest = pd.Series(columns[name]).ffill().to_numpy()
        columns[name] = np.where(is_reset, latest, columns[name])
    whole = replace(recording, columns=columns)
    return [whole.take(np.arange(start, end)) for start, end in pairwise(starts)]


def expanded(recording: Recording, rows: Indices, end: float) -> Doses:
    """The doses of those rows, each with its ADDL further ones as far as the end."""
    times = recording.times[rows]
    interval = recording.role("II")[rows] * (recording.time_unit or 1)
    room = np.divide(end - times, interval, out=np.zeros(len(rows)), where=interval > 0)
    counts = 1 + np.minimum(recording.role("ADDL")[rows], np.ceil(np.maximum(room, 0)))
    if counts.max(initial=0) > 1:
        is_over = np.zeros(len(recording.times), bool)
        is_over[rows] = counts.cumsum() > MOST_DOSES
        recording.refuse(is_over, "ADDL", f"makes over {MOST_DOSES:,} doses, which is the limit")
    whole = counts.astype(np.intp)
    source = np.repeat(np.arange(len(rows)), whole)
    number = np.arange(len(source)) - (whole.cumsum() - whole)[source]
    due = times[source] + number * interval[source]
    return Doses(rows[source], due, number > 0, durations(recording)[rows[source]])
