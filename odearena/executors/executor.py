"""The jobs that runs and studies hand out, and the executor that does them here, one by one."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from odearena.base.hardware import Place, here
from odearena.execution.connection import Connection
from odearena.execution.limits import NO_LIMITS, Limits
from odearena.execution.worker import Worker, WorkerFailure
from odearena.executors import devices
from odearena.model.codegen import Framework
from odearena.store.imports import Fingerprint, still_current
from odearena.store.provenance import installation

Handler = Callable[[int], Any]  # gives the answer to the request of that number


@dataclass(eq=False)
class Job:
    """Numbered requests to one handler.

    A timed job's go in order to one copy of its handler, which starts the workers that are
    measured, and has a `close`. More may be added while a reply is dealt with. An untimed job's are
    shared out among as many workers as there are.
    """

    handler: Handler
    numbers: deque[int]  # of the requests that are still to be made
    log: Path
    device: str
    timed: bool
    limits: Limits = NO_LIMITS
    variables: Mapping[str, str] = field(default_factory=dict)
    on_progress: Callable[..., None] | None = None
    rivals: Hashable = None  # jobs whose times are compared, and so want one kind of hardware
    hardware: str | None = None  # that kind, if earlier rows have settled it


class Reply(NamedTuple):
    job: Job
    number: int
    answer: Any  # or a WorkerFailure
    place: Place | None  # None if no machine could take it
    shared: bool = False  # another of our jobs was on that machine meanwhile


class Executor(Protocol):
    is_local: bool  # so that what this process does between two replies disturbs nothing

    def installation(self, libraries: Collection[str]) -> dict[str, str]:
        """The versions with which the work will be done. It is asked before any job is given."""

    def still_current(self, stored: Collection[Fingerprint]) -> set[Fingerprint]:
        """Those of the fingerprints that describe the code with which the work would be done."""

    def with_gpu(self, frameworks: Collection[Framework]) -> list[Framework]:
        """Those that can be measured on a GPU."""

    def unused_gpus(self, frameworks: Collection[Framework]) -> list[str]:
        """A sentence for each card that is there, and on which those will not be measured."""

    def run(self, jobs: Iterable[Job]) -> Generator[Reply, None, None]:
        """A reply to each request. A handler waits until its reply has been dealt with."""


class LocalExecutor:
    is_local = True
    installation = staticmethod(installation)
    still_current = staticmethod(still_current)
    with_gpu = staticmethod(devices.with_gpu)
    unused_gpus = staticmethod(devices.unused_gpus)

    def run(self, jobs: Iterable[Job]) -> Generator[Reply, None, None]:
        for job in jobs:
            handler: Any = job.handler
            if not job.timed:
                options = {"variables": job.variables, "on_progress": job.on_progress}
                handler = WorkerHandler(job.handler, job.limits, log=job.log, **options)
            with closing(handler):
                while job.numbers:
                    number = job.numbers.popleft()
                    yield Reply(job, number, handler(number), here())


class WorkerHandler:
    """A handler in a Worker with these options, which stays for many requests.

    A hang or a crash costs only the request in hand, since the next one starts another worker.
    """

    def __init__(self, handler: Handler, limits: Limits, **options: Any) -> None:
        self._start = partial(Worker, partial(_serve, handler), limits, **options)
        self._worker: Worker | None = None
        self._is_cancelled = False

    def __call__(self, number: int, *, may_retry: bool = True) -> Any:
        """The answer, or a WorkerFailure. After a kill from outside, it tries once more."""
        worker = self._worker = self._worker or self._start()
        if self._is_cancelled:
            worker.kill()
        try:
            worker.send(number)
            return worker.receive()
        except WorkerFailure as failure:
            self.close()
            again = may_retry and failure.is_crash and worker.was_killed and not self._is_cancelled
            return self(number, may_retry=False) if again else failure

    def cancel(self) -> None:
        """From another thread: makes the call in hand return."""
        self._is_cancelled = True
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()


def _serve(handler: Handler, connection: Connection) -> None:
    while True:
        connection.send(handler(connection.receive()))
