"""Holds an exported program's gradient against the reference, by the rules of a row."""

import importlib
import os
import sys
import tempfile
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import cast

import numpy as np

from odearena.execution.limits import Limits
from odearena.execution.processes import SCRATCH_VARIABLE
from odearena.execution.worker import WorkerFailure, call
from odearena.measures.builders import solver_builder
from odearena.measures.cell import Cell
from odearena.measures.context import ScoringContext
from odearena.measures.failures import outcome_of
from odearena.measures.gradient import Gradient
from odearena.measures.looks import Looks
from odearena.measures.references import References
from odearena.measures.tightening import Pace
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
        self.builder = solver_builder(cell, state_scale)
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
        return self.builder.build()


def _checked_here(
    cell: Cell, references: References, state_scale: float, timeout: float
) -> Outcome:
    began = perf_counter()
    measure = Gradient(cell)
    outcome = Outcome("failed")

    @cache
    def program_at(tol: float) -> _Program:
        return _Program(replace(cell, tol=tol), state_scale)

    try:
        runtime.start(cell.backend.load(), cell.device, cell.dtype)
        program = program_at(cell.tol)
        first = program.loss_and_gradient(cell.problem.guess)
        building = perf_counter() - began
        path = measure.path(references)
        answers = [first, *(program.loss_and_gradient(right.parameters) for right in path)]
        solving = perf_counter() - began - building
        # A check that is not thorough asks only for the outputs and gradients of the whole problem.
        context = ScoringContext(
            program.builder, references, outcome, lambda tol, _: cast(Objective, program_at(tol))
        )
        pace = Pace(building, solving, deadline=began + timeout / 2)
        finding = Looks(context, lambda: pace).judged(measure.score(answers, context))
    except Exception as error:  # whatever a library raises
        return outcome_of(error)
    return Outcome(finding.status, finding.reason, values=outcome.values | finding.columns)
