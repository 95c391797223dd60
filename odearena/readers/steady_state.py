"""[steady_state]: each experiment starts where the model settles, as it is just before t0."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from odearena.model.experiment import Design, Impulses, Signal
from odearena.model.graph import Graph
from odearena.model.schedule import with_inputs
from odearena.model.steady import sped_up
from odearena.readers.experiments import Clocked, Event, Settling
from odearena.readers.scope import Scope
from odearena.readers.section import Section

KEY = "steady_state"


class SteadyState:
    """It is `steady_state = true`, or a table with the values that inputs have meanwhile."""

    def __init__(self, root: Section, scope: Scope) -> None:
        self._scope = scope
        self._values = root.table(KEY) if root.is_table(KEY) else Section(root.file, {})
        self._values.allow(*root.table("inputs"))
        graph = scope.graph
        self._is_early = graph.apply("less", graph.constant(0), scope.feed([Settling("flag")]))

    @classmethod
    def of(cls, root: Section, scope: Scope) -> "SteadyState | None":
        given = KEY in root and root.get(KEY, (bool, dict), "true, or a table of inputs' values")
        return None if given is False else cls(root, scope)

    def input(self, name: str, node: int) -> int:
        if name not in self._values:
            return node
        graph, value = self._scope.graph, self._scope.expression(self._values, name, ())
        if "y" in graph.depends_on([value]):
            raise self._values.error(name, "an input cannot use a state")
        return graph.apply("where", self._is_early, value, node)

    def frozen(self, roots: Sequence[int]) -> list[int]:
        """With the clock standing still before the start."""
        graph = self._scope.graph
        if "t" not in graph.depends_on(roots):
            return list(roots)
        t = graph.variable("t")
        own = graph.apply("where", self._is_early, self._scope.feed([Settling("time")]), t)
        return graph.rewrite(roots, lambda node, _: own if node == t else None)

    def rate(self, rate: Sequence[int]) -> tuple[list[int], int]:
        """With the place of the input that speeds it up."""
        rate, speed = self.frozen(rate), self._scope.feed([Settling("speed")])
        return sped_up(self._scope.graph, rate, speed), len(self._scope.feeds) - 1


def with_settling(design: Design, scope: Scope) -> Design:
    """It begins with two stretches as long as its record: one in real time, and one sped up."""
    if not any(isinstance(feed, Settling) for feed in scope.feeds):
        return design
    t0, length = design.t0, float(design.times.max() - design.t0)
    just_before = t0 - 4 * np.spacing(max(abs(t0), 1e-100))  # as in where(t < 0, 0, dose)
    starts, held = t0 - length * np.array([2, 1, 0]), dict[int, float]()
    signals: list[Signal | Impulses] = []
    for k, (feed, signal) in enumerate(zip(scope.feeds, design.signals, strict=True)):
        if isinstance(signal, Impulses):  # those before the start never count
            signals.append(Impulses(*(each[signal.times >= t0] for each in signal)))
            continue
        # Nor does an infusion that has begun.
        held[k] = (
            0.0 if isinstance(feed, Event) else float(signal.at(np.array([just_before]))[0][0])
        )
        if isinstance(feed, Settling):
            values = {"flag": [1.0, 1, 0], "speed": [0.0, 1, 0], "time": [t0] * 3}[feed.part]
            held[k] = values[0]
            signals.append(Signal(starts, np.array(values, dtype=float), linear=False))
            continue
        if isinstance(feed, Clocked):
            held[k] = _switch_at(Graph(scope.graph.nodes), feed.node, held, just_before)
        later, at_start = signal.times > t0, signal.at(np.array([t0]))[0]
        times = np.concatenate([[starts[0], t0, t0], signal.times[later]])
        levels = np.concatenate([[held[k]] * 2, at_start, signal.values[later]])
        signals.append(Signal(times, levels, signal.linear))
    return replace(design, t0=float(starts[0]), signals=tuple(signals), begins=t0)


def _switch_at(graph: Graph, node: int, inputs: dict[int, float], time: float) -> float:
    t, own = graph.variable("t"), with_inputs(graph, node, inputs)
    (value,) = graph.rewrite([own], lambda each, _: graph.constant(time) if each == t else None)
    return graph.value(value) or 0.0
