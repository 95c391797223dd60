"""Whether a backend's solve has stepped over a brief feature, as told by the shape of its error."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array, norm
from odearena.model.problem import Problem
from odearena.reference.at_guess import AtGuess
from odearena.reference.brief import BriefFeature

_UNEXPLAINED = 0.5  # of an error, at most, once the features that were missed are taken off
# A few readings could fit so loosely by chance.
_FEW_READINGS = 3
_UNEXPLAINED_OF_FEW = 0.1
_LEAST_SPREAD = 1e-6  # of a column's size
_WORTH_TRIES = 1e-6  # of the columns' spread; a smaller effect is not sought beneath other errors
_SAME_LOSS = 0.05  # of what missing the features does to the loss
_CLEAR = 0.2  # of a feature's effect; a solve with a smaller error has not missed it


class Sighting(NamedTuple):
    """What a solve shows of missed features. In `max`, a complaint outranks a mere doubt."""

    complaint: str = ""  # if a feature was missed
    may_hide_one: bool = False  # the error is too large to tell


class Solved(NamedTuple):
    """A point at which a backend has given an answer."""

    problem: Problem
    features: list[BriefFeature]
    right_outputs: Array  # one for each reading
    loss_error: float | None  # the backend's loss less the reference's, if it has given one
    where: str = ""  # if it is not the guess

    @classmethod
    def at(
        cls, problem: Problem, right: AtGuess, loss: float | None = None, where: str = ""
    ) -> "Solved":
        error = None if loss is None else loss - float(right.loss.value)
        return cls(problem, right.features, right.outputs.value, error, where)


def sighting(point: Solved, outputs: Callable[[], Array]) -> Sighting:
    """`outputs` gives the backend's at that point, and is not called if its loss tells enough."""
    features = point.features
    if not features:
        return Sighting()
    if point.loss_error is not None:
        # The solve for a gradient can take other steps than that for the outputs.
        losses = np.array([each["loss"] for each in features])
        if abs(point.loss_error - losses.sum()) < _SAME_LOSS * abs(losses.sum()):
            return Sighting(_complaint(point, features))
        if abs(point.loss_error) < _CLEAR * np.abs(losses).min():
            return Sighting()
    errors = outputs()[point.problem.weights > 0] - point.right_outputs
    may_hide_one = False
    for own, error, effects in _by_experiment(point, errors):
        if missed := _explaining(error, effects):
            return Sighting(_complaint(point, [own[k] for k in missed]))
        sizes = np.linalg.norm(effects, axis=1)
        may_hide_one |= norm(error) > _CLEAR * sizes[sizes > _WORTH_TRIES].min(initial=np.inf)
    return Sighting(may_hide_one=may_hide_one)


def _by_experiment(
    point: Solved, errors: Array
) -> Iterator[tuple[list[BriefFeature], Array, Array]]:
    """The features, the error and each one's effect, so that every column counts alike."""
    experiments = point.problem.experiments
    bounds = np.cumsum([0, *(np.count_nonzero(each.weights) for each in experiments)])
    for number, group in groupby(point.features, lambda each: each["experiment"]):
        own = list(group)
        readings = slice(bounds[number], bounds[number + 1])
        values = point.right_outputs[readings]
        effects = np.array([each["outputs"] for each in own])
        _, columns = np.nonzero(experiments[number].weights)
        units = np.ones(len(values))
        for column in np.unique(columns):
            right = values[columns == column]
            spread = max(norm(right - right.mean()), _LEAST_SPREAD * norm(right))
            units[columns == column] = spread or 1.0
        yield own, errors[readings] / units, effects / units


def _explaining(error: Array, effects: Array) -> list[int]:
    """The features whose effects add up to most of the error, if there are such. It is greedy."""
    unexplained = _UNEXPLAINED if len(error) > _FEW_READINGS else _UNEXPLAINED_OF_FEW
    left = error
    chosen: list[int] = []
    squares = (effects**2).sum(axis=1)
    while True:
        gains = 2 * effects @ left - squares
        gains[chosen] = 0
        if not gains.max() > 0:
            return chosen if norm(left) <= unexplained * norm(error) else []
        chosen.append(int(gains.argmax()))
        left = left - effects[chosen[-1]]


def _complaint(point: Solved, missed: Sequence[BriefFeature]) -> str:
    first = min(missed, key=lambda each: (each["experiment"], each["time"]))
    name = point.problem.experiments[first["experiment"]].name
    where = [point.where, f"in experiment {name}" if name else ""]
    found = (
        f"it steps over a brief feature in the rate of {first['state']} "
        f"near t = {first['time']:.4g}"
    )
    if len(missed) > 1:
        found += f", and over {len(missed) - 1} more"
    return ", ".join(filter(None, [*where, found]))
