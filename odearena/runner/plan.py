"""What a run is asked to do, and the cells that follow from it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from odearena.catalog import BackendRef, find_backends, load_problems
from odearena.fitting.optimizer import Optimizer
from odearena.frameworks import runtime
from odearena.measure.cell import DEFAULT_TOL, Cell, Task, default_backends, suits
from odearena.measure.work import backend_digest, digest
from odearena.model.codegen import Framework
from odearena.model.problem import Problem
from odearena.network.recipe import Recipe
from odearena.results.measurement import MEASURES
from odearena.results.provenance import provenance
from odearena.results.variables import speed_variables
from odearena.runner.profiles import FINEST_FLOAT32, SWEEP, TIME_LIMITS, Part
from odearena.workers.crew import Crew


@dataclass(frozen=True, kw_only=True)
class Options:
    profile: str
    device: str  # "cpu", "gpu" or "all"
    optimizer: Optimizer
    max_steps: int | None
    stock: bool
    timeout: float
    reference_timeout: float
    memory: float | None
    repeats: int
    target_error: float | None
    network: Recipe


class Plan:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = tuple(dict.fromkeys(parts))
        self.problems: dict[str, Problem] = {}
        self._pairs: list[tuple[Part, Problem, BackendRef]] = []
        load = cache(lambda asked: load_problems([asked]))
        for part in self.parts:
            asked = [ref for ref in find_backends(part.backends) if ref.name not in part.without]
            for loaded in load_problems(each for one in part.problems for each in load(one)):
                problem = self.problems.setdefault(loaded.name, loaded)
                self._pairs += [(part, problem, ref) for ref in asked or default_backends(problem)]
        self.backends = list(dict.fromkeys(ref for *_, ref in self._pairs))
        frameworks = dict.fromkeys(ref.load().framework for ref in self.backends)
        self.gpu_frameworks: list[Framework] = [each for each in frameworks if each != "numpy"]

    def tasks(self, options: Options, crew: Crew) -> list[Task]:
        """Within a process, the default tolerance comes first, and then the rest from loose on."""
        if options.device == "all":  # each question takes seconds, so they are asked at once
            with ThreadPoolExecutor() as pool:
                pool.map(crew.has_gpu, self.gpu_frameworks)
        asked = [
            (self.parts.index(pair[0]), task)
            for pair in self._pairs
            for task in self._tasks_of(*pair, options, crew)
        ]
        found = {  # of a row that is in several parts, the one with the largest budget
            (task.cell.label, task.measure): task
            for _, task in sorted(asked, key=lambda each: each[1].cell.budget)
        }
        in_order = options.profile in TIME_LIMITS
        turns = {task.cell.process: number * in_order for number, task in reversed(asked)}
        problems = list(self.problems.values())

        def place(task: Task) -> tuple[Any, ...]:
            cell = task.cell
            process = (cell.batch, cell.dtype != "float64", self.backends.index(cell.backend))
            within = (cell.tol != DEFAULT_TOL, -cell.tol, MEASURES.index(task.measure))
            return turns[cell.process], problems.index(cell.problem), *process, cell.device, *within

        tolerances = Counter((cell.process, measure) for cell, measure in found.values())
        return [
            Task(replace(cell, sweep=tolerances[cell.process, measure] > 1), measure)
            for cell, measure in sorted(found.values(), key=place)
        ]

    def _tasks_of(
        self, part: Part, problem: Problem, ref: BackendRef, o: Options, crew: Crew
    ) -> Iterator[Task]:
        # A network that was not asked for by name enters only where it has something to show.
        unasked = ref.is_network and (not part.backends or "all" in part.backends)
        unasked &= ref.name not in part.backends and ref.is_builtin
        tols = part.tols
        if ref.is_network:  # it has no tolerance to sweep
            tols = (DEFAULT_TOL,) if DEFAULT_TOL in tols else tols[:1]
        devices = _devices(ref, o, crew)
        for batch, dtype, device, tol in product(part.batches, part.dtypes, devices, tols):
            if part.tols == SWEEP and dtype == "float32" and tol < FINEST_FLOAT32:
                continue
            shared = (o.optimizer, o.max_steps, o.stock, o.network)
            cell = Cell(problem, ref, device, dtype, tol, *shared, batch, budget=part.budget)
            for measure in cell.measures(part.measures):
                if not unasked or (suits(ref, problem) and not cell.lacks(measure)):
                    yield Task(cell, measure)

    def about(self, options: Options, command: list[str]) -> dict[str, Any]:
        """The content of run.json."""
        backends = [ref.load() for ref in self.backends]
        return provenance(module for each in backends for module in runtime.modules_of(each)) | {
            "command": command,
            "options": asdict(options) | {"parts": [_describe_part(part) for part in self.parts]},
            "problems": {name: _describe(problem) for name, problem in self.problems.items()},
            "backends": {
                each.name: {
                    "description": each.description,
                    "framework": each.framework,
                    "floor": getattr(each, "floor", False),
                }
                for each in backends
            },
        }


def works_of(tasks: Sequence[Task], installed: dict[str, str]) -> dict[str, str]:
    """Each task's key, and the digest under which a stored row may stand for it.

    Limits are no part of it, so that a timeout can be retried with more time.
    """
    backends = {ref: backend_digest(ref, installed) for ref in {cell.backend for cell, _ in tasks}}
    # A batch system gives each job other CUDA_VISIBLE_DEVICES.
    variables = {k: v for k, v in speed_variables().items() if not k.startswith("CUDA_")}
    keys = ((cell.identity(measure)["key"], cell.backend) for cell, measure in tasks)
    return {key: digest(key, backends[backend], variables) for key, backend in keys}


def _devices(backend: BackendRef, options: Options, crew: Crew) -> list[str]:
    if options.device != "all":
        return [options.device]
    framework = backend.load().framework
    return ["cpu", "gpu"] if framework != "numpy" and crew.has_gpu(framework) else ["cpu"]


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
    }
