"""Assembles a program from the drivers that a row would time, and from the frame around them."""

import inspect
import io
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.base.files import write_atomically
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.programs.contract import Backend, Driver, Settings
from odearena.programs.export import frame
from odearena.programs.export.bundle import Bundle, ProgramSection, import_lines
from odearena.programs.export.definitions import Import
from odearena.programs.export.expressions import literal
from odearena.programs.export.values import Values
from odearena.programs.in_casadi.driver import CasadiDriver
from odearena.programs.objective import Objective
from odearena.programs.total import printed_prior

_MOST_LISTED = 256  # numbers in the text; with more, the arrays go into a file beside it
_ENTRIES = ("objective", "loss_and_gradient", "simulate", "fit", "main")
_DECORATORS_IN_JAX = {
    "objective": "compiled_once",
    "loss_and_gradient": "in_precision",
    "simulate": "in_precision",
}
# These come first, since a reader wants them. The other constants follow the data.
_FACTS = ("PROBLEM", "NAMES", "GUESS", "LOWER", "UPPER", "STATES", "COLUMNS")
_HEADINGS = {
    ProgramSection.PROBLEM: "The parameters with their bounds, the states and the data's columns.",
    ProgramSection.MODEL: "The model, of the time t, state y, inputs u and parameters p.",
    ProgramSection.LIBRARY: "The call of the library.",
    ProgramSection.DRIVER: "From that call to the loss and its gradient.",
    ProgramSection.USE: "The functions to use.",
    ProgramSection.DATA: "The settings and the data. The weights make the loss a mean.",
}
_INTRODUCTION = """\
Run it plainly for a fit. With --check it prints the loss and its gradient at the guess, and with
--time how long those take. Or import it, and use these, where p is in the order of NAMES:

    objective(p)             the loss, {kind}
    loss_and_gradient(p)     the loss and its gradient, from and to NumPy, as they were timed
    simulate(p, times=None)  the states and the outputs
    fit()                    the fitted p, and its loss
"""
_KINDS = {
    "jax": "for jax.grad, jax.jit and any optimiser or sampler in JAX",
    "torch": "as a tensor, for any optimiser or sampler in PyTorch",
    "casadi": "of an MX symbol or of numbers, for any of CasADi's solvers",
    "numpy": "as a float, for any optimiser or sampler",
}


class ExportedProgram(NamedTuple):
    text: str
    modules: set[str]  # that it imports, and whose names it must not have itself
    data_file: str  # the name of the file that it reads from its own folder, or "" if it needs none
    data: bytes

    def write(self, path: Path) -> None:
        if self.data_file:
            write_atomically(path.with_name(self.data_file), self.data)
        write_atomically(path, self.text)


@dataclass(frozen=True)
class ProcessSetUp:
    """What a program does to its process when it is run, so as to be timed as a row is."""

    variables: Mapping[str, str]  # to set before the library is imported
    cores: int | None  # to hold it to, or None for all


def exported_program(
    problem: Problem, backend: Backend, settings: Settings, set_up: ProcessSetUp, data_file: str
) -> ExportedProgram:
    """Builds the backend as a row does, and writes out what was built.

    Nothing is compiled or solved, and the device need not be there. If the backend's code cannot
    be written out, this raises UnsupportedError with the cause.
    """
    objective = Objective(backend, problem, replace(settings, device="cpu"))
    drivers = []
    for part in objective.parts:
        if part.solver.driver is None:
            raise UnsupportedError(
                "its solver has no driver; let it solve one smooth problem, as the backend of "
                "`odearena new --backend` does"
            )
        drivers.append(part.solver.driver())
    dialect = "casadi" if isinstance(drivers[0], CasadiDriver) else backend.framework
    given = _functions(problem, objective, dialect) | _constants(problem, objective, settings)
    decorators = _DECORATORS_IN_JAX if dialect == "jax" else {}
    with_weights = {
        id(part.experiment): replace(part.experiment, weights=part.weights)
        for part in objective.parts
    }

    def substitute(value: Any) -> Any:
        if isinstance(value, Settings):
            return replace(value, device=settings.device)
        return with_weights.get(id(value), value)

    def gather(members: Collection[str], file: str) -> tuple[Bundle, Values]:
        bundle = Bundle(members)
        values = Values(bundle, substitute, file)
        _Frame(bundle, values, drivers, given, decorators).add_entries()
        return bundle, values

    # Each member that is copied may use further ones, so this goes on until none is added.
    members: set[str] = set()
    bundle, values = gather(members, data_file)
    while not bundle.used_members <= members:
        members |= bundle.used_members
        bundle, values = gather(members, data_file)
    if sum(array.size for array in values.arrays.values()) <= _MOST_LISTED:
        listed_bundle, listed_values = gather(members, "")
        if not listed_values.arrays:
            bundle = listed_bundle
            values = listed_values
    text = _text(bundle, _docstring(backend, dialect), set_up)
    modules = {entry.module.partition(".")[0] for entry in bundle.imports}
    if not values.arrays:
        return ExportedProgram(text, modules, "", b"")
    return ExportedProgram(text, modules, data_file, _archive(values.arrays))


