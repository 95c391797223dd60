"""Ctrl-C, SIGTERM and SIGHUP: each of them ends the command, whenever it comes.

This imports only what Python has loaded anyway, so that it is in force before the slow imports.
"""

import _thread
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

INTERRUPTED = 130  # the exit status
# The last two come from a batch system, and from a terminal that is closed.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
_REMIND_EVERY_S = 0.2
_MOST_SWALLOWED = 25


@contextmanager
def _handled_by(handler: Callable[..., None]) -> Iterator[None]:
    """A signal that is ignored, as under nohup, or that a program handles itself, is left so."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in _NAMES if is_main and hasattr(signal, name)]
    with ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler, _leave):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def ending_at_once() -> Iterator[None]:
    """Exits on a signal within the block, without raising an exception.

    It is meant for the imports, which need no cleaning up and may turn an interrupt into an error.
    """
    with _handled_by(_leave):
        yield


def _leave(*_: object) -> None:
    os.write(2, b"odearena: interrupted\n")
    os._exit(INTERRUPTED)


@contextmanager
def ending_in_good_order() -> Iterator[None]:
    """Raises KeyboardInterrupt in the block for each signal, until the block has been left.

    A library may swallow the exception, or turn it into another.
    """
    interrupter = _Interrupter()
    with _handled_by(interrupter.handle):
        try:
            yield
        except Exception:
            if not interrupter.has_come:
                raise
        finally:
            interrupter.stop()
    if interrupter.has_come:
        raise KeyboardInterrupt


class _Interrupter:
    def __init__(self) -> None:
        self.has_come = False
        self._is_over = threading.Event()
        self._reminder: threading.Thread | None = None
        self._is_reminding = False
        self._swallowed = 0

    def handle(self, number: int, _: object) -> None:
        is_reminder = self._is_reminding
        self._is_reminding = False
        self.has_come = True
        if self._is_over.is_set() or (is_reminder and _is_unwinding()):
            return
        self._swallowed += is_reminder
        if self._swallowed > _MOST_SWALLOWED:  # the workers' guards then end them
            _leave()
        if not self._reminder:
            self._reminder = threading.Thread(target=self._remind, args=[number], daemon=True)
            self._reminder.start()
        raise KeyboardInterrupt

    def _remind(self, number: signal.Signals) -> None:
        while not self._is_over.wait(_REMIND_EVERY_S):
            self._is_reminding = True
            if hasattr(signal, "pthread_kill"):  # which also ends a call that is waiting
                signal.pthread_kill(threading.main_thread().ident or 0, number)
            else:
                _thread.interrupt_main(number)

    def stop(self) -> None:
        self._is_over.set()
        if self._reminder:
            self._reminder.join()


def _is_unwinding() -> bool:
    """Whether this thread is dealing with an interrupt, as when it writes what had finished."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
