"""The contract between the harness and a solver library."""

from collections.abc import Callable
from dataclasses import dataclass

from odearena.model.arrays import Array
from odearena.model.codegen import Framework
from odearena.model.experiment import Experiment
from odearena.model.problem import Model


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to solve. Every backend gets the same."""

    rtol: float
    atol: float
    max_steps: int
    device: str = "cpu"  # "cpu" or "gpu", with ":N" for another than the first
    dtype: str = "float64"


@dataclass(frozen=True, kw_only=True)
class Solver:
    """One model and one experiment as functions, NumPy in and NumPy out.

    `p` holds the fitted parameters, and `readings` and `weights` are shaped like the experiment's.
    A function returns only when its result is on the host, and raises SolverError if it knows
    that the solve failed.

    outputs(p): the observed quantities, (R, K).
    loss_and_gradient(p, readings, weights): Σ weights × residuals², and its gradient, (P,).
    residuals_and_jacobian(p, readings, weights): unweighted, (R, K) and (R, K, P).
    ran_on(): the device that held the latest result, spelt as in Settings.
    """

    outputs: Callable[[Array], Array]
    loss_and_gradient: Callable[[Array, Array, Array], tuple[float, Array]]
    residuals_and_jacobian: Callable[[Array, Array, Array], tuple[Array, Array]] | None = None
    ran_on: Callable[[], str] = lambda: "cpu"


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """What a file lists in `BACKENDS`: a Backend or an Estimator.

    The file imports its library inside `build` only, so that it can be listed without it.
    """

    name: str
    description: str = ""
    framework: Framework = "numpy"  # decides the devices, the dtypes and the process's set-up
    requires: tuple[str, ...] = ()  # modules, imported before any clock starts


@dataclass(frozen=True, kw_only=True)
class Backend(Plugin):
    """One library, one method, one way to get gradients.

    A backend does not time, score, optimise or add up experiments.
    """

    build: Callable[[Model, Experiment, Settings], Solver]
    caveat: str = ""  # a known way in which it goes silently wrong, shown when it has
