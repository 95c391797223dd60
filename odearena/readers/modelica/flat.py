"""Has Rumoca compile a file into flat equations, and puts what goes wrong into one message."""

import os
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from odearena.errors import InputError, nearest, suggest
from odearena.readers.modelica.sources import (
    Sources,
    with_derivatives_marked,
    without_each_equation,
    without_strays,
)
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
        span = _span(near)
        line = self.text.encode()[: span["start"]].count(b"\n") + 1 if span else None
        return InputError(f"{self.file}{f', line {line}' if line else ''}: {cause}")


def flatten(model: Section) -> Flat:
    model.allow("modelica", "name", "libraries")
    file = model.file.parent / model.text("modelica")
    if not file.is_file():
        others = (each.name for each in model.file.parent.glob("*.mo"))
        raise model.error(
            "modelica", f"there is no file {str(file)!r}; {suggest(file.name, others)}"
        )
    try:
        import rumoca
    except ImportError:
        raise model.error(
            "modelica", "rumoca is not installed; install odearena's modelica extra"
        ) from None
    text, name = read_text(file), model.text("name") if "name" in model else None
    libraries = model.get("libraries", (list,), "a list of folders") if "libraries" in model else []
    roots = [str(model.file.parent / str(folder)) for folder in libraries]
    roots += filter(None, os.environ.get("MODELICAPATH", "").split(os.pathsep))
    folders, causes = [Path(each) for each in roots], []
    with tempfile.TemporaryDirectory() as scratch:
        copies = [without_strays(x, Path(scratch, str(k))) for k, x in enumerate(folders)]
        home = file.absolute()
        for folder, copy in zip(folders, copies, strict=True):
            if copy != folder and file.resolve().is_relative_to(folder.resolve()):
                home = copy / file.resolve().relative_to(folder.resolve())
        (alone := Path(scratch, "empty", file.name)).parent.mkdir()

        def compiled(source: str, place: Path) -> Tree | str:
            """Or the cause."""
            try:
                session = rumoca.Session([*map(str, copies)])
                return dict(session.loads(source, model=name, filename=str(place)).to_dict("flat"))
            except (rumoca.RumocaError, RuntimeError, ValueError, OSError) as error:
                return str(error).strip().partition("\n")[0].replace(f"{place.parent}{os.sep}", "")

        # Rumoca loads the files beside the one that it is told of, where an old copy would clash.
        # So those are let in only if the model does not stand by itself.
        for place in (alone, home):
            if "derivative expression" in (found := compiled(text, place)):
                found = compiled(text := with_derivatives_marked(text), place)
            if not isinstance(found, str):
                return Flat(file, text, found, Sources(text, folders, file.parent))
            causes.append((found, place))
        cause, place = causes["Duplicate" not in causes[1][0]]
        if "failed in" in cause and "unresolved" not in cause:
            line = _line_of(text, lambda variant: compiled(variant, place))
            if line:
                raise InputError(f"{file}, line {line}: {cause}")
    for problem in rumoca.validate_source(text, filename=file.name):
        if syntax := re.search(r"× (.*)\n.*:(\d+):\d+\]", problem.message):
            raise InputError(f"{file}, line {syntax[2]}: {syntax[1]}")
    classes = re.findall(r"\b(?:model|block|class)\s+(\w+)", text)
    if name and name.rpartition(".")[2] not in classes:
        raise model.error("name", f"{file} has no model {name!r}; {suggest(name, classes)}")
    raise InputError(_located(file, text, cause))


def _line_of(text: str, compiled: Callable[[str], Tree | str]) -> int | None:
    """Rumoca often names none. So each equation in turn is made harmless, until it compiles."""
    deadline = time.monotonic() + _SEARCH_S
    for line, variant in without_each_equation(text):
        if not isinstance(compiled(variant), str):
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
