"""Keeps reference results on disk, under a digest of the problem and of the code that solves it.

An entry tells of a user's data and decides what is right, so only that user can read or write it.
"""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import platformdirs
import scipy

from odearena.base.files import write_atomically
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.reference.at_guess import AtGuess, Target, solve_at_guess, takes_jacobian
from odearena.reference.fit_path import FitPath, fit_path
from odearena.reference.optimum import Optimum, find_optimum
from odearena.reference.survey import Survey

_Result = TypeVar("_Result", AtGuess, FitPath, Optimum)


def cached_at_guess(
    problem: Problem, p: Array | None = None, *, identify: bool = True, enough: float = 0.0
) -> AtGuess:
    """Returns `solve_at_guess` for the problem, from the cache if it is there."""
    name = "jacobian" if takes_jacobian(problem, identify=identify) else "gradient"
    if p is not None:
        name += f"-at-{hashlib.sha256(p.tobytes()).hexdigest()[:16]}"
    compute = partial(solve_at_guess, problem, p, identify=identify, enough=enough)
    return _cached(_for_error(name, enough), problem, compute, _decode_at_guess)


def cached_fit_path(problem: Problem, at_guess: AtGuess) -> FitPath:
    """Returns `fit_path` for the problem, from the cache if it is there."""
    compute = partial(fit_path, problem, at_guess)
    return _cached(_for_error("path", at_guess.enough), problem, compute, _decode_fit_path)


def _for_error(name: str, enough: float) -> str:
    return f"{name}-to-{enough:.0e}" if enough else name


def cached_optimum(problem: Problem) -> Optimum:
    """Returns `find_optimum` for the problem, from the cache if it is there."""
    return _cached("optimum", problem, partial(find_optimum, problem), _decode_optimum)


def _decode_at_guess(stored: dict[str, Any]) -> AtGuess:
    for name in ("outputs", "loss", "gradient"):
        stored[name] = Target(**stored[name])
    stored["survey"] = Survey(**stored["survey"])
    return AtGuess(**stored)


def _decode_fit_path(stored: dict[str, Any]) -> FitPath:
    return FitPath([_decode_at_guess(point) for point in stored["points"]])


def _decode_optimum(stored: dict[str, Any]) -> Optimum:
    return Optimum(**stored)


def _cached(
    name: str,
    problem: Problem,
    compute: Callable[[], _Result],
    decode: Callable[[dict[str, Any]], _Result],
) -> _Result:
    """Reads the problem's entry of that name, or else computes the result and stores it."""
    path = _folder() / f"{name}-{problem.digest()[:32]}-{_code_digest()}.json"
    with suppress(OSError, ValueError, TypeError, KeyError):  # absent or changed: solve again
        return decode(json.loads(_read(path), object_hook=_array_from_json))
    result = compute()
    with suppress(OSError):  # a cache that cannot be written costs only time
        _write(path, json.dumps(asdict(result), default=_array_to_json))
    return result


def _folder() -> Path:
    return Path(os.environ.get("ODEARENA_CACHE") or _usual_folder())


def _usual_folder() -> Path:
    return platformdirs.user_cache_path("odearena")


def _entry(path: Path, result: str) -> str:
    """Returns the text of an entry: the result's JSON, with a checksum.

    The checksum covers the file's name too, so an entry cannot stand in for another.
    """
    checksum = hashlib.sha256(f"{path.name}{result}".encode()).hexdigest()
    return f'{{"sha256": "{checksum}", "result": {result}}}'


def _read(path: Path) -> str:
    """Returns the JSON of an entry's result.

    It raises ValueError if the entry has changed, or if another user could have changed it.
    """
    with path.open(encoding="utf-8") as stream:
        status = os.fstat(stream.fileno())
        entry = stream.read()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        raise ValueError("it is not private")
    result = entry.partition('"result": ')[2].removesuffix("}")
    if entry != _entry(path, result):
        raise ValueError("it has changed")
    return result


def _write(path: Path, result: str) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.parent == _usual_folder():  # a folder that the user names may hold other things
        path.parent.chmod(0o700)
    write_atomically(path, _entry(path, result), mode=0o600)


def _array_to_json(array: Array) -> dict[str, Any]:
    return {"array": array.tolist()}


def _array_from_json(entries: dict[str, Any]) -> Array | dict[str, Any]:
    return np.array(entries["array"]) if set(entries) == {"array"} else entries


@cache
def _code_digest() -> str:
    """Returns a digest of all the code that a result depends on."""
    digest = hashlib.sha256(scipy.__version__.encode())
    for package in ("model", "fitting", "reference"):
        for file in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
