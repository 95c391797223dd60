"""Gives jobs to Dask workers. We choose which, since Dask knows nothing of quiet machines."""

import math
import pickle
import queue
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Collection, Generator, Hashable, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

from distributed import Client, Future, KilledWorker

from odearena.base.errors import InputError, NoReferenceError, StoppedError, WriteError, one_line
from odearena.execution.log import add_to_log
from odearena.execution.worker import WorkerFailure
from odearena.executors.cluster.pool import DaskWorker, WorkerPool
from odearena.executors.cluster.serialization import dumps
from odearena.executors.cluster.slot import JobSetup, SlotLostError, run_in_slot
from odearena.executors.executor import Job, Reply
from odearena.model.codegen import Framework
from odearena.store.imports import Fingerprint
from odearena.store.variables import portable_variables

_LOOK_EVERY_S = 1.0
_LARGEST_BATCH = 128
_NO_GPU = WorkerFailure(
    "unavailable", "no worker of the cluster declares a GPU; start one with --resources GPU=1"
)
_MOST_WORKERS_LOST = 3  # with one request in hand, before the request is given up


@dataclass(eq=False)
class _Slot:
    """One thread of a Dask worker, and the Worker of ours that it keeps."""

    worker: DaskWorker
    is_first: bool  # of its worker's; that one has the GPU
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    lease: Future | None = None
    job: Job | None = None  # whose handler it has
    future: Future | None = None
    numbers: list[int] = field(default_factory=list)  # which that future is to answer
    batch: int = 1
    shared: bool = False

    @property
    def is_busy(self) -> bool:
        timed = self.job is not None and self.job.timed and bool(self.job.numbers)
        return timed or self.future is not None


