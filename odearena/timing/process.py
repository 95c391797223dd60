"""A run's timed process. It starts pytest on the benches, and sends each outcome to the runner.

Before each turn the process waits for a message, with the seconds that its trial has left. So the
runner's own work is over before any clock starts.
"""

import os
import signal
import sys
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import pytest

from odearena.base.requirements import builtin_folder
from odearena.execution.connection import Connection
from odearena.execution.cores import handing_over, on_any_of
from odearena.execution.processes import SCRATCH_VARIABLE
from odearena.measures.task import AnyTask
from odearena.store.imports import imported
from odearena.store.measurement import Outcome
from odearena.store.variables import recorded_variables
from odearena.timing.bench import Bench, Wish
from odearena.timing.plugin import GIVEN_BENCHES, GIVEN_TASKS, TRIAL, task_of
from odearena.timing.trial import outcome_after


class Waiting(NamedTuple):
    """The task of that number waits for its turn.

    Attributes:
        progress: −1 before its first call, and then the share of its warm rounds that is done.
        news: How far long work has come, for the user.
    """

    number: int
    progress: float
    news: str = ""


class Finished(NamedTuple):
    """The task of that number has its outcome."""

    number: int
    outcome: Outcome


class Provisional(NamedTuple):
    """The outcome of the task in hand, should its process be lost from here on."""

    outcome: Outcome


class Wanting(NamedTuple):
    """The task in hand needs more of its references, and waits for them. That is not its time."""

    wish: Wish


@dataclass(eq=False)
class Benches:
    """What a timed worker runs. There it is also the pytest plug-in that talks to the runner.

    Attributes:
        tasks: The tasks by their numbers. They share a backend and its device, dtype and cores.
        by_problem: What the trials of each problem share, by its name.
        core_file: Holds the number of the core on which the latest turn ended.
        cores: The runner's cores.
    """

    tasks: dict[int, AnyTask]
    by_problem: dict[str, Bench]
    core_file: Path
    cores: list[int]

    def __call__(self, runner: Connection) -> None:
        """Runs the tasks' benches, and exits with pytest's status."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # pytest would blame the backend for it
        self._runner = runner
        self._while_untimed = ExitStack()
        for bench in self.by_problem.values():
            bench.give_way = self._wait
            bench.ask = self._ask
            bench.keep = lambda outcome: runner.send(Provisional(self._described(outcome)))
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
        """Hands the tasks to the plug-in, and notes which modules are the harness's own."""
        self._harness_modules = set(sys.modules)
        config.stash[GIVEN_TASKS] = tuple(self.tasks.values())
        config.stash[GIVEN_BENCHES] = self.by_problem

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Puts the tests in the order of the tasks' numbers."""
        items.sort(key=self._number)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        """Names the task in the log, and waits for its first turn."""
        self._running = self._number(item)
        task = task_of(item)
        print(f"\n{task.cell.label}: {task.measure}")
        self._bench = self.by_problem[task.cell.problem.name]
        self._wait(-1.0)
        if self._bench.is_warm_only:  # others are building too, and may be on the same core
            self._while_untimed.enter_context(on_any_of(self.cores))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """Sends the task's outcome, once its test has run or its fixture has failed."""
        error = call.excinfo.value if call.excinfo else None
        if call.when == "call" or (call.when == "setup" and error):
            if error:  # now, since the process may not live until pytest's own report
                traceback.print_exception(error)
            outcome = outcome_after(item.stash.get(TRIAL, None), error)
            self._runner.send(Finished(self._number(item), self._described(outcome, error)))

    def _wait(self, progress: float, news: str = "") -> None:
        self._while_untimed.close()
        with handing_over(self.core_file, self.cores):
            self._runner.send(Waiting(self._running, progress, news))
            seconds_left = self._runner.receive()
        self._bench.deadline = perf_counter() + seconds_left

    def _ask(self, wish: Wish) -> None:
        began = perf_counter()
        self._runner.send(Wanting(wish))
        self._bench.references = self._runner.receive()
        self._bench.deadline += perf_counter() - began

    def _described(self, outcome: Outcome, error: BaseException | None = None) -> Outcome:
        """Adds the process's variables, and the packages that the backend has imported."""
        outcome.details["environment"] = recorded_variables(os.environ)
        outcome.details["imported"] = imported(self._harness_modules, error)
        return outcome

    def _number(self, item: pytest.Item) -> int:
        return next(number for number, task in self.tasks.items() if task is task_of(item))