def _functions(problem: Problem, objective: Objective, dialect: Any) -> dict[str, Any]:
    """Chooses the frame's function for each name, and prints those of the model that it calls."""
    in_numpy = problem.model.functions("numpy", batched=True)
    (first, *others) = objective.parts
    is_one = not others and first.experiment.places is None
    has_stacks = len(objective.parts) < len(problem.experiments)
    square = frame.mean_square_in_numpy if dialect == "numpy" else frame.mean_square_in_framework
    gradient = frame.gradient_of_one if is_one else frame.gradient_of_all
    functions: dict[str, Any] = {
        "objective": square,
        "loss_and_gradient": gradient,
        "simulate": frame.simulate,
        "fit": frame.fit,
        "main": frame.main,
        "parts": frame.parts,
        "placed": frame.placed,
        "driver_at": frame.driver_at,
        "driver_of": frame.driver_of_member if has_stacks else frame.driver_of_single,
        "in_precision": frame.in_precision,
        "compiled_once": frame.compiled_once,
        "outputs": in_numpy.outputs,
        "residuals": in_numpy.residuals,
    }
    if problem.is_likelihood:
        functions["mean_square"] = square
        functions["mean_square_and_gradient"] = gradient
        functions["objective"] = frame.negative_log_likelihood
        functions["loss_and_gradient"] = frame.gradient_of_likelihood
    if problem.priors:
        functions["loss_and_gradient"] = frame.gradient_of_posterior
        functions["objective"] = frame.negative_log_posterior
        functions["prior"] = printed_prior(problem, dialect)
    return functions


def _constants(problem: Problem, objective: Objective, settings: Settings) -> dict[str, Any]:
    solved_by = np.zeros((len(problem.experiments), 2), dtype=int)
    for number, part in enumerate(objective.parts):
        solved_by[part.members, 0] = number
        solved_by[part.members, 1] = range(len(part.members)) if len(part.members) > 1 else -1
    lower, upper = problem.bounds
    return {
        "PROBLEM": problem.name,
        "NAMES": [parameter.name for parameter in problem.parameters],
        "STATES": list(problem.model.states),
        "COLUMNS": list(problem.model.columns),
        "GUESS": problem.guess,
        "LOWER": lower,
        "UPPER": upper,
        "SIZES": problem.sizes,
        "IS_LOG": np.array([parameter.log for parameter in problem.parameters]),
        "SPANS": _known_spans(problem),
        "SOLVED_BY": solved_by,
        "LEAST_LOSS_SIZE": problem.reading_count if problem.is_likelihood else 0,
        "IS_FLOAT64": settings.dtype == "float64",
        "IS_ON_CPU": settings.device == "cpu",
        "POSTERIOR": objective.posterior,
    }


def _known_spans(problem: Problem) -> Array:
    """Gives the first and last time at which each experiment can be simulated.

    A record keeps no switch or event from its last reading on. So a simulation may go past that
    only where the inputs have never switched, and only until they do.
    """
    spans = []
    for experiment, design in zip(problem.experiments, problem.simulation.designs, strict=True):
        last = experiment.times[-1]
        if len(experiment.levels) == 1 and not problem.model.events:
            switches = np.concatenate([[np.inf], *(each.switches() for each in design.signals)])
            last = max(last, switches[switches > experiment.start].min())
        spans.append((experiment.start, last))
    return np.array(spans)


