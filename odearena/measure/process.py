"""A timed worker: runs the bench files under pytest, and tells the runner how each went.

Before each trial it waits for a message, with the seconds that it may take. So the runner's own
work is over before any clock starts.
"""

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import pytest

from odearena.execution.connection import SCRATCH_VARIABLE, Connection
from odearena.hardware import handing_over
from odearena.measure.cell import Task
from odearena.measure.plugin import GIVEN, TRIAL, task_of
from odearena.measure.trial import Bench, outcome_after
from odearena.requirements import builtin_folder
from odearena.store.installation import speed_variables
from odearena.store.measurement import Outcome
from odearena.store.provenance import imported


class Waiting(NamedTuple):
    """A task waits for its turn."""

    number: int
    progress: float  # −1 before its first call, and then the share of its warm rounds that is done


class Finished(NamedTuple):
    number: int
    outcome: Outcome


def run_benches(
    tasks: Mapping[int, Task], bench: Bench, core_file: Path | None, runner: Connection
) -> None:
    """The tasks are by their numbers, and their cells differ only in the tolerance."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # pytest would take it for the backend's fault
    benches = builtin_folder("benches")
    arguments = [
        *{str(benches / f"test_{task.measure}.py") for task in tasks.values()},
        # None of the user's configuration, conftest files or plug-ins.
        f"--config-file={os.devnull}",
        f"--rootdir={benches}",
        f"--confcutdir={benches}",
        *("-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider"),
        f"--benchmark-storage={os.environ[SCRATCH_VARIABLE]}",
        "--import-mode=importlib",
        "--assert=plain",
        "--capture=no",
        "--tb=native",
        "--verbose",
    ]
    sys.exit(pytest.main(arguments, plugins=[_Reporter(tasks, bench, core_file, runner)]))


class _Reporter:
    def __init__(
        self, tasks: Mapping[int, Task], bench: Bench, core_file: Path | None, runner: Connection
    ) -> None:
        self._tasks, self._bench, self._core_file, self._runner = tasks, bench, core_file, runner
        self._ours, self._running = set(sys.modules), 0
        bench.give_way = self._wait if core_file else None

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[GIVEN] = (tuple(self._tasks.values()), self._bench)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.sort(key=self._number)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        self._running = self._number(item)
        self._wait(-1.0)

    def _wait(self, progress: float) -> None:
        with handing_over(self._core_file) if self._core_file else nullcontext():
            self._runner.send(Waiting(self._running, progress))
            seconds = self._runner.receive()
        self._bench.deadline = perf_counter() + seconds

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.when == "call" or (call.when == "setup" and call.excinfo):
            error = call.excinfo.value if call.excinfo else None
            outcome = outcome_after(item.stash.get(TRIAL, None), error)
            outcome.details["environment"] = speed_variables()
            outcome.details["imported"] = imported(already=self._ours)
            self._runner.send(Finished(self._number(item), outcome))

    def _number(self, item: pytest.Item) -> int:
        return next(number for number, task in self._tasks.items() if task is task_of(item))
