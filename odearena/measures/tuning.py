"""Finds the loosest tolerance at which a backend reaches a target error, by untimed calls.

The tolerances are 1, 2 and 5 times a power of ten. From one to the next, the time of a method of
fifth order changes by a sixth.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from odearena.measures.cell import CellOf, Named
from odearena.measures.scoring import Score, joined
from odearena.measures.tightening import TIGHTEST, JudgedScore, is_suspect, small_error
from odearena.store.columns import ERROR_OF
from odearena.store.measurement import Outcome

_TOLERANCES = [float(f"{digit}e-{power}") for power in range(1, 14) for digit in (5, 2, 1)][2:]
_PER_DECADE = 3
_LONGEST_STRIDE = 3 * _PER_DECADE
# A tolerance is at most this many targets. A looser one meets the target only where the readings
# or the inputs force short steps, and would then be a trap for anyone who takes it to other data.
_LOOSEST = 100
# After this many solves that fail, with none that works, the tolerance is not the cause.
_MOST_FAILURES = 3


class Attempt(NamedTuple):
    """A backend's answer at one tolerance.

    Attributes:
        errors: The row's columns of errors. They are empty if there is no reference or no answer.
        error: The one among them that must reach the target.
        is_reached: It does, and nothing else is wrong with the answer.
        complaint: What is wrong with the answer, apart from missing the target.
        cause: What is known of the reason for that.
        seconds: The rough time of one warm call.
        first_call_s: The rough time of building and one call.
        failure: The outcome, if the backend raised an error.
    """

    tol: float
    errors: Mapping[str, float | None] = {}
    error: float = math.inf
    is_reached: bool = False
    complaint: str = ""
    cause: str = ""
    seconds: float = math.inf
    first_call_s: float = math.inf
    failure: Outcome | None = None

    @classmethod
    def of(cls, cell: CellOf[Named], measure: str, score: Score, missed: str = "") -> "Attempt":
        """The attempt with that score. `missed` names a brief feature that it stepped over."""
        complaint = joined(missed, score.complaint or score.overlooked)
        is_right = not complaint and not is_suspect(cell, score)
        is_reached = is_right and reaches_target(cell, measure, score.errors)
        error = score.errors[ERROR_OF[measure]] or 0.0
        cause = joined(missed, score.overlooked, score.cause)
        return cls(cell.tol, score.errors, error, is_reached, complaint, cause)

    @property
    def is_out_of_steps(self) -> bool:
        return self.failure is not None and "limit of" in self.failure.reason


def reaches_target(cell: CellOf[Named], measure: str, errors: Mapping[str, float | None]) -> bool:
    """Whether the measure's error is within the target, or within the reference's own error."""
    allowed = max(cell.target or math.inf, errors.get("error_floor") or 0)
    return (errors.get(ERROR_OF[measure]) or 0) <= allowed


def held_to_target(
    judgement: JudgedScore, cell: CellOf[Named], measure: str, errors: Mapping[str, float | None]
) -> JudgedScore:
    """Keeps a tuned solve or gradient that misses its target out of the ranking."""
    is_held = measure in ("gradient", "solve") and not cell.backend.is_network
    if not is_held or reaches_target(cell, measure, errors):
        return judgement
    how_near = _how_near(cell, cell.tol, errors[ERROR_OF[measure]] or 0)
    if judgement.status == "ok":
        return JudgedScore("inaccurate", how_near, {"loose": True})
    return judgement._replace(reason=joined(how_near, judgement.reason))


def _how_near(cell: CellOf[Named], tol: float, error: float) -> str:
    return (
        f"it does not reach an error of {cell.target:.2g}, and comes nearest at tol {tol:g}, "
        f"with {error:.1e}"
    )


class Tuning:
    """The attempts of one backend at one measure, and the tolerance to try next.

    The first is near `start`, or else near the target.
    """

    def __init__(self, cell: CellOf[Named], start: float | None = None) -> None:
        assert cell.target is not None
        self._cell = cell
        self.target = cell.target
        tightest = TIGHTEST[cell.dtype]
        self._start = start or cell.target
        loosest = max(_LOOSEST * cell.target, self._start, tightest) * (1 + 1e-9)
        self._tolerances = [tol for tol in _TOLERANCES if tightest <= tol <= loosest]
        # The attempts, by the place of their tolerance. A higher place is tighter.
        self._attempts: dict[int, Attempt] = {}

    def add(self, attempt: Attempt) -> None:
        self._attempts[self._tolerances.index(attempt.tol)] = attempt

    @property
    def attempts(self) -> list[Attempt]:
        """Those so far, in the order in which they were made."""
        return list(self._attempts.values())

    @property
    def best(self) -> Attempt | None:
        """The loosest attempt that reaches the target, or else the nearest that has an answer."""
        answered = [attempt for attempt in self.attempts if not attempt.failure]
        if reached := [attempt for attempt in answered if attempt.is_reached]:
            return max(reached, key=lambda attempt: attempt.tol)
        if not answered:
            return None
        # Of errors that hardly differ, the loosest counts, since it has the least work.
        least = min(attempt.error for attempt in answered)
        nearest = [attempt for attempt in answered if attempt.error <= 1.1 * least]
        return max(nearest, key=lambda attempt: attempt.tol)

    def verdict_on_miss(self) -> JudgedScore:
        """Judges a backend that has answered and has not reached the target.

        It is silently wrong if a large fault stayed while the tolerance fell a hundredfold.
        """
        best = self.best
        assert best is not None
        tightest = min(attempt.tol for attempt in self.attempts if not attempt.failure)
        is_large = bool(best.complaint) or best.error > max(small_error(self._cell), self.target)
        stays = 100 * tightest <= best.tol * (1 + 1e-9)
        reason = best.complaint or "its loss is too far off at every tolerance"
        if best.error > self.target:
            reason = joined(_how_near(self._cell, best.tol, best.error), best.cause)
        return JudgedScore("inaccurate", reason, {"loose": not (is_large and stays)})

    def next_tolerance(self) -> float | None:
        """The tolerance to try next, or None if there is nothing left to learn."""
        place = self._next_place()
        return None if place is None or place in self._attempts else self._tolerances[place]

    def _next_place(self) -> int | None:
        if not self._attempts:
            places = range(len(self._tolerances))
            return min(places, key=lambda k: abs(math.log(self._tolerances[k] / self._start)))
        reached = [place for place, attempt in self._attempts.items() if attempt.is_reached]
        if reached and not self._attempts[reached[0]].errors:
            return None  # without a reference, nothing tells one tolerance from another
        return self._looser_than(min(reached)) if reached else self._after_misses()

    def _looser_than(self, enough: int) -> int | None:
        """A place between that one, which reaches the target, and the next that does not."""
        too_loose = max((place for place in self._attempts if place < enough), default=-1)
        if enough - too_loose == 1:
            return None
        room = -self._decades_over(enough)
        stride = _PER_DECADE * room  # since the error is about in proportion to the tolerance
        if too_loose >= 0:
            excess = self._decades_over(too_loose)
            share = room / (room + excess) if 0 < excess < math.inf and room > 0 else 0.5
            stride = (enough - too_loose) * min(max(share, 0.2), 0.8)
        return max(enough - max(math.floor(stride), 1), too_loose + 1)

    def _after_misses(self) -> int | None:
        """A tighter place, or a looser one if the solver has run out of steps."""
        failures = [attempt for attempt in self.attempts if attempt.failure]
        if any(each.failure and each.failure.status != "failed" for each in failures):
            return None
        answered = [place for place, attempt in self._attempts.items() if not attempt.failure]
        last_place = len(self._tolerances) - 1
        if not answered:
            if len(failures) >= _MOST_FAILURES:
                return None
            if failures[-1].is_out_of_steps:
                return 0
            return min(max(self._attempts) + 2 * _PER_DECADE, last_place)

        tightest = max(answered)
        excess = min(self._decades_over(tightest), _LONGEST_STRIDE)  # it may be infinite
        stride = math.ceil(_PER_DECADE * excess) if excess > 0 else _PER_DECADE
        # An error that has not followed the tolerance so far needs longer strides.
        stride = min(stride * 2 ** (len(answered) - 1), _LONGEST_STRIDE)
        failed_at = min((place for place in self._attempts if place > tightest), default=None)
        if failed_at is None:
            return min(tightest + stride, last_place)
        if len(failures) >= _MOST_FAILURES:
            return None
        return min(tightest + stride, (tightest + failed_at) // 2)

    def _decades_over(self, place: int) -> float:
        """By how many powers of ten the error there exceeds the target."""
        return math.log10(max(self._attempts[place].error, 1e-16) / self.target)
