"""What a study is asked, the tasks into which it falls, and what it finds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import pandas as pd

from odearena.fitting.optimizer import Optimizer
from odearena.inference.fitter import Fitter
from odearena.measures.cell import Cell
from odearena.model.problem import Problem
from odearena.pinn.training import Callbacks
from odearena.store.study import Result

_Built = TypeVar("_Built")
# A cell's finished tasks with their numbers, in order. Each call reads them from disk again.
Results = Callable[[Cell], Iterator[tuple[int, Result]]]


@dataclass(frozen=True)
class Request:
    problem: Problem
    cells: list[Cell]  # one for each backend
    with_jacobian: Optimizer
    callbacks: Callbacks
    seed: int

    def fitter(self, cell: Cell, problem: Problem) -> Fitter:
        return Fitter(replace(cell, problem=problem), self.with_jacobian, self.callbacks)


@dataclass
class Findings:
    """Each table becomes a CSV file. `summary` has a row for each backend, with a status."""

    tables: dict[str, pd.DataFrame]
    shown: dict[str, str]  # the tables that are also printed, and their titles
    notes: list[str] = field(default_factory=list)


class StudyPlan(Protocol):
    """A study as numbered tasks for each cell. It is pickled, and sent to where they are done."""

    request: Request
    unit: str  # what a task is, in the plural

    def count(self, cell: Cell) -> int: ...

    def settings(self, cell: Cell, number: int) -> Any:
        """All that decides a task, besides the request and its number."""

    def perform(self, cell: Cell, number: int) -> Result:
        """It may keep what it has built, but its result must not depend on what came before."""

    def findings(self, results: Results) -> Findings: ...


def once(store: dict[str, Any], build: Callable[[], _Built]) -> _Built:
    """What a worker builds for all its tasks. If that raises, it raises for each of them."""
    if not store:
        try:
            store["built"] = build()
        except Exception as error:
            store["error"] = error
    if "error" in store:
        raise store["error"].with_traceback(None)
    built: _Built = store["built"]
    return built
