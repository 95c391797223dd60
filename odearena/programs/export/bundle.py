"""Gathers the source of all the functions and classes that a program needs, each under one name."""

import ast
import builtins
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from itertools import count
from types import ModuleType
from typing import Any

from odearena.base.errors import UnsupportedError
from odearena.programs.export import definitions
from odearena.programs.export.definitions import Import

# These have the functions that NumPy and SciPy make in C, which do not name their module.
_MODULES_OF_UFUNCS = ("numpy", "scipy.special")
_IMPORT_OF_ODEARENA = re.compile(r"^\s*(from|import) odearena\b", re.MULTILINE)


class ProgramSection(IntEnum):
    """The parts of a program, in their order."""

    PROBLEM = 1
    MODEL = 2
    LIBRARY = 3
    DRIVER = 4
    USE = 5
    DATA = 6


@dataclass
class TopLevel:
    section: ProgramSection
    text: str = ""
    needs: tuple[str, ...] = ()  # the names that must be defined before it is run


class Bundle:
    """The imports and the definitions of a program.

    What odearena defines is copied from its source, with all that it uses in turn. So is what a
    file defines that imports odearena, such as a backend's. All else is a library, and is imported.
    """

    def __init__(self, members: Collection[str]) -> None:
        """Of odearena's dataclasses, only the fields and methods in `members` are copied."""
        self.imports: set[Import] = set()
        self.definitions: dict[str, TopLevel] = {}
        self.used_members = {"__call__"}
        self._members = members
        self._names: dict[Hashable, str] = {}
        self._taken = set(dir(builtins))

    def claim(self, wanted: str, key: Hashable) -> str:
        """Gives the name of the thing with that key, which is `wanted` if that is still free."""
        if key not in self._names:
            candidates = (wanted if number == 1 else f"{wanted}_{number}" for number in count(1))
            self._names[key] = next(name for name in candidates if name not in self._taken)
            self._taken.add(self._names[key])
        return self._names[key]

    def keeps(self, kind: type, member: str) -> bool:
        """Tells whether the copy of a dataclass has that member."""
        return member in self._members or not kind.__module__.startswith("odearena.")

    def imported(self, entry: Import) -> str:
        """Imports it in the program, and gives its name there."""
        if entry.member and _is_copied(entry.module):
            return self.global_of(entry.module, entry.member)
        if _is_copied(entry.module):
            raise UnsupportedError(
                f"it imports the module {entry.module} whole; import the names that it uses from it"
            )
        target = entry.module if entry.member or entry.alias else entry.name
        name = self.claim(entry.name, (target, entry.member, entry.name))
        if name != entry.name and not (entry.member or entry.alias) and "." in entry.module:
            raise UnsupportedError(f"it has two meanings for the name {entry.name}; rename one")
        self.imports.add(entry if name == entry.name else entry._replace(alias=name))
        return name

    def module(self, module: ModuleType, name: str) -> str:
        return self.imported(Import(module.__name__, "", "" if name == module.__name__ else name))

    def name_of(self, value: Any) -> str:
        """Gives an expression for a function or a class, and copies or imports what that needs."""
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
        module = getattr(value, "__module__", None) or ""
        if _is_copied(module) and getattr(sys.modules[module], name, None) is value:
            return self.global_of(module, name)
        if getattr(builtins, name, None) is value:
            return name
        parts = module.split(".")
        public = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        for candidate in (*public, *_MODULES_OF_UFUNCS) if not _is_copied(module) else ():
            if candidate and getattr(importlib.import_module(candidate), name, None) is value:
                if candidate == "numpy":
                    return f"{self.imported(Import('numpy', '', 'np'))}.{name}"
                self.imported(Import(candidate))
                return f"{candidate}.{name}"
        if "<" in name:
            shown = name.replace(".<locals>", "")
            raise UnsupportedError(
                f"it calls {shown}, which is defined inside a function; define it at the top level "
                "of its file, and give it what it needs by functools.partial"
            )
        raise UnsupportedError(
            f"it holds a value of the type {type(value).__name__}, which cannot be written out; "
            "make that value in a top-level function, or use a dataclass"
        )

    def global_of(self, module: str, name: str) -> str:
        """Copies or imports one of a module's global names, and gives its name in the program."""
        bindings = definitions.top_level(module)[name]
        if all(isinstance(binding, Import) for binding in bindings):
            return [self.imported(entry) for entry in bindings if isinstance(entry, Import)][-1]
        key = (module, name)
        if key not in self._names:
            text = bindings[0]
            is_simple = len(bindings) == 1 and isinstance(text, str) and _binds_only(text, name)
            if not is_simple:
                raise UnsupportedError(
                    f"it uses {name}, which its file does not define in one plain statement"
                )
            section = (
                ProgramSection.DRIVER if module.startswith("odearena.") else ProgramSection.LIBRARY
            )
            self.copy(module, name, self.claim(name, key), section)
        return self._names[key]

    def copy(
        self,
        module: str,
        name: str,
        new_name: str,
        section: ProgramSection,
        resolve: Callable[[str], str | None] = lambda name: None,
    ) -> None:
        """Copies a definition under a new name. `resolve` may give the names that it uses."""
        (text,) = definitions.top_level(module)[name]
        assert isinstance(text, str)
        if module.startswith("odearena."):
            text = definitions.with_short_docstrings(text)
            if unused := definitions.dataclass_members(text).difference(self._members):
                text = definitions.without_members(text, unused)

        def name_in_program(used: str) -> str:
            if used == name:
                return new_name
            if resolved := resolve(used):
                return resolved
            return self.global_of(module, used) if used in definitions.top_level(module) else used

        self.define(new_name, text, section, name_in_program, module)

    def define(
        self,
        name: str,
        text: str,
        section: ProgramSection,
        resolve: Callable[[str], str],
        module: str = "",
        *,
        uses_members: bool = True,
    ) -> None:
        """Adds a definition, whose global names `resolve` turns into those of the program."""
        definition = self.definitions[name] = TopLevel(section)
        source = definitions.parsed(text, module)
        if uses_members and _IMPORT_OF_ODEARENA.search(source.text):
            raise UnsupportedError(f"{name} imports odearena; do that at the top of its file")
        if uses_members:
            self.used_members.update(source.member_names)
        names = {entry.name: self.imported(entry) for entry in source.imports}
        for use in source.uses:
            if use.node.id not in names:
                names[use.node.id] = resolve(use.node.id)
        changed = {new for old, new in names.items() if new != old}
        if hidden := changed & source.local_names:
            raise UnsupportedError(f"it has two meanings for the name {min(hidden)}; rename one")
        if own_name := getattr(source.statement, "name", None):
            names[own_name] = name
        definition.text = definitions.renamed(source, names)
        eager = (use for use in source.uses if use.is_eager and isinstance(use.node.ctx, ast.Load))
        definition.needs = tuple(names[use.node.id] for use in eager)

    def move(self, name: str, section: ProgramSection) -> None:
        """Puts a definition at the end of that section."""
        self.definitions[name] = replace(self.definitions.pop(name), section=section)

    def in_order(self) -> dict[ProgramSection, list[str]]:
        """Gives the definitions of each section, where each follows all that it needs to be run."""
        texts: dict[ProgramSection, list[str]] = {section: [] for section in ProgramSection}
        begun: set[str] = set()

        def add(name: str, section: ProgramSection) -> None:
            if name in self.definitions and name not in begun:
                begun.add(name)
                for needed in self.definitions[name].needs:
                    add(needed, section)
                texts[section].append(self.definitions[name].text)

        for section in ProgramSection:
            for name, definition in self.definitions.items():
                if definition.section == section:
                    add(name, section)
        return texts

    @property
    def refers_to_itself(self) -> bool:
        """Whether a class has its own name in an annotation, which must then not be evaluated."""
        return any(name in definition.needs for name, definition in self.definitions.items())


def _is_copied(module: str) -> bool:
    if module.partition(".")[0] == "odearena":
        return True
    return module in sys.modules and _imports_odearena(sys.modules[module])


@cache
def _imports_odearena(module: ModuleType) -> bool:
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):  # it is not written in Python
        return False
    return bool(_IMPORT_OF_ODEARENA.search(source))


@cache
def _binds_only(text: str, name: str) -> bool:
    statement = ast.parse(text).body[0]
    if isinstance(statement, ast.Assign):
        return [ast.unparse(target) for target in statement.targets] == [name]
    return isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.AnnAssign)


def import_lines(imports: Iterable[Import]) -> list[str]:
    """Writes the imports as they are usually sorted, with one line for each module."""
    plain = []
    members: dict[str, list[str]] = {}
    for entry in sorted(imports):
        alias = f" as {entry.alias}" if entry.alias not in ("", entry.member) else ""
        if entry.member:
            members.setdefault(entry.module, []).append(entry.member + alias)
        else:
            plain.append(f"import {entry.module}{alias}")
    listed = (f"from {module} import {', '.join(names)}" for module, names in members.items())
    return [*plain, *listed]
