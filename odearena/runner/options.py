"""What a run is asked: the profiles, which docs/commands.md lists, and the options over them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from odearena.base.errors import InputError
from odearena.calls.script import Script, load_script
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import CORE_PROBLEMS, builtin_problems
from odearena.execution.cores import Threads
from odearena.measures.cell import DEFAULT_TOL
from odearena.model.problem import Problem
from odearena.options.shared import (
    CALL,
    COUNT,
    MEMORY,
    REFERENCE_TIMEOUT,
    SCRIPT,
    SCRIPT_TIMEOUT,
    SECONDS,
    SECONDS_OR_NONE,
    THREADS,
    TOLERANCE,
    Group,
    LongWork,
    Option,
    Options,
    Value,
    of_clusters,
    of_limits,
    of_search,
    one_of,
    option,
    up_to,
)
from odearena.programs.minibatches import TrainingConfig
from odearena.report.recommendation import DEFAULT_CALLS
from odearena.store.columns import DEFAULT_TARGETS, DEVICES, DTYPES, MEASURES

SWEEP = tuple(float(f"1e-{digits}") for digits in range(3, 11))
FINEST_FLOAT32 = 1e-7  # about its rounding; a sweep stops there


@dataclass(frozen=True)
class ProfilePart:
    """A part of a profile, which asks for every combination of these values.

    A flag that is given takes the place of its field.
    """

    problems: tuple[str | Problem, ...]
    backends: tuple[str, ...] = ()  # if empty, each problem's default ones
    measures: tuple[str, ...] = ()  # if empty, those that suit each problem
    tols: tuple[float, ...] = ()  # if empty, each backend's is tuned for the target error
    dtypes: tuple[str, ...] = ("float64",)
    batches: tuple[int, ...] = (1,)
    budget: float = math.inf  # seconds for each process; of several parts', the largest
    without: tuple[str, ...] = ()  # backends that "all" leaves out
    threads: tuple[Threads, ...] = ()  # if empty, chosen by the device and the size of the work


_with_every_backend = partial(ProfilePart, backends=("all",), measures=("gradient",), budget=150)
# Compiling takes torch longer than another backend's whole cell, so these enter two sweeps only.
_with_most_backends = partial(
    _with_every_backend, without=("torchode-tsit5-compiled", "torchode-tsit5-fixed")
)
# An adjoint is for many parameters, and robertson has three.
_STIFF = tuple(
    name for name, ref in builtin_backends().items() if ref.stiff and "adjoint" not in name
)
# This has a backend of each framework that bears both large batches and many parameters.
_SCALING = ("diffrax-tsit5", "torchdiffeq-backprop")
# torchode waits for a card far less often than torchdiffeq does.
_ON_GPU = (*_SCALING, "torchode-tsit5")
# These are what people train with. The others need a solve or more for each parameter.
_TRAINING = (
    *_SCALING,
    *("jax-odeint", "torchdiffeq-adjoint", "torchode-tsit5"),
    *("diffrax-dopri8-fixed", "torchdiffeq-rk4"),
)
_LARGE = ("fisher", "hybrid", "spirals")  # which have parts of their own


def _gpu_parts() -> Iterator[ProfilePart]:
    """Yields the parts of the profile `gpu`, the most telling first.

    Those say whether a GPU pays at all. The later ones find by bisection from which size it does.
    """
    # float32 can keep this tolerance, so that the two dtypes do the same work.
    part = partial(ProfilePart, measures=("gradient",), tols=(1e-5,), budget=60)
    for batch, width in ((16_384, 20_000), (64, 200), (1024, 2000), (1, 20)):
        for dtype in ("float32", "float64"):
            sized = partial(part, backends=_ON_GPU, dtypes=(dtype,))
            yield sized(("pendulum",), batches=(batch,))
            yield sized((f"neural-ode:width={width}",))
        yield part(("pendulum",), backends=("numba-dopri5",), batches=(batch,))
        if batch == 64:  # the first two sizes have told whether it pays at all
            trained = partial(part, backends=_ON_GPU, dtypes=("float32",))
            yield trained(("spirals", "spirals:n=16"))
            yield trained(("hybrid",), measures=("train",))
    yield part(("fisher:n=100",), backends=("diffrax-kvaerno5", "casadi-cvodes"))


PROFILES = {
    "default": (ProfilePart(CORE_PROBLEMS),),
    "quick": (
        ProfilePart(("pendulum",), measures=("gradient",), budget=60),
        ProfilePart(("pvtol",), budget=60),
    ),
    "full": (
        _with_most_backends(
            tuple(name for name in builtin_problems() if name not in _LARGE), budget=30
        ),
        _with_most_backends(("pendulum", "pvtol"), measures=()),
        _with_most_backends(("lotka-volterra",), measures=("fit",)),
        ProfilePart(("pinn-pendulum",), budget=100),
        _with_every_backend(("pendulum", "neural-ode"), tols=SWEEP),
        _with_most_backends(("pvtol",), tols=SWEEP),
        _with_most_backends(("robertson",), backends=_STIFF, tols=SWEEP),
        _with_most_backends(("robertson",), backends=_STIFF, measures=()),
        _with_most_backends(("pendulum",), dtypes=("float32",)),
        _with_most_backends(("neural-ode:width=2,200,2000",), budget=30),
        _with_most_backends(("pendulum",), batches=(64, 4096), budget=30),
        _with_most_backends(("hybrid",), budget=30),
        _with_most_backends(
            ("hybrid",), backends=_TRAINING, measures=("gradient", "train"), budget=150
        ),
        _with_most_backends(
            ("spirals", "spirals:n=16,1024", "spirals:width=16,256"), backends=_TRAINING
        ),
        _with_most_backends(("fisher", "fisher:n=100,10000"), backends=_STIFF, budget=60),
    ),
    "gpu": tuple(_gpu_parts()),
}
# These are in seconds. A profile with a limit may be cut short, so its parts keep their order.
TIME_LIMITS = {"gpu": 480.0}
TIME_BUDGETS = {"default": 120.0, "quick": 30.0, "full": 900.0, "gpu": 0.0}  # for further sets
# Further sets end when the run has taken this long, so that it is over in five minutes with its
# report. They always get the least time, though, since an open answer is of little use.
_DEFAULT_RUN_S = 275.0
_LEAST_FURTHER_S = 20.0
_EARLY_FURTHER_S = 20.0
# The same for each problem of a race and for a script, without the time of their references.
_RACE_S = 105.0
_SCRIPT_RUN_S = 160.0


_of_rows = partial(option, group=Group.ROWS)
TARGET_ERROR = Option(
    TOLERANCE,
    f"the error at which backends are compared (default: {DEFAULT_TARGETS['float64']:g}; in "
    f"float32, {DEFAULT_TARGETS['float32']:g}; for a script, its own)",
    group=Group.ROWS,
)
CALLS = Option(
    COUNT,
    f"the number of gradients that you need, which decides whether compiling pays (default: "
    f"{DEFAULT_CALLS:,})",
    group=Group.ROWS,
)
VERBOSE = Option(None, "print every row, table and note", False, Group.OUTPUT)


@dataclass(frozen=True, kw_only=True)
class Selection(Options):
    """What to measure. `regress` takes these too."""

    profile: str = _of_rows(one_of(PROFILES), "chooses whatever the flags leave open", "default")
    script: str | None = option(*SCRIPT)
    call: int = option(*CALL)
    script_timeout: float = option(*SCRIPT_TIMEOUT)
    measure: tuple[str, ...] | None = _of_rows(
        one_of(MEASURES).several(), "what to time (default: all that suit the problem)"
    )
    tol: tuple[float, ...] | None = _of_rows(
        TOLERANCE.several(), f"the solvers' tolerances (default: {DEFAULT_TOL:g})"
    )
    sweep: bool = _of_rows(
        None, "time the gradient at tolerances from 1e-3 to 1e-10, to see time against error", False
    )
    batch: tuple[int, ...] | None = _of_rows(
        up_to("1e6").several(), "the numbers of parameter sets in one call (default: 1)"
    )
    device: str = _of_rows(
        one_of((*DEVICES, "all")), "where the backends run; all means those that are present", "all"
    )
    dtype: tuple[str, ...] | None = _of_rows(
        one_of(DTYPES).several(), "the precisions (default: float64)"
    )
    threads: tuple[Threads, ...] | None = _of_rows(
        THREADS.several(), "the cores that a backend gets (default: 1; for large work, 1,all)"
    )
    timeout: float = of_limits(SECONDS, "the time limit for each measurement", 120.0)
    budget: float | None = of_limits(
        SECONDS, "the time limit for all the measurements in one of a backend's processes"
    )
    reference_timeout: float = option(*REFERENCE_TIMEOUT)
    memory: float | None = option(*MEMORY)
    minibatch: int | None = of_search(
        COUNT, "the number of experiments in a step of a training (default: 16)"
    )
    target_loss: float | None = of_search(
        Value(SECONDS.parse, "X"),
        "time a training until its held-out loss is this low (default: 1% of that at the guess)",
    )

    def training(self) -> TrainingConfig:
        """Returns the settings of a training, with its defaults for those that were not given."""
        values = {name: getattr(self, name) for name in ("steps", "lr", "minibatch", "target_loss")}
        return TrainingConfig(**{name: value for name, value in values.items() if value})


@dataclass(frozen=True, kw_only=True)
class RunOptions(LongWork, Selection):
    """All the options of `run`."""

    tol: tuple[float, ...] | None = _of_rows(
        TOLERANCE.several(),
        "give all solvers these tolerances (default: the loosest that reaches the target error)",
    )
    target_error: float | None = option(*TARGET_ERROR)
    calls: int | None = option(*CALLS)
    verbose: bool = option(*VERBOSE)
    repeats: int = of_limits(COUNT, "measure every row in at least this many processes", 1)
    time_budget: float | None = of_limits(
        SECONDS_OR_NONE,
        "the time to spend on measuring close rows again; 0 for none (default: the profile's)",
    )
    time_limit: float | None = of_limits(
        SECONDS, "the time limit for the whole run (default: none, except for the gpu profile)"
    )
    share_hosts: bool = of_clusters(None, "let several workers measure on one machine", False)

    def __post_init__(self) -> None:
        if self.share_hosts and not self.scheduler and not self.workers:
            raise InputError("--share-hosts: add --workers or --scheduler")

    def scripts(self) -> list[Script]:
        """Captures the call of --script, if that is given."""
        if self.script:
            return [
                load_script(self.script, self.call, self.script_timeout, self.reference_timeout)
            ]
        if self.call > 1:
            raise InputError("--call: only a script has calls; add --script")
        return []

    def further_s(
        self, spent: float, further: float, *, is_plain: bool, races: int, has_script: bool
    ) -> float:
        """Returns the seconds for all further sets, once the run has taken `spent`.

        Those so far have taken `further`. `is_plain` says that no problem and no backend was named,
        and `races` is the number of problems whose backends raced.
        """
        if self.time_budget is not None:
            return self.time_budget
        aim = math.inf
        if self.repeats == 1 and (races or has_script):
            aim = races * _RACE_S + has_script * _SCRIPT_RUN_S
        elif self.repeats == 1 and is_plain and self.profile == "default" and not self.overrides():
            aim = _DEFAULT_RUN_S
        return min(TIME_BUDGETS[self.profile], further + max(aim - spent, _LEAST_FURTHER_S))

    def early_further_s(self, problems: int) -> float:
        """Returns the seconds that one of that many problems gets before the next is measured."""
        budget = TIME_BUDGETS[self.profile] if self.time_budget is None else self.time_budget
        return min(budget / problems, _EARLY_FURTHER_S)

    @property
    def resolves_tables(self) -> bool:
        """Whether further sets go on once the answers are decided, to settle the tables' ranks."""
        return self.time_budget is not None or self.profile == "full"

    def overrides(self) -> dict[str, Any]:
        """Returns the fields of a ProfilePart that the given flags replace."""
        if self.sweep and self.tol:
            raise InputError("--sweep: it chooses the tolerances itself; leave it or --tol out")
        given = {
            "measures": self.measure or (("gradient",) if self.sweep else None),
            "tols": SWEEP if self.sweep else self.tol,
            "dtypes": self.dtype,
            "batches": self.batch,
            "budget": self.budget,
            "threads": self.threads,
        }
        return {name: value for name, value in given.items() if value}
