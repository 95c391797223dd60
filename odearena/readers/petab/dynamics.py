"""From the SBML model and the experiments' changes to one initial state, rate and jump."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

from odearena.base.errors import InputError
from odearena.readers import limits
from odearena.readers.petab.conditions import Period
from odearena.readers.petab.formula import TIME, Formula, Lookup
from odearena.readers.petab.inputs import Firing, Inputs, Key
from odearena.readers.petab.sbml import Sbml

_Node = Callable[[], int]  # made only if it is used, since that may add an input


def _following(names: set[str], formulas: Mapping[str, Formula]) -> set[str]:
    """Those, and all that the formulas make of them."""
    users = defaultdict(list)
    for name, formula in formulas.items():
        for used in formula.names:
            users[used].append(name)
    found = set(names)
    waiting = list(names)
    while waiting:
        fresh = set(users[waiting.pop()]) - found
        found |= fresh
        waiting += fresh
    return found


class Dynamics:
    """A state is what its identifier stands for. In a compartment that varies, it is an amount.

    `targets` has the place of each identifier that a condition sets.
    With `renews`, as in version 1, a parameter's initial assignment follows each period's values.
    """

    def __init__(
        self,
        sbml: Sbml,
        table: Mapping[str, int],
        experiments: Sequence[Sequence[Period]],
        targets: Mapping[str, str],
        inputs: Inputs,
        *,
        renews: bool,
    ) -> None:
        self._sbml, self._table, self._experiments = sbml, table, experiments
        self._inputs, self._graph, self._renews = inputs, inputs.graph, renews
        self._places = {**targets, **sbml.places}
        self._keys = [(e, k) for e, periods in enumerate(experiments) for k in range(len(periods))]
        self._later = [(e, k) for e, k in self._keys if k]
        moving = {*sbml.fluxes, *sbml.rates, *(n for e in sbml.events for n in e.assignments)}
        changing = _following({*moving, TIME}, sbml.rules)
        if not renews:
            changing = _following({*changing, *targets}, sbml.initial | sbml.rules) - table.keys()
        # What a later period sets from the model's present values has to be remembered.
        moving |= {
            name
            for e, k in self._later
            for name, value in experiments[e][k].changes.items()
            if value and changing & {*value.names}
        }
        varying = _following({*moving, TIME}, sbml.rules)
        diluted = {name for name, size in sbml.compartment_of.items() if size in varying}
        self._amounts = diluted - sbml.rules.keys() - sbml.rates.keys()
        moving |= self._amounts
        known = dict.fromkeys([*sbml.species, *sbml.places, *sorted(moving)])
        self.states = [name for name in known if name in moving]
        if (count := len(self.states)) > limits.STATES:
            cause = f"there are {count:,} states, and the limit is {limits.STATES:,}"
            raise InputError(f"{sbml.path}: {cause}")
        self.y = {name: self._graph.variable("y", k) for k, name in enumerate(self.states)}
        self._untouched: Lookup = self._lookup(lambda n: self._own(n, self._untouched), self._start)
        self._first = self._lookup(self._at_first, self._start)
        self._constants = [self._constants_of(back) for back in (0, 1)]

    def _lookup(self, base: Lookup, time: _Node) -> Lookup:
        """It follows the assignment rules, and asks `base` for all else."""
        waiting: list[str] = []

        @cache
        def lookup(name: str) -> int:
            if name == TIME:
                return time()
            if name in waiting:
                circle = " → ".join([*waiting[waiting.index(name) :], name])
                raise InputError(f"{self._sbml.places[name]}: its value is circular: {circle}")
            waiting.append(name)
            rule = self._sbml.rules.get(name)
            node = rule.into(self._graph, lookup) if rule else base(name)
            waiting.pop()
            return node

        return lookup

    def _start(self) -> int:
        """The time at which the model is initialised, which is 0 for a pre-equilibration."""
        starts = [each[0].start if each[0].start > -math.inf else 0 for each in self._experiments]
        return self._inputs.chosen(
            {key: self._graph.constant(starts[key[0]]) for key in self._keys}
        )

    def _own(self, name: str, lookup: Lookup) -> int:
        """Its value at the start, where no condition gives one."""
        if name in self._table:
            return self._table[name]
        if name not in self._sbml.initial:
            raise InputError(f"{self._places[name]}: it has no value, at least in one experiment")
        return self._sbml.initial[name].into(self._graph, lookup)

    def _chosen(self, given: Mapping[Key, Formula | None], default: _Node, lookup: Lookup) -> int:
        return self._inputs.chosen(
            {key: x.into(self._graph, lookup) if x else default() for key, x in given.items()}
        )

    def _at_first(self, name: str) -> int:
        given = {(e, k): self._experiments[e][0].changes.get(name) for e, k in self._keys}
        return self._chosen(given, cache(partial(self._own, name, self._first)), self._untouched)

    def _constants_of(self, back: int) -> Lookup:
        """What is no state, as it is in each period, or as it was in the one before."""

        def latest(name: str, e: int, k: int) -> Formula | None:
            periods = self._experiments[e][: max(k - back, 0) + 1]
            return next((p.changes[name] for p in periods[::-1] if name in p.changes), None)

        def base(name: str) -> int:
            if name in self.y:
                return self._first(name)
            is_renewed = self._renews and name not in self._sbml.species
            default = cache(partial(self._own, name, lookup if is_renewed else self._first))
            given = {key: latest(name, *key) for key in self._keys}
            return self._chosen(given, default, self._untouched)

        lookup = self._lookup(base, self._start)
        return lookup

    def values(self, y: Mapping[str, int], time: _Node, *, back: int = 0) -> Lookup:
        """What each identifier stands for, at that state."""

        def base(name: str) -> int:
            if name in self._amounts:
                return self._graph.apply("divide", y[name], lookup(self._sbml.compartment_of[name]))
            return y[name] if name in y else self._constants[back](name)

        lookup = self._lookup(base, time)
        return lookup

    def _as_state(self, name: str, lookup: Lookup) -> int:
        if name not in self._amounts:
            return lookup(name)
        return self._graph.apply("multiply", lookup(name), lookup(self._sbml.compartment_of[name]))

    def _given(self, values: Mapping[str, int], time: _Node) -> Lookup:
        return self._lookup(lambda n: values[n] if n in values else self._constants[0](n), time)

    def initial(self) -> list[int]:
        return [self._as_state(name, self._first) for name in self.states]

    def rate(self, lookup: Lookup) -> list[int]:
        graph, sbml, found = self._graph, self._sbml, []
        for name in self.states:
            formula = sbml.rates.get(name) or sbml.fluxes.get(name)
            node = formula.into(graph, lookup) if formula else graph.constant(0)
            if name in sbml.fluxes and name in sbml.compartment_of and name not in self._amounts:
                node = graph.apply("divide", node, lookup(sbml.compartment_of[name]))
            found.append(node)
        return found

    def after_jumps(self, happens: Callable[[int | None], int], time: _Node) -> dict[str, int]:
        """A period's changes come first, all at once, and then the events.

        `happens` gives the condition for a Firing's event.
        """
        y = self._merged(self.y, self._after_changes(time), partial(happens, None))
        when_triggered = self.values(y, time)
        for number, event in enumerate(self._sbml.events):
            now = self.values(y, time)
            source = when_triggered if event.uses_trigger_values else now
            values = {name: now(name) for name in y}
            values |= {name: x.into(self._graph, source) for name, x in event.assignments.items()}
            y = self._merged(y, self._diluted(values, now, time), partial(happens, number))
        return y

    def _after_changes(self, time: _Node) -> dict[str, int]:
        """A concentration stays as it is where a condition changes its compartment."""
        if not self._later:
            return self.y
        before, values = self.values(self.y, time, back=1), {}
        for name in self.states:
            given = {(e, k): self._experiments[e][k].changes.get(name) for e, k in self._later}
            values[name] = self._chosen(given, partial(before, name), before)
        return {name: self._as_state(name, self._given(values, time)) for name in self.states}

    def _diluted(self, values: Mapping[str, int], before: Lookup, time: _Node) -> dict[str, int]:
        """An amount stays as it is where an event changes its compartment."""
        f, after, found = self._graph.apply, self._given(values, time), dict(values)
        for name, size in self._sbml.compartment_of.items():
            if name in self._amounts:
                found[name] = f("multiply", values[name], before(size))
            elif name in values and after(size) != before(size):
                found[name] = f("multiply", values[name], f("divide", before(size), after(size)))
        return found

    def _merged(self, old: dict[str, int], new: dict[str, int], happens: _Node) -> dict[str, int]:
        return {
            name: node
            if new[name] == node
            else self._graph.apply("where", happens(), new[name], node)
            for name, node in old.items()
        }

    def on_impulse(self, event: int | None) -> int:
        flag = self._inputs.node(Firing(event, latest=False))
        return self._graph.apply("less", self._graph.constant(0), flag)

    def at_that_time(self, event: int | None) -> int:
        """A solver reports the state before a jump, and PEtab reads the one after it."""
        latest = self._inputs.node(Firing(event, latest=True))
        return self._graph.apply("less_equal", self._graph.variable("t"), latest)

    def triggers(self, lookup: Lookup) -> list[int]:
        found = [each.trigger.into(self._graph, lookup) for each in self._sbml.events]
        for event, node in zip(self._sbml.events, found, strict=True):
            if "y" in (used := self._graph.depends_on([node])):
                raise InputError(
                    f"{event.place}: state-triggered events are not supported, and this one's "
                    "trigger depends on the state"
                )
            if "p" in used:
                raise InputError(f"{event.place}: events at an estimated time are not supported")
        return found
