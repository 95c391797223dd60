"""A cell's process: runs the bench files under pytest, and tells the runner how each went.

Standard output carries one JSON event a line. All that anything else prints goes to the log.
Before each trial it waits for a line on standard input, with the seconds that it may take. So the
runner's own work is over before any clock starts. A job in turns waits between warm rounds too.
"""

import json
import os
import pickle
import queue
import sys
import threading
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any, TextIO

import pytest

from odearena.catalog import builtin_folder
from odearena.hardware import handing_over
from odearena.measure.plugin import JOB, TRIAL, Job, task_of
from odearena.measure.trial import outcome_after
from odearena.results.provenance import imported, speed_variables
from odearena.runner.process import event_stream, kill_group, private_input


class _Reporter:
    def __init__(self, job: Job, events: TextIO, grants: queue.SimpleQueue[float]) -> None:
        self._job, self._events, self._grants = job, events, grants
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
            self._send(**event)
            seconds = self._grants.get()
        self._job.bench.deadline = perf_counter() + seconds

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.when == "call" or (call.when == "setup" and call.excinfo):
            error = call.excinfo.value if call.excinfo else None
            outcome = outcome_after(item.stash.get(TRIAL, None), error)
            outcome.details["environment"] = speed_variables()
            outcome.details["imported"] = imported(already=self._ours)
            self._send(finished=self._number(item), outcome=asdict(outcome))

    def _number(self, item: pytest.Item) -> int:
        return self._job.tasks.index(task_of(item))

    def _send(self, **event: Any) -> None:
        print(json.dumps(event), file=self._events, flush=True)


def _hear_the_runner(lifeline: TextIO, grants: queue.SimpleQueue[float]) -> None:
    for line in lifeline:  # ends when the runner's end closes, however it died
        grants.put(float(line))
    kill_group(os.getpid())


def main(job_file: Path) -> int:
    events = event_stream()
    grants: queue.SimpleQueue[float] = queue.SimpleQueue()
    threading.Thread(target=_hear_the_runner, args=(private_input(), grants), daemon=True).start()

    job: Job = pickle.loads(job_file.read_bytes())
    benches = builtin_folder("benches")
    no_config = job_file.with_name("pytest.ini")
    no_config.write_text("[pytest]\n")
    arguments = [
        *(str(benches / f"test_{measure}.py") for measure in {task.measure for task in job.tasks}),
        # None of the user's configuration, conftest files or plug-ins.
        f"--config-file={no_config}",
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
    return int(pytest.main(arguments, plugins=[_Reporter(job, events, grants)]))


if __name__ == "__main__":
    raise SystemExit(main(Path(sys.argv[1])))
