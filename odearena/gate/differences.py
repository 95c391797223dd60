"""Finds what differs between two runs besides their results, such as versions and flags."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from odearena.store.measurement import Measurement
from odearena.store.run import Run
from odearena.store.variables import RECORDED, recorded_variables

# The keys of a run's `machine` that are compared, and the names under which they are shown.
_HARDWARE = {
    "cpu_name": "processor",
    "usable_cores": "cores",
    "machine": "architecture",
    "system": "system",
    "node": "host",
}
_ABSENT = "none"

Facts = dict[str, dict[str, str]]  # by the kind of fact, and then by its name


class Difference(NamedTuple):
    """One fact that is not the same in the two runs."""

    kind: str  # "version", "commit", "flag", "hardware" or "problem"
    name: str
    base: str
    head: str

    def __str__(self) -> str:
        return f"{self.name} {self.base} → {self.head}"


def machine_of(run: Run, row: Measurement) -> tuple[object, ...]:
    """A key for the machine that measured the row.

    Two hosts of one make count as different, since CI's runners differ by tens of percent.
    """
    machine = run.about["machine"]
    return *run.place_of(row.worst), machine.get("machine"), machine.get("system")


def commit_of(run: Run) -> str:
    """The hash of the commit at which the run was made. It is empty outside a repository."""
    commit = run.about.get("commit") or {}
    commit_id = str(commit.get("id") or "")
    return commit_id if set(commit_id) <= set("0123456789abcdef") else ""


def differences(base: Run, head: Run) -> list[Difference]:
    return differences_between(facts_of(base), facts_of(head))


def facts_of(run: Run) -> Facts:
    return {
        "version": _versions(run),
        "commit": _commit(run),
        "flag": _flags(run),
        "hardware": _hardware(run),
        "problem": _problems(run),
    }


def differences_between(base: Facts, head: Facts) -> list[Difference]:
    changed = []
    for kind, before in base.items():
        after = head.get(kind, {})
        for name in before | after:
            if kind == "flag" and name.isupper() and name not in RECORDED:
                continue  # a stored record may hold a variable whose value is private
            old = before.get(name, _ABSENT)
            new = after.get(name, _ABSENT)
            if kind in ("version", "problem") and _ABSENT in (old, new):
                continue  # a library or a problem that one run did not use has not changed
            if old != new:
                changed.append(Difference(kind, name, old, new))
    return changed


def _versions(run: Run) -> dict[str, str]:
    versions = {"Python": run.about["machine"].get("python_version")} | run.about["versions"]
    # What was imported has the last word, since a folder on the path can hide an installed release.
    for name, origin in run.about.get("imported", {}).items():
        if origin["version"]:
            versions[name] = origin["version"]
    return _as_texts(versions)


def _commit(run: Run) -> dict[str, str]:
    commit = commit_of(run)
    if not commit:
        return {}
    if run.about["commit"].get("dirty"):
        return {"commit": f"{commit[:10]} with changes"}
    return {"commit": commit[:10]}


def _flags(run: Run) -> dict[str, str]:
    options = dict(run.about["options"])
    # The parts say which rows there are, and the rows show that themselves.
    budgets = [part.get("budget") or 0 for part in options.pop("parts", [])]
    options["budget"] = max(budgets, default=0) or None
    has_loop_flag = any(row.worst.values.get("loop_flag") for row in run.measurements.values())
    flags = dict(_flattened(options))
    flags["XLA loop flag"] = "on" if has_loop_flag else "off"
    return _as_texts(flags | recorded_variables(run.about.get("environment", {})))


def _flattened(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each option of nested dicts, under a dotted name."""
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _hardware(run: Run) -> dict[str, str]:
    machine = run.about["machine"]
    rows = run.measurements.values()
    facts = {label: machine.get(key) for key, label in _HARDWARE.items()}
    if run.about.get("cluster"):  # run.json describes only the machine that gave the orders
        places = sorted({run.place_of(row.worst) for row in rows})
        facts["workers"] = ", ".join(f"{host}: {hardware}" for host, hardware in places)
    facts["kernel"] = machine.get("release")
    cards = {row.worst.values.get("device_name") for row in rows if row.row_key.device == "gpu"}
    facts["GPU"] = ", ".join(sorted(card for card in cards if card)) or None
    return _as_texts(facts)


def _problems(run: Run) -> dict[str, str]:
    return {
        f"content of {name}": str(problem.get("digest"))[:10]
        for name, problem in run.about["problems"].items()
    }


def _as_texts(facts: Mapping[str, Any]) -> dict[str, str]:
    """The facts that are known, with each value as a string."""
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in facts.items()
        if value is not None
    }
