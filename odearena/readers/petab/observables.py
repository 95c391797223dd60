"""The observables and their measurements. An observable has a column for each set of overrides."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array
from odearena.model.graph import Graph
from odearena.model.noise import Noise
from odearena.readers.petab.files import Files, Row, by_id
from odearena.readers.petab.formula import Formula, Lookup
from odearena.readers.petab.table_math import table_formula

KINDS = ("observable", "noise")
_LOG_UNITS = {"lin": 0.0, "log": 1.0, "log10": math.log(10)}
_LAWS = ("normal", "laplace")
_COLUMNS = {
    1: ("observableTransformation", "noiseDistribution"),
    2: ("noiseDistribution", "observablePlaceholders", "noisePlaceholders"),
}


class Observable(NamedTuple):
    formulas: dict[str, Formula]  # by kind
    placeholders: dict[str, list[str]]
    log_unit: float  # 0 on a linear scale
    laplace: bool

    @property
    def law(self) -> str:
        return "laplace" if self.laplace else "normal"


class Reading(NamedTuple):
    time: float
    column: int
    value: float
    weight: float


def read_observables(files: Files, aliases: Mapping[str, str]) -> dict[str, Observable]:
    required = ("observableId", "observableFormula", "noiseFormula")
    rows = by_id(files.rows("observable_files", required, _COLUMNS[files.version]), required[0])
    return {name: _observable(name, row, files.version, aliases) for name, row in rows.items()}


def _observable(name: str, row: Row, version: int, aliases: Mapping[str, str]) -> Observable:
    formulas = {kind: table_formula(row, f"{kind}Formula", aliases) for kind in KINDS}
    if version > 1:
        laws = [f"{scale}{law}" for scale in ("", "log-", "log10-") for law in _LAWS]
        scale, _, law = row.choice("noiseDistribution", laws, "normal").rpartition("-")
        placeholders = {kind: row.listed(f"{kind}Placeholders") for kind in KINDS}
    else:
        scale = row.choice("observableTransformation", _LOG_UNITS, "lin")
        law, placeholders = row.choice("noiseDistribution", _LAWS, "normal"), {}
        used = [each for formula in formulas.values() for each in formula.names]
        for kind in KINDS:
            found = (
                re.fullmatch(rf"{kind}Parameter(\d{{1,3}})_{re.escape(name)}", x) for x in used
            )
            count = max((int(each[1]) for each in found if each), default=0)
            placeholders[kind] = [f"{kind}Parameter{k}_{name}" for k in range(1, count + 1)]
    observable = Observable(formulas, placeholders, _LOG_UNITS[scale or "lin"], law == "laplace")
    _require_same_scale(row, name, observable)
    return observable


def _require_same_scale(row: Row, name: str, observable: Observable) -> None:
    """Only version 1's observable table has this column. Anywhere else, it must not contradict."""
    column = "observableTransformation"
    if row[column] and _LOG_UNITS.get(row[column]) != observable.log_unit:
        raise row.error(
            column,
            f"PEtab does not read this column here, and {name} is on another scale; set that in "
            "the observable table, where version 2 has it in noiseDistribution, as in log-normal",
        )


def _require_same_law(row: Row, name: str, observable: Observable) -> None:
    """Early drafts of PEtab had this column in the measurement table."""
    column = "noiseDistribution"
    if row[column] and row[column].rpartition("-")[2] != observable.law:
        cause = f"PEtab does not read this column here, and the noise of {name} is {observable.law}"
        raise row.error(column, f"{cause}; set that in the observable table")


def check_names(
    observables: Mapping[str, Observable], known: Collection[str], version: int
) -> None:
    """In version 1, a formula may use another observable, unless the model has that name too."""
    uses: dict[str, list[str]] = {}
    for name, observable in observables.items():
        own = list(observable.placeholders["observable"])
        for kind, formula in observable.formulas.items():
            if kind == "noise":
                own += [name, *observable.placeholders["noise"]]
            rest = [each for each in formula.names if each not in own and each not in known]
            others = [each for each in rest if each in observables]
            for other in others:
                _require_usable(formula, other, observables[other], version)
            if len(others) < len(rest):
                formula.require_known([*known, *own, *others])
            uses.setdefault(name, others)
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        circle = error.args[1][::-1]
        formula = observables[circle[0]].formulas["observable"]
        raise formula.error(f"its value is circular: {' → '.join(circle)}") from None


def _require_usable(formula: Formula, name: str, used: Observable, version: int) -> None:
    if version > 1:
        cause = f"version 2 of PEtab does not allow the observable {name} in this formula"
    elif set(used.placeholders["observable"]) & set(used.formulas["observable"].names):
        cause = f"the observable {name} has placeholders, which only its own measurements fill"
    else:
        return
    raise formula.error(f"{cause}; write its formula out")


