"""The functions for programs and notebooks. Workers do the work, so the caller's settings stay."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, Unpack

import pandas as pd
from numpy.typing import NDArray

from odearena.base.errors import ExportError, InputError, NoReferenceError
from odearena.base.inputs import (
    collected_inputs,
    note_inputs,
    noting_opened_files,
    require_no_input,
)
from odearena.base.privacy import learn_secrets
from odearena.base.requirements import BASIC, DRAWING, RECORDING, require
from odearena.calls.capture import SCRIPT_SECONDS
from odearena.calls.script import Script, load_script
from odearena.catalog.backends import forget_backends
from odearena.catalog.problems import load_problem, tell_notes, with_readings
from odearena.inference.export import ExportedFiles, backend_to_export, write_program
from odearena.inference.fit import fit_in_worker
from odearena.inference.options import FitOptions
from odearena.inference.result import FitResult, module_files
from odearena.model.problem import Problem
from odearena.options.export import DEFAULT_FILE, DEFAULT_TIMEOUT, ExportOptions
from odearena.options.shared import Options, as_text, flag_of, listed, require_problem_or_script
from odearena.readers.problem_file import build_problem
from odearena.reference.time_limit import DEFAULT_SECONDS, reference_limit
from odearena.report.compose import Caller
from odearena.report.document import Document
from odearena.report.formats.notebook import show_answer_with
from odearena.report.formats.text import answers_as_text
from odearena.runner.options import RunOptions

_Path = str | os.PathLike[str]
_Data = _Path | pd.DataFrame | Mapping[str, Any]
_Given = Problem | _Path | Mapping[str, Any] | Callable[[], Mapping[str, Any]]
_Value = TypeVar("_Value")
_Many = Sequence[_Value] | NDArray[Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class PinnSettings(TypedDict, total=False):
    """The settings of a physics-informed network, over those of its preset."""

    depth: int | None
    width: int | None
    harmonics: int | None
    normalise: bool | None
    softplus: bool | None
    collocation: int | None
    data_weight: float | None
    physics_weight: float | None
    initial_weight: float | None
    continuation: float | None
    pool_columns: bool | None
    passivity: bool | None
    passivity_weight: float | None
    passivity_margin: float | None
    learned_damping: bool | None
    damping_width: int | None
    epochs: int | None
    learning_rate: float | None
    cosine_decay: bool | None
    adam_memory: int | None
    seed: int | None


def load(problem: _Given, data: _Data | None = None, *, name: str = "problem") -> Problem:
    """From a built-in name, a path, or a dict with the keys of a problem file.

    `data` stands in for its data file: a path, a DataFrame, or a dict of columns.
    """
    source = _source(data)
    if isinstance(problem, Problem):
        if source is not None:
            raise InputError(f"{problem.name}: is loaded already; give `data` to odearena.load")
        return problem
    with collected_inputs() as inputs:
        given = problem
        if callable(problem):
            with noting_opened_files():
                given = problem()
        if isinstance(given, Mapping):
            built = build_problem(given, name, source)
            return with_readings(replace(built, files=tuple(inputs.values())), name)
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"a problem should be a name, a path or a dict, not {given!r:.60}")
    return load_problem(os.fspath(given), source)


def capture(
    function: Callable[[], object] | _Path,
    *,
    call: int = 1,
    script_timeout: float = SCRIPT_SECONDS,
    reference_timeout: float = DEFAULT_SECONDS,
) -> Script:
    """Takes a solver call from a program as it stands, as `--script` does. Pass it to `run`.

    A copy of the program runs in a worker, up to the first solver call that it differentiates. If
    it differentiates none, its first call is taken.

    Args:
        function: A function without arguments, or a script's command such as "train.py --fast".
        call: Which of those calls to take, from 1 on.
        script_timeout: The seconds that the program may run to reach each such call.
        reference_timeout: The seconds that the call's reference may take.
    """
    options = RunOptions.of(
        call=call, script_timeout=script_timeout, reference_timeout=reference_timeout
    )
    if not isinstance(function, str | os.PathLike) and not callable(function):
        raise InputError(f"capture takes a function or a script's command, not {function!r:.60}")
    learn_secrets()
    program = function if callable(function) else os.fspath(function)
    return load_script(program, options.call, options.script_timeout, options.reference_timeout)


def _shown_by_help(kind: type[Options]) -> Callable[[_Function], _Function]:
    """Adds the networks' settings to the signature, and each option's meaning to the docstring."""

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        declared = kind.declared()
        shown = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        shown += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
            for name, hint in PinnSettings.__annotations__.items()
            if name in declared
        ]
        public = [each for each in shown if not each.name.startswith("_")]
        vars(function)["__signature__"] = signature.replace(parameters=public)
        lines = [f"{p.name}: {declared[p.name].help}" for p in public if p.name in declared]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines])
        return function

    return decorate


def _options_among(arguments: dict[str, Any], kind: type[Options]) -> dict[str, Any]:
    declared = kind.declared()
    return {k: v for k, v in arguments.items() if k in declared} | dict(arguments.get("pinn", {}))


@_shown_by_help(FitOptions)
@collected_inputs()
def fit(
    problem: _Given,
    backend: _Path | None = None,
    *,
    data: _Data | None = None,
    tol: float | None = None,
    starts: int = 1,
    spread: float | None = None,
    widen: bool = True,
    plot: _Path | None = None,
    save_modules: _Path | None = None,
    device: Literal["cpu", "gpu"] = "cpu",
    reference_timeout: float = DEFAULT_SECONDS,
    optimizer: str | None = None,
    lr: float | None = None,
    steps: int | None = None,
    max_steps: int | None = None,
    stock: bool = False,
    checkpoint: _Path | None = None,
    tensorboard: _Path | None = None,
    resume: bool = False,
    preset: str | None = None,
    network: _Path | None = None,
    **pinn: Unpack[PinnSettings],
) -> FitResult:
    """Fits a problem's parameters, as `odearena fit` does. It takes whatever `load` takes.

    `backend` is a name or a file; without one, the fastest that suits is chosen. A fit that fails
    is a result, with its `status` and `reason`. Bad input raises InputError.
    """
    options = FitOptions.of(**_options_among(locals(), FitOptions))
    forget_backends()
    learn_secrets()
    with reference_limit(options.reference_timeout, "simulating"):
        loaded = load(problem, data)
    note_inputs(loaded.files)
    tell_notes(loaded)
    if options.save_modules and not loaded.modules:
        raise InputError(f"--save-modules: {loaded.name} has no modules")
    # These are checked now, so that no long fit is lost to them.
    if options.save_modules:
        module_files(loaded, options.save_modules)
    if options.plot:
        require_no_input(options.plot)
    answer = fit_in_worker(loaded, as_text(backend) if backend else None, options)
    result = FitResult(**vars(answer), problem=loaded)
    if options.save_modules:
        result.save_modules(options.save_modules)
    if options.plot and result.parameters:
        from odearena.inference.plot import write_plot

        write_plot(loaded, result, options.plot, options.reference_timeout)
    return result


@_shown_by_help(ExportOptions)
@collected_inputs()
def export(
    problem: _Given | Script | None = None,
    backend: _Path | None = None,
    *,
    data: _Data | None = None,
    script: _Path | None = None,
    call: int = 1,
    script_timeout: float = SCRIPT_SECONDS,
    out: _Path = DEFAULT_FILE,
    overwrite: bool = False,
    tol: float | None = None,
    device: Literal["cpu", "gpu"] = "cpu",
    dtype: str | None = None,
    threads: int | Literal["all"] | None = None,
    max_steps: int | None = None,
    stock: bool = False,
    check: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    reference_timeout: float = DEFAULT_SECONDS,
) -> ExportedFiles:
    """Writes a backend's call as a program, as `odearena export` does, and gives the files.

    `problem` is whatever `load` takes, or a script from `capture`. `backend` is a name or a file.
    If the program is wrong, fails or cannot be checked, nothing is written and ExportError is
    raised. Bad input raises InputError.
    """
    options = ExportOptions.of(**_options_among(locals(), ExportOptions))
    if isinstance(problem, Script) and not options.script:
        require_problem_or_script(None, problem, data, options.call)
        if options.call not in (1, problem.number):
            raise InputError(f"--call: {problem.name} is captured already; give it to `capture`")
    else:
        require_problem_or_script(problem is not None, options.script, data, options.call)
    if not backend:
        raise InputError("name the backend to export, such as 'diffrax-tsit5'")
    forget_backends()
    learn_secrets()
    ref = backend_to_export(as_text(backend), options)
    subject: Problem | Script
    if problem is None:
        limits = (options.script_timeout, options.reference_timeout)
        command = as_text(options.script)
        subject = load_script(command, options.call, *limits, of_all_members=options.check)
    elif isinstance(problem, Script):
        subject = problem
    else:
        with reference_limit(options.reference_timeout, "simulating"):
            subject = load(problem, data)
    try:
        return write_program(subject, ref, options)
    except NoReferenceError as error:
        raise ExportError(f"{subject.name}: the reference cannot be solved: {error}") from None


@_shown_by_help(RunOptions)
@collected_inputs()
def run(
    problems: _Given | Script | Sequence[_Given | Script] = (),
    backends: _Path | Sequence[_Path] = (),
    *,
    profile: str = "default",
    script: _Path | None = None,
    call: int = 1,
    script_timeout: float = SCRIPT_SECONDS,
    measure: str | Sequence[str] | None = None,
    tol: float | _Many[float] | None = None,
    sweep: bool = False,
    target_error: float | None = None,
    calls: int | None = None,
    batch: int | _Many[int] | None = None,
    device: Literal["cpu", "gpu", "all"] = "all",
    dtype: str | Sequence[str] | None = None,
    threads: int | str | Sequence[int | str] | None = None,
    repeats: int = 1,
    time_budget: float | None = None,
    timeout: float = 120.0,
    budget: float | None = None,
    time_limit: float | None = None,
    reference_timeout: float = DEFAULT_SECONDS,
    memory: str | None = None,
    minibatch: int | None = None,
    target_loss: float | None = None,
    optimizer: str | None = None,
    lr: float | None = None,
    steps: int | None = None,
    max_steps: int | None = None,
    stock: bool = False,
    out: _Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    retry: bool = False,
    verbose: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
    wait: float = 600.0,
    share_hosts: bool = False,
    preset: str | None = None,
    network: _Path | None = None,
    _caller: Caller | None = None,
    **pinn: Unpack[PinnSettings],
) -> pd.DataFrame:
    """Times and scores backends on problems, as `odearena run` does, and gives the rows.

    The run is stored as the command would store it, and `attrs["folder"]` says where.
    `attrs["answer"]` has the answer as text, and a notebook shows it above the main columns.
    `attrs["unsolved"]` has a message for each reference that could not be solved.
    """
    given = _options_among(locals(), RunOptions)
    require([*BASIC, *RECORDING, *DRAWING], "cannot start")
    from odearena.runner.benchmark import run_benchmark  # which `load` and `fit` can do without

    names = [as_text(backend) for backend in listed(backends)]
    options = RunOptions.of(**given)
    forget_backends()
    learn_secrets()
    asked = listed(problems)
    loaded = [
        subject
        if isinstance(subject, str | Script)
        else load(subject, name=f"problem-{number}" if len(asked) > 1 else "problem")
        for number, subject in enumerate(asked, 1)
    ]
    note_inputs(file for each in loaded if isinstance(each, Problem) for file in each.files)
    words = [*(f"--backend={name}" for name in names), *_flags(given, RunOptions)]
    caller = _caller or Caller(["odearena", "run", *words])
    documents: list[Document] = []

    def show(document: Document, folder: Path) -> None:
        documents.append(document)
        caller.show(document, folder)

    stored, unsolved = run_benchmark(loaded, names, options, caller._replace(show=show))
    table = stored.table()
    answer = answers_as_text(documents[-1])
    table.attrs = {"folder": str(stored.folder), "unsolved": unsolved, "answer": answer}
    show_answer_with(table, documents[-1])
    return table


def _flags(given: Mapping[str, Any], kind: type[Options]) -> Iterator[str]:
    """The same options on the command line, for the record."""
    declared = kind.declared()
    for name, value in given.items():
        if (option := declared[name]).checked(value) != option.default:
            switch = flag_of(name if option.value or value else f"no-{name}")
            yield f"{switch}={as_text(value)}" if option.value else switch


def _source(data: _Data | None) -> Path | pd.DataFrame | None:
    if data is None or isinstance(data, pd.DataFrame):
        return data
    try:
        return pd.DataFrame(dict(data)) if isinstance(data, Mapping) else Path(data)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"data should be a path, a DataFrame or a dict of columns: {error}"
        ) from None
