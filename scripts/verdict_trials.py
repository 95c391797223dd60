"""How often a run's verdicts are right. Each trial is a real `odearena run`, with an empty cache.

`twins` runs a backend, its twin and a copy that is 25% slower. `default` makes the default run, and
counts the answers that decide and the verdicts that contradict each other. Every second trial has a
busy process beside it. A trial whose folder is in --out already is only counted.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path

import numpy as np
from gate_trials import BACKEND, busy

from odearena.report.advice import Lead
from odearena.report.evidence import Row, gathered, having
from odearena.report.ranking import ratio
from odearena.report.rivals import Rivals, rivals_in
from odearena.report.tables.comparison import ranked_together
from odearena.stats.ratios import EQUAL_WITHIN, Ratio
from odearena.store.run import Run

SLOWDOWN = 1.25
COPIES = {"original": 1.0, "twin": 1.0, "slower": SLOWDOWN}


def trial(folder: Path, number: int, *words: str) -> tuple[list[Rivals], dict[str, float]]:
    """Its rows, and the seconds until its first row and until its end."""
    if not (clock := folder / "seconds.json").exists():
        command = [
            sys.executable,
            "-m",
            "odearena",
            "run",
            *words,
            f"--out={folder}",
            "--overwrite",
        ]
        with tempfile.TemporaryDirectory() as cache, busy(number % 2 == 1):
            env, began = os.environ | {"ODEARENA_CACHE": cache}, time.monotonic()
            with subprocess.Popen(
                command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            ) as process:
                rows = [time.monotonic() for line in process.stderr or () if line.startswith(b"[")]
            if process.returncode:
                raise SystemExit(f"{' '.join(command)} ended with status {process.returncode}")
            seconds = {"first": rows[0] - began, "whole": time.monotonic() - began}
        clock.write_text(json.dumps(seconds))
    return list(rivals_in(gathered([Run.load(folder)]))), json.loads(clock.read_text())


def twins(out: Path, runs: int) -> bool:
    counts: dict[str, int] = defaultdict(int)
    for number in range(runs):
        source = ("odeint", "differences")[number // 2 % 2]
        copies = (f"replace(planted({source}, {x}), name={name!r})" for name, x in COPIES.items())
        (file := out / f"{source}.py").write_text(BACKEND.format(", ".join(copies)))
        words = ("pendulum", "-b", str(file), "--measure=gradient", "--device=cpu")
        (rivals,), _ = trial(out / f"twins-{number}", number, *words)
        original, twin, slower = (having(rivals.rows, backend=name)[0] for name in COPIES)
        same = ratio(twin, original)
        found = {
            "the slower copy is separated from both": all(
                ratio(slower, each).is_slower for each in (original, twin)
            ),
            "its interval holds the true ratio": slower["ratio_low"]
            <= SLOWDOWN
            <= slower["ratio_high"],
            "the twins are separated": same.is_slower or same.inverse.is_slower,
            "the twins' interval leaves out 1": abs(same.log) > same.margin,
            "the twins are equal within 10%": same.is_equal,
        }
        for name, holds in found.items():
            counts[name] += holds
        shown = (
            f"{x[0]:.3f} ({x[1]:.3f}–{x[2]:.3f})"
            for x in (same.values, ratio(slower, original).values)
        )
        print(
            f"{number} {source}, {same.sets} sets: twin {next(shown)}, slower {next(shown)}",
            flush=True,
        )
    for name, count in counts.items():
        print(f"In {count} of {runs} runs, {name}.")
    separated, covered, confused, *_ = counts.values()
    return separated >= 0.9 * runs and covered >= 0.85 * runs and confused <= 0.05 * runs


def pairs(rivals: Rivals) -> Iterator[tuple[tuple[str, ...], Ratio]]:
    """Of every table and of the fits from cold, in both orders."""
    fields: list[tuple[list[Row], str]] = [(rivals.once.rows, rivals.once.time)]
    fields += [(having(rows, status="ok"), "median_s") for rows in ranked_together(rivals.rows)]
    for rows, which in fields:
        for one, other in permutations(rows, 2):
            names = (one["problem"], one["measure"], which, one["backend"], other["backend"])
            yield names, ratio(one, other, which)


def contradict(one: Ratio, other: Ratio) -> bool:
    is_beyond = one.is_slower and one.log - one.margin > np.log1p(EQUAL_WITHIN)
    return bool((one.is_slower and other.inverse.is_slower) or (is_beyond and other.is_equal))


def default(out: Path, runs: int) -> bool:
    leads: list[Lead] = []
    ratios, clocks = defaultdict(list), []
    for number in range(runs):
        found, seconds = trial(out / f"default-{number}", number)
        clocks.append(seconds)
        print(
            f"{number}: first row after {seconds['first']:.0f} s, all in {seconds['whole']:.0f} s",
            flush=True,
        )
        for rivals in found:
            leads += [Lead.of(field) for field in (rivals.main, rivals.once, rivals.many)]
            for names, each in pairs(rivals):
                ratios[names].append(each)
    decided = sum(each.is_decided for each in leads)
    opposed = [k for k, own in ratios.items() if any(contradict(*x) for x in permutations(own, 2))]
    for names in opposed:
        print("Two runs contradict each other on", *names)
    print(f"{decided} of {len(leads)} answers name one winner or are equal within 10%.")
    print(f"Two runs contradict each other on {len(opposed)} of {len(ratios) // 2} pairs.")
    is_quick = all(each["first"] <= 30 and each["whole"] <= 360 for each in clocks)
    return decided >= 0.8 * len(leads) and not opposed and is_quick


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("twins", "default"))
    parser.add_argument("--runs", type=int, help="20 of twins, and 5 of default")
    parser.add_argument("--out", type=Path, default=Path("results/local/verdict-trials"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    count, runs = (twins, 20) if args.kind == "twins" else (default, 5)
    raise SystemExit(not count(args.out, args.runs or runs))
