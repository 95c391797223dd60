"""What the gate sees at its defaults. Each trial is a real `odearena regress` of all 16 rows.

`same` changes nothing. `slower` makes one row 20% slower, and another one in each trial. Every
second trial has a busy process beside it. A trial whose folder is in --out already is only counted.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from gate_trials import answer, busy, commit

from odearena.gate.values import by_row_key
from odearena.stats.noise import log_ratio
from odearena.store.run import Run

# The core backends. Each call of one of them, on a model with that many states, is drawn out.
BACKENDS = """
from dataclasses import replace
from time import perf_counter

from odearena.backends import diffrax_solvers, jax_odeint, scipy_fd, torchdiffeq_solvers

NAME, STATES, FUNCTION, SLOWDOWN = {!r}


def slowed(backend):
    def build(model, experiment, settings):
        solver = backend.build(model, experiment, settings)
        function = getattr(solver, FUNCTION)

        def drawn_out(*args):
            began = perf_counter()
            result = function(*args)
            until = began + SLOWDOWN * (perf_counter() - began)
            while perf_counter() < until:
                pass
            return result

        return replace(solver, **{{FUNCTION: drawn_out}}) if len(model.states) == STATES else solver

    return replace(backend, build=build) if backend.name == NAME else backend


CORE = ("diffrax-tsit5", "jax-odeint", "scipy-fd", "torchdiffeq-adjoint")
FILES = (diffrax_solvers, jax_odeint, scipy_fd, torchdiffeq_solvers)
BACKENDS = [slowed(each) for file in FILES for each in file.BACKENDS if each.name in CORE]
"""
VICTIMS = (
    ("pendulum", "torchdiffeq-adjoint", "gradient"),
    ("pendulum", "diffrax-tsit5", "gradient"),
    ("pvtol", "jax-odeint", "solve"),
    ("pendulum", "scipy-fd", "gradient"),
    ("pvtol", "torchdiffeq-adjoint", "solve"),
)
STATES = {"pendulum": 2, "pvtol": 6}
FUNCTIONS = {"gradient": "loss_and_gradient", "solve": "outputs"}
SLOWDOWN = 1.2


def trial(folder: Path, number: int, victim: tuple[str, str, str] | None) -> dict[str, Any]:
    """The gate's verdict, with the `seconds` that the command took."""
    if not (stored := folder / "verdict.json").exists():
        with tempfile.TemporaryDirectory() as scratch:
            repository = Path(scratch)
            for slowdown in (1.0, SLOWDOWN):
                files = {}
                if victim:
                    problem, backend, measure = victim
                    planted = (backend, STATES[problem], FUNCTIONS[measure], slowdown)
                    files["core.py"] = BACKENDS.format(planted)
                commit(repository, files)
            words = ["--base=HEAD~1", "--head=HEAD", f"--out={folder}", "--overwrite"]
            with busy(number % 2 == 1):
                began = time.monotonic()
                verdict = answer(repository, "regress", *words, *(["-bcore.py"] if victim else []))
                stored.write_text(json.dumps(verdict | {"seconds": time.monotonic() - began}))
    return dict(json.loads(stored.read_text()))


def rows_with(verdict: dict[str, Any], check: str | None, found: str) -> set[tuple[str, ...]]:
    """The rows in which that check, or any, has that verdict."""
    return {
        (row["problem"], row["backend"], row["measure"])
        for row in verdict["rows"]
        for name, finding in row["checks"].items()
        if check in (None, name) and finding["verdict"] == found and finding["gated"]
    }


def print_noise(folders: list[Path]) -> None:
    """The spreads of log(ratio) in a pair of processes, from which the gate has its priors."""
    logs: dict[str, list[float]] = {"many rounds": [], "up to three": [], "first calls": []}
    for folder in folders:
        base, head = (by_row_key(Run.load(folder / side)) for side in ("base", "head"))
        for row_key, row in base.items():
            for old, new in zip(row.outcomes, head[row_key].outcomes, strict=True):
                kind = "many rounds" if len(old.samples) > 3 else "up to three"
                logs[kind].append(log_ratio(old.samples, new.samples))
                if old.first_call_s and new.first_call_s:
                    logs["first calls"].append(np.log(new.first_call_s / old.first_call_s))
    for kind, values in logs.items():
        spread = np.sqrt(np.mean(np.square(values)))
        print(f"The noise of {kind} is {spread:.3f}, in {len(values)} pairs.")


def main(kind: str, runs: int, out: Path) -> bool:
    folders = [out.absolute() / f"{kind}-{number}" for number in range(runs)]
    good = 0
    for number, folder in enumerate(folders):
        victim = VICTIMS[number % len(VICTIMS)] if kind == "slower" else None
        verdict = trial(folder, number, victim)
        regressed = rows_with(verdict, None, "regressed")
        untimed = sum("warm" not in row["checks"] for row in verdict["rows"])
        unresolved = untimed + len(rows_with(verdict, "warm", "inconclusive"))
        could_miss = verdict["could_miss"]["warm"] - 1
        print(
            f"{number}: {verdict['seconds']:.0f} s, {unresolved} warm times unresolved, "
            f"{could_miss:.0%} could be missed, regressed: {sorted(regressed)}",
            flush=True,
        )
        if victim:
            good += regressed == {victim}
        else:
            is_resolved = not unresolved and could_miss <= 0.2 and verdict["seconds"] <= 300
            good += is_resolved and not regressed
    if kind == "same":
        print_noise(folders)
    print(f"{good} of {runs} trials are as they should be.")
    return good == runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("same", "slower"))
    parser.add_argument("--runs", type=int, help="10 of same, and 5 of slower")
    parser.add_argument("--out", type=Path, default=Path("results/local/default-gate-trials"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    raise SystemExit(not main(args.kind, args.runs or (10 if args.kind == "same" else 5), args.out))
