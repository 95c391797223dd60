"""The Pythons of the gate's sides: finding one, asking it what it has, and a venv on top of it."""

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

# This runs in the other Python, which may have no odearena.
_LOOK = """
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

    sites: list[str]
    own_site: str
    places: dict[str, list[str]]  # the folders or the file of each package that was asked for
    built_from: dict[str, str]  # the folder that each package was installed from, if it was one


def look(python: Path, names: Collection[str] = ()) -> Installation:
    """It always seeks odearena and pip, besides those packages."""
    answer = _run(python, "-P", "-c", _LOOK, given=json.dumps([*names]))
    try:
        return Installation(*json.loads(answer.splitlines()[-1]))
    except (ValueError, IndexError, TypeError):
        raise InputError(f"{python}: is not Python 3.11 or newer") from None


def find_python(given: str, flag: str) -> Path:
    """A command, a path, or an environment's folder. A link stays one: it names its venv."""
    found = _python_in(Path(given)) if Path(given).is_dir() else shutil.which(given)
    if found is None:
        raise InputError(f"{flag} {given}: there is no such Python")
    look(python := Path(found).absolute())
    return python


def _python_in(environment: Path) -> str | None:
    """On Windows it is in Scripts, or for conda at the top."""
    places = (environment / each / "python" for each in ("bin", "Scripts", ""))
    found = (shutil.which(f"{each}{'.exe' * (os.name == 'nt')}") for each in places)
    return next(filter(None, found), None)


def layered(python: Path, folder: Path, between: Collection[Path] = ()) -> tuple[Path, Path]:
    """Makes a venv that sees the packages of `python` behind its own. Gives its Python and site.

    The folders in `between` come after its own packages, and before the outer ones.
    """
    outer = look(python)
    has_pip = "pip" in outer.places
    _run(python, "-m", "venv", *["--without-pip"] * has_pip, str(folder))
    inner = Path(str(_python_in(folder)))
    site = Path(look(inner).own_site)
    # Last by name, so that an editable install in this venv comes before the outer packages.
    lines = [f"import sys; sys.path.append({str(each)!a})\n" for each in between]
    lines += [f"import site; site.addsitedir({each!a})\n" for each in outer.sites]
    (site / "~outer.pth").write_text("".join(lines), encoding="utf-8")
    for name in ("pip", "pip3") * has_pip:  # or the outer pip would install outside
        suffix, text = "", f'#!/bin/sh\nexec {shlex.quote(str(inner))} -m pip "$@"\n'
        if os.name == "nt":
            suffix, text = ".bat", '@"%~dp0python.exe" -m pip %*\n'
        (script := inner.with_name(name + suffix)).write_text(text, encoding="utf-8")
        script.chmod(0o755)
    return inner, site


def activated(python: Path) -> dict[str, str]:
    path = os.pathsep.join([str(python.parent), os.environ.get("PATH", "")])
    return {"PATH": path, "VIRTUAL_ENV": str(python.parents[1])}


def install(
    command: str, folder: Path, variables: dict[str, str], scratch: Path, log: Path
) -> tuple[int, str]:
    """Runs the user's command in the user's shell. Gives its exit status and its last line."""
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
        cause = ((done.stderr or done.stdout).strip().splitlines() or ["no message"])[0]
        raise InputError(f"{python}: should be Python 3.11 or newer, and failed: {cause}")
    return done.stdout
