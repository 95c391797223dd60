"""What `--profile` stands for. docs/commands.md has the same as a table."""

import math
from dataclasses import dataclass
from functools import partial

from odearena.catalog import builtin_problems
from odearena.measure.cell import CORE_PROBLEMS, DEFAULT_TOL
from odearena.model.problem import Problem
from odearena.results.measurement import MEASURES

SWEEP = tuple(float(f"1e-{digits}") for digits in range(3, 11))
FINEST_FLOAT32 = 1e-7  # about its rounding; a sweep stops there


@dataclass(frozen=True)
class Part:
    """Every combination of these. A flag that is given takes the place of its field."""

    problems: tuple[str | Problem, ...]
    backends: tuple[str, ...] = ()  # none: each problem's default ones
    measures: tuple[str, ...] = MEASURES
    tols: tuple[float, ...] = (DEFAULT_TOL,)
    dtypes: tuple[str, ...] = ("float64",)
    batches: tuple[int, ...] = (1,)
    budget: float = math.inf  # seconds for each process; of several parts', the largest
    without: tuple[str, ...] = ()  # backends that "all" leaves out


_every = partial(Part, backends=("all",), measures=("gradient",), budget=100)
# Compiling takes torch longer than another backend's whole cell, so it enters two sweeps only.
_most = partial(_every, without=("torchode-tsit5-compiled",))
_STIFF = ("casadi-cvodes", "diffrax-kvaerno5", "scipy-lsoda-fd")

PROFILES = {
    "default": (Part(CORE_PROBLEMS),),
    "quick": (Part(("pendulum",), measures=("gradient",), budget=60), Part(("pvtol",), budget=60)),
    "full": (
        _most(tuple(builtin_problems()), budget=30),
        _most(("pendulum", "pvtol"), measures=MEASURES),
        _most(("lotka-volterra",), measures=("fit",)),
        Part(("pinn-pendulum",), budget=100),
        _every(("pendulum", "neural-ode"), tols=SWEEP),
        _most(("pvtol",), tols=SWEEP),
        _most(("robertson",), backends=_STIFF, tols=SWEEP),
        _most(("robertson",), backends=_STIFF, measures=MEASURES),
        _most(("pendulum",), tols=(1e-5,), dtypes=("float32",)),
        _most(("neural-ode:width=2,200,2000",), budget=30),
        _most(("pendulum",), batches=(64, 4096), budget=30),
    ),
}
