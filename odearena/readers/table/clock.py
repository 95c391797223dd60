"""The time column as seconds: from timestamps, times of day, Unix times, or another unit."""

import re
import warnings
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from odearena.model.arrays import Array
from odearena.readers.table.body import Body
from odearena.readers.table.dialect import SECONDS, Dialect
from odearena.readers.table.sheet import duration_text
from odearena.readers.table.steps import DAY, Kind, in_zone, past_midnight, unwrapped

_SHORT_DATE = r"^(\d{1,2})[./-] ?(\d{1,2})[./-] ?(\d{4}|\d\d)(?!\d|:)"
DATE = re.compile(
    rf"{_SHORT_DATE}|^\d{{4}}[./-]\d\d?[./-]\d|\d.*[A-Za-z]{{3}}.*\d\d|[A-Za-z]{{3}}.*\d{{4}}"
)
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_ONLY_A_DATE = re.compile(
    rf"(?:{_SHORT_DATE}|\d{{4}}[./-]\d\d?[./-]\d\d?|(?:\d\d?[ .-]+)?{_MONTH}\w*[ .,-]+[\d ,]*\d\d)"
    r"(?: 00:00:00)?"
)
TIME_OF_DAY = re.compile(r"(\d+):(\d\d)(?::(\d\d))?([.,]\d+)? ?([AaPp][Mm])?")
_FRACTION = r"(?<=\d:\d\d:\d\d)[.,](\d+)"
_ZONE_NAME = r" ([A-Z]{2,4}T)$"
_ZONE = r"\d:\d\d.*(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-5]\d){0,3}")
_UNIX_UNITS = {9: "s", 12: "ms", 15: "us", 18: "ns"}  # by the power of ten, from 2001 to 2286
_SETTLE = '[data] time_format, as in "%d/%m/%Y %H:%M:%S"'


class Origin(NamedTuple):
    """The first time, from which the others are counted."""

    seconds: Decimal  # since 1970, or since midnight
    kind: Kind


class Clock(NamedTuple):
    seconds: Array
    origin: Origin | None


def holds_timestamps(texts: list[str], dialect: Dialect) -> bool:
    other = re.fullmatch(r"\d{4}-\d\d|\d+ days? .*", texts[0])
    return bool(
        dialect.time_format or DATE.search(texts[0]) or TIME_OF_DAY.match(texts[0]) or other
    )


def is_date(text: str) -> bool:
    return bool(_ONLY_A_DATE.fullmatch(text))


def join_dates(body: Body, name: str, dates: list[str], dialect: Dialect) -> Dialect:
    """Makes timestamps of the times, and gives their dialect. An empty date is the one above."""
    form = dialect.time_format
    if form and not re.search("%[dj]", form):  # it is of the time alone
        whole, fractions = _by_format(body, name, pd.Series(body.texts[name], dtype=object), form)
        stamps = pd.to_datetime(whole % DAY + fractions, unit="s").round("us")
        body.texts[name], form = list(stamps.strftime("%H:%M:%S.%f")), None
    day = ""
    for row, text in enumerate(body.texts[name]):
        day = dates[row].removesuffix(" 00:00:00") or day
        body.texts[name][row] = f"{day} {text}"
    return replace(dialect, time_format=form)


def from_numbers(body: Body, name: str, values: Array, dialect: Dialect) -> Clock:
    if dialect.unix_time is None and all(map(_COMPACT_DATE.fullmatch, body.texts[name])):
        advice = 'say which with [data] time_format, as in "%Y%m%d", or with unix_time = false'
        raise body.error(name, 0, f"could be a date or a number; {advice}")
    if dialect.wrap:
        values = unwrapped(body, values, dialect.wrap)
    first = float(values.min())
    unix_unit = _UNIX_UNITS.get(int(np.log10(first))) if first > 0 else None
    is_unix = dialect.unix_time
    if is_unix is None:
        # 1.5e9 is a date in seconds, but in microseconds it is 25 minutes after a boot.
        is_a_date = unix_unit is not None and dialect.time_unit in (None, unix_unit)
        is_unix = is_a_date and values.max() < 1.25 * first and not dialect.wrap
    unit = dialect.time_unit or (unix_unit if is_unix else None) or "s"
    scale = Decimal(str(SECONDS[unit]))
    if not is_unix:
        # Dividing by 1000 is exact to the last bit, where multiplying by 0.001 is not.
        return Clock(values * float(scale) if scale >= 1 else values / float(1 / scale), None)
    exact = [Decimal(text) * scale for text in body.texts[name]]  # a float stops at 0.2 µs
    origin = min(exact)
    body.applied.append(f"{name!r} is Unix time in {unit}, and is read as seconds from the first")
    return Clock(np.array([float(each - origin) for each in exact]), Origin(origin, Kind.UNIX))


