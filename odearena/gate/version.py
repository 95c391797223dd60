"""One of the gate's two versions: its files, the Python that it runs in, and its odearena."""

import compileall
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from odearena.base.errors import InputError
from odearena.base.requirements import builtin_folder, project
from odearena.catalog.problems import is_bare_name, split_options
from odearena.gate import checkout
from odearena.gate.pythons import Installation, activated, install, layered, look
from odearena.store.imports import is_installed_copy

SIDE_MODULE = "odearena.cli.side"
_VERSION_FILES = ("_version.py", "version.py", "__version__.py")


@dataclass
class Version:
    side: str  # "base" or "head"
    python: Path = field(default_factory=lambda: Path(sys.executable))
    root: Path | None = None  # the user's repository; None if both sides use the files in place
    ref: str | None = None  # None for the working tree
    commit: str | None = None
    copy: Path | None = None  # of the repository
    scratch: Path | None = None  # which holds that copy, and all else that was made for it
    site: Path = Path()  # where its Python's own packages are
    variables: dict[str, str] = field(default_factory=dict)
    provides: set[str] = field(default_factory=set)  # the packages that its copy or install brings
    installed: set[str] = field(default_factory=set)  # the packages in `site`
    built_from_repository: set[str] = field(default_factory=set)  # before the gate began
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

    def original(self, path: Path) -> Path:
        """The user's own file, for a path in this version's copy."""
        if self.root and self.copy and path.is_relative_to(self.copy):
            return self.root / path.relative_to(self.copy)
        return path

    def owns(self, path: Path) -> bool:
        return self.scratch is not None and path.is_relative_to(self.scratch)

    def is_in_working_tree(self, path: Path) -> bool:
        """A library that is installed in place is, and one in a venv within the tree is not."""
        if self.root is None or not path.is_relative_to(self.root):
            return False
        within = path.relative_to(self.root)
        folders = [self.root / each for each in (within, *within.parents)][:-1]
        is_in_venv = any(
            (x / name).exists() for x in folders for name in ("pyvenv.cfg", "conda-meta")
        )
        return not (is_in_venv or is_installed_copy(within))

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
        self.scratch = scratch
        if self.root:
            self.copy = scratch / (self.root.name or "repository")
            if self.commit:
                checkout.check_out(self.root, self.commit, self.copy)
            else:
                checkout.copy_working_tree(self.root, self.copy)
            self.folder.mkdir(parents=True, exist_ok=True)
            self._bring_version_files(self.root)
        else:
            self.variables["PYTHONDONTWRITEBYTECODE"] = "1"  # the files are the user's own
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        paths = [self.place(Path(entry)) for entry in inherited]
        hidden = {
            path.name.partition(":")[0].removesuffix(".py") for path in named if ".py" in path.name
        }
        hidden |= sys.stdlib_module_names
        sources = [self.copy, self.copy / "src"] if self.copy else []
        self.provides = {name for folder in sources for name in _packages(folder)} - hidden
        outer = look(self.python, _names_in(self.copy) - hidden if self.copy else ())
        self.site = Path(outer.own_site).resolve()
        self.built_from_repository = {
            name
            for name, folder in outer.built_from.items()
            if self.is_in_working_tree(Path(folder).resolve())
        }
        # An install decides for itself what can be imported: a source tree may need building.
        folders = [*([] if command else sources), *self._in_place_of_working_tree(outer)]
        # A backend file that it borrows would otherwise bring the lender's modules from beside it.
        lacking = (self.place(path) for path in named if path.suffix == ".py")
        folders += [
            x.parent for x in lacking if self.owns(x) and x.parent.is_dir() and not x.exists()
        ]
        own = [
            _without(hidden, folder, scratch / f".view{k}")
            for k, folder in enumerate(dict.fromkeys(folders))
        ]
        if command:
            tell(f"{self.side}: installing")  # the command itself may hold a password
            self._install(command, scratch, own, log)
        else:
            paths += own
        self.installed = set(_packages(self.site))
        harness = scratch / ".harness"
        if not provide_odearena(self.python, self.copy, harness):
            self.warnings.append(
                f"The {self.side}'s odearena is older than the gate, so only its backends and "
                "problems were used, with this odearena around them."
            )
        self.variables["PYTHONPATH"] = os.pathsep.join(map(str, [harness, *paths]))

    def _bring_version_files(self, root: Path) -> None:
        """A build writes such a file. git ignores it, and the package needs it to be imported."""
        for file in checkout.ignored_files(root, *(f":(glob)**/{name}" for name in _VERSION_FILES)):
            if (own := self.place(file)).with_name("__init__.py").exists() and not own.exists():
                shutil.copy(file, own)

    def _in_place_of_working_tree(self, outer: Installation) -> Iterator[Path]:
        """The folders from which to import its own copy of each library installed in place."""
        assert self.scratch is not None
        for name, places in outer.places.items():
            for place in (Path(each).resolve() for each in places if Path(each).is_absolute()):
                own = self.place(place)
                if name == "odearena" or not self.is_in_working_tree(place) or not own.exists():
                    continue
                self.provides.add(name)
                if own.stem == name:
                    yield own.parent
                else:  # a build can give a folder another name
                    (view := self.scratch / f".as-{name}").mkdir(exist_ok=True)
                    _link(own, view / f"{name}{own.suffix}")
                    yield view

    def _install(self, command: str, scratch: Path, behind: list[Path], log: Path) -> None:
        self.python, self.site = layered(self.python, scratch / ".venv", behind)
        self.variables |= activated(self.python)
        named = self.variables | {"ODEARENA_SIDE": self.side}
        status, said = install(command, self.folder, named, scratch, log)
        if status:
            raise InputError(
                f"--install: the command exited with status {status} on the {self.side}: "
                f"{said} (its output is in {log})"
            )
        self.provides |= set(_packages(self.site))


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
        _link(path, view / path.name)
    return view


def _link(path: Path, link: Path) -> None:
    try:
        link.symlink_to(path, target_is_directory=path.is_dir())
    except (OSError, NotImplementedError, AttributeError):  # Windows wants a privilege for it
        (shutil.copytree if path.is_dir() else shutil.copy2)(path, link)


def _packages(folder: Path) -> Iterator[str]:
    yield from (path.stem for path in folder.glob("*.py"))
    yield from (path.parent.name for path in folder.glob("*/__init__.py"))


def _names_in(copy: Path) -> set[str]:
    """All names that a package or a module in the repository could be imported by."""
    files = (file.relative_to(copy).with_suffix("") for file in copy.rglob("*.py"))
    return {name for file in files for name in file.parts if not name.startswith("__")}


def provide_odearena(python: Path, checkout: Path | None, target: Path) -> bool:
    """Puts an odearena into `target`, unless the side's Python has the one that it should use.

    That is the checkout's, if this is odearena's own repository. One that is too old to take
    turns gives its backends and problems to ours, and then the answer is False.
    """
    in_checkout = checkout is not None and (checkout / "odearena" / "cli" / "main.py").exists()
    if checkout and in_checkout:
        own: Path | None = checkout / "odearena"
    else:
        own = next(map(Path, look(python).places.get("odearena", [])), None)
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
