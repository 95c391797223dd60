"""Makes a program of a backend's call on a problem, checks it and writes it."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import ExportError, InputError, NoReferenceError, UnsupportedError
from odearena.base.inputs import note_inputs, require_no_input
from odearena.base.terminal import tell
from odearena.calls.script import Script
from odearena.catalog.backend_ref import BackendRef
from odearena.catalog.backends import find_backends
from odearena.catalog.problems import tell_notes
from odearena.execution.cores import Threads
from odearena.executors.devices import find_gpu
from odearena.measures.cell import DEFAULT_TOL, Cell
from odearena.measures.exported import checked, program_of
from odearena.measures.of_scripts.exported import checked_script
from odearena.measures.of_scripts.task import ScriptCell
from odearena.measures.sample import scored_part
from odearena.measures.task import Task, references_for
from odearena.model.problem import Problem
from odearena.options.export import ExportOptions
from odearena.programs import runtime
from odearena.programs.contract import Settings
from odearena.programs.export.program import ExportedProgram
from odearena.reference.survey import surveyed
from odearena.reference.time_limit import reference_limit
from odearena.store.measurement import Outcome


class ExportedFiles(NamedTuple):
    """What `odearena.export` has written.

    Attributes:
        program: The program.
        data: The file beside it that holds its data, or None if the program holds them itself.
    """

    program: Path
    data: Path | None


def backend_to_export(backend: str, options: ExportOptions) -> BackendRef:
    """Finds the backend, and makes the checks that need not wait for the problem to be read."""
    ref, *others = find_backends([backend])
    if others:
        names = ", ".join(each.name for each in (ref, *others))
        raise InputError(f"{backend}: has several backends; name one of {names}")
    if ref.is_network:
        raise InputError(f"{ref.name}: is a network, which solves no ODE; export a solver")
    _require_free(options.out, overwrite=options.overwrite)
    try:
        runtime.require_supported(ref, options.device, options.dtype or "float64")
    except UnsupportedError as error:
        raise InputError(f"{ref.name}: {error}") from None
    return ref


def write_program(
    subject: Problem | Script, ref: BackendRef, options: ExportOptions
) -> ExportedFiles:
    """Raises ExportError if the program does not pass its check."""
    file = options.out
    note_inputs(subject.files)
    require_no_input(file)
    if isinstance(subject, Script):
        cell, settings, check = _of_script(subject, ref, options)
    else:
        cell, settings, check = _of_problem(subject, ref, options)
    threads: Threads = options.threads or (1 if options.device == "cpu" else "all")
    cell = replace(cell, stock=options.stock, threads=threads)
    program = program_of(cell, settings, f"{file.stem}.data.npz", options.timeout)
    if file.stem in program.modules or file.stem in sys.stdlib_module_names:
        raise InputError(
            f"{file}: would hide the module {file.stem} from itself; name another file"
        )
    data_file = file.with_name(program.data_file) if program.data_file else None
    if data_file:
        _require_free(data_file, overwrite=options.overwrite)
        require_no_input(data_file)
    if options.check:
        _require_right(program, cell, settings, check, options)
    try:
        program.write(file)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be written: {error.strerror}") from None
    return ExportedFiles(file, data_file)


# It runs a program of the cell, and holds that against the reference.
_Check = Callable[[ExportedProgram, Cell], Outcome]


def _of_problem(
    problem: Problem, ref: BackendRef, options: ExportOptions
) -> tuple[Cell, Settings, _Check]:
    tell_notes(problem)
    with reference_limit(options.reference_timeout, problem.name):
        scale = surveyed(scored_part(problem), problem.guess).state_scale
    dtype = options.dtype or "float64"
    tol = options.tol or DEFAULT_TOL
    cell = Cell(problem, ref, options.device, dtype, tol, max_steps=options.max_steps)

    def check(program: ExportedProgram, cell: Cell) -> Outcome:
        task = Task(cell, "gradient")
        with reference_limit(options.reference_timeout, problem.name):
            references = references_for([task])
        if cause := task.why_unscored(references):
            return Outcome("unscored", cause)
        return checked(program, cell, references, scale, options.timeout)

    return cell, cell.settings(scale), check


def _of_script(
    script: Script, ref: BackendRef, options: ExportOptions
) -> tuple[Cell, Settings, _Check]:
    if script.graph is None:
        raise InputError(f"{script.name}: cannot be exported, since its field {script.kept_out}")
    dtype = options.dtype or ("float64" if ref.framework == "numpy" else script.call.dtype)
    tol = options.tol or script.tolerances[0]
    script_cell = ScriptCell(script, ref, options.device, dtype, tol, max_steps=options.max_steps)

    def check(program: ExportedProgram, cell: Cell) -> Outcome:
        try:
            right = script.of_all_members
        except NoReferenceError as error:
            return Outcome("unscored", f"there is no reference: {error}")
        where = replace(script_cell, device=cell.device, stock=cell.stock)
        return checked_script(program, where, right, options.timeout)

    return Cell(script.graph.whole, ref, options.device, dtype, tol), script_cell.settings(), check


def _require_free(file: Path, *, overwrite: bool) -> None:
    if file.is_dir():
        raise InputError(f"{file}: is a folder; name a file")
    if file.exists() and not overwrite:
        raise InputError(f"{file}: exists; name another file, or add --overwrite")


def _require_right(
    program: ExportedProgram,
    cell: Cell,
    settings: Settings,
    check: _Check,
    options: ExportOptions,
) -> None:
    """Checks the program, and says what that found."""
    if cell.device == "gpu" and not find_gpu(cell.backend.framework).present:
        tell("note: there is no GPU here, so the same program is checked on the CPU")
        cell = replace(cell, device="cpu")
        program = program_of(cell, replace(settings, device="cpu"), "data.npz", options.timeout)
    tell(f"checking the program against the reference (at most {options.timeout:g} s)")
    outcome = check(program, cell)
    if outcome.status == "ok":
        what = "gradient" if "gradient_error" in outcome.values else "solution"
        error = outcome.values[f"{what}_error"]
        tell(outcome.reason or f"its {what} is within {error:.0e} of the reference's")
        return
    verdict = {"inaccurate": "is wrong", "failed": "fails"}.get(outcome.status)
    advice = "; `odearena run` shows which backends are right here"
    if outcome.values.get("loose"):
        verdict = "is not accurate enough"
        advice = ""
    elif not verdict:
        verdict = "cannot be checked"
        advice = "; --no-check writes it all the same"
    raise ExportError(
        f"{options.out} is not written, since the program {verdict}: {outcome.reason}{advice}"
    )
