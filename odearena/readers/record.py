"""What is kept of an experiment as it was read, and the changes that a simulation makes to it."""

from dataclasses import dataclass, field
from functools import cached_property

from odearena.model.arrays import Array
from odearena.model.experiment import Design, Signal
from odearena.model.schedule import with_inputs
from odearena.readers.experiments import Column, Logged, Steady, for_experiment
from odearena.readers.impulses import Schedule
from odearena.readers.section import Section
from odearena.readers.signals import Signals


@dataclass(frozen=True)
class Record:
    """One experiment as it was read.

    Attributes:
        signals: What made its inputs, and can make them as far as any other time.
        design: The experiment, without any settling.
        derived: The entries of [columns] that hold for it.
        row_times: The times that the data give for its readings, or None if those are simulated.
            The design may have a reading a moment later, so that it follows a dose.
    """

    signals: Signals
    design: Design
    derived: Section
    row_times: Array | None

    @property
    def where(self) -> str:
        """The words that name the experiment in a message, if it has a name."""
        return f" in experiment {self.design.name!r}" if self.design.name else ""

    @cached_property
    def logged(self) -> dict[int, Section]:
        """The entry of each input that comes from a column, by its place in u."""
        entries = {
            place: for_experiment(feed.entries, self.signals.experiment)
            for place, feed in enumerate(self.signals.equations.scope.feeds)
            if isinstance(feed, Logged)
        }
        return {place: entry for place, entry in entries.items() if entry is not None}

    @cached_property
    def steady(self) -> dict[int, float | Column]:
        """The number or the column that gives each constant entry of u, by its place."""
        return {
            place: for_experiment(feed.values, self.signals.experiment)
            for place, feed in enumerate(self.signals.equations.scope.feeds)
            if isinstance(feed, Steady)
        }

    @cached_property
    def places(self) -> dict[str, int]:
        """The place in u of each input or constant that can be given another value, by its name."""
        scope = self.signals.equations.scope
        graph = scope.graph
        numbers = {k: value for k, value in self.steady.items() if not isinstance(value, Column)}
        names: dict[int, str] = {}
        for name, node in (scope.nodes | scope.inputs).items():
            if name in scope.definitions:
                continue
            leaf = graph.nodes[node]
            if leaf.op == "where":  # it may choose between the experiments' own definitions
                leaf = graph.nodes[with_inputs(graph, node, numbers)]
            if leaf.op == "u" and not leaf.shape:
                names.setdefault(int(leaf.value), name)  # a later name is a formula of this one
        return {name: k for k, name in names.items() if k in self.logged or k in self.steady}

    def name_of(self, place: int) -> str:
        """The name of the input from a column that has this place in u."""
        return self.logged[place].path[-1]


@dataclass
class Changes:
    """The inputs that take the place of the recorded ones.

    Attributes:
        signals: Those that vary with time, by their places in u.
        constants: Those that are constant in an experiment, by their places in u.
        schedules: The events, by their names.
        given_from: The time from which each of those is given, if only as not happening.
        notes: What there is to say about them.
    """

    signals: dict[int, Signal] = field(default_factory=dict)
    constants: dict[int, float] = field(default_factory=dict)
    schedules: dict[str, Schedule] = field(default_factory=dict)
    given_from: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
