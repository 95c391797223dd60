"""Tells a wrong answer from one that is only loose, by asking again at tighter tolerances.

The second look is at an error that is large for its tolerance. The closer look is at a row that
has passed so far, since a loose tolerance can excuse an error that no tolerance would cure.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Generic, NamedTuple, TypeVar

from odearena.base.errors import SolverError, one_line
from odearena.measures.cell import Cell
from odearena.measures.features import Sighting
from odearena.measures.scoring import Score, error_limit
from odearena.store.measurement import Status

_TIGHTEST = {"float64": 1e-12, "float32": 1e-7}
_ROUNDING = {"float64": 0.0, "float32": 1e-5}  # a tolerance below it asks for no more
_STEP = 100
_SHRINKS = 3  # times; the slowest to converge, a forward difference, gains 10 in a step
_MAY_SHRINK = 1.5  # the same where the tries were cut short; across kinks, an error falls unevenly
_COSTLIER = 4  # times, that a step may make a solve
_CONVERGES = 10  # times, by which an error has shrunk if little of it was there to stay


_Answer = TypeVar("_Answer")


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
    return min(error_limit(cell.tol), max(100 * cell.tol, _small_error(cell)))


def _small_error(cell: Cell) -> float:
    """The most that may stay at every tolerance."""
    return max(100 * _ROUNDING[cell.dtype], 1e-4)


def is_suspect(cell: Cell, score: Score) -> bool:
    what, error = score.furthest
    return what == "fit" or error > expected_error(cell)


class _Tries(Generic[_Answer]):
    """Ever tighter tolerances, each with its answer, for as long as those can be had.

    At the cell's own it would take these seconds, of which only the solving grows as tol falls.
    """

    def __init__(
        self,
        cell: Cell,
        again: Callable[[float], _Answer],
        building: float,
        solving: float,
        deadline: float,
    ) -> None:
        self._cell = cell
        self._again = again
        self._building = building
        self._solving = solving
        self._deadline = deadline
        self.obstacle = ""  # why they ended before the tightest

    def __iter__(self) -> Iterator[tuple[float, _Answer]]:
        solving = self._solving
        for tol in _tighter(self._cell):
            solving *= _COSTLIER
            if (began := perf_counter()) + self._building + solving > self._deadline:
                self.obstacle = f"there was no time to try tol {tol:g}"
                return
            try:
                answer = self._again(tol)
            except Exception as error:  # the row's own answer stands, whatever this one does
                cause = str(error) if isinstance(error, SolverError) else one_line(error)
                self.obstacle = f"at tol {tol:g} it fails: {cause.partition(';')[0]}"
                return
            took = perf_counter() - began
            # The try may have built sooner than the first did, so its solving lies between these.
            solving = max(min(solving, took), took - self._building)
            yield tol, answer

    def is_shrinking(self, errors: list[float]) -> bool:
        return errors[-1] <= errors[-2] / (_MAY_SHRINK if self.obstacle else _SHRINKS)


def tightened(
    cell: Cell,
    score: Score,
    again: Callable[[float], Score],
    *,
    building: float,
    solving: float,
    deadline: float,
) -> Finding:
    """The second look. `again` scores the answer at another tolerance."""
    (what, first), plain = score.furthest, as_scored(score)
    found = score.complaint or f"the {what} is off by {first:.1e}"
    errors = [first]
    reached = cell.tol
    tries = _Tries(cell, again, building, solving, deadline)
    for tol, retried in tries:
        error_now = retried.furthest[1]
        if not retried.complaint and error_now <= min(expected_error(cell), first / _SHRINKS):
            reason = f"{found}; the tolerance is too loose here, and it needs tol {tol:g}"
            reason += f", where the error is {error_now:.1e}" * bool(error_now)
            return Finding(plain.status, reason, {"loose": True, "needed_tol": tol})
        errors, reached = [*errors, error_now or errors[-1]], tol
    obstacle = tries.obstacle
    if len(errors) == 1 and not obstacle and _grows(cell.tol * _STEP, again, first):
        reason = f"{found}; it shrinks with the tolerance, and there is no tighter one to try"
        return Finding(plain.status, reason, {"loose": True})
    if len(errors) == 1:
        return plain._replace(reason="; ".join(filter(None, [plain.reason or found, obstacle])))
    if tries.is_shrinking(errors):
        reason = (
            f"{found}; it shrinks to {errors[-1]:.1e} at tol {reached:g}, so it needs a tighter one"
        )
        return Finding(plain.status, reason, {"loose": True})
    reason = f"{found}; at tol {reached:g} it is still off by {errors[-1]:.1e}"
    return Finding("inaccurate", "; ".join(filter(None, [reason, score.cause])), {"loose": False})


def lasting_error(
    cell: Cell,
    score: Score,
    again: Callable[[float], Score],
    least: float,
    *,
    building: float,
    solving: float,
    deadline: float,
) -> Finding | None:
    """The closer look at an error that only the tolerance excuses. None unless it stays.

    `least` is the least error at any tolerance so far, which spares a sweep the tries.
    """
    what, first = score.furthest
    enough = max(first / _CONVERGES, _small_error(cell))
    if least <= enough:
        return None
    errors = [first]
    reached = cell.tol
    tries = _Tries(cell, again, building, solving, deadline)
    for tol, retried in tries:
        errors.append(retried.furthest[1])
        reached = tol
        if errors[-1] <= enough:
            return None
    if len(errors) == 1 or tries.is_shrinking(errors):
        return None
    found = (
        f"the {what} is off by {first:.1e}; at tol {reached:g} it is still off by {errors[-1]:.1e}"
    )
    return Finding("inaccurate", "; ".join(filter(None, [found, score.cause])), {"loose": False})


def missed_feature(
    cell: Cell,
    own: Sighting,
    again: Callable[[float], Sighting],
    *,
    building: float,
    solving: float,
    deadline: float,
) -> Finding | None:
    """The closer look for brief features. None if none is shown to be missed.

    Where the row's error hides one, a solve that misses it at a tighter tolerance speaks for it.
    """
    if not any(own):
        return None
    complaint = own.complaint
    reached = cell.tol
    tries = _Tries(cell, again, building, solving, deadline)
    for tol, seen in tries:
        if not any(seen):
            if not complaint:
                return None
            reason = f"{complaint}; the tolerance is too loose here, and it needs tol {tol:g}"
            return Finding("inaccurate", reason, {"loose": True, "needed_tol": tol})
        if seen.complaint:
            complaint = complaint or f"at tol {tol:g} {seen.complaint}"
            reached = tol
    if not complaint:
        return None
    if reached == cell.tol:
        return Finding("inaccurate", "; ".join(filter(None, [complaint, tries.obstacle])), {})
    reason = f"{complaint}; at tol {reached:g} it still does"
    return Finding("inaccurate", reason, {"loose": False})


def _grows(tol: float, again: Callable[[float], Score], error: float) -> bool:
    """At the tightest tolerance, only a looser one can show what the error depends on."""
    with suppress(Exception):
        return again(tol).furthest[1] >= _SHRINKS * error
    return False


def _tighter(cell: Cell) -> Iterator[float]:
    tol, tightest = cell.tol, _TIGHTEST[cell.dtype]
    while tol >= 10 * tightest * (1 - 1e-9):
        yield (tol := max(float(f"{tol / _STEP:.6g}"), tightest))
