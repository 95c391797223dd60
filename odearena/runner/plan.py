"""What a run is asked to do, and the cells that follow from it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from odearena.catalog import BackendRef
from odearena.fitting.optimizer import Optimizer
from odearena.frameworks import runtime
from odearena.measure.cell import Cell, runs_by_default
from odearena.model.problem import Problem
from odearena.network.recipe import Recipe
from odearena.results.provenance import provenance
from odearena.runner.probe import find_gpu


@dataclass(frozen=True, kw_only=True)
class Options:
    measures: tuple[str, ...]
    device: str  # "cpu", "gpu" or "all"
    dtypes: tuple[str, ...]
    tols: tuple[float, ...]
    optimizer: Optimizer
    max_steps: int | None
    stock: bool
    timeout: float
    repeats: int
    network: Recipe


@dataclass(frozen=True)
class Plan:
    problems: list[Problem]
    backends: list[BackendRef]
    options: Options
    by_name: bool  # the backends were asked for

    def cells(self) -> list[Cell]:
        o = self.options
        if o.device == "all":  # each question takes seconds, so they are asked at once
            with ThreadPoolExecutor() as pool:
                pool.map(find_gpu, {ref.load().framework for ref in self.backends} - {"numpy"})
        return [
            Cell(problem, backend, device, dtype, tol, o.optimizer, o.max_steps, o.stock, o.network)
            for problem, dtype, tol, backend in product(
                self.problems, o.dtypes, o.tols, self.backends
            )
            if self._enters(backend, problem, tol)
            for device in self._devices(backend)
        ]

    def _enters(self, backend: BackendRef, problem: Problem, tol: float) -> bool:
        if backend.is_network and tol != self.options.tols[0]:  # it has no tolerance to sweep
            return False
        fits = self.options.measures != ("solve",) or not backend.is_network
        return self.by_name or (fits and runs_by_default(backend, problem))

    def about(self, command: list[str]) -> dict[str, Any]:
        """The content of run.json."""
        backends = [ref.load() for ref in self.backends]
        return provenance(module for each in backends for module in runtime.modules_of(each)) | {
            "command": command,
            "options": asdict(self.options),
            "problems": {problem.name: _describe(problem) for problem in self.problems},
            "backends": {
                each.name: {"description": each.description, "framework": each.framework}
                for each in backends
            },
        }

    def _devices(self, backend: BackendRef) -> list[str]:
        if self.options.device != "all":
            return [self.options.device]
        framework = backend.load().framework
        return ["cpu", "gpu"] if framework != "numpy" and find_gpu(framework).present else ["cpu"]


def _describe(problem: Problem) -> dict[str, Any]:
    return {
        "description": problem.description,
        "digest": problem.digest(),
        "parameters": [asdict(parameter) for parameter in problem.parameters],
        "scored": problem.model.scored,
        "readings": problem.reading_count,
        "stiff": problem.stiff,
        "notes": problem.notes,
    }
