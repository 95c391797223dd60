"""One of the gate's two versions: its files, the Python that it runs in, and its odearena."""

import compileall
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from odearena.catalog import is_bare_name, split_options
from odearena.errors import InputError
from odearena.execution.log import last_line
from odearena.execution.processes import APART, to_family
from odearena.gate import checkout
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


@dataclass
class Version:
    side: str  # "base" or "head"
    python: Path = field(default_factory=lambda: Path(sys.executable))
    root: Path | None = None  # the user's repository; None if both sides use the files in place
    ref: str | None = None  # None for the working tree
    commit: str | None = None
    copy: Path | None = None  # of the repository
    variables: dict[str, str] = field(default_factory=dict)
    provides: set[str] = field(default_factory=set)  # the packages that it was meant to bring
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        code = f"{self.ref} ({self.commit[:10]})" if self.commit else "the working tree"
        if self.commit and self.ref == self.commit:
            code = self.commit[:10]
        return code if self.root else str(self.python)

    @property
    def folder(self) -> Path:
        return self.place(Path.cwd())

    def place(self, path: Path) -> Path:
        """This version's own copy of a path of the user's."""
        whole = path.parent.resolve() / path.name if path.name != ".." else path.resolve()
        if self.root and self.copy and whole.is_relative_to(self.root):
            return self.copy / whole.relative_to(self.root)
        return whole

    def set_up(
        self,
        scratch: Path,
        command: str | None,
        named: Collection[Path],
        log: Path,
        tell: Callable[[str], None],
    ) -> None:
        """`named` are the problem and backend files, which are not for importing."""
        scratch.mkdir()
        if self.root:
            self.copy = scratch / (self.root.name or "repository")
            if self.commit:
                checkout.check_out(self.root, self.commit, self.copy)
            else:
                checkout.copy_working_tree(self.root, self.copy)
            self.folder.mkdir(parents=True, exist_ok=True)
        else:
            self.variables["PYTHONDONTWRITEBYTECODE"] = "1"  # the files are the user's own
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        paths = [self.place(Path(entry)) for entry in inherited]
        # An install decides for itself what can be imported: a source tree may need building.
        sources = [self.copy, self.copy / "src"] if self.copy else []
        hidden = {
            path.name.partition(":")[0].removesuffix(".py") for path in named if ".py" in path.name
        }
        hidden |= sys.stdlib_module_names
        self.provides = {name for folder in sources for name in _packages(folder)} - hidden
        if command:
            tell(f"{self.side}: {command}")
            self._install(command, scratch / ".venv", log)
        else:
            views = (scratch / f".view{k}" for k in range(len(sources)))
            paths += [_without(hidden, *pair) for pair in zip(sources, views, strict=True)]
        harness = scratch / ".harness"
        if not provide_odearena(self.python, self.copy, harness):
            self.warnings.append(
                f"The {self.side}'s odearena is older than the gate, so only its backends and "
                "problems were used, with this odearena around them."
            )
        self.variables["PYTHONPATH"] = os.pathsep.join(map(str, [harness, *paths]))

    def _install(self, command: str, venv: Path, log: Path) -> None:
        self.python, site = layered(self.python, venv)
        self.variables |= activated(self.python)
        named = self.variables | {"ODEARENA_SIDE": self.side}
        if status := install(command, self.folder, named, log):
            raise InputError(
                f"--install: the command exited with status {status} on the {self.side}: "
                f"{last_line(log.read_bytes())} (all of its output is in {log})"
            )
        self.provides |= set(_packages(site))


def with_place(word: str, move: Callable[[Path], Path]) -> str:
    """A problem or a backend as it was typed, with its path moved. A built-in name stays."""
    name, options = split_options(word)
    return word if is_bare_name(name) else ":".join([str(move(Path(name))), *options])


def _without(modules: set[str], folder: Path, view: Path) -> Path:
    """The folder, or links to the rest of it: a file named casadi.py must not hide CasADi."""
    if not any(path.stem in modules for path in folder.glob("*.py")):
        return folder

    view.mkdir()
    for path in (x for x in folder.iterdir() if not (x.suffix == ".py" and x.stem in modules)):
        try:
            (view / path.name).symlink_to(path, target_is_directory=path.is_dir())
        except (OSError, NotImplementedError, AttributeError):  # Windows wants a privilege for it
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, view / path.name)
    return view


def _packages(folder: Path) -> Iterator[str]:
    yield from (path.stem for path in folder.glob("*.py"))
    yield from (path.parent.name for path in folder.glob("*/__init__.py"))


def find_python(given: str, flag: str) -> Path:
    """A command, a path, or an environment's folder. A link stays one: it names its venv."""
    found = _python_in(Path(given)) if Path(given).is_dir() else shutil.which(given)
    if found is None:
        raise InputError(f"{flag} {given}: there is no such Python")
    _look(python := Path(found).absolute())
    return python


def _python_in(environment: Path) -> str | None:
    """On Windows it is in Scripts, or for conda at the top."""
    places = (environment / each / "python" for each in ("bin", "Scripts", ""))
    found = (shutil.which(f"{each}{'.exe' * (os.name == 'nt')}") for each in places)
    return next(filter(None, found), None)


def layered(python: Path, folder: Path) -> tuple[Path, Path]:
    """A new venv that sees the packages of `python` behind its own. Gives its Python and site."""
    outer = _look(python)
    _run(python, "-m", "venv", *["--without-pip"] * outer["pip"], str(folder))
    inner = Path(str(_python_in(folder)))
    site = Path(_look(inner)["own_site"])
    # Last by name, so that an editable install in this venv comes before the outer packages.
    lines = [f"import site; site.addsitedir({each!a})\n" for each in outer["sites"]]
    (site / "~outer.pth").write_text("".join(lines), encoding="utf-8")
    for name in ("pip", "pip3") * outer["pip"]:  # or the outer pip would install outside
        suffix, text = "", f'#!/bin/sh\nexec {shlex.quote(str(inner))} -m pip "$@"\n'
        if os.name == "nt":
            suffix, text = ".bat", '@"%~dp0python.exe" -m pip %*\n'
        (script := inner.with_name(name + suffix)).write_text(text, encoding="utf-8")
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
            **APART,
        )
        try:
            return process.wait()
        finally:
            to_family(process.pid, "kill")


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
