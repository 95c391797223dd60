"""The `odearena` command: picks the subcommand, and turns errors into exit statuses."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from odearena.cli.arguments import UsageError, parser
from odearena.errors import InputError, NoReferenceError


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a user's θ must not end a run under ASCII
            stream.reconfigure(errors="backslashreplace")
    top = parser()
    try:
        args = top.parse_args(words)
    except UsageError as error:
        top.exit(2, f"{error.command}: {error} (see {error.command} --help)\n")
    args.words = ["odearena", *words]
    try:
        # Imported only now, so that --help and a usage error come quickly.
        status: int = importlib.import_module(f"odearena.cli.{args.command}").command(args)
        sys.stdout.flush()
    except InputError as error:
        return _complain(str(error), 2)
    except NoReferenceError as error:
        return _complain(f"{args.problem}: the reference cannot be solved: {error}", 1)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _complain(str(error), 1)
    except KeyboardInterrupt:
        return _complain("interrupted", 130)
    return status


def _complain(message: str, status: int) -> int:
    from odearena.cli.output import tell

    tell(message)
    return status
