"""A user's file as text, however it was encoded."""

import codecs
from pathlib import Path

from odearena.errors import InputError
from odearena.readers.limits import PROBLEM_BYTES

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as stream:  # a pipe has no size to ask for
            content = (
                b"" if (size := path.stat().st_size) > limit else stream.read(size or limit + 1)
            )
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read: {cause}") from None
    if max(size, len(content)) > limit:
        raise InputError(f"{path}: is over the limit of {limit // 10**6} MB")
    return content


def read_text(path: Path, limit: int = PROBLEM_BYTES) -> str:
    if (text := decoded(read_bytes(path, limit))) is None:
        raise InputError(f"{path}: is not a text file that can be decoded; save it as UTF-8 text")
    return text


def decoded(content: bytes, encoding: str | None = None) -> str | None:
    """With every line end as LF. None for what is no text."""
    marked = [name for mark, name in _MARKS.items() if content.startswith(mark)]
    if 0 in content[:2]:  # ASCII in UTF-16, without a mark
        marked.append("utf-16-le" if content[0] else "utf-16-be")
    for name in [encoding] if encoding else marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(name).removeprefix("\ufeff")
        except UnicodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return None
