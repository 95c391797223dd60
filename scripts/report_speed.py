"""Times `odearena report` on 5,000 rows: copies of results/full under other problems' names."""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from odearena.results.measurement import Measurement
from odearena.results.store import Run, read_curves

ROWS = 5000


def grown(source: Run, rows: list[Measurement], folder: Path) -> None:
    run = Run.create(folder, source.about | {"planned": ROWS, "problems": {}}, overwrite=False)
    copies = ((copy, each) for copy in count() for each in rows)
    for order, (copy, each) in enumerate(islice(copies, ROWS)):
        old, key = each.identity["problem"], f"{copy}-{each.identity['key']}"
        name = f"copy{copy}-{old}"
        run.about["problems"][name] = source.about["problems"][old]
        run.write(
            replace(each, order=order, identity=each.identity | {"problem": name, "key": key})
        )
    drawn = {old: read_curves(file) for old, file in source.curve_files().items() if file.exists()}
    for copy in range(ROWS // len(rows)):
        for old, curves in drawn.items():
            if (name := f"copy{copy}-{old}") in run.about["problems"]:
                renamed = [
                    each | {"fits": {f"{copy}-{key}": fit for key, fit in each["fits"].items()}}
                    for each in curves["experiments"]
                ]
                run.add_curves(curves | {"problem": name, "experiments": renamed})
    run.note(copied=True)


if __name__ == "__main__":
    full = Run.load(Path("results", "full"))
    whole = list(full.measurements.values())
    few = [
        each
        for each in whole
        if each.question[3:] == ("cpu", "float64", 1e-6, 1)
        and each.question.problem == "pvtol"
        and each.question.backend in ("diffrax-tsit5", "jax-odeint", "scipy-fd", "torchode-tsit5")
    ]
    for label, rows in {"like the full profile": whole, "of many small problems": few}.items():
        with tempfile.TemporaryDirectory() as scratch:
            grown(full, rows, Path(scratch))
            began, command = time.monotonic(), [sys.executable, "-m", "odearena", "report", scratch]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(f"{ROWS} rows {label}: {time.monotonic() - began:.1f} s", flush=True)
