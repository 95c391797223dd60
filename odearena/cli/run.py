"""`odearena run`, `study` and `report`: the commands that end in a report."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from odearena import api
from odearena.base.errors import InputError
from odearena.base.files import free_name, remove_own, write_atomically
from odearena.base.terminal import printable, tell
from odearena.cli.arguments import given
from odearena.inference.options import STUDIES
from odearena.report.compose import Caller, write_report
from odearena.report.document import Document
from odearena.report.formats.exports import FORMATS
from odearena.report.formats.terminal import BriefPrinter, print_document
from odearena.runner.options import RunOptions
from odearena.store.contents import table_stem
from odearena.store.folder import new_folder
from odearena.store.formats import write_json
from odearena.store.measurement import MEASURED
from odearena.store.opening import stored_under
from odearena.store.output import in_use, output
from odearena.store.provenance import versions
from odearena.store.run import Run, write_rows
from odearena.store.study import Study


def run_command(args: argparse.Namespace) -> int:
    printer = BriefPrinter()
    show = partial(_show, print_document if args.verbose else printer.finish)
    caller = Caller(args.words, show, printer.announce)
    rows = api.run(args.problems, args.backend, _caller=caller, **given(args, RunOptions))
    for message in (unsolved := rows.attrs["unsolved"]):
        tell(message)
    if not unsolved and not rows["status"].isin(MEASURED).any():
        tell("nothing could be measured" + "; the page gives the reasons" * bool(len(rows)))
        return 1
    return 1 if unsolved else 0


def study_command(args: argparse.Namespace) -> int:
    from odearena.inference.study_runner import run_study  # scipy.stats is slow to import

    kind = STUDIES[args.kind]
    named = {k: v for k, v in vars(args).items() if k in ("problem", "backend", "data", "vary")}
    options = replace(kind.of(**given(args, kind)), **named)
    tables = run_study(options, Caller(args.words, partial(_show, print_document))).tables
    if tables["summary"]["status"].isin(MEASURED).any() or "coverage" in tables:
        return 0
    tell("nothing could be measured; the reasons are under the first table")
    return 1


def _show(print_report: Callable[[Document], None], document: Document, folder: Path) -> None:
    print_report(document)
    print(printable(f"The page with all the results is {folder / 'report.html'}"))


def report_command(args: argparse.Namespace) -> int:
    found = {each.folder.resolve(): each for path in args.runs for each in stored_under(path)}
    runs = [each for each in found.values() if isinstance(each, Run)]
    studies = [each for each in found.values() if isinstance(each, Study)]
    (first, *others), given = found.values(), args.out
    in_place = not others and (given is None or given.resolve() in found)
    folder = first.folder if in_place else given or new_folder()
    if not in_place and any((folder / name).exists() for name in ("run.json", "study.json")):
        raise InputError(f"{folder}: holds a run or a study; choose another --out")

    def write() -> Document:
        options = {
            "target": args.target_error,
            "calls": args.calls,
            "all_figures": args.all_figures,
        }
        document = write_report(folder, runs, studies, **options)
        if args.export:
            _export(document, args.export, folder / "tables")
        return document

    if in_place:
        with in_use(folder):
            document = write()
    else:
        with output(folder, "report", may_replace=args.overwrite) as opened:
            write_json(opened.marker, {"command": args.words, "versions": versions(["odearena"])})
            document = write()
            if runs:
                write_rows(folder / "results.csv", runs)
            opened.remove_outdated()
    _show(print_document if args.verbose else BriefPrinter().finish, document, folder)
    return 0


def _export(document: Document, formats: tuple[str, ...], folder: Path) -> None:
    written = set()
    tables = ((section.title, table) for section in document.sections for table in section.tables)
    for number, (subject, table) in enumerate(tables, 1):
        name = table_stem(number, subject, table.title)
        for each in map(FORMATS.__getitem__, formats):
            written.add(file := free_name(folder / f"{name}.{each.suffix}"))
            write_atomically(file, str(each.write(table)))
    remove_own(file for file in folder.glob("*") if file not in written)
