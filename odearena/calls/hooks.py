"""Changes a module as soon as a script has imported it, and imports none itself.

A script may set variables that its framework reads at import, and it may bind a solver's name in
the very statement that imports it.
"""

import importlib.abc
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Change = Callable[[ModuleType], None]


class ImportHooks(importlib.abc.MetaPathFinder):
    """Stands first among the process's finders from the moment that it is made."""

    def __init__(self) -> None:
        self._changes: dict[str, list[Change]] = defaultdict(list)
        self._seeking: set[str] = set()
        sys.meta_path.insert(0, self)

    def after_import(self, name: str, change: Change) -> None:
        """Applies the change to that module once it is imported, or now if it is already."""
        if name in sys.modules:
            change(sys.modules[name])
        else:
            self._changes[name].append(change)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._changes or name in self._seeking:
            return None
        self._seeking.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._seeking.remove(name)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            execute(module)
            for change in self._changes.pop(module.__name__, ()):
                change(module)

        loader.exec_module = execute_and_change
        return spec
