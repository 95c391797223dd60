"""What a reader needs in order to repeat a run: machine, versions, commit and environment."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from pytest_benchmark.plugin import pytest_benchmark_generate_machine_info
from pytest_benchmark.utils import get_commit_info

from odearena.hardware import cpu_name, host_name, usable_cores

_OURS = ("odearena", "numpy", "scipy")
_ALWAYS = (*_OURS, "pytest", "pytest-benchmark")
_COMPANIONS = {"jax": ("jaxlib",), "diffrax": ("equinox",), "numba": ("llvmlite",)}
_CHANGES_SPEED = re.compile(
    r"(?!KMP_DUPLICATE_LIB_OK|KMP_INIT_AT_FORK)"  # which threadpoolctl sets when it is imported
    r"(XLA|JAX|EQX|TORCH|PYTORCH|ATEN|CUDA|OMP|KMP|MKL|OPENBLAS|VECLIB|NPY|NUMBA|MALLOC)_"
    r"(?!.*(TOKEN|SECRET|PASSWORD|KEY))|LD_PRELOAD|PYTHON(MALLOC|DEVMODE|TRACEMALLOC)"
)
# Those of odearena that only read what was measured.
_NOT_MEASURING = {"cli", "compare", "regress", "report", "scaffold", "backends", "problems"}
HARNESS = "odearena's code"


def provenance(modules: Iterable[str]) -> dict[str, Any]:
    machine = pytest_benchmark_generate_machine_info()
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": machine
        | {"node": host_name(), "cpu_name": cpu_name(), "usable_cores": usable_cores()},
        "commit": get_commit_info(),  # of the repository in the current folder, if any
        "versions": versions([*_ALWAYS, *modules]),
        "environment": speed_variables(),
    }


def versions(modules: Iterable[str]) -> dict[str, str]:
    """Of those that are installed, found without importing them."""
    found = {}
    for top in dict.fromkeys(module.partition(".")[0] for module in modules):
        for name in (top, *_COMPANIONS.get(top, ())):
            with suppress(importlib.metadata.PackageNotFoundError):
                found[name] = importlib.metadata.version(name)
    return found


def installation(libraries: Iterable[str]) -> dict[str, str]:
    """All that stored work must have been done with to count. An absent library has no entry."""
    found = {"Python": platform.python_version(), HARNESS: _harness_digest()}
    found |= versions([*_ALWAYS, *libraries])
    for top in {name.partition(".")[0] for name in libraries} - found.keys():
        with suppress(ImportError, ValueError, OSError):
            if (spec := importlib.util.find_spec(top)) and top not in sys.stdlib_module_names:
                found[top] = _version_by_another_name(top) or _source_digest(spec)
    return dict(sorted(found.items()))


def part_of(installed: dict[str, str], libraries: Iterable[str]) -> dict[str, str]:
    """Without what only other backends use."""
    tops = {name.partition(".")[0] for name in libraries}
    names = {"Python", HARNESS, *_ALWAYS, *tops, *(c for t in tops for c in _COMPANIONS.get(t, ()))}
    return {name: version for name, version in installed.items() if name in names}


def _version_by_another_name(top: str) -> str:
    packages = importlib.metadata.packages_distributions().get(top, [])
    return ", ".join(map(importlib.metadata.version, sorted(set(packages))))


def _source_digest(spec: Any) -> str:
    """For a library that is on the path without being installed."""
    folders = map(Path, spec.submodule_search_locations or ())
    return _digest([f for each in folders for f in each.rglob("*.py")] or [Path(spec.origin or "")])


@cache
def _harness_digest() -> str:
    """Between releases, the version does not change with the code."""
    root = Path(__file__).parents[1]
    parts = {file: file.relative_to(root).parts[0] for file in root.rglob("*.py")}
    # A checkout has the benches beside the package, and a wheel inside it.
    benches = [*root.glob("benches/*.py")] or [*root.parent.glob("benches/*.py")]
    ours = [file for file, part in parts.items() if part not in {*_NOT_MEASURING, "benches"}]
    return _digest([*ours, *benches])


def _digest(files: Iterable[Path]) -> str:
    each = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(each)).hexdigest()[:12]


def imported(already: Collection[str]) -> dict[str, dict[str, str]]:
    """The path and version of each package that this process has imported since `already`."""
    tops = {name for name in list(sys.modules) if name.isidentifier() and name not in already}
    tops = {name for name in tops if not name.startswith(("_", "odearena_", "test_", "conftest"))}
    found = {name: _origin(name) for name in sorted((tops - sys.stdlib_module_names) | {*_OURS})}
    return {name: origin for name, origin in found.items() if origin}


@cache
def _origin(name: str) -> dict[str, str] | None:
    # Through vars, since a lazy module would import more when asked for an attribute.
    module = getattr(sys.modules.get(name), "__dict__", {})
    path = next(iter(module.get("__path__") or ()), None) or module.get("__file__")
    if not isinstance(path, str) or module.get("__name__") != name:
        return None
    version = module.get("__version__")
    known = version if isinstance(version, str) else versions([name]).get(name, "")
    return {"path": os.path.realpath(path), "version": str(known)}


def speed_variables() -> dict[str, str]:
    return changing_speed(os.environ)


def changing_speed(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in sorted(variables) if _CHANGES_SPEED.match(name)}


def as_installed(
    about: dict[str, Any], installed: dict[str, str], *, cluster: bool
) -> dict[str, Any]:
    """With the versions of the machines that do the work, which on a cluster are not ours."""
    libraries = {name: each for name, each in installed.items() if name not in ("Python", HARNESS)}
    return about | {"versions": libraries, "cluster": cluster}
