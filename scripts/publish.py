"""Makes results/ again: the full run and the study of networks. It can be resumed."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from odearena.store.folder import remove
from odearena.store.run import Run

RESULTS = Path("results")
WORK = RESULTS / "local" / "publish"
RIVALS = "pinn-pendulum -b pinn-jax -b scipy-lsoda-fd"
STUDIES = ("ensemble", "calibration", "robustness")


def odearena(words: str) -> None:
    command = [sys.executable, "-m", "odearena", *words.split()]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def publish_run() -> None:
    """Small enough for git, and without this machine's paths: no logs, and times to four digits."""
    odearena(f"run --profile full --out {WORK}/full --resume")
    remove(folder := RESULTS / "full")
    left_out = shutil.ignore_patterns("logs", "stale", "figures")
    run = Run.load(shutil.copytree(WORK / "full", folder, ignore=left_out))
    imported = run.about["imported"].items()
    run.note(imported={name: each | {"path": Path(each["path"]).name} for name, each in imported})
    for measurement in run.measurements.values():
        for outcome in measurement.outcomes:
            outcome.samples = [float(f"{sample:.4g}") for sample in outcome.samples]
        run.write(measurement)
    run.write_summaries()
    odearena(f"report {folder} --all-figures")
    (folder / "benchmark.json").unlink()  # it repeats the measurements, and is the largest file


def publish_studies() -> None:
    """With one report for the three, and without what only `--resume` needs."""
    for kind in STUDIES:
        odearena(f"study {kind} {RIVALS} --out {WORK}/networks/{kind} --resume")
    remove(folder := RESULTS / "networks")
    left_out = shutil.ignore_patterns("logs", "tasks.jsonl", "figures", "report.*")
    shutil.copytree(WORK / "networks", folder, ignore=left_out)
    odearena(f"report {' '.join(f'{folder}/{kind}' for kind in STUDIES)} --out {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("full", "networks"))
    only = parser.parse_args().only
    if only != "networks":
        publish_run()
    if only != "full":
        publish_studies()
    remove(WORK / (only or ""))  # or the next call would find nothing left to measure
