"""What runs on a Dask worker. It only passes requests to a warm process, so no backend harms it."""

import pickle
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distributed import get_worker

from odearena.hardware import Place, card_name, here
from odearena.results.installation import installation
from odearena.results.variables import portable_variables
from odearena.workers.log import LOGS_VARIABLE
from odearena.workers.warm import Limits, Warm

_BATCH_S = 0.5  # after which answers go home, so that little is lost with a worker


class Briefing(NamedTuple):
    servant: bytes
    variables: Mapping[str, str]
    limits: Limits
    log: str  # its name


class Delivery(NamedTuple):
    answers: list[Any]  # to the first of the numbers
    log: bytes  # what is new


class SeatLostError(Exception):
    """The worker has started again at the same address."""


class _Seat:
    """One warm process. It lives for as long as the worker holds the driver's ticket.

    The scheduler frees a client's results when its connection closes, however the client died.
    """

    def __init__(self, ticket: str) -> None:
        self._ticket, self._held = ticket, get_worker().data
        self._logs = tempfile.TemporaryDirectory(dir=get_worker().local_directory)
        self._process: Warm | None = None
        self._log = Path(self._logs.name, "log")
        self._busy, self._over = threading.Lock(), False
        threading.Thread(target=self._watch, daemon=True).start()

    def serve(self, briefing: Briefing | None, numbers: Sequence[int]) -> Delivery:
        with self._busy:
            if briefing and not self._over:
                self._close_process()
                self._log = Path(self._logs.name, briefing.log)
                # A Dask nanny sets its own, which would hold every library to one thread.
                variables: dict[str, str | None] = dict.fromkeys(portable_variables())
                variables |= {**briefing.variables, LOGS_VARIABLE: self._logs.name}
                self._process = Warm(briefing.servant, variables, briefing.limits, self._log)
            if self._process is None:
                raise SeatLostError
            answers, until = [], time.monotonic() + _BATCH_S
            for number in numbers:
                answers.append(self._process.ask(number))
                if time.monotonic() > until or self._over:
                    break
            return Delivery(answers, self._news())

    def _news(self) -> bytes:
        if not self._log.exists():
            return b""
        taken = self._log.replace(self._log.with_suffix(".taken"))
        return taken.read_bytes()

    def _watch(self) -> None:
        while self._ticket in self._held:
            time.sleep(0.25)
        self._over = True
        while not self._busy.acquire(timeout=0.25):
            if process := self._process:
                process.call_off()
        try:
            self._close_process()
            self._logs.cleanup()
            del _seats[self._ticket]
        finally:
            self._busy.release()

    def _close_process(self) -> None:
        if self._process:
            self._process.close()
        self._process = None


_seats: dict[str, _Seat] = {}


def relay(name: str, ticket: object, briefing: bytes | None, numbers: Sequence[int]) -> Delivery:
    """The ticket is the result of the task "ticket-NAME". A briefing replaces the servant."""
    seat = _seats.get(key := f"ticket-{name}") or _seats.setdefault(key, _Seat(key))
    return seat.serve(pickle.loads(briefing) if briefing else None, numbers)


def introduce(libraries: Sequence[str]) -> tuple[Place, dict[str, str], str | None]:
    return here(), installation(libraries), card_name()