class Columns:
    """A sigma that is a number goes into a reading's weight, and so needs no column of its own."""

    def __init__(
        self,
        graph: Graph,
        observables: Mapping[str, Observable],
        aliases: Mapping[str, str],
        known: Collection[str],
        lookup: Lookup,
    ) -> None:
        self._graph, self._observables, self._aliases = graph, observables, aliases
        self._known, self._lookup = known, lookup
        self._numbers: dict[tuple[str, int, Noise], int] = {}
        self._seen: dict[tuple[str, ...], tuple[int, float]] = {}
        self._labels: list[str] = []
        self._used: dict[str, int] = {}  # the observables that other formulas use

    @property
    def outputs(self) -> list[int]:
        return [output for _, output, _ in self._numbers]

    @property
    def noise(self) -> list[Noise]:
        return [noise for *_, noise in self._numbers]

    @property
    def names(self) -> tuple[str, ...]:
        counts = Counter(name for name, *_ in self._numbers)
        pairs = zip(self._numbers, self._labels, strict=True)
        return tuple(name + f"[{label}]" * (counts[name] > 1) for (name, *_), label in pairs)

    def reading(self, row: Row) -> Reading:
        name = row.known("observableId", self._observables, "observable")
        _require_same_scale(row, name, self._observables[name])
        _require_same_law(row, name, self._observables[name])
        if (key := (name, *(row[f"{kind}Parameters"] for kind in KINDS))) not in self._seen:
            self._seen[key] = self._column(name, row)
        if (value := row.number("measurement")) <= 0 and self._observables[name].log_unit:
            raise row.error(
                "measurement", f"{value:g} has no logarithm, and {name} is on that scale"
            )
        column, weight = self._seen[key]
        return Reading(row.number("time", finite=False), column, value, weight)

    def _is_observable(self, name: str) -> bool:
        return name in self._observables and name not in self._known

    def _named(self, name: str) -> int:
        """An identifier of the model or an observable. A long chain of those needs no recursion."""
        if not self._is_observable(name):
            return self._lookup(name)
        waiting = [name]
        while name not in self._used:
            formula = self._observables[waiting[-1]].formulas["observable"]
            needed = [n for n in formula.names if self._is_observable(n) and n not in self._used]
            if needed:
                waiting += needed
            else:
                self._used[waiting.pop()] = formula.into(self._graph, self._named)
        return self._used[name]

    def _column(self, name: str, row: Row) -> tuple[int, float]:
        graph, observable, own = self._graph, self._observables[name], {}
        for kind, placeholders in observable.placeholders.items():
            given = row.listed(column := f"{kind}Parameters")
            if len(given) != len(placeholders):
                cause = (
                    f"has {len(given)} value(s), and {name} has {len(placeholders)} placeholder(s)"
                )
                raise row.error(column, cause)
            for placeholder, text in zip(placeholders, given, strict=True):
                (override := table_formula(row, column, self._aliases, text)).require_known(
                    self._known
                )
                own[placeholder] = override.into(graph, self._lookup)

        def lookup(symbol: str) -> int:
            return own[symbol] if symbol in own else self._named(symbol)

        output = observable.formulas["observable"].into(graph, lookup)
        own |= {} if name in self._known else {name: output}
        sigma = observable.formulas["noise"].into(graph, lookup)
        if (value := graph.value(sigma)) is not None and not 0 < value < math.inf:
            place = row.place("noiseParameters") if row["noiseParameters"] else ""
            formula = Formula(place) if place else observable.formulas["noise"]
            raise formula.error(f"the sigma should be above 0, not {value:g}")
        # On the scale of log10, a sigma is ln 10 times as large on that of the natural logarithm.
        sigma = graph.apply("multiply", sigma, graph.constant(observable.log_unit or 1))
        known = None if observable.laplace else graph.value(sigma)
        noise = Noise(graph.constant(1), bool(observable.log_unit), laplace=observable.laplace)
        key = name, output, noise if known else noise._replace(fitted=sigma)
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers)
            shown = (row[f"{kind}Parameters"] for kind in KINDS[: 1 if known else 2])
            self._labels.append(";".join(filter(None, shown)))
        return self._numbers[key], (known or 1.0) ** -2


def row_count(readings: Sequence[Reading]) -> int:
    """Readings at one time share a row, and each replicate needs another."""
    replicates = Counter((each.time, each.column) for each in readings)
    return len({(time, k) for (time, _), count in replicates.items() for k in range(count)})


def tabulated(readings: Sequence[Reading], columns: int, end: float) -> tuple[Array, Array, Array]:
    """The times, values and weights of rows that reach to `end`, where a steady state is read."""
    repeats: Counter[tuple[float, int]] = Counter()
    rows: dict[tuple[float, int], int] = {(end, 0): 0}
    places = []
    for time, column, *_ in readings:
        places.append(rows.setdefault((min(time, end), repeats[time, column]), len(rows)))
        repeats[time, column] += 1
    values, weights = np.zeros((2, len(rows), columns))
    for row, each in zip(places, readings, strict=True):
        values[row, each.column], weights[row, each.column] = each.value, each.weight
    return np.array([time for time, _ in rows]), values, weights
