"""Where odearena is and what it needs, also for a checkout that no installer has checked."""

import importlib.metadata
import importlib.resources
import importlib.util
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from odearena.base.errors import InputError

if TYPE_CHECKING:
    from packaging.requirements import Requirement

# The libraries of the backends are not among these: without one, the others can be measured.
BASIC = (
    "beautifulsoup4",
    "cloudpickle",
    "filelock",
    "numpy",
    "packaging",
    "pandas",
    "platformdirs",
    "psutil",
    "rich",
    "scipy",
)
RECORDING = ("jinja2", "pytest", "pytest-benchmark", "tabulate", "threadpoolctl")
DRAWING = ("matplotlib", "pillow", "seaborn")
_MODULES = {
    "beautifulsoup4": "bs4",
    "pillow": "PIL",
    "pytest-benchmark": "pytest_benchmark",
}
# An interrupted pip leaves a .dist-info without METADATA, which each Python meets in its own way.
NO_METADATA = (importlib.metadata.PackageNotFoundError, FileNotFoundError, KeyError)


class Project(NamedTuple):
    version: str
    dependencies: list[str]  # those of the extras too
    checkout: Path | None = None


@cache
def project() -> Project:
    """From pyproject.toml in a checkout, and otherwise from what the installer wrote."""
    root = Path(__file__).parents[2]
    with suppress(OSError, ValueError, KeyError):
        about = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        if about["name"] == "odearena":
            dependencies = list(about["dependencies"])
            for of_extra in about["optional-dependencies"].values():
                dependencies += of_extra
            return Project(about["version"], dependencies, root)
    with suppress(*NO_METADATA):
        installed = importlib.metadata.distribution("odearena")
        return Project(installed.version, installed.requires or [])
    return Project("unknown", [])


def require(packages: Iterable[str], needed_by: str) -> None:
    if found := [each for each in map(shortfall, packages) if each]:
        advice = f"install or upgrade {'them' if len(found) > 1 else 'it'} with pip"
        raise InputError(f"{needed_by}: {'; '.join(found)}; {advice}")


def shortfall(package: str) -> str:
    """Says that the package is missing, or older than odearena or an extra allows, or is empty."""
    if not is_installed(_MODULES.get(package, package)):
        return f"{package} is not installed"
    if not is_installed("packaging"):  # which is then the shortfall to mend first
        return ""
    from packaging.version import InvalidVersion, Version

    wanted = _requirements_on(package)
    for least in (s.version for each in wanted for s in each.specifier if s.operator == ">="):
        with suppress(*NO_METADATA, InvalidVersion, TypeError):
            version = importlib.metadata.version(package)
            if Version(Version(version).base_version) < Version(least):
                return f"{package} {version} is too old, since odearena needs {least} or newer"
    return ""


def extra_installs(extra: str, package: str) -> bool:
    """Whether the extra brings its package on this system, as far as odearena's metadata tell."""
    markers = [each.marker for each in _requirements_on(package)]
    return not markers or any(each is None or each.evaluate({"extra": extra}) for each in markers)


def _requirements_on(package: str) -> list["Requirement"]:
    from packaging.requirements import Requirement

    return [each for each in map(Requirement, project().dependencies) if each.name == package]


def is_installed(module: str) -> bool:
    """Told without importing it."""
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def builtin_folder(name: str) -> Path:
    try:
        return Path(str(importlib.resources.files(f"odearena.{name}")))
    except ModuleNotFoundError:  # a checkout in the current folder hides the installed package
        return Path(__file__).parents[2] / name
