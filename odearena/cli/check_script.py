"""`odearena check --script`: the call that was captured, and the reference's answer to it."""

import argparse
from typing import Any

from numpy.typing import NDArray

from odearena.base.terminal import console, printable
from odearena.calls.script import Script, load_script
from odearena.model.arrays import norm
from odearena.readers.expression import entry_names
from odearena.report.document import Table
from odearena.report.formats.terminal import print_json, print_table


def check_script(args: argparse.Namespace) -> None:
    limits = (args.script_timeout, args.reference_timeout)
    script = load_script(args.script, args.call, *limits, of_all_members=True)
    if args.json:
        print_json(_as_json(script))
    else:
        _describe(script)


def _as_json(script: Script) -> dict[str, Any]:
    call = script.call
    right = script.of_all_members
    return {
        "problem": script.name,
        "call": script.description,
        "library": call.library,
        "members": call.members,
        "states": call.state_count,
        "gradient": _by_entry(script.gradient),
        "start_gradient": _by_entry(script.start_gradient),
        "gradient_floor": right.floor,
        "solution_error": script.solution_error,
        "kept_out": script.kept_out or None,
        "notes": script.notes,
    }


def _by_entry(gradients: dict[str, NDArray[Any]]) -> dict[str, float]:
    return {
        entry: value
        for name, array in gradients.items()
        for entry, value in zip(entry_names(name, array.shape), array.ravel().tolist(), strict=True)
    }


def _describe(script: Script) -> None:
    right = script.of_all_members
    lines = [f"{script.name}: {script.description}", *script.notes]
    if not script.call.mode:
        lines.append("The script does not differentiate this call, so it is measured as a solve.")
    if script.kept_out:
        lines.append(f"Only its own framework can solve it, since its field {script.kept_out}.")
    lines.append(f"Reference: {right.method}; it is good to {right.floor:.0e}")
    lines.append(f"The script's own solution is off by {script.solution_error:.0e}.")
    out = console()
    for line in lines:
        out.print(printable(line))
    rows = [
        {
            "by": name,
            "shape": "×".join(map(str, gradient.shape)),
            "gradient": f"{gradient.item():.10g}" if gradient.size == 1 else "",
            "its norm": f"{norm(gradient):.10g}",
        }
        for name, gradient in (script.gradient | script.start_gradient).items()
    ]
    if rows:
        out.print()
        print_table(out, Table(rows, left=["by", "shape"], optional=["shape", "gradient"]))
