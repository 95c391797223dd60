"""What `track`, `history` and `bisect` find in repositories whose changes were planted.

Arguments name the trials to make: history, bisect or page; by default, all. Every second commit
of the history, and every second bisection, has a busy process beside it.
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from gate_trials import BACKEND, NAMES, answer, busy, commit
from playwright.sync_api import sync_playwright

from odearena.gate.history.reading import read_history
from odearena.gate.rules import Rules
from odearena.stats.noise import RatioEstimate
from odearena.store.measurement import RowKey
from odearena.store.record import Commit, Purpose, Reading, Record, RecordedRow, add_record

WHAT = ("pendulum", "-b", "bench.py", "--measure", "gradient", "--device", "cpu")
STEP_AT, WRONG_AT, CREEP = 5, 9, range(12, 17)


def history_trial(folder: Path) -> None:
    repository, store, began = folder / "tracked", folder / "history", time.monotonic()
    for k in range(20):
        slowdown = 1.04 ** sum(k >= each for each in CREEP)
        odeint = f"planted(odeint, {slowdown=})"
        other = f"planted(differences, {1.2 if k >= STEP_AT else 1}, {1e-4 * (k >= WRONG_AT)})"
        commit(repository, {"bench.py": BACKEND.format(f"{odeint}, {other}")}, f"commit {k}")
        with busy(k % 2 == 1):
            out = str(folder / f"job-{k}")
            answer(repository, "track", str(store), *WHAT, "--time-budget", "40", "--out", out)
    history = read_history(store, Rules())
    print(
        f"history: 20 commits in {time.monotonic() - began:.0f} s, with "
        f"{len([*store.glob('records/*')])} records. Planted: scipy-fd 20% slower at {STEP_AT} and "
        f"wrong at {WRONG_AT}; jax-odeint 4% slower at each of {CREEP[0]} to {CREEP[-1]}. Found:"
    )
    for step in history.steps:
        where = f"{step.since + 1} to {step.at}" if step.is_creep else step.at
        found = f"{step.finding.check} {step.verdict} {step.finding.change}"
        print(f"  {step.row_key.backend} at {where}: {found}")


def bisect_trials(folder: Path) -> None:
    """The commit that does not build is mostly the one that the search tries first."""
    rng, found, skipped, began = random.Random(0), 0, 0, time.monotonic()
    for trial, planted in enumerate(rng.sample(range(1, 17), 10)):
        repository = folder / f"bisected-{trial}"
        victim = "odeint" if trial < 2 else "differences"  # which is noisier, and compiles nothing
        # Right before the planted commit, it would make the answer two commits.
        broken = 8 if planted not in (8, 9) else 4
        for k in range(17):
            backends = f"planted({victim}, {1.25 if k >= planted else 1})"
            files = {"bench.py": BACKEND.format(backends), "build.py": f"assert {k} != {broken}"}
            commit(repository, files, f"commit {k}")
        with busy(trial % 2 == 1):
            flags = "--install", "python build.py", "--out", str(folder / f"bisect-{trial}")
            result = answer(repository, "bisect", "HEAD~16", "HEAD", *WHAT, *flags)
        named = [x["subject"] for each in result["first_bad"] for x in each["commits"]]
        found += named == [f"commit {planted}"]
        skipped += len(result["skipped"])
        print(f"  {NAMES[victim]}, planted at {planted}: {named}", flush=True)
    each = (time.monotonic() - began) / 10
    print(f"bisect: found {found} of 10, in {each:.0f} s each; skipped {skipped} commits")


def simulate(store: Path, commits: int, rows: int) -> None:
    """Every tenth row is 20% slower from the middle on. The noise is that of real rounds."""
    rng = np.random.default_rng(0)
    values = {"warm": 1e-3, "cold": 1.0, "gradient_error": 1e-7, "loss_error": 1e-8, "steps": 40.0}
    reading = Reading("ok", values | {"call_memory": 1.0, "peak_memory": 300.0})
    keys = [
        RowKey(f"problem-{k // 5}", f"backend-{k % 5}", "gradient", "cpu", "float64", 1e-6, 1)
        for k in range(rows)
    ]

    def record(purpose: Purpose, base: int, head: int) -> Record:
        def row(number: int) -> RecordedRow:
            rise = np.log(1.2) * (number % 10 == 0 and base < commits // 2 <= head)
            warm = RatioEstimate(rng.normal(rise, 0.015), 0.025, 8)
            cold = RatioEstimate(rng.normal(0, 0.06), 0.09, 8)
            return RecordedRow(reading, reading, {"warm": warm, "cold": cold}, {}, [])

        old, new = (
            Commit(f"{k:010x}" * 4, f"commit {k}", 1_750_000_000 + 40_000 * k, k + 1, {})
            for k in (base, head)
        )
        found = {key: row(number) for number, key in enumerate(keys)}
        now, own = datetime.now(UTC).isoformat(), [(new.id, new.subject)]
        return Record(purpose, now, "a processor", 1e-4, old, new, own, head - base, found)

    for k in range(1, commits):
        add_record(store, record("chain", k - 1, k))
        if k % 10 == 0:
            add_record(store, record("release", 0, k))


def page_trial(folder: Path) -> None:
    simulate(store := folder / "simulated", 1000, 50)
    began, page_file = time.monotonic(), folder / "page" / "history.html"
    command = [sys.executable, "-m", "odearena", "history", str(store), "--out", page_file.parent]
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    made_in, times = time.monotonic() - began, []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for trial in range(6):
            page = browser.new_context().new_page()
            with busy(trial % 2 == 1):
                began = time.monotonic()
                page.goto(page_file.as_uri())
                page.wait_for_selector(".plot polyline", state="attached")
                times.append(time.monotonic() - began)
            steps = page.locator("#steps tbody tr").count()
            page.close()
    size = np.mean([each.stat().st_size for each in store.glob("records/*")]) / 1e3
    print(
        f"page: 1,000 commits of 50 rows, {size:.0f} kB a record. Made in {made_in:.0f} s, "
        f"{page_file.stat().st_size / 1e6:.1f} MB, {steps} steps for 5 planted; its first curve "
        f"is drawn after {min(times):.2f} to {max(times):.2f} s"
    )


TRIALS = {"history": history_trial, "bisect": bisect_trials, "page": page_trial}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or TRIALS:
            TRIALS[name](Path(scratch))
            sys.stdout.flush()