class _Frame:
    """Copies the frame's functions into a bundle, and gives each name that they use its value."""

    def __init__(
        self,
        bundle: Bundle,
        values: Values,
        drivers: list[Driver],
        given: dict[str, Any],
        decorators: dict[str, str],
    ) -> None:
        self._bundle = bundle
        self._values = values
        self._drivers = drivers
        self._given = given
        self._decorators = decorators

    def add_entries(self) -> None:
        for name in ("DRIVERS", *self._given):
            if not hasattr(self._given.get(name), "source"):
                self._bundle.claim(name, (frame.__name__, name))
        self._bundle.imported(Import("numpy", "", "np"))
        # The drivers go first, so that the functions which they call keep their plain names.
        self._values.assign("DRIVERS", self._values.folded(self._drivers, "driver"))
        for name in _ENTRIES:
            self._resolve(name)
        for name in _FACTS:
            self._bundle.move(name, ProgramSection.PROBLEM)

    def _resolve(self, name: str) -> str | None:
        if name == "DRIVERS":
            return name
        if name == "DRIVER":
            return self._values.variable(name, self._values.expression(self._drivers[0], "driver"))
        if name not in self._given:
            return None
        value = self._given[name]
        if hasattr(value, "source"):
            return self._values.variable(name, self._values.expression(value, name))
        if name in self._bundle.definitions:
            return name
        if inspect.isroutine(value) or hasattr(value, "__wrapped__"):
            self._bundle.copy(
                frame.__name__, value.__name__, name, ProgramSection.USE, self._resolve
            )
            if decorator := self._decorators.get(name):
                definition = self._bundle.definitions[name]
                definition.text = f"@{self._resolve(decorator)}\n{definition.text}"
                definition.needs += (decorator,)
        else:
            self._values.assign(name, self._values.expression(value, name))
        return name


def _docstring(backend: Backend, dialect: str) -> str:
    about = f"Fits a model with the very code that odearena times as {backend.name}.\n\n"
    if backend.description:
        about += f"{' '.join(backend.description.split())}.\n\n"
    safe = "".join(x if x.isprintable() or x == "\n" else " " for x in re.sub(r'["\\]', " ", about))
    return f'"""{safe}{_INTRODUCTION.format(kind=_KINDS[dialect])}"""'


def _text(bundle: Bundle, docstring: str, set_up: ProcessSetUp) -> str:
    set_up_lines = _set_up_lines(set_up)
    imports = bundle.imports | ({Import("os")} if set_up_lines else set())
    standard = {x for x in imports if x.module.partition(".")[0] in sys.stdlib_module_names}
    head = [
        [docstring],
        ["from __future__ import annotations"] if bundle.refers_to_itself else [],
        import_lines(standard),
        set_up_lines,
        import_lines(imports - standard),
    ]
    text = "\n\n".join("\n".join(lines) for lines in head if lines)
    for section, definitions in bundle.in_order().items():
        if definitions:
            text += f"\n\n\n# {_HEADINGS[section]}\n"
        was_block = True
        for definition in definitions:
            is_block = bool(re.search("^(def|class) ", definition, re.MULTILINE))
            gap = "\n\n\n" if is_block or was_block else "\n"
            text = text.removesuffix("\n") + gap + definition
            was_block = is_block
    return f'{text}\n\nif __name__ == "__main__":\n    main()\n'


def _set_up_lines(set_up: ProcessSetUp) -> list[str]:
    lines = [
        f"    os.environ.setdefault({literal(name)}, {literal(value)})"
        for name, value in set_up.variables.items()
    ]
    if set_up.cores:
        chosen = f"cores[(os.getpid() + k) % len(cores)] for k in range({set_up.cores})"
        lines += [
            '    if hasattr(os, "sched_setaffinity"):  # as it was timed; try large work without',
            "        cores = sorted(os.sched_getaffinity(0))",
            f"        os.sched_setaffinity(0, {{{chosen}}})",
        ]
    if not lines:
        return []
    comment = "# These must come before the library. A program that imports this one keeps its own."
    return [comment, 'if __name__ == "__main__":', *lines]


def _archive(arrays: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()
