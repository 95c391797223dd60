"""Searches for a better way to call each library than its built-in backends.

It times the choices in scripts/choices at equal error, in turns with the library's backends, on a
small, a stiff, a large and a batched problem. It exits with 1 if a choice is 1.25 times as fast as
the best backend anywhere, and that choice should then become a backend or a backend's rule.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd
from choices import PROBLEMS
from choices.contest import Entry, contest

from odearena.catalog.backends import find_backends
from odearena.execution.cores import idlest_core, thread_variables
from odearena.execution.limits import Limits
from odearena.execution.worker import WorkerFailure, call
from odearena.programs import runtime

SCRIPTS = Path(__file__).parent
LIBRARIES = sorted(file.stem.removeprefix("of_") for file in SCRIPTS.glob("choices/of_*.py"))
ERRORS = (1e-4, 1e-8)  # the first is enough for a training, and the second favours a high order
WINNING = 1.25


def searched(
    library: str, kind: str, errors: Sequence[float], only: str, timeout: float
) -> list[Entry]:
    """Holds the contest in a worker on one core, and again without any call that ends it."""
    framework = find_backends([library])[0].framework
    variables = {
        **runtime.environment(framework, "cpu", stock=False),
        **thread_variables(1),
        "PYTHONPATH": os.pathsep.join([str(SCRIPTS), str(SCRIPTS.parent)]),
    }
    causes: dict[str, str] = {}
    tried = [""]

    def on_progress(name: str) -> None:
        if name and name != tried[-1]:
            print(f"{library} on {PROBLEMS[kind]}: {name}", file=sys.stderr, flush=True)
        tried.append(name)

    while True:
        try:
            entries = call(
                partial(contest, library, kind, errors, only, list(causes)),
                Limits(timeout, None),
                variables=variables,
                cores={idlest_core()},
                on_progress=on_progress,
            )
        except WorkerFailure as failure:
            is_our_fault = "exited with status" in failure.reason  # and no hang or crash
            if is_our_fault or not tried[-1]:
                raise SystemExit(f"{library} on {PROBLEMS[kind]}: {failure.explained}") from None
            causes[tried[-1]] = failure.explained
            continue
        lost = [
            Entry(error, name, " with " not in name, note=cause)
            for name, cause in causes.items()
            for error in errors
        ]
        return entries + lost


def table_of(entries: Sequence[Entry], library: str, kind: str) -> pd.DataFrame:
    table = pd.DataFrame(entries, columns=Entry._fields).assign(library=library, kind=kind)
    return table.sort_values(["error", "ratio"], ascending=[False, True])


def show(table: pd.DataFrame) -> None:
    shown = table.assign(ms=1e3 * table["seconds"], note=table["note"].str.slice(0, 70))
    shown = shown[["kind", "error", "call", "tol", "ms", "ratio", "note"]].astype(object)
    text = shown.where(shown.notna(), None).to_markdown(index=False, floatfmt=".3g")
    print(text, end="\n\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-l", "--library", action="append", choices=LIBRARIES)
    parser.add_argument("-k", "--kind", action="append", choices=PROBLEMS)
    parser.add_argument("-e", "--error", action="append", type=float)
    parser.add_argument("--only", default="", help="take the choices with this in their label")
    parser.add_argument("--timeout", type=float, default=180, help="for a call at one error")
    args = parser.parse_args()
    tables = []
    for library in args.library or LIBRARIES:
        for kind in args.kind or PROBLEMS:
            entries = searched(library, kind, args.error or ERRORS, args.only, args.timeout)
            if entries:
                tables.append(table_of(entries, library, kind))
                show(tables[-1])
    if not tables:
        parser.error("no backend or choice of these libraries suits these problems")
    choices = pd.concat(tables, ignore_index=True).query("not is_backend and ratio >= 0")
    print("Each library's nearest choice:\n")
    show(choices.loc[choices.groupby("library")["ratio"].idxmin()])
    winners = choices[choices["ratio"] <= 1 / WINNING]
    if winners.empty:
        print(f"No choice is {WINNING} times as fast as its library's best backend.")
        return 0
    print(f"These choices are at least {WINNING} times as fast as their library's best backend:\n")
    show(winners)
    return 1


if __name__ == "__main__":
    raise SystemExit(main())
