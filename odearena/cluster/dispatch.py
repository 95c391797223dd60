"""Gives errands to workers. We choose the worker, since Dask knows nothing of quiet machines."""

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

from odearena.cluster.luggage import packed
from odearena.cluster.relay import Briefing, SeatLostError, relay
from odearena.cluster.roster import Roster, Worker
from odearena.errors import InputError, NoReferenceError, StoppedError, WriteError, one_line
from odearena.model.codegen import Framework
from odearena.results.variables import portable_variables
from odearena.workers.crew import Errand, Reply
from odearena.workers.log import add_to_log
from odearena.workers.warm import Loss

_LOOK_EVERY_S = 1.0
_LARGEST_BATCH = 128
_MOST_WORKERS_LOST = 3  # with one request in hand, before the request is given up


@dataclass(eq=False)
class _Hand:
    """One thread of a worker, and the warm process that it keeps."""

    worker: Worker
    is_first: bool  # of its worker's; that one has the GPU
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    ticket: Future | None = None
    errand: Errand | None = None  # whose servant it has
    future: Future | None = None
    numbers: list[int] = field(default_factory=list)  # which that future is to answer
    batch: int = 1
    shared: bool = False

    @property
    def is_engaged(self) -> bool:
        timed = self.errand is not None and self.errand.timed and bool(self.errand.numbers)
        return timed or self.future is not None


