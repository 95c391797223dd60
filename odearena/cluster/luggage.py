"""Pickles a servant with its backends' files, for a machine that shares no disk with ours.

A problem needs nothing of the kind: it holds its model and its data.
"""

import io
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

from odearena.catalog import BackendRef
from odearena.files import write_atomically
from odearena.workers.warm import SCRATCH_VARIABLE


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BackendRef) and isinstance(value.source, Path):
            return _unpacked, (value.name, value.sources().files)
        return NotImplemented


def packed(servant: Any) -> bytes:
    _Packer(content := io.BytesIO()).dump(servant)
    return content.getvalue()


def _unpacked(name: str, files: dict[str, bytes]) -> BackendRef:
    folder = Path(tempfile.mkdtemp(dir=os.environ[SCRATCH_VARIABLE]))
    for path, content in files.items():
        write_atomically(folder / path, content)
    if len(files) > 1:  # at home, the user's PYTHONPATH may be what finds the others
        sys.path.append(str(folder))
        earlier = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [earlier, str(folder)]))
    return BackendRef(name, folder / next(iter(files)))
