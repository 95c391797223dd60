"""The other ways to call each library, which scripts/better_calls.py tries against its backends.

The file `of_NAME.py` lists a library's in `CHOICES`. They are those that its docs, examples and own
benchmarks offer, and each differs from a built-in backend in as little as it can.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from odearena import Backend, Experiment, Model, Settings, Solver

PROBLEMS = {"small": "pendulum", "stiff": "robertson", "large": "fisher", "batched": "hybrid"}
NOT_STIFF = ("small", "batched")
STIFF = ("stiff", "large")
EVERY = (*NOT_STIFF, *STIFF)


class Choice(NamedTuple):
    """A way to call a library.

    Attributes:
        label: What differs from the backend, in the library's own words.
        backend: The name of the built-in backend that it is a variant of.
        build: Takes the place of that backend's `build`.
        kinds: The kinds of problem on which it can make a difference and can finish.
    """

    label: str
    backend: str
    build: Callable[[Model, Experiment, Settings], Solver]
    kinds: tuple[str, ...] = NOT_STIFF

    def applied_to(self, backend: Backend) -> Backend:
        return replace(backend, name=f"{backend.name} with {self.label}", build=self.build)
