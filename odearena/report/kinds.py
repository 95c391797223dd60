"""Sorts problems into plain kinds of model, by the facts that a run stores about them."""

from collections.abc import Sequence
from enum import Enum

from odearena.report.evidence import Row, distinct, grouped
from odearena.report.tables.cells import counted

_MANY_STATES = 50
_MANY_PARAMETERS = 50
_MANY_EXPERIMENTS = 10


class ModelKind(Enum):
    """The kinds with their headings, in the order of a report."""

    SMALL = "Small, not stiff"
    SWITCHED = "Inputs that step, or events"
    STIFF = "Stiff models"
    STIFF_AND_LARGE = "Stiff, with many states"
    MANY_STATES = "Many states"
    MANY_PARAMETERS = "Many parameters"
    MANY_EXPERIMENTS = "Many experiments"
    TRAP = "Traps for solvers"


def kind_of(rows: Sequence[Row]) -> ModelKind:
    """The kind of one problem. If several apply, it is the one that most limits the choice."""
    about = rows[0]["about"]
    states, parameters, experiments = _sizes(rows)
    if is_trap(rows[0]):
        return ModelKind.TRAP
    if about.get("stiff"):
        return ModelKind.STIFF_AND_LARGE if states >= _MANY_STATES else ModelKind.STIFF
    if states >= _MANY_STATES:
        return ModelKind.MANY_STATES
    if experiments >= _MANY_EXPERIMENTS:
        return ModelKind.MANY_EXPERIMENTS
    if parameters >= _MANY_PARAMETERS:
        return ModelKind.MANY_PARAMETERS
    return ModelKind.SWITCHED if about.get("has_switches") else ModelKind.SMALL


def is_trap(row: Row) -> bool:
    """Older runs do not say. There, a single reading marks a test of solvers and not a real fit."""
    about = row["about"]
    return bool(about.get("trap", about.get("readings") == 1))


def size_of(rows: Sequence[Row]) -> str:
    """One problem's size in words, as far as the run recorded it."""
    states, parameters, experiments = _sizes(rows)
    parts = []
    if states:
        parts.append(counted(states, "state"))
    if parameters:
        parts.append(counted(parameters, "parameter"))
    if experiments > 1:
        parts.append(counted(experiments, "experiment"))
    return ", ".join(parts)


def places_by_kind(rows: Sequence[Row]) -> dict[str, int]:
    """Each problem's place in a report: by its kind, then its family, and then its size."""
    kinds = list(ModelKind)
    families = distinct(rows, "family")

    def order(own: list[Row]) -> tuple[int, ...]:
        return kinds.index(kind_of(own)), families.index(own[0]["family"]), *_sizes(own)

    problems = sorted(grouped(rows, "problem"), key=order)
    return {own[0]["problem"]: place for place, own in enumerate(problems)}


def _sizes(rows: Sequence[Row]) -> tuple[int, int, int]:
    """The numbers of states, parameters and experiments, with 0 for one that is not known."""

    def size(column: str) -> int:
        solvers = [row for row in rows if row["kind"] == "solver"] or rows
        return max(int(row[column] or 0) for row in solvers)

    return size("states"), size("parameters"), size("experiments")
