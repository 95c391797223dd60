"""A clock that steps: at midnight, at the end of a counter, and into or out of summer time."""

from enum import Enum

import numpy as np
import pandas as pd

from odearena.model.arrays import Array
from odearena.readers.table.body import Body
from odearena.readers.table.dialect import Dialect

DAY = 86400
_HOUR = 3600
_CHANGING_MONTHS = (3, 4, 9, 10, 11)  # in which some country changes its clocks


class Kind(Enum):
    """What a column's times are, as a message says it."""

    UNDATED = "times without a date"
    LOCAL = "timestamps without a zone"
    ZONED = "timestamps with a zone"
    UNIX = "Unix times"


def _steps(body: Body, times: Array) -> Array:
    """Gives the time since the experiment's previous row, and 0 on its first."""
    return np.asarray(
        pd.Series(times).groupby(body.groups, sort=False).diff().fillna(0), dtype=float
    )


def unwrapped(body: Body, times: Array, period: float) -> Array:
    """A clock that goes back by over half of its round has begun another."""
    wraps = pd.Series(_steps(body, times) < -period / 2)
    return np.asarray(times + period * wraps.groupby(body.groups, sort=False).cumsum().to_numpy())


def past_midnight(body: Body, name: str, seconds: Array, period: int, dialect: Dialect) -> Array:
    """Times without a date carry on past midnight, or the hour, if their rows follow as before."""
    if dialect.wrap:
        return unwrapped(body, seconds, dialect.wrap)
    wraps = _steps(body, seconds) < -period / 2
    if dialect.sort or np.ptp(seconds) >= period or not wraps.any():
        return seconds
    carried = unwrapped(body, seconds, period)
    steps = _steps(body, carried)
    longest = max(period / 24, 1.5 * steps[~wraps].max())
    row = int(wraps.argmax())
    what = "midnight" if period == DAY else "the hour"
    if steps[wraps].max() > longest or steps.max() > period / 2:
        advice = f"say which with [data] wrap = {period}, or with sort = true"
        raise body.error(name, row, f"may come after {what}, or be out of order; {advice}")
    body.applied.append(f"the times pass {what} on line {body.lines[row]}")
    return carried


def in_zone(body: Body, name: str, whole: Array, fractions: Array, zone: str | None) -> Array:
    """Local times in whole seconds, as UTC. Without a zone, they must show no change of clocks."""
    stamps = pd.Series(whole.astype("datetime64[s]"))
    if zone is None:
        _require_no_change(body, name, stamps, _steps(body, whole + fractions))
        return whole
    exact = stamps + pd.to_timedelta(fractions, unit="s")
    universal = np.empty(len(whole))
    for _, own in exact.groupby(body.groups, sort=False):
        # In an hour that comes twice, the order of the rows tells which is meant. Rows at one
        # time are taken together, unless they are the two ends of that hour.
        is_new = (own.diff() != pd.Timedelta(0)) | (own.diff().median() >= pd.Timedelta(hours=1))
        try:
            zoned = own[is_new].dt.tz_localize(zone, ambiguous="infer").reindex(own.index).ffill()
        except Exception:  # whose type depends on the release of pandas
            odd = own.dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT").isna()
            cause = f"is skipped or repeated in {zone}, and the rows do not show what is meant"
            raise body.error(name, int(odd.idxmax()), f"{cause}; add the offsets") from None
        universal[own.index] = zoned.dt.tz_convert(None).to_numpy("datetime64[s]").astype(np.int64)
    return universal


def _require_no_change(
    body: Body, name: str, stamps: "pd.Series[pd.Timestamp]", steps: Array
) -> None:
    """Clocks change early on a Sunday, and a regular log then has a step that is an hour off."""
    forward = steps[steps > 0]
    if len(forward) < 3 or (usual := float(np.median(forward))) > 3 * _HOUR:
        return
    is_an_hour_off = np.abs(np.abs(steps - usual) - _HOUR) < min(usual, _HOUR) / 2
    is_early_sunday = (stamps.dt.day_of_week == 6) & stamps.dt.hour.between(
        1, max(4, 3 + usual / _HOUR)
    )
    follows = pd.Series(body.groups).duplicated()
    changes = is_an_hour_off & is_early_sunday & follows & stamps.dt.month.isin(_CHANGING_MONTHS)
    if changes.any():
        advice = 'name the zone, as in [data] time_zone = "Europe/Paris", or "UTC" if it has none'
        raise body.error(name, int(changes.argmax()), f"may follow a change of clocks; {advice}")
