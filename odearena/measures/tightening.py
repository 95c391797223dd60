"""Tells a wrong answer from one that is only loose, by asking again at tighter tolerances.

The second look is at an error that is large for its tolerance. The closer look is at a row that
has passed so far, since a loose tolerance can excuse an error that no tolerance would cure.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Generic, NamedTuple, TypeVar

from odearena.base.errors import SolverError, one_line
from odearena.measures.cell import CellOf, Named
from odearena.measures.features import Sighting
from odearena.measures.scoring import Score, error_limit, joined
from odearena.store.measurement import NO_TIME_TO_TRY, Status

TIGHTEST = {"float64": 1e-12, "float32": 1e-7}
# A tolerance below this asks for no more accuracy, because of rounding.
_ROUNDING = {"float64": 0.0, "float32": 1e-5}
# The factor between one tolerance and the next.
_TIGHTER_BY = 100
# An error shrinks if one tightening divides it by this. A forward difference, which is the slowest
# to converge, gains a factor of 10.
_SHRINKS = 3
# The same where the tries were cut short. Across kinks, an error falls unevenly.
_MAY_SHRINK = 1.5
# The factor by which one tightening may lengthen a solve.
_COSTLIER = 4
# Once an error has shrunk by this factor, little of it can have been there to stay.
_CONVERGES = 10

_Answer = TypeVar("_Answer")


class JudgedScore(NamedTuple):
    """A row's status and reason, with the columns `loose` and `needed_tol` if they are known."""

    status: Status
    reason: str
    columns: dict[str, bool | float | None]


class Pace(NamedTuple):
    """The seconds that one try would take at the row's own tolerance, and when the tries must end.

    Only the solving grows as the tolerance falls. The deadline is by `perf_counter`.
    """

    building: float
    solving: float
    deadline: float


def by_the_limit(score: Score) -> JudgedScore:
    """The judgement that follows from one score, with no look at other tolerances."""
    if not score.complaint:
        return JudgedScore("ok", "", {})
    return JudgedScore("inaccurate", joined(score.complaint, score.cause), {})


def expected_error(cell: CellOf[Named]) -> float:
    """The largest error that passes without a second look."""
    tol = cell.judged_tol
    return min(error_limit(tol), max(100 * tol, small_error(cell)))


def small_error(cell: CellOf[Named]) -> float:
    """The largest error that may stay at every tolerance."""
    return max(100 * _ROUNDING[cell.dtype], 1e-4)


def is_suspect(cell: CellOf[Named], score: Score) -> bool:
    """Whether the score calls for a second look."""
    return score.stopped_short or score.furthest.error > expected_error(cell)


class _Tries(Generic[_Answer]):
    """Iterates over ever tighter tolerances, each with its answer, while those can be had.

    Attributes:
        obstacle: Why the tries ended before the tightest tolerance, if they did.
    """

    def __init__(
        self, cell: CellOf[Named], answer_at: Callable[[float], _Answer], pace: Pace
    ) -> None:
        self._cell = cell
        self._answer_at = answer_at
        self._pace = pace
        self.obstacle = ""

    def __iter__(self) -> Iterator[tuple[float, _Answer]]:
        building, solving, deadline = self._pace
        for tol in _tighter_tolerances(self._cell):
            solving *= _COSTLIER
            began = perf_counter()
            if began + building + solving > deadline:
                self.obstacle = f"{NO_TIME_TO_TRY} tol {tol:g}"
                return
            try:
                answer = self._answer_at(tol)
            except Exception as error:  # the row's own answer stands, whatever this one does
                cause = str(error) if isinstance(error, SolverError) else one_line(error)
                self.obstacle = f"at tol {tol:g} it fails: {cause.partition(';')[0]}"
                return
            took = perf_counter() - began
            # The try may have built sooner than the first did, so its solving lies between these.
            solving = max(min(solving, took), took - building)
            yield tol, answer

    def is_shrinking(self, errors: list[float]) -> bool:
        """Whether the last tightening still made the error clearly smaller."""
        factor = _MAY_SHRINK if self.obstacle else _SHRINKS
        return errors[-1] <= errors[-2] / factor


