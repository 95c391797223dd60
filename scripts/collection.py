"""`odearena check` on each problem of the PEtab benchmark collection. It fails on a missed target.

A log-likelihood is set against AMICI's published one. Where there is none, or it disagrees,
libRoadRunner solves the problem, and must be installed. The table shows both differences.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import yaml

QUICK_S = 60
LEAST_QUICK = 30
LEAST_CONFIRMED = 33
MOST_S = 600
MOST_GB = 4
# AMICI's tests allow this much. Its values, and libRoadRunner's, are from looser solves than ours.
ABSOLUTE = 2e-3
RELATIVE = 1e-6


def checked(file: Path) -> dict[str, Any]:
    """Runs the command with an empty cache. Its memory is that of all its processes together."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as printed:
        command = [sys.executable, "-m", "odearena", "check", str(file), "--json"]
        variables = os.environ | {"ODEARENA_CACHE": cache}
        began = time.monotonic()
        process = psutil.Popen(command, env=variables, stdout=printed, stderr=subprocess.DEVNULL)
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.05)
        cost = {"seconds": time.monotonic() - began, "GB": peak / 1e9}
        printed.seek(0)
        if process.returncode:
            return cost
        found = json.load(printed)
        return cost | {"llh": found["llh"], "gradient floor": found["gradient_floor"]}


def compared(llh: float, file: Path, published: float | None) -> dict[str, Any]:
    """How far the log-likelihood is from those of others, and whether one of them agrees."""
    allowed = ABSOLUTE + RELATIVE * abs(llh)
    from_amici = math.nan if published is None else abs(llh - published)
    if from_amici <= allowed:
        return {"from AMICI": from_amici, "from libRoadRunner": math.nan, "agrees": True}
    from direct.with_roadrunner import log_likelihood

    apart = abs(llh - log_likelihood(file))
    return {"from AMICI": from_amici, "from libRoadRunner": apart, "agrees": apart <= allowed}


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the collection's folder Benchmark-Models")
    parser.add_argument("amici", type=Path, help="AMICI's file benchmark_models.yaml")
    args = parser.parse_args()
    published = yaml.safe_load(args.amici.read_text())
    rows = []
    for file in sorted(args.folder.glob("*/*.yaml")):
        name = file.parent.name
        if file.stem not in (name, "problem"):
            continue
        row = {"problem": name, **checked(file)}
        if "llh" in row:
            row |= compared(row["llh"], file, published.get(name, {}).get("llh"))
        print(row, file=sys.stderr)
        rows.append(row)

    table = pd.DataFrame(rows)
    print(table.to_markdown(index=False, floatfmt=("", ".1f", ".2f", ".10g", ".0e", ".0e", ".0e")))
    confirmed = table.dropna(subset="llh")
    targets = {
        f"{LEAST_CONFIRMED} confirmed": len(confirmed) >= LEAST_CONFIRMED,
        f"{LEAST_QUICK} within {QUICK_S} s": (confirmed["seconds"] <= QUICK_S).sum() >= LEAST_QUICK,
        f"each within {MOST_S} s": (confirmed["seconds"] <= MOST_S).all(),
        f"each within {MOST_GB} GB": (confirmed["GB"] <= MOST_GB).all(),
        "each log-likelihood agrees": confirmed["agrees"].all(),
    }
    missed = [target for target, is_met in targets.items() if not is_met]
    return f"These targets are missed: {', '.join(missed)}" if missed else None


if __name__ == "__main__":
    sys.exit(main())
