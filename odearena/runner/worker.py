"""A cell's process: runs the bench files under pytest, and tells the runner how each went.

Standard output carries one JSON event a line. All that anything else prints goes to the log.
Before each trial it waits for a line on standard input, with the seconds that it may take. So the
runner's own work is over before any clock starts. A job in turns waits between warm rounds too.
"""

import os
import pickle
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any

import pytest

from odearena.catalog import builtin_folder
from odearena.hardware import handing_over
from odearena.measure.plugin import JOB, TRIAL, Job, task_of
from odearena.measure.trial import outcome_after
from odearena.results.provenance import imported
from odearena.results.variables import speed_variables
from odearena.workers.child import Parent


class _Reporter:
    def __init__(self, job: Job, runner: Parent) -> None:
        self._job, self._runner = job, runner
        self._ours = set(sys.modules)
        job.bench.give_way = self._give_way if job.core_file else None

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[JOB] = self._job

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.sort(key=self._number)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        self._wait(started=self._number(item))

    def _give_way(self, progress: float) -> None:
        self._wait(paused=progress)

    def _wait(self, **event: Any) -> None:
        with handing_over(self._job.core_file) if self._job.core_file else nullcontext():
            self._runner.send(**event)
            seconds = self._runner.listen()
        self._job.bench.deadline = perf_counter() + seconds

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.when == "call" or (call.when == "setup" and call.excinfo):
            error = call.excinfo.value if call.excinfo else None
            outcome = outcome_after(item.stash.get(TRIAL, None), error)
            outcome.details["environment"] = speed_variables()
            outcome.details["imported"] = imported(already=self._ours)
            self._runner.send(finished=self._number(item), outcome=asdict(outcome))

    def _number(self, item: pytest.Item) -> int:
        return self._job.tasks.index(task_of(item))


def main(job_file: Path) -> int:
    runner = Parent()
    job: Job = pickle.loads(job_file.read_bytes())
    benches = builtin_folder("benches")
    arguments = [
        *(str(benches / f"test_{measure}.py") for measure in {task.measure for task in job.tasks}),
        # None of the user's configuration, conftest files or plug-ins.
        f"--config-file={os.devnull}",
        f"--rootdir={benches}",
        f"--confcutdir={benches}",
        *("-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider"),
        f"--benchmark-storage={job_file.parent}",
        "--import-mode=importlib",
        "--assert=plain",
        "--capture=no",
        "--tb=native",
        "--verbose",
    ]
    return int(pytest.main(arguments, plugins=[_Reporter(job, runner)]))


if __name__ == "__main__":
    raise SystemExit(main(Path(sys.argv[1])))
