"""Holds an exported program's gradient against the reference, by the rules of a row."""

import importlib
import os
import sys
import tempfile
from collections.abc import Collection
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import cast

import numpy as np

from odearena.base.errors import InputError, SolverError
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
from odearena.programs.contract import Backend, Settings
from odearena.programs.export.program import ExportedProgram, ProcessSetUp, exported_program
from odearena.programs.objective import Objective
from odearena.store.measurement import Outcome

# Of the largest entry of a gradient. Threads may add up in another order.
_ROUNDING = {"float64": 1e-11, "float32": 1e-4}


def program_of(cell: Cell, settings: Settings, data_file: str, timeout: float) -> ExportedProgram:
    """Gives the program for a cell. It is made in a worker, since that runs the backend's file."""
    variables = runtime.environment(cell.backend.framework, "cpu", stock=cell.stock)
    make = partial(_program_or_refusal, cell, settings, data_file)
    try:
        result = call(make, Limits(timeout, None), variables=variables)
    except WorkerFailure as failure:
        result = failure.explained
    if isinstance(result, str):
        raise InputError(f"{cell.backend.name}: cannot be exported: {result}")
    return result


def _program_or_refusal(cell: Cell, settings: Settings, data_file: str) -> ExportedProgram | str:
    try:
        return program_here(cell, settings, data_file)
    except Exception as error:  # whatever a backend raises
        return outcome_of(error).reason


def program_here(cell: Cell, settings: Settings, data_file: str) -> ExportedProgram:
    backend = cell.backend.load()
    assert isinstance(backend, Backend)
    cores = cell.threads if isinstance(cell.threads, int) else None
    variables = {"OMP_NUM_THREADS": str(cores)} if cores else {}
    if cores and "numba" in backend.requires:
        variables["NUMBA_NUM_THREADS"] = str(cores)
    variables |= runtime.for_program(backend.framework, cell.device, cell.dtype, stock=cell.stock)
    set_up = ProcessSetUp(variables, cores)
    return exported_program(cell.problem, backend, settings, set_up, data_file)


def checked(
    program: ExportedProgram,
    cell: Cell,
    references: References,
    state_scale: float,
    timeout: float,
) -> Outcome:
    """Runs the program in a worker at a row's points."""
    variables = runtime.environment(cell.backend.framework, cell.device, stock=cell.stock)
    check = partial(_checked_here, program, cell, references, state_scale, timeout)
    try:
        return call(check, Limits(timeout, None), variables=variables)
    except WorkerFailure as failure:
        return Outcome(failure.status, failure.explained)


class _ImportedProgram:
    """The program in place of a backend's objective."""

    def __init__(self, program: ExportedProgram, cell: Cell, state_scale: float) -> None:
        self.builder = solver_builder(cell, state_scale)
        folder = Path(tempfile.mkdtemp(dir=os.environ[SCRATCH_VARIABLE]))
        name = f"exported_{folder.name}"
        program.write(folder / f"{name}.py")
        sys.path.append(str(folder))
        self._module = importlib.import_module(name)

    def loss_and_gradient(self, p: Array) -> tuple[float, Array]:
        try:
            loss, gradient = self._module.loss_and_gradient(p.copy())
        except Exception as error:
            if type(error).__name__ == "SolverError":  # the program has its own copy of the class
                raise SolverError(str(error)) from None
            raise
        return float(loss), np.array(gradient, float)

    def require_same_as_backend(self, p: Array, gradient: Array) -> None:
        """A user's file may do more than its definitions show, and then they are another call."""
        _, wanted = self._objective.loss_and_gradient(p)
        rounding = _ROUNDING[self.builder.cell.dtype] * np.abs(wanted).max()
        if np.abs(gradient - wanted).max() > rounding:
            raise SolverError(
                "its gradient is not the backend's own; the backend changes a value after defining "
                "it, or wraps its solver, and neither can be written out"
            )

    def outputs(self, p: Array) -> Array:
        """Gives those of the backend, which show whether the same call misses a brief feature."""
        return self._objective.outputs(p)

    def of_experiments(self, numbers: Collection[int]) -> Objective:
        """Gives the backend's part for them. The program's answer must be the sum of such parts."""
        return self._objective.of_experiments(numbers)

    @cached_property
    def _objective(self) -> Objective:
        return self.builder.build()


def _checked_here(
    given: ExportedProgram,
    cell: Cell,
    references: References,
    state_scale: float,
    timeout: float,
) -> Outcome:
    began = perf_counter()
    measure = Gradient(cell)
    outcome = Outcome("failed")

    @cache
    def program_at(tol: float) -> _ImportedProgram:
        at_tol = replace(cell, tol=tol)
        settings = at_tol.settings(state_scale)
        text = given if tol == cell.tol else program_here(at_tol, settings, "data.npz")
        return _ImportedProgram(text, at_tol, state_scale)

    try:
        runtime.start(cell.backend.load(), cell.device, cell.dtype)
        program = program_at(cell.tol)
        first = program.loss_and_gradient(cell.problem.guess)
        building = perf_counter() - began
        path = measure.path(references)
        answers = [first, *(program.loss_and_gradient(right.parameters) for right in path)]
        solving = perf_counter() - began - building
        if not cell.backend.has_program:  # the tests show this for the built-in backends
            program.require_same_as_backend(cell.problem.guess, first[1])
        # A check that is not thorough asks for no other problem than the cell's.
        context = ScoringContext(
            program.builder, references, outcome, lambda tol, _: cast(Objective, program_at(tol))
        )
        pace = Pace(building, solving, deadline=began + timeout / 2)
        finding = Looks(context, lambda: pace).judged(measure.score(answers, context))
    except Exception as error:  # whatever a library raises
        return outcome_of(error)
    return Outcome(finding.status, finding.reason, values=outcome.values | finding.columns)
