"""One of the gate's two versions: its files, its Python, and the path that it imports from."""

import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from odearena.base.errors import InputError
from odearena.catalog.problems import is_bare_name, split_options
from odearena.gate import checkout
from odearena.gate.harness import provide_odearena
from odearena.gate.pythons import Installation, activated, inspect_python, install, layered
from odearena.store.imports import is_installed_copy

_VERSION_FILES = ("_version.py", "version.py", "__version__.py")


@dataclass
class Version:
    """A commit, the working tree or a Python. `set_up` fills in the fields from `copy` on."""

    side: str  # "base" or "head"
    python: Path = field(default_factory=lambda: Path(sys.executable))
    root: Path | None = None  # the user's repository; None if both sides use the files in place
    ref: str | None = None  # None for the working tree
    commit: str | None = None
    copy: Path | None = None  # its own clone of the repository
    scratch: Path | None = None  # the folder that holds that clone, and all else made for it
    site: Path = Path()  # the folder of its Python's own packages
    variables: dict[str, str] = field(default_factory=dict)  # that its process gets
    provides: set[str] = field(default_factory=set)  # the packages that its clone or install brings
    installed: set[str] = field(default_factory=set)  # the packages in `site`
    # The packages that had been installed from the working tree before the gate began.
    built_from_repository: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        if not self.root:
            return str(self.python)
        if not self.commit:
            return "the working tree"
        if self.ref == self.commit:
            return self.commit[:10]
        return f"{self.ref} ({self.commit[:10]})"

    @property
    def name(self) -> str:
        """Its side and its code, as the subject of a message."""
        return f"the {self.side}, {self},"

    @property
    def folder(self) -> Path:
        """Its own copy of the current folder."""
        return self.place(Path.cwd())

    def place(self, path: Path) -> Path:
        """This version's own copy of one of the user's paths. A path outside the repository stays.

        The last part is not resolved, since it may be a link that differs between the versions.
        """
        absolute = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
        if self.root and self.copy and absolute.is_relative_to(self.root):
            return self.copy / absolute.relative_to(self.root)
        return absolute

    def original(self, path: Path) -> Path:
        """The user's own file, for a path in this version's clone."""
        if self.root and self.copy and path.is_relative_to(self.copy):
            return self.root / path.relative_to(self.copy)
        return path

    def owns(self, path: Path) -> bool:
        """Whether the path lies in what was made for this version."""
        return self.scratch is not None and path.is_relative_to(self.scratch)

    def is_in_working_tree(self, path: Path) -> bool:
        """True for a library that is installed in place, and not for one in a venv in the tree."""
        if self.root is None or not path.is_relative_to(self.root):
            return False
        relative = path.relative_to(self.root)
        below_root = [self.root / folder for folder in (relative, *relative.parents)][:-1]
        return not (any(map(_is_environment, below_root)) or is_installed_copy(relative))

    def set_up(
        self,
        scratch: Path,
        install_command: str | None,
        named_files: Collection[Path],
        log: Path,
        tell: Callable[[str], None],
    ) -> None:
        """Clones and installs the version in the new folder `scratch`, and sets its variables.

        `named_files` are the problems and backends on the command line. It raises InputError if the
        version cannot be built, and the output of `install_command` is then in `log`.
        """
        scratch.mkdir()
        self.scratch = scratch
        if self.root:
            self._clone(self.root, scratch)
        else:
            self.variables["PYTHONDONTWRITEBYTECODE"] = "1"  # the files are the user's own

        # A problem or backend file must not be imported in place of a library of the same name.
        hidden = _module_names(named_files) | sys.stdlib_module_names
        source_folders = [self.copy, self.copy / "src"] if self.copy else []
        self.provides = {name for folder in source_folders for name in _packages(folder)} - hidden
        outer = inspect_python(self.python, _names_in(self.copy) - hidden if self.copy else ())
        self.site = Path(outer.own_site).resolve()
        self.built_from_repository = {
            name
            for name, folder in outer.built_from.items()
            if self.is_in_working_tree(Path(folder).resolve())
        }

        # An install decides for itself what can be imported, since a source tree may need building.
        folders = [] if install_command else list(source_folders)
        folders += self._in_place_of_working_tree(outer)
        folders += self._folders_of_missing(named_files)
        import_folders = [
            _without(hidden, folder, scratch / f".view{number}")
            for number, folder in enumerate(dict.fromkeys(folders))
        ]
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        python_path = [self.place(Path(entry)) for entry in inherited]
        if install_command:
            tell(f"{self.side}: installing")  # the command itself may hold a password
            self._install(install_command, scratch, import_folders, log)
        else:
            python_path += import_folders
        self.installed = set(_packages(self.site))

        harness = scratch / ".harness"
        provide_odearena(self.name, self.python, self.copy, harness)
        self.variables["PYTHONPATH"] = os.pathsep.join(map(str, [harness, *python_path]))

    def _clone(self, root: Path, scratch: Path) -> None:
        self.copy = scratch / (root.name or "repository")
        if self.commit:
            checkout.check_out(root, self.commit, self.copy)
        else:
            checkout.copy_working_tree(root, self.copy)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._bring_version_files(root)

    def _bring_version_files(self, root: Path) -> None:
        """Copies the version files that a build writes, git ignores, and a package needs."""
        patterns = [f":(glob)**/{name}" for name in _VERSION_FILES]
        for file in checkout.ignored_files(root, *patterns):
            copy = self.place(file)
            if copy.with_name("__init__.py").exists() and not copy.exists():
                shutil.copy(file, copy)

    def _in_place_of_working_tree(self, outer: Installation) -> Iterator[Path]:
        """The folders from which to import its own copy of each library installed in place."""
        assert self.scratch is not None
        for name, places in outer.places.items():
            absolute_places = [Path(place) for place in places if Path(place).is_absolute()]
            for place in map(Path.resolve, absolute_places):
                copy = self.place(place)
                if name == "odearena" or not self.is_in_working_tree(place) or not copy.exists():
                    continue
                self.provides.add(name)
                if copy.stem == name:
                    yield copy.parent
                else:  # a build can import a folder under another name
                    view = self.scratch / f".as-{name}"
                    view.mkdir(exist_ok=True)
                    _link(copy, view / f"{name}{copy.suffix}")
                    yield view

    def _folders_of_missing(self, named_files: Collection[Path]) -> Iterator[Path]:
        """Its own folders for the Python files that it lacks, and will take from another version.

        Such a file would otherwise import that other version's modules from beside it.
        """
        for file in named_files:
            copy = self.place(file)
            is_missing = self.owns(copy) and copy.parent.is_dir() and not copy.exists()
            if file.suffix == ".py" and is_missing:
                yield copy.parent

    def _install(self, command: str, scratch: Path, import_folders: list[Path], log: Path) -> None:
        """Runs the user's command in a new venv, which becomes this version's Python."""
        self.python, self.site = layered(self.python, scratch / ".venv", import_folders)
        self.variables |= activated(self.python)
        variables = self.variables | {"ODEARENA_SIDE": self.side}
        status, last_line = install(command, self.folder, variables, scratch, log)
        if status:
            raise InputError(
                f"--install: the command exited with status {status} on the {self.side}: "
                f"{last_line} (its output is in {log})"
            )
        self.provides |= set(_packages(self.site))


