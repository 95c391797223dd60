"""What a measure's score consists of, and the limit that every error is held to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from odearena.measures.features import Sighting
from odearena.model.arrays import Array


class Deviation(NamedTuple):
    """The part of an answer that is furthest off, such as "gradient", and its error."""

    what: str = ""
    error: float = 0.0


@dataclass(frozen=True)
class Score:
    """How far one answer is from the reference.

    Attributes:
        errors: The columns for the row.
        complaint: What is wrong with the answer. It is empty if the answer is accurate enough.
        stopped_short: A search ended away from its goal although it had steps to spare.
        cause: The cause of the complaint, if one is known.
        furthest: The largest error beyond the reference's own. A tighter tolerance may lessen it.
        overlooked: A complaint about a part of the answer that is missing, whatever the tolerance.
    """

    errors: dict[str, float | None]
    complaint: str
    stopped_short: bool = False
    cause: str = ""
    furthest: Deviation = Deviation()
    overlooked: str = ""

    def located(self, where: str) -> "Score":
        """Gives the score with a complaint that begins by saying where it arose."""
        if not self.complaint:
            return self
        return replace(self, complaint=f"{where}, {self.complaint}")


def _no_sighting(tol: float) -> Sighting:
    return Sighting()


class Scored(NamedTuple):
    """A row's score, and how to look again if the score alone does not settle its status.

    Attributes:
        score: The score at the row's own tolerance.
        score_at: Scores the backend's answer at another tolerance. It is None for a backend that
            has no tolerance, whose status then follows from the score alone.
        sighting_at: Looks for a missed feature at any tolerance, including the row's own.
    """

    score: Score
    score_at: Callable[[float], Score] | None = None
    sighting_at: Callable[[float], Sighting] = _no_sighting


class Unscored(NamedTuple):
    """An answer that has no reference. It is kept, to be set against the other backends' answers.

    Attributes:
        reason: Why there is no reference.
        what: The name of the answer, for the message if it is not finite.
        answer: Its numbers, in units in which all of them count alike.
    """

    reason: str
    what: str
    answer: Array


def error_limit(tol: float) -> float:
    """The largest error that a row can have at this tolerance and still be `ok`."""
    return min(1e4 * tol, 0.1)


def held_to_limit(
    errors: dict[str, float | None], tol: float, parts: Mapping[str, tuple[float, float]]
) -> Score:
    """A score with these columns, which complains of the first part that is over the limit.

    `parts` gives, for each part of the answer, its error and the reference's own error. An error
    within the reference's own does not count.
    """
    deviations = [
        Deviation(what, error)
        for what, (error, reference_error) in parts.items()
        if error > reference_error
    ]
    furthest = max(deviations, key=lambda deviation: deviation.error, default=Deviation())
    limit = error_limit(tol)
    for what, error in deviations:
        if error > limit:
            complaint = f"the {what} is off by {error:.1e}, over the limit of {limit:.0e}"
            return Score(errors, complaint, furthest=furthest)
    return Score(errors, "", furthest=furthest)


def worst_of(scores: Sequence[Score], column: str) -> Score:
    """The score of a row with several points, which is that of its worst point.

    A point with a complaint is worse than one without, and otherwise the error in `column` decides.
    Every other error of the row is the largest of its kind too.
    """
    worst = max(scores, key=lambda score: (score.complaint != "", score.errors[column]))
    largest = {
        name: max(score.errors[name] or 0.0 for score in scores)
        for name in worst.errors
        if name.endswith("_error")
    }
    furthest = max((score.furthest for score in scores), key=lambda deviation: deviation.error)
    overlooked = max(score.overlooked for score in scores)
    return replace(worst, errors=worst.errors | largest, furthest=furthest, overlooked=overlooked)


def joined(*remarks: str) -> str:
    """Makes one reason of those remarks that are not empty."""
    return "; ".join(remark for remark in remarks if remark)
