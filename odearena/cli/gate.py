"""`odearena compare`, `regress` and `history`: the rules that come in, and the verdict."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from odearena.cli.arguments import words_for_run
from odearena.errors import InputError
from odearena.gate.history import read_history
from odearena.gate.judge import Judge
from odearena.gate.regress import RegressOptions, regress
from odearena.gate.rules import Rules, find_gate_file, read_rules
from odearena.gate.summary import as_json, as_junit, as_markdown, junit_error, print_judgement
from odearena.gate.verdict import Judgement
from odearena.report.formats.markdown import escape
from odearena.report.formats.terminal import print_json, printable
from odearena.store.folder import claim, locked, new_folder
from odearena.store.opening import load_whole
from odearena.store.provenance import versions

_OF_A_HISTORY = ("history.csv", "history.md", "figures")


def compare_command(args: argparse.Namespace) -> int:
    return _conclude(
        args, lambda rules: Judge(load_whole(args.base), load_whole(args.head), rules).judgement()
    )


def regress_command(args: argparse.Namespace) -> int:
    flags: dict[str, Any] = vars(args) | {
        "run_words": ["--profile", args.profile, *words_for_run(args.words[2:])]
    }
    options = RegressOptions(**{each.name: flags[each.name] for each in fields(RegressOptions)})
    return _conclude(args, partial(regress, options))


def history_command(args: argparse.Namespace) -> int:
    from odearena.gate.history_report import draw_history, report_history  # seaborn is slow

    history, out = read_history(args.folder, _rules(args)), args.out or new_folder()
    about = {"command": args.words, "versions": versions(["odearena"])}
    with locked(out):
        claim(out, "history", about, _OF_A_HISTORY, overwrite=args.overwrite)
        report_history(history, args.folder, out, draw_history(history, out))
    print(printable(f"Saved in {out}"))
    return 0


def _rules(args: argparse.Namespace) -> Rules:
    return read_rules(args.gate or find_gate_file(), args.threshold)


def _conclude(args: argparse.Namespace, judge: Callable[[Rules], Judgement]) -> int:
    """The reports say "no verdict" until there is one, so CI never shows an earlier pass."""
    _write_error(args, "it did not finish")
    try:
        judgement = judge(_rules(args))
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
