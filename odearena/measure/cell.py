"""A cell: one backend on one problem, with one device, dtype and tolerance."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

from odearena.backend import Settings
from odearena.catalog import BackendRef
from odearena.fitting.optimizer import DEFAULT_STEPS, Optimizer
from odearena.model.problem import Problem
from odearena.network.recipe import Recipe

DEFAULT_TOL = 1e-6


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

    @property
    def label(self) -> str:
        return f"{self.problem.name}-{self.backend.name}-{self.device}-{self.dtype}-{self.tol:g}"

    @property
    def step_limit(self) -> int:
        """By default it grows with the record, where every row may be a switch."""
        return self.max_steps or 10_000 + 10 * max(len(e.times) for e in self.problem.experiments)

    def measures(self, asked: tuple[str, ...]) -> tuple[str, ...]:
        """A network has no `solve`. Asked for nothing else, it gets a row that says so."""
        return tuple(m for m in asked if m != "solve" or not self.backend.is_network) or asked

    def settings(self, state_scale: float) -> Settings:
        # atol = tol would leave a model in nanomoles, say, without any error control.
        atol = self.tol * min(1.0, 10.0 ** math.ceil(math.log10(state_scale) + 1e-3))
        return Settings(
            rtol=self.tol,
            atol=atol,
            max_steps=self.step_limit,
            device=self.device,
            dtype=self.dtype,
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
            "batch": 1,
            "kind": "network" if network else "solver",
            "optimizer": optimizer if measure == "fit" else None,
            "max_steps": None if network else self.step_limit,
            "problem_digest": self.problem.digest()[:16],
        }
        fitting = (self.optimizer.steps, self.optimizer.lr) if measure == "fit" else None
        unlisted = (self.stock, self.recipe.changes() if network else fitting)
        return columns | {
            "key": hashlib.sha256(repr((columns, unlisted)).encode()).hexdigest()[:16]
        }


def runs_by_default(backend: BackendRef, problem: Problem) -> bool:
    """Unasked, the networks enter only where a problem has an `energy` to judge them by."""
    return not backend.is_network or problem.model.energy_node is not None
