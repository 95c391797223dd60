"""Makes results/ again, part by part. It resumes."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from odearena.store.contents import ARCHIVE
from odearena.store.opening import load_whole, stored_under
from odearena.store.run import Run

RESULTS = Path("results").absolute()
WORK = RESULTS / "local" / "publish"
RIVALS = "pinn-pendulum -b pinn-jax -b scipy-lsoda-fd"
STUDIES = ("ensemble", "calibration", "robustness")
# The gradients that the manual's advice rests on, each with the backends that may lead there. They
# take a fraction of the full run's time, and so can be measured again whenever a call changes.
ADVICE = {
    "small": (
        "pendulum",
        "numba heyoka-taylor diffrax-tsit5-forward diffrax-tsit5-sensitivities diffsol-tsit45 "
        "jax-odeint scipy-lsoda-fd casadi-cvodes-adams casadi-rk4-jit torchode-tsit5-compiled "
        "torchode-tsit5-fixed torchdiffeq-backprop torchdiffeq-rk4",
    ),
    "starts": ("pendulum --batch 4096", "heyoka-taylor diffrax-tsit5-forward"),
    "stiff": ("robertson fisher", "stiff"),
    "states": (
        "fisher:n=10000",
        "casadi-cvodes diffsol-bdf diffrax-kvaerno5-forward scipy-vode-fd",
    ),
    "weights": (
        "neural-ode:width=2000",
        "numba-dopri5 heyoka-taylor diffrax-tsit5 diffsol-tsit45-adjoint jax-odeint casadi-rk4 "
        "casadi-cvodes-adjoint torchode-tsit5 torchdiffeq-backprop torchdiffeq-rk4",
    ),
    "experiments": (
        "hybrid",
        "numba heyoka diffrax-tsit5 diffrax-dopri8-fixed diffsol-tsit45-adjoint jax-odeint "
        "scipy-dop853-fd casadi-rk4-jit torchode-tsit5 torchode-tsit5-fixed torchdiffeq-backprop "
        "torchdiffeq-rk4",
    ),
    "at-rest": ("equilibrium", "all"),
    "petab": ("collection", "casadi-cvodes-adjoint diffsol-bdf diffsol-bdf-adjoint"),
    "sweep": (
        "pendulum pvtol neural-ode --sweep",
        "numba cyrk-dop853 heyoka diffrax-tsit5 diffrax-tsit5-forward diffrax-tsit5-sensitivities "
        "diffsol-tsit45 diffsol-tsit45-adjoint jax-odeint casadi-cvodes-adams casadi-rk4-jit "
        "scipy-lsoda-fd scipy-dop853-fd torchdiffeq-backprop torchdiffeq-dopri8 torchode-tsit5",
    ),
    "sweep-stiff": (
        "robertson --sweep",
        "cyrk-lsoda diffsol-bdf diffrax-kvaerno5-forward casadi-cvodes scipy-lsoda-fd",
    ),
}
# Logs and what can be made again from the rest.
LEFT_OUT = shutil.ignore_patterns("logs", "stale", "tasks.jsonl", "figures", "report.*", ".*")


def remove(*paths: Path) -> None:
    for path in filter(Path.exists, paths):
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)


def odearena(words: str) -> None:
    """In WORK, so that the recorded command has no path of this machine."""
    WORK.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "odearena", *words.split()]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=WORK)


def copy_collection() -> None:
    remove(WORK / "collection")
    shutil.copytree(Path(os.environ["ODEARENA_PETAB"], "collection"), WORK / "collection")


def measure(part: str) -> None:
    if part == "full":
        odearena("run --profile full --threads 1 --out full --resume")
    elif part == "gpu":
        odearena("run --profile gpu --out gpu --resume")
    elif part == "script":
        shutil.copytree("examples", WORK / "examples", dirs_exist_ok=True)
        odearena("run --script examples/train.py --out script --resume")
    elif part == "petab":
        copy_collection()
        odearena("run collection --measure gradient --tol 1e-6 --threads 1 --out petab --resume")
    elif part == "advice":
        copy_collection()
        for name, (problems, backends) in ADVICE.items():
            chosen = " ".join(f"-b {backend}" for backend in backends.split())
            flags = "--measure gradient --threads 1 --budget 120 --time-budget 0 --resume"
            odearena(f"run {problems} {chosen} {flags} --out advice/{name}")
    else:
        for kind in STUDIES:
            odearena(f"study {kind} {RIVALS} --out networks/{kind} --resume")


def publish(measured: Path, folder: Path) -> None:
    """The old one goes only when the new one is ready."""
    with tempfile.TemporaryDirectory() as scratch:
        draft = shutil.copytree(measured, Path(scratch, folder.name), ignore=LEFT_OUT)
        for each in stored_under(draft):
            if isinstance(each, Run):
                # The profile for a GPU has a time limit, and its report names what is missing.
                shrink(each if each.about.get("cut_short") else load_whole(each.folder))
        remove(folder)
        shutil.move(draft, folder)


def shrink(run: Run) -> None:
    """Leaves out the libraries' paths, and the parameters of other people's problems."""
    imported = run.about["imported"].items()
    run.note(imported={name: each | {"path": Path(each["path"]).name} for name, each in imported})
    if is_others := "collection" in run.about:
        problems = run.about["problems"].items()
        without = {"parameters": [], "scored": [], "notes": [], "source": ""}
        run.note(problems={name: each | without for name, each in problems})
    for measurement in run.measurements.values():
        for outcome in measurement.outcomes:
            outcome.samples = [float(f"{sample:.4g}") for sample in outcome.samples]
            outcome.details.pop("code", None)  # a published run cannot be resumed
            for name in ("points", "failed_at") * is_others:
                outcome.details.pop(name, None)
        run.write(measurement)
    run.write_summaries(with_json=False)
    with zipfile.ZipFile(run.folder / ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(run.folder.glob("measurements/*.json")):
            archive.write(file, file.name)
    remove(run.folder / "measurements", run.folder / "benchmark.json")


if __name__ == "__main__":
    every = ("full", "advice", "script", "petab", "networks")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=(*every, "gpu"), help="make this part alone")
    parser.add_argument("--measured", type=Path, help="with --only, a finished folder to publish")
    args = parser.parse_args()
    parts = [args.only] if args.only else every
    if args.measured and not args.only:
        parser.error("--measured: say with --only which part it is")
    needs_collection = {"petab", "advice"} & set(parts)
    if needs_collection and not args.measured and "ODEARENA_PETAB" not in os.environ:
        parser.error("set ODEARENA_PETAB to a folder that has the PEtab problems in collection/")
    for part in parts:
        if not args.measured:
            measure(part)
        publish(args.measured or WORK / part, RESULTS / part)
    if not args.measured:  # or the next call would find nothing left to measure
        remove(*(WORK / part for part in parts))
