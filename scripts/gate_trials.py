"""How often the gate cries wolf, and what it catches. Each trial is a real `odearena regress`.

The trials are on a new git repository, whose backend file wraps two built-in backends. Every second
trial has a busy process beside it. Arguments name the kinds of trial to make; by default, all.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from odearena.gate.values import by_row_key
from odearena.stats.noise import log_ratio
from odearena.store.run import Run

BACKEND = """
from dataclasses import replace
from time import perf_counter

from odearena.backends import jax_odeint, scipy_fd


def planted(backend, slowdown=1.0, wrong_by=0.0, fails=False):
    def build(*args):
        solver = backend.build(*args)

        def loss_and_gradient(*args):
            began = perf_counter()
            loss, gradient = solver.loss_and_gradient(*args)
            until = began + slowdown * (perf_counter() - began)
            while perf_counter() < until:
                pass
            assert not fails
            return loss, gradient * (1 + wrong_by)

        return replace(solver, loss_and_gradient=loss_and_gradient)

    return replace(backend, build=build)


odeint, differences = jax_odeint.BACKENDS[0], scipy_fd.BACKENDS[0]
BACKENDS = [{}]
"""
NAMES = {"odeint": "jax-odeint", "differences": "scipy-fd"}
# The number of trials, what is planted, the check that must find it, and the time budget.
KINDS = {
    "same": (20, "", "", 60),
    "slower-15%": (10, "slowdown=1.15", "warm", 60),
    "slower-40%": (10, "slowdown=1.4", "warm", 20),
    "wrong-0.1%": (4, "wrong_by=1e-3", "gradient_error", 1),
    "fails": (4, "fails=True", "status", 1),
    "gone": (4, None, "status", 1),
}
LIBRARY = """
def solve(rate, y, times, *args):
    states = [y]
    for t, end in zip(times[:-1], times[1:]):
        h = (end - t) / 4
        for k in range(4):
            slopes = [rate(t + k * h, y, *args)]
            for share in (0.5, 0.5, 1):
                slopes.append(rate(t + (k + share) * h, y + share * h * slopes[-1], *args))
            y = y + h * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]) / 6
            {}
        states.append(y)
    return states
"""
LIBRARY_BENCH = """
import numpy as np

from odearena import Backend, Solver


def build(model, experiment, settings):
    import tinyode

    f, ts, us = model.functions("numpy"), experiment.times, experiment.inputs

    def outputs(p):
        ys = np.array(tinyode.solve(f.rate, f.initial(ts[0], us[0], p), ts, us[0], p))
        return f.outputs(ts, ys, us, p)[experiment.rows]

    return Solver(outputs=outputs, loss_and_gradient=None)


BACKENDS = [Backend(name="tinyode", requires=("tinyode",), build=build)]
"""
PROJECT = '[project]\nname = "tinyode"\nversion = "1.0"\n'


def commit(repository: Path, files: dict[str, str], subject: str = "A version") -> None:
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    who = ["-c", "user.name=odearena", "-c", "user.email=odearena@example.invalid"]
    for words in (["init"], ["add", "."], [*who, "commit", "--allow-empty", "-m", subject]):
        subprocess.run(["git", *words], cwd=repository, check=True, capture_output=True)


@contextmanager
def busy(wanted: bool) -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"]) if wanted else None
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


def gate(repository: Path, out: Path, *flags: str) -> dict[str, Any]:
    words = ["pendulum", "-b", "bench.py", "--base", "HEAD~1", "--head", "HEAD", "--device", "cpu"]
    return answer(repository, "regress", *words, "--out", str(out), *flags)


def answer(repository: Path, *words: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "odearena", *words, "--json"]
    done = subprocess.run(command, cwd=repository, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1) or not done.stdout:
        raise SystemExit(done.stderr)
    return dict(json.loads(done.stdout))


def regressed(verdict: dict[str, Any]) -> set[tuple[str, str]]:
    return {
        (row["backend"], name)
        for row in verdict["rows"]
        for name, check in row["checks"].items()
        if check["verdict"] == "regressed" and check["gated"]
    }


def planted_trials(kind: str, folder: Path) -> None:
    count, fault, check, budget = KINDS[kind]
    caught = false_alarms = doubts = rows = 0
    names = list(NAMES) if check else ["differences"]  # the noisier of the two
    began = time.monotonic()
    for trial in range(count):
        victim = list(NAMES)[trial // 2 % 2]
        faults = [(name, fault if name == victim else "") for name in names]
        repository, base = folder / "repository", ", ".join(f"planted({x})" for x in names)
        commit(repository, {"bench.py": BACKEND.format(base)})
        head = ", ".join(f"planted({name}, {what})" for name, what in faults if what is not None)
        commit(repository, {"bench.py": BACKEND.format(head)})
        with busy(trial % 2 == 1):
            flags = "--measure", "gradient", "--time-budget", str(budget)
            verdict = gate(repository, folder / f"{kind}-{trial}", *flags)
        found = regressed(verdict)
        caught += (NAMES[victim], check) in found and not verdict["passed"]
        false_alarms += any(not check or backend != NAMES[victim] for backend, _ in found)
        doubts += verdict["counts"].get("inconclusive", 0)
        rows += len(verdict["rows"])
    outcome = f"caught {caught}, " * bool(check) + f"false alarms {false_alarms}"
    each = (time.monotonic() - began) / count
    print(f"{kind}: {count} trials of {each:.0f} s, {outcome}; inconclusive {doubts} of {rows}")


def library_trial(folder: Path) -> None:
    repository = folder / "tinyode"
    files = {"pyproject.toml": PROJECT, "bench.py": LIBRARY_BENCH}
    commit(repository, files | {"tinyode/__init__.py": LIBRARY.format("")})
    commit(repository, {"tinyode/__init__.py": LIBRARY.format("assert (abs(y) < 1e300).all()")})
    verdict = gate(
        repository, folder / "library", "--measure", "solve", "--install", "pip install ."
    )
    warm = verdict["rows"][0]["checks"]["warm"]
    print(f"library: {warm['verdict']}, ratio {warm['ratio']:.2f}; warnings {verdict['warnings']}")


def print_noise(folder: Path) -> None:
    """The spreads of log(ratio) that odearena/stats/noise.py takes for its priors."""
    warm, cold = [], []
    levels: dict[object, list[tuple[float, float]]] = {}
    for out in folder.glob("same-*"):
        base, head = (by_row_key(Run.load(out / side)) for side in ("base", "head"))
        for row in base:
            for old, new in zip(base[row].outcomes, head[row].outcomes, strict=True):
                warm.append(log_ratio(old.samples, new.samples))
                if old.first_call_s and new.first_call_s:
                    cold.append(log_ratio([old.first_call_s], [new.first_call_s]))
            if int(out.name.split("-")[1]) % 2 == 0:
                logs = np.log([np.median(each.samples) for each in base[row].outcomes])
                levels.setdefault(row, []).append((logs.mean(), logs.var(ddof=1) / len(logs)))
    excess = [
        np.var(np.array(x)[:, 0], ddof=1) - np.mean(np.array(x)[:, 1]) for x in levels.values()
    ]
    print(
        f"noise in {len(warm)} pairs: in turns {np.std(warm):.3f}, in one go {np.std(cold):.3f}; "
        f"between runs {np.sqrt(2 * max(np.mean(excess), 0)):.3f}"
    )


def main(kinds: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for kind in kinds:
            if kind == "library":
                library_trial(Path(scratch))
            else:
                planted_trials(kind, Path(scratch))
            if kind == "same":
                print_noise(Path(scratch))
            sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1:] or [*KINDS, "library"])
