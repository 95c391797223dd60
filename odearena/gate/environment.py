"""The Python that one side runs in: its own installs, and the odearena that measures it."""

import compileall
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from odearena.errors import InputError
from odearena.execution.connection import kill_group
from odearena.gate.checkout import outside_git
from odearena.requirements import builtin_folder, project

SIDE_MODULE = "odearena.cli.side"
_LOOK = """
import importlib.util, json, site, sys, sysconfig
ours = importlib.util.find_spec("odearena")
user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
print(json.dumps({
    "sites": user + site.getsitepackages(), "own_site": sysconfig.get_path("purelib"),
    "odearena": ours and ours.origin, "pip": bool(importlib.util.find_spec("pip")),
}))
"""


def find_python(given: str, flag: str) -> Path:
    """A command, a path, or an environment's folder. A link stays one: it names its venv."""
    found = shutil.which(str(Path(given, "bin", "python")) if Path(given).is_dir() else given)
    if found is None:
        raise InputError(f"{flag} {given}: there is no such Python")
    _look(python := Path(found).absolute())
    return python


def layered(python: Path, folder: Path) -> tuple[Path, Path]:
    """A new venv that sees the packages of `python` behind its own. Gives its Python and site."""
    outer, inner = _look(python), folder / "bin" / "python"
    _run(python, "-m", "venv", *["--without-pip"] * outer["pip"], str(folder))
    site = Path(_look(inner)["own_site"])
    # Last by name, so that an editable install in this venv comes before the outer packages.
    lines = [f"import site; site.addsitedir({each!r})\n" for each in outer["sites"]]
    (site / "~outer.pth").write_text("".join(lines), encoding="utf-8")
    for name in ("pip", "pip3") * outer["pip"]:  # or the outer pip would install outside
        script = folder / "bin" / name
        script.write_text(f'#!/bin/sh\nexec {shlex.quote(str(inner))} -m pip "$@"\n')
        script.chmod(0o755)
    return inner, site


def activated(python: Path) -> dict[str, str]:
    path = os.pathsep.join([str(python.parent), os.environ.get("PATH", "")])
    return {"PATH": path, "VIRTUAL_ENV": str(python.parents[1])}


def install(command: str, folder: Path, variables: dict[str, str], log: Path) -> int:
    """The user's command, in the user's shell syntax. Gives its exit status."""
    with log.open("wb") as stream:
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=folder,
            env=outside_git() | variables,
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return process.wait()
        finally:
            kill_group(process.pid)


def provide_odearena(python: Path, checkout: Path | None, target: Path) -> bool:
    """Puts an odearena into `target`, unless the side's Python has the one that it should use.

    That is the checkout's, if this is odearena's own repository. One that is too old to take
    turns gives its backends and problems to ours, and then the answer is False.
    """
    in_checkout = checkout is not None and (checkout / "odearena" / "backend.py").exists()
    if checkout and in_checkout:
        own: Path | None = checkout / "odearena"
    else:
        own = Path(origin).parent if (origin := _look(python)["odearena"]) else None
    able = own is not None and (own.parent / f"{SIDE_MODULE.replace('.', '/')}.py").exists()
    if able and not in_checkout:
        return True
    package = target / "odearena"
    shutil.copytree(own if own and able else Path(__file__).parents[1], package)
    for name in ("backends", "problems", "benches"):
        source = builtin_folder(name)
        if own and (able or name != "benches"):
            source = own / name if (own / name).is_dir() else own.parent / name
        shutil.rmtree(package / name, ignore_errors=True)
        shutil.copytree(source, package / name)
    compileall.compile_dir(package, quiet=2)
    version = project().version
    (metadata := target / f"odearena-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: odearena\nVersion: {version}\n"
    )
    return own is None or able


def _look(python: Path) -> dict[str, Any]:
    answer = _run(python, "-P", "-c", _LOOK)
    try:
        return dict(json.loads(answer.splitlines()[-1]))
    except (ValueError, IndexError, TypeError):
        raise InputError(f"{python}: is not Python 3.11 or newer") from None


def _run(python: Path, *words: str) -> str:
    try:
        done = subprocess.run(
            [python, *words], capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False
        )
    except OSError as error:
        raise InputError(f"{python}: cannot be run: {error.strerror}") from None
    if done.returncode:
        cause = ((done.stderr or done.stdout).strip().splitlines() or ["no message"])[0]
        raise InputError(f"{python}: should be Python 3.11 or newer, and failed: {cause}")
    return done.stdout
