"""What a reader needs in order to repeat a run: machine, versions, commit and environment."""

import importlib.metadata
import os
import re
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

from pytest_benchmark.plugin import pytest_benchmark_generate_machine_info
from pytest_benchmark.utils import get_commit_info

from odearena.hardware import cpu_name, usable_cores

_OURS = ("odearena", "numpy", "scipy")
_ALWAYS = (*_OURS, "pytest", "pytest-benchmark")
_COMPANIONS = {"jax": ("jaxlib",), "diffrax": ("equinox",), "numba": ("llvmlite",)}
_CHANGES_SPEED = re.compile(
    r"(XLA|JAX|EQX|TORCH|PYTORCH|ATEN|CUDA|OMP|KMP|MKL|OPENBLAS|VECLIB|NPY|NUMBA|MALLOC)_"
    r"(?!.*(TOKEN|SECRET|PASSWORD|KEY))|LD_PRELOAD|PYTHON(MALLOC|DEVMODE|TRACEMALLOC)"
)


def provenance(modules: Iterable[str]) -> dict[str, Any]:
    machine = pytest_benchmark_generate_machine_info()
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": machine | {"cpu_name": cpu_name(), "usable_cores": usable_cores()},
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
    return {name: os.environ[name] for name in sorted(os.environ) if _CHANGES_SPEED.match(name)}
