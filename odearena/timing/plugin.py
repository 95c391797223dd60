"""The pytest side: the plug-in behind benches/, and the timed worker that runs them.

Before each turn the worker waits for a message, with the seconds that its trial has left. So the
runner's own work is over before any clock starts.
"""

import os
import signal
import sys
import traceback
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import pytest

from odearena.base.errors import InputError
from odearena.base.requirements import builtin_folder
from odearena.execution.connection import Connection
from odearena.execution.cores import handing_over
from odearena.execution.processes import SCRATCH_VARIABLE
from odearena.measures.bench import Bench
from odearena.measures.cell import DEFAULT_TOL, Cell, Task
from odearena.measures.references import References, references_for
from odearena.measures.scoring import outcome_of
from odearena.programs import runtime
from odearena.reference.time_limit import DEFAULT_SECONDS, limited_to
from odearena.store.columns import DEVICES
from odearena.store.imports import imported
from odearena.store.measurement import Outcome
from odearena.store.variables import recorded_variables
from odearena.timing.trial import Trial, outcome_after

GIVEN = pytest.StashKey[tuple[tuple[Task, ...], Bench]]()  # by the runner, in a timed worker
TRIAL = pytest.StashKey[Trial]()
_TASKS = pytest.StashKey[dict[tuple[str, str], Task]]()
_REFERENCES = pytest.StashKey[dict[tuple[str, str], References]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("odearena")
    group.addoption("--problem", action="append", default=[], help="a name or a path; repeatable")
    group.addoption("--backend", action="append", default=[], help="a name or a path; repeatable")
    group.addoption("--device", choices=DEVICES, default="cpu")
    group.addoption("--tol", type=float, default=DEFAULT_TOL)
    group.addoption("--batch", type=int, default=1, help="sets of parameters to solve at once")
    group.addoption("--stock", action="store_true", help="run JAX without the loop flag")
    group.addoption("--reference-timeout", type=float, default=DEFAULT_SECONDS, metavar="S")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "trial" not in metafunc.fixturenames:
        return
    stash = metafunc.config.stash
    if _TASKS not in stash:
        tasks = stash[GIVEN][0] if GIVEN in stash else _tasks_from_options(metafunc.config)
        stash[_TASKS] = {(task.cell.label, task.measure): task for task in tasks}
    wanted = _measure_of(metafunc.definition)
    metafunc.parametrize("cell", [label for label, measure in stash[_TASKS] if measure == wanted])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """pytest-benchmark before 5.3.1 reads this attribute, which pytest 9.2 no longer has."""
    setattr(item, "_nodeid", item.nodeid)  # noqa: B010


def _tasks_from_options(config: pytest.Config) -> tuple[Task, ...]:
    # A timed worker is given its tasks, and starts sooner without the readers.
    from odearena.catalog.backends import default_backends, find_backends
    from odearena.catalog.problems import CORE_PROBLEMS, load_problems
    from odearena.reference.nearby import off_nominal

    options = {name: config.getoption(name) for name in ("device", "tol", "stock", "batch")}
    try:
        if options["batch"] < 1:
            raise InputError("--batch: should be at least 1")
        problems = load_problems(config.getoption("problem") or CORE_PROBLEMS)
        backends = find_backends(config.getoption("backend"))
    except InputError as error:
        pytest.fail(str(error), pytrace=False)
    os.environ.update(runtime.environment("jax", options["device"], stock=options["stock"]))
    cells = [
        Cell(problem, backend, **options)
        for problem in map(off_nominal, problems)
        for backend in backends or default_backends(problem)
    ]
    return tuple(Task(cell, measure) for cell in cells for measure in cell.measures(()))


def _measure_of(item: pytest.Item) -> str:
    return item.path.stem.removeprefix("test_")


def task_of(item: Any) -> Task:
    task: Task = item.config.stash[_TASKS][item.callspec.params["cell"], _measure_of(item)]
    return task


@pytest.fixture
def trial(request: pytest.FixtureRequest, cell: str, benchmark: Any) -> Trial:
    task = task_of(request.node)
    stash = request.config.stash
    if GIVEN in stash:
        _, bench = stash[GIVEN]
    else:
        # A reference that fails is in no cache, and is not worth a try for each backend.
        solved, key = stash.setdefault(_REFERENCES, {}), (task.cell.problem.name, task.measure)
        if key not in solved:
            with limited_to(request.config.getoption("reference_timeout")):
                solved[key] = references_for([task])
        bench = Bench(solved[key])
    made = request.node.stash[TRIAL] = Trial(task, benchmark, bench)
    return made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """What a backend cannot do, or the machine lacks, is a skip."""
    report = yield
    if call.excinfo and "trial" in getattr(item, "fixturenames", ()):
        outcome = outcome_of(call.excinfo.value)
        if outcome.status in ("unavailable", "unsupported"):
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, f"{outcome.status}: {outcome.reason}")
    return report


