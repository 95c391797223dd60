"""Standard output and error that cannot end hours of work."""

import errno
import io
import os
import sys
from typing import Any


def harden_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if os.name == "posix" and stream.isatty():
            stream.flush()
            terminal = io.BufferedWriter(_Terminal(stream.fileno(), "w", closefd=False))
            stream = io.TextIOWrapper(terminal, stream.encoding, line_buffering=True)
            setattr(sys, name, stream)
        stream.reconfigure(errors="backslashreplace")  # a user's θ under ASCII


class _Terminal(io.FileIO):
    """Drops what is written once the window has closed. A disowned job gets no SIGHUP then."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return len(data)
