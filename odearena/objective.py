"""A backend on a whole problem: adds up the experiments and checks what comes back."""

from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from odearena.backend import Backend, Settings, Solver, Work
from odearena.errors import SolverError, UnsupportedError
from odearena.model.arrays import Array, read_only
from odearena.model.problem import Problem


class Objective:
    def __init__(self, backend: Backend, problem: Problem, settings: Settings) -> None:
        for experiment in problem.experiments:
            if (np.diff(experiment.times.astype(settings.dtype)) <= 0).any():
                raise UnsupportedError(f"{settings.dtype} cannot tell the times apart; use float64")
        if problem.model.events and not backend.events:
            raise UnsupportedError(
                "it has no events; apply model.events in it, and set events=True"
            )
        self._device = settings.device
        self._count = len(problem.parameters)
        self._solvers = list(_solvers(backend, problem, settings))
        self._take_data(problem)

    def with_tolerance(self, settings: Settings) -> "Objective | None":
        """None if the backend must be built again for that."""
        makers = [solver.with_tolerance for solver in self._solvers if solver.with_tolerance]
        if len(makers) < len(self._solvers):
            return None
        other = copy(self)
        other._solvers = [make(settings.rtol, settings.atol) for make in makers]
        other._take_data(self._problem)
        return other

    def with_data(self, problem: Problem) -> "Objective":
        """For a problem that differs only in its readings and weights. Nothing is built again."""
        other = copy(self)
        other._take_data(problem)
        return other

    def _take_data(self, problem: Problem) -> None:
        self._problem, count = problem, problem.reading_count
        # With these weights, the backends' sums add up to the mean over all readings.
        self._parts = [
            (solver, experiment, read_only(experiment.weights / count))
            for solver, experiment in zip(self._solvers, problem.experiments, strict=True)
        ]

    def for_repeats(self) -> "Objective":
        """For timing one call again and again, with no copying or checking on the clock.

        Those would add a tenth to the fastest solves. They are left out only after a first call
        has shown that the solver leaves p alone, and gives its results in their final form.
        """
        (solver, experiment, weights), *others = self._parts
        if others or experiment.places is not None:
            return self
        readings, outputs, gradient = experiment.readings, solver.outputs, solver.loss_and_gradient
        safe_for_outputs: dict[int, Array] = {}  # by id, which stays its own while it is held here
        safe_for_gradient: dict[int, Array] = {}

        def timed_outputs(p: Array) -> Array:
            if id(p) in safe_for_outputs:
                return outputs(p)
            if p.ndim > 1:
                return self.outputs(p)
            found = outputs(own := p.astype(float, "C"))
            final = shaped("outputs", found, readings.shape)
            if final is found and _is_as_good(p, own):
                safe_for_outputs[id(p)] = p
            return final

        def timed_gradient(p: Array) -> tuple[float, Array]:
            if id(p) in safe_for_gradient:
                return gradient(p, readings, weights)
            if p.ndim > 1:
                return self.loss_and_gradient(p)
            loss, found = gradient(own := p.astype(float, "C"), readings, weights)
            final = shaped("gradient", found, p.shape)
            if final is found and isinstance(loss, float) and _is_as_good(p, own):
                safe_for_gradient[id(p)] = p
            return float(loss), final

        other = copy(self)
        vars(other).update(outputs=timed_outputs, loss_and_gradient=timed_gradient)
        return other

    @property
    def has_jacobian(self) -> bool:
        return all(solver.residuals_and_jacobian for solver in self._solvers)

    def warm_up(self, p: Array, *, jacobian: bool) -> None:
        """Has the function compiled that an optimiser is about to call."""
        (self.residuals_and_jacobian if jacobian else self.loss_and_gradient)(p)

    @property
    def has_batching(self) -> bool:
        return all(each.batch_outputs and each.batch_loss_and_gradient for each in self._solvers)

    def outputs(self, p: Array) -> Array:
        """Of all experiments' rows, one below the other. For rows of p, with a leading axis."""
        parts = []
        for solver, experiment, _ in self._parts:
            function, own = (
                solver.outputs if p.ndim == 1 else solver.batch_outputs,
                experiment.own(p),
            )
            found = (
                function(own.astype(float, "C"))
                if function
                else [*map(solver.outputs, own.astype(float, "C"))]
            )
            parts.append(shaped("outputs", found, (*p.shape[:-1], *experiment.readings.shape)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-2)

    def loss_and_gradient(self, p: Array) -> tuple[Any, Array]:
        """For rows of p, a loss and a gradient for each."""
        total: Any = None
        for solver, experiment, weights in self._parts:
            own = experiment.own(p).astype(float, "C")
            if p.ndim == 1:
                loss, gradient = solver.loss_and_gradient(own, experiment.readings, weights)
                found: Any = float(loss), shaped("gradient", gradient, own.shape)
            else:
                found = _batch_gradient(solver, own, experiment.readings, weights)
            if experiment.places is not None:
                found = found[0], experiment.among(found[1], self._count)
            total = found if total is None else (total[0] + found[0], total[1] + found[1])
        return total[0], total[1]

    def work(self) -> Work:
        """Of the latest call, as far as every experiment's solver tells."""
        each = [solver.work() if solver.work else Work() for solver in self._solvers]
        return Work(*(None if None in n else int(sum(n)) for n in zip(*each, strict=True)))

    def residuals_and_jacobian(self, p: Array) -> tuple[Array, Array]:
        """One row for each reading, scaled so that the loss is the sum of the squares."""
        residuals, jacobians = [], []
        for solver, experiment, weights in self._parts:
            if solver.residuals_and_jacobian is None:
                raise UnsupportedError(
                    "it gives no Jacobian for least squares; try --optimizer lbfgs"
                )
            own, readings = experiment.own(p).astype(float, "C"), experiment.readings
            values, slopes = solver.residuals_and_jacobian(own, readings, weights)
            present = weights > 0
            root = np.sqrt(weights[present])
            residuals.append(root * shaped("residuals", values, readings.shape)[present])
            slopes = shaped("Jacobian", slopes, (*readings.shape, len(own)))
            jacobians.append(experiment.among(root[:, None] * slopes[present], self._count))
        return np.concatenate(residuals), np.concatenate(jacobians)

    def check_placement(self) -> None:
        for solver in self._solvers:
            require_on(self._device, solver.ran_on())


def _is_as_good(p: Array, used_copy: Array) -> bool:
    return bool(p.flags.carray) and p.tobytes() == used_copy.tobytes()


def _solvers(backend: Backend, problem: Problem, settings: Settings) -> Iterator[Solver]:
    """Experiments of one layout share what is compiled, if the backend can do that."""
    counts = Counter(experiment.layout for experiment in problem.experiments)
    built: dict[object, Solver] = {}
    for experiment in problem.experiments:
        first = built.get(layout := experiment.layout)
        if first and first.with_experiment:
            yield first.with_experiment(experiment)
        else:
            own = replace(settings, shared=counts[layout] > 1)
            built[layout] = backend.build(problem.model, experiment, own)
            yield built[layout]


def _batch_gradient(solver: Solver, p: Array, *data: Array) -> tuple[Array, Array]:
    losses: Any
    gradients: Any
    if solver.batch_loss_and_gradient:
        losses, gradients = solver.batch_loss_and_gradient(p, *data)
    else:
        losses, gradients = zip(*(solver.loss_and_gradient(row, *data) for row in p), strict=True)
    return shaped("losses", losses, p.shape[:1]), shaped("gradient", gradients, p.shape)


def require_on(asked: str, actual: str) -> None:
    if actual.removesuffix(":0") != asked.removesuffix(":0"):
        raise SolverError(f"the work ran on {actual}, not on {asked} as asked")


def shaped(what: str, values: Any, shape: tuple[int, ...]) -> Array:
    array = np.asarray(values, float)
    if array.shape != shape:
        raise SolverError(f"the backend gave its {what} the shape {array.shape}, not {shape}")
    return array


def require_finite(what: str, *values: Array | float) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise SolverError(
            f"the {what} is not finite; try a tighter --tol, more --max-steps or another backend"
        )
