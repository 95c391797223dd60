"""What differs between two runs besides their results."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from odearena.store.measurement import Measurement
from odearena.store.run import Run
from odearena.store.variables import RECORDED, recorded_variables

_HARDWARE = {
    "cpu_name": "processor",
    "usable_cores": "cores",
    "machine": "architecture",
    "system": "system",
    "node": "host",
}
_ABSENT = "none"

Facts = dict[str, dict[str, str]]  # by the kind of difference, and then by name


class Difference(NamedTuple):
    kind: str  # version, flag, hardware, problem or commit
    name: str
    base: str
    head: str

    def __str__(self) -> str:
        return f"{self.name} {self.base} → {self.head}"


def machine_of(run: Run, row: Measurement) -> tuple[Any, ...]:
    """Two hosts of one make count as different: CI's runners are, by tens of percent."""
    return *run.place_of(row.worst), *(run.about["machine"].get(k) for k in ("machine", "system"))


def commit_of(run: Run) -> str:
    commit = str((run.about.get("commit") or {}).get("id") or "")
    return commit if set(commit) <= set("0123456789abcdef") else ""


def differences(base: Run, head: Run) -> list[Difference]:
    return between(facts_of(base), facts_of(head))


def facts_of(run: Run) -> Facts:
    return {
        "version": _versions(run),
        "commit": _commit(run),
        "flag": _flags(run),
        "hardware": _hardware(run),
        "problem": _problems(run),
    }


def between(base: Facts, head: Facts) -> list[Difference]:
    found = []
    for kind, before in base.items():
        after = head.get(kind, {})
        # A library or a problem that one run did not use has not changed.
        shared = kind in ("version", "problem")
        for name in before | after:
            if kind == "flag" and name.isupper() and name not in RECORDED:
                continue  # an old record may hold a variable whose value is private
            old, new = before.get(name, _ABSENT), after.get(name, _ABSENT)
            if old != new and not (shared and _ABSENT in (old, new)):
                found.append(Difference(kind, name, old, new))
    return found


def _versions(run: Run) -> dict[str, str]:
    """What was imported has the last word, since a path can hide an installed release."""
    imported = {name: each["version"] for name, each in run.about.get("imported", {}).items()}
    python = {"Python": run.about["machine"].get("python_version")}
    return _texts(python | run.about["versions"] | {k: v for k, v in imported.items() if v})


def _commit(run: Run) -> dict[str, str]:
    if not (commit := commit_of(run)):
        return {}
    return {"commit": commit[:10] + " with changes" * bool(run.about["commit"].get("dirty"))}


def _flags(run: Run) -> dict[str, str]:
    options = dict(run.about["options"])
    parts = options.pop("parts", [])  # which rows there are shows in the rows
    options["budget"] = max((part.get("budget") or 0 for part in parts), default=0) or None
    flagged = any(each.worst.values.get("loop_flag") for each in run.measurements.values())
    flags = {"XLA loop flag": "on" if flagged else "off"}
    flags |= recorded_variables(run.about.get("environment", {}))
    return _texts(dict(_flattened(options)) | flags)


def _flattened(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _hardware(run: Run) -> dict[str, str]:
    machine = run.about["machine"]
    on_gpu = (each for each in run.measurements.values() if each.row_key.device == "gpu")
    gpus = sorted({each.worst.values.get("device_name") or "" for each in on_gpu} - {""})
    named = {label: machine.get(key) for key, label in _HARDWARE.items()}
    if run.about.get("cluster"):  # run.json has only the machine that gave the orders
        places = {run.place_of(each.worst) for each in run.measurements.values()}
        named |= {"workers": ", ".join(f"{host}: {kind}" for host, kind in sorted(places))}
    return _texts(named | {"kernel": machine.get("release"), "GPU": ", ".join(gpus) or None})


def _problems(run: Run) -> dict[str, str]:
    problems = run.about["problems"].items()
    return {f"content of {name}": str(each.get("digest"))[:10] for name, each in problems}


def _texts(facts: Mapping[str, Any]) -> dict[str, str]:
    known = {name: value for name, value in facts.items() if value is not None}
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in known.items()}
