"""Reads the user's rules from odearena-gate.toml and from the flag --threshold."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from odearena.base.errors import InputError, suggest
from odearena.gate.rules import NAMES, Acceptance, Rules, Threshold
from odearena.readers.section import Section, read_toml
from odearena.store.columns import DEVICES, DTYPES, MEASURES
from odearena.store.measurement import RowKey

GATE_FILE = "odearena-gate.toml"
_CHOICES = {"measure": tuple(MEASURES), "device": DEVICES, "dtype": DTYPES}
_FORMS = 'a growth such as "10%", a factor such as "2x", or "off"'
_AMOUNT = re.compile(r"\s*(?P<number>[0-9]+\.?[0-9]*|\.[0-9]+)\s*(?P<unit>[%x])\s*")


def read_rules(file: Path | None, flags: Sequence[str]) -> Rules:
    """The flags override the file's [thresholds], and its rules for single rows override both."""
    document = read_toml(file) if file else Section(Path(), {})
    document.allow("thresholds", "row", "accept")
    general = document.table("thresholds")
    general.allow(*NAMES)
    thresholds = (
        Threshold(general.place(), {}, _limits(general)),
        *map(_flag_threshold, flags),
        *map(_row_threshold, _entries(document, "row")),
    )
    return Rules(thresholds, tuple(map(_acceptance, _entries(document, "accept"))))


def find_gate_file() -> Path | None:
    """Looks in the current folder, and then in those above it within the repository."""
    folders = [Path.cwd(), *Path.cwd().parents]
    steps_to_top = next((up for up, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    folder = Path()  # the path stays relative, as messages should show it
    for _ in range(steps_to_top + 1):
        if (folder / GATE_FILE).exists():
            return folder / GATE_FILE
        folder /= ".."
    return None


def _entries(document: Section, key: str) -> Iterator[Section]:
    """The tables that are headed [[key]]."""
    if key not in document:
        return
    expected = f"tables, each headed [[{key}]]"
    for number, entry in enumerate(document.get(key, (list,), expected), 1):
        if not isinstance(entry, dict):
            raise document.error(key, f"should be {expected}")
        yield Section(document.file, entry, (f"{key} {number}",))


def _flag_threshold(text: str) -> Threshold:
    name, _, amount = text.rpartition("=")
    name = name.strip() or "time"
    place = f"--threshold {text}"
    if name not in NAMES:
        raise InputError(f"{place}: unknown check {name!r}; {suggest(name, NAMES)}")
    return Threshold(place, {}, {name: _factor(amount, place)})


def _row_threshold(entry: Section) -> Threshold:
    entry.allow(*RowKey._fields, *NAMES)
    limits = _limits(entry)
    if not limits:
        raise entry.error(None, 'sets no threshold; add one, as in warm = "30%"')
    return Threshold(entry.place(), _wanted_rows(entry), limits)


def _acceptance(entry: Section) -> Acceptance:
    entry.allow(*RowKey._fields, "check", "reason", "up_to", "base")
    checks = _accepted_checks(entry)
    reason = entry.text("reason").strip()
    if not reason:
        raise entry.error("reason", "is empty; say why the change is intended")
    base = ""
    if "base" in entry:
        base = entry.text("base").strip().lower()
        if not re.fullmatch("[0-9a-f]{7,64}", base):
            raise entry.error("base", "should be a commit's hash, or its first 7 digits or more")
    up_to = _factor_in(entry, "up_to") if "up_to" in entry else math.inf
    return Acceptance(entry.place(), _wanted_rows(entry), checks, reason, up_to, base)


def _accepted_checks(entry: Section) -> tuple[str, ...]:
    given = entry.get("check", (str, list), 'a check such as "warm", or a list of them')
    checks = (given,) if isinstance(given, str) else tuple(given)
    valid = ("status", *NAMES)
    for check in checks or [""]:  # an empty list is refused like an empty name
        if check not in valid:
            raise entry.error("check", f"unknown check {check!r}; {suggest(str(check), valid)}")
    return checks


def _wanted_rows(entry: Section) -> dict[str, str | float]:
    """The entry's keys that choose rows."""

    def read(key: str) -> str | float:
        if key in _CHOICES:
            return entry.choice(key, _CHOICES[key])
        if key in ("tol", "batch"):
            return entry.number(key)
        return entry.text(key)

    return {key: read(key) for key in RowKey._fields if key in entry}


def _limits(entry: Section) -> dict[str, float]:
    return {key: _factor_in(entry, key) for key in NAMES if key in entry}


def _factor_in(entry: Section, key: str) -> float:
    return _factor(entry.get(key, (str,), _FORMS), entry.place(key))


def _factor(text: str, place: str) -> float:
    """Reads an amount as a ratio. A bare number is refused, since 1.5 could mean 50% or 150%."""
    if text.strip() == "off":
        return math.inf
    if amount := _AMOUNT.fullmatch(text):
        number = float(amount["number"])
        factor = 1 + number / 100 if amount["unit"] == "%" else number
        if factor >= 1:
            return factor
    raise InputError(f"{place}: should be {_FORMS}, not {text!r}")
