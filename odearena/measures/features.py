"""Whether a backend's solve has stepped over a brief feature, as told by the shape of its error.

The reference has worked out what missing each feature would do to the outputs and to the loss.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array, norm
from odearena.model.problem import Problem
from odearena.reference.at_guess import AtGuess
from odearena.reference.brief import BriefFeature

# Features count as missed if at most this share of the error is left without their effects.
_UNEXPLAINED = 0.5
# A few readings could fit so loosely by chance, and so must fit better.
_FEW_READINGS = 3
_UNEXPLAINED_OF_FEW = 0.1
# A column's spread counts as at least this share of its size.
_LEAST_SPREAD = 1e-6
# An effect below this share of the columns' spread is not sought beneath other errors.
_WORTH_TRIES = 1e-6
# The loss's error shows missed features if it is within this share of their effect on the loss.
_SAME_LOSS = 0.05
# A solve whose error is below this share of a feature's effect has not missed that feature.
_CLEAR = 0.2


class Sighting(NamedTuple):
    """What a solve shows of missed features. In `max`, a complaint outranks a mere doubt.

    Attributes:
        complaint: Names the feature that was missed, if one was.
        may_hide_one: The error is too large to tell.
    """

    complaint: str = ""
    may_hide_one: bool = False

    @property
    def is_clear(self) -> bool:
        """Whether the solve is known to have missed nothing."""
        return not self.complaint and not self.may_hide_one


class SolvedPoint(NamedTuple):
    """A point at which a backend has given an answer.

    Attributes:
        features: The brief features that the reference found there.
        right_outputs: The reference's outputs, one for each reading.
        loss_error: The backend's loss minus the reference's, if the backend has given one.
        where: Describes the point, unless it is the guess.
    """

    problem: Problem
    features: list[BriefFeature]
    right_outputs: Array
    loss_error: float | None
    where: str = ""

    @classmethod
    def at(
        cls, problem: Problem, right: AtGuess, loss: float | None = None, where: str = ""
    ) -> "SolvedPoint":
        """The point of the reference `right`, where the backend found that loss."""
        loss_error = None if loss is None else loss - float(right.loss.value)
        return cls(problem, right.features, right.outputs.value, loss_error, where)


def sighting(point: SolvedPoint, outputs: Callable[[], Array]) -> Sighting:
    """Looks for a missed feature at a point.

    `outputs` gives the backend's outputs there. It is not called if the loss tells enough.
    """
    if not point.features:
        return Sighting()
    if point.loss_error is not None:
        # The solve for a gradient can take other steps than that for the outputs.
        effects = np.array([feature["loss"] for feature in point.features])
        if abs(point.loss_error - effects.sum()) < _SAME_LOSS * abs(effects.sum()):
            return Sighting(_complaint(point, point.features))
        if abs(point.loss_error) < _CLEAR * np.abs(effects).min():
            return Sighting()
    errors = outputs()[point.problem.weights > 0] - point.right_outputs
    may_hide_one = False
    for features, error, effects in _by_experiment(point, errors):
        missed = _explaining(error, effects)
        if missed:
            return Sighting(_complaint(point, [features[number] for number in missed]))
        sizes = np.linalg.norm(effects, axis=1)
        smallest_effect = sizes[sizes > _WORTH_TRIES].min(initial=np.inf)
        if norm(error) > _CLEAR * smallest_effect:
            may_hide_one = True
    return Sighting(may_hide_one=may_hide_one)


def _by_experiment(
    point: SolvedPoint, errors: Array
) -> Iterator[tuple[list[BriefFeature], Array, Array]]:
    """Gives the features, the error and a row for each effect, of each experiment that has any.

    The error and the effects are divided by their column's spread, so that all columns count alike.
    """
    experiments = point.problem.experiments
    reading_counts = [np.count_nonzero(experiment.weights) for experiment in experiments]
    starts = np.cumsum([0, *reading_counts])
    for number, group in groupby(point.features, lambda feature: feature["experiment"]):
        features = list(group)
        readings = slice(starts[number], starts[number + 1])
        right_outputs = point.right_outputs[readings]
        effects = np.array([feature["outputs"] for feature in features])
        _, columns = np.nonzero(experiments[number].weights)
        units = np.ones(len(right_outputs))
        for column in np.unique(columns):
            values = right_outputs[columns == column]
            spread = max(norm(values - values.mean()), _LEAST_SPREAD * norm(values))
            units[columns == column] = spread or 1.0
        yield features, errors[readings] / units, effects / units


def _explaining(error: Array, effects: Array) -> list[int]:
    """The features whose effects add up to most of the error, or none if there are no such.

    The search is greedy. Taking an effect e off the remainder r lowers ‖r‖² by 2 e·r − ‖e‖².
    """
    unexplained = _UNEXPLAINED if len(error) > _FEW_READINGS else _UNEXPLAINED_OF_FEW
    remainder = error
    chosen: list[int] = []
    squares = (effects**2).sum(axis=1)
    while True:
        gains = 2 * effects @ remainder - squares
        gains[chosen] = 0
        if not gains.max() > 0:
            return chosen if norm(remainder) <= unexplained * norm(error) else []
        best = int(gains.argmax())
        chosen.append(best)
        remainder = remainder - effects[best]


def _complaint(point: SolvedPoint, missed: Sequence[BriefFeature]) -> str:
    first = min(missed, key=lambda feature: (feature["experiment"], feature["time"]))
    parts = []
    if point.where:
        parts.append(point.where)
    if name := point.problem.experiments[first["experiment"]].name:
        parts.append(f"in experiment {name}")
    parts.append(
        f"it steps over a brief feature in the rate of {first['state']} "
        f"near t = {first['time']:.4g}"
    )
    if len(missed) > 1:
        parts.append(f"and over {len(missed) - 1} more")
    return ", ".join(parts)
