"""What runs on a Dask worker. It only passes requests to a Worker, so no backend harms it."""

import pickle
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distributed import get_worker

from odearena.base.hardware import Place, card_name, here
from odearena.execution.limits import SHARERS_VARIABLE, Limits, default_memory
from odearena.execution.log import LOGS_VARIABLE
from odearena.executors.cluster.serialization import loads_later
from odearena.executors.executor import WorkerHandler
from odearena.store.provenance import installation
from odearena.store.variables import portable_variables

_BATCH_S = 0.5  # after which answers go home, so that little is lost with a worker


class JobSetup(NamedTuple):
    handler: bytes
    variables: Mapping[str, str]
    limits: Limits
    log: str  # its name
    sharers: int  # the slots of its machine that may work at once, and so divide the memory


class Answers(NamedTuple):
    answers: list[Any]  # to the first of the numbers
    logs: dict[str, bytes]  # what is new in each, by its name


class SlotLostError(Exception):
    """The worker has started again at the same address."""


class _RemoteSlot:
    """One Worker. It lives for as long as the Dask worker holds the driver's lease.

    The scheduler frees a client's results when its connection closes, however the client died.
    """

    def __init__(self, lease: str) -> None:
        self._lease, self._held = lease, get_worker().data
        self._logs = tempfile.TemporaryDirectory(dir=get_worker().local_directory)
        self._handler: WorkerHandler | None = None
        self._busy, self._over = threading.Lock(), False
        threading.Thread(target=self._watch, daemon=True).start()

    def serve(self, setup: JobSetup | None, numbers: Sequence[int]) -> Answers:
        with self._busy:
            if setup and not self._over:
                self._close_handler()
                # A Dask nanny sets its own, which would hold every library to one thread.
                variables: dict[str, str | None] = dict.fromkeys(portable_variables())
                variables |= {**setup.variables, LOGS_VARIABLE: self._logs.name}
                variables[SHARERS_VARIABLE] = str(setup.sharers)
                limits = setup.limits
                if limits.memory is None:
                    limits = limits._replace(memory=default_memory() / setup.sharers)
                handler = loads_later(setup.handler)
                log = Path(self._logs.name, setup.log)
                self._handler = WorkerHandler(handler, limits, variables=variables, log=log)
            if self._handler is None:
                raise SlotLostError
            answers, until = [], time.monotonic() + _BATCH_S
            for number in numbers:
                answers.append(self._handler(number))
                if time.monotonic() > until or self._over:
                    break
            return Answers(answers, self._news())

    def _news(self) -> dict[str, bytes]:
        logs = list(Path(self._logs.name).glob("*.log"))
        return {log.name: log.replace(log.with_name("taken")).read_bytes() for log in logs}

    def _watch(self) -> None:
        while self._lease in self._held:
            time.sleep(0.25)
        self._over = True
        while not self._busy.acquire(timeout=0.25):
            if handler := self._handler:
                handler.cancel()
        try:
            self._close_handler()
            self._logs.cleanup()
            del _slots[self._lease]
        finally:
            self._busy.release()

    def _close_handler(self) -> None:
        if self._handler:
            self._handler.close()
        self._handler = None


_slots: dict[str, _RemoteSlot] = {}


def run_in_slot(name: str, lease: object, setup: bytes | None, numbers: Sequence[int]) -> Answers:
    """The lease is the result of the task "lease-NAME". A setup replaces the handler."""
    slot = _slots.get(key := f"lease-{name}") or _slots.setdefault(key, _RemoteSlot(key))
    return slot.serve(pickle.loads(setup) if setup else None, numbers)


def describe_machine(libraries: Sequence[str]) -> tuple[Place, dict[str, str], str | None]:
    return here(), installation(libraries), card_name()
