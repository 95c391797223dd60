"""A user's file as text, however it was encoded."""

import re
from contextlib import suppress
from pathlib import Path

import charset_normalizer

from odearena.errors import InputError
from odearena.readers.limits import PROBLEM_BYTES

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_PREFERRED = {"utf_8": 0, "cp1252": 1}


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
    text = None
    if encoding:
        with suppress(UnicodeError):
            text = content.decode(encoding).removeprefix("\ufeff")
    elif found := charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=1):
        # Its own order goes by how natural the text looks, and prefers Î¸ to a lone θ.
        text = str(min(found, key=lambda each: _PREFERRED.get(each.encoding, 2)))
    if text is None or "\0" in text or (b"\n" in content and not re.search("[\r\n]", text)):
        return None
    return re.sub(r"\r\r\n|\r\n?", "\n", text)
