"""Lays one experiment out in time: its settling, its periods, its switches and its events."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from odearena.base.errors import InputError
from odearena.model.arrays import Array
from odearena.model.codegen import generate
from odearena.model.experiment import Impulses, Signal
from odearena.model.features import SWITCHES, depending, surface
from odearena.model.graph import Graph
from odearena.model.operations import COMPARISONS
from odearena.model.schedule import scheduled_signal, with_inputs
from odearena.model.timed_switches import zero_crossing
from odearena.readers.petab.conditions import Period
from odearena.readers.petab.inputs import Clocked, Feed, Firing, Inputs, Stepped


class Trigger(NamedTuple):
    clock: Clocked
    starts_true: bool


class Stretch(NamedTuple):
    start: float
    period: int
    shift: float = 0.0  # the model's own time is this much later
    settles: bool = False


class Timeline:
    """`last` is the latest finite time of a reading, if there is one. `timed` are rates that
    may switch at an estimated time, with the nominal values in them.

    Settling begins in real time, until the fast transients and the last switch are over.
    """

    def __init__(
        self,
        inputs: Inputs,
        triggers: Sequence[Trigger],
        timed: Sequence[int],
        number: int,
        periods: Sequence[Period],
        last: float | None,
        *,
        ends_steady: bool,
    ) -> None:
        self._inputs, self._triggers, self._number = inputs, triggers, number
        self._timed = timed
        self._graph, self._numbers = Graph(inputs.graph.nodes), cache(self._stepped)
        finite = [Stretch(p.start, k) for k, p in enumerate(periods) if p.start > -math.inf]
        self.begins = t0 = finite[0].start
        self.end = t0 if last is None else last
        length, self._stretches = (self.end - t0) or max(abs(t0), 1.0), finite
        if len(finite) < len(periods):
            # The model's own time starts at 0 here, whenever the first finite period starts.
            start = t0 - (length + max(length, self._last_switch(0)))
            early = [Stretch(start, 0, -start), Stretch(t0 - length, 0, -start, settles=True)]
            self._stretches = [*early, *finite]
        if ends_steady:
            final = finite[-1]
            start = max(self.end, final.start, self._last_switch(final.period))
            self._stretches.append(Stretch(start, final.period, settles=True))
            self.end = start + length
        elif self.end == t0:  # a solver needs somewhere to go
            self.end += 1e-6 * length
        self._stretches = [each for each in self._stretches if each.start <= self.end]
        self.start = self._stretches[0].start

    def signals(self) -> tuple[Signal | Impulses, ...]:
        return tuple(self._signal(feed, k) for (_, feed), k in self._inputs.feeds.items())

    def _stepped(self, period: int) -> dict[int, float]:
        return self._inputs.in_period((self._number, period))

    def _signal(self, feed: Feed, place: int) -> Signal | Impulses:
        stretches = self._stretches
        starts = np.array([each.start for each in stretches])
        if isinstance(feed, Clocked):
            times, _, after = self._sampled(feed.node)
            return Signal(times, after, linear=False)
        if isinstance(feed, Firing):
            times = self._firings(feed.event)
            if not feed.latest:
                return Impulses(times, np.ones(len(times)))
            never = self.start - (self.end - self.start)
            return Signal(np.append(self.start, times), np.append(never, times), linear=False)
        if isinstance(feed, Stepped):
            values = [self._numbers(each.period)[place] for each in stretches]
        elif feed == "shift":
            values = [each.shift for each in stretches]
        else:
            values = [
                each.settles * (each.start if feed == "origin" else 1.0) for each in stretches
            ]
        return Signal(starts, np.array(values), linear=False)

    def _firings(self, event: int | None) -> Array:
        if event is None:
            starts = {each.period: each.start for each in self._stretches[::-1] if each.period}
            return np.sort([*starts.values()])
        clock, starts_true = self._triggers[event]
        times, at, after = self._sampled(clock.node)
        before = np.append(starts_true, after[:-1])
        just_after = np.nextafter(times[(at == 0) & (after != 0)], np.inf)
        return np.sort(np.append(times[(before == 0) & (at != 0)], just_after))

    def _sampled(self, node: int) -> Array:
        """The times at which a function of time may change, and its values at and after each."""
        ends, parts = [*(each.start for each in self._stretches[1:]), self.end], []
        for stretch, end in zip(self._stretches, ends, strict=True):
            is_last = stretch is self._stretches[-1]
            if end == stretch.start and not is_last:
                continue
            own = with_inputs(self._graph, node, self._numbers(stretch.period))
            first, last = stretch.start + stretch.shift, end + stretch.shift
            switches = np.array([*self._switches(own)], dtype=float)
            if np.isnan(switches).any() and first < last:
                switches = scheduled_signal(self._graph, own, first, last).times
            inside = (first < switches) & ((switches <= last) if is_last else (switches < last))
            times = np.append(first, np.unique(switches[inside]))
            middles = (times + np.append(times[1:], last)) / 2
            function = generate(self._graph, [own], "t", "numpy", rows=True)
            placed = np.append(stretch.start, times[1:] - stretch.shift)
            parts.append([placed, function(times)[:, 0], function(middles)[:, 0]])
        return np.hstack(parts).astype(float)

    def _switches(self, node: int) -> Iterator[float]:
        """Their times, with NaN for one whose condition is not linear in time."""
        graph = self._graph
        for each in depending(graph, [node], {"t"}):
            op, (first, *_) = graph.nodes[each].op, graph.nodes[each].args or (each,)
            is_of_a_condition = op == "not_equal" and graph.nodes[first].op == "where"
            if op in (*SWITCHES, *COMPARISONS) and not is_of_a_condition:
                crossing = zero_crossing(graph, surface(graph, each))
                time = crossing and graph.value(crossing[0])
                if time is None or math.isfinite(time):
                    yield math.nan if time is None else time

    def _last_switch(self, period: int) -> float:
        clocks = [feed for _, feed in self._inputs.feeds if isinstance(feed, Clocked)]
        found = -math.inf
        for node, place in (*clocks, *(each.clock for each in self._triggers)):
            times = [*self._switches(with_inputs(self._graph, node, self._numbers(period)))]
            if np.isnan(times).any():
                raise InputError(
                    f"{place}: a switch that is not linear in time cannot go with a steady state, "
                    "since it may never end"
                )
            found = max([found, *times])
        for node in self._timed:
            switches = self._switches(with_inputs(self._graph, node, self._numbers(period)))
            found = max([found, *filter(math.isfinite, switches)])
        return found