class DaskExecutor:
    is_local = False

    def __init__(self, client: Client, pool: WorkerPool, *, share_hosts: bool) -> None:
        self._client, self._pool, self._share_hosts = client, pool, share_hosts
        self._slots: list[_Slot] = []
        self._finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        self._hardware: dict[Hashable, str] = {}  # of each group of rivals
        self._workers_lost: Counter[tuple[Job, int]] = Counter()

    def installation(self, libraries: Collection[str]) -> dict[str, str]:
        return self._pool.settle(libraries)

    def still_current(self, stored: Collection[Fingerprint]) -> set[Fingerprint]:
        return self._pool.still_current(stored)

    def with_gpu(self, frameworks: Collection[Framework]) -> list[Framework]:
        return list(frameworks) if self._has_gpu() else []

    def unused_gpus(self, frameworks: Collection[Framework]) -> list[str]:
        """A worker that declares a card which a framework cannot use gives `unavailable` rows."""
        workers = self._pool.workers.values()
        declaring = {each.place.host for each in workers if each.gpu}
        cards = {each.place.host: each.card for each in workers if each.card and frameworks}
        return [
            f"{host} has a GPU ({card}), but nothing is measured on it, since no worker there "
            "declares it; start one with --resources GPU=1."
            for host, card in cards.items()
            if host not in declaring
        ]

    def run(self, jobs: Iterable[Job]) -> Generator[Reply, None, None]:
        given, looked_at = list(jobs), -math.inf
        self._hardware = {each.rivals: each.hardware for each in given if each.hardware}
        for each in given:
            while each.numbers and each.device == "gpu" and not self._has_gpu():
                yield Reply(each, each.numbers.popleft(), _NO_GPU, None)
        try:
            while (open_ := [each for each in given if each.numbers]) or self._is_busy():
                if time.monotonic() > looked_at + _LOOK_EVERY_S:
                    yield from self._refresh()
                    looked_at = time.monotonic()
                    continue
                for slot in self._slots:
                    if slot.future is None and (job := self._job_for(slot, open_)):
                        self._send(slot, job)
                if self._is_busy():
                    self._pool.move_on()
                else:
                    on_gpu = all(each.device == "gpu" for each in open_)
                    self._pool.stall("a worker" + " with a GPU" * on_gpu)
                yield from self._receive()
        finally:
            for slot in list(self._slots):
                self._release(slot)

    def _has_gpu(self) -> bool:
        return any(worker.gpu for worker in self._pool.workers.values())

    def _is_busy(self) -> bool:
        return any(slot.future for slot in self._slots)

    def _refresh(self) -> Iterator[Reply]:
        self._pool.refresh()
        for slot in list(self._slots):
            if slot.worker.address not in self._pool.workers:
                yield from self._lose(slot)
        for worker in self._pool.workers.values():
            own = [slot.is_first for slot in self._slots if slot.worker.address == worker.address]
            self._slots += [_Slot(worker, is_first=True)] * (not any(own))
            others = worker.threads - 1 - own.count(False)
            self._slots += [_Slot(worker, is_first=False) for _ in range(others)]

    def _job_for(self, slot: _Slot, jobs: list[Job]) -> Job | None:
        if slot.job and slot.job.numbers:
            return slot.job
        taken = {other.job for other in self._slots}
        crowded = not self._share_hosts and bool(self._neighbours(slot))
        for job in jobs:
            if not job.numbers or not _can(slot, job):
                continue
            if not job.timed:
                return job
            if job not in taken and not crowded and self._is_fair(slot, job):
                self._hardware[job.rivals] = slot.worker.place.hardware
                return job
        return None

    def _is_fair(self, slot: _Slot, job: Job) -> bool:
        """Rivals stay on one kind of hardware, for as long as the cluster has that kind."""
        kind = self._hardware.get(job.rivals)
        able = (other for other in self._slots if _can(other, job))
        return kind == slot.worker.place.hardware or all(
            other.worker.place.hardware != kind for other in able
        )

    def _neighbours(self, slot: _Slot) -> list[_Slot]:
        others = (each for each in self._slots if each is not slot and each.is_busy)
        return [each for each in others if each.worker.place.host == slot.worker.place.host]

    def _sharers(self, slot: _Slot, job: Job) -> int:
        if job.timed and not self._share_hosts:
            return 1
        return sum(each.worker.place.host == slot.worker.place.host for each in self._slots)

    def _send(self, slot: _Slot, job: Job) -> None:
        setup = None
        if job is not slot.job:
            facts = ({**portable_variables(), **job.variables}, job.limits, job.log.name)
            setup = pickle.dumps(JobSetup(dumps(job.handler), *facts, self._sharers(slot, job)))
            slot.job, slot.batch = job, 1
        count = min(slot.batch, math.ceil(len(job.numbers) / len(self._slots)))
        slot.numbers = [job.numbers.popleft() for _ in range(count)]
        slot.shared = bool(neighbours := self._neighbours(slot))
        for other in neighbours:
            other.shared = True
        there: dict[str, Any] = {"workers": [slot.worker.address], "pure": False}
        if slot.lease is None:
            slot.lease = self._client.submit(int, key=f"lease-{slot.name}", **there)
        if job.device == "gpu":
            there["resources"] = {slot.worker.gpu: 1}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # a problem with much data
            order = (slot.name, slot.lease, setup, slot.numbers)
            slot.future = self._client.submit(run_in_slot, *order, **there)
        slot.future.add_done_callback(self._finished.put)

    def _receive(self) -> Iterator[Reply]:
        try:
            future = self._finished.get(timeout=_LOOK_EVERY_S / 2)
        except queue.Empty:
            return
        if not (slot := next((each for each in self._slots if each.future is future), None)):
            return
        try:
            answers, logs = future.result(timeout=60)
        except (InputError, NoReferenceError):
            raise
        except WriteError as error:
            raise StoppedError(f"on {slot.worker.place.host}, {error}") from None
        except (CancelledError, KilledWorker, SlotLostError, OSError):
            yield from self._lose(slot)
            return
        except Exception as error:  # as when the scheduler cannot import odearena
            raise StoppedError(f"the cluster cannot run our task: {one_line(error)}") from None
        job, numbers, slot.future = slot.job, slot.numbers, None
        assert job is not None
        job.numbers.extendleft(reversed(numbers[len(answers) :]))
        if not job.timed:
            slot.batch = min(len(answers) * (1 + (len(answers) == len(numbers))), _LARGEST_BATCH)
        for name, text in logs.items():
            add_to_log(job.log.with_name(name), text)
        for number, answer in zip(numbers, answers, strict=False):
            yield Reply(job, number, answer, slot.worker.place, slot.shared)

    def _lose(self, slot: _Slot) -> Iterator[Reply]:
        """What it had in hand goes to another."""
        job, numbers = slot.job, slot.numbers if slot.future else []
        self._release(slot)
        if job is None or not numbers:
            return
        self._workers_lost[job, numbers[0]] += 1
        hopeless = self._workers_lost[job, numbers[0]] >= _MOST_WORKERS_LOST
        job.numbers.extendleft(reversed(numbers[hopeless:]))
        if hopeless:
            reason = f"{_MOST_WORKERS_LOST} workers were lost while they had it"
            yield Reply(job, numbers[0], WorkerFailure("failed", reason), slot.worker.place)

    def _release(self, slot: _Slot) -> None:
        """Without its lease, its process ends."""
        self._slots.remove(slot)
        for future in filter(None, (slot.future, slot.lease)):
            future.release()


def _can(slot: _Slot, job: Job) -> bool:
    return job.device != "gpu" or bool(slot.worker.gpu and slot.is_first)
