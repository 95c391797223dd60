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

from odearena.report.evidence import Row, gathered, having
from odearena.report.ranking import ratio
from odearena.report.recommendation import TOTAL
from odearena.report.rivals import Rivals, rivals_in
from odearena.report.tables.comparison import ranked_together
from odearena.stats.ratios import EQUAL_WITHIN, Ratio
from odearena.store.columns import DEFAULT_TARGETS
from odearena.store.run import Run

SLOWDOWN = 1.25
COPIES = {"original": 1.0, "twin": 1.0, "slower": SLOWDOWN}


def trial(folder: Path, number: int, *words: str) -> tuple[list[Rivals], dict[str, float]]:
    """Its rows, and the seconds until its first answer and until its end."""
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
            env = os.environ | {"ODEARENA_CACHE": cache, "PYTHONUNBUFFERED": "1"}
            began = time.monotonic()
            with subprocess.Popen(
                command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            ) as process:
                lines = [time.monotonic() for _ in process.stdout or ()]
            if process.returncode:
                raise SystemExit(f"{' '.join(command)} ended with status {process.returncode}")
            seconds = {"first": lines[0] - began, "whole": time.monotonic() - began}
        clock.write_text(json.dumps(seconds))
    return list(rivals_in(gathered([Run.load(folder)]))), json.loads(clock.read_text())


def twins(out: Path, runs: int) -> bool:
    counts: dict[str, int] = defaultdict(int)
    for number in range(runs):
        source = ("odeint", "differences")[number // 2 % 2]
        copies = (f"replace(planted({source}, {x}), name={name!r})" for name, x in COPIES.items())
        (file := out / f"{source}.py").write_text(BACKEND.format(", ".join(copies)))
        words = (
            "pendulum",
            "-b",
            str(file),
            "--measure=gradient",
            "--tol=1e-6",
            "--time-budget=120",
        )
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
    """Of every table and of the recommendation, in both orders."""
    fields: list[tuple[list[Row], str]] = [(rivals.recommendation.rows, TOTAL)]
    fields += [(having(rows, status="ok"), "median_s") for rows in ranked_together(rivals.rows)]
    for rows, which in fields:
        for one, other in permutations(rows, 2):
            names = (one["problem"], one["measure"], which, one["backend"], other["backend"])
            yield names, ratio(one, other, which)


def contradict(one: Ratio, other: Ratio) -> bool:
    is_beyond = one.is_slower and one.log - one.margin > np.log1p(EQUAL_WITHIN)
    return bool((one.is_slower and other.inverse.is_slower) or (is_beyond and other.is_equal))


def is_at_equal_error(rivals: Rivals) -> bool:
    """Whether odeint is ranked, and every ranked gradient reaches the target."""
    ranked = having(rivals.rows, measure="gradient", kind="solver", status="ok")
    has_odeint = bool(having(rivals.recommendation.rows, backend="jax-odeint"))
    return has_odeint and all(row["gradient_error"] <= DEFAULT_TARGETS["float64"] for row in ranked)


def default(out: Path, runs: int) -> bool:
    answers: list[Rivals] = []
    ratios = defaultdict(list)
    longest = 0.0
    for number in range(runs):
        found, seconds = trial(out / f"default-{number}", number)
        answers += found
        longest = max(longest, seconds["whole"])
        choices = ", ".join(rivals.recommendation.rows[0]["backend"] for rivals in found)
        times = f"first answer after {seconds['first']:.0f} s, all in {seconds['whole']:.0f} s"
        print(f"{number}: {times}; {choices}", flush=True)
        for rivals in found:
            for names, each in pairs(rivals):
                ratios[names].append(each)
    decided = sum(not rivals.recommendation.open for rivals in answers)
    fair = sum(map(is_at_equal_error, answers))
    opposed = [k for k, own in ratios.items() if any(contradict(*x) for x in permutations(own, 2))]
    for names in opposed:
        print("Two runs contradict each other on", *names)
    print(f"In {fair} of {len(answers)} answers, odeint is ranked and all reach the target.")
    print(f"{decided} of {len(answers)} answers name one winner or are equal within 10%.")
    print(f"Two runs contradict each other on {len(opposed)} of {len(ratios) // 2} pairs.")
    is_decided = decided >= 0.9 * len(answers)
    return fair == len(answers) and is_decided and not opposed and longest <= 300


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("twins", "default"))
    parser.add_argument("--runs", type=int, help="20 of twins, and 5 of default")
    parser.add_argument("--out", type=Path, default=Path("results/local/verdict-trials"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    count, runs = (twins, 20) if args.kind == "twins" else (default, 5)
    raise SystemExit(not count(args.out, args.runs or runs))
