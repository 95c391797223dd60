"""The machine, versions and variables of some work. Stored work counts only under the same."""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from odearena.base.hardware import cpu_name, host_name, usable_cores
from odearena.base.requirements import NO_METADATA, project
from odearena.store.variables import recorded_variables

OURS = ("odearena", "numpy", "scipy")
ALWAYS = (*OURS, "pytest", "pytest-benchmark")
_COMPANIONS = {"jax": ("jaxlib",), "diffrax": ("equinox",), "numba": ("llvmlite",)}
# Those of odearena that only read what was measured.
_NOT_MEASURING = {"cli", "gate", "report", "backends", "problems"}
HARNESS = "odearena's code"


def versions(modules: Iterable[str]) -> dict[str, str]:
    """Of those that are installed, found without importing them."""
    found = {}
    for top in dict.fromkeys(module.partition(".")[0] for module in modules):
        for name in (top, *_COMPANIONS.get(top, ())):
            with suppress(*NO_METADATA):
                ours = name == "odearena"
                if version := project().version if ours else importlib.metadata.version(name):
                    found[name] = version
    return found


def installation(libraries: Iterable[str]) -> dict[str, str]:
    """All that stored work must have been done with to count. An absent library has no entry."""
    found = {"Python": platform.python_version(), HARNESS: _harness_digest()}
    found |= versions([*ALWAYS, *libraries])
    for top in {name.partition(".")[0] for name in libraries} - found.keys():
        with suppress(ImportError, ValueError, OSError):
            if (spec := importlib.util.find_spec(top)) and top not in sys.stdlib_module_names:
                found[top] = _version_by_another_name(top) or _source_digest(spec)
    return dict(sorted(found.items()))


def part_of(installed: dict[str, str], libraries: Iterable[str]) -> dict[str, str]:
    """Without what only other backends use."""
    tops = {name.partition(".")[0] for name in libraries}
    names = {"Python", HARNESS, *ALWAYS, *tops, *(c for t in tops for c in _COMPANIONS.get(t, ()))}
    return {name: version for name, version in installed.items() if name in names}


def _version_by_another_name(top: str) -> str:
    with suppress(*NO_METADATA):
        packages = filter(None, importlib.metadata.packages_distributions().get(top, []))
        return ", ".join(map(importlib.metadata.version, sorted(set(packages))))
    return ""


def _source_digest(spec: Any) -> str:
    """For a library that is on the path without being installed."""
    folders = map(Path, spec.submodule_search_locations or ())
    return _of_files(
        [f for each in folders for f in each.rglob("*.py")] or [Path(spec.origin or "")]
    )


@cache
def _harness_digest() -> str:
    """Between releases, the version does not change with the code."""
    root = Path(__file__).parents[1]
    parts = {file: file.relative_to(root).parts[0] for file in root.rglob("*.py")}
    # A checkout has the benches beside the package, and a wheel inside it.
    benches = [*root.glob("benches/*.py")] or [*root.parent.glob("benches/*.py")]
    ours = [file for file, part in parts.items() if part not in {*_NOT_MEASURING, "benches"}]
    return _of_files([*ours, *benches])


def _of_files(files: Iterable[Path]) -> str:
    each = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(each)).hexdigest()[:12]


def as_installed(
    about: dict[str, Any], installed: dict[str, str], *, cluster: bool
) -> dict[str, Any]:
    """With the versions of the machines that do the work, which on a cluster are not ours."""
    libraries = {name: each for name, each in installed.items() if name not in ("Python", HARNESS)}
    return about | {"versions": libraries, "cluster": cluster}


def digest(*content: Any) -> str:
    """Of what decides a piece of work."""
    text = json.dumps(content, default=_plain, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [value.shape, value.astype("<f8").tobytes()]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    raise TypeError(f"{type(value).__name__} has no digest")


def provenance(modules: Iterable[str]) -> dict[str, Any]:
    """What a reader needs in order to repeat a run."""
    from pytest_benchmark import plugin, utils  # which `check`, `conform` and `list` do without

    machine = plugin.pytest_benchmark_generate_machine_info()
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": machine
        | {"node": host_name(), "cpu_name": cpu_name(), "usable_cores": usable_cores()},
        "commit": utils.get_commit_info(),  # of the repository in the current folder, if any
        "versions": versions([*ALWAYS, *modules]),
        "environment": recorded_variables(os.environ),
    }
