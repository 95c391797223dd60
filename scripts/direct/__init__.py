"""The built-in problems written by hand for each library, with no odearena in them.

Each builder gives two functions of the parameters, NumPy in and NumPy out: the outputs, and the
loss with its gradient. Each raises if its library says that the solve failed. They are the
yardstick for scripts/overhead.py.
"""

from collections.abc import Callable
from functools import partial

from direct import (
    with_casadi,
    with_cyrk,
    with_diffsol,
    with_heyoka,
    with_jax,
    with_scipy,
    with_torch,
)
from direct.cases import Calls, Case

BUILDERS: dict[str, Callable[[Case, float], Calls]] = {
    "casadi-cvodes": partial(with_casadi.cvodes, method="bdf"),
    "casadi-cvodes-adams": partial(with_casadi.cvodes, method="adams"),
    "casadi-cvodes-adjoint": partial(with_casadi.cvodes, method="bdf", adjoint=True),
    "cyrk-dop853": partial(with_cyrk.cyrk_solve, method="DOP853"),
    "cyrk-lsoda": partial(with_cyrk.cyrk_solve, method="LSODA"),
    "diffrax-tsit5": partial(with_jax.diffrax_solve, method="Tsit5", adjoint="default"),
    "diffrax-tsit5-forward": partial(with_jax.diffrax_solve, method="Tsit5", adjoint="forward"),
    "diffrax-dopri5-backsolve": partial(with_jax.diffrax_solve, method="Dopri5", adjoint="back"),
    "diffrax-kvaerno5": partial(with_jax.diffrax_solve, method="Kvaerno5", adjoint="default"),
    "diffsol-bdf": partial(with_diffsol.diffsol_solve, method="bdf"),
    "diffsol-tsit45": partial(with_diffsol.diffsol_solve, method="tsit45"),
    "heyoka-taylor": with_heyoka.taylor,
    "jax-odeint": with_jax.odeint_solve,
    "scipy-fd": partial(with_scipy.differences, lsoda=False),
    "scipy-lsoda-fd": partial(with_scipy.differences, lsoda=True),
    "torchdiffeq-adjoint": partial(with_torch.torchdiffeq_solve, adjoint={}),
    "torchdiffeq-seminorm": partial(with_torch.torchdiffeq_solve, adjoint={"norm": "seminorm"}),
    "torchdiffeq-backprop": partial(with_torch.torchdiffeq_solve, adjoint=None),
    "torchode-tsit5": partial(with_torch.torchode_solve, compiled=False),
    "torchode-tsit5-compiled": partial(with_torch.torchode_solve, compiled=True),
}
