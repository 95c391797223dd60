"""What it costs to read a problem: as it grows (`growth`), and at the limits (`cases FOLDER`)."""

import argparse
import gc
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from turns import in_turns

import odearena

DATA = '[data]\nfile = "data.csv"\ntime = "t"\n[observe]\ny = "y"\n'
IN_PYTHON = """
import numpy as np
import pandas as pd

from odearena import xp


def problem():
    n = {count}
    return {{
        "parameters": {{"k": {{"guess": 1.0}}}},
        "states": {{"y": {{"initial": 2, "rate": "-k*y"}}}},
        "data": {{"file": "data.csv", "time": "t"}},
        "observe": {{"y": "y"}},
    }} | {changes}
"""
# The process reports its own peak, since its parent's would count too.
CHECK = """
import sys
from odearena.cli.main import main
try:
    sys.exit(main(["check", sys.argv[1]]))
finally:
    print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def chained_definitions(count: int) -> str:
    chain = "".join(f'd{k + 1} = "0.5*d{k} + sin(y)"\n' for k in range(count))
    return (
        f'[parameters]\nk = {{ guess = 1 }}\n[define]\nd0 = "k*y"\n{chain}'
        f'[states]\ny = {{ initial = 2, rate = "-d{count}" }}\n{DATA}'
    )


def separate_parameters(count: int) -> str:
    parameters = "".join(f"k{k} = {{ guess = 1 }}\n" for k in range(count))
    total = " + ".join(f"k{k}" for k in range(count))
    state = f'y = {{ initial = 2, rate = "-({total})*y" }}'
    return f"[parameters]\n{parameters}[states]\n{state}\n{DATA}"


def chained_functions(count: int) -> str:
    changes = """{
        "define": {"d0": "k*y"}
        | {f"d{k + 1}": eval(f"lambda d{k}, y: 0.5 * d{k} + xp.sin(y)") for k in range(n)},
        "states": {"y": {"initial": 2, "rate": f"-d{n}"}},
    }"""
    return IN_PYTHON.format(count=count, changes=changes)


def array_of_parameters(count: int) -> str:
    changes = """{
        "parameters": {"k": {"guess": np.ones(n)}},
        "states": {"y": {"initial": 2, "rate": lambda y, k: -xp.mean(k) * y}},
    }"""
    return IN_PYTHON.format(count=count, changes=changes)


def parameters_for_each_experiment(count: int) -> str:
    changes = """{
        "parameters": {"k": {"guess": 1.0, "each": True}},
        "data": {
            "file": pd.DataFrame({"id": np.arange(2 * n) // 2, "t": [0, 1] * n, "y": [2, 1] * n}),
            "time": "t",
            "group": "id",
        },
    }"""
    return IN_PYTHON.format(count=count, changes=changes)


# Each with its file's suffix and the smaller of its two sizes.
FAMILIES: list[tuple[Callable[[int], str], str, int]] = [
    (chained_definitions, ".toml", 1000),
    (chained_functions, ".py", 300),
    (separate_parameters, ".toml", 1000),
    (array_of_parameters, ".py", 100_000),
    (parameters_for_each_experiment, ".py", 300),
]


def load_several_times(file: Path, count: int) -> None:
    for _ in range(count):
        odearena.load(file)


def growth(folder: Path, rounds: int) -> Iterator[dict[str, Any]]:
    """Ten loads of the small problem take turns with one of the large, so both take as long."""
    (folder / "data.csv").write_text("t,y\n0,2\n1,1.2\n2,0.7\n")
    for write, suffix, size in FAMILIES:
        small = folder / f"small{suffix}"
        large = folder / f"large{suffix}"
        small.write_text(write(size))
        large.write_text(write(10 * size))
        odearena.load(small)
        gc.collect()
        calls = [partial(load_several_times, small, 10), partial(load_several_times, large, 1)]
        times = in_turns(calls, seconds=0, fewest=rounds)
        ratios = 10 * times[:, 1] / times[:, 0]
        yield {
            "problem": write.__name__.replace("_", " "),
            "sizes": f"{size:,} and {10 * size:,}",
            "small": f"{np.median(times[:, 0]) / 10:.3f} s",
            "large": f"{np.median(times[:, 1]):.3f} s",
            "ratio": f"{np.median(ratios):.1f}",
            "its range": f"{ratios.min():.1f} to {ratios.max():.1f}",
        }


def inputs_in(folder: Path) -> Iterator[Path]:
    """A case is a problem file, or a folder that holds one."""
    for case in sorted(folder.iterdir()):
        files = sorted(case.iterdir()) if case.is_dir() else [case]
        yield from (file for file in files if file.suffix in (".toml", ".py", ".yaml"))


def under_cap(file: Path, seconds: float, gigabytes: float) -> dict[str, Any]:
    """The outcome of `odearena check`. Each worker that it starts has the same cap on memory."""

    def cap_memory() -> None:
        if sys.platform != "win32":
            resource.setrlimit(resource.RLIMIT_DATA, (int(gigabytes * 1e9),) * 2)

    began = time.monotonic()
    try:
        done = subprocess.run(
            [sys.executable, "-c", CHECK, str(file)],
            capture_output=True,
            text=True,
            timeout=seconds,
            preexec_fn=cap_memory,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return {"outcome": "FAILED", "seconds": f"over {seconds:g}", "peak MB": "", "message": ""}
    outcome = {0: "read", 2: "refused"}.get(done.returncode, "FAILED")
    if "MemoryError" in done.stderr:
        outcome = "FAILED"
    kilobytes = done.stdout.rstrip().rpartition("\n")[2]
    return {
        "outcome": outcome,
        "seconds": f"{time.monotonic() - began:.1f}",
        "peak MB": f"{int(kilobytes) * 1024 / 1e6:.0f}" if kilobytes.isdigit() else "",
        "message": done.stderr.strip().rpartition("\n")[2].replace(f"{file}: ", ""),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("growth").add_argument("--rounds", type=int, default=7)
    cases = commands.add_parser("cases")
    cases.add_argument("folder", type=Path)
    cases.add_argument("--seconds", type=float, default=10)
    cases.add_argument("--gigabytes", type=float, default=2)
    args = parser.parse_args()
    if args.command == "growth":
        with tempfile.TemporaryDirectory() as scratch:
            rows = list(growth(Path(scratch), args.rounds))
    else:
        rows = [
            {"case": file.relative_to(args.folder), **under_cap(file, args.seconds, args.gigabytes)}
            for file in inputs_in(args.folder)
        ]
    print(pd.DataFrame(rows).to_markdown(index=False, disable_numparse=True))
    return int(any(row.get("outcome") == "FAILED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
