"""How soon a race answers, and how good its choice is. Each trial is a real `odearena run`.

The references are solved beforehand, and every second race has a busy process beside it. With
--sweep, each choice is also timed in turns with the five best of `-b all --sweep`. A run whose
folder is in --out already is only counted.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from equal_error import Workload, ratios_to, times_in_turns
from gate_trials import busy

from odearena import Backend
from odearena.catalog.backends import builtin_backends
from odearena.execution.cores import hold, idlest_core
from odearena.executors.executor import LocalExecutor
from odearena.measures.task import references_for
from odearena.programs import runtime
from odearena.report.evidence import gathered
from odearena.report.recommendation import Recommendation
from odearena.report.rivals import rivals_in
from odearena.runner.options import RunOptions
from odearena.runner.plan import Plan
from odearena.store.folder import safe_name
from odearena.store.run import Run

MOST_SECONDS = 120
MOST_LINES = 40
WITHIN = 1.1
RIVALS = 5
# A call that follows another library's has cold caches. In short turns, that has set a call 17%
# behind its own twin.
TURN_S = 0.1
SWEEP = ("-ball", "--sweep", "--threads=1", "--time-budget=0", "--budget=30")
# The workers must get the environment that the command would have had.
ENVIRONMENT = dict(os.environ)


def run(problem: str, folder: Path, *flags: str, is_busy: bool = False) -> dict[str, float]:
    """The seconds that the command took, and the lines that it printed."""
    if not (stored := folder / "trial.json").exists():
        references_for(Plan([problem], [], RunOptions.of()).tasks(LocalExecutor()))
        words = ["run", problem, *flags, f"--out={folder}", "--overwrite"]
        with busy(is_busy):
            began = time.monotonic()
            printed = subprocess.check_output(
                [sys.executable, "-m", "odearena", *words],
                stderr=subprocess.STDOUT,
                text=True,
                env=ENVIRONMENT,
            )
            seconds = time.monotonic() - began
        (folder / "printed.txt").write_text(printed)
        stored.write_text(json.dumps({"seconds": seconds, "lines": len(printed.splitlines())}))
    return dict(json.loads(stored.read_text()))


def recommendation_on_one_core(folder: Path) -> Recommendation:
    return next(rivals_in(gathered([Run.load(folder)]))).recommendation


def over_the_best(problem: str, race: Path, sweep: Path) -> tuple[str, float, float]:
    """The sweep's best, and the choice's time over that one's: with compiling, and when warm."""
    recommendation = recommendation_on_one_core(race)
    rows = [recommendation.rows[0], *recommendation_on_one_core(sweep).rows[:RIVALS]]
    workload = Workload(problem)
    calls = []
    for row in rows:
        backend = builtin_backends()[row["backend"]].load()
        assert isinstance(backend, Backend)
        calls.append(workload.call(workload.build(backend, row["tol"], sweep=False)))
        calls[-1]()
    warm = rows[0]["median_s"] * ratios_to(times_in_turns(calls, 6.0, 10, TURN_S), 0)
    # A first call is one noisy sample, so the choice's own stands for its backend on both sides.
    building_s = {row["backend"]: row["building_s"] for row in reversed(rows)}
    totals = [building_s[row["backend"]] for row in rows] + recommendation.calls * warm
    best = 1 + int(totals[1:].argmin())
    return rows[best]["backend"], totals[0] / totals[best], warm[0] / warm[1:].min()


def main(problems: list[str], out: Path, *, with_sweeps: bool) -> bool:
    folders = [out / safe_name(Path(problem).stem) for problem in problems]
    prompt = 0
    for number, (problem, folder) in enumerate(zip(problems, folders, strict=True)):
        trial = run(problem, folder / "race", is_busy=number % 2 == 1)
        prompt += trial["seconds"] <= MOST_SECONDS and trial["lines"] <= MOST_LINES
        choice = recommendation_on_one_core(folder / "race").choice
        name = choice["backend"] if choice else "nothing"
        print(
            f"{folder.name}: {trial['seconds']:.0f} s, {trial['lines']} lines, {name}", flush=True
        )
    print(f"{prompt} of {len(problems)} answer within {MOST_SECONDS} s and {MOST_LINES} lines.")
    if not with_sweeps:
        return prompt == len(problems)

    for problem, folder in zip(problems, folders, strict=True):
        run(problem, folder / "sweep", *SWEEP)
    hold({idlest_core()})
    os.environ.update(runtime.environment("jax", "cpu", stock=False))
    near = 0
    for problem, folder in zip(problems, folders, strict=True):
        best, total, warm = over_the_best(problem, folder / "race", folder / "sweep")
        near += total <= WITHIN
        print(f"{folder.name}: {total:.2f} of {best}'s time, and {warm:.2f} of the least warm time")
    print(f"{near} of {len(problems)} choices are within 10% of the sweep's best.")
    return prompt == len(problems) and near >= 0.9 * len(problems)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", metavar="PROBLEM")
    parser.add_argument("--sweep", action="store_true", help="takes 5 to 17 minutes a problem")
    parser.add_argument("--out", type=Path, default=Path("results/local/race-trials"))
    args = parser.parse_args()
    raise SystemExit(not main(args.problems, args.out, with_sweeps=args.sweep))
