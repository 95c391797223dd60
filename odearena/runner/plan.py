"""What a run is asked to do, and the cells that follow from it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from odearena.base.errors import InputError
from odearena.base.hardware import usable_cores
from odearena.catalog.backend_ref import BackendRef
from odearena.catalog.backends import default_backends, find_backends, suits
from odearena.catalog.problems import is_folder, load_folder, load_problems
from odearena.execution.cores import Threads
from odearena.executors.executor import Executor
from odearena.fitting.optimizer import DEFAULT_RATES
from odearena.measures.cell import DEFAULT_TOL, Cell
from odearena.measures.task import Task, tasks_of
from odearena.model.codegen import Framework
from odearena.model.problem import Problem
from odearena.options.shared import flag_of
from odearena.programs.export.program import obstacle
from odearena.programs.runtime import modules_of
from odearena.reference.nearby import off_nominal
from odearena.reference.time_limit import reference_limit
from odearena.runner.options import FINEST_FLOAT32, PROFILES, SWEEP, TIME_LIMITS, Part, RunOptions
from odearena.store.columns import DEVICES
from odearena.store.provenance import digest, provenance
from odearena.store.variables import speed_variables

_RECORDED = (
    *("profile", "device", "max_steps", "stock", "timeout", "reference_timeout", "memory"),
    *("repeats", "target_error", "threads", "time_budget"),
)
# From these sizes on, more cores may pay.
_LARGE_BATCH, _MANY_PARAMETERS, _MANY_STATES = 64, 1000, 100


class Plan:
    """Without problems or backends, it takes the profile's."""

    def __init__(
        self, problems: Sequence[str | Problem], backends: Sequence[str], options: RunOptions
    ) -> None:
        given = options.of_parts()
        given |= {"problems": tuple(problems)} if problems else {}
        given |= {"backends": tuple(backends), "without": ()} if backends else {}
        parts = (replace(part, **given) for part in PROFILES[options.profile])
        self.options, self.parts = options, tuple(dict.fromkeys(parts))
        self.problems: dict[str, Problem] = {}
        self._pairs: list[tuple[Part, Problem, BackendRef]] = []
        self._unread: dict[str, str] = {}
        self._has_folder, load = any(map(is_folder, problems)), cache(self._loaded)
        for part in self.parts:
            asked = [ref for ref in find_backends(part.backends) if ref.name not in part.without]
            for loaded in load_problems(each for one in part.problems for each in load(one)):
                problem = self.problems.setdefault(loaded.name, loaded)
                self._pairs += [(part, problem, ref) for ref in asked or default_backends(problem)]
        self.backends = list(dict.fromkeys(ref for *_, ref in self._pairs))
        # The options that only some measures read, as far as this run has such a measure.
        self._measure_options = {
            name
            for part, problem, ref in self._pairs
            for task in tasks_of(Cell(problem, ref), part.measures)
            for name in task.load_measure().options
        }
        # Where something is trained, --lr need not mean that a fit has a learning rate too.
        has_rate = options.optimizer in DEFAULT_RATES or "lr" not in self._measure_options
        fitting = options if has_rate else replace(options, lr=None)
        self._optimizer, self._config = fitting.methods(self.backends, "lbfgs")
        for name in ("minibatch", "target_loss"):
            if getattr(options, name) and name not in self._measure_options:
                raise InputError(f"{flag_of(name)}: only training has this; add --measure train")
        # A device that is asked for by name is not sought: its rows say why it is absent.
        seeking = (ref for ref in self.backends if ref.device_for(options.device) == "all")
        self.seeking_gpu = list(dict.fromkeys(ref.framework for ref in seeking))
        if not options.scheduler:
            for asked_for in options.threads or ():
                if asked_for != "all" and asked_for > usable_cores():
                    raise InputError(f"--threads: there are only {usable_cores()} cores here")

    def _loaded(self, asked: str | Problem) -> list[Problem]:
        seconds, found = self.options.reference_timeout, []
        in_folder = is_folder(asked) and load_folder(Path(str(asked)), self._unread, seconds)
        for problem in in_folder or load_problems([asked]):
            with reference_limit(seconds, problem.name):
                found.append(off_nominal(problem))
        return found

    def tasks(self, executor: Executor) -> list[Task]:
        on_gpu = executor.with_gpu(self.seeking_gpu)
        asked = [
            (self.parts.index(pair[0]), task)
            for pair in self._pairs
            for task in self._tasks_of(*pair, on_gpu)
        ]
        found = {  # of a row that is in several parts, the one with the largest budget
            (task.cell.label, task.measure): task
            for _, task in sorted(asked, key=lambda each: each[1].cell.budget)
        }
        in_order = self.options.profile in TIME_LIMITS
        turns = {task.cell.process: number * in_order for number, task in reversed(asked)}
        problems = list(self.problems.values())

        def place(task: Task) -> tuple[Any, ...]:
            cell = task.cell
            setting = (cell.batch, cell.dtype != "float64", cell.variant)
            process = (*setting, self.backends.index(cell.backend), cell.device)
            return turns[cell.process], problems.index(cell.problem), *process, *task.place

        tolerances = Counter((cell.process, measure) for cell, measure in found.values())
        return [
            Task(replace(cell, sweep=tolerances[cell.process, measure] > 1), measure)
            for cell, measure in sorted(found.values(), key=place)
        ]

    def _tasks_of(
        self,
        part: Part,
        problem: Problem,
        ref: BackendRef,
        on_gpu: Collection[Framework],
    ) -> Iterator[Task]:
        # A network that was not asked for by name enters only where it has something to show.
        unasked = ref.is_network and (not part.backends or "all" in part.backends)
        unasked &= ref.name not in part.backends and ref.is_builtin
        tols = part.tols
        if ref.is_network:  # it has no tolerance to sweep
            tols = (DEFAULT_TOL,) if DEFAULT_TOL in tols else tols[:1]
        o, present = self.options, DEVICES if ref.framework in on_gpu else ("cpu",)
        devices = present if o.device == "all" else (o.device,)
        for batch, dtype, device, tol in product(part.batches, part.dtypes, devices, tols):
            if part.tols == SWEEP and dtype == "float32" and tol < FINEST_FLOAT32:
                continue
            shared = (self._optimizer, o.max_steps, o.stock, self._config)
            cell = Cell(problem, ref, device, dtype, tol, *shared, batch, budget=part.budget)
            cell = replace(cell, training=o.training())
            threads_to_try = part.threads or self._threads_for(cell, on_gpu)
            tasks = tasks_of(cell, part.measures)
            for (k, threads), task in product(enumerate(threads_to_try), tasks):
                if not unasked or (suits(ref, problem) and not task.obstacle()):
                    yield Task(replace(cell, threads=threads, is_variant=k > 0), task.measure)

    def _threads_for(self, cell: Cell, on_gpu: Collection[Framework]) -> tuple[Threads, ...]:
        """Small work is faster on one core, where no thread hands it to another.

        A GPU is set against the CPU at its best, so its rivals try both at any size.
        """
        if cell.device != "cpu":
            return ("all",)
        problem, has_more = cell.problem, usable_cores() > 1 or bool(self.options.scheduler)
        is_large = (
            max(cell.batch, len(problem.experiments)) >= _LARGE_BATCH
            or len(problem.parameters) >= _MANY_PARAMETERS
            or len(problem.model.states) >= _MANY_STATES
        )
        tries_both = is_large or self._is_rival_of_gpu(cell, on_gpu)
        return (1, "all") if tries_both and has_more else (1,)

    def _is_rival_of_gpu(self, cell: Cell, on_gpu: Collection[Framework]) -> bool:
        """Whether the report will compare a GPU's row with this one, along a range of sizes."""
        if self.options.profile == "gpu":  # Its rehearsal measures the same rows without a card.
            return True
        if not on_gpu or self.options.device != "all" or cell.backend.is_network:
            return False
        if cell.backend.framework not in on_gpu and not cell.backend.is_baseline:
            return False
        family = cell.problem.name.partition(":")[0]
        for part, problem, _ in self._pairs:
            has_sizes = ":" in problem.name or max(part.batches) > 1
            if has_sizes and problem.name.partition(":")[0] == family:
                return True
        return False

    def about(self, command: list[str]) -> dict[str, Any]:
        """The content of run.json."""
        options = {name: getattr(self.options, name) for name in _RECORDED} | {
            "optimizer": asdict(self._optimizer),
            "network": asdict(self._config),
            "parts": [_describe_part(part) for part in self.parts],
        }
        if "minibatch" in self._measure_options:
            options["training"] = asdict(self.options.training())
        is_collection = self._has_folder or sum(p.is_nominal for p in self.problems.values()) > 1
        return provenance(module for each in self.backends for module in modules_of(each)) | {
            **({"collection": {"unread": self._unread}} if is_collection else {}),
            "command": command,
            "options": options,
            "problems": {name: _describe(problem) for name, problem in self.problems.items()},
            "backends": {
                each.name: {
                    "description": each.description,
                    "framework": each.framework,
                    "floor": each.is_baseline,
                    "exports": each.has_program,
                }
                for each in self.backends
            },
        }


