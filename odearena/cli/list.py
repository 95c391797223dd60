"""`odearena list`: what there is to run, and what is unavailable and why."""

import argparse

from odearena.backend import Plugin
from odearena.catalog import builtin_problems, find_backends, installed_backends, load_problems
from odearena.errors import UnavailableError
from odearena.frameworks import runtime
from odearena.hardware import cpu_name, usable_cores
from odearena.report.formats.terminal import console, print_table
from odearena.report.tables.table import Table
from odearena.results.installation import versions
from odearena.workers.probe import find_gpu


def command(args: argparse.Namespace) -> int:
    backends = [ref.load() for ref in find_backends(["all"])]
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
    described = [_describe(backend) for backend in backends] + [
        {"backend": name, "status": "unavailable", "about": cause}
        for name, cause in installed_backends()[1].items()
    ]
    out = console()
    for rows in (problems, described, devices):
        print_table(out, Table(rows))
        out.print()
    return 0


def _describe(backend: Plugin) -> dict[str, str]:
    try:
        runtime.require_usable(backend, "cpu", "float64")
    except UnavailableError as error:
        return {"backend": backend.name, "status": "unavailable", "about": str(error)}
    found = versions(runtime.modules_of(backend))
    libraries = ", ".join(f"{name} {version}" for name, version in found.items())
    return {
        "backend": backend.name,
        "status": "ok",
        "about": f"{backend.description} ({libraries})",
    }
