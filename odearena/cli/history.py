"""`odearena history`: each measure over a folder of runs."""

import argparse

from odearena.cli.gate import chosen_rules
from odearena.compare.history import read_history
from odearena.compare.history_figures import draw_history
from odearena.compare.history_report import report_history
from odearena.report.formats.terminal import printable
from odearena.results.folder import claim, locked, new_folder
from odearena.results.installation import versions

_CONTENTS = ("history.csv", "history.md", "figures")


def command(args: argparse.Namespace) -> int:
    history = read_history(args.folder, chosen_rules(args))
    out, about = (
        args.out or new_folder(),
        {"command": args.words, "versions": versions(["odearena"])},
    )
    with locked(out):
        claim(out, "history", about, _CONTENTS, overwrite=args.overwrite)
        report_history(history, args.folder, out, draw_history(history, out))
    print(printable(f"Saved in {out}"))
    return 0
