"""Pickles a handler with its backends' files, for a machine that shares no disk with ours.

A problem needs nothing of the kind: it holds its model and its data.
"""

import io
import os
import pickle
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from odearena.base.files import write_atomically
from odearena.catalog.backend_ref import BackendRef
from odearena.execution.processes import SCRATCH_VARIABLE
from odearena.executors.executor import Handler


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BackendRef) and isinstance(value.source, Path):
            return _with_files, (vars(value), value.sources().files)
        return NotImplemented


def dumps(handler: Handler) -> bytes:
    _Pickler(content := io.BytesIO()).dump(handler)
    return content.getvalue()


def loads_later(content: bytes) -> Any:
    """Stands for the handler, and turns into it when a Worker unpickles it."""

    class Later:
        def __reduce__(self) -> tuple[Any, ...]:
            return pickle.loads, (content,)

    return Later()


def _with_files(fields: dict[str, Any], files: dict[str, bytes]) -> BackendRef:
    folder = Path(tempfile.mkdtemp(dir=os.environ[SCRATCH_VARIABLE]))
    for path, content in files.items():
        write_atomically(folder / path, content)
    file = folder / next(iter(files))
    return replace(BackendRef(**fields), source=file, file=file, is_copy=True)
