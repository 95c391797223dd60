"""Where each entry of the model's input vector u gets its values from.

All that differs between experiments enters through u, so that they share one model.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from odearena.readers.section import Section

_Value = TypeVar("_Value")
ByExperiment = Mapping[str | None, _Value]  # under None is what holds for the others


def for_experiment(values: ByExperiment[_Value], experiment: str) -> _Value:
    return values.get(experiment, values[None])


class Column(NamedTuple):
    name: str
    place: str  # that asks for it
    is_covariate: bool = False  # it holds for the whole experiment, whichever row gives it


class Logged(NamedTuple):
    """An entry of [inputs] with a column. An experiment that has an expression instead has None."""

    entries: ByExperiment[Section | None]


class Steady(NamedTuple):
    """Constant in an experiment: a number, or a column's value at its start."""

    values: ByExperiment[float | Column]


class Event(NamedTuple):
    entry: Section
    is_flag: bool  # 1 where it happens; otherwise its amount


class Clocked(NamedTuple):
    """A switch on time alone."""

    node: int


Feed = Logged | Steady | Event | Clocked
