"""Has Rumoca compile a file into flat equations, and puts what goes wrong into one message."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from odearena.errors import InputError, nearest, suggest
from odearena.readers.modelica.sources import Sources, without_strays
from odearena.readers.section import Section
from odearena.readers.text import read_text

Tree = dict[str, Any]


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
    # Rumoca loads the files beside the one that it is told of, where an old copy would clash. So
    # those are let in only if the model does not stand by itself.
    causes = []
    with tempfile.TemporaryDirectory() as scratch:
        (empty := Path(scratch, "empty")).mkdir()
        folders = [Path(each) for each in roots]
        roots = [str(without_strays(x, Path(scratch, str(k)))) for k, x in enumerate(folders)]
        for folder in (empty, file.parent.absolute()):
            try:
                compiled = rumoca.Session(roots).loads(
                    text, model=name, filename=str(folder / file.name)
                )
                return Flat(
                    file, text, compiled.to_dict("flat"), Sources(text, folders, file.parent)
                )
            except (rumoca.RumocaError, RuntimeError, ValueError, OSError) as error:
                causes.append(
                    str(error).strip().partition("\n")[0].replace(f"{folder}{os.sep}", "")
                )
    cause = causes[0] if "Duplicate" in causes[1] else causes[1]
    for problem in rumoca.validate_source(text, filename=file.name):
        if found := re.search(r"× (.*)\n.*:(\d+):\d+\]", problem.message):
            raise InputError(f"{file}, line {found[2]}: {found[1]}")
    classes = re.findall(r"\b(?:model|block|class)\s+(\w+)", text)
    if name and name.rpartition(".")[2] not in classes:
        raise model.error("name", f"{file} has no model {name!r}; {suggest(name, classes)}")
    raise InputError(_located(file, text, cause))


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