def with_place(word: str, move: Callable[[Path], Path]) -> str:
    """A problem or a backend as it was typed, with its path moved. A built-in name stays."""
    name, options = split_options(word)
    if is_bare_name(name):
        return word
    return ":".join([str(move(Path(name))), *options])


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _module_names(files: Collection[Path]) -> set[str]:
    """The names by which those that are Python files would be imported. Options are cut off."""
    return {file.name.partition(":")[0].removesuffix(".py") for file in files if ".py" in file.name}


def _without(modules: set[str], folder: Path, view: Path) -> Path:
    """A folder to import from that lacks those modules, so that casadi.py does not hide CasADi.

    If the folder has any of them, this makes `view`, which holds links to all the rest.
    """
    unwanted = [path for path in folder.glob("*.py") if path.stem in modules]
    if not unwanted:
        return folder
    view.mkdir()
    for path in folder.iterdir():
        if path not in unwanted:
            _link(path, view / path.name)
    return view


def _link(path: Path, link: Path) -> None:
    try:
        link.symlink_to(path, target_is_directory=path.is_dir())
    except (OSError, NotImplementedError, AttributeError):  # Windows wants a privilege for links
        if path.is_dir():
            shutil.copytree(path, link)
        else:
            shutil.copy2(path, link)


def _packages(folder: Path) -> Iterator[str]:
    """The names of the modules and packages at the top of the folder."""
    yield from (path.stem for path in folder.glob("*.py"))
    yield from (path.parent.name for path in folder.glob("*/__init__.py"))


def _names_in(clone: Path) -> set[str]:
    """All names that a package or a module in the repository could be imported by."""
    modules = (file.relative_to(clone).with_suffix("") for file in clone.rglob("*.py"))
    return {name for module in modules for name in module.parts if not name.startswith("__")}
