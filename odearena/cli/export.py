"""`odearena export`: a backend's call on a problem, as a program of its own."""

import argparse
import shlex
from dataclasses import replace

from odearena.base.errors import InputError, UnsupportedError
from odearena.base.files import write_atomically
from odearena.base.inputs import require_no_input
from odearena.base.terminal import printable, tell
from odearena.catalog.backends import builtin_backends, find_backends
from odearena.catalog.problems import load_problem, tell_notes
from odearena.execution.cores import Threads
from odearena.executors.devices import find_gpu
from odearena.measures.cell import Cell
from odearena.measures.exported import checked, text_of
from odearena.measures.task import Task, references_for
from odearena.programs import runtime
from odearena.reference.survey import surveyed
from odearena.reference.time_limit import reference_limit
from odearena.store.measurement import Outcome


def export_command(args: argparse.Namespace) -> int:
    (ref, *others), file = find_backends([args.backend]), args.out
    if others or not ref.has_program:
        names = ", ".join(name for name, each in builtin_backends().items() if each.has_program)
        raise InputError(f"{args.backend}: has no program to export; these have one: {names}")
    if file.is_dir() or (file.exists() and not args.overwrite):
        cause = "is a folder; name a file" * file.is_dir()
        raise InputError(f"{file}: {cause or 'exists; name another file, or add --overwrite'}")
    try:
        runtime.require_supported(ref, args.device, args.dtype)
    except UnsupportedError as error:
        raise InputError(f"{ref.name}: {error}") from None
    with reference_limit(args.reference_timeout, args.problem):
        tell_notes(problem := load_problem(args.problem, args.data))
        scale = surveyed(problem, problem.guess).state_scale
    require_no_input(file)
    threads: Threads = args.threads or (1 if args.device == "cpu" else "all")
    cell = Cell(problem, ref, args.device, args.dtype, args.tol, max_steps=args.max_steps)
    cell = replace(cell, stock=args.stock, threads=threads)
    text = text_of(cell, scale)
    if args.check and not _is_right(cell, scale, args):
        return 1
    try:
        write_atomically(file, text)
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}") from None
    print(printable(f"Wrote {file}. Next: python {shlex.quote(str(file))} --check"))
    return 0


def _is_right(cell: Cell, state_scale: float, args: argparse.Namespace) -> bool:
    """Checks the program, and says what that found."""
    if cell.device == "gpu" and not find_gpu(cell.backend.framework).present:
        tell("note: there is no GPU here, so the same program is checked on the CPU")
        cell = replace(cell, device="cpu")
    task = Task(cell, "gradient")
    tell(f"checking the program against the reference (at most {args.timeout:g} s)")
    with reference_limit(args.reference_timeout, args.problem):
        references = references_for([task])
    if cause := task.why_unscored(references):
        outcome = Outcome("unscored", cause)
    else:
        outcome = checked(cell, references, state_scale, args.timeout)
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
