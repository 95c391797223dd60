"""A cell: one backend on one problem, with one device, dtype and tolerance."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

from odearena.backend import Settings
from odearena.catalog import BackendRef
from odearena.fitting.optimizer import DEFAULT_STEPS, Optimizer
from odearena.model.problem import Problem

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

    @property
    def label(self) -> str:
        return f"{self.problem.name}-{self.backend.name}-{self.device}-{self.dtype}-{self.tol:g}"

    @property
    def step_limit(self) -> int:
        """By default it grows with the record, where every row may be a switch."""
        return self.max_steps or 10_000 + 10 * max(len(e.times) for e in self.problem.experiments)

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
        columns: dict[str, Any] = {
            "problem": self.problem.name,
            "backend": self.backend.name,
            "measure": measure,
            "device": self.device,
            "dtype": self.dtype,
            "tol": self.tol,
            "batch": 1,
            "optimizer": self.optimizer.name if measure == "fit" else None,
            "max_steps": self.step_limit,
            "problem_digest": self.problem.digest()[:16],
        }
        unlisted = (self.stock, self.optimizer if measure == "fit" else None)
        return columns | {
            "key": hashlib.sha256(repr((columns, unlisted)).encode()).hexdigest()[:16]
        }
