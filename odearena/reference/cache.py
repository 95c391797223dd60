"""Keeps reference results on disk, under a digest of the problem and of the code that solves it."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import platformdirs
import scipy

from odearena.files import write_atomically
from odearena.model.problem import Problem
from odearena.reference.at_guess import AtGuess, Target, solve_at_guess, takes_jacobian
from odearena.reference.fit_path import FitPath, fit_path
from odearena.reference.optimum import Optimum, find_optimum
from odearena.reference.survey import Survey

_Result = TypeVar("_Result", AtGuess, FitPath, Optimum)


def cached_at_guess(problem: Problem, *, identify: bool = True) -> AtGuess:
    name = "jacobian" if takes_jacobian(problem, identify=identify) else "gradient"
    return _cached(name, problem, lambda: solve_at_guess(problem, identify=identify), _at_guess)


def cached_fit_path(problem: Problem, at_guess: AtGuess) -> FitPath:
    def decode(stored: dict[str, Any]) -> FitPath:
        return FitPath([*map(_at_guess, stored["points"])])

    return _cached("path", problem, lambda: fit_path(problem, at_guess), decode)


def _at_guess(stored: dict[str, Any]) -> AtGuess:
    stored |= {name: Target(**stored[name]) for name in ("outputs", "loss", "gradient")}
    stored["survey"] = Survey(**stored["survey"])
    return AtGuess(**stored)


def cached_optimum(problem: Problem) -> Optimum:
    return _cached(
        "optimum", problem, lambda: find_optimum(problem), lambda stored: Optimum(**stored)
    )


def _cached(
    name: str,
    problem: Problem,
    compute: Callable[[], _Result],
    decode: Callable[[dict[str, Any]], _Result],
) -> _Result:
    path = _folder() / f"{name}-{problem.digest()[:32]}-{_code_digest()}.json"
    with suppress(OSError, ValueError, TypeError, KeyError):  # absent or damaged: solve again
        return decode(json.loads(path.read_bytes(), object_hook=_from_json))
    result = compute()
    with suppress(OSError):  # a cache that cannot be written costs only time
        write_atomically(path, json.dumps(asdict(result), default=lambda a: {"array": a.tolist()}))
    return result


def _folder() -> Path:
    return Path(os.environ.get("ODEARENA_CACHE") or platformdirs.user_cache_path("odearena"))


def _from_json(entries: dict[str, Any]) -> Any:
    return np.array(entries["array"]) if set(entries) == {"array"} else entries


@cache
def _code_digest() -> str:
    digest = hashlib.sha256(scipy.__version__.encode())
    for package in ("model", "fitting", "reference"):
        for file in sorted((Path(__file__).parents[1] / package).glob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