def counted(groups: list[str], dialect: Dialect) -> Array:
    """From 0 in each group. As a fraction, three intervals of 0.1 make exactly 0.3."""
    step = Fraction(str(dialect.interval)) * Fraction(str(SECONDS[dialect.time_unit or "s"]))
    places = pd.Series(groups).groupby(groups, sort=False).cumcount().to_numpy(float)
    return np.asarray(places * float(step.numerator) / float(step.denominator))


def from_types(body: Body, name: str, dialect: Dialect) -> Clock | None:
    """If every cell is a date, a time or a duration by its type.

    A workbook holds all three as a number of days, and the cell's format says which it is. So
    elapsed times turn into durations, or into dates of its first year, as they pass 24 hours.
    """
    cells = body.typed.get(name, [None])
    if not (rows := [k for k, x in enumerate(cells) if isinstance(x, date | time | timedelta)]):
        return None
    if all(isinstance(cell, timedelta) for cell in cells):
        return Clock(np.array([cell.total_seconds() for cell in cells]), None)
    dates = [cell for cell in cells if isinstance(cell, date)]
    is_elapsed = len(dates) < len(rows) or all(x.year == 1900 and x.month < 3 for x in dates)
    spans = [_elapsed(cells[row]) if is_elapsed else 0.0 for row in rows]
    if None in spans:
        raise body.error(name, rows[spans.index(None)], "is a date, among times that have none")
    if len(rows) < len(cells):  # some are text, so all are read as that
        for row, span in zip(rows, spans, strict=True) if is_elapsed else ():
            body.texts[name][row] = duration_text(span or 0)
        return None
    if is_elapsed:
        whole, fractions = np.divmod(np.array(spans, dtype=float), 1)
        if all(isinstance(cell, time) for cell in cells):
            whole = past_midnight(body, name, whole, DAY, dialect)
        return _from_first(body, name, whole, fractions, Kind.UNDATED, dialect)
    stamps = pd.to_datetime(pd.Series(cells, dtype=object), utc=True).dt.tz_localize(None)
    whole = stamps.to_numpy("datetime64[s]").astype(np.int64).astype(float)
    nanoseconds = 1000 * stamps.dt.microsecond + stamps.dt.nanosecond
    kind = Kind.ZONED if getattr(cells[0], "tzinfo", None) else Kind.LOCAL
    return _from_first(body, name, whole, nanoseconds.to_numpy(float) / 1e9, kind, dialect)


def _elapsed(cell: date | time | timedelta) -> float | None:
    if isinstance(cell, time):
        return 3600 * cell.hour + 60 * cell.minute + cell.second + cell.microsecond / 1e6
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    if not isinstance(cell, datetime) or cell.year not in (1899, 1900, 1904):
        return None
    # Day 1 is 1 January 1900, and that year is given a 29 February. A Mac may count from 1904.
    zero = datetime(1904, 1, 1) if cell.year == 1904 else datetime(1899, 12, 31)
    return (cell - zero).total_seconds() + DAY * (cell.year == 1900 and cell.month > 2)


def from_timestamps(body: Body, name: str, dialect: Dialect) -> Clock:
    texts = pd.Series(body.texts[name], dtype=object)
    fractions = np.zeros(len(texts))
    kind = Kind.UNDATED
    if form := dialect.time_format:
        whole, fractions = _by_format(body, name, texts, form)
        if re.search("%[djYy]", form):
            kind = Kind.ZONED if re.search("%[zZ]", form) else Kind.LOCAL
        else:
            period = DAY if "%H" in form or "%I" in form else 3600
            whole = past_midnight(body, name, whole, period, dialect)
    elif TIME_OF_DAY.fullmatch(texts.iloc[0]):
        whole, fractions, period = _times_of_day(body, name)
        whole = past_midnight(body, name, whole, period, dialect)
    elif re.match(r"\d+ days? ", texts.iloc[0]):  # as pandas saves a duration
        spans = pd.to_timedelta(texts, errors="coerce").dt.total_seconds().to_numpy()
        if np.isnan(spans).any():
            raise body.error(name, int(np.isnan(spans).argmax()), "is no duration, as the first is")
        whole, fractions = np.divmod(spans, 1)
    else:
        fractions = ("0." + texts.str.extract(_FRACTION)[0].fillna("0")).to_numpy(dtype=float)
        whole = _by_guessing(body, name, texts.str.replace(_FRACTION, "", regex=True))
        kind = Kind.ZONED if re.search(_ZONE, texts.iloc[0]) else Kind.LOCAL
    return _from_first(body, name, whole, fractions, kind, dialect)


def _from_first(
    body: Body, name: str, whole: Array, fractions: Array, kind: Kind, dialect: Dialect
) -> Clock:
    if kind is Kind.LOCAL:
        whole = in_zone(body, name, whole, fractions, dialect.time_zone)
        kind = Kind.ZONED if dialect.time_zone else kind
    first = int(np.lexsort((fractions, whole))[0])
    seconds = np.round(whole - whole[first] + (fractions - fractions[first]), 9)
    body.applied.append(f"{name!r} is read as seconds from {body.texts[name][first]}")
    return Clock(seconds, Origin(Decimal(int(whole[first])) + Decimal(str(fractions[first])), kind))


