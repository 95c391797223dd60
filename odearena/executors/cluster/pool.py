"""The workers of a cluster that may take our work: those with one and the same installation."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from distributed import Client

from odearena.base.errors import InputError, StoppedError, one_line
from odearena.base.hardware import Place
from odearena.executors.cluster.slot import describe_machine
from odearena.store.imports import Fingerprint, still_current
from odearena.store.provenance import HARNESS, installation

_ANSWER_S = 120  # a new worker first imports odearena, maybe from a slow shared disk


class DaskWorker(NamedTuple):
    address: str
    threads: int
    gpu: str | None  # the name of the resource by which it declares one
    place: Place
    installed: dict[str, str]
    card: str | None  # that its machine has, declared or not


class WorkerPool:
    """`patience` is how long to wait when no worker can go on, as in a batch system's queue."""

    def __init__(self, client: Client, patience: float, tell: Callable[[str], None]) -> None:
        self._client, self._patience, self._tell = client, patience, tell
        self._libraries: list[str] = []
        self._met: dict[str, DaskWorker | str] = {}  # or why it cannot be used
        self._standard: dict[str, str] = {}
        self._stalled_at: float | None = None
        self.workers: dict[str, DaskWorker] = {}

    def settle(self, libraries: Collection[str]) -> dict[str, str]:
        """Waits for a first worker. The commonest installation then becomes the standard."""
        self._libraries = list(libraries)
        while not self._look():
            self.stall("a worker")
            time.sleep(0.5)
        self.move_on()
        usable = [each for each in self._met.values() if isinstance(each, DaskWorker)]
        if not usable:
            address, cause = next(iter(self._met.items()))
            raise InputError(f"--scheduler: no worker can be used; the one at {address} {cause}")
        kinds = Counter(_release(each.installed) for each in usable)
        self._standard = max(usable, key=lambda each: kinds[_release(each.installed)]).installed
        for address, cause in self._met.items():
            if isinstance(cause, str):
                self._leave_out(address, cause)
        self.refresh()
        return dict(_release(self._standard))

    def still_current(self, stored: Collection[Fingerprint]) -> set[Fingerprint]:
        """One worker is enough, since those with a GPU may have another build of a library."""
        whom = {"workers": list(self.workers), "on_error": "ignore"}
        return set().union(*_asked(self._client.run, still_current, stored, **whom).values())

    def refresh(self) -> None:
        known = set(self._met)
        self._look()
        for address, worker in self._met.items():
            if isinstance(worker, str):
                if address not in known:
                    self._leave_out(address, worker)
            elif differing := set(_release(worker.installed)) ^ set(_release(self._standard)):
                name = min(differing)[0]
                own, usual = (x.get(name, "absent") for x in (worker.installed, self._standard))
                self._leave_out(address, f"has {name} {own}, and the others {usual}")
        self.workers = {k: each for k, each in self._met.items() if isinstance(each, DaskWorker)}

    def stall(self, wanted: str) -> None:
        if self._stalled_at is None:
            self._stalled_at = time.monotonic()
            if self._patience:
                self._tell(f"waiting up to {self._patience:g} s for {wanted}")
        if time.monotonic() - self._stalled_at >= self._patience:
            advice = "; start one, or raise --wait" * bool(self._patience)
            raise StoppedError(f"the cluster is without {wanted}{advice}")

    def move_on(self) -> None:
        self._stalled_at = None

    def _leave_out(self, address: str, cause: str) -> None:
        self._met[address] = cause
        self._tell(f"note: the worker at {address} is left out: it {cause}")

    def _look(self) -> bool:
        if self._client.status != "running" or (scheduler := self._client.scheduler) is None:
            raise StoppedError("the scheduler has gone")
        present = _asked(self._client.sync, scheduler.identity, n_workers=-1)["workers"]
        self._met = {address: each for address, each in self._met.items() if address in present}
        if new := sorted(present.keys() - self._met.keys()):
            whom = {"workers": new, "on_error": "return"}
            answers = _asked(self._client.run, describe_machine, self._libraries, **whom)
            for address in filter(answers.__contains__, new):
                if not isinstance(answer := answers[address], OSError):  # or it has just gone
                    self._met[address] = _worker(address, present[address], answer)
        return bool(self._met)


def _asked(call: Callable[..., Any], *args: Any, **options: Any) -> Any:
    try:
        return call(*args, **options, callback_timeout=_ANSWER_S)
    except TimeoutError:
        raise StoppedError(f"the cluster has not answered for {_ANSWER_S} s") from None
    except (OSError, RuntimeError, CancelledError):  # the last two from a client that is closing
        raise StoppedError("the scheduler has gone") from None


def _worker(
    address: str, facts: dict[str, Any], answer: tuple[Any, ...] | BaseException
) -> DaskWorker | str:
    if isinstance(answer, BaseException):
        return f"cannot run this odearena ({one_line(answer)}); install it there"
    place, installed, card = answer
    if installed[HARNESS] != installation([])[HARNESS]:
        return "has another odearena than this one; install the same there"
    declared = (name for name, count in facts["resources"].items() if count >= 1)
    gpu = next((name for name in declared if name.upper() == "GPU"), None)
    return DaskWorker(address, facts["nthreads"], gpu, Place(*place), installed, card)


def _release(installed: dict[str, str]) -> tuple[tuple[str, str], ...]:
    """torch 2.13.0+cpu and 2.13.0+cu130 are one release, built for different workers."""
    return tuple((name, version.partition("+")[0]) for name, version in installed.items())
