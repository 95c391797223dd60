"""A fit over its data, ready to draw."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

_Array = NDArray[Any]


class RunCurves(NamedTuple):
    """The tables have a column for each observed one, and NaN in a gap."""

    name: str
    held_out: bool
    reading_times: _Array
    readings: _Array
    residuals: _Array  # reading less model, as the noise model has it
    times: _Array
    outputs: _Array


class FitCurves(NamedTuple):
    title: str
    time: str
    columns: tuple[str, ...]
    periods: tuple[float | None, ...]
    logs: tuple[bool, ...]
    runs: list[RunCurves]
