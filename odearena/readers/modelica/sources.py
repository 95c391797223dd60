"""The text of a model and its libraries, for what Rumoca's flat model no longer says."""

import math
import re
import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from odearena.readers.modelica.limits import VARIABLE_ENTRIES

_UNREAD = re.compile(rb'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"', re.S)
DERIVATIVE = 31_415  # an order of smoothness that no model claims
_REFERENCE = rb"[A-Za-z_][\w.]*(?:\[[^\]]*\][\w.]*)*"
_OF_AN_EXPRESSION = re.compile(rb"(?<![\w.])der[ \t]*\((?!\s*%s\s*\))" % _REFERENCE)
_EQUATION = re.compile(
    rb"(?<![\w.])(der\([^;=]*\)|%s)\s*:?=(?!=)([^;=]*(?:[<>=]=[^;=]*)*);" % _REFERENCE
)
_PIECE = re.compile(rb"[(\[{}\]),]|\w+\s*=(?!=)|\w+")
_NUMBER = rb"\d+(?:\.\d*)?(?:[eE]\+?\d+)?"
_INTEGER = re.compile(rb"\bInteger\s+(\w+)\s*=\s*(%s)\s*[;,]" % _NUMBER)
# The dimensions of a declaration, or the end of a range that has no step.
_SIZE = re.compile(
    rb"\b(?!(?:in|then|else)\b)\w+\[([\w\s,]+)\]"
    rb"|(?:\bin|[({=])\s*[01]\s*:\s*([\w.+]+)(?=\s*(?:loop|[)};]))"
)


class Sources:
    """A span gives offsets, but names its file only by a hash. So the text must fit a pattern."""

    def __init__(self, text: str, folders: Sequence[Path], beside: Path) -> None:
        self._own, self._folders, self._beside = text.encode(), folders, beside
        self._found: dict[tuple[object, ...], list[str] | None] = {}

    def arguments(self, call: dict[str, Any]) -> list[str]:
        """The words and commas of a built-in call, outside any inner brackets."""
        found = self._after(call["span"], "start", rb"\.?%s\s*\(" % call["function"].encode())
        if found is None:
            raise ValueError(f"the text of this {call['function'].lower()}() cannot be found")
        return found

    def iterators(self, element: dict[str, Any]) -> int:
        """How many follow an element of an array."""
        (part,) = element.values()
        found = "span" in part and self._after(part["span"], "end", rb"[\s)]*for\b")
        return 1 + found.count(",") if found else 0

    def _after(self, span: dict[str, Any], end: str, pattern: bytes) -> list[str] | None:
        if (key := (span["source"], span[end], pattern)) not in self._found:
            start = re.compile(pattern, re.I)
            matches = (start.match(text, span[end]) for text in self._texts())
            found = next(filter(None, matches), None)
            self._found[key] = found and [*_outermost(found.string, found.end())]
        return self._found[key]

    def _texts(self) -> Iterator[bytes]:
        yield self._blanked
        yield from self._others

    @cached_property
    def _blanked(self) -> bytes:
        return _without_comments(self._own)

    @cached_property
    def _others(self) -> list[bytes]:
        files = model_files([*self._folders, *self._beside.glob("*.mo")])
        return [_without_comments(file.read_bytes()) for file in files]


def model_files(libraries: Sequence[Path]) -> list[Path]:
    """A library is a folder or a single file."""
    found = (file for each in libraries for file in (each, *each.rglob("*.mo")))
    return [file for file in found if file.is_file()]


def _without_comments(text: bytes) -> bytes:
    """Blanks out comments and strings, so that offsets and lines stay as they are."""
    return _UNREAD.sub(lambda found: re.sub(rb"[^\n]", b" ", found[0]), text)


def _outermost(text: bytes, start: int) -> Iterator[str]:
    depth = 0
    for piece in (found[0].decode() for found in _PIECE.finditer(text, start)):
        if (depth := depth + (piece in "([{") - (piece in ")]}")) < 0:
            return
        if not depth:
            yield "".join(piece.split())


def first_huge_size(text: str) -> tuple[int, float] | None:
    """The line and the size of the first array or range that is plainly over the limit."""
    source = _without_comments(text.encode())
    integers = dict(_INTEGER.findall(source))
    for found in _SIZE.finditer(source):
        words = (word.strip() for word in (found[1] or found[2]).split(b","))
        numbers = (integers.get(word, word) for word in words)
        size = math.prod(float(each) for each in numbers if re.fullmatch(_NUMBER, each))
        if size > VARIABLE_ENTRIES:
            return source.count(b"\n", 0, found.start()) + 1, size
    return None


def with_derivatives_marked(text: str) -> str:
    """Rumoca refuses der() of an expression, so that travels as smooth(DERIVATIVE, ...)."""
    source = text.encode()
    for found in reversed([*_OF_AN_EXPRESSION.finditer(_without_comments(source))]):
        source = source[: found.start()] + b"smooth(%d, " % DERIVATIVE + source[found.end() :]
    return source.decode()


def without_each_equation(text: str) -> Iterator[tuple[int, str]]:
    """Its line, and the text with an equation of the same size in its place."""
    source = text.encode()
    for found in _EQUATION.finditer(_without_comments(source)):
        variant = source[: found.start(2)] + b" 0*" + found[1] + source[found.end(2) :]
        yield source.count(b"\n", 0, found.start()) + 1, variant.decode()


def without_strays(root: Path, copy: Path) -> Path:
    """The library, or a copy without the folders in its packages that are no packages themselves.

    The language ignores those, and Rumoca refuses them.
    """
    inside = (each for package in root.rglob("package.mo") for each in package.parent.iterdir())
    folders = (each for each in inside if each.is_dir() and not (each / "package.mo").exists())
    if not (strays := {each for each in folders if any(each.rglob("*.mo"))}):
        return root

    def left_out(folder: str, names: list[str]) -> list[str]:
        paths = (Path(folder, name) for name in names)
        kept = (".mo", ".order")
        return [x.name for x in paths if x in strays or not (x.is_dir() or x.suffix in kept)]

    return Path(shutil.copytree(root, copy / root.resolve().name, ignore=left_out))
