"""heyoka's options for compiling, its widths, and its other ways to build and to propagate.

Taylor's method is explicit, so none of these is for a stiff problem.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from backends.heyoka_taylor import TaylorSystem, UnrolledSystem, build
from choices import NOT_STIFF, Choice
from odearena import Array, Experiment, Model, Settings, Solver, Stack, UnsupportedError

SMALL = ("small",)
BATCHED = ("batched",)


@dataclass(frozen=True, kw_only=True)
class Varied(TaylorSystem):
    """A system with further options, one width, or a wrapper around its integrator."""

    more: dict[str, Any] = field(default_factory=dict)
    width: int | None = None
    wrapper: Callable[[Any], Any] = lambda integrator: integrator

    def options(self) -> dict[str, Any]:
        return super().options() | self.more

    def widths(self) -> tuple[int, ...]:
        return (self.width,) if self.width else super().widths()

    def compiled(self, width: int | None = None) -> tuple[Any, Any]:
        integrator, switches = super().compiled(width)
        return self.wrapper(integrator), switches


@dataclass(frozen=True, kw_only=True)
class VariedUnrolled(Varied, UnrolledSystem):
    pass


class OtherGrid:
    """An integrator that reaches the times of a grid in another way."""

    def __init__(self, states_at: Callable[[Any, list[float], int], Array], inner: Any) -> None:
        vars(self).update(states_at=states_at, inner=inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.inner, name, value)

    def propagate_grid(self, times: list[float], limit: int) -> tuple[Any, Array]:
        states = self.states_at(self.inner, times, limit)
        # A further call stays where it is, and its outcome says whether the state is finite.
        return self.inner.propagate_until(times[-1], 1)[0], states


def until_each_time(integrator: Any, times: list[float], limit: int) -> Array:
    state = integrator.state
    states = np.empty((len(times), len(state)))
    for k, time in enumerate(times):
        integrator.propagate_until(time, limit)
        states[k] = state
    return states


def by_continuous_output(integrator: Any, times: list[float], limit: int) -> Any:
    *_, output, _ = integrator.propagate_until(times[-1], limit, c_output=True)
    return output(np.array(times))


def hybrid_by_ffnn(t: Any, y: Any, u: Any, p: Any, side: Any) -> list[Any]:
    """The rate of the problem `hybrid`, whose parameters are a, d, W1, b1, W2 and b2."""
    import heyoka as hy

    width = (len(p) - 4) // 5
    (a, d), w1, b1, w2, b2 = np.split(p, np.cumsum([2, 2 * width, width, 2 * width]))
    learnt = hy.model.ffnn(list(y), [width], 2, [hy.tanh, lambda x: x], [*w1, *w2, *b1, *b2])
    return [y[0] * a + learnt[0], learnt[1] - y[1] * d]


def build_with_ffnn(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    def system(*, equations: Any, **others: Any) -> TaylorSystem:
        return TaylorSystem(equations=equations._replace(rate=hybrid_by_ffnn), **others)

    unscaled = tuple(replace(parameter, guess=1.0) for parameter in model.parameters)
    return build(replace(model, parameters=unscaled), experiment, settings, system=system)


def build_for_loop(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    if isinstance(experiment, Stack):
        raise UnsupportedError("it is to loop")
    return build(model, experiment, settings)


def varied(label: str, kinds: tuple[str, ...] = NOT_STIFF, **changes: Any) -> Choice:
    return Choice(label, "heyoka-taylor", partial(build, system=partial(Varied, **changes)), kinds)


def unrolled(label: str, **changes: Any) -> Choice:
    system = partial(VariedUnrolled, **changes)
    return Choice(label, "heyoka-taylor-unrolled", partial(build, system=system), BATCHED)


CHOICES = [
    varied("compact_mode", SMALL, more={"compact_mode": True}),
    varied("high_accuracy", more={"high_accuracy": True}),
    varied("fast_math", more={"fast_math": True}),
    varied("opt_level 2", more={"opt_level": 2}),
    varied("slp_vectorize", more={"slp_vectorize": True}),
    varied("force_avx512", more={"force_avx512": True}),
    varied("parallel_mode", more={"parallel_mode": True, "compact_mode": True}),
    varied("propagate_until", SMALL, wrapper=partial(OtherGrid, until_each_time)),
    varied("c_output", SMALL, wrapper=partial(OtherGrid, by_continuous_output)),
    *(varied(f"width {width}", BATCHED, width=width) for width in (4, 16, 32)),
    Choice("a loop", "heyoka-taylor", build_for_loop, BATCHED),
    Choice("ffnn", "heyoka-taylor", build_with_ffnn, BATCHED),
    # Each of these compiles for seconds at every tolerance, so the options are tried together.
    unrolled("width 16", width=16, more={"force_avx512": True}),
    unrolled("opt_level 3 and fast_math", more={"opt_level": 3, "fast_math": True}),
]