def works_of(tasks: Sequence[Task], installed: dict[str, str]) -> dict[str, str]:
    """Each task's key, and the digest under which a stored row may stand for it.

    Limits are no part of it, so that a timeout can be retried with more time.
    """
    backends = {ref: ref.digest(installed) for ref in {cell.backend for cell, _ in tasks}}
    # A batch system gives each job other cards and paths, in most of CUDA's variables.
    variables = {
        name: value
        for name, value in speed_variables().items()
        if not name.startswith("CUDA_") or name in ("CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING")
    }
    keys = ((task.identity()["key"], task.cell.backend) for task in tasks)
    return {key: digest(key, backends[backend], variables) for key, backend in keys}


def _describe_part(part: Part) -> dict[str, Any]:
    names = tuple(each if isinstance(each, str) else each.name for each in part.problems)
    return asdict(replace(part, problems=names))


def _describe(problem: Problem) -> dict[str, Any]:
    fitted = problem.parameters if problem.has_optimum else ()  # others may be thousands
    return {
        "description": problem.description,
        "digest": problem.digest(),
        "parameters": [asdict(parameter) for parameter in fitted],
        "scored": tuple(problem.scores) if fitted else (),
        "readings": problem.reading_count,
        "stiff": problem.stiff,
        "notes": problem.notes,
        "source": "" if obstacle(problem) else problem.source,  # for `odearena export`
    }
