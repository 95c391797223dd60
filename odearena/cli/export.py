"""`odearena export`: a backend's call on a problem, as a program of its own."""

import argparse
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from odearena.base.errors import InputError, UnsupportedError
from odearena.base.inputs import require_no_input
from odearena.base.terminal import printable, tell
from odearena.calls.script import load_script
from odearena.catalog.backend_ref import BackendRef
from odearena.catalog.backends import find_backends
from odearena.catalog.problems import load_problem, tell_notes
from odearena.cli.arguments import require_problem_or_script
from odearena.execution.cores import Threads
from odearena.executors.devices import find_gpu
from odearena.measures.cell import DEFAULT_TOL, Cell
from odearena.measures.exported import checked, program_of
from odearena.measures.of_scripts.exported import checked_script
from odearena.measures.of_scripts.task import ScriptCell
from odearena.measures.sample import scored_part
from odearena.measures.task import Task, references_for
from odearena.programs import runtime
from odearena.programs.contract import Settings
from odearena.programs.export.program import ExportedProgram
from odearena.reference.survey import surveyed
from odearena.reference.time_limit import reference_limit
from odearena.store.measurement import Outcome


def export_command(args: argparse.Namespace) -> int:
    require_problem_or_script(args)
    ref, *others = find_backends([args.backend])
    if others:
        names = ", ".join(each.name for each in (ref, *others))
        raise InputError(f"{args.backend}: has several backends; name one of {names}")
    if ref.is_network:
        raise InputError(f"{ref.name}: is a network, which solves no ODE; export a solver")
    file = args.out
    _require_free(file, overwrite=args.overwrite)
    try:
        runtime.require_supported(ref, args.device, args.dtype or "float64")
    except UnsupportedError as error:
        raise InputError(f"{ref.name}: {error}") from None
    threads: Threads = args.threads or (1 if args.device == "cpu" else "all")
    prepare = _of_script if args.script else _of_problem
    cell, settings, check = prepare(ref, args)
    require_no_input(file)
    cell = replace(cell, stock=args.stock, threads=threads)
    program = program_of(cell, settings, f"{file.stem}.data.npz", args.timeout)
    if file.stem in program.modules or file.stem in sys.stdlib_module_names:
        raise InputError(
            f"{file}: would hide the module {file.stem} from itself; name another file"
        )
    written = str(file)
    if program.data_file:
        data_file = file.with_name(program.data_file)
        _require_free(data_file, overwrite=args.overwrite)
        require_no_input(data_file)
        written += f", and its data to {data_file}"
    if args.check and not _is_right(program, cell, settings, check, args):
        return 1
    try:
        program.write(file)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be written: {error.strerror}") from None
    print(printable(f"Wrote {written}. Next: python {shlex.quote(str(file))} --check"))
    return 0


# It runs a program of the cell, and holds that against the reference.
_Check = Callable[[ExportedProgram, Cell], Outcome]


def _of_problem(ref: BackendRef, args: argparse.Namespace) -> tuple[Cell, Settings, _Check]:
    with reference_limit(args.reference_timeout, args.problem):
        problem = load_problem(args.problem, args.data)
        tell_notes(problem)
        scale = surveyed(scored_part(problem), problem.guess).state_scale
    dtype = args.dtype or "float64"
    cell = Cell(problem, ref, args.device, dtype, args.tol or DEFAULT_TOL, max_steps=args.max_steps)

    def check(program: ExportedProgram, cell: Cell) -> Outcome:
        task = Task(cell, "gradient")
        with reference_limit(args.reference_timeout, args.problem):
            references = references_for([task])
        if cause := task.why_unscored(references):
            return Outcome("unscored", cause)
        return checked(program, cell, references, scale, args.timeout)

    return cell, cell.settings(scale), check


def _of_script(ref: BackendRef, args: argparse.Namespace) -> tuple[Cell, Settings, _Check]:
    limits = (args.script_timeout, args.reference_timeout)
    script = load_script(args.script, args.call, *limits, of_all_members=args.check)
    if script.graph is None:
        raise InputError(f"{script.name}: cannot be exported, since its field {script.kept_out}")
    dtype = args.dtype or ("float64" if ref.framework == "numpy" else script.call.dtype)
    tol = args.tol or script.tolerances[0]
    script_cell = ScriptCell(script, ref, args.device, dtype, tol, max_steps=args.max_steps)

    def check(program: ExportedProgram, cell: Cell) -> Outcome:
        if script.right is None:
            return Outcome("unscored", f"there is no reference: {script.failure}")
        where = replace(script_cell, device=cell.device, stock=cell.stock)
        return checked_script(program, where, script.right, args.timeout)

    return Cell(script.graph.whole, ref, args.device, dtype, tol), script_cell.settings(), check


def _require_free(file: Path, *, overwrite: bool) -> None:
    if file.is_dir():
        raise InputError(f"{file}: is a folder; name a file")
    if file.exists() and not overwrite:
        raise InputError(f"{file}: exists; name another file, or add --overwrite")


def _is_right(
    program: ExportedProgram,
    cell: Cell,
    settings: Settings,
    check: _Check,
    args: argparse.Namespace,
) -> bool:
    """Checks the program, and says what that found."""
    if cell.device == "gpu" and not find_gpu(cell.backend.framework).present:
        tell("note: there is no GPU here, so the same program is checked on the CPU")
        cell = replace(cell, device="cpu")
        program = program_of(cell, replace(settings, device="cpu"), "data.npz", args.timeout)
    tell(f"checking the program against the reference (at most {args.timeout:g} s)")
    outcome = check(program, cell)
    if outcome.status == "ok":
        what = "gradient" if "gradient_error" in outcome.values else "solution"
        error = outcome.values[f"{what}_error"]
        tell(outcome.reason or f"its {what} is within {error:.0e} of the reference's")
        return True
    verdict = {"inaccurate": "is wrong", "failed": "fails"}.get(outcome.status)
    advice = "; `odearena run` shows which backends are right here"
    if outcome.values.get("loose"):
        verdict = "is not accurate enough"
        advice = ""
    elif not verdict:
        verdict = "cannot be checked"
        advice = "; --no-check writes it all the same"
    tell(f"{args.out} is not written, since the program {verdict}: {outcome.reason}{advice}")
    return False