def second_look(
    cell: CellOf[Named],
    score: Score,
    score_at: Callable[[float], Score],
    pace: Pace,
    least_error: float = math.inf,
) -> JudgedScore:
    """Judges a suspect score by whether its error shrinks at tighter tolerances.

    `least_error` is the least at a sweep's earlier tolerances, which tell if none can be tried.
    """
    what, first_error = score.furthest
    plain = by_the_limit(score)
    complaint = score.complaint or f"the {what} is off by {first_error:.1e}"
    good_enough = min(expected_error(cell), first_error / _SHRINKS)
    errors = [first_error]
    reached = cell.tol
    tries = _Tries(cell, score_at, pace)
    for tol, tighter in tries:
        error = tighter.furthest.error
        if not tighter.complaint and error <= good_enough:
            reason = f"{complaint}; the tolerance is too loose here, and it needs tol {tol:g}"
            if error:
                reason += f", where the error is {error:.1e}"
            return JudgedScore(plain.status, reason, {"loose": True, "needed_tol": tol})
        errors.append(error or errors[-1])
        reached = tol

    if len(errors) == 1:
        is_tightest = not tries.obstacle
        if is_tightest and _grows_when_looser(cell, score_at, first_error):
            remark = "it shrinks with the tolerance, and there is no tighter one to try"
            return JudgedScore(plain.status, joined(complaint, remark), {"loose": True})
        if _SHRINKS * first_error <= least_error < math.inf:
            remark = "it has shrunk with the tolerance so far"
            reason = joined(complaint, remark, tries.obstacle)
            return JudgedScore(plain.status, reason, {"loose": True})
        return plain._replace(reason=joined(plain.reason or complaint, tries.obstacle))
    if tries.is_shrinking(errors):
        remark = f"it shrinks to {errors[-1]:.1e} at tol {reached:g}, so it needs a tighter one"
        return JudgedScore(plain.status, joined(complaint, remark), {"loose": True})
    remark = f"at tol {reached:g} it is still off by {errors[-1]:.1e}"
    return JudgedScore("inaccurate", joined(complaint, remark, score.cause), {"loose": False})


def lasting_error(
    cell: CellOf[Named],
    score: Score,
    score_at: Callable[[float], Score],
    least_error: float,
    pace: Pace,
) -> JudgedScore | None:
    """The closer look at an error that only the tolerance excuses. Returns None unless it stays.

    `least_error` is the least at any tolerance so far, which can spare a sweep the tries.
    """
    what, first_error = score.furthest
    good_enough = max(first_error / _CONVERGES, small_error(cell))
    if least_error <= good_enough:
        return None
    errors = [first_error]
    reached = cell.tol
    tries = _Tries(cell, score_at, pace)
    for tol, tighter in tries:
        errors.append(tighter.furthest.error)
        reached = tol
        if errors[-1] <= good_enough:
            return None
    if len(errors) == 1 or tries.is_shrinking(errors):
        return None
    complaint = f"the {what} is off by {first_error:.1e}"
    remark = f"at tol {reached:g} it is still off by {errors[-1]:.1e}"
    return JudgedScore("inaccurate", joined(complaint, remark, score.cause), {"loose": False})


def missed_feature(
    cell: CellOf[Named], seen: Sighting, sighting_at: Callable[[float], Sighting], pace: Pace
) -> JudgedScore | None:
    """The closer look for brief features. Returns None if none is shown to be missed.

    `seen` is the sighting at the row's own tolerance. If the row's error is large enough to hide a
    missed feature, a solve that misses it at a tighter tolerance counts against the row.
    """
    if seen.is_clear:
        return None
    complaint = seen.complaint
    reached = cell.tol
    tries = _Tries(cell, sighting_at, pace)
    for tol, tighter in tries:
        if tighter.is_clear:
            if not complaint:
                return None
            reason = f"{complaint}; the tolerance is too loose here, and it needs tol {tol:g}"
            return JudgedScore("inaccurate", reason, {"loose": True, "needed_tol": tol})
        if tighter.complaint:
            complaint = complaint or f"at tol {tol:g} {tighter.complaint}"
            reached = tol
    if not complaint:
        return None
    if reached == cell.tol:
        return JudgedScore("inaccurate", joined(complaint, tries.obstacle), {})
    reason = f"{complaint}; at tol {reached:g} it still does"
    return JudgedScore("inaccurate", reason, {"loose": False})


def _grows_when_looser(
    cell: CellOf[Named], score_at: Callable[[float], Score], error: float
) -> bool:
    """Whether the error depends on the tolerance. At the tightest, only a looser one can tell."""
    with suppress(Exception):
        return score_at(cell.tol * _TIGHTER_BY).furthest.error >= _SHRINKS * error
    return False


def _tighter_tolerances(cell: CellOf[Named]) -> Iterator[float]:
    """The tolerances to try, each of which is at least ten times tighter than the one before."""
    tightest = TIGHTEST[cell.dtype]
    tol = cell.tol
    while tol >= 10 * tightest * (1 - 1e-9):
        rounded = float(f"{tol / _TIGHTER_BY:.6g}")
        tol = max(rounded, tightest)
        yield tol
