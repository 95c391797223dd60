"""The experiments: for each, the periods of time and what changes at the start of each."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from odearena.readers.petab.files import Files, Row, by_id
from odearena.readers.petab.formula import Formula
from odearena.readers.petab.table_math import table_formula

Changes = dict[str, Formula | None]  # None gives the model's own value back
_SIMULATED, _BEFORE = "simulationConditionId", "preequilibrationConditionId"
NAMING_COLUMNS = {1: (_SIMULATED, _BEFORE), 2: ("experimentId", "modelId")}


class Period(NamedTuple):
    start: float  # −inf for a pre-equilibration
    changes: Changes


class Conditions:
    """`targets` has the place that first sets each identifier."""

    def __init__(self, files: Files, aliases: Mapping[str, str], species: Collection[str]) -> None:
        self._files, self._aliases = files, aliases
        self._changes: dict[str, Changes] = {}
        self._experiments: dict[str, list[Period]] = {}
        self.targets: dict[str, str] = {}
        if files.version == 1:
            self._read_wide(species)
        else:
            self._read_long()
            self._read_experiments()

    @property
    def formulas(self) -> list[Formula]:
        return [each for changes in self._changes.values() for each in changes.values() if each]

    def experiment_of(self, row: Row) -> tuple[str, list[Period]]:
        """Of a measurement."""
        if self._files.version > 1:
            if row["modelId"]:
                row.known("modelId", [self._files.model_id], "model")
            if not row["experimentId"]:
                return "", [Period(0.0, {})]
            name = row.known("experimentId", self._experiments, "experiment")
            return name, self._experiments[name]
        name = row.known(_SIMULATED, self._changes, "condition")
        periods = [Period(0.0, self._changes[name])]
        if not row[_BEFORE]:
            return name, periods
        before = row.known(_BEFORE, self._changes, "condition")
        return f"{name} after {before}", [Period(-math.inf, self._changes[before]), *periods]

    def _read_wide(self, species: Collection[str]) -> None:
        """An empty cell leaves a species as it is, and gives anything else the model's value."""
        rows = by_id(self._files.rows("condition_files", ["conditionId"], None), "conditionId")
        columns = {column: row for row in reversed(rows.values()) for column in row.cells}
        for column in ("conditionId", "conditionName"):
            columns.pop(column, None)
        self.targets = {name: f"{row.file}: column {name}" for name, row in columns.items()}
        for name, row in rows.items():
            self._changes[name] = {
                column: table_formula(row, column, {}) if row[column] else None
                for column in columns
                if row[column] or column not in species
            }

    def _read_long(self) -> None:
        columns = ("conditionId", "targetId", "targetValue")
        for row in self._files.rows("condition_files", columns, needed=False):
            changes = self._changes.setdefault(row.required("conditionId"), {})
            if not row["targetId"] and not row["targetValue"]:
                continue
            target = self._aliases.get(row.required("targetId"), row["targetId"])
            if target in changes:
                raise row.error("targetId", f"this condition sets {target} twice")
            changes[target] = table_formula(row, "targetValue", self._aliases)
            self.targets.setdefault(target, row.place("targetId"))

    def _read_experiments(self) -> None:
        columns = ("experimentId", "time", "conditionId")
        found: dict[str, dict[float, Changes]] = defaultdict(dict)
        for row in self._files.rows("experiment_files", columns, needed=False):
            if (start := row.number("time", finite=False)) == math.inf:
                raise row.error("time", "should be a finite number, or -inf to pre-equilibrate")
            changes = found[row.required("experimentId")].setdefault(start, {})
            if row["conditionId"]:
                own = self._changes[row.known("conditionId", self._changes, "condition")]
                for target in own.keys() & changes.keys():
                    raise row.error("conditionId", f"another condition sets {target} at this time")
                changes |= own
        for name, by_start in found.items():
            if max(by_start) == -math.inf:
                by_start[0.0] = {}
            self._experiments[name] = [Period(start, by_start[start]) for start in sorted(by_start)]
