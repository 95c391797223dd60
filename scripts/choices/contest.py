"""Sets one library's choices against its backends on one problem. This runs in a worker."""

import importlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from equal_error import Attempt, Ladder, Workload, ratios_to, times_in_turns

from choices import PROBLEMS, STIFF
from odearena import Backend, UnsupportedError
from odearena.catalog.backends import find_backends
from odearena.execution.connection import report_progress

_HOPELESS = 1.5  # times the best backend's rough time, beyond which a call is not timed in turns
_DOUBTFUL = 0.85  # of the best backend's time, below which a choice is timed again


class Entry(NamedTuple):
    """How one call did at one error.

    Attributes:
        ratio: Its time over that of the library's best backend. It is 0 if no backend reaches the
            error, and NaN if this call does not.
        seconds: The time of one gradient.
    """

    error: float
    call: str
    is_backend: bool
    tol: float = math.nan
    seconds: float = math.nan
    ratio: float = math.nan
    note: str = ""


class Contestant(NamedTuple):
    ladder: Ladder
    attempt: Attempt
    is_backend: bool


def contest(
    library: str, kind: str, errors: Sequence[float], only: str, left_out: Sequence[str]
) -> list[Entry]:
    """Gives an entry for each call at each error.

    Of the choices, it takes those with `only` in their label. Calls that are `left_out` have hung
    or crashed before.
    """
    workload = Workload(PROBLEMS[kind])
    backends, choices = _calls(library, kind, only)
    entries = []
    contestants: dict[float, list[Contestant]] = {error: [] for error in errors}
    for backend in [*backends, *choices]:
        if backend.name in left_out:
            continue
        is_backend = backend in backends
        ladder = Ladder(workload, backend)
        for error in errors:
            report_progress(backend.name)
            rivals = contestants[error]
            try:
                attempt = ladder.loosest(error, _patience(rivals), _start(backend, rivals))
            except UnsupportedError as refusal:
                attempt = None
                ladder.failure = str(refusal)
            if attempt is None:
                entries.append(Entry(error, backend.name, is_backend, note=ladder.failure))
            else:
                rivals.append(Contestant(ladder, attempt, is_backend))
    for error in errors:
        report_progress("")
        entries += _timed(error, contestants[error], len(workload.rights))
    return entries


def _calls(library: str, kind: str, only: str) -> tuple[list[Backend], list[Backend]]:
    """Gives the library's backends that suit the kind of problem, and its choices as backends."""
    loaded = [ref.load() for ref in find_backends([library])]
    by_name = {backend.name: backend for backend in loaded if isinstance(backend, Backend)}
    backends = [backend for backend in by_name.values() if backend.stiff or kind not in STIFF]
    choices = [
        choice.applied_to(by_name[choice.backend])
        for choice in importlib.import_module(f"choices.of_{library}").CHOICES
        if kind in choice.kinds and only in choice.label
    ]
    return backends, choices


def _patience(contestants: Sequence[Contestant]) -> float:
    seconds = [each.attempt.seconds for each in contestants if each.is_backend]
    return _HOPELESS * min(seconds, default=math.inf)


def _start(backend: Backend, contestants: Sequence[Contestant]) -> float:
    """Gives the digits of the backend that this one is a variant of, which spares compiling."""
    kin = [each for each in contestants if backend.name.startswith(each.ladder.backend.name)]
    return kin[-1].attempt.digits if kin else 1.0


def _timed(error: float, contestants: Sequence[Contestant], point_count: int) -> list[Entry]:
    def entry(contestant: Contestant, seconds: float, ratio: float, note: str = "") -> Entry:
        name = contestant.ladder.backend.name
        tol = contestant.attempt.tol
        return Entry(error, name, contestant.is_backend, tol, seconds / point_count, ratio, note)

    patience = _patience(contestants)
    if patience == math.inf:
        return [entry(each, each.attempt.seconds, 0.0) for each in contestants]
    near = [each for each in contestants if each.attempt.seconds <= patience]
    times = times_in_turns([each.attempt.call for each in near], 1.0, fewest=3)
    seconds = np.median(times, axis=0)
    ratios = ratios_to(times, 0)
    best = min((k for k, each in enumerate(near) if each.is_backend), key=ratios.item)
    ratios = ratios_to(times, best)

    # A close call is settled with more care. A sweep's traced tolerance costs JAX time, for one.
    doubtful = [k for k, each in enumerate(near) if ratios[k] < _DOUBTFUL and not each.is_backend]
    if doubtful:
        calls = []
        for k in [best, *doubtful]:
            report_progress("")
            ladder = near[k].ladder
            calls.append(ladder.as_in_a_row(ladder.without_luck(near[k].attempt, error)))
        ratios[doubtful] = ratios_to(times_in_turns(calls, 2.0, fewest=7), 0)[1:]

    far = [each for each in contestants if each.attempt.seconds > patience]
    return [
        *(entry(each, seconds[k], ratios[k]) for k, each in enumerate(near)),
        *(
            entry(
                each,
                each.attempt.seconds,
                each.attempt.seconds / near[best].attempt.seconds,
                "rough",
            )
            for each in far
        ),
    ]
