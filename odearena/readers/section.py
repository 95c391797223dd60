"""Typed access to a TOML table, with messages that name the file and the key."""

import math
import tomllib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from odearena.base.errors import InputError, suggest
from odearena.model.arrays import Array
from odearena.readers.text import read_text


@dataclass(frozen=True)
class Section:
    file: Path
    entries: dict[str, Any]
    path: tuple[str, ...] = ()
    homes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of keys from elsewhere

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def place(self, key: str | None = None) -> str:
        path = self.homes.get(key or "", self.path)
        keys = path if key is None else (*path, key)
        if not path:
            return ": ".join([str(self.file), *keys])
        return f"{self.file}: [{keys[0]}] {'.'.join(keys[1:])}".rstrip()

    def error(self, key: str | None, cause: str) -> InputError:
        return InputError(f"{self.place(key)}: {cause}")

    def allow(self, *keys: str) -> None:
        allowed = set(keys)
        for key in self.entries:
            if key not in allowed:
                raise self.error(None, f"unknown key {key!r}; {suggest(key, keys)}")

    def get(self, key: str, kinds: tuple[type, ...], wanted: str) -> Any:
        if key not in self.entries:
            raise self.error(None, f"{key!r} is missing; it should be {wanted}")
        if type(self.entries[key]) not in kinds:
            raise self.error(key, f"should be {wanted}, not {self.entries[key]!r:.80}")
        return self.entries[key]

    def is_table(self, key: str) -> bool:
        return isinstance(self.entries[key], dict)

    def table(self, key: str, wanted: str = "a table") -> "Section":
        """An absent table is an empty one."""
        entries = self.get(key, (dict,), wanted) if key in self else {}
        return Section(self.file, entries, (*self.homes.get(key, self.path), key))

    def under(self, other: "Section") -> "Section":
        """With the other's keys in place of its own."""
        homes = self.homes | {key: other.homes.get(key, other.path) for key in other}
        return Section(self.file, self.entries | other.entries, self.path, homes)

    def only(self, keys: Collection[str]) -> "Section":
        entries = {key: value for key, value in self.entries.items() if key in keys}
        return Section(self.file, entries, self.path, self.homes)

    def refuse(self, keys: Collection[str], cause: str) -> None:
        """For what users may well try, and odearena does not do."""
        for key in self.only(keys):
            raise self.error(key, cause)

    def require_at_most(self, key: str | None, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self.error(key, f"this makes {count:,} {what}, and the limit is {limit:,}")

    def text(self, key: str) -> str:
        return str(self.get(key, (str,), "text in quotes"))

    def flag(self, key: str, *, default: bool = False) -> bool:
        return bool(self.get(key, (bool,), "true or false")) if key in self else default

    def choice(self, key: str, choices: Sequence[str]) -> str:
        value = str(self.get(key, (str,), " or ".join(f'"{choice}"' for choice in choices)))
        if value not in choices:
            raise self.error(key, f"unknown value {value!r}; {suggest(value, choices)}")
        return value

    def number(self, key: str, *, finite: bool = True) -> float:
        value = float(str(self.get(key, (int, float), "a number")))  # a huge int becomes inf
        if math.isnan(value) or (finite and math.isinf(value)):
            raise self.error(key, f"should be a finite number, not {value}")
        return value

    def numbers(self, key: str, *, finite: bool = True) -> Array:
        """A number, or a list of them, nested for a matrix."""
        if not isinstance(self.entries.get(key), list):
            return np.array(self.number(key, finite=finite))
        cells = np.array(self.entries[key], dtype=object)
        if not cells.size or set(map(type, cells.ravel())) - {int, float}:
            wanted = "a number, or a list of numbers or of equally long lists"
            raise self.error(key, f"should be {wanted}, not {self.entries[key]!r:.80}")
        try:
            values = cells.astype(float)
        except OverflowError:
            raise self.error(key, "holds a whole number that is too large") from None
        if np.isnan(values).any() or (finite and np.isinf(values).any()):
            raise self.error(key, "should hold finite numbers only")
        return values


def read_toml(path: Path) -> Section:
    try:
        return Section(path, tomllib.loads(read_text(path)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid TOML: {error}") from None
