"""Measures how much a warm time differs between fresh processes: the least noise of a ranking."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", default="8")
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        options = ["--measure", "solve,gradient", "--repeats", repeats, "--out", folder]
        options += ["--threads", "all", "--time-budget", "0"]  # as the rows of older runs had it
        command = [sys.executable, "-m", "odearena", "run", "pendulum", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        table = pd.read_csv(Path(folder, "results.csv"))
    print(table[["backend", "measure", "median_s", "process_spread"]].to_markdown(index=False))
    pooled = np.sqrt((table["process_spread"] ** 2).mean())
    print(f"\nPooled standard deviation of log(median time): {pooled:.3f}")


if __name__ == "__main__":
    main()
