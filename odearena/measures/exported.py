"""Holds an exported program's gradient against the reference, by the rules of a row."""

import importlib
import os
import sys
import tempfile
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from odearena.execution.limits import Limits
from odearena.execution.processes import SCRATCH_VARIABLE
from odearena.execution.worker import WorkerFailure, call
from odearena.measures.adapters import adapter_for
from odearena.measures.bench import Bench
from odearena.measures.cell import Cell, Task
from odearena.measures.looks import Looks
from odearena.measures.references import References
from odearena.measures.scorer import Scorer
from odearena.measures.scoring import outcome_of
from odearena.model.arrays import Array
from odearena.programs import runtime
from odearena.programs.contract import Backend
from odearena.programs.export.program import program_text
from odearena.programs.objective import Objective
from odearena.store.measurement import Outcome


def text_of(cell: Cell, state_scale: float) -> str:
    """The program for that cell. It runs only a built-in backend's file, so it needs no worker."""
    backend = cell.backend.load()
    assert isinstance(backend, Backend)
    cores = cell.threads if isinstance(cell.threads, int) else None
    flags = {"OMP_NUM_THREADS": str(cores)} if cores else {}
    flags |= runtime.for_speed(backend.framework, cell.device, stock=cell.stock)
    return program_text(cell.problem, backend, cell.settings(state_scale), flags, cores)


def checked(cell: Cell, references: References, state_scale: float, timeout: float) -> Outcome:
    """Runs the program in a worker, at the guess and at the points of a fit."""
    variables = runtime.environment(cell.backend.framework, cell.device, stock=cell.stock)
    check = partial(_checked_here, cell, references, state_scale, timeout)
    try:
        return call(check, Limits(timeout, None), variables=variables)
    except WorkerFailure as failure:
        return Outcome(failure.status, failure.explained)


class _Program:
    """The program in place of a backend's objective."""

    def __init__(self, cell: Cell, state_scale: float) -> None:
        self.adapter = adapter_for(cell, state_scale)
        folder = Path(tempfile.mkdtemp(dir=os.environ[SCRATCH_VARIABLE]))
        name = f"exported_{folder.name}"
        (folder / f"{name}.py").write_text(text_of(cell, state_scale), encoding="utf-8")
        sys.path.append(str(folder))
        self._module = importlib.import_module(name)

    def loss_and_gradient(self, p: Array) -> tuple[float, Array]:
        loss, gradient = self._module.loss_and_gradient(p.copy())
        return float(loss), np.array(gradient, float)

    def outputs(self, p: Array) -> Array:
        """A program has none, so the backend's own same call shows whether it misses a feature."""
        return self._objective.outputs(p)

    @cached_property
    def _objective(self) -> Objective:
        objective: Objective = self.adapter.build()
        return objective


def _checked_here(
    cell: Cell, references: References, state_scale: float, timeout: float
) -> Outcome:
    began = perf_counter()
    task = Task(cell, "gradient")
    outcome = Outcome("failed")

    @cache
    def built_for(tol: float) -> tuple[Any, _Program]:
        program = _Program(replace(cell, tol=tol), state_scale)
        return program.adapter, program

    try:
        runtime.start(cell.backend.load(), cell.device, cell.dtype)
        adapter, program = built_for(cell.tol)
        first = program.loss_and_gradient(cell.problem.guess)
        building = perf_counter() - began
        answers = [first, *(program.loss_and_gradient(x.parameters) for x in references.path)]
        solving = perf_counter() - began - building
        looks = Looks(task, Bench(references), outcome, built_for, lambda _: None)
        scorer = Scorer(task, adapter, references, outcome, looks.at)
        times = {"building": building, "solving": solving, "deadline": began + timeout / 2}
        scored = scorer.of_gradients(answers, references.path, None)
        finding = looks.judged(scored, lambda: times)
    except Exception as error:  # whatever a library raises
        return outcome_of(error)
    return Outcome(finding.status, finding.reason, values=outcome.values | finding.columns)
