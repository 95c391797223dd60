"""The error that a script's rivals must reach, which is that of its own call if that is right."""

from collections.abc import Callable

from odearena.calls.script import Script
from odearena.measures.cell import CellOf, Named
from odearena.measures.tightening import TIGHTEST, small_error
from odearena.measures.tuning import Attempt
from odearena.store.columns import ROUNDING_ERRORS

_TIGHTER_BY = 100
_SHRINKS = 3


def target_after(
    cell: CellOf[Named], script: Script, attempt_at: Callable[[float], Attempt]
) -> float | None:
    """Tries the script's own call, whose cell this is. The result is None unless it is right.

    A large error counts as right only if it shrinks with the tolerance. Otherwise a rival with the
    same fault would pass.
    """
    attempt = attempt_at(cell.tol)
    if attempt.failure or attempt.complaint or not attempt.errors:
        return None
    if attempt.error > small_error(cell) and script.call.tolerances:
        tighter = attempt_at(max(cell.tol / _TIGHTER_BY, TIGHTEST[cell.dtype]))
        if not tighter.failure and _SHRINKS * tighter.error > attempt.error:
            return None
    return max(attempt.error, attempt.errors["error_floor"] or 0, ROUNDING_ERRORS[cell.dtype])
