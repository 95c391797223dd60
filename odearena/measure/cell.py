"""A cell: one backend on one problem, with one device, dtype, tolerance and batch size."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from odearena.backend import Backend, Settings
from odearena.catalog import BackendRef, builtin_backends
from odearena.fitting.optimizer import DEFAULT_STEPS, Optimizer
from odearena.frameworks.runtime import modules_of
from odearena.model.problem import MOST_ANALYSED, Problem
from odearena.network.recipe import Recipe
from odearena.requirements import is_installed

DEFAULT_TOL = 1e-6
CORE_PROBLEMS = ("pendulum", "pinn-pendulum", "pvtol")
CORE_SOLVERS = ("diffrax-tsit5", "jax-odeint", "scipy-fd", "torchdiffeq-adjoint")
CORE_STIFF = ("casadi-cvodes", "diffrax-kvaerno5", "scipy-lsoda-fd")


@dataclass(frozen=True)
class Cell:
    problem: Problem
    backend: BackendRef
    device: str = "cpu"
    dtype: str = "float64"
    tol: float = DEFAULT_TOL
    optimizer: Optimizer = field(default_factory=lambda: Optimizer("lbfgs", DEFAULT_STEPS["lbfgs"]))
    max_steps: int | None = None
    stock: bool = False
    recipe: Recipe = field(default_factory=Recipe)  # of a network
    batch: int = 1
    sweep: bool = False  # its process takes other tolerances too
    budget: float = math.inf  # seconds for all that its process measures

    @property
    def process(self) -> str:
        """Cells that differ only in their tolerance share one, and so what it has compiled."""
        name = f"{self.problem.name}-{self.backend.name}-{self.device}-{self.dtype}"
        return name if self.batch == 1 else f"{name}-batch{self.batch}"

    @property
    def label(self) -> str:
        return f"{self.process}-{self.tol:g}"

    @property
    def step_limit(self) -> int:
        """By default it grows with the record, where every row may be a switch."""
        return self.max_steps or 10_000 + 10 * max(len(e.times) for e in self.problem.experiments)

    def lacks(self, measure: str) -> str | None:
        """Why the measure does not apply, if it does not."""
        if self.backend.is_network and self.batch > 1:
            return "a network has no batch of solves; use --batch 1"
        if self.backend.is_network and measure == "solve":
            return "a network solves no ODE; measure its gradient or its fit"
        if measure == "fit" and self.batch > 1:
            return "a batch has no fit; measure its gradient, or use --batch 1"
        if measure == "fit" and not self.problem.has_optimum:
            return (
                f"the problem scores no parameter, or has over {MOST_ANALYSED}, so there is no "
                "optimum to check a fit against; measure its gradient"
            )
        return None

    def measures(self, asked: tuple[str, ...]) -> tuple[str, ...]:
        """Those that apply. If none does, they all get rows that say why."""
        return tuple(measure for measure in asked if not self.lacks(measure)) or asked

    def settings(self, state_scale: float) -> Settings:
        # atol = tol would leave a model in nanomoles, say, without any error control.
        atol = self.tol * min(1.0, 10.0 ** math.ceil(math.log10(state_scale) + 1e-3))
        return Settings(
            rtol=self.tol,
            atol=atol,
            max_steps=self.step_limit,
            device=self.device,
            dtype=self.dtype,
            sweep=self.sweep,
        )

    def identity(self, measure: str) -> dict[str, Any]:
        """The columns that say what was measured, with a key over all the settings."""
        network = self.backend.is_network
        optimizer = "adam" if network else self.optimizer.name
        columns: dict[str, Any] = {
            "problem": self.problem.name,
            "backend": self.backend.name,
            "measure": measure,
            "device": self.device,
            "dtype": self.dtype,
            "tol": self.tol,
            "batch": self.batch,
            "parameters": len(self.problem.parameters),
            "kind": "network" if network else "solver",
            "optimizer": optimizer if measure == "fit" else None,
            "max_steps": None if network else self.step_limit,
            "problem_digest": self.problem.digest()[:16],
        }
        fitting = (self.optimizer.steps, self.optimizer.lr) if measure == "fit" else None
        unlisted = (
            self.stock,
            self.recipe.changes() if network else fitting,
            *["sweep"] * self.sweep,
        )
        return columns | {
            "key": hashlib.sha256(repr((columns, unlisted)).encode()).hexdigest()[:16]
        }


class Task(NamedTuple):
    """One row of a run."""

    cell: Cell
    measure: str


def suits(backend: BackendRef, problem: Problem) -> bool:
    """Unasked, the networks enter only where a problem has an `energy` to judge them by."""
    return not backend.is_network or problem.model.energy_node is not None


def default_backends(problem: Problem) -> list[BackendRef]:
    """The core solvers, the networks, and on a stiff problem the solvers for those.

    Beyond the core ones, a stiff solver enters only where its library is installed.
    """

    def enters(ref: BackendRef) -> bool:
        if not isinstance(backend := ref.load(), Backend):
            return suits(ref, problem)
        if backend.stiff and problem.stiff:
            return ref.name in CORE_STIFF or all(map(is_installed, modules_of(backend)))
        return ref.name in CORE_SOLVERS

    return list(filter(enters, builtin_backends().values()))
