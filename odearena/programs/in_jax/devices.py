"""JAX's devices, and why it sees no GPU if it sees none."""

import importlib
import logging
import os
import pkgutil
import re
import sys
from contextlib import suppress
from importlib.metadata import entry_points
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING

from odearena.base.errors import UnavailableError, as_clause

if TYPE_CHECKING:
    import jax

_GPU_PLATFORMS = ("cuda", "rocm", "oneapi")
_NO_SUCH_PLATFORM = "Unknown backend"  # JAX's error begins so, whatever the cause was.
# JAX raises a failure to start only once, and then goes on without that platform.
_causes: dict[str, str] = {}


def jax_device(device: str) -> "jax.Device":
    """Gives JAX's own object for a device that is spelt as in Settings, such as "gpu:1".

    If JAX has no such device, this raises an error that makes the row `unavailable`.
    """
    import jax

    platform, _, index = device.partition(":")
    try:
        found = jax.devices(platform)
    # JAX fails an assertion if JAX_PLATFORMS names only platforms that it has to skip.
    except (RuntimeError, AssertionError) as error:
        if platform not in _causes:
            _causes[platform] = _why_no_gpu(error) if platform == "gpu" else _told(error)
        raise UnavailableError(f"JAX sees no {device.upper()}: {_causes[platform]}") from error
    if int(index or 0) >= len(found):
        raise UnavailableError(f"JAX sees no {device.upper()}: it has only {len(found)}")
    return found[int(index or 0)]


def _why_no_gpu(error: Exception) -> str:
    """The cause in JAX's own words. The error of `jax.devices("gpu")` often leaves it out."""
    plugins = _gpu_plugins()
    causes = [*_stored_errors(), *_errors_of_plugins(plugins)]
    if not causes or not str(error).startswith(_NO_SUCH_PLATFORM):
        causes.append(_told(error))
    if platforms := os.environ.get("JAX_PLATFORMS"):
        causes.append(f"JAX_PLATFORMS is {platforms!r}")
    if not plugins and not _has_gpu_factory():
        if sys.platform == "linux":
            causes.append("its CUDA plug-in is not installed, and comes with odearena's cuda extra")
        else:
            causes.append("its CUDA plug-in exists only for Linux")
    return "; ".join(causes)


def _stored_errors() -> list[str]:
    """JAX gives the error of a platform that failed quietly only if it is asked for by name."""
    import jax

    errors = []
    for platform in _GPU_PLATFORMS:
        try:
            jax.devices(platform)
        except (RuntimeError, AssertionError) as error:
            if str(error).startswith(f"Backend '{platform}' failed"):
                errors.append(_told(error))
    return errors


def _gpu_plugins() -> list[str]:
    """The modules of JAX's plug-ins for a GPU, from the two places in which JAX looks."""
    names = {entry.value for entry in entry_points(group="jax_plugins")}
    with suppress(ImportError):
        folders = importlib.import_module("jax_plugins").__path__
        names |= {module.name for module in pkgutil.iter_modules(folders, "jax_plugins.")}
    return sorted(name for name in names if re.search("|".join(_GPU_PLATFORMS), name))


def _has_gpu_factory() -> bool:
    """Whether a plug-in got as far as registering its platform. JAX has no public way to ask."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    factories = getattr(bridge, "_backend_factories", {})
    return any(platform in factories for platform in _GPU_PLATFORMS)


def _errors_of_plugins(plugins: list[str]) -> list[str]:
    """Why they did not register, as with a driver that is too old.

    That is only logged as JAX starts, which any earlier import may have made it do. So the plug-ins
    are started once more here.
    """
    if _has_gpu_factory():
        return []
    errors = []
    for name in plugins:
        log = BufferingHandler(capacity=100)
        log.setLevel(logging.WARNING)
        logging.getLogger(name).addHandler(log)
        try:
            importlib.import_module(name).initialize()
        except Exception as error:
            errors.append(f"{name} failed to start: {_told(error)}")
        finally:
            logging.getLogger(name).removeHandler(log)
        errors += [as_clause(record.getMessage()) for record in log.buffer]
    return errors


def _told(error: BaseException) -> str:
    """The whole message, with that of the error from which it was raised."""
    message = as_clause(str(error)) or type(error).__name__
    return f"{message} ({_told(error.__cause__)})" if error.__cause__ else message


def jax_label(array: "jax.Array") -> str:
    """Gives the device that holds a JAX array, spelt as in Settings."""
    import jax

    (holder,) = array.devices()
    return f"{holder.platform}:{jax.devices(holder.platform).index(holder)}"