class Waiting(NamedTuple):
    """A task waits for its turn."""

    number: int
    progress: float  # −1 before its first call, and then the share of its warm rounds that is done
    news: str = ""  # of long work, for the user


class Finished(NamedTuple):
    number: int
    outcome: Outcome


class Provisional(NamedTuple):
    """The outcome of the task in hand, should its process be lost from here on."""

    outcome: Outcome


@dataclass(eq=False)
class Benches:
    """What a timed worker runs. There it is also the plug-in that talks to the runner."""

    tasks: dict[int, Task]  # by their numbers; their cells differ only in the tolerance
    bench: Bench
    core_file: Path
    cores: list[int]  # the runner's

    def __call__(self, runner: Connection) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # pytest would blame the backend for it
        self._runner, self.bench.give_way = runner, self._wait
        self.bench.keep = lambda outcome: runner.send(Provisional(self._described(outcome)))
        benches = builtin_folder("benches")
        arguments = [
            *{str(benches / f"test_{task.measure}.py") for task in self.tasks.values()},
            # None of the user's configuration, conftest files or plug-ins.
            f"--config-file={os.devnull}",
            f"--rootdir={benches}",
            f"--confcutdir={benches}",
            *("-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider"),
            f"--benchmark-storage={os.environ[SCRATCH_VARIABLE]}",
            "--import-mode=importlib",
            "--assert=plain",
            "--capture=no",
            "--tb=no",
            # Its own lines have paths from the current folder, which may name a home folder.
            *("--quiet", "-rN", "-p", "no:warnings"),
        ]
        sys.exit(pytest.main(arguments, plugins=[self]))

    def pytest_configure(self, config: pytest.Config) -> None:
        self._ours = set(sys.modules)
        config.stash[GIVEN] = (tuple(self.tasks.values()), self.bench)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.sort(key=self._number)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        self._running = self._number(item)
        cell, measure = task_of(item)
        print(f"\n{cell.label}: {measure}")
        self._wait(-1.0)

    def _wait(self, progress: float, news: str = "") -> None:
        with handing_over(self.core_file, self.cores):
            self._runner.send(Waiting(self._running, progress, news))
            seconds = self._runner.receive()
        self.bench.deadline = perf_counter() + seconds

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.when == "call" or (call.when == "setup" and call.excinfo):
            error = call.excinfo.value if call.excinfo else None
            if error:  # now, since the process may not live until pytest's own report
                traceback.print_exception(error)
            outcome = outcome_after(item.stash.get(TRIAL, None), error)
            self._runner.send(Finished(self._number(item), self._described(outcome, error)))

    def _described(self, outcome: Outcome, error: BaseException | None = None) -> Outcome:
        outcome.details["environment"] = recorded_variables(os.environ)
        outcome.details["imported"] = imported(self._ours, error)
        return outcome

    def _number(self, item: pytest.Item) -> int:
        return next(number for number, task in self.tasks.items() if task is task_of(item))
