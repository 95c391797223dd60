"""A small library in a git repository, and sides whose times are scripted."""

import subprocess

from support import ROOT

from odearena.store.measurement import Outcome, RowKey
from odearena.store.run import Run

LIBRARY = "__version__ = {!r}\nERROR = {}\n"
BENCH = """
import os
import numpy as np
from odearena import Backend, Solver

def make(name, fails=False):
    def build(model, experiment, settings):
        import decay
        t = experiment.times[:, None]

        def loss_and_gradient(p, readings, weights):
            assert not fails
            with open(os.environ["CALLS"], "a") as calls:
                calls.write(decay.__version__)
            y = 2 * np.exp(-p[0] * t)
            slope = np.sum(-2 * weights * (y - readings) * t * y) * (1 + decay.ERROR)
            return np.sum(weights * (y - readings) ** 2), np.array([slope])

        return Solver(outputs=None, loss_and_gradient=loss_and_gradient)
    return Backend(name=name, build=build)

BACKENDS = [{}]
"""
ONCE = ["--measure", "gradient", "--time-budget", "0.1", "--threshold", "off", "--json"]


def git(folder, *words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    line = ["git", *who, "-c", "protocol.file.allow=always", *map(str, words)]
    return subprocess.run(line, cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder, files, subject="A version"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for words in (["init"], ["add", "."], ["commit", "--allow-empty", "-m", subject]):
        git(folder, *words)
    return git(folder, "rev-parse", "HEAD").strip()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Scripted:
    """A side whose rows take the times that it is given, in turn."""

    can_reuse = True

    def __init__(self, folder, times):
        stored = Run.load(ROOT / "tests" / "stored" / "format-1" / "run")
        self.run = Run(folder, stored.about | {"regress": {"id": "pair"}})
        self.run.write_summaries = lambda **_: None
        self.times, self.waiting = times, None
        self.row_keys = {
            RowKey("p", name, "solve", "cpu", "float64", 1e-6, 1): {} for name in times
        }

    def begin(self, rows, *, with_costs, is_cold):
        self.rows = rows

    def settle(self):
        for row in self.rows:
            times = self.times[row.backend]
            times.append(times.pop(0))
            identity = row._asdict() | {"key": row.backend}
            self.run.add(identity, Outcome("ok", samples=[times[-1]] * 40))
