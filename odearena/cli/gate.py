"""What `compare` and `regress` share: the rules that come in, and the verdict that goes out."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from odearena.cli.output import print_json
from odearena.compare.junit import as_junit, junit_error
from odearena.compare.rules import Rules, find_gate_file, read_rules
from odearena.compare.summary import as_json, as_markdown, print_judgement
from odearena.compare.verdict import Judgement
from odearena.errors import InputError
from odearena.report.formats.markdown import escape


def chosen_rules(args: argparse.Namespace) -> Rules:
    return read_rules(args.gate or find_gate_file(), args.threshold)


def conclude(args: argparse.Namespace, judge: Callable[[Rules], Judgement]) -> int:
    """The reports say "no verdict" until there is one, so CI never shows an earlier pass."""
    _write_error(args, "it did not finish")
    try:
        judgement = judge(chosen_rules(args))
    except InputError as error:
        with suppress(InputError):
            _write_error(args, str(error))
        raise
    _write(args.markdown, as_markdown(judgement, args.fail_on))
    _write(args.junit, as_junit(judgement, args.fail_on))
    if args.json:
        print_json(as_json(judgement, args.fail_on))
    else:
        print_judgement(judgement, args.fail_on)
    return 0 if judgement.passed(args.fail_on) else 1


def _write_error(args: argparse.Namespace, message: str) -> None:
    _write(args.markdown, f"## odearena: no verdict\n\n{escape(message)}\n")
    _write(args.junit, junit_error(message))


def _write(path: Path | None, text: str) -> None:
    """In place, since a CI system may have made the file for us."""
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
