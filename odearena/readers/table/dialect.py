"""The keys of [data] that say how a table is saved. Each is needed only where a file is unclear."""

from dataclasses import dataclass, fields
from typing import Any
from zoneinfo import available_timezones

from odearena.base.errors import suggest
from odearena.readers.section import Section

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
COUNTED = "\0time"  # the column that `interval` makes
STAMPED = "#0"  # the column of the times that a serial monitor puts before its lines


@dataclass(frozen=True)
class Dialect:
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    skip: int = 0  # lines above the header, or above the numbers if there is none
    missing: tuple[str, ...] = ()
    time_format: str | None = None
    time_unit: str | None = None
    unix_time: bool | None = None
    table: int | None = None  # among those that have the wanted columns, counted from 1
    transpose: bool = False
    interval: float | None = None  # between rows, in place of a column of times
    time_zone: str | None = None
    wrap: float | None = None  # the value at which the clock starts again from 0
    sort: bool = False  # the times are right, in whatever order they stand
    ignore: tuple[str, ...] = ()  # columns whose names do not mean what they do in a dosing table


KEYS = tuple(field.name for field in fields(Dialect))


def read_dialect(data: Section) -> Dialect:
    return Dialect(**{key: _read(data, key) for key in KEYS if key in data})


def time_of(keys: Section) -> str:
    """The column of times, or COUNTED. An experiment's own key wins over that of [data]."""
    given = [key for key in ("time", "interval") if key in keys]
    if len(own := [key for key in given if key in keys.homes] or given) > 1:
        raise keys.error("interval", "takes the place of time, so give only one of them")
    if not given:
        raise keys.error(
            None, "'time' is missing; name a column, or give the interval between rows"
        )
    if own == ["time"]:
        return keys.text("time")
    keys.refuse(("time_format", "unix_time") * (len(given) == 1), "cannot go with an interval")
    return COUNTED


def _read(data: Section, key: str) -> Any:
    match key:
        case "decimal":
            return data.choice(key, (".", ","))
        case "header" | "unix_time" | "transpose" | "sort":
            return data.flag(key)
        case "table":
            if (number := data.get(key, (int,), "a table's number, counted from 1")) < 1:
                raise data.error(key, f"is counted from 1, so it cannot be {number}")
            return number
        case "interval" | "wrap":
            if (span := data.number(key)) <= 0:
                raise data.error(key, f"should be above 0, not {span:g}")
            return span
        case "skip":
            if (count := data.get(key, (int,), "a number of lines")) < 0:
                raise data.error(key, f"should be 0 or more, not {count}")
            return count
        case "missing" | "ignore":
            example = '["-999", "OVER"]' if key == "missing" else '["RATE"]'
            given = data.get(key, (list, str, int, float), f"a list such as {example}")
            return tuple(map(str, given if isinstance(given, list) else [given]))
        case "time_unit":
            return "us" if data.text(key) in ("µs", "μs") else data.choice(key, tuple(SECONDS))
    text = data.text(key)
    if key == "delimiter" and (len(text) != 1 or text in '"\r\n'):
        raise data.error(key, f'should be one character, such as ";", "\\t" or " ", not {text!r}')
    if key == "time_zone" and text not in (zones := available_timezones() | {"UTC"}):
        raise data.error(key, f"{text!r} is no time zone; {suggest(text, sorted(zones))}")
    if key == "encoding":
        try:
            "".encode(text), b"\0\0\0\0".decode(text)
        except (LookupError, ValueError):
            raise data.error(key, f'{text!r} is no encoding; try "utf-8" or "cp1251"') from None
    return text
