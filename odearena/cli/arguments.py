"""The command line's grammar. The flags of `run`, `fit` and `study` come from their Options."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from odearena.base.errors import InputError
from odearena.base.requirements import project
from odearena.catalog.backends import PLAIN_SOLVER
from odearena.inference.options import STUDIES, FitOptions
from odearena.options.export import ExportOptions
from odearena.options.shared import (
    CALL,
    COUNT,
    FILE,
    OUT,
    OVERWRITE,
    REFERENCE_TIMEOUT,
    SCRIPT,
    SCRIPT_TIMEOUT,
    SECONDS,
    TOLERANCE,
    Group,
    Option,
    Options,
    flag_of,
    one_of,
)
from odearena.runner.options import CALLS, VERBOSE, RunOptions, Selection
from odearena.store.columns import DEVICES

_PROBLEM = "a built-in problem's name, or the path of a problem file or a PEtab YAML file"
_BACKEND = "a backend's name, or the path of a backend file"
_BACKENDS = (
    "a backend's name, a library's name for all its backends, the path of a backend file, or one "
    "of all, stiff and baseline"
)
_JSON = Option(None, "print the result as one JSON object", False, Group.OUTPUT)


class _Command(NamedTuple):
    summary: str
    arguments: str
    example: str


_COMMANDS = {
    "run": _Command(
        "time and score backends on problems, and say which to use",
        "[PROBLEM ...]",
        "mine.toml -b diffrax-tsit5 -b scipy-lsoda-fd --sweep",
    ),
    "fit": _Command("estimate a problem's parameters", "PROBLEM", "mine.toml --plot fit.png"),
    "check": _Command(
        "read a problem or a script, and solve its reference", "PROBLEM", "mine.toml"
    ),
    "new": _Command(
        "write a problem file or a backend file to start from", "[FILE]", "mine.toml --data log.csv"
    ),
    "export": _Command(
        "write a program that fits a problem with one library alone",
        "PROBLEM -b BACKEND",
        "mine.toml -b diffrax-tsit5 --out fit.py",
    ),
    "report": _Command(
        "make the report of stored runs and studies again",
        "RUN [RUN ...]",
        "results/local --out all --export csv",
    ),
    "study": _Command(
        "make many fits, to see how far the estimates can be trusted", "", "ensemble mine.toml"
    ),
    "list": _Command("show the problems, backends and devices", "", ""),
    "conform": _Command(
        "check that backends keep the contract", "BACKEND [BACKEND ...]", "my_backend.py"
    ),
    "regress": _Command(
        "measure two versions in turns, and fail if the later one is worse",
        "[PROBLEM ...]",
        "pendulum -b my_backend.py --base main",
    ),
    "compare": _Command(
        "fail if one stored run is worse than another", "BASE HEAD", "before after"
    ),
    "track": _Command(
        "measure a commit against the last one recorded, and add it to a history",
        "FOLDER [PROBLEM ...]",
        "history pendulum -b my_backend.py",
    ),
    "history": _Command(
        "draw each measure over commits or runs, and mark where it changed",
        "FOLDER",
        "history --out page",
    ),
    "bisect": _Command(
        "find the first commit at which a row got worse",
        "GOOD BAD [PROBLEM ...]",
        "v1.2 HEAD pendulum -b my_backend.py",
    ),
}


class UsageError(InputError):
    def __init__(self, command: str, cause: str) -> None:
        super().__init__(cause)
        self.command = command


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviated flag, since a new flag could change its meaning."""

    is_intermixed = False  # problems may follow flags, though other arguments came before those

    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter  # so that an example is not wrapped
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)
        self.groups = {group: self.add_argument_group(group) for group in Group}

    def parse_known_args(self, *args: Any, **more: Any) -> Any:
        if not self.is_intermixed:
            return super().parse_known_args(*args, **more)
        self.is_intermixed = False  # since argparse comes back here
        try:
            return self.parse_known_intermixed_args(*args, **more)
        finally:
            self.is_intermixed = True

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized") and "--script" in sys.argv:
            message += '; put the script\'s own into its quotes, as in --script "train.py --n 3"'
        raise UsageError(self.prog, message)

    def add_flags(self, options: Mapping[str, Option], *, as_text: bool = False) -> None:
        """With `as_text`, a value is only checked, and is None if it is not given."""
        for name, option in options.items():
            off = option.default is False
            how: dict[str, Any] = {
                "action": "store_true" if off else argparse.BooleanOptionalAction
            }
            if option.value:
                how = {"type": partial(_checked, option, as_text), "metavar": option.value.metavar}
            how |= {"default": None if as_text else option.default}
            owner = self.groups[option.group] if option.group else self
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
    top = _Parser(
        prog="odearena",
        description="Compare differentiable ODE solvers on recovering a model's parameters.",
        epilog="`odearena COMMAND --help` lists a command's flags, and gives an example.",
    )
    top.add_argument("--version", action="version", version=project().version)
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    added = {name: _add_command(commands, name, each) for name, each in _COMMANDS.items()}
    _add_selection(added["run"], RunOptions.declared())
    _add_fit(added["fit"])
    _add_problem_or_script(added["check"])
    added["check"].add_flags({"json": _JSON, "reference_timeout": REFERENCE_TIMEOUT})
    _add_new(added["new"])
    _add_export(added["export"])
    _add_report(added["report"])
    _add_study(added["study"])
    _add_conform(added["conform"])
    _add_compare(added["compare"])
    _add_history(added["history"])
    for name in ("regress", "track", "bisect"):
        _add_comparing(added[name], name)
    return top


