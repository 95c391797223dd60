"""`odearena report`: the answer, the tables and the page, from stored runs and studies."""

import argparse
from pathlib import Path

from odearena.errors import InputError
from odearena.files import write_atomically
from odearena.report.compose import write_report
from odearena.report.document import Document
from odearena.report.formats.exports import FORMATS
from odearena.report.formats.terminal import print_document, printable
from odearena.store.folder import claim, locked, new_folder, remove, safe_name
from odearena.store.installation import versions
from odearena.store.opening import stored_under
from odearena.store.run import Run, write_rows
from odearena.store.study import Study

_CONTENTS = ("report.html", "report.md", "results.csv", "figures", "tables")


def report_command(args: argparse.Namespace) -> int:
    found = {each.folder.resolve(): each for path in args.runs for each in stored_under(path)}
    runs = [each for each in found.values() if isinstance(each, Run)]
    studies = [each for each in found.values() if isinstance(each, Study)]
    (first, *others), given = found.values(), args.out
    in_place = not others and (given is None or given.resolve() in found)
    folder = first.folder if in_place else given or new_folder()
    if not in_place and any((folder / name).exists() for name in ("run.json", "study.json")):
        raise InputError(f"{folder}: holds a run or a study; choose another --out")
    with locked(folder):
        if not in_place:
            about = {"command": args.words, "versions": versions(["odearena"])}
            claim(folder, "report", about, _CONTENTS, overwrite=args.overwrite)
            if runs:
                write_rows(folder / "results.csv", runs)
        options = {"target": args.target_error, "all_figures": args.all_figures}
        document = write_report(folder, runs, studies, **options)
        if args.export:
            _export(document, args.export, folder / "tables")
    print_document(document)
    print(printable(f"The page is {folder / 'report.html'}"))
    return 0


def _export(document: Document, formats: tuple[str, ...], folder: Path) -> None:
    remove(
        *(f for each in FORMATS.values() for f in folder.glob(f"[0-9][0-9][0-9]*.{each.suffix}"))
    )
    tables = ((section.title, table) for section in document.sections for table in section.tables)
    for number, (subject, table) in enumerate(tables, 1):
        name = f"{number:03}-{safe_name(subject)}-{safe_name(table.title)}"
        for each in map(FORMATS.__getitem__, formats):
            write_atomically(folder / f"{name}.{each.suffix}", str(each.write(table)))