def _by_format(body: Body, name: str, texts: "pd.Series[str]", form: str) -> tuple[Array, Array]:
    try:
        micros = _microseconds(texts, form)
    except (ValueError, re.error) as error:
        raise body.error(name, 0, f"cannot be read by [data] time_format: {error}") from None
    if np.isnan(micros).any():
        raise body.error(name, int(np.isnan(micros).argmax()), f"does not fit time_format {form!r}")
    whole, rest = np.divmod(micros, 1e6)
    return whole, rest / 1e6


def _times_of_day(body: Body, name: str) -> tuple[Array, Array, int]:
    """Whole seconds, their fractions, and the seconds after which this clock comes round."""
    whole, fractions = np.zeros((2, len(body.lines)))
    for row, text in enumerate(body.texts[name]):
        if not (found := TIME_OF_DAY.fullmatch(text)):
            raise body.error(name, row, f"is no time of day, as the first is; give {_SETTLE}")
        first, second, third, fraction, half = found.groups()
        if not (third or fraction or half):
            advice = 'say which with [data] time_format = "%H:%M" or "%M:%S"'
            raise body.error(
                name, row, f"could be hours and minutes, or minutes and seconds; {advice}"
            )
        parts = (first, second, third or 0) if third or half else (0, first, second)
        hours, minutes, seconds = map(int, parts)
        if half:
            hours = hours % 12 + 12 * (half.lower() == "pm")
        whole[row] = 3600 * hours + 60 * minutes + seconds
        fractions[row] = float((fraction or "0").replace(",", "."))
    return whole, fractions, DAY if third or half else 3600


def _by_guessing(body: Body, name: str, texts: "pd.Series[str]") -> Array:
    """Whole seconds. The order of day, month and year need not be known if it changes no time."""
    # The slow parser takes GMT+1 for an hour behind, as POSIX does.
    # And the name of one zone throughout changes no difference.
    texts = texts.str.replace(r" ?(?:GMT|UTC)([+-])(\d\d?):?(\d\d)?$", _as_offset, regex=True)
    if texts.str.extract(_ZONE_NAME)[0].nunique(dropna=False) == 1:
        texts = texts.str.replace(_ZONE_NAME, "", regex=True)
    zoned = texts.str.contains(_ZONE).to_numpy(dtype=bool)
    if (zoned != zoned[0]).any():
        cause = "and the first time should both have a time zone, or neither"
        raise body.error(name, int((zoned != zoned[0]).argmax()), cause)
    orders = [texts]
    if re.match(_SHORT_DATE, texts.iloc[0]):
        orders = [_as_iso(texts, *order) for order in ((3, 2, 1), (3, 1, 2), (1, 2, 3))]
    readings = [_parsed(each) for each in orders]
    whole = [each for each in readings if not np.isnan(each).any()]
    if not whole:
        row = max(int(np.isnan(each).argmax()) for each in readings)
        raise body.error(name, row, f"is no date and time that can be read; give {_SETTLE}")
    for other in whole[1:]:
        if (differs := other - other[0] != whole[0] - whole[0][0]).any():
            cause = f"could have its day or its month first; say which with {_SETTLE}"
            raise body.error(name, int(differs.argmax()), cause)
    return whole[0]


def _as_offset(found: re.Match[str]) -> str:
    return f"{found[1]}{found[2]:0>2}:{found[3] or '00'}"


def _as_iso(texts: "pd.Series[str]", year: int, month: int, day: int) -> "pd.Series[str]":
    def rewritten(found: re.Match[str]) -> str:
        if len(found[year]) == 1 or len(found[day]) > 2:
            return "0000-00-00"
        century = "" if len(found[year]) == 4 else "19" if found[year] >= "69" else "20"
        return f"{century}{found[year]}-{found[month]:0>2}-{found[day]:0>2}"

    return texts.str.replace(_SHORT_DATE, rewritten, regex=True)


def _parsed(texts: "pd.Series[str]") -> Array:
    micros = _microseconds(texts, "ISO8601")
    # The slow parser would swap a month that is too large with the day, and fill a missing year in.
    dates = texts.str.extract(r"^(\d{4}-\d\d-\d\d)")[0]
    wrong = dates.notna().to_numpy() & np.isnan(_microseconds(dates, "%Y-%m-%d"))
    loose = np.isnan(micros) & ~wrong & np.array([bool(DATE.search(text)) for text in texts])
    if loose.any() and not wrong.any():
        micros[loose] = _microseconds(texts[loose], "mixed")
    return micros // 1e6


def _microseconds(texts: "pd.Series[str]", form: str) -> Array:
    """Since 1970, and NaN for what cannot be read."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stamps = pd.to_datetime(texts, format=form, utc=True, errors="coerce")
    counts = stamps.dt.tz_localize(None).to_numpy("datetime64[us]").astype(np.int64)
    return np.where(stamps.isna(), np.nan, counts)