class Cluster:
    is_here = False

    def __init__(self, client: Client, roster: Roster, *, share_hosts: bool) -> None:
        self._client, self._roster, self._share_hosts = client, roster, share_hosts
        self._hands: list[_Hand] = []
        self._finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        self._hardware: dict[Hashable, str] = {}  # of each group of rivals
        self._strikes: Counter[tuple[Errand, int]] = Counter()

    def installation(self, libraries: Collection[str]) -> dict[str, str]:
        return self._roster.settle(libraries)

    def has_gpu(self, framework: Framework) -> bool:
        return self.takes_gpu_errands()

    def unused_gpus(self, frameworks: Collection[Framework]) -> list[str]:
        """A worker that declares a card which a framework cannot use gives `unavailable` rows."""
        workers = self._roster.workers.values()
        declaring = {each.place.host for each in workers if each.gpu}
        cards = {each.place.host: each.card for each in workers if each.card and frameworks}
        return [
            f"{host} has a GPU ({card}), but nothing is measured on it, since no worker there "
            "declares it; start one with --resources GPU=1."
            for host, card in cards.items()
            if host not in declaring
        ]

    def takes_gpu_errands(self) -> bool:
        return any(worker.gpu for worker in self._roster.workers.values())

    def carry_out(self, errands: Iterable[Errand]) -> Generator[Reply, None, None]:
        given, looked_at = list(errands), -math.inf
        self._hardware = {each.rivals: each.hardware for each in given if each.hardware}
        try:
            while (open_ := [each for each in given if each.numbers]) or self._is_busy():
                if time.monotonic() > looked_at + _LOOK_EVERY_S:
                    yield from self._take_stock()
                    looked_at = time.monotonic()
                    continue
                for hand in self._hands:
                    if hand.future is None and (errand := self._errand_for(hand, open_)):
                        self._send(hand, errand)
                if self._is_busy():
                    self._roster.move_on()
                else:
                    on_gpu = all(each.device == "gpu" for each in open_)
                    self._roster.stall("a worker" + " with a GPU" * on_gpu)
                yield from self._receive()
        finally:
            for hand in list(self._hands):
                self._dismiss(hand)

    def _is_busy(self) -> bool:
        return any(hand.future for hand in self._hands)

    def _take_stock(self) -> Iterator[Reply]:
        self._roster.refresh()
        for hand in list(self._hands):
            if hand.worker.address not in self._roster.workers:
                yield from self._lose(hand)
        for worker in self._roster.workers.values():
            own = [hand.is_first for hand in self._hands if hand.worker.address == worker.address]
            self._hands += [_Hand(worker, is_first=True)] * (not any(own))
            others = worker.threads - 1 - own.count(False)
            self._hands += [_Hand(worker, is_first=False) for _ in range(others)]

    def _errand_for(self, hand: _Hand, errands: list[Errand]) -> Errand | None:
        if hand.errand and hand.errand.numbers:
            return hand.errand
        taken = {other.errand for other in self._hands}
        crowded = not self._share_hosts and bool(self._neighbours(hand))
        for errand in errands:
            if not errand.numbers or not _can(hand, errand):
                continue
            if not errand.timed:
                return errand
            if errand not in taken and not crowded and self._is_fair(hand, errand):
                self._hardware[errand.rivals] = hand.worker.place.hardware
                return errand
        return None

    def _is_fair(self, hand: _Hand, errand: Errand) -> bool:
        """Rivals stay on one kind of hardware, for as long as the cluster has that kind."""
        kind = self._hardware.get(errand.rivals)
        able = (other for other in self._hands if _can(other, errand))
        return kind == hand.worker.place.hardware or all(
            other.worker.place.hardware != kind for other in able
        )

    def _neighbours(self, hand: _Hand) -> list[_Hand]:
        others = (each for each in self._hands if each is not hand and each.is_engaged)
        return [each for each in others if each.worker.place.host == hand.worker.place.host]

    def _send(self, hand: _Hand, errand: Errand) -> None:
        briefing = None
        if errand is not hand.errand:
            facts = ({**portable_variables(), **errand.variables}, errand.limits, errand.log.name)
            briefing = pickle.dumps(Briefing(packed(errand.servant), *facts))
            hand.errand, hand.batch = errand, 1
        count = min(hand.batch, math.ceil(len(errand.numbers) / len(self._hands)))
        hand.numbers = [errand.numbers.popleft() for _ in range(count)]
        hand.shared = bool(neighbours := self._neighbours(hand))
        for other in neighbours:
            other.shared = True
        there: dict[str, Any] = {"workers": [hand.worker.address], "pure": False}
        if hand.ticket is None:
            hand.ticket = self._client.submit(int, key=f"ticket-{hand.name}", **there)
        if errand.device == "gpu":
            there["resources"] = {hand.worker.gpu: 1}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # a problem with much data
            order = (hand.name, hand.ticket, briefing, hand.numbers)
            hand.future = self._client.submit(relay, *order, **there)
        hand.future.add_done_callback(self._finished.put)

    def _receive(self) -> Iterator[Reply]:
        try:
            future = self._finished.get(timeout=_LOOK_EVERY_S / 2)
        except queue.Empty:
            return
        if not (hand := next((each for each in self._hands if each.future is future), None)):
            return
        try:
            answers, log = future.result(timeout=60)
        except (InputError, NoReferenceError):
            raise
        except WriteError as error:
            raise StoppedError(f"on {hand.worker.place.host}, {error}") from None
        except (CancelledError, KilledWorker, SeatLostError, OSError):
            yield from self._lose(hand)
            return
        except Exception as error:  # as when the scheduler cannot import odearena
            raise StoppedError(f"the cluster cannot run our task: {one_line(error)}") from None
        errand, numbers, hand.future = hand.errand, hand.numbers, None
        assert errand is not None
        errand.numbers.extendleft(reversed(numbers[len(answers) :]))
        if not errand.timed:
            hand.batch = min(len(answers) * (1 + (len(answers) == len(numbers))), _LARGEST_BATCH)
        add_to_log(errand.log, log)
        for number, answer in zip(numbers, answers, strict=False):
            yield Reply(errand, number, answer, hand.worker.place, hand.shared)

    def _lose(self, hand: _Hand) -> Iterator[Reply]:
        """What it had in hand goes to another."""
        errand, numbers = hand.errand, hand.numbers if hand.future else []
        self._dismiss(hand)
        if errand is None or not numbers:
            return
        self._strikes[errand, numbers[0]] += 1
        hopeless = self._strikes[errand, numbers[0]] >= _MOST_WORKERS_LOST
        errand.numbers.extendleft(reversed(numbers[hopeless:]))
        if hopeless:
            loss = Loss("failed", f"{_MOST_WORKERS_LOST} workers were lost while they had it")
            yield Reply(errand, numbers[0], loss, hand.worker.place)

    def _dismiss(self, hand: _Hand) -> None:
        """Without its ticket, its process ends."""
        self._hands.remove(hand)
        for future in filter(None, (hand.future, hand.ticket)):
            future.release()


def _can(hand: _Hand, errand: Errand) -> bool:
    return errand.device != "gpu" or bool(hand.worker.gpu and hand.is_first)
