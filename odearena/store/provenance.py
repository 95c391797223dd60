"""What a reader needs in order to repeat a run: machine, versions, commit and environment."""

import os
import sys
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from functools import cache
from typing import Any

from pytest_benchmark.plugin import pytest_benchmark_generate_machine_info
from pytest_benchmark.utils import get_commit_info

from odearena.hardware import cpu_name, host_name, usable_cores
from odearena.store.installation import ALWAYS, OURS, speed_variables, versions


def provenance(modules: Iterable[str]) -> dict[str, Any]:
    machine = pytest_benchmark_generate_machine_info()
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": machine
        | {"node": host_name(), "cpu_name": cpu_name(), "usable_cores": usable_cores()},
        "commit": get_commit_info(),  # of the repository in the current folder, if any
        "versions": versions([*ALWAYS, *modules]),
        "environment": speed_variables(),
    }


def imported(already: Collection[str]) -> dict[str, dict[str, str]]:
    """The path and version of each package that this process has imported since `already`."""
    tops = {name for name in list(sys.modules) if name.isidentifier() and name not in already}
    tops = {name for name in tops if not name.startswith(("_", "odearena_", "test_", "conftest"))}
    found = {name: _origin(name) for name in sorted((tops - sys.stdlib_module_names) | {*OURS})}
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
