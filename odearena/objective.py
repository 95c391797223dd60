"""A backend on a whole problem: adds up the experiments and checks what comes back."""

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
        # With these weights, the backends' sums add up to the mean over all readings.
        self._parts = [
            (
                backend.build(problem.model, experiment, settings),
                experiment.readings,
                read_only(experiment.weights / problem.reading_count),
            )
            for experiment in problem.experiments
        ]

    @property
    def has_jacobian(self) -> bool:
        return all(solver.residuals_and_jacobian for solver, _, _ in self._parts)

    def warm_up(self, p: Array, *, jacobian: bool) -> None:
        """Has the function compiled that an optimiser is about to call."""
        (self.residuals_and_jacobian if jacobian else self.loss_and_gradient)(p)

    def outputs(self, p: Array) -> Array:
        """Of all experiments' rows, one below the other."""
        parts = [
            _shaped("outputs", solver.outputs(p.copy()), readings.shape)
            for solver, readings, _ in self._parts
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def loss_and_gradient(self, p: Array) -> tuple[float, Array]:
        total, gradients = 0.0, []
        for solver, readings, weights in self._parts:
            loss, gradient = solver.loss_and_gradient(p.copy(), readings, weights)
            total += float(loss)
            gradients.append(_shaped("gradient", gradient, (self._count,)))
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
            residuals.append(root * _shaped("residuals", values, readings.shape)[present])
            slopes = _shaped("Jacobian", slopes, (*readings.shape, self._count))
            jacobians.append(root[:, None] * slopes[present])
        return np.concatenate(residuals), np.concatenate(jacobians)

    def check_placement(self) -> None:
        for solver, _, _ in self._parts:
            if (actual := solver.ran_on()).removesuffix(":0") != self._device.removesuffix(":0"):
                raise SolverError(f"the work ran on {actual}, not on {self._device} as asked")


def _shaped(what: str, values: Array, shape: tuple[int, ...]) -> Array:
    array = np.asarray(values, dtype=float)
    if array.shape != shape:
        raise SolverError(f"the backend gave its {what} the shape {array.shape}, not {shape}")
    return array


def require_finite(what: str, *values: Array | float) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise SolverError(
            f"the {what} is not finite; try a tighter --tol, more --max-steps or another backend"
        )
