"""A limit on a whole run, as on a machine that is lent for minutes."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from odearena.errors import InputError

_FOR_THE_REPORT_S = 30.0  # with the command's own start, which came before the clock's


class _TimeIsUp(BaseException):
    """No `except Exception` may take it for the fault of the work in hand."""


class Deadline:
    """It counts from now. Without `seconds`, it never passes."""

    def __init__(self, seconds: float | None) -> None:
        if seconds and threading.current_thread() is not threading.main_thread():
            raise InputError("--time-limit: it can be kept only in a program's main thread")
        self.seconds, self.has_passed = seconds, False
        self._began = time.monotonic()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Leaves the block as Ctrl-C would, early enough for a report, and goes on after it.

        So the row in hand is not stored as a timeout, and a resumed run measures it.
        """
        if not self.seconds:
            yield
            return
        ends = self._began + self.seconds - min(_FOR_THE_REPORT_S, self.seconds / 2)
        earlier = signal.signal(signal.SIGALRM, _ring)
        try:
            try:
                # The timer takes 0 for off, and overflows after some centuries.
                signal.setitimer(signal.ITIMER_REAL, min(max(ends - time.monotonic(), 0.01), 1e9))
                yield
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except _TimeIsUp:
            self.has_passed = True
        finally:
            signal.signal(signal.SIGALRM, earlier)


def _ring(*_: object) -> None:
    raise _TimeIsUp
