"""All that differs between experiments, or between their periods, enters the model through u."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from odearena.model.graph import Graph
from odearena.model.schedule import one_of

Key = tuple[int, int]  # an experiment, and one of its periods


class Stepped(NamedTuple):
    """A number for each period. It is 0 in one that is not listed."""

    values: tuple[tuple[Key, float], ...]


class Clocked(NamedTuple):
    """A switch on time alone."""

    node: int
    place: str


class Firing(NamedTuple):
    """Of the event with that number, or for None of the start of a later period.

    It is an impulse. If `latest`, it is instead the latest time at which that has happened.
    """

    event: int | None
    latest: bool


# While the model settles, its own time is t + shift + speed × (t − origin).
Feed = Stepped | Clocked | Firing | Literal["speed", "shift", "origin"]


class Inputs:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.feeds: dict[tuple[type, Feed], int] = {}  # with their places in u

    def node(self, feed: Feed) -> int:
        return self.graph.variable("u", self.feeds.setdefault((type(feed), feed), len(self.feeds)))

    def chosen(self, options: Mapping[Key, int]) -> int:
        """One node that is each period's own. Their numbers share an input."""
        if len(set(options.values())) == 1:
            return next(iter(options.values()))
        values = {key: self.graph.value(node) for key, node in options.items()}
        numbers = tuple((key, value) for key, value in values.items() if value is not None)
        if len({value for _, value in numbers}) > 1:
            plain = self.node(Stepped(numbers))
            options = {**options, **{key: plain for key, _ in numbers}}
        if len(distinct := list(dict.fromkeys(options.values()))) == 1:
            return distinct[0]
        which = Stepped(tuple((key, float(distinct.index(n))) for key, n in options.items()))
        return one_of(self.graph, self.node(which), distinct)

    def in_period(self, key: Key) -> dict[int, float]:
        """The value of each stepped input, by its place."""
        return {
            k: dict(feed.values).get(key, 0.0)
            for (_, feed), k in self.feeds.items()
            if isinstance(feed, Stepped)
        }

    def model_time(self) -> int:
        f, t = self.graph.apply, self.graph.variable("t")
        gained = f("multiply", self.node("speed"), f("subtract", t, self.node("origin")))
        return f("add", f("add", t, self.node("shift")), gained)
