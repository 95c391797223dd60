"""`odearena conform`: whether backends keep the contract."""

import argparse

from odearena.catalog import find_backends
from odearena.cli.output import print_json
from odearena.measure.conformance import Result, conformance
from odearena.report.formats.terminal import console, print_table, printable
from odearena.report.tables.table import Table
from odearena.workers.isolated import CrashError, isolated


def command(args: argparse.Namespace) -> int:
    found: dict[str, list[Result]] = {}
    out = console()
    for backend in find_backends(args.backends):
        results = found[backend.name] = []
        try:
            for result in isolated(conformance, backend, args.device, timeout=args.timeout):
                results.append(result)
        except CrashError as error:
            check = f"the one after {results[-1].check!r}" if results else "it builds"
            results.append(Result(check, "failed", str(error)))
        if not args.json:
            out.print(printable(backend.name), style="bold")
            print_table(out, Table([each._asdict() for each in results]))
            out.print()
    if args.json:
        print_json({name: [each._asdict() for each in results] for name, results in found.items()})
    checked = [results for results in found.values() if results[0].status != "unavailable"]
    faults = {"failed", "unavailable"}
    passed = [r[0].status == "ok" and not faults & {each.status for each in r} for r in checked]
    return 0 if passed and all(passed) else 1
