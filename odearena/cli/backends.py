"""`odearena list` and `conform`: what there is to run, and whether it keeps the contract."""

import argparse
from collections.abc import Sequence

from odearena.base.errors import UnavailableError
from odearena.base.hardware import cpu_name, usable_cores
from odearena.base.terminal import console, printable
from odearena.catalog.backend_ref import BackendRef
from odearena.catalog.backends import by_library, find_backends, installed_backends
from odearena.catalog.problems import builtin_problems, load_problems
from odearena.conformance.checks import CheckResult, conform
from odearena.executors.devices import find_gpu
from odearena.programs import runtime
from odearena.report.document import Table
from odearena.report.formats.terminal import print_json, print_table
from odearena.store.provenance import versions


def list_command(args: argparse.Namespace) -> int:
    backends = find_backends(["all"])
    problems = [
        {"problem": each.name, "about": each.description}
        for each in load_problems(builtin_problems())
    ]
    devices = [{"device": "cpu", "status": "ok", "about": f"{cpu_name()}, {usable_cores()} cores"}]
    for framework in dict.fromkeys(each.framework for each in backends):
        if framework != "numpy":
            present, text = find_gpu(framework)
            status = "ok" if present else "unavailable"
            devices.append({"device": f"gpu ({framework})", "status": status, "about": text})
    described = [
        row
        for library, refs in by_library(backends).items()
        for row in _describe_library(library, refs)
    ]
    for name, cause in installed_backends()[1].items():
        described.append({"backend": name, "status": "unavailable", "about": cause})
    out = console()
    for rows in (problems, described, devices):
        print_table(out, Table(rows))
        out.print()
    return 0


def _describe_library(library: str, backends: Sequence[BackendRef]) -> list[dict[str, str]]:
    """Gives a row for the library, with its versions or with what it lacks, and one for each below.

    A cause that all its backends share is given once.
    """
    causes = [_why_unusable(backend) for backend in backends]
    shared_cause = causes[0] if len(set(causes)) == 1 else ""
    modules = [module for backend in backends for module in runtime.modules_of(backend)]
    installed = versions(module for module in modules if module != "numpy")
    releases = ", ".join(f"{name} {version}" for name, version in installed.items())
    rows = [{"backend": library, "status": "", "about": shared_cause or releases}]
    for backend, cause in zip(backends, causes, strict=True):
        rows.append(
            {
                "backend": f"  {backend.name}",
                "status": "unavailable" if cause else "ok",
                "about": cause if cause and not shared_cause else backend.description,
            }
        )
    return rows


def _why_unusable(backend: BackendRef) -> str:
    try:
        runtime.require_usable(backend, "cpu", "float64")
    except UnavailableError as error:
        return str(error)
    return ""


def conform_command(args: argparse.Namespace) -> int:
    found: dict[str, list[CheckResult]] = {}
    out = console()
    for backend in find_backends(args.backends):
        results = found[backend.name] = conform(backend, args.device, args.timeout)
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
