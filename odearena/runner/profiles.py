"""What `--profile` stands for. docs/commands.md has the same as a table."""

import math
from dataclasses import dataclass

from odearena.catalog import builtin_problems
from odearena.measure.cell import CORE_PROBLEMS, DEFAULT_TOL
from odearena.results.measurement import MEASURES

SWEEP = tuple(float(f"1e-{digits}") for digits in range(3, 11))
FINEST_FLOAT32 = 1e-7  # about its rounding; a sweep stops there
_GRADIENT = ("gradient",)
_ALL = ("all",)


@dataclass(frozen=True)
class Part:
    """Every combination of these. A flag that is given takes the place of its field."""

    problems: tuple[str, ...]
    backends: tuple[str, ...] = ()  # none: each problem's default ones
    measures: tuple[str, ...] = MEASURES
    tols: tuple[float, ...] = (DEFAULT_TOL,)
    dtypes: tuple[str, ...] = ("float64",)
    batches: tuple[int, ...] = (1,)


@dataclass(frozen=True)
class Profile:
    parts: tuple[Part, ...]
    budget: float = math.inf  # seconds for each process


PROFILES = {
    "default": Profile((Part(CORE_PROBLEMS),)),
    "quick": Profile((Part(("pendulum",), measures=_GRADIENT), Part(("pvtol",))), budget=60),
    "full": Profile(
        (
            Part(tuple(builtin_problems()), _ALL),
            Part(("pendulum", "pvtol", "lotka-volterra", "neural-ode"), _ALL, _GRADIENT, SWEEP),
            Part(("robertson",), (), _GRADIENT, SWEEP),
            Part(("pendulum",), _ALL, _GRADIENT, (1e-5,), ("float32",)),
            Part(("neural-ode:width=2,200,2000",), _ALL, _GRADIENT),
            Part(("pendulum",), _ALL, _GRADIENT, batches=(64, 4096)),
        ),
        budget=60,
    ),
}
