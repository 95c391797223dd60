"""`odearena export`: a backend's call on a problem, as a program of its own."""

import argparse
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from odearena.base.errors import InputError, UnsupportedError
from odearena.base.inputs import require_no_input
from odearena.base.terminal import printable, tell
from odearena.catalog.backends import find_backends
from odearena.catalog.problems import load_problem, tell_notes
from odearena.execution.cores import Threads
from odearena.executors.devices import find_gpu
from odearena.measures.cell import Cell
from odearena.measures.exported import checked, program_of
from odearena.measures.sample import scored_part
from odearena.measures.task import Task, references_for
from odearena.programs import runtime
from odearena.programs.export.program import ExportedProgram
from odearena.reference.survey import surveyed
from odearena.reference.time_limit import reference_limit
from odearena.store.measurement import Outcome


def export_command(args: argparse.Namespace) -> int:
    ref, *others = find_backends([args.backend])
    if others:
        names = ", ".join(each.name for each in (ref, *others))
        raise InputError(f"{args.backend}: has several backends; name one of {names}")
    if ref.is_network:
        raise InputError(f"{ref.name}: is a network, which solves no ODE; export a solver")
    file = args.out
    _require_free(file, overwrite=args.overwrite)
    try:
        runtime.require_supported(ref, args.device, args.dtype)
    except UnsupportedError as error:
        raise InputError(f"{ref.name}: {error}") from None
    with reference_limit(args.reference_timeout, args.problem):
        problem = load_problem(args.problem, args.data)
        tell_notes(problem)
        scale = surveyed(scored_part(problem), problem.guess).state_scale
    require_no_input(file)
    threads: Threads = args.threads or (1 if args.device == "cpu" else "all")
    cell = Cell(problem, ref, args.device, args.dtype, args.tol, max_steps=args.max_steps)
    cell = replace(cell, stock=args.stock, threads=threads)
    program = program_of(cell, scale, f"{file.stem}.data.npz", args.timeout)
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
    if args.check and not _is_right(program, cell, scale, args):
        return 1
    try:
        program.write(file)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be written: {error.strerror}") from None
    print(printable(f"Wrote {written}. Next: python {shlex.quote(str(file))} --check"))
    return 0


def _require_free(file: Path, *, overwrite: bool) -> None:
    if file.is_dir():
        raise InputError(f"{file}: is a folder; name a file")
    if file.exists() and not overwrite:
        raise InputError(f"{file}: exists; name another file, or add --overwrite")


def _is_right(
    program: ExportedProgram | None, cell: Cell, state_scale: float, args: argparse.Namespace
) -> bool:
    """Checks the program, and says what that found."""
    if cell.device == "gpu" and not find_gpu(cell.backend.framework).present:
        tell("note: there is no GPU here, so the same program is checked on the CPU")
        cell = replace(cell, device="cpu")
        program = None
    task = Task(cell, "gradient")
    tell(f"checking the program against the reference (at most {args.timeout:g} s)")
    with reference_limit(args.reference_timeout, args.problem):
        references = references_for([task])
    if cause := task.why_unscored(references):
        outcome = Outcome("unscored", cause)
    else:
        outcome = checked(program, cell, references, state_scale, args.timeout)
    if outcome.status == "ok":
        error = outcome.values["gradient_error"]
        tell(outcome.reason or f"its gradient is within {error:.0e} of the reference's")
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
