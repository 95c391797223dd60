"""Counts a script's solver calls in its worker, and sends the one that is wanted to the parent."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from odearena.base.errors import SolverError, UnsupportedError, one_line
from odearena.calls.call import Call
from odearena.execution.connection import Connection
from odearena.readers.tracing.errors import users_place
from odearena.store.imports import imported
from odearena.store.variables import speed_variables

_MOST_BYTES = 2e9  # that a call may hold, since every worker gets a copy


class Refusal(NamedTuple):
    """The call at that place cannot be measured."""

    place: str
    cause: str


class Taken(NamedTuple):
    """A call that the parent may use. Unless it `is_final`, the script runs on to a better one."""

    call: Call | Refusal
    is_differentiated: bool
    is_final: bool


class Counted(NamedTuple):
    """The script has differentiated this many calls so far."""

    calls: int


class Ended(NamedTuple):
    """The script has ended after that many plain solves. `failure` is empty if it ended well."""

    solves: int
    failure: str


class Recorder:
    """`number` says which call is wanted, from 1 on.

    Its methods take a function that makes the Call, since most calls are only counted.

    Attributes:
        awaited: What stands for the wanted call, from its solve until its cotangent comes.
        has_offered: Whether another call has been sent, in case that cotangent never comes.
    """

    def __init__(self, number: int, parent: Connection) -> None:
        self.solves = 0
        self.awaited: object = None
        self.has_offered = False
        self.on_solve_taken: Callable[[], None] = lambda: None
        self._number = number
        self._parent = parent
        self._differentiated = 0
        self._modules_before = set(sys.modules)
        self._variables_before = speed_variables()
        self._sending = threading.Lock()  # JAX calls back from threads of its own

    @property
    def wants_solve(self) -> bool:
        """Whether the next call that is not differentiated would be kept."""
        return self.solves + 1 == self._number and not self._differentiated

    @property
    def is_due(self) -> bool:
        """Whether the wanted number of calls has been differentiated."""
        return self._differentiated >= self._number

    def solved(self, place: str, make: Callable[[], Call]) -> None:
        """Counts a call that is not differentiated. It is the workload if no other one is."""
        is_wanted = self.wants_solve
        self.solves += 1
        if is_wanted:
            self._send(Taken(self._made(place, make), is_differentiated=False, is_final=False))
            self.on_solve_taken()

    def count_differentiated(self) -> None:
        self._differentiated += 1
        self._send(Counted(self._differentiated))

    def offer(self, place: str, make: Callable[[], Call]) -> None:
        """Sends a differentiated call, which stands in if the wanted one gets no cotangent."""
        self.has_offered = True
        self._send(Taken(self._made(place, make), is_differentiated=True, is_final=False))

    def finish(self, place: str, make: Callable[[], Call]) -> None:
        """Sends the wanted call, and stops the script."""
        self._send(Taken(self._made(place, make), is_differentiated=True, is_final=True))
        self._stop()

    def end(self, failure: str = "") -> None:
        """Says that the script has ended, or ends it."""
        self._send(Ended(self.solves, failure))
        self._stop()

    def _stop(self) -> None:
        """None of the script's own handlers runs, so it saves nothing more."""
        os._exit(0)

    def _send(self, message: object) -> None:
        with self._sending:
            self._parent.send(message)

    def _made(self, place: str, make: Callable[[], Call]) -> Call | Refusal:
        try:
            call = make()
            _require_measurable(call)
        except (UnsupportedError, SolverError) as error:
            return Refusal(place, str(error))
        except Exception as error:  # whatever the user's objects raise when they are copied
            traceback.print_exception(error)
            return Refusal(place, f"it cannot be copied: {one_line(error)}")
        variables = speed_variables().items() - self._variables_before.items()
        return replace(
            call,
            variables=dict(sorted(variables)),
            paths=tuple(str(Path(folder).absolute()) for folder in sys.path),
            imported=imported(self._modules_before),
        )


def _require_measurable(call: Call) -> None:
    if any(part.dtype.kind == "c" for part in call.states):
        raise UnsupportedError("its state is complex, and odearena measures real ones")
    if call.dtype not in ("float32", "float64"):
        raise UnsupportedError(f"its state is in {call.dtype}, and not in float32 or float64")
    if not (call.times != call.start_times[:, None]).any() or not np.isfinite(call.times).all():
        raise UnsupportedError("it reaches no finite time other than that of its start")
    size = len(call.code) + sum(leaf.value.nbytes for leaf in call.slots)
    if size > _MOST_BYTES:
        raise UnsupportedError(
            f"its field holds {size / 1e9:.1f} GB, and the limit is {_MOST_BYTES / 1e9:g} GB; "
            "give the solver a function that does not reach the data set"
        )


def place_of_call() -> str:
    """The user's line that is running, as "line 7 of train.py"."""
    return users_place().removeprefix(" on ") or "an unknown line"
