"""The command line's grammar."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from odearena.errors import InputError, suggest
from odearena.fitting.optimizer import DEFAULT_STEPS
from odearena.measure.cell import DEFAULT_TOL
from odearena.network.recipe import PRESETS, SETTINGS, complaint
from odearena.reference.allowance import DEFAULT_SECONDS
from odearena.requirements import project
from odearena.results.measurement import MEASURES
from odearena.runner.profiles import PROFILES

_DTYPES = ("float64", "float32")
_PROBLEM_HELP = "a built-in problem's name, or the path of a problem file"
_BACKEND_HELP = "a backend's name, or the path of a backend file"
_ONE_DEFAULT = "default: scipy-fd, or scipy-lsoda-fd if the problem is stiff"


class UsageError(InputError):
    def __init__(self, command: str, cause: str) -> None:
        super().__init__(cause)
        self.command = command


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviated flag, since a new flag could change its meaning."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(self.prog, message)


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="odearena", description="Compare differentiable ODE solvers on real fits.")
    top.add_argument("--version", action="version", version=project().version)
    commands = top.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")

    _add_run(add("run", "time and score backends on problems"))
    _add_report(add("report", "make the answer, tables and page from stored runs and studies"))
    _add_compare(add("compare", "judge one stored run against another"))
    _add_regress(add("regress", "measure two versions now, in turns, and judge them"))
    _add_history(add("history", "show each measure over a folder of runs, and where it stepped"))
    add("list", "show the problems, backends and devices, and what is unavailable")
    check, fit = add("check", "read a problem and solve its reference"), add("fit", "fit a problem")
    for single in (check, fit):
        single.add_argument("problem", metavar="PROBLEM", help=_PROBLEM_HELP)
        single.add_argument("--data", type=Path, metavar="FILE", help="in place of [data] file")
        single.add_argument("--json", action="store_true", help="print one JSON object")
        _add_reference(single)
    _add_fit(fit)
    _add_new(add("new", "write a problem file or a backend file to start from"))
    _add_conform(add("conform", "check that backends keep the contract"))
    _add_study(add("study", "make many fits: ensembles, calibration and robustness"))
    return top


def words_for_run(words: Sequence[str]) -> list[str]:
    """Those of `regress` that say what to measure."""
    own = _Parser(add_help=False)
    _add_sides(own)
    return own.parse_known_args(words)[1]


def _add_run(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    _add_selection(run, profile="default")
    target = "rank a sweep by the time to this gradient error (1e-6)"
    add("--target-error", type=_tolerance, metavar="X", help=target)
    add("--repeats", type=_count, default=1, metavar="N", help="processes for each cell (1)")
    limit = "for the whole run, which --resume can finish (480 with --profile gpu)"
    add("--time-limit", type=_positive, metavar="S", help=limit)
    _add_output(run)
    _add_long_work(run)
    share = "let timed cells run at once on one machine; their rows say so"
    add("--share-hosts", action="store_true", help=share)


def _add_report(report: argparse.ArgumentParser) -> None:
    add = report.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run, a study, or a folder of them")
    add("--target-error", type=_tolerance, metavar="X", help="the gradient error that is enough")
    formats = _several(_among(("markdown", "csv", "latex")))
    add("--export", type=formats, metavar="FORMAT,...", help="of markdown,csv,latex; to tables/")
    add("--all-figures", action="store_true", help="however many they are")
    _add_output(report, default="the run's folder; for several, a new one in results/local")


def _add_compare(compare: argparse.ArgumentParser) -> None:
    compare.add_argument("base", type=Path, metavar="BASE", help="the earlier run's folder")
    compare.add_argument("head", type=Path, metavar="HEAD", help="the later run's folder")
    _add_verdict(compare)


def _add_regress(regress: argparse.ArgumentParser) -> None:
    _add_sides(regress)
    _add_selection(regress, profile="quick")


def _add_sides(regress: argparse.ArgumentParser) -> None:
    add = regress.add_argument_group("the two versions").add_argument
    add("--base", metavar="REF", help="a git ref (default: HEAD, unless a Python is given)")
    add("--head", metavar="REF", help="a git ref (default: the working tree)")
    for side in ("base", "head"):
        add(f"--{side}-python", metavar="PYTHON", help="or its environment (default: this one)")
    add("--install", metavar="COMMAND", help="sets each side up, in a venv of its own")
    budget = "no more rounds are added beyond this (480)"
    add("--time-budget", type=_positive, default=480.0, metavar="S", help=budget)
    _add_output(regress, default="a new temporary folder")
    _add_verdict(regress)


def _add_verdict(command: argparse.ArgumentParser) -> None:
    _add_rules(command)
    add = command.add_argument_group("the verdict").add_argument
    failing = ("regressed", "inconclusive", "never")
    add("--fail-on", choices=failing, default=failing[0], help="what gives exit status 1")
    add("--markdown", type=Path, metavar="FILE", help="write a summary for a pull request")
    add("--junit", type=Path, metavar="FILE", help="write JUnit XML")
    add("--json", action="store_true", help="print one JSON object")


def _add_rules(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("thresholds").add_argument
    add("--gate", type=Path, metavar="FILE", help="default: odearena-gate.toml, if there is one")
    forms = "as warm=20%% or error=3x; without a check, for both times; repeatable"
    add("--threshold", action="append", default=[], metavar="[CHECK=]AMOUNT", help=forms)


def _add_history(history: argparse.ArgumentParser) -> None:
    history.add_argument("folder", type=Path, metavar="FOLDER", help="holds runs, at any depth")
    _add_output(history)
    _add_rules(history)


def _add_selection(run: argparse.ArgumentParser, profile: str) -> None:
    add = run.add_argument
    add("problems", nargs="*", metavar="PROBLEM", help=f"{_PROBLEM_HELP} (default: the profile's)")
    add("-b", "--backend", action="append", default=[], help=f"{_BACKEND_HELP}, or all; repeatable")
    add("--profile", choices=PROFILES, default=profile, help=f"where no flag says ({profile})")
    add("--measure", type=_several(_among(MEASURES)), help="of solve,gradient,fit")
    add("--tol", type=_several(_tolerance), help="as 1e-6,1e-8 (default 1e-6)")
    add("--sweep", action="store_true", help="the gradient at each --tol from 1e-3 to 1e-10")
    add("--batch", type=_several(_batch), metavar="N,...", help="sets of parameters at once (1)")
    add("--device", choices=("cpu", "gpu", "all"), default="all", help="default: all present")
    add("--dtype", type=_several(_among(_DTYPES)), help="of float64,float32 (default float64)")
    add("--timeout", type=_positive, default=120.0, metavar="S", help="for each measurement (120)")
    add("--budget", type=_positive, metavar="S", help="for all of a cell's measurements together")
    _add_reference(run)
    _add_memory(run)
    _add_shared(run, default_optimizer="lbfgs")


def _add_fit(fit: argparse.ArgumentParser) -> None:
    add = fit.add_argument
    add("-b", "--backend", help=f"{_BACKEND_HELP} (default: the fastest that suits)")
    add("--tol", type=_tolerance, help="the solver's tolerance (1e-8; with -b, 1e-6)")
    add("--starts", type=_starts, default=1, metavar="N", help="the guess and N − 1 others (1)")
    stalls = "where a plain fit stalls, widen the horizon step by step (yes)"
    add("--widen", action=argparse.BooleanOptionalAction, default=True, help=stalls)
    add("--plot", type=_picture, metavar="FILE", help="draw the fit and its residuals")
    _add_one_process(fit)
    _add_oversight(fit)
    add("--resume", action="store_true", help="go on from --checkpoint, if it exists")


def _add_new(new: argparse.ArgumentParser) -> None:
    add = new.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="NAME.toml, or NAME.py for array code")
    add("--data", type=Path, metavar="FILE", help="take the columns from this table")
    add("--backend", action="store_true", help="write a backend file, and no problem")
    add("--overwrite", action="store_true", help="replace FILE if it exists")


def _add_conform(conform: argparse.ArgumentParser) -> None:
    add = conform.add_argument
    add("backends", nargs="+", metavar="BACKEND", help=f"{_BACKEND_HELP}, or all")
    add("--device", choices=("cpu", "gpu"), default="cpu")
    add("--timeout", type=_positive, default=300.0, metavar="S", help="for each check (300)")
    add("--json", action="store_true", help="print one JSON object")


def _add_one_process(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--device", choices=("cpu", "gpu"), default="cpu")
    _add_shared(
        command, default_optimizer="least-squares if the backend has a Jacobian, else lbfgs"
    )


def _add_shared(command: argparse.ArgumentParser, default_optimizer: str) -> None:
    add = command.add_argument
    names = f"{', '.join(DEFAULT_STEPS)} (default: {default_optimizer})"
    add("--optimizer", type=_optimizer_name, metavar="NAME", help=names)
    add("--lr", type=_positive, metavar="X", help="the learning rate of gd and adam (0.01)")
    add("--steps", type=_count, metavar="N", help="gd and adam's steps (1000); the others' limit")
    add("--max-steps", type=_count, metavar="N", help="the ODE solver's limit (10,000 + 10 a row)")
    add("--stock", action="store_true", help="run JAX without the XLA loop flag")
    _add_network(command)


def _add_study(study: argparse.ArgumentParser) -> None:
    kinds = study.add_subparsers(dest="kind", required=True)
    summaries = {
        "ensemble": "bootstrap intervals for the parameters and the trajectory",
        "calibration": "how often the intervals hold the truth, over fresh synthetic data",
        "robustness": "recovery over a grid of starts, true values, noise and numbers of readings",
    }
    for name, summary in summaries.items():
        kind = kinds.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        add = kind.add_argument
        add("problem", metavar="PROBLEM", help=_PROBLEM_HELP)
        add("-b", "--backend", action="append", default=[], help=f"repeatable ({_ONE_DEFAULT})")
        if name != "robustness":
            add("--members", type=_count, default=25, metavar="N", help="of an ensemble (25)")
        if name == "calibration":
            add("--datasets", type=_count, metavar="N", help="200, or 5 for an ensemble")
            add(
                "--bootstrap",
                action="store_true",
                help="give a solver an ensemble, as networks have",
            )
        if name == "robustness":
            add("--datasets", type=_count, default=1, metavar="N", help="at each grid point (1)")
            vary = "a state's start, a true value, noise or readings (default: [simulate.grid])"
            add("--vary", action="append", default=[], metavar="NAME=X,Y,...", help=vary)
        add("--data", type=Path, metavar="FILE", help="in place of [data] file")
        add("--tol", type=_tolerance, default=DEFAULT_TOL, help="the solver's tolerance (1e-6)")
        each_fit = "for each fit, or each 100 epochs (3600)"
        add("--timeout", type=_positive, default=3600.0, metavar="S", help=each_fit)
        _add_memory(kind)
        _add_output(kind)
        _add_long_work(kind)
        _add_one_process(kind)
        if name == "ensemble":
            _add_oversight(kind)


def _add_output(
    command: argparse.ArgumentParser, default: str = "a new folder in results/local"
) -> None:
    add = command.add_argument
    add("--out", type=Path, metavar="DIR", help=f"default: {default}")
    add("--overwrite", action="store_true", help="replace what an earlier command wrote in --out")


def _add_reference(command: argparse.ArgumentParser) -> None:
    limit = f"for all of the reference's solves of one problem ({DEFAULT_SECONDS:g})"
    command.add_argument(
        "--reference-timeout", type=_positive, default=DEFAULT_SECONDS, metavar="S", help=limit
    )


def _add_memory(command: argparse.ArgumentParser) -> None:
    budget = "for each process, as 4GB or 500MB (80%% of what is free)"
    command.add_argument("--memory", type=_size, metavar="SIZE", help=budget)


def _add_long_work(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("long work")
    add = group.add_argument
    add("--resume", action="store_true", help="go on in --out, and do only what is missing")
    add("--retry", action="store_true", help="with --resume: timeouts and crashes too")
    either = group.add_mutually_exclusive_group().add_argument
    either("--scheduler", type=_address, metavar="ADDRESS", help="send the work to a Dask cluster")
    either("--workers", type=_workers, metavar="N", help="or start one on this machine")
    add("--wait", type=_positive, default=600.0, metavar="S", help="for a cluster's workers (600)")


def _add_network(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("networks").add_argument
    add("--preset", choices=PRESETS, help="the settings to start from")
    add("--network", type=Path, metavar="FILE", help="a TOML file of settings, over the preset")
    for name, setting in SETTINGS.items():
        flag, about = (
            f"--{name.replace('_', '-')}",
            f"{setting.metadata['about']} ({setting.default})",
        )
        if setting.type is bool:
            add(flag, action=argparse.BooleanOptionalAction, help=about)
        else:
            add(flag, type=partial(_network_setting, name), metavar="X", help=about)


def _add_oversight(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("long training").add_argument
    add("--checkpoint", type=Path, metavar="FILE", help="keep the training's state here")
    add("--tensorboard", type=Path, metavar="DIR", help="write TensorBoard logs here")


def _network_setting(name: str, text: str) -> float:
    whole = SETTINGS[name].type is int
    value = _number(
        text, lambda x: not whole or x % 1 == 0, "a whole number" if whole else "a number"
    )
    if cause := complaint(name, value):
        raise argparse.ArgumentTypeError(cause)
    return int(value) if whole else value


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


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"should end in .png, .svg or .pdf, not {text!r}")
    return Path(text)


def _size(text: str) -> float:
    found = re.fullmatch(r"\s*(\d*\.?\d+)\s*([KMGT])(I?)B?\s*", text.upper())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"should be a size such as 4GB or 500MB, not {text!r}")
    return float(found[1]) * float(1024 if found[3] else 1000) ** (1 + "KMGT".index(found[2]))


def _address(text: str) -> str:
    if not re.fullmatch(r"(\w+://)?\S+:\d{1,5}", text):
        raise argparse.ArgumentTypeError(f"should be like tcp://HOST:8786, not {text!r}")
    return text


def _up_to(most: str) -> Callable[[str], int]:
    wanted = f"a whole number from 1 to {most}"
    return lambda text: int(_number(text, lambda n: 1 <= n <= float(most) and n % 1 == 0, wanted))


_workers, _starts, _batch, _count = map(_up_to, ("256", "1e4", "1e6", "1e9"))
