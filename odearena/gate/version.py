"""One of the two versions: where its files are, and how its Python is started."""

import os
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from odearena.catalog import is_bare_name, split_options
from odearena.errors import InputError
from odearena.execution.log import last_line
from odearena.gate import checkout, environment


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
        if not environment.provide_odearena(self.python, self.copy, harness):
            self.warnings.append(
                f"The {self.side}'s odearena is older than the gate, so only its backends and "
                "problems were used, with this odearena around them."
            )
        self.variables["PYTHONPATH"] = os.pathsep.join(map(str, [harness, *paths]))

    def _install(self, command: str, venv: Path, log: Path) -> None:
        self.python, site = environment.layered(self.python, venv)
        self.variables |= environment.activated(self.python)
        named = self.variables | {"ODEARENA_SIDE": self.side}
        if status := environment.install(command, self.folder, named, log):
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
    for path in folder.iterdir():
        if not (path.suffix == ".py" and path.stem in modules):
            (view / path.name).symlink_to(path)
    return view


def _packages(folder: Path) -> Iterator[str]:
    yield from (path.stem for path in folder.glob("*.py"))
    yield from (path.parent.name for path in folder.glob("*/__init__.py"))