def _add_command(
    commands: "argparse._SubParsersAction[_Parser]", name: str, of: _Command
) -> _Parser:
    """Its usage leaves out the flags, which would fill the screen before any is explained."""
    return commands.add_parser(
        name,
        help=of.summary,
        description=f"{of.summary.capitalize()}.",
        usage=f"%(prog)s {of.arguments} [options]" if of.arguments else None,
        epilog=f"example:\n  %(prog)s {of.example}" if of.example else None,
    )


def words_for_run(command: str, words: Sequence[str]) -> list[str]:
    """Those of a comparing command that say what to measure. A side ignores those of no flag."""
    own = _Parser(add_help=False)
    _add_sides(own, command)
    return list(own.parse_known_args(words)[1])


def _add_selection(run: _Parser, options: Mapping[str, Option]) -> None:
    problems = f"{_PROBLEM}, or a folder of such files (default: the profile's)"
    run.add_argument("problems", nargs="*", metavar="PROBLEM", help=problems)
    backends = f"{_BACKENDS}; it may be repeated (default: the profile's)"
    add = run.groups[Group.ROWS].add_argument
    add("-b", "--backend", action="append", default=[], help=backends)
    run.add_flags(options, as_text=True)


def _add_problem_or_script(command: _Parser) -> None:
    _add_problem(command, nargs="?")
    command.add_flags({"script": SCRIPT, "call": CALL, "script_timeout": SCRIPT_TIMEOUT})


def _add_problem(command: _Parser, **how: Any) -> None:
    command.add_argument("problem", metavar="PROBLEM", help=_PROBLEM, **how)
    data = "read this table in place of the problem's own"
    command.add_argument("--data", type=Path, metavar="FILE", help=data)


def _add_output(command: _Parser, default: str) -> None:
    out = OUT._replace(about=f"the folder to write to (default: {default})")
    command.add_flags({"out": out, "overwrite": OVERWRITE})


def _add_report(report: _Parser) -> None:
    runs = "the folder of a run or a study, or a folder of such folders"
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=runs)
    formats = one_of(("markdown", "csv", "latex")).several()
    report.add_flags(
        {
            "target_error": Option(TOLERANCE, "rank a sweep by the time to reach this error"),
            "calls": CALLS._replace(group=None),
            "verbose": VERBOSE._replace(group=None),
            "export": Option(formats, "also write each table to tables/, in these formats"),
            "all_figures": Option(None, "draw every figure, however many there are", False),
        }
    )
    _add_output(report, "the run's own; for several runs, a new one in results/local")


def _add_compare(compare: _Parser) -> None:
    compare.add_argument("base", type=Path, metavar="BASE", help="the earlier run's folder")
    compare.add_argument("head", type=Path, metavar="HEAD", help="the later run's folder")
    _add_verdict(compare)


def _add_comparing(command: _Parser, name: str) -> None:
    """`regress`, `track` or `bisect`."""
    if name == "track":
        command.add_argument("folder", type=Path, metavar="FOLDER", help="the history's folder")
    if name == "bisect":
        command.add_argument("good", metavar="GOOD", help="a git ref from before the change")
        command.add_argument("bad", metavar="BAD", help="a git ref that has the change")
    command.is_intermixed = name != "regress"
    _add_sides(command, name)
    options = Selection.declared()
    _add_selection(command, options | {"profile": options["profile"]._replace(default="quick")})
    command.set_defaults(profile="quick")


