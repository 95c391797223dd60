"""The command line's grammar."""

import argparse
import importlib.metadata
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from odearena.errors import InputError, suggest
from odearena.fitting.optimizer import DEFAULT_RATES, DEFAULT_STEPS, Optimizer
from odearena.measure.cell import DEFAULT_TOL
from odearena.results.measurement import MEASURES

_DTYPES = ("float64", "float32")
_PROBLEM_HELP = "a built-in problem's name, or the path of a problem file"
_BACKEND_HELP = "a built-in backend's name, or the path of a backend file"


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviated flag, since a new flag could change its meaning."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="odearena", description="Compare differentiable ODE solvers on real fits.")
    top.add_argument("--version", action="version", version=importlib.metadata.version("odearena"))
    commands = top.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")

    _add_run(add("run", "time and score backends on problems"))
    add("list", "show the problems, backends and devices, and what is unavailable")
    check, fit = add("check", "read a problem and solve its reference"), add("fit", "fit a problem")
    for single in (check, fit):
        single.add_argument("problem", metavar="PROBLEM", help=_PROBLEM_HELP)
        single.add_argument("--data", type=Path, metavar="FILE", help="in place of [data] file")
        single.add_argument("--json", action="store_true", help="print one JSON object")
    _add_fit(fit)
    return top


def _add_run(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    add("problems", nargs="*", metavar="PROBLEM", help=f"{_PROBLEM_HELP} (default: all built-in)")
    add("-b", "--backend", action="append", default=[], help=f"{_BACKEND_HELP}; repeatable")
    add(
        "--measure", type=_several(_among(MEASURES)), default=MEASURES, help="of solve,gradient,fit"
    )
    add(
        "--tol",
        type=_several(_tolerance),
        default=(DEFAULT_TOL,),
        help="as 1e-6,1e-8 (default 1e-6)",
    )
    add("--device", choices=("cpu", "gpu", "all"), default="all", help="default: all present")
    add("--dtype", type=_several(_among(_DTYPES)), default=_DTYPES[:1], help="of float64,float32")
    add("--timeout", type=_positive, default=120.0, metavar="S", help="for each measurement (120)")
    add("--repeats", type=_count, default=1, metavar="N", help="processes for each cell (1)")
    add("--out", type=Path, metavar="DIR", help="default: a new folder in results/local")
    add("--overwrite", action="store_true", help="replace an earlier run in --out")
    _add_shared(run, default_optimizer="lbfgs")


def _add_fit(fit: argparse.ArgumentParser) -> None:
    add = fit.add_argument
    add("-b", "--backend", default="scipy-fd", help=f"{_BACKEND_HELP} (default: scipy-fd)")
    add("--tol", type=_tolerance, default=DEFAULT_TOL, help="the solver's tolerance (default 1e-6)")
    add("--device", choices=("cpu", "gpu"), default="cpu")
    _add_shared(fit, default_optimizer="least-squares if the backend has a Jacobian, else lbfgs")


def _add_shared(command: argparse.ArgumentParser, default_optimizer: str) -> None:
    add = command.add_argument
    names = f"{', '.join(DEFAULT_STEPS)} (default: {default_optimizer})"
    add("--optimizer", type=_optimizer_name, metavar="NAME", help=names)
    add("--lr", type=_positive, metavar="X", help="the learning rate of gd and adam (0.01)")
    add("--steps", type=_count, metavar="N", help="gd and adam's steps (1000); the others' limit")
    add("--max-steps", type=_count, metavar="N", help="the ODE solver's limit (10,000 + 10 a row)")
    add("--stock", action="store_true", help="run JAX without the XLA loop flag")


def chosen_optimizer(args: argparse.Namespace, default: str) -> Optimizer:
    name = args.optimizer or default
    if args.lr is not None and name not in DEFAULT_RATES:
        raise InputError("--lr: only gd and adam have a learning rate; add --optimizer gd or adam")
    return Optimizer(name, args.steps or DEFAULT_STEPS[name], args.lr or DEFAULT_RATES.get(name))


def _optimizer_name(text: str) -> str:
    scipy_names = {"l-bfgs-b": "lbfgs", "trf": "least-squares"}
    return scipy_names.get(text.lower()) or _among(list(DEFAULT_STEPS))(text.lower())


def _among(choices: Sequence[str]) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"unknown value {text!r}; {suggest(text, choices)}")
        return text

    return convert


def _several(convert: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(dict.fromkeys(convert(part.strip()) for part in text.split(",")))


def _number(text: str, allowed: Callable[[float], bool], wanted: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or not allowed(value):
        raise argparse.ArgumentTypeError(f"should be {wanted}, not {text!r}")
    return value


def _positive(text: str) -> float:
    return _number(text, lambda value: value > 0, "a number above 0")


def _tolerance(text: str) -> float:
    return _number(text, lambda value: 1e-13 <= value <= 0.1, "a number from 1e-13 to 0.1")


def _count(text: str) -> int:
    return int(
        _number(text, lambda n: 1 <= n <= 1e9 and n % 1 == 0, "a whole number from 1 to 1e9")
    )
