"""What a run is asked to do, and the cells that follow from it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from odearena.base.errors import InputError
from odearena.base.hardware import usable_cores
from odearena.calls.script import Script
from odearena.catalog.backend_ref import BackendRef
from odearena.catalog.backends import default_backends, find_backends, suits
from odearena.catalog.entrants import entrants
from odearena.catalog.problems import is_folder, load_folder, load_problems
from odearena.execution.cores import Threads
from odearena.executors.executor import Executor
from odearena.fitting.optimizer import DEFAULT_RATES
from odearena.measures.cell import DEFAULT_TOL, Cell
from odearena.measures.task import AnyTask, Task, tasks_of
from odearena.model.codegen import Framework
from odearena.model.problem import Problem
from odearena.options.shared import flag_of
from odearena.programs.runtime import modules_of
from odearena.reference.nearby import off_nominal
from odearena.reference.time_limit import reference_limit
from odearena.report.recommendation import DEFAULT_CALLS
from odearena.runner.options import (
    FINEST_FLOAT32,
    PROFILES,
    SWEEP,
    TIME_LIMITS,
    ProfilePart,
    RunOptions,
)
from odearena.runner.race import Race
from odearena.runner.script_plan import ScriptPlan
from odearena.store.columns import DEFAULT_TARGETS, DEVICES, tolerance_for
from odearena.store.provenance import digest, provenance
from odearena.store.variables import speed_variables

# These options are stored in run.json as they were given.
_RECORDED = (
    "profile",
    "device",
    "max_steps",
    "stock",
    "timeout",
    "reference_timeout",
    "memory",
    "repeats",
    "target_error",
    "calls",
    "threads",
    "time_budget",
)
# From these sizes on, more cores may pay.
_LARGE_BATCH = 64
_MANY_PARAMETERS = 1000
_MANY_STATES = 100
# Fewer cores than these gain too little to be worth the time of a race.
_CORES_IN_A_RACE = 4


class _Pairing(NamedTuple):
    """A problem and a backend that a part of the profile asks for."""

    part: ProfilePart
    problem: Problem
    backend: BackendRef


class Plan:
    """The problems and backends of a run, loaded and checked against its options.

    Where no problems or no backends are given, it takes the profile's. The gate needs the same
    rows each time, at the same tolerances, so that a loss of accuracy shows. So with `is_for_gate`
    nothing is tuned and nothing races, and no backend is set against a script's own call.

    Attributes:
        is_race: Every library enters on the problems, and those that are far behind are dropped.
    """

    def __init__(
        self,
        subjects: Sequence[str | Problem | Script],
        backends: Sequence[str],
        options: RunOptions,
        *,
        is_for_gate: bool = False,
    ) -> None:
        self.options = options
        problems = [subject for subject in subjects if not isinstance(subject, Script)]
        self.scripts = [
            ScriptPlan(subject, find_backends(backends), options, is_alone=is_for_gate)
            for subject in subjects
            if isinstance(subject, Script)
        ]
        has_only_scripts = self.scripts and not problems
        self.parts = () if has_only_scripts else _parts_for(problems, backends, options)
        if is_for_gate:
            self.parts = tuple(
                replace(part, tols=part.tols or (DEFAULT_TOL,)) for part in self.parts
            )
        self.is_race = bool(problems) and not any(part.backends or part.tols for part in self.parts)
        self.problems: dict[str, Problem] = {}
        self._unread: dict[str, str] = {}  # the cause for each of a folder's that cannot be read
        self._has_folder = any(map(is_folder, problems))
        self._pairings = list(self._load_pairings())
        self.backends = list(dict.fromkeys(pairing.backend for pairing in self._pairings))
        for script_plan in self.scripts:
            self.backends += [ref for ref in script_plan.backends if ref not in self.backends]

        # The options that only some measures read, as far as this run has such a measure.
        self._measure_options = {
            name
            for part, problem, ref in self._pairings
            for task in tasks_of(Cell(problem, ref), part.measures)
            for name in task.load_measure().options
        }
        # Where something is trained, --lr need not mean that a fit has a learning rate too.
        has_rate = options.optimizer in DEFAULT_RATES or "lr" not in self._measure_options
        fitting = options if has_rate else replace(options, lr=None)
        self._optimizer, self._config = fitting.methods(self.backends, "lbfgs")
        self._check_options()

        # A device that is asked for by name is not sought: its rows say why it is absent.
        paired = (pairing.backend for pairing in self._pairings)
        seeking = (ref for ref in paired if ref.device_for(options.device) == "all")
        self.seeking_gpu = list(dict.fromkeys(ref.framework for ref in seeking))

    def _load_pairings(self) -> Iterator[_Pairing]:
        """Loads each part's problems into `problems`, and pairs them with that part's backends."""
        load = cache(self._load)
        for part in self.parts:
            backends = [ref for ref in find_backends(part.backends) if ref.name not in part.without]
            problems = (problem for asked in part.problems for problem in load(asked))
            for loaded in load_problems(problems):
                problem = self.problems.setdefault(loaded.name, loaded)
                by_default = entrants if self.is_race else default_backends
                for ref in backends or by_default(problem):
                    yield _Pairing(part, problem, ref)

    def _load(self, asked: str | Problem) -> list[Problem]:
        """Returns the problems that one name, file or folder stands for, ready to be measured."""
        seconds = self.options.reference_timeout
        problems: Iterable[Problem]
        if is_folder(asked):
            problems = load_folder(Path(str(asked)), self._unread, seconds)
        else:
            problems = load_problems([asked])
        ready = []
        for problem in problems:
            with reference_limit(seconds, problem.name):
                ready.append(off_nominal(problem))
        return ready

    def _check_options(self) -> None:
        """Refuses an option that none of the measures reads, and more cores than there are."""
        options = self.options
        names = Counter([*self.problems, *(plan.script.name for plan in self.scripts)])
        for name, count in names.items():
            if count > 1:
                raise InputError(f"another problem or script is named {name!r} too; rename one")
        for name in ("minibatch", "target_loss"):
            if getattr(options, name) and name not in self._measure_options:
                raise InputError(f"{flag_of(name)}: only training has this; add --measure train")
        if not options.scheduler:
            for threads in options.threads or ():
                if threads != "all" and threads > usable_cores():
                    raise InputError(f"--threads: there are only {usable_cores()} cores here")

    def tasks(self, executor: Executor) -> list[AnyTask]:
        """Returns a task for each row of the run, in the order in which they are measured."""
        of_scripts = [task for script_plan in self.scripts for task in script_plan.tasks()]
        return [*of_scripts, *self._tasks_of_problems(executor)]

    def _tasks_of_problems(self, executor: Executor) -> list[Task]:
        on_gpu = executor.with_gpu(self.seeking_gpu)
        asked = []
        first_part: dict[str, int] = {}  # the number of the first that asks for each process
        for pairing in self._pairings:
            part_number = self.parts.index(pairing.part)
            for task in self._tasks_of(pairing, on_gpu):
                asked.append(task)
                first_part.setdefault(task.cell.process, part_number)
        # Of a row that is in several parts, the task with the largest budget is kept.
        asked.sort(key=lambda task: task.cell.budget)
        distinct = {(task.cell.label, task.measure): task for task in asked}.values()

        keeps_parts_in_order = self.options.profile in TIME_LIMITS
        problems = list(self.problems.values())
        backends_of = dict.fromkeys(self.problems, self.backends)
        if self.is_race:  # in which the order of the entrants matters
            backends_of = {problem.name: entrants(problem) for problem in problems}

        def order(task: Task) -> tuple[Any, ...]:
            cell = task.cell
            return (
                first_part[cell.process] if keeps_parts_in_order else 0,
                problems.index(cell.problem),
                cell.batch,
                cell.dtype != "float64",
                cell.variant,
                backends_of[cell.problem.name].index(cell.backend),
                cell.device,
                *task.place,
            )

        fixed = (task for task in distinct if not task.cell.target)
        tolerance_counts = Counter((cell.process, measure) for cell, measure in fixed)
        tasks = []
        for cell, measure in sorted(distinct, key=order):
            is_sweep = not cell.target and tolerance_counts[cell.process, measure] > 1
            tasks.append(Task(replace(cell, sweep=is_sweep), measure))
        return tasks

    def _tasks_of(self, pairing: _Pairing, on_gpu: Collection[Framework]) -> Iterator[Task]:
        part, problem, ref = pairing
        # A network that was not asked for by name enters only where it has something to show.
        is_one_of_many = not part.backends or "all" in part.backends
        is_unasked_network = (
            ref.is_network and ref.is_builtin and is_one_of_many and ref.name not in part.backends
        )
        if is_unasked_network and not suits(ref, problem):
            return
        for cell in self._cells_of(pairing, on_gpu):
            tasks = tasks_of(cell, part.measures)
            if self.is_race and not part.measures:  # whose answer has no use for a solve
                tasks = [task for task in tasks if task.measure != "solve"]
            if is_unasked_network:
                tasks = [task for task in tasks if not task.obstacle()]
            for number, threads in enumerate(part.threads or self._threads_for(cell, on_gpu)):
                on_threads = replace(cell, threads=threads, is_variant=number > 0)
                for task in tasks:
                    yield Task(on_threads, task.measure)

    def _cells_of(self, pairing: _Pairing, on_gpu: Collection[Framework]) -> Iterator[Cell]:
        """Yields a cell for each batch size, dtype, device and tolerance, without its threads."""
        part, problem, ref = pairing
        options = self.options
        tols = part.tols
        if ref.is_network:  # it has no tolerance to sweep
            tols = (DEFAULT_TOL,) if DEFAULT_TOL in tols else tols[:1]
        present = DEVICES if ref.framework in on_gpu else ("cpu",)
        devices = present if options.device == "all" else (options.device,)
        for batch, dtype, device, tol in product(
            part.batches, part.dtypes, devices, tols or [None]
        ):
            is_unsupported = ref.framework == "numpy" and (device, dtype) != ("cpu", "float64")
            if self.is_race and is_unsupported:
                continue
            target = None
            if tol is None:
                target = options.target_error or DEFAULT_TARGETS[dtype]
                tol = tolerance_for(target)
            elif part.tols == SWEEP and dtype == "float32" and tol < FINEST_FLOAT32:
                continue
            yield Cell(
                problem=problem,
                backend=ref,
                device=device,
                dtype=dtype,
                tol=tol,
                target=target,
                optimizer=self._optimizer,
                max_steps=options.max_steps,
                stock=options.stock,
                config=self._config,
                batch=batch,
                budget=part.budget,
                training=options.training(),
            )

    def _threads_for(self, cell: Cell, on_gpu: Collection[Framework]) -> tuple[Threads, ...]:
        """Returns the numbers of cores to measure the cell on.

        Small work is faster on one core, where no thread hands it to another. A GPU is set against
        the CPU at its best, so its rivals try both at any size.
        """
        if cell.device != "cpu":
            return ("all",)
        problem = cell.problem
        enough_cores = _CORES_IN_A_RACE if self.is_race else 2
        has_more_cores = usable_cores() >= enough_cores or bool(self.options.scheduler)
        is_large = (
            max(cell.batch, len(problem.experiments)) >= _LARGE_BATCH
            or len(problem.parameters) >= _MANY_PARAMETERS
            or len(problem.model.states) >= _MANY_STATES
        )
        tries_both = is_large or self._is_rival_of_gpu(cell, on_gpu)
        return (1, "all") if tries_both and has_more_cores else (1,)

    def _is_rival_of_gpu(self, cell: Cell, on_gpu: Collection[Framework]) -> bool:
        """Tells whether the report will compare a GPU's row with this one, over several sizes."""
        if self.options.profile == "gpu":  # Its rehearsal measures the same rows without a card.
            return True
        if not on_gpu or self.options.device != "all" or cell.backend.is_network:
            return False
        if cell.backend.framework not in on_gpu and not cell.backend.is_baseline:
            return False
        family = cell.problem.name.partition(":")[0]
        for part, problem, _ in self._pairings:
            has_sizes = ":" in problem.name or max(part.batches) > 1
            if has_sizes and problem.name.partition(":")[0] == family:
                return True
        return False

    def race_on(self, subject: Problem | Script) -> Race | None:
        """Returns the contests among its backends, unless those were named and so must be timed."""
        calls = self.options.calls or DEFAULT_CALLS
        for script_plan in self.scripts:
            if script_plan.script is subject:
                call = script_plan.script.call
                return Race(calls, call.library, call.framework) if script_plan.is_race else None
        return Race(calls) if self.is_race else None

    def about(self, command: list[str]) -> dict[str, Any]:
        """Returns the content of run.json."""
        options = {name: getattr(self.options, name) for name in _RECORDED} | {
            "optimizer": asdict(self._optimizer),
            "network": asdict(self._config),
            "parts": [_describe_part(part) for part in self.parts],
        }
        if "minibatch" in self._measure_options:
            options["training"] = asdict(self.options.training())

        about = provenance(module for ref in self.backends for module in modules_of(ref))
        petab_count = sum(problem.is_nominal for problem in self.problems.values())
        if self._has_folder or petab_count > 1:
            about["collection"] = {"unread": self._unread}
        problems = {name: _describe_problem(problem) for name, problem in self.problems.items()}
        for script_plan in self.scripts:
            problems[script_plan.script.name] = script_plan.about()
            about["imported"] = about.get("imported", {}) | dict(script_plan.script.call.imported)
        return about | {
            "command": command,
            "options": options,
            "problems": problems,
            "backends": {ref.name: _describe_backend(ref) for ref in self.backends},
        }


