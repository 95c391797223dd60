"""diffsol's other methods, matrices, linear solvers and options.

Some of its choices are not listed. The wheels for Linux have no compiler but LLVM, and Cranelift
gives no derivatives. pydiffsol fixes the checkpoints at one for 500 steps. Stops and resets make a
difference only where an input steps, which none does in these problems.
"""

from functools import partial
from typing import Any

from backends.diffsol_solvers import build, build_adjoint
from choices import EVERY, STIFF, Choice

SPARSE = {"matrix_type": "faer_sparse"}
KLU = SPARSE | {"linear_solver": "klu"}
FEWER_FACTORISATIONS = {"update_jacobian_after_steps": 100, "threshold_to_update_jacobian": 1.0}
FRESH_JACOBIANS = {"update_rhs_jacobian_after_steps": 2}
OLD_JACOBIANS = {"update_rhs_jacobian_after_steps": 50}  # its default
UNCHECKED = {"param_rtol": None, "param_atol": None}

# On the large problem, a dense matrix is hopeless. With three parameters, so is any adjoint.
SMALL = ("small", "stiff")
LARGE = ("large",)


def forward(label: str, kinds: tuple[str, ...], method: str = "bdf", **changes: Any) -> Choice:
    return Choice(label, "diffsol-bdf", partial(build, method=method, **changes), kinds)


def adjoint(label: str, method: str = "bdf", **changes: Any) -> Choice:
    build = partial(build_adjoint, method=method, **changes)
    return Choice(label, "diffsol-bdf-adjoint", build, ("batched",))


CHOICES = [
    forward("esdirk34", EVERY, "esdirk34"),
    forward("tr_bdf2", EVERY, "tr_bdf2"),
    forward("faer_dense", SMALL, choices={"matrix_type": "faer_dense"}),
    forward("faer_sparse", SMALL, choices=SPARSE),
    forward("faer_sparse and klu", STIFF, choices=KLU),
    forward("fewer factorisations", STIFF, options=FEWER_FACTORISATIONS),
    forward("a new Jacobian after 2 steps", LARGE, options=FRESH_JACOBIANS),
    forward("a new Jacobian after 50 steps", SMALL, options=OLD_JACOBIANS),
    adjoint("esdirk34", "esdirk34"),
    adjoint("tr_bdf2", "tr_bdf2"),
    adjoint("faer_dense", choices={"matrix_type": "faer_dense"}),
    adjoint("one tolerance for both solves", tightening=1.0),
    adjoint("no param_rtol", tolerances=UNCHECKED),
]
