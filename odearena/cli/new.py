"""`odearena new`: a problem file or a backend file to start from."""

import argparse
import json
import shlex
from pathlib import Path

from odearena.cli.output import tell
from odearena.errors import InputError
from odearena.files import write_atomically
from odearena.report.formats.terminal import printable
from odearena.scaffold.problem import problem_text, template


def command(args: argparse.Namespace) -> int:
    file = _target(args)
    if args.backend:
        name = json.dumps(file.stem, ensure_ascii=False)
        text, open_points = template("backend.py.txt").replace('"jax-midpoint"', name), list[str]()
    else:
        text, open_points = problem_text(file, args.data)
    try:
        write_atomically(file, text)
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}") from None
    for message in open_points:
        tell(f"note: {message}")
    step = "conform" if args.backend else "check"
    print(printable(f"Wrote {file}. Next: odearena {step} {shlex.quote(str(file))}"))
    return 0


def _target(args: argparse.Namespace) -> Path:
    if args.backend and args.data:
        raise InputError("--data: a backend file needs none")
    kinds = (".py",) if args.backend else (".toml", ".py")
    default = "my_backend" if args.backend else args.data.stem if args.data else "problem"
    file: Path = args.file or Path(default + kinds[0])
    if file.is_dir():
        raise InputError(f"{file}: is a folder; name a file")
    file = file if file.suffix else file.with_suffix(kinds[0])
    if file.suffix not in kinds:
        advice = "" if args.backend else "; a table goes after --data"
        raise InputError(f"{file}: should end in {' or '.join(kinds)}{advice}")
    if file.exists() and not args.overwrite:
        raise InputError(f"{file}: exists; name another file, or add --overwrite")
    return file