def _parts_for(
    problems: Sequence[str | Problem], backends: Sequence[str], options: RunOptions
) -> tuple[ProfilePart, ...]:
    """Returns the profile's distinct parts, with what the user gave in place of their own."""
    given = options.overrides()
    if problems:
        given["problems"] = tuple(problems)
    if backends:
        given["backends"] = tuple(backends)
        given["without"] = ()
    return tuple(dict.fromkeys(replace(part, **given) for part in PROFILES[options.profile]))


def works_of(tasks: Sequence[AnyTask], installed: dict[str, str]) -> dict[str, str]:
    """Returns each task's key with its work, a digest that a stored row must have to stand for it.

    Limits are no part of it, so that a timeout can be retried with more time.
    """
    backends = {task.cell.backend for task in tasks}
    code_digests = {ref: ref.digest(installed) for ref in backends}
    # A batch system gives each job other cards and paths, in most of CUDA's variables.
    variables = {
        name: value
        for name, value in speed_variables().items()
        if not name.startswith("CUDA_") or name in ("CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING")
    }
    works = {}
    for task in tasks:
        key = task.identity()["key"]
        works[key] = digest(key, code_digests[task.cell.backend], variables)
    return works


def _describe_backend(ref: BackendRef) -> dict[str, Any]:
    return {
        "description": ref.description,
        "framework": ref.framework,
        "floor": ref.is_baseline,
        "exports": ref.has_program,
        "library": ref.library,
    }


def _describe_part(part: ProfilePart) -> dict[str, Any]:
    names = tuple(asked if isinstance(asked, str) else asked.name for asked in part.problems)
    return asdict(replace(part, problems=names))


def _describe_problem(problem: Problem) -> dict[str, Any]:
    fitted = problem.parameters if problem.has_optimum else ()  # others may be thousands
    return {
        "description": problem.description,
        "digest": problem.digest(),
        "parameters": [asdict(parameter) for parameter in fitted],
        "scored": tuple(problem.scores) if fitted else (),
        "readings": problem.reading_count,
        "stiff": problem.stiff,
        "trap": problem.is_trap,
        "has_switches": any(len(experiment.edges) > 2 for experiment in problem.experiments),
        "notes": problem.notes,
        "source": problem.source,  # for `odearena export`
    }
