"""What differs between experiments: [experiments.NAME], and the feeds of the input vector u.

All of it enters the model through u, so that they share one model.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from odearena.readers.section import Section
from odearena.readers.table import dialect

DATA_KEYS = ("file", "time", "window", *dialect.KEYS)
_TABLES = ("data", "parameters", "initial", "states", "inputs", "columns")
_Value = TypeVar("_Value")
ByExperiment = Mapping[str | None, _Value]  # under None is what holds for the others


@dataclass(frozen=True)
class Overrides:
    section: Section
    data: Section
    parameters: Section
    initial: Section
    inputs: Section
    columns: Section

    @property
    def is_fitted(self) -> bool:
        return self.section.flag("fit", default=True)


def read_overrides(root: Section) -> dict[str, Overrides]:
    experiments = root.table("experiments", "tables, each headed [experiments.NAME]")
    if "" in experiments:
        raise experiments.error(None, "an experiment needs a name")
    return {name: _one(experiments.table(name), root.table("parameters")) for name in experiments}


def no_overrides(root: Section) -> Overrides:
    return _one(Section(root.file, {}, ("data",)), root.table("parameters"))


def _one(section: Section, parameters: Section) -> Overrides:
    """A key of [data] or [parameters] may stand under that name, or by itself."""
    # These are likely names for a parameter, which then has the first claim on them.
    taken = {"interval", "table", "transpose", "wrap", "sort", "ignore"} & set(parameters)
    data_keys = [key for key in DATA_KEYS if key not in taken]
    ours = ("fit", "t0", *_TABLES, *data_keys)
    section.allow(*ours, *parameters)
    for key in set(section) & set(ours) & set(parameters):
        if key not in _TABLES:
            raise section.error(key, f"is a parameter too; write parameters.{key}, or rename that")
    section.table("data").allow(*DATA_KEYS)
    section.table("parameters").allow(*parameters)
    initial, states = section.table("initial"), section.table("states")
    for name in states:
        (entry := states.table(name)).allow("initial")
        given = {name: entry.entries["initial"]} if "initial" in entry else {}
        initial = initial.under(Section(entry.file, given, states.path))
    return Overrides(
        section=section,
        data=section.table("data").under(section.only(data_keys)),
        parameters=section.table("parameters").under(section.only(set(parameters) - set(ours))),
        initial=initial,
        inputs=section.table("inputs"),
        columns=section.table("columns"),
    )


def for_experiment(values: ByExperiment[_Value], experiment: str) -> _Value:
    return values.get(experiment, values[None])


class Column(NamedTuple):
    name: str
    place: str  # that asks for it
    is_covariate: bool = False  # it holds for the whole experiment, whichever row gives it
    may_change: bool = False  # the problem has asked for its value at the start


class Logged(NamedTuple):
    """An entry of [inputs] with a column. An experiment that has an expression instead has None."""

    entries: ByExperiment[Section | None]


class Steady(NamedTuple):
    """Constant in an experiment: a number, or a column's value at its start."""

    values: ByExperiment[float | Column]


class Event(NamedTuple):
    entry: Section
    part: Literal["flag", "amount", "flow"]  # 1 where it happens; or the rate of its infusions


class Clocked(NamedTuple):
    """A switch on time alone."""

    node: int


class Settling(NamedTuple):
    """For a start at steady state: whether it is still settling, how fast, and the time held."""

    part: Literal["flag", "speed", "time"]


Feed = Logged | Steady | Event | Clocked | Settling
