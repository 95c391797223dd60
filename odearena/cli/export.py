"""`odearena export`: a backend's call on a problem, as a program of its own."""

import argparse
import shlex
from typing import cast

from odearena.backend import Backend
from odearena.catalog import builtin_backends, find_backends, load_problem
from odearena.errors import InputError, UnsupportedError
from odearena.export.program import program_text
from odearena.files import write_atomically
from odearena.frameworks import runtime
from odearena.measure.cell import Cell
from odearena.progress import reference_limit, tell_notes
from odearena.reference.survey import surveyed
from odearena.report.formats.terminal import printable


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
    cell = Cell(problem, ref, args.device, args.dtype, args.tol, max_steps=args.max_steps)
    threads = args.threads or (1 if args.device == "cpu" else "all")
    flags = {} if threads == "all" else {"OMP_NUM_THREADS": str(threads)}
    flags |= runtime.for_speed(ref.framework, args.device, stock=args.stock)
    backend, cores = cast("Backend", ref.load()), None if threads == "all" else int(threads)
    text = program_text(problem, backend, cell.settings(scale), flags, cores)
    try:
        write_atomically(file, text)
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}") from None
    print(printable(f"Wrote {file}. Next: python {shlex.quote(str(file))} --check"))
    return 0
