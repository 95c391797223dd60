"""Lays a PEtab problem's experiments out again, at other times."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from odearena.base.errors import InputError
from odearena.model.arrays import Array
from odearena.model.experiment import Design, Experiment
from odearena.model.planning import Plan, Request
from odearena.readers.petab.timeline import Timeline


class Measured(NamedTuple):
    """One experiment as it was read.

    Attributes:
        design: The experiment.
        times: The distinct times of its measurements. That of a steady state is infinite.
        timeline: Makes its timeline from the last finite time, and from `ends_steady`.
    """

    design: Design
    times: Array
    timeline: Callable[..., Timeline]


@dataclass(frozen=True)
class PetabPlanner:
    """`settles` tells whether the model has the input that speeds it up to a steady state."""

    measured: Mapping[str, Measured]
    settles: bool

    def plans(self, experiments: Sequence[Experiment], request: Request) -> list[Plan]:
        if request.inputs is not None:
            raise InputError(
                "inputs: a PEtab problem has conditions in place of inputs; choose among them "
                "with `experiment`"
            )
        return [self._plan(self.measured[each.name], request.times) for each in experiments]

    def _plan(self, measured: Measured, asked: Array | None) -> Plan:
        times = measured.times if asked is None else asked
        ends_steady = bool(np.isinf(times).any())
        if ends_steady and not self.settles:
            raise InputError(
                "times: should be finite, since the problem has no steady state; give a late time"
            )
        # The time for settling is at least as long as it was in the fit.
        every_time = np.append(measured.times, times)
        last = max(every_time[np.isfinite(every_time)].tolist(), default=None)
        timeline = measured.timeline(last, ends_steady=ends_steady)
        placed = np.minimum(times, timeline.end)
        design = replace(
            measured.design, t0=timeline.start, signals=timeline.signals(), times=placed
        )
        return Plan(design, times)
