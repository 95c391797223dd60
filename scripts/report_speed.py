"""Times `odearena report` on 5,000 rows: copies of results/full under other names."""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from odearena.store.measurement import Measurement
from odearena.store.run import Run, read_curves

ROWS = 5000


def grown(source: Run, rows: list[Measurement], together: int, folder: Path) -> None:
    """That many copies share a problem, as other backends."""
    run = Run.create(folder, source.about | {"planned": ROWS, "problems": {}})
    copies = ((copy, each) for copy in count() for each in rows)
    new_keys = defaultdict(list)
    for order, (copy, each) in enumerate(islice(copies, ROWS)):
        old, key = each.identity["problem"], f"{copy}-{each.identity['key']}"
        name, backend = f"copy{copy // together}-{old}", each.identity["backend"]
        rival = backend + f"-{copy % together}" * (together > 1)
        run.about["backends"][rival] = source.about["backends"][backend]
        run.about["problems"][name] = source.about["problems"][old]
        new_keys[name, old].append((key, each.identity["key"]))
        identity = each.identity | {"problem": name, "backend": rival, "key": key}
        run.write(replace(each, order=order, identity=identity))
    drawn = {old: read_curves(file) for old, file in source.curve_files().items() if file.exists()}
    for (name, old), keys in new_keys.items():
        if curves := drawn.get(old):
            renamed = [
                each
                | {"fits": {new: each["fits"][key] for new, key in keys if key in each["fits"]}}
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
        if each.row_key[3:7] == ("cpu", "float64", 1e-6, 1)
        and each.row_key.problem == "pvtol"
        and each.row_key.backend in ("diffrax-tsit5", "jax-odeint", "scipy-fd", "torchode-tsit5")
    ]
    shapes = {
        "like the full profile": (whole, 1),
        "of many small problems": (few, 1),
        "of 500 backends": (few, 125),
    }
    for label, (rows, together) in shapes.items():
        with tempfile.TemporaryDirectory() as scratch:
            grown(full, rows, together, Path(scratch))
            began, command = time.monotonic(), [sys.executable, "-m", "odearena", "report", scratch]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(f"{ROWS} rows {label}: {time.monotonic() - began:.1f} s", flush=True)
