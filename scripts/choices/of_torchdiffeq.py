"""torchdiffeq's other methods, adaptive or in fixed steps. It has none for stiff problems."""

from functools import partial
from typing import Any

from backends.torchdiffeq_solvers import build, build_in_fixed_steps
from choices import Choice

_BACKPROP = "torchdiffeq-backprop"
_EULER: dict[str, Any] = {"tableau": [[1]], "order": 1}
_MIDPOINT: dict[str, Any] = {"tableau": [[0.5], [0, 1]], "order": 2}
_HEUN3: dict[str, Any] = {"tableau": [[1 / 3], [0, 2 / 3], [1 / 4, 0, 3 / 4]], "order": 3}

CHOICES = [
    *(
        Choice(method, _BACKPROP, partial(build, adjoint=None, method=method))
        for method in ("bosh3", "fehlberg2", "adaptive_heun")
    ),
    Choice("step_t", _BACKPROP, partial(build, adjoint=None, stops=True)),
    Choice("no step_t", "torchdiffeq-dopri8", partial(build, adjoint=None, method="dopri8")),
    Choice(
        "dopri8",
        "torchdiffeq-seminorm",
        partial(build, adjoint={"norm": "seminorm"}, method="dopri8"),
    ),
    Choice("euler", "torchdiffeq-rk4", partial(build_in_fixed_steps, method="euler", **_EULER)),
    Choice(
        "midpoint", "torchdiffeq-rk4", partial(build_in_fixed_steps, method="midpoint", **_MIDPOINT)
    ),
    Choice("heun3", "torchdiffeq-rk4", partial(build_in_fixed_steps, method="heun3", **_HEUN3)),
    # These take rk4's step for a tolerance, and the search finds the tolerance that they need.
    Choice(
        "explicit_adams", "torchdiffeq-rk4", partial(build_in_fixed_steps, method="explicit_adams")
    ),
    Choice(
        "implicit_adams", "torchdiffeq-rk4", partial(build_in_fixed_steps, method="implicit_adams")
    ),
]
