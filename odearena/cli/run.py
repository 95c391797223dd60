"""`odearena run` and `study`: long work that ends in a report."""

import argparse
from dataclasses import replace
from pathlib import Path

from odearena import api
from odearena.cli.arguments import STUDIES, given
from odearena.progress import tell
from odearena.report.compose import Caller
from odearena.report.document import Document
from odearena.report.formats.terminal import print_document, printable
from odearena.runner.options import RunOptions
from odearena.store.measurement import MEASURED


def run_command(args: argparse.Namespace) -> int:
    caller = Caller(args.words, _show)
    rows = api.run(args.problems, args.backend, _caller=caller, **given(args, RunOptions))
    for message in (unsolved := rows.attrs["unsolved"]):
        tell(message)
    if not unsolved and not rows["status"].isin(MEASURED).any():
        tell("nothing could be measured" + "; the reasons are under the tables" * bool(len(rows)))
        return 1
    return 1 if unsolved else 0


def study_command(args: argparse.Namespace) -> int:
    from odearena.inference.study_runner import run_study  # scipy.stats is slow to import

    kind, _ = STUDIES[args.kind]
    named = {k: v for k, v in vars(args).items() if k in ("problem", "backend", "data", "vary")}
    options = replace(kind.of(**given(args, kind)), **named)
    tables = run_study(options, Caller(args.words, _show)).tables
    if tables["summary"]["status"].isin(MEASURED).any() or "coverage" in tables:
        return 0
    tell("nothing could be measured; the reasons are under the first table")
    return 1


def _show(document: Document, folder: Path) -> None:
    print_document(document)
    print(printable(f"Saved in {folder}; the page is {folder / 'report.html'}"))
