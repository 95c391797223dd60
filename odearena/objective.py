"""A backend on a whole problem: adds up the experiments and checks what comes back."""

from copy import copy

import numpy as np

from odearena.backend import Backend, Settings
from odearena.errors import SolverError, UnsupportedError
from odearena.model.arrays import Array, read_only
from odearena.model.problem import Problem


class Objective:
    def __init__(self, backend: Backend, problem: Problem, settings: Settings) -> None:
        for experiment in problem.experiments:
            if (np.diff(experiment.times.astype(settings.dtype)) <= 0).any():
                raise UnsupportedError(f"{settings.dtype} cannot tell the times apart; use float64")
        self._device = settings.device
        self._count = len(problem.parameters)
        self._solvers = [backend.build(problem.model, e, settings) for e in problem.experiments]
        self._take_data(problem)

    def with_data(self, problem: Problem) -> "Objective":
        """For a problem that differs only in its readings and weights. Nothing is built again."""
        other = copy(self)
        other._take_data(problem)
        return other

    def _take_data(self, problem: Problem) -> None:
        # With these weights, the backends' sums add up to the mean over all readings.
        self._parts = [
            (solver, experiment.readings, read_only(experiment.weights / problem.reading_count))
            for solver, experiment in zip(self._solvers, problem.experiments, strict=True)
        ]

    @property
    def has_jacobian(self) -> bool:
        return all(solver.residuals_and_jacobian for solver in self._solvers)

    def warm_up(self, p: Array, *, jacobian: bool) -> None:
        """Has the function compiled that an optimiser is about to call."""
        (self.residuals_and_jacobian if jacobian else self.loss_and_gradient)(p)

    def outputs(self, p: Array) -> Array:
        """Of all experiments' rows, one below the other."""
        parts = [
            shaped("outputs", solver.outputs(p.copy()), readings.shape)
            for solver, readings, _ in self._parts
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def loss_and_gradient(self, p: Array) -> tuple[float, Array]:
        total, gradients = 0.0, []
        for solver, readings, weights in self._parts:
            loss, gradient = solver.loss_and_gradient(p.copy(), readings, weights)
            total += float(loss)
            gradients.append(shaped("gradient", gradient, (self._count,)))
        return total, sum(gradients[1:], gradients[0])

    def residuals_and_jacobian(self, p: Array) -> tuple[Array, Array]:
        """One row for each reading, scaled so that the loss is the sum of the squares."""
        residuals, jacobians = [], []
        for solver, readings, weights in self._parts:
            if solver.residuals_and_jacobian is None:
                raise UnsupportedError(
                    "it gives no Jacobian for least squares; try --optimizer lbfgs"
                )
            values, slopes = solver.residuals_and_jacobian(p.copy(), readings, weights)
            present = weights > 0
            root = np.sqrt(weights[present])
            residuals.append(root * shaped("residuals", values, readings.shape)[present])
            slopes = shaped("Jacobian", slopes, (*readings.shape, self._count))
            jacobians.append(root[:, None] * slopes[present])
        return np.concatenate(residuals), np.concatenate(jacobians)

    def check_placement(self) -> None:
        for solver in self._solvers:
            require_on(self._device, solver.ran_on())


def require_on(asked: str, actual: str) -> None:
    if actual.removesuffix(":0") != asked.removesuffix(":0"):
        raise SolverError(f"the work ran on {actual}, not on {asked} as asked")


def shaped(what: str, values: Array, shape: tuple[int, ...]) -> Array:
    array = np.asarray(values, dtype=float)
    if array.shape != shape:
        raise SolverError(f"the backend gave its {what} the shape {array.shape}, not {shape}")
    return array


def require_finite(what: str, *values: Array | float) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise SolverError(
            f"the {what} is not finite; try a tighter --tol, more --max-steps or another backend"
        )
