"""A study from start to end: hands its missing tasks to an executor, and stores each result."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from odearena.base.errors import InputError, StoppedError
from odearena.base.progress import Counters
from odearena.base.terminal import tell
from odearena.catalog.backend_ref import BackendRef, libraries
from odearena.catalog.backends import PLAIN_SOLVER, find_backends, forget_backends
from odearena.catalog.problems import load_problem, tell_notes
from odearena.execution.limits import Limits
from odearena.execution.log import where
from odearena.execution.worker import WorkerFailure
from odearena.executors.executor import Executor, Job
from odearena.inference.calibration import Calibration
from odearena.inference.ensemble import EnsembleStudy
from odearena.inference.fitter import failure
from odearena.inference.options import (
    CalibrationOptions,
    EnsembleOptions,
    RobustnessOptions,
    StudyOptions,
)
from odearena.inference.robustness import Robustness, grid_of
from odearena.inference.study import Request, StudyPlan
from odearena.measures.cell import Cell
from odearena.measures.task import Task
from odearena.model.problem import Problem
from odearena.programs import runtime
from odearena.reference.simulate import require_truth, with_nominal_truth
from odearena.report.compose import Caller, write_report
from odearena.store.folder import safe_name
from odearena.store.imports import Fingerprint, imported
from odearena.store.provenance import as_installed, digest, provenance
from odearena.store.study import OpenStudy, Result, Study
from odearena.store.variables import added_flags

# A solver's small matrices gain nothing from threads, and workers would fight over the cores.
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def run_study(options: StudyOptions, caller: Caller) -> Study:
    options.check_long_work(has_checkpoint=bool(options.checkpoint))
    problem = load_problem(options.problem, options.data)
    if not isinstance(options, EnsembleOptions):
        problem = with_nominal_truth(problem)
    forget_backends()
    refs = find_backends(options.backend or [PLAIN_SOLVER[problem.stiff]])
    plan = _planned(problem, refs, options)
    values = {
        "command": "study",
        "kind": options.kind,
        **vars(options),
        **options.pinn,
        "pinn": None,
    }
    about = provenance([]) | {
        "kind": options.kind,
        "command": caller.command,
        "options": {
            k: str(v) if isinstance(v, Path) else v for k, v in values.items() if v is not None
        },
        "network": asdict(plan.request.cells[0].config)
        if any(r.is_network for r in refs)
        else None,
        "grid": plan.grid if isinstance(plan, Robustness) else {},
        "problem": {"name": problem.name, "digest": problem.digest(), "time": problem.time_label},
    }
    refs = [cell.backend for cell in plan.request.cells]  # a study may add a baseline
    if any(ref.framework == "jax" for ref in refs):
        used = runtime.environment("jax", options.device, stock=options.stock)
        about["added"] = added_flags(os.environ, used)
    with options.executor(refs, options.device) as executor, options.output("study") as output:
        installed = executor.installation(libraries(refs))
        about = as_installed(about, installed, cluster=not executor.is_local)
        resume = options.resume and not options.overwrite
        with OpenStudy.begun(output, about, resume=resume) as study:
            if resume:
                study.journal.resume(executor.still_current, retry=options.retry)
            runner = StudyRunner(plan, study, installed)
            if options.resume and options.out:
                tell(f"{runner.done} of {runner.total} tasks are done already")
            try:
                with Counters() as counters:
                    runner.run(executor, Limits(options.timeout, options.memory), counters)
            except (KeyboardInterrupt, StoppedError):
                if runner.done:
                    runner.conclude(caller)
                raise
            return runner.conclude(caller)


def _planned(problem: Problem, refs: list[BackendRef], options: StudyOptions) -> StudyPlan:
    cells, with_jacobian = options.cells(problem, refs, options.tol)
    if not problem.has_optimum:
        obstacle = Task(cells[0], "fit").obstacle()
        raise InputError(f"{options.problem}: {obstacle} with `odearena run`")
    if not isinstance(options, EnsembleOptions):
        require_truth(problem)
    if options.scheduler and (options.checkpoint or options.tensorboard):
        raise InputError("--checkpoint and --tensorboard: a cluster's workers cannot write here")
    tell_notes(problem)
    request = Request(problem, cells, with_jacobian, options.callbacks(refs), cells[0].config.seed)
    if isinstance(options, EnsembleOptions):
        return EnsembleStudy(request, options.members)
    if isinstance(options, CalibrationOptions):
        return Calibration(request, options.datasets, options.members, resample=options.bootstrap)
    assert isinstance(options, RobustnessOptions)
    return Robustness(request, grid_of(problem, options.vary), options.datasets)


@dataclass
class _Tasks:
    """Those of one cell."""

    cell: Cell
    work: str
    is_warm: bool = False  # its process has the backend's code already


class StudyRunner:
    def __init__(self, plan: StudyPlan, study: OpenStudy, installed: dict[str, str]) -> None:
        self._plan = plan
        self._study = study
        self._started = time.time()
        self._by_backend = {
            cell.backend.name: _Tasks(cell, self._work(cell, installed))
            for cell in plan.request.cells
        }
        self.total = sum(map(plan.count, plan.request.cells))
        self.done = self.total - sum(len(self._missing(each)) for each in self._by_backend.values())
        self.hosts: dict[str, str] = {}  # those of the results that were read, with their hardware

    def run(self, executor: Executor, limits: Limits, counters: Counters) -> None:
        jobs: dict[Job, _Tasks] = {}
        for tasks in self._by_backend.values():
            cell, backend = tasks.cell, tasks.cell.backend
            log = self._study.logs / f"{safe_name(backend.name)}.log"
            threads = {} if backend.is_network else dict.fromkeys(_ONE_THREAD, "1")
            variables = {name: os.environ.get(name, one) for name, one in threads.items()}
            handler = _Performer(self._plan, cell)
            device = backend.device_for(cell.device)
            how = (limits, variables, counters.show)
            jobs[Job(handler, self._missing(tasks), log, device, False, *how)] = tasks
        with closing(executor.run(jobs)) as replies:
            for job, number, answer, place, _ in replies:
                tasks, is_lost = jobs[job], isinstance(answer, WorkerFailure)
                if executor.is_local and not tasks.is_warm:
                    tasks.cell.backend.require_unchanged()
                tasks.is_warm = not is_lost
                result = _of_failure(answer, job.log) if is_lost else answer
                if is_lost and executor.is_local:
                    result["code"] = tasks.cell.backend.fingerprints({}, self._started)
                self._study.add(
                    self._key(tasks, number), result | (place._asdict() if place else {})
                )
                self.done += 1
                text = f"{tasks.cell.backend.name}: {self._plan.unit}"
                counters.show("fits", self.done, self.total, text)

    def conclude(self, caller: Caller) -> Study:
        findings = self._plan.findings(self.results)
        if self.done < self.total:
            share = f"{self.done} of its {self.total} tasks"
            findings.notes.append(f"The study was interrupted, and holds only {share}.")
        facts = {"shown": findings.shown, "notes": findings.notes, "hosts": self.hosts}
        stored = self._study.finish(findings.tables, **facts)
        caller.show(write_report(stored.folder, studies=[stored]), stored.folder)
        return stored

    def results(self, cell: Cell) -> Iterator[tuple[int, Result]]:
        tasks, journal = self._by_backend[cell.backend.name], self._study.journal
        for number in range(self._plan.count(cell)):
            if (key := self._key(tasks, number)) in journal:
                if "host" in (result := journal[key]):
                    self.hosts[result["host"]] = result["hardware"]
                yield number, result

    def _work(self, cell: Cell, installed: dict[str, str]) -> str:
        request, problem = self._plan.request, self._plan.request.problem
        simulation = vars(problem.simulation) | {"grid": None}  # a task names its own point
        return digest(
            [
                type(self._plan).__name__,
                Task(cell, "fit").identity()["key"],
                simulation,
                request.seed,
            ],
            [request.with_jacobian, cell.backend.digest(installed)],
        )

    def _key(self, tasks: _Tasks, number: int) -> str:
        return digest(tasks.work, number, self._plan.settings(tasks.cell, number))

    def _missing(self, tasks: _Tasks) -> deque[int]:
        numbers = range(self._plan.count(tasks.cell))
        return deque(n for n in numbers if self._key(tasks, n) not in self._study.journal)


class _Performer:
    """Does a cell's tasks in a worker, and adds the fingerprints of what that has imported."""

    def __init__(self, plan: StudyPlan, cell: Cell) -> None:
        self._plan = plan
        self._cell = cell
        self._already: set[str] = set()  # the modules that came before the backend's
        self._started = 0.0
        self._modules = 0  # their number, when the fingerprints were taken
        self._code: list[Fingerprint] = []

    def __call__(self, number: int) -> Result:
        if not self._already:
            self._already = set(sys.modules)
            self._started = time.time()
        raised = None
        try:
            result = self._plan.perform(self._cell, number)
        except Exception as error:  # whatever a library raises
            raised = error
            answer = failure(self._cell, error)
            result = {"status": answer.status, "reason": answer.reason}
        if len(sys.modules) != self._modules:
            found = imported(self._already, raised)
            paths = {name: each["path"] for name, each in found.items()}
            self._code = self._cell.backend.fingerprints(paths, self._started)
            self._modules = len(sys.modules)
        return result | {"code": self._code}


def _of_failure(lost: WorkerFailure, log: Path) -> Result:
    reason = lost.reason + f"; {where(log)}" * (log.exists() and lost.status != "unavailable")
    return {"status": lost.status, "reason": reason, "lost": True}
