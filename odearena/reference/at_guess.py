"""The reference at the guess: what `solve` and `gradient` are scored against."""

import math
from dataclasses import dataclass

import numpy as np

from odearena.errors import NoReferenceError
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.reference.identifiability import Identifiability
from odearena.reference.solver import ReferenceSolver

_ROUNDING = 1e-13  # what two solves that happen to agree may still share
_WORST_FLOOR = 1e-4


@dataclass(frozen=True)
class Target:
    """A right answer. An error below `floor` may be the reference's own."""

    value: Array
    units: Array | float  # each component is multiplied by these first
    norm: float  # what a difference is divided by: 1 where the answer is zero
    floor: float

    @classmethod
    def between(
        cls, fine: Array | float, coarse: Array | float, zero: float, units: Array | float = 1.0
    ) -> "Target":
        """From solves at two tolerances. An answer smaller than `zero` counts as zero."""
        size = float(np.linalg.norm(fine * units))
        norm = size if size > zero else 1.0
        floor = float(np.linalg.norm((coarse - fine) * units)) / norm
        return cls(np.asarray(fine), units, norm, max(floor, _ROUNDING))

    def error(self, value: Array | float) -> float:
        difference = np.ravel((value - self.value) * self.units)
        return math.hypot(*difference) / self.norm  # hypot does not overflow on a wild answer


@dataclass(frozen=True)
class AtGuess:
    outputs: Target  # one for each reading
    loss: Target
    gradient: Target
    method: str
    state_scale: float  # the size of state that atol must resolve
    unidentifiable: list[list[str]] | None  # None where there is no optimum to speak of


def solve_at_guess(problem: Problem) -> AtGuess:
    solver = ReferenceSolver(problem, problem.guess)
    fine = solver.solve(problem.guess)
    coarse = solver.solve(problem.guess, 10 * solver.rtol)

    # Residuals this small are the reference's own error: the guess fits the data exactly.
    exact = 1e4 * solver.rtol * fine.signal
    steepness = 2 * float(np.linalg.norm(fine.jacobian * problem.sizes))
    outputs = Target.between(fine.outputs, coarse.outputs, zero=0.0)
    if not outputs.floor < _WORST_FLOOR or not np.isfinite([fine.loss, *fine.gradient]).all():
        raise NoReferenceError(
            f"the solution at the guess is too large or too sensitive: two tight solves differ by "
            f"{outputs.floor:.0e} and the loss is {fine.loss:.3g}; if the model is chaotic or "
            "unstable, or an output is the log of next to nothing, shorten the record "
            "with [data] window"
        )
    return AtGuess(
        outputs=outputs,
        loss=Target.between(fine.loss, coarse.loss, zero=exact**2),
        gradient=Target.between(fine.gradient, coarse.gradient, exact * steepness, problem.sizes),
        method="Radau" if solver.implicit else "DOP853",
        state_scale=solver.state_scale,
        unidentifiable=Identifiability(problem, problem.guess, fine).groups()
        if problem.has_optimum
        else None,
    )