def _add_sides(command: _Parser, name: str) -> None:
    add = command.groups[Group.VERSIONS].add_argument
    if name == "regress":
        base = "the earlier version's git ref (default: HEAD, unless a Python is given)"
        add("--base", metavar="REF", help=base)
        add("--head", metavar="REF", help="the later version's git ref (default: the working tree)")
    if name == "track":
        add("--head", metavar="REF", default="HEAD", help="the commit to record (default: HEAD)")
        release = "the fixed ancestor to compare with now and then (default: the first recorded)"
        add("--release", metavar="REF", help=release)
        every = "the number of commits between two comparisons with the release"
        command.add_flags({"release_every": Option(COUNT, every, 10, Group.VERSIONS)})
    for side, which in (("base", "earlier"), ("head", "later")):
        python = f"the Python or the environment for the {which} version (default: this one)"
        add(f"--{side}-python", metavar="PYTHON", help=python)
    add("--install", metavar="COMMAND", help="a shell command that installs each version in a venv")
    about = "the time for one comparison; only a row that looks clearly slower gets more"
    command.add_flags({"time_budget": Option(SECONDS, about, 280.0, Group.LIMITS)})
    _add_output(command, "a new temporary one")
    _add_verdict(command, fail_on="never" if name == "track" else "regressed")


def _add_verdict(command: _Parser, fail_on: str = "regressed") -> None:
    _add_rules(command)
    failing = one_of(("regressed", "inconclusive", "never"))
    command.add_flags(
        {
            "fail_on": Option(failing, "which rows give exit status 1", fail_on, Group.VERDICT),
            "markdown": Option(FILE, "write a summary for a pull request", group=Group.OUTPUT),
            "junit": Option(FILE, "write JUnit XML, with a test for each row", group=Group.OUTPUT),
            "json": _JSON,
        }
    )


def _add_rules(command: _Parser) -> None:
    add = command.groups[Group.VERDICT].add_argument
    gate = "a file of thresholds and accepted changes (default: odearena-gate.toml, if it exists)"
    add("--gate", type=Path, metavar="FILE", help=gate)
    forms = (
        "the change that counts as a regression, such as warm=20%% or error=3x; without a check, "
        "it holds for both times; it may be repeated"
    )
    add("--threshold", action="append", default=[], metavar="[CHECK=]AMOUNT", help=forms)


def _add_history(history: _Parser) -> None:
    history.add_argument("folder", type=Path, metavar="FOLDER", help="the records or runs to read")
    history.add_flags({"out": OUT, "overwrite": OVERWRITE})
    _add_rules(history)


def _add_fit(fit: _Parser) -> None:
    _add_problem(fit)
    backend = f"{_BACKEND} (default: the one that should finish first)"
    fit.groups[Group.SOLVER].add_argument("-b", "--backend", help=backend)
    fit.add_flags({"json": _JSON})
    fit.add_flags(FitOptions.declared(), as_text=True)


def _add_export(export: _Parser) -> None:
    _add_problem(export, nargs="?")
    export.add_argument("-b", "--backend", required=True, help="a built-in backend's name")
    export.add_flags(ExportOptions.declared(), as_text=True)


def _add_new(new: _Parser) -> None:
    add = new.add_argument
    add(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="NAME.toml, or NAME.py for array code or a backend",
    )
    add("--data", type=Path, metavar="FILE", help="write the problem around this table's columns")
    add("--backend", action="store_true", help="write a backend file in place of a problem file")
    add("--overwrite", action="store_true", help="replace FILE if it exists")


def _add_conform(conform: _Parser) -> None:
    conform.add_argument("backends", nargs="+", metavar="BACKEND", help=_BACKENDS)
    conform.add_flags(
        {
            "device": Option(one_of(DEVICES), "where the backends run", "cpu"),
            "timeout": Option(SECONDS, "the time limit for each check", 300.0),
            "json": _JSON._replace(group=None),
        }
    )


def _add_study(study: _Parser) -> None:
    kinds = study.add_subparsers(dest="kind", required=True, metavar="KIND")
    default = f"default: {PLAIN_SOLVER[False]}, or {PLAIN_SOLVER[True]} if the problem is stiff"
    backends = f"{_BACKENDS}; it may be repeated ({default})"
    for name, options in STUDIES.items():
        kind = _add_command(kinds, name, _Command(options.summary, "PROBLEM", "pinn-pendulum"))
        _add_problem(kind)
        add = kind.groups[Group.SOLVER].add_argument
        add("-b", "--backend", action="append", default=[], help=backends)
        if name == "robustness":
            vary = (
                "the values to try for a state's start, a parameter's truth, noise or readings; "
                "it may be repeated (default: the problem's [simulate.grid])"
            )
            kind.add_argument(
                "--vary", action="append", default=[], metavar="NAME=X,Y,...", help=vary
            )
        kind.add_flags(options.declared(), as_text=True)
