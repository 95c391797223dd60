"""What a study is asked, and what it finds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pandas as pd

from odearena.fitting.optimizer import Optimizer
from odearena.measure.cell import Cell
from odearena.measure.single_fit import Fitter
from odearena.model.problem import Problem
from odearena.network.training import Oversight


@dataclass
class Interruption:
    """Ctrl-C leaves a block under this, so that the study can keep what it has finished."""

    came: bool = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self.came |= isinstance(error, KeyboardInterrupt)
        return isinstance(error, KeyboardInterrupt)

    def pass_on(self) -> None:
        if self.came:
            raise KeyboardInterrupt


@dataclass(frozen=True)
class Request:
    problem: Problem
    cells: list[Cell]  # one for each backend
    with_jacobian: Optimizer
    oversight: Oversight
    seed: int
    progress: Callable[[int, int, str], None]  # done, total, what
    interruption: Interruption = field(default_factory=Interruption)

    def fitter(self, cell: Cell, problem: Problem) -> Fitter:
        return Fitter(replace(cell, problem=problem), self.with_jacobian, self.oversight)


@dataclass
class Findings:
    """Each table becomes a CSV file. `summary` has a row for each backend, with a status."""

    tables: dict[str, pd.DataFrame]
    shown: dict[str, str]  # the tables that are also printed, and their titles
    notes: list[str] = field(default_factory=list)
