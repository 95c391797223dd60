"""The keys of [data] that say how a table is saved. Each is needed only where a file is unclear."""

from dataclasses import dataclass, fields
from typing import Any

from odearena.readers.section import Section

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}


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


KEYS = tuple(field.name for field in fields(Dialect))


def read_dialect(data: Section) -> Dialect:
    return Dialect(**{key: _read(data, key) for key in KEYS if key in data})


def _read(data: Section, key: str) -> Any:
    match key:
        case "decimal":
            return data.choice(key, (".", ","))
        case "header" | "unix_time":
            return data.flag(key)
        case "skip":
            if (count := data.get(key, (int,), "a number of lines")) < 0:
                raise data.error(key, f"should be 0 or more, not {count}")
            return count
        case "missing":
            given = data.get(key, (list, str, int, float), 'a list such as ["-999", "OVER"]')
            return tuple(map(str, given if isinstance(given, list) else [given]))
        case "time_unit":
            return "us" if data.text(key) in ("µs", "μs") else data.choice(key, tuple(SECONDS))
    text = data.text(key)
    if key == "delimiter" and (len(text) != 1 or text in '"\r\n'):
        raise data.error(key, f'should be one character, such as ";", "\\t" or " ", not {text!r}')
    if key == "encoding":
        try:
            "".encode(text), b"\0\0\0\0".decode(text)
        except (LookupError, ValueError):
            raise data.error(key, f'{text!r} is no encoding; try "utf-8" or "cp1251"') from None
    return text
