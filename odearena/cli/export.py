"""`odearena export`: a backend's call on a problem, as a program of its own."""

import argparse
import shlex

from odearena import api
from odearena.base.errors import ExportError
from odearena.base.terminal import printable, tell
from odearena.cli.arguments import given
from odearena.options.export import ExportOptions


def export_command(args: argparse.Namespace) -> int:
    flags = given(args, ExportOptions)
    try:
        files = api.export(args.problem, args.backend, data=args.data, **flags)
    except ExportError as error:
        tell(str(error))
        return 1
    written = str(files.program)
    if files.data:
        written += f", and its data to {files.data}"
    print(printable(f"Wrote {written}. Next: python {shlex.quote(str(files.program))} --check"))
    return 0
