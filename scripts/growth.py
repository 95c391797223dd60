"""How the cost grows with the rows of a record (`rows`), and with its `experiments`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from direct.training import TRAINERS
from scipy import signal
from turns import in_turns

import odearena
from odearena.base.hardware import own_cores
from odearena.catalog.backends import builtin_backends
from odearena.execution.cores import hold
from odearena.measures.builders import solver_builder
from odearena.measures.cell import Cell
from odearena.programs import runtime
from odearena.report.tables.cells import seconds

HEATER = """
[parameters]
k = {{ guess = 0.1, scale = "log" }}
gain = {{ guess = 1 }}
[inputs]
u = {}
[states]
y = {{ initial = 0, rate = "k*(gain*u - y)" }}
[data]
file = "log.csv"
time = "t"
[observe]
y = "y"
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    printed: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"


def command_cost(folder: Path, *words: str) -> Cost:
    """With an empty cache. The process reports its own peak, since its parent's would count too."""
    program = (
        "import sys; from odearena.cli.main import main; assert not main(sys.argv[1:]); "
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    with tempfile.TemporaryDirectory() as cache:
        began, variables = time.monotonic(), os.environ | {"ODEARENA_CACHE": cache}
        command = [sys.executable, "-c", program, *words]
        printed = subprocess.check_output(command, cwd=folder, env=variables, text=True)
    own, _, kilobytes = printed.rstrip().rpartition("\n")
    return Cost(time.monotonic() - began, int(kilobytes) * 1024 / 1e6, own)


def write_lag(folder: Path, rows: int, *, stepped: bool) -> Path:
    """A first-order lag at 10 Hz. The stepped input changes on every row."""
    rng, decay, t = np.random.default_rng(0), np.exp(-0.05 * 0.1), np.arange(rows) / 10
    u = 1 + stepped * (np.sin(t / 20) + rng.normal(0, 0.2, rows))
    y = signal.lfilter([0, 2 * (1 - decay)], [1, -decay], u) + rng.normal(0, 0.01, rows)
    pd.DataFrame({"t": t, "u": u, "y": y}).to_csv(folder / "log.csv", index=False)
    source = '{ column = "u", hold = "step" }' if stepped else "1"
    (folder / "lag.toml").write_text(HEATER.format(source))
    return folder / "lag.toml"


def by_rows(folder: Path) -> Iterator[dict[str, Any]]:
    for stepped in (False, True):
        for rows in (3000, 30_000):
            file = str(write_lag(folder, rows, stepped=stepped))
            costs = {name: str(command_cost(folder, name, file)) for name in ("check", "fit")}
            yield {"input": "stepped" if stepped else "none", "rows": f"{rows:,}", **costs}


def warm_growth(problems: list[odearena.Problem], name: str) -> float:
    """In turns within this process, since two processes differ by more than is in question."""
    ref, calls = builtin_backends()[name], []
    runtime.start(ref.load(), "cpu", "float64")
    for problem, repeats in zip(problems, (10, 1), strict=True):
        objective = solver_builder(Cell(problem, ref), 1.0).build()
        objective.loss_and_gradient(problem.guess)
        calls.append(partial(_repeat, objective.loss_and_gradient, problem.guess, repeats))
    times = in_turns(calls, seconds=1.0, fewest=3)
    return 10 * float(np.median(times[:, 1] / times[:, 0]))


def _repeat(function: Any, p: odearena.Array, count: int) -> None:
    for _ in range(count):
        function(p)


def _memory_of_a_call(*rows: Any) -> str:
    """JAX has none."""
    known = [row["call_memory_mb"] for row in rows if pd.notna(row["call_memory_mb"])]
    return "{:.0f} → {:.0f} MB".format(*known) if len(known) == len(rows) else ""


def by_experiments(folder: Path) -> Iterator[dict[str, Any]]:
    problems = [odearena.load(f"spirals:n={count}") for count in (256, 2560)]
    how: dict[str, Any] = {"device": "cpu", "threads": 1, "time_budget": 0, "out": folder / "run"}
    rows = odearena.run(problems, [*TRAINERS], measure="gradient", **how)
    os.environ.update(runtime.environment("jax", "cpu", stock=False))
    hold({max(own_cores())})  # as the rows had
    for backend, pair in rows.groupby("backend", sort=False):
        few, many = pair.to_dict("records")
        yield {
            "backend": f"`{backend}`",
            "warm, 256": seconds(few["median_s"]),
            "its growth": f"{warm_growth(problems, str(backend)):.1f}",
            "first call's": f"{many['first_call_s'] / few['first_call_s']:.1f}",
            "memory of a call": _memory_of_a_call(few, many),
            "peak": f"{few['peak_memory_mb']:.0f} → {many['peak_memory_mb']:.0f} MB",
            "error, 2,560": f"{many['gradient_error']:.0e}",
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for kind in sys.argv[1:] or ["rows", "experiments"]:
            found = {"rows": by_rows, "experiments": by_experiments}[kind](Path(scratch))
            print(pd.DataFrame(found).to_markdown(index=False, disable_numparse=True), flush=True)
