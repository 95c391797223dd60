"""Picks the subcommand, and turns errors into exit statuses."""

import errno
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from odearena.base.errors import InputError, NoReferenceError
from odearena.base.inputs import collected_inputs
from odearena.base.privacy import learn_secrets, redacted
from odearena.base.requirements import BASIC, DRAWING, RECORDING, require
from odearena.cli.signals import INTERRUPTED, ending_in_good_order

# The module that has each one's NAME_command.
_MODULES = {
    **{name: name for name in ("check", "export", "fit", "new")},
    **dict.fromkeys(("bisect", "compare", "history", "regress", "track"), "gate"),
    **dict.fromkeys(("conform", "list"), "backends"),
    **dict.fromkeys(("report", "run", "study"), "run"),
}
_DRAWS = ("history", "report", "run", "study")
_RECORDS = (*_DRAWS, "bisect", "compare", "export", "fit", "new", "regress", "track")


def dispatch(argv: Sequence[str] | None) -> int:
    # Messages write a home folder as ~, and a command that they suggest may have that in quotes.
    given = sys.argv[1:] if argv is None else argv
    words = [str(Path.home() / word[2:]) if word.startswith("~/") else word for word in given]
    learn_secrets(*words)
    if argv is None:
        sys.excepthook = _print_traceback
    _harden_streams()
    try:
        _require_packages(words)
    except InputError as error:
        print(f"odearena: {error}", file=sys.stderr)
        return 2
    from odearena.cli.arguments import UsageError, parser
    from odearena.execution.processes import end_descendants_at_exit

    if argv is None:  # and not within another program
        end_descendants_at_exit()
    top = parser()
    try:
        args = top.parse_args(words)
    except UsageError as error:
        top.exit(2, redacted(f"{error.command}: {error} (see {error.command} --help)\n"))
    args.words = ["odearena", *words]
    # This is imported only now, so that --help and a usage error come quickly.
    module = importlib.import_module(f"odearena.cli.{_MODULES[args.command]}")
    try:
        with ending_in_good_order(), collected_inputs():
            status: int = getattr(module, f"{args.command}_command")(args)
        sys.stdout.flush()
    except InputError as error:
        return _complain(str(error), 2)
    except NoReferenceError as error:
        subject = args.problem or args.script
        return _complain(f"{subject}: the reference cannot be solved: {error}", 1)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _complain("; ".join([str(error), *getattr(error, "__notes__", ())]), 1)
    except KeyboardInterrupt as error:
        return _complain("; ".join(["interrupted", *getattr(error, "__notes__", ())]), INTERRUPTED)
    return status


def _require_packages(words: list[str]) -> None:
    """Before the command line is parsed, since the parser imports some of them."""
    command = words[0] if words else ""
    draws = command in _DRAWS or any(word.partition("=")[0] == "--plot" for word in words)
    require([*BASIC, *RECORDING * (command in _RECORDS), *DRAWING * draws], "cannot start")


def _print_traceback(_: object, error: BaseException, __: object) -> None:
    """A bug's traceback may end up in a public log too."""
    print(redacted("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def _complain(message: str, status: int) -> int:
    from odearena.base.terminal import tell

    tell(message)
    return status


def _harden_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if os.name == "posix" and stream.isatty():
            stream.flush()
            terminal = io.BufferedWriter(_Terminal(stream.fileno(), "w", closefd=False))
            stream = io.TextIOWrapper(terminal, stream.encoding, line_buffering=True)
            setattr(sys, name, stream)
        stream.reconfigure(errors="backslashreplace")  # a user's θ under ASCII


class _Terminal(io.FileIO):
    """Drops what is written once the window has closed. A disowned job gets no SIGHUP then."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return len(data)
