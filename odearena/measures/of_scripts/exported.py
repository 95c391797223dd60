"""The program for a script's call, and the check of that program against the reference."""

import importlib
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np

from odearena.calls.right import RightAnswer
from odearena.execution.limits import Limits
from odearena.execution.processes import SCRATCH_VARIABLE
from odearena.execution.worker import WorkerFailure, call
from odearena.measures.failures import outcome_of
from odearena.measures.of_scripts.scores import score_gradient, score_states
from odearena.measures.of_scripts.task import ScriptCell
from odearena.measures.tightening import by_the_limit
from odearena.programs import runtime
from odearena.programs.export.program import ExportedProgram
from odearena.store.measurement import Outcome


def checked_script(
    program: ExportedProgram, cell: ScriptCell, right: RightAnswer, timeout: float
) -> Outcome:
    """Runs the program in a worker. `right` is the reference of all the script's members."""
    variables = runtime.environment(cell.backend.framework, cell.device, stock=cell.stock)
    check = partial(_checked_here, program, cell, right)
    try:
        return call(check, Limits(timeout, None), variables=variables)
    except WorkerFailure as failure:
        return Outcome(failure.status, failure.explained)


def _checked_here(program: ExportedProgram, cell: ScriptCell, right: RightAnswer) -> Outcome:
    script_call = cell.problem.call
    folder = Path(os.environ[SCRATCH_VARIABLE])
    program.write(folder / "exported_program.py")
    sys.path.append(str(folder))
    try:
        runtime.start(cell.backend.load(), cell.device, cell.dtype)
        module = importlib.import_module("exported_program")
        if script_call.mode:
            _, gradient = module.loss_and_gradient(module.GUESS)
            score = score_gradient(script_call, right, np.array(gradient, float), cell.tol)
        else:
            states = [
                [*module.simulate(module.GUESS, times, member)["states"].values()]
                for member, times in enumerate(_times_in_program(cell))
            ]
            score = score_states(right, np.transpose(states, (2, 0, 1)), cell.tol)
    except Exception as error:  # whatever a library raises
        return outcome_of(error)
    status, reason, _ = by_the_limit(score)
    return Outcome(status, reason, values=score.errors)


def _times_in_program(cell: ScriptCell) -> list[np.ndarray]:
    assert cell.problem.graph is not None
    return [design.times for design in cell.problem.graph.whole.simulation.designs]
