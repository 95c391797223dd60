"""A user's file as text, however it was encoded."""

import logging
import re
from pathlib import Path

from bs4 import UnicodeDammit

from odearena.base.errors import InputError
from odearena.base.inputs import note_inputs
from odearena.readers.limits import PROBLEM_BYTES

# UTF-16 and UTF-32 are known by their byte-order marks. Any other result would be a guess.
_ENCODINGS = ["utf-8", "windows-1252"]
_MARKED = ["utf-16le", "utf-16be", "utf-32le", "utf-32be"]
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # our own message says more


def read_bytes(path: Path, limit: int) -> bytes:
    note_inputs([path])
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
    """The text, with every line end as LF, or None if the content is no text."""
    if encoding:
        try:
            text = content.decode(encoding).removeprefix("\ufeff")
        except UnicodeError:
            return None
    else:
        found = UnicodeDammit(content, user_encodings=_ENCODINGS)
        text = found.unicode_markup or ""
        is_guess = found.original_encoding not in _ENCODINGS + _MARKED
        if text and (is_guess or found.contains_replacement_characters):
            return None
    return None if "\0" in text else re.sub(r"\r\r\n|\r\n?", "\n", text)
