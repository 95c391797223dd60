"""A training's state on disk. docs/networks.md describes the format."""

import hashlib
import io
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from odearena.base.errors import InputError
from odearena.base.files import write_atomically
from odearena.fitting.search import Iterate
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.pinn.config import PLAIN_TRAINING, PinnConfig
from odearena.pinn.estimator import Training

FORMAT = 1


def describe(problem: Problem, config: PinnConfig, reading_weights: Array) -> dict[str, Any]:
    """What must be the same for a training to go on. The framework need not be."""
    resampling = hashlib.sha256(reading_weights.astype("<f8").tobytes()).hexdigest()
    members = {"members": len(reading_weights), "resampling": resampling}
    return {"problem": problem.digest(), **asdict(config), **members}


def implied_settings(path: Path) -> dict[str, Any]:
    """Those that the file was trained with and does not name."""
    with _opened(path) as (about, _):
        return {name: value for name, value in PLAIN_TRAINING.items() if name not in about}


def save(path: Path, about: dict[str, Any], training: Training, history: list[Iterate]) -> None:
    content = io.BytesIO()
    arrays: dict[str, Any] = training._asdict()
    if PLAIN_TRAINING.items() <= about.items():  # so that the same command resumes it once more
        about = {name: value for name, value in about.items() if name not in PLAIN_TRAINING}
    rows = [[epoch, loss, *p] for epoch, loss, p in history]
    np.savez(content, format=FORMAT, about=json.dumps(about), history=rows, **arrays)
    write_atomically(path, content.getvalue())


def load(
    path: Path, about: dict[str, Any], is_alike: Callable[[Training, list[Iterate]], bool]
) -> tuple[Training, list[Iterate]]:
    """`is_alike` may vouch for a problem whose digest is not the stored one."""
    with _opened(path) as (theirs, stored):
        training = Training(
            stored["weights"], stored["mean"], stored["square"], int(stored["epoch"])
        )
        history = [Iterate(int(row[0]), float(row[1]), row[2:]) for row in stored["history"]]
        theirs = theirs | implied_settings(path)
    differing = [key for key, value in theirs.items() if about.get(key) != value]
    if differing and not (differing == ["problem"] and is_alike(training, history)):
        hashed = (key := differing[0]) in ("problem", "resampling")
        other = "another problem or other data" if hashed else f"{key} = {theirs[key]}"
        raise InputError(f"{path}: was trained with {other}; use the same, or another file")
    return training, history


@contextmanager
def _opened(path: Path) -> Iterator[tuple[dict[str, Any], Any]]:
    """Its `about` and its arrays."""
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as stored:
            if stored["format"] != FORMAT:
                found = stored["format"]
                raise InputError(f"{path}: has format {found}, and this odearena reads {FORMAT}")
            yield json.loads(str(stored["about"])), stored
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path}: is not a checkpoint, or is damaged") from None
