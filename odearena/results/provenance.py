"""What a reader needs in order to repeat a run: machine, versions, commit and environment."""

import importlib.metadata
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pytest_benchmark.plugin import pytest_benchmark_generate_machine_info
from pytest_benchmark.utils import get_commit_info

from odearena.hardware import cpu_name, usable_cores

_ALWAYS = ("odearena", "numpy", "scipy", "pytest", "pytest-benchmark")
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


def speed_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in sorted(os.environ) if _CHANGES_SPEED.match(name)}
