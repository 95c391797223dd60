"""From the flags to an optimiser, a network's recipe, and the oversight of its training."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from odearena.catalog import BackendRef, find_backends
from odearena.errors import InputError
from odearena.fitting.optimizer import DEFAULT_RATES, DEFAULT_STEPS, Optimizer
from odearena.measure.cell import Cell
from odearena.model.problem import Problem
from odearena.network.checkpoint import implied_settings
from odearena.network.recipe import PRESETS, SETTINGS, Recipe, read_settings
from odearena.network.training import Oversight


def chosen_methods(
    args: argparse.Namespace, backends: Sequence[BackendRef], default: str
) -> tuple[Optimizer, Recipe]:
    """Where there are only networks, --lr and --steps are their learning rate and epochs."""
    flags = {name: value for name in SETTINGS if (value := getattr(args, name)) is not None}
    networks = [backend.is_network for backend in backends]
    given = [*(name for name in ("preset", "network") if getattr(args, name)), *flags]
    if not any(networks) and (idle := [name for name in given if name != "seed"]):
        flag = idle[0].replace("_", "-")
        raise InputError(
            f"--{flag}: only a network has this setting; add -b pinn-jax or pinn-torch"
        )
    name = args.optimizer or default
    if all(networks):
        if args.optimizer not in (None, "adam"):
            raise InputError("--optimizer: a network is always trained by adam")
        aliases = {"learning_rate": args.lr, "epochs": args.steps}
        flags = {key: value for key, value in aliases.items() if value is not None} | flags
    elif args.lr is not None and name not in DEFAULT_RATES:
        raise InputError("--lr: only gd and adam have a learning rate; add --optimizer gd or adam")
    preset, from_file = read_settings(args.network) if args.network else ("default", {})
    base = replace(PRESETS[args.preset or preset], **_resumed_settings(args) | from_file)
    if "passivity_weight" in flags:
        flags.setdefault("passivity", flags["passivity_weight"] > 0)
    rate = (args.lr or DEFAULT_RATES[name]) if name in DEFAULT_RATES else None
    return Optimizer(name, args.steps or DEFAULT_STEPS[name], rate), replace(base, **flags)


def _resumed_settings(args: argparse.Namespace) -> dict[str, Any]:
    """A command that is older than a setting cannot name it, so its checkpoint decides."""
    file = getattr(args, "checkpoint", None)
    return implied_settings(file) if file and args.resume and file.exists() else {}


def chosen_backends(asked: Sequence[str], problem: Problem) -> list[BackendRef]:
    """For many fits in this process. The default has nothing to compile."""
    return find_backends(asked or ["scipy-lsoda-fd" if problem.stiff else "scipy-fd"])


def chosen_cells(
    args: argparse.Namespace, problem: Problem, backends: Sequence[BackendRef]
) -> tuple[list[Cell], Optimizer]:
    """For fits in this process, and the optimiser for those that turn out to have a Jacobian."""
    optimizer, recipe = chosen_methods(args, backends, "lbfgs")
    shared = (args.device, "float64", args.tol, optimizer, args.max_steps, args.stock, recipe)
    cells = [Cell(problem, backend, *shared) for backend in backends]
    return cells, chosen_methods(args, backends, "least-squares")[0]


def chosen_oversight(
    args: argparse.Namespace,
    backends: Sequence[BackendRef],
    progress: Callable[[int, int, float], None],
) -> Oversight:
    checkpoint, resume, tensorboard = (
        getattr(args, name, None) for name in ("checkpoint", "resume", "tensorboard")
    )
    if (checkpoint or tensorboard) and sum(backend.is_network for backend in backends) != 1:
        raise InputError("--checkpoint and --tensorboard: choose exactly one network with -b")
    if resume and not checkpoint and args.command == "fit":
        raise InputError("--resume: name the file to go on from with --checkpoint")
    if checkpoint and checkpoint.exists() and not resume:
        advice = "add --resume to go on from it, or name another file"
        raise InputError(f"{checkpoint}: exists; {advice}")
    for path, folder in ((checkpoint, checkpoint and checkpoint.parent), (tensorboard,) * 2):
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{path}: cannot make the folder {folder}: {error.strerror}") from None
    return Oversight(progress, checkpoint, tensorboard)
