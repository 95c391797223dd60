"""What decides a piece of work, as a digest. Stored work counts again only under the same one."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from odearena.catalog import BackendRef
from odearena.frameworks import runtime
from odearena.results.installation import part_of


def libraries(backends: Iterable[BackendRef]) -> list[str]:
    """Those that they declare, and those that their files import."""
    declared = (runtime.modules_of(ref.load()) + ref.sources().libraries for ref in backends)
    return sorted({name for names in declared for name in names})


def backend_digest(backend: BackendRef, installed: dict[str, str]) -> str:
    """Of its code, and of the versions of what it runs on."""
    return digest(backend.name, backend.sources().files, part_of(installed, libraries([backend])))


def digest(*content: Any) -> str:
    text = json.dumps(content, default=_plain, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [value.shape, value.astype("<f8").tobytes()]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    raise TypeError(f"{type(value).__name__} has no digest")
