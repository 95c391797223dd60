"""The command line's grammar. The flags of `run`, `fit` and `study` come from their Options."""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from odearena.catalog import PLAIN_SOLVER
from odearena.errors import InputError
from odearena.inference.options import STUDIES, FitOptions
from odearena.measure.cell import DEFAULT_TOL
from odearena.options import (
    COUNT,
    FILE,
    OUT,
    OVERWRITE,
    REFERENCE_TIMEOUT,
    SECONDS,
    TOLERANCE,
    Option,
    Options,
    flag_of,
    one_of,
)
from odearena.requirements import project
from odearena.runner.options import THREADS, RunOptions, Selection
from odearena.store.columns import DEVICES, DTYPES

_PROBLEM = "a built-in problem's name, or the path of a problem file or a PEtab YAML file"
_BACKEND = "a backend's name, or the path of a backend file"
_JSON = Option(None, "print one JSON object", False)


class UsageError(InputError):
    def __init__(self, command: str, cause: str) -> None:
        super().__init__(cause)
        self.command = command


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviated flag, since a new flag could change its meaning."""

    is_intermixed = False  # problems may follow flags, though other arguments came before those

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, *args: Any, **more: Any) -> Any:
        if not self.is_intermixed:
            return super().parse_known_args(*args, **more)
        self.is_intermixed = False  # since argparse comes back here
        try:
            return self.parse_known_intermixed_args(*args, **more)
        finally:
            self.is_intermixed = True

    def error(self, message: str) -> NoReturn:
        raise UsageError(self.prog, message)

    def add_flags(self, options: Mapping[str, Option], *, as_text: bool = False) -> None:
        """With `as_text`, a value is only checked, and is None if it is not given."""
        titles = sorted({each.group for each in options.values() if each.group})
        groups = {title: self.add_argument_group(title) for title in titles}
        for name, option in options.items():
            off = option.default is False
            how: dict[str, Any] = {
                "action": "store_true" if off else argparse.BooleanOptionalAction
            }
            if option.value:
                how = {"type": partial(_checked, option, as_text), "metavar": option.value.metavar}
            how |= {"default": None if as_text else option.default}
            owner = groups[option.group] if option.group else self
            owner.add_argument(flag_of(name), help=option.help.replace("%", "%%"), **how)


def _checked(option: Option, as_text: bool, text: str) -> Any:
    try:
        value = option.checked(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text if as_text else value


def given(args: argparse.Namespace, kind: type[Options]) -> dict[str, Any]:
    """Those of its flags that were typed, as keywords."""
    return {k: v for k, v in vars(args).items() if k in kind.declared() and v is not None}


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="odearena", description="Compare differentiable ODE solvers on real fits.")
    top.add_argument("--version", action="version", version=project().version)
    commands = top.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> _Parser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")

    _add_selection(add("run", "time and score backends on problems"), RunOptions.declared())
    _add_report(add("report", "make the answer, tables and page from stored runs and studies"))
    _add_compare(add("compare", "judge one stored run against another"))
    for name, summary in {
        "regress": "measure two versions now, in turns, and judge them",
        "track": "measure a commit against the last one recorded, and add it to a history",
        "bisect": "find the first commit at which a row got worse",
    }.items():
        _add_comparing(add(name, summary), name)
    _add_history(add("history", "show each measure over commits or runs, and where it stepped"))
    add("list", "show the problems, backends and devices, and what is unavailable")
    _add_problem(check := add("check", "read a problem and solve its reference"))
    check.add_flags({"json": _JSON, "reference_timeout": REFERENCE_TIMEOUT})
    _add_fit(add("fit", "fit a problem"))
    _add_export(add("export", "write a backend's call and a fit as a program of its own"))
    _add_new(add("new", "write a problem file or a backend file to start from"))
    _add_conform(add("conform", "check that backends keep the contract"))
    _add_study(add("study", "make many fits: ensembles, calibration and robustness"))
    return top


def words_for_run(command: str, words: Sequence[str]) -> list[str]:
    """Those of a comparing command that say what to measure. A side ignores those of no flag."""
    own = _Parser(add_help=False)
    _add_sides(own, command)
    return list(own.parse_known_args(words)[1])


def _add_selection(run: _Parser, options: Mapping[str, Option]) -> None:
    add = run.add_argument
    add(
        "problems",
        nargs="*",
        metavar="PROBLEM",
        help=f"{_PROBLEM}, or a folder of them (the profile's)",
    )
    add(
        "-b", "--backend", action="append", default=[], help=f"{_BACKEND}, all or stiff; repeatable"
    )
    run.add_flags(options, as_text=True)


def _add_problem(command: _Parser) -> None:
    command.add_argument("problem", metavar="PROBLEM", help=_PROBLEM)
    command.add_argument("--data", type=Path, metavar="FILE", help="in place of [data] file")


def _add_output(command: _Parser, about: str = OUT.about) -> None:
    command.add_flags({"out": OUT._replace(about=about), "overwrite": OVERWRITE})


def _add_report(report: _Parser) -> None:
    runs = "a run, a study, or a folder of them"
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=runs)
    formats = one_of(("markdown", "csv", "latex")).several()
    report.add_flags(
        {
            "target_error": Option(TOLERANCE, "the gradient error that is enough"),
            "export": Option(formats, "write each table to tables/"),
            "all_figures": Option(None, "however many they are", False),
        }
    )
    _add_output(report, "default: the run's folder; for several, a new one in results/local")


def _add_compare(compare: _Parser) -> None:
    compare.add_argument("base", type=Path, metavar="BASE", help="the earlier run's folder")
    compare.add_argument("head", type=Path, metavar="HEAD", help="the later run's folder")
    _add_verdict(compare)


def _add_comparing(command: _Parser, name: str) -> None:
    """`regress`, `track` or `bisect`."""
    if name == "track":
        command.add_argument("folder", type=Path, metavar="FOLDER", help="holds the history")
    if name == "bisect":
        command.add_argument("good", metavar="GOOD", help="a git ref, from before the change")
        command.add_argument("bad", metavar="BAD", help="a later one, that has it")
    command.is_intermixed = name != "regress"
    _add_sides(command, name)
    options = Selection.declared()
    _add_selection(command, options | {"profile": options["profile"]._replace(default="quick")})
    command.set_defaults(profile="quick")


def _add_sides(command: _Parser, name: str) -> None:
    add = command.add_argument_group("the two versions").add_argument
    if name == "regress":
        add("--base", metavar="REF", help="a git ref (default: HEAD, unless a Python is given)")
        add("--head", metavar="REF", help="a git ref (default: the working tree)")
    if name == "track":
        add("--head", metavar="REF", default="HEAD", help="the commit to record (HEAD)")
        add("--release", metavar="REF", help="holds the chain's drift (the first commit recorded)")
        every = Option(COUNT, "commits between two comparisons with the release", 10)
        command.add_flags({"release_every": every})
    for side in ("base", "head"):
        add(f"--{side}-python", metavar="PYTHON", help="or its environment (default: this one)")
    add("--install", metavar="COMMAND", help="sets each side up, in a venv of its own")
    about = "for a comparison's rounds; only a row that looks clearly slower gets more"
    command.add_flags({"time_budget": Option(SECONDS, about, 300.0)})
    _add_output(command, "default: a new temporary folder")
    _add_verdict(command)
    if name == "track":
        command.set_defaults(fail_on="never")


def _add_verdict(command: _Parser) -> None:
    _add_rules(command)
    add = command.add_argument_group("the verdict").add_argument
    failing = ("regressed", "inconclusive", "never")
    add("--fail-on", choices=failing, default=failing[0], help="what gives exit status 1")
    add("--markdown", type=Path, metavar="FILE", help="write a summary for a pull request")
    add("--junit", type=Path, metavar="FILE", help="write JUnit XML")
    add("--json", action="store_true", help=_JSON.about)


def _add_rules(command: _Parser) -> None:
    add = command.add_argument_group("thresholds").add_argument
    add("--gate", type=Path, metavar="FILE", help="default: odearena-gate.toml, if there is one")
    forms = "as warm=20%% or error=3x; without a check, for both times; repeatable"
    add("--threshold", action="append", default=[], metavar="[CHECK=]AMOUNT", help=forms)


def _add_history(history: _Parser) -> None:
    history.add_argument("folder", type=Path, metavar="FOLDER", help="holds records or runs")
    _add_output(history)
    _add_rules(history)


def _add_fit(fit: _Parser) -> None:
    _add_problem(fit)
    fit.add_argument("-b", "--backend", help=f"{_BACKEND} (default: the fastest that suits)")
    fit.add_flags({"json": _JSON})
    fit.add_flags(FitOptions.declared(), as_text=True)


def _add_export(export: _Parser) -> None:
    _add_problem(export)
    export.add_argument("-b", "--backend", required=True, help="a built-in backend's name")
    shared = Options.declared()
    export.add_flags(
        {
            "tol": Option(TOLERANCE, "the solver's tolerance", DEFAULT_TOL),
            "out": Option(FILE, "the program to write", Path("fit.py")),
            "overwrite": OVERWRITE._replace(about="replace that file if it exists"),
            "device": Option(one_of(DEVICES), "where it runs", "cpu"),
            "dtype": Option(one_of(DTYPES), "the precision", "float64"),
            "threads": Option(THREADS, "the cores that it keeps to (1; on a GPU, all)"),
            **{name: shared[name]._replace(group=None) for name in ("max_steps", "stock")},
            "reference_timeout": REFERENCE_TIMEOUT,
        }
    )


def _add_new(new: _Parser) -> None:
    add = new.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="NAME.toml, or NAME.py for array code")
    add("--data", type=Path, metavar="FILE", help="take the columns from this table")
    add("--backend", action="store_true", help="write a backend file, and no problem")
    add("--overwrite", action="store_true", help="replace FILE if it exists")


def _add_conform(conform: _Parser) -> None:
    conform.add_argument("backends", nargs="+", metavar="BACKEND", help=f"{_BACKEND}, or all")
    conform.add_argument("--device", choices=DEVICES, default="cpu")
    conform.add_flags({"timeout": Option(SECONDS, "for each check", 300.0), "json": _JSON})


def _add_study(study: _Parser) -> None:
    kinds = study.add_subparsers(dest="kind", required=True)
    default = f"default: {PLAIN_SOLVER[False]}, or {PLAIN_SOLVER[True]} if the problem is stiff"
    for name, options in STUDIES.items():
        summary = options.summary
        kind = kinds.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        _add_problem(kind)
        add = kind.add_argument
        add("-b", "--backend", action="append", default=[], help=f"repeatable ({default})")
        if name == "robustness":
            vary = "a state's start, a true value, noise or readings (default: [simulate.grid])"
            add("--vary", action="append", default=[], metavar="NAME=X,Y,...", help=vary)
        kind.add_flags(options.declared(), as_text=True)
