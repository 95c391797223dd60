"""Tells a wrong answer from one that is only loose, by asking again at tighter tolerances."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

from odearena.errors import SolverError, one_line
from odearena.measure.cell import Cell
from odearena.measure.scoring import Score, error_limit
from odearena.store.measurement import Status

_TIGHTEST = {"float64": 1e-12, "float32": 1e-7}
_ROUNDING = {"float64": 0.0, "float32": 1e-5}  # a tolerance below it asks for no more
_STEP = 100
_SHRINKS = 3  # times; the slowest to converge, a forward difference, gains 10 in a step
_MAY_SHRINK = 1.5  # the same where the tries were cut short; across kinks, an error falls unevenly
_COSTLIER = 4  # times, that a step may make a solve


class Finding(NamedTuple):
    status: Status
    reason: str
    columns: dict[str, bool | float | None]


def as_scored(score: Score) -> Finding:
    """By the limit alone."""
    reason = score.complaint and "; ".join(filter(None, [score.complaint, score.cause]))
    return Finding("inaccurate" if reason else "ok", reason, {})


def expected_error(cell: Cell) -> float:
    """The most that passes without a second look."""
    return min(error_limit(cell.tol), max(100 * max(cell.tol, _ROUNDING[cell.dtype]), 1e-4))


def is_suspect(cell: Cell, score: Score) -> bool:
    what, error = score.furthest
    return what == "fit" or error > expected_error(cell)


def tightened(
    cell: Cell,
    score: Score,
    again: Callable[[float], Score],
    *,
    building: float,
    solving: float,
    deadline: float,
) -> Finding:
    """`again` scores the answer at another tolerance.

    At the cell's own it would take these seconds, of which only the solving grows as tol falls.
    """
    (what, first), plain = score.furthest, as_scored(score)
    found = score.complaint or f"the {what} is off by {first:.1e}"
    errors, reached, obstacle = [first], cell.tol, ""
    for tol in _tighter(cell):
        solving *= _COSTLIER
        if (began := perf_counter()) + building + solving > deadline:
            obstacle = f"there was no time to try tol {tol:g}"
            break
        try:
            retried = again(tol)
        except Exception as error:  # the row's own answer stands, whatever this one does
            cause = str(error) if isinstance(error, SolverError) else one_line(error)
            obstacle = f"at tol {tol:g} it fails: {cause.partition(';')[0]}"
            break
        error_now, took = retried.furthest[1], perf_counter() - began
        # The try may have built sooner than the first did, so its solving lies between these.
        solving = max(min(solving, took), took - building)
        if not retried.complaint and error_now <= min(expected_error(cell), first / _SHRINKS):
            reason = f"{found}; the tolerance is too loose here, and it needs tol {tol:g}"
            reason += f", where the error is {error_now:.1e}" * bool(error_now)
            return Finding(plain.status, reason, {"loose": True, "needed_tol": tol})
        errors, reached = [*errors, error_now or errors[-1]], tol
    if len(errors) == 1 and not obstacle and _grows(cell.tol * _STEP, again, first):
        reason = f"{found}; it shrinks with the tolerance, and there is no tighter one to try"
        return Finding(plain.status, reason, {"loose": True})
    if len(errors) == 1:
        return plain._replace(reason="; ".join(filter(None, [plain.reason or found, obstacle])))
    if errors[-1] <= errors[-2] / (_MAY_SHRINK if obstacle else _SHRINKS):
        reason = (
            f"{found}; it shrinks to {errors[-1]:.1e} at tol {reached:g}, so it needs a tighter one"
        )
        return Finding(plain.status, reason, {"loose": True})
    reason = f"{found}; at tol {reached:g} it is still off by {errors[-1]:.1e}"
    return Finding("inaccurate", "; ".join(filter(None, [reason, score.cause])), {"loose": False})


def _grows(tol: float, again: Callable[[float], Score], error: float) -> bool:
    """At the tightest tolerance, only a looser one can show what the error depends on."""
    with suppress(Exception):
        return again(tol).furthest[1] >= _SHRINKS * error
    return False


def _tighter(cell: Cell) -> Iterator[float]:
    tol, tightest = cell.tol, _TIGHTEST[cell.dtype]
    while tol >= 10 * tightest * (1 - 1e-9):
        yield (tol := max(float(f"{tol / _STEP:.6g}"), tightest))
