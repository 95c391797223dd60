"""How studies spread: the gain from a second worker, and the cost of many small tasks."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from odearena.base.hardware import own_cores
from odearena.execution.cores import hold

LINE = """
[parameters]
k = { guess = 1, truth = 2 }
[states]
y = { initial = 0, rate = "k" }
[observe]
y = "y"
[simulate]
times = { from = 0, to = 1, count = 20 }
noise = 0.1
"""
LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


def study(folder: Path, *words: str) -> tuple[float, float]:
    """Its seconds from start to end, and the peak megabytes of the driver alone."""
    command = [sys.executable, "-m", "odearena", "study", "calibration", *words]
    began, peak = time.monotonic(), 0
    driver = psutil.Popen(
        [*command, "-b", "scipy-lsoda-fd", "--out", "out", "--overwrite"],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while driver.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, driver.memory_info().rss)
        time.sleep(0.05)
    if driver.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.monotonic() - began, peak / 1e6


def start_dask(stack: ExitStack, folder: Path, *words: str) -> int:
    command = [sys.executable, "-m", "dask", *words, *LOOPBACK]
    process = stack.enter_context(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)
    return process.pid


def speed_up(folder: Path) -> None:
    """Whole commands, on a scheduler with one worker and then two, each held to its own core."""
    seconds = []
    with ExitStack() as stack:
        start_dask(stack, folder, "scheduler", "--port=0", "--scheduler-file=at.json")
        time.sleep(5)
        address = json.loads((folder / "at.json").read_text())["address"]
        for core in own_cores()[:2]:
            worker = start_dask(stack, folder, "worker", address, "--nthreads=1", "--no-nanny")
            hold({core}, worker)
            time.sleep(5)
            seconds.append(study(folder, "pinn-pendulum", "--scheduler", address)[0])
    print(f"one worker {seconds[0]:.1f} s, two {seconds[1]:.1f} s: {seconds[0] / seconds[1]:.2f}×")


def many_tasks(folder: Path) -> None:
    (folder / "line.toml").write_text(LINE)
    for flags in ([], ["--workers=2"]):
        for count in (1000, 10_000):
            seconds, megabytes = study(folder, "line.toml", f"--datasets={count}", *flags)
            each = f"{1000 * seconds / count:.1f} ms a task, driver {megabytes:.0f} MB"
            print(f"{count} tasks, {' '.join(flags) or 'one process'}: {each}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("workers", "tasks"))
    with tempfile.TemporaryDirectory() as scratch:
        (speed_up if parser.parse_args().what == "workers" else many_tasks)(Path(scratch))
