"""Has Rumoca compile a file into flat equations, and puts what goes wrong into one message."""

import os
import re
import time
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from odearena.base.errors import InputError, nearest, suggest
from odearena.base.requirements import is_installed
from odearena.readers.modelica import deep_json
from odearena.readers.modelica.compiler import Compiler
from odearena.readers.modelica.sources import (
    Sources,
    with_derivatives_marked,
    without_each_equation,
    without_strays,
)
from odearena.readers.modelica.statements import with_checks_kept
from odearena.readers.section import Section
from odearena.readers.text import read_text

Tree = dict[str, Any]

_SEARCH_S = 3.0


@dataclass(frozen=True)
class Flat:
    file: Path
    text: str
    tree: Tree
    sources: Sources

    def error(self, near: Any, cause: str) -> InputError:
        """`near` is any part of the tree."""
        return InputError(f"{self.place(near)}: {cause}")

    def place(self, near: Any) -> str:
        span = _span(near)
        if not span:
            return str(self.file)
        return f"{self.file}, line {bisect_left(self._line_ends, span['start']) + 1}"

    def is_own(self, part: Tree, start: re.Pattern[bytes]) -> bool:
        """Whether the part starts with that text in the model's own file, not in a library."""
        span = _span(part)
        return span is not None and bool(start.match(self._bytes, span["start"]))

    @cached_property
    def _bytes(self) -> bytes:
        return self.text.encode()

    @cached_property
    def _line_ends(self) -> list[int]:
        return [found.start() for found in re.finditer(b"\n", self._bytes)]


def flatten(model: Section) -> Flat:
    model.allow("modelica", "name", "libraries", "timeout", "memory")
    file = model.file.parent / model.text("modelica")
    if not file.is_file():
        others = (each.name for each in model.file.parent.glob("*.mo"))
        raise model.error(
            "modelica", f"there is no file {str(file)!r}; {suggest(file.name, others)}"
        )
    if not is_installed("rumoca"):
        raise model.error("modelica", "rumoca is not installed; install odearena's modelica extra")
    text = read_text(file)
    listed = model.get("libraries", (list,), "a list of folders") if "libraries" in model else []
    folders = [model.file.parent / str(folder) for folder in listed]
    folders += map(Path, filter(None, os.environ.get("MODELICAPATH", "").split(os.pathsep)))
    with Compiler(model, file, text, folders) as compiler:
        return _Flattener(model, file, folders, compiler).flat(text)


class _Flattener:
    def __init__(self, model: Section, file: Path, folders: list[Path], compiler: Compiler) -> None:
        self._model = model
        self._file = file
        self._compiler = compiler
        self._name = model.text("name") if "name" in model else None
        self._folders = folders
        self._roots = []
        self._home = file.absolute()
        for k, folder in enumerate(self._folders):
            copy = without_strays(folder, compiler.scratch / str(k))
            self._roots.append(str(copy))
            if copy != folder and file.resolve().is_relative_to(folder.resolve()):
                self._home = copy / file.resolve().relative_to(folder.resolve())

    def flat(self, text: str) -> Flat:
        alone = self._compiler.scratch / "empty" / self._file.name
        alone.parent.mkdir()
        causes = []
        # Rumoca loads the files beside the one that it is told of, where an old copy would clash.
        # So those are let in only if the model does not stand by itself.
        for place in (alone, self._home):
            cause = self._compile(text, place)
            if "derivative expression" in cause:
                text = with_derivatives_marked(text)
                cause = self._compile(text, place)
            if not cause:
                return self._with_all_checks(text, place)
            causes.append((cause, place))
        raise self._failure(text, *causes["Duplicate" not in causes[1][0]])

    def _compile(self, text: str, place: Path) -> str:
        return self._compiler.compile(text, place, self._name, self._roots)

    def _tree(self) -> Tree:
        return dict(deep_json.loads(self._compiler.output.read_text(encoding="utf-8")))

    def _with_all_checks(self, text: str, place: Path) -> Flat:
        tree = self._tree()
        variables = {
            re.sub(r"\[.*?\]", "", name).rpartition(".")[2]
            for name, declared in tree["variables"].items()
            if not any(kind in declared["variability"] for kind in ("Parameter", "Constant"))
        }
        checked = with_checks_kept(text, variables)
        if checked != text:
            if cause := self._compile(checked, place):
                raise InputError(
                    f"{self._file}: an assertion inside an if-equation cannot be checked "
                    f"({cause}); write it outside, as assert(not condition or ...)"
                )
            tree = self._tree()
        return Flat(self._file, checked, tree, Sources(checked, self._folders, self._file.parent))

    def _failure(self, text: str, cause: str, place: Path) -> InputError:
        file = self._file
        is_unplaced = "failed in" in cause and "unresolved" not in cause
        if is_unplaced and (line := self._line_at_fault(text, place)):
            return InputError(f"{file}, line {line}: {cause}")
        for message in self._compiler.syntax_errors(text):
            if syntax := re.search(r"× (.*)\n.*:(\d+):\d+\]", message):
                return InputError(f"{file}, line {syntax[2]}: {syntax[1]}")
        classes = re.findall(r"\b(?:model|block|class)\s+(\w+)", text)
        if (name := self._name) and name.rpartition(".")[2] not in classes:
            return self._model.error(
                "name", f"{file} has no model {name!r}; {suggest(name, classes)}"
            )
        return InputError(_located(file, text, cause))

    def _line_at_fault(self, text: str, place: Path) -> int | None:
        """Rumoca often names none. So each equation in turn is made harmless, until it compiles."""
        deadline = time.monotonic() + _SEARCH_S
        for line, variant in without_each_equation(text):
            if not self._compile(variant, place):
                return line
            if time.monotonic() > deadline:
                break
        return None


def _located(file: Path, text: str, cause: str) -> str:
    if not (unknown := re.search(r"unresolved ([\w ]+): '([^']+)'", cause)):
        return f"{file}: {cause}"
    name, words = unknown[2], set(re.findall(r"[A-Za-z_]\w*", text))
    found = re.search(rf"(?<![\w.]){re.escape(name)}\b", text)
    line = f", line {text.count(chr(10), 0, found.start()) + 1}" if found else ""
    others = sorted(words - {name})
    advice = f"; {suggest(name, others)}" if nearest(name, others) else ""
    if name.startswith("Modelica."):
        advice = "; name the standard library's folder in [model] libraries, or in MODELICAPATH"
    return f"{file}{line}: unknown name {name!r}{advice}"


def _span(part: Any) -> Tree | None:
    if isinstance(part, dict) and isinstance(
        span := part.get("span") or part.get("source_span"), dict
    ):
        return span if span.get("end") else None
    children = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    return next(filter(None, map(_span, children)), None)
