"""`compare`, `regress`, `track`, `bisect` and `history`: the rules going in, and the verdict."""

import argparse
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from odearena.base.errors import InputError
from odearena.base.files import write_atomically
from odearena.base.inputs import note_inputs, require_no_input
from odearena.base.terminal import printable
from odearena.cli.arguments import words_for_run
from odearena.gate import checkout
from odearena.gate.bisection import Bisector
from odearena.gate.comparison import workspace
from odearena.gate.culprits import bisection_json, bisection_markdown, print_bisection
from odearena.gate.history.reading import read_history
from odearena.gate.judge import Judge
from odearena.gate.junit import as_junit, junit_error
from odearena.gate.options import GateOptions
from odearena.gate.regress import regress
from odearena.gate.rules import Rules
from odearena.gate.rules_file import find_gate_file, read_rules
from odearena.gate.summary import (
    as_json,
    as_markdown,
    for_a_comment,
    print_judgement,
)
from odearena.gate.track import TrackOptions, track
from odearena.gate.verdict import Judgement
from odearena.report.formats.markdown import escape
from odearena.report.formats.terminal import print_json
from odearena.store.folder import new_folder
from odearena.store.formats import write_json
from odearena.store.opening import load_whole
from odearena.store.output import output
from odearena.store.provenance import versions

# How a summary of odearena's starts, as Markdown and as JUnit XML.
_SUMMARY = re.compile(
    rb'## odearena(:| bisect\n)|<\?xml[^>]*>\s*<testsuites>\s*<testsuite name="odearena"|\s*$'
)


def compare_command(args: argparse.Namespace) -> int:
    def judge(rules: Rules) -> Judgement:
        runs = load_whole(args.base), load_whole(args.head)
        for run in runs:
            note_inputs(run.files)
        return Judge(*runs, rules).judgement()

    return _conclude(args, judge)


def regress_command(args: argparse.Namespace) -> int:
    return _conclude(args, partial(regress, _options(args), args.base, args.head))


def track_command(args: argparse.Namespace) -> int:
    tracking = TrackOptions(args.folder, args.head, args.release, args.release_every)
    return _conclude(args, partial(track, _options(args), tracking))


def bisect_command(args: argparse.Namespace) -> int:
    options = _options(args)
    with _without_verdict(args):
        rules = Rules(_rules(args).thresholds)  # a change that was accepted can still be sought
        root = checkout.repository()
        checkout.require_whole_past(root)
        good = options.version("base", root, args.good, "GOOD")
        bad = options.version("head", root, args.bad, "BAD")
        bisector = Bisector(options, root, good, bad)
        with workspace(options, rules) as work:
            bisection = bisector.search(work)
            write_atomically(work.out / "summary.md", bisection_markdown(bisection))
    _write(args.markdown, bisection_markdown(bisection))
    _write(args.junit, as_junit(bisection.overall, args.fail_on))
    if args.json:
        print_json(bisection_json(bisection))
    else:
        print_bisection(bisection)
    is_open = args.fail_on == "inconclusive" and bisection.overall.unresolved
    return 0 if args.fail_on == "never" or (bisection.is_exact and not is_open) else 1


def history_command(args: argparse.Namespace) -> int:
    from odearena.gate.history.figures import draw_history  # seaborn is slow to import
    from odearena.gate.history.page import as_page
    from odearena.gate.history.report import report_history

    history = read_history(args.folder, _rules(args))
    out = args.out or new_folder()
    about = {"command": args.words, "versions": versions(["odearena"])}
    with output(out, "history", may_replace=args.overwrite) as opened:
        write_json(opened.marker, about)
        figures = draw_history(history, out)
        write_atomically(out / "history.html", as_page(history))
        report_history(history, out, figures)
        opened.remove_outdated()
    print(printable(f"Saved in {out}; open {out / 'history.html'}"))
    return 0


def _options(args: argparse.Namespace) -> GateOptions:
    run_words = ["--profile", args.profile, *words_for_run(args.command, args.words[2:])]
    flags: dict[str, Any] = vars(args) | {"run_words": run_words}
    return GateOptions(**{field.name: flags[field.name] for field in fields(GateOptions)})


def _rules(args: argparse.Namespace) -> Rules:
    return read_rules(args.gate or find_gate_file(), args.threshold)


@contextmanager
def _without_verdict(args: argparse.Namespace) -> Iterator[None]:
    """The reports say "no verdict" until there is one, so CI never shows an earlier pass."""
    _write_error(args, "it did not finish")
    try:
        yield
    except InputError as error:
        with suppress(InputError):
            _write_error(args, str(error))
        raise


def _conclude(args: argparse.Namespace, judge: Callable[[Rules], Judgement]) -> int:
    with _without_verdict(args):
        judgement = judge(_rules(args))
    _write(args.markdown, as_markdown(judgement, args.fail_on))
    _write(args.junit, as_junit(judgement, args.fail_on))
    if args.json:
        print_json(as_json(judgement, args.fail_on))
    else:
        print_judgement(judgement, args.fail_on)
    return 0 if judgement.passed(args.fail_on) else 1


def _write_error(args: argparse.Namespace, message: str) -> None:
    """A file that holds anything but an earlier summary is replaced only by a verdict."""
    if _holds_nothing_else(args.markdown):
        _write(args.markdown, for_a_comment(["## odearena: no verdict", escape(message)]))
    if _holds_nothing_else(args.junit):
        _write(args.junit, junit_error(message))


def _holds_nothing_else(path: Path | None) -> bool:
    with suppress(OSError):
        if path and path.is_file():
            return bool(_SUMMARY.match(path.read_bytes()))
    return True


def _write(path: Path | None, text: str) -> None:
    """It writes in place, since a CI system may have made the file for us."""
    if not path:
        return
    require_no_input(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
