"""New inputs for a simulation, given by their names as numbers or arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from odearena.base.errors import InputError, suggest
from odearena.model.arrays import Array
from odearena.model.experiment import Signal
from odearena.readers.impulses import Schedule
from odearena.readers.record import Changes, Record


def as_numbers(given: Any, place: str) -> Array:
    """Gives a number or a list of them as an array. A date is refused, though NumPy converts it."""
    try:
        values = np.asarray(given)
        if values.dtype.kind in "biufO" and values.ndim <= 1:
            return values.astype(float)
    except (TypeError, ValueError):
        pass
    shown = " ".join(repr(given).split())
    raise InputError(f"{place}: should be a number or a flat list of numbers, not {shown:.60}")


def changes_by_name(record: Record, inputs: Any, times: Array) -> Changes:
    """Reads a dict of inputs, or the value of the only one. An array has an entry for each time."""
    events = [jump.name for jump in record.signals.equations.jumps]
    names = [*record.places, *events]
    if not isinstance(inputs, Mapping):
        inputs = {_only_input(record, events): inputs}
    changes = Changes()
    for name, given in inputs.items():
        place = f"inputs[{name!r}]"
        if name not in names:
            raise InputError(f"{place}: {_why_not(record, str(name), names)}")
        if name in events:
            changes.schedules[name], changes.given_from[name] = _schedule(given, times, place)
        elif (k := record.places[name]) in record.logged:
            changes.signals[k] = _signal(record, k, given, times, place)
        elif _is_number(given):
            changes.constants[k] = _finite(given, place)
        else:
            raise InputError(f"{place}: is constant in an experiment, so give one number")
    return changes


def _only_input(record: Record, events: list[str]) -> str:
    names = [*record.signals.equations.scope.inputs, *events] or [*record.places]
    if not names:
        raise InputError("inputs: the problem has no inputs and no events")
    if len(names) > 1:
        raise InputError(f"inputs: there are several, so name them, as in {{{names[0]!r}: ...}}")
    return names[0]


def _why_not(record: Record, name: str, names: list[str]) -> str:
    """Says why a name cannot be given a new value."""
    scope = record.signals.equations.scope
    if name in scope.inputs:
        return (
            f"is a formula or a fixed number{record.where}, and so a part of the model; only an "
            "input from a column can be replaced"
        )
    for place, entry in record.logged.items():
        if entry.text("column") == name:
            return f"is a column; use the name of its input, {record.name_of(place)!r}"
    if name in scope.nodes:
        return "is a part of the model, and neither an input nor an event"
    return f"there is no such input or event; {suggest(name, names)}"


def _is_number(given: Any) -> bool:
    return np.isscalar(given) or getattr(given, "ndim", None) == 0


def _finite(given: Any, place: str) -> float:
    value = float(as_numbers(given, place))
    if not np.isfinite(value):
        raise InputError(f"{place}: should be finite, not {value}")
    return value


def _samples(given: Any, times: Array, place: str) -> tuple[Array, Array]:
    """Gives the times in their order, and the values. A value of NaN is a gap."""
    if callable(given):
        raise InputError(f"{place}: a function cannot be used; give samples as (times, values)")
    if isinstance(given, pd.Series) and not isinstance(given.index, pd.RangeIndex):
        if given.index.dtype.kind in "iu" and given.index.name is None:
            cause = "its index may hold times or the numbers of rows"
            raise InputError(f"{place}: {cause}; give (times, values), or only its values")
        given = (given.index, given)
    if isinstance(given, tuple | list) and len(given) == 2 and not _is_number(given[0]):
        times = np.atleast_1d(as_numbers(given[0], f"the times of {place}"))
        given = given[1]
    values = as_numbers(given, place)
    if values.shape not in ((), times.shape):
        raise InputError(
            f"{place}: has {len(values)} values for {len(times)} times; give one for each, or "
            "give it times of its own as (times, values)"
        )
    if not np.isfinite(times).all() or np.isinf(values).any():
        raise InputError(f"{place}: its times and values should be finite")
    values = np.broadcast_to(values, times.shape)
    order = np.argsort(times, kind="stable")
    order = order[~np.isnan(values[order])]
    is_tied = np.diff(times[order]) == 0
    if (is_tied & (np.diff(values[order]) != 0)).any() and (np.diff(times) < 0).any():
        raise InputError(f"{place}: has two values at one time, so its times must be in order")
    return times[order], values[order]


def _signal(record: Record, k: int, given: Any, times: Array, place: str) -> Signal:
    linear = record.logged[k].text("hold") == "linear"
    if _is_number(given):
        return Signal(np.array([record.design.t0]), np.array([_finite(given, place)]), linear)
    times, values = _samples(given, times, place)
    if not len(times):
        raise InputError(f"{place}: has no value")
    return Signal(times, values, linear)


def _schedule(given: Any, times: Array, place: str) -> tuple[Schedule, float]:
    """Gives it with the time from which it holds. As in the data, an amount of 0 is no event."""
    if _is_number(given):
        raise InputError(f"{place}: is an event, so give (times, amounts), as in ([0, 12], 100)")
    times, amounts = _samples(given, times, place)
    given_from = float(times[0]) if len(times) else -np.inf
    times = times[amounts != 0]
    never = np.zeros(len(times), bool)
    return Schedule(times, amounts[amounts != 0], times, never, never), given_from
