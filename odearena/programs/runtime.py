"""Sets a process up for a backend: environment, imports, precision and device."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from packaging.version import Version

from odearena.base.errors import UnavailableError, UnsupportedError, one_line
from odearena.base.hardware import cpu_name
from odearena.base.requirements import extra_installs, is_installed
from odearena.model.codegen import Framework
from odearena.programs.contract import Plugin
from odearena.programs.in_jax.devices import jax_device
from odearena.programs.in_torch.devices import torch_device
from odearena.store.provenance import versions
from odearena.store.variables import (
    COMMAND_BUFFERS,
    GPU_LOOP_FLAG,
    LOOP_FLAG,
    LOOP_THRESHOLD,
    XLA_OPTIONS,
)

_EXTRAS = {  # by the module that each brings
    **{name: name for name in ("casadi", "heyoka", "numba", "torchode")},
    "CyRK": "cyrk",
    "pydiffsol": "diffsol",
}


def modules_of(backend: Plugin) -> list[str]:
    return list(dict.fromkeys([backend.framework, *backend.requires]))


def require_supported(backend: Plugin, device: str, dtype: str) -> None:
    if backend.framework == "numpy" and device != "cpu":
        raise UnsupportedError("it runs on the CPU only; use --device cpu")
    if backend.framework == "numpy" and dtype != "float64":
        raise UnsupportedError("it computes in float64 only; use --dtype float64")


def require_usable(backend: Plugin, device: str, dtype: str) -> None:
    """Raises for every obstacle that can be told without importing anything."""
    require_supported(backend, device, dtype)
    for module in modules_of(backend):
        if is_installed(module):
            continue
        if module not in _EXTRAS:
            advice = "install it to measure this backend"
        elif extra_installs(_EXTRAS[module], module):
            advice = f"install odearena's {_EXTRAS[module]} extra to measure this backend"
        else:
            advice = "it has no wheel for this system, so measure this backend on Linux"
        raise UnavailableError(f"{module} is not installed; {advice}")


def environment(
    framework: Framework, device: str, *, stock: bool, flags: str | None = None
) -> dict[str, str]:
    """Gives the variables that must be set before a worker starts the framework.

    `flags` are XLA's so far, if they are not those of this process.
    """
    flags = os.environ.get("XLA_FLAGS", "") if flags is None else flags
    return _for_speed(framework, device, stock=stock, flags=flags) | for_cold_calls(framework)


def for_cold_calls(framework: Framework) -> dict[str, str]:
    """Gives the variables without which a first call is not cold, or workers cannot take turns."""
    if framework == "torch":
        return {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"}
    if framework == "jax":
        return {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return {}


def for_reuse(framework: Framework, device: str, folder: Path) -> dict[str, str]:
    """Gives the variables with which a process shares its compiled code through that folder.

    For a GPU, XLA chooses kernels by timing them. Each process must make that choice for itself,
    or all would repeat the luck of the first.
    """
    if device != "cpu":
        return {}
    if framework == "torch":
        return {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "0", "TORCHINDUCTOR_CACHE_DIR": str(folder)}
    if framework == "jax":
        return {
            "JAX_ENABLE_COMPILATION_CACHE": "true",
            "JAX_COMPILATION_CACHE_DIR": str(folder),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
    return {}


def _for_speed(
    framework: Framework, device: str, *, stock: bool, flags: str = ""
) -> dict[str, str]:
    """Gives the variables that make JAX faster. `flags` are those that XLA already has."""
    if framework != "jax":
        return {}
    # As diffrax asks for timings, since raising needs a call back to the host.
    variables = {"EQX_ON_ERROR": "nan"}
    if device == "cpu":
        variables["JAX_PLATFORMS"] = "cpu"
        if not stock and _loop_flag_helps():
            variables["XLA_FLAGS"] = _with_loop_flag(flags)
    elif not stock:
        is_users_own = COMMAND_BUFFERS in flags
        variables["XLA_FLAGS"] = flags if is_users_own else f"{flags} {GPU_LOOP_FLAG}".strip()
    return variables


def for_program(framework: Framework, device: str, dtype: str, *, stock: bool) -> dict[str, str]:
    """Gives the variables with which an exported program runs as a worker does."""
    variables = _for_speed(framework, device, stock=stock)
    if framework == "jax":
        variables["JAX_ENABLE_X64"] = "1" if dtype == "float64" else "0"
        if device != "cpu":
            variables["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    return variables


def uses_loop_flag(framework: Framework, device: str) -> bool:
    """Tells whether JAX has that device's loop flag in this process."""
    mark = LOOP_THRESHOLD if device == "cpu" else "+WHILE"
    return framework == "jax" and mark in os.environ.get("XLA_FLAGS", "")


def _loop_flag_helps() -> bool:
    """The flag has XLA compile a small loop as one kernel. From 0.12 on, JAX is as fast without."""
    installed = versions(["jaxlib"]).get("jaxlib")
    return installed is not None and Version(installed) < Version("0.12")


def _with_loop_flag(flags: str) -> str:
    if LOOP_THRESHOLD in flags:
        return flags
    if XLA_OPTIONS in flags:
        return flags.replace(XLA_OPTIONS, f"{LOOP_FLAG},", 1)
    return f"{flags} {LOOP_FLAG}".strip()


def start(backend: Plugin, device: str, dtype: str) -> str:
    """Imports the libraries and wakes the device, off every clock. Gives the device's name."""
    require_usable(backend, device, dtype)
    for module in modules_of(backend):
        try:
            importlib.import_module(module)
        except (ImportError, OSError) as error:
            raise UnavailableError(f"{module} cannot be imported: {one_line(error)}") from None
    _set_precision(backend.framework, dtype)
    return wake(backend.framework, device)


def _set_precision(framework: Framework, dtype: str) -> None:
    """Sets the dtype, and turns off TF32, which has three digits and is JAX's default on a card."""
    if framework == "jax":
        import jax

        config: Any = jax.config
        # Off for float32, where a float64 time would promote the state.
        config.update("jax_enable_x64", dtype == "float64")
        config.update("jax_default_matmul_precision", "highest")
    elif framework == "torch":
        import torch

        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False


def wake(framework: Framework, device: str) -> str:
    """Sends a first array to the device and back, and gives the device's name."""
    name = None
    if framework == "jax":
        import jax

        found = jax_device(device)
        jax.device_put(0.0, found).block_until_ready()
        name = None if found.platform == "cpu" else str(found.device_kind)
    elif framework == "torch":
        import torch

        placed = torch_device(device)
        torch.zeros(1, device=placed).cpu()
        name = None if placed.type == "cpu" else torch.cuda.get_device_name(placed)
    return name or cpu_name()


@cache
def compilation_counter(framework: Framework) -> Callable[[], int]:
    """Gives a function that counts what JAX and torch.compile have traced or compiled."""
    events: list[str] = []

    def listen(event: str, duration_secs: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            events.append(event)

    def graphs() -> int:
        dynamo = sys.modules.get("torch._dynamo.utils")
        return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0

    if framework == "torch":
        return graphs
    if framework == "jax":
        import jax.monitoring

        jax.monitoring.register_event_duration_secs_listener(listen)
    return events.__len__
