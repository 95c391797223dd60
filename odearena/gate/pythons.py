"""Finds a side's Python, asks it what it would import, and makes a venv on top of it."""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import InputError
from odearena.execution.log import LogReader, add_to_log, last_line
from odearena.execution.processes import APART, SCRATCH_VARIABLE, end_family, guard
from odearena.gate.checkout import outside_git

# This program runs in the other Python, which may have no odearena. It reads the names of packages
# from its input, and prints the fields of an Installation.
_INSPECTION = """
import importlib.metadata, importlib.util, json, site, sys, sysconfig
from urllib.parse import urlparse
from urllib.request import url2pathname

names = set(json.load(sys.stdin))
built_from = {}
for package in importlib.metadata.distributions() if names else ():
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if "dir_info" in origin:
        tops = (package.read_text("top_level.txt") or "").split()
        tops += [file.parts[0].removesuffix(".py") for file in package.files or ()]
        built_from |= dict.fromkeys(tops, url2pathname(urlparse(origin["url"]).path))
places = {}
for name in filter(str.isidentifier, names | built_from.keys() | {"odearena", "pip"}):
    try:
        if spec := importlib.util.find_spec(name):
            places[name] = [*(spec.submodule_search_locations or [spec.origin or ""])]
    except Exception:
        pass
user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
sites = user + site.getsitepackages()
print(json.dumps([sites, sysconfig.get_path("purelib"), places, built_from]))
"""


class Installation(NamedTuple):
    """What a Python would import."""

    sites: list[str]  # all its folders of installed packages
    own_site: str  # the one that it installs into
    places: dict[str, list[str]]  # the folders or the file of each package that was asked for
    built_from: dict[str, str]  # the folder that each package was installed from, if it was one


def inspect_python(python: Path, names: Collection[str] = ()) -> Installation:
    """Asks a Python where it would find those packages, and odearena and pip."""
    answer = _run(python, "-P", "-c", _INSPECTION, given=json.dumps(list(names)))
    try:
        return Installation(*json.loads(answer.splitlines()[-1]))
    except (ValueError, IndexError, TypeError):
        raise InputError(f"{python}: is not Python 3.11 or newer") from None


def find_python(given: str, flag: str) -> Path:
    """The Python that a command, a path or an environment's folder names.

    A link is not resolved, since its own place tells Python which venv it is in.
    """
    executable = _python_in(Path(given)) if Path(given).is_dir() else shutil.which(given)
    if executable is None:
        raise InputError(f"{flag} {given}: there is no such Python")
    python = Path(executable).absolute()
    inspect_python(python)  # which raises if it cannot be used
    return python


def _python_in(environment: Path) -> str | None:
    name = "python.exe" if os.name == "nt" else "python"
    for folder in ("bin", "Scripts", ""):  # on Windows it is in Scripts, or for conda at the top
        if executable := shutil.which(str(environment / folder / name)):
            return executable
    return None


def layered(python: Path, folder: Path, between: Collection[Path] = ()) -> tuple[Path, Path]:
    """Makes a venv in `folder` that sees the packages of `python` behind its own.

    The folders in `between` come after its own packages, and before the outer ones. The result is
    the venv's Python, and the folder of its own packages.
    """
    outer = inspect_python(python)
    borrows_pip = "pip" in outer.places
    flags = ["--without-pip"] if borrows_pip else []
    _run(python, "-m", "venv", *flags, str(folder))
    inner = Path(str(_python_in(folder)))
    site = Path(inspect_python(inner).own_site)
    lines = [f"import sys; sys.path.append({str(path)!a})\n" for path in between]
    lines += [f"import site; site.addsitedir({outer_site!a})\n" for outer_site in outer.sites]
    # Its name sorts last, so that an editable install in this venv comes before the outer packages.
    (site / "~outer.pth").write_text("".join(lines), encoding="utf-8")
    if borrows_pip:
        _write_pip_commands(inner)
    return inner, site


def _write_pip_commands(python: Path) -> None:
    """Gives a venv its own `pip` and `pip3`, since the outer ones would install outside it."""
    if os.name == "nt":
        suffix = ".bat"
        text = '@"%~dp0python.exe" -m pip %*\n'
    else:
        suffix = ""
        text = f'#!/bin/sh\nexec {shlex.quote(str(python))} -m pip "$@"\n'
    for name in ("pip", "pip3"):
        script = python.with_name(name + suffix)
        script.write_text(text, encoding="utf-8")
        script.chmod(0o755)


def activated(python: Path) -> dict[str, str]:
    """The variables that activating this Python's venv would set."""
    path = os.pathsep.join([str(python.parent), os.environ.get("PATH", "")])
    return {"PATH": path, "VIRTUAL_ENV": str(python.parents[1])}


def install(
    command: str, folder: Path, variables: dict[str, str], scratch: Path, log: Path
) -> tuple[int, str]:
    """Runs the user's command in the user's shell, and gives its exit status and last line."""
    process = subprocess.Popen(
        command,
        shell=True,
        cwd=folder,
        env=outside_git() | variables | {SCRATCH_VARIABLE: str(scratch)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **APART,
    )
    reader = LogReader(process.stdout, log)
    with guard(process.pid, scratch):
        try:
            status = process.wait()
        finally:
            end_family(process.pid, scratch)
    reader.join(1)
    add_to_log(log, f"\n[the command exited with status {status}]\n".encode())
    return status, last_line(reader.latest)


def _run(python: Path, *words: str, given: str = "") -> str:
    try:
        done = subprocess.run(
            [python, *words], capture_output=True, text=True, input=given, check=False
        )
    except OSError as error:
        raise InputError(f"{python}: cannot be run: {error.strerror}") from None
    if done.returncode:
        lines = (done.stderr or done.stdout).strip().splitlines()
        cause = lines[0] if lines else "no message"
        raise InputError(f"{python}: should be Python 3.11 or newer, and failed: {cause}")
    return done.stdout
