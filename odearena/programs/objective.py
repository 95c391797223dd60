"""A backend on a whole problem: it adds up the experiments, and checks what comes back."""

from collections.abc import Callable, Collection
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from odearena.base.errors import SolverError, UnsupportedError
from odearena.model.arrays import Array, Indices, Mask, read_only
from odearena.model.experiment import Experiment
from odearena.model.likelihood import Likelihood, with_terms_apart
from odearena.model.problem import Problem
from odearena.programs.contract import Backend, Settings, Solver, Work
from odearena.programs.grouping import groups_of
from odearena.programs.stack import Stack
from odearena.programs.total import Posterior, posterior_of, summed

LOOP = "loop"


class Part(NamedTuple):
    """One experiment or a Stack of them, with its solver and its share of the data."""

    solver: Solver
    experiment: Experiment
    members: list[int]  # among the problem's experiments
    rows: Indices  # among the problem's rows, and −1 for padding
    readings: Array
    weights: Array  # with these, the backends' sums add up to the mean over all readings


class Objective:
    """The loss of a problem by one backend. With `stacks`, it may get a Stack."""

    def __init__(
        self, backend: Backend, problem: Problem, settings: Settings, *, stacks: bool = True
    ) -> None:
        self._backend = backend
        self._stacks = stacks
        self._device = settings.device
        self._shape = problem.readings.shape
        first_rows = np.cumsum([0, *(len(each.rows) for each in problem.experiments)])
        self.parts = []
        for solver, experiment, members in groups_of(backend, problem, settings, stacks=stacks):
            rows = _rows_of(experiment, first_rows[members])
            data = (experiment.readings, experiment.weights)
            self.parts.append(Part(solver, experiment, members, rows, *data))
        self._take_data(problem)
        self._build_apart = self._builder_apart(settings)

    def _take_data(self, problem: Problem) -> None:
        self._problem = problem
        self._take_likelihood(problem)
        self._apart: Objective | None = None
        # A row of gaps is added at −1, which is where the padding of a stack points.
        readings = np.pad(problem.readings, ((0, 1), (0, 0)))
        weights = np.pad(problem.weights / problem.reading_count, ((0, 1), (0, 0)))
        self.parts = [
            part._replace(
                readings=read_only(readings[part.rows]), weights=read_only(weights[part.rows])
            )
            for part in self.parts
        ]

    def _take_likelihood(self, problem: Problem) -> None:
        self.likelihood = Likelihood.of(problem)
        self.posterior: Posterior | None = None
        if self.likelihood:
            self.posterior = posterior_of(problem, self.likelihood)

    def _builder_apart(self, settings: Settings) -> Any:
        """Only least squares with a fitted sigma needs this one, so it is built when that asks."""
        backend = self._backend
        problem = self._problem
        stacks = self._stacks
        return cache(lambda: Objective(backend, with_terms_apart(problem), settings, stacks=stacks))

    @property
    def takes_any_tolerance(self) -> bool:
        return all(part.solver.with_tolerance for part in self.parts)

    def with_tolerance(self, settings: Settings) -> "Objective | None":
        """Gives the objective at those tolerances, or None if the backend must be built again."""
        if not self.takes_any_tolerance:
            return None
        other = copy(self)
        other.parts = [
            part._replace(solver=part.solver.with_tolerance(settings.rtol, settings.atol))
            for part in self.parts
            if part.solver.with_tolerance
        ]
        other._build_apart = self._builder_apart(settings)
        other._apart = None
        return other

    def with_data(self, problem: Problem) -> "Objective":
        """Gives it for a problem that differs only in its readings and weights, without a build."""
        other = copy(self)
        other._take_data(problem)
        return other

    def of_experiments(self, numbers: Collection[int]) -> "Objective":
        """Gives their share of the loss. A stack is still solved whole, with the same steps."""
        other = copy(self)
        wanted = set(numbers)
        other.parts = [part for part in self.parts if not wanted.isdisjoint(part.members)]
        for k, part in enumerate(other.parts):
            if len(part.members) > 1:
                counts = np.isin(part.members, list(wanted))[:, None]
                other.parts[k] = part._replace(weights=read_only(part.weights * counts))
        if self.likelihood:  # the share is of a sum over all readings, and no longer of their mean
            share = self._problem.of_experiments(sorted(wanted))
            other._take_likelihood(share)
            scale = self._problem.reading_count / share.reading_count
            other.parts = [
                part._replace(weights=read_only(part.weights * scale)) for part in other.parts
            ]
        return other

    def for_repeats(self) -> "Objective":
        """Gives a copy for timing calls of one shape, which copies and checks nothing in them.

        Copies and checks would add a tenth to the fastest solves. They are left out only after a
        first call has shown that the solver leaves p alone, and gives its results in final form.
        """
        (solver, experiment, members, _, readings, weights), *others = self.parts
        if others or experiment.places is not None or len(members) > 1 or self.likelihood:
            return self
        outputs = solver.outputs
        gradient = solver.loss_and_gradient
        outputs_are_safe = False
        gradient_is_safe = False

        def timed_outputs(p: Array) -> Array:
            nonlocal outputs_are_safe
            if outputs_are_safe:
                return outputs(p)
            if p.ndim > 1:
                return self.outputs(p)
            given = p.astype(float, "C")
            result = outputs(given)
            final = shaped("outputs", result, readings.shape)
            outputs_are_safe = _is_final(result) and _is_as_good(p, given)
            return final

        def timed_gradient(p: Array) -> tuple[float, Array]:
            nonlocal gradient_is_safe
            if gradient_is_safe:
                return gradient(p, readings, weights)
            if p.ndim > 1:
                return self.loss_and_gradient(p)
            given = p.astype(float, "C")
            loss, result = gradient(given, readings, weights)
            final = shaped("gradient", result, p.shape)
            is_final = isinstance(loss, float) and _is_final(result)
            gradient_is_safe = is_final and _is_as_good(p, given)
            return float(loss), final

        other = copy(self)
        vars(other).update(outputs=timed_outputs, loss_and_gradient=timed_gradient)
        return other

    def wrapped(self, wrap: Callable[[Any], Any]) -> "Objective":
        """Gives a copy in which `wrap` is applied to the functions for outputs and gradients."""
        names = ("outputs", "loss_and_gradient", "batch_outputs", "batch_loss_and_gradient")
        other = copy(self)
        other.parts = []
        for part in self.parts:
            functions = {name: getattr(part.solver, name) for name in names}
            changes = {name: wrap(function) for name, function in functions.items() if function}
            other.parts.append(part._replace(solver=replace(part.solver, **changes)))
        return other

    @property
    def has_jacobian(self) -> bool:
        return all(part.solver.residuals_and_jacobian for part in self.parts)

    def warm_up(self, p: Array, *, jacobian: bool) -> None:
        """Has the function compiled that an optimiser is about to call."""
        if jacobian:
            self.residuals_and_jacobian(p)
        if not jacobian or self.likelihood:  # whose least squares goes on with L-BFGS
            self.loss_and_gradient(p)

    @property
    def has_batching(self) -> bool:
        """Whether the library itself takes a batch, which is a p with several rows."""
        solvers = (part.solver for part in self.parts)
        return all(solver.batch_outputs and solver.batch_loss_and_gradient for solver in solvers)

    @property
    def batching(self) -> str:
        """Says how it solves the experiments."""
        ways = {part.solver.batching for part in self.parts if len(part.members) > 1} - {LOOP}
        if not ways:
            return LOOP
        groups = f", in {len(self.parts)} groups" if len(self.parts) > 1 else ""
        return " and ".join(sorted(ways)) + groups

    def outputs(self, p: Array) -> Array:
        """Gives all experiments' rows, one below the other. A batch has a leading axis."""
        results = []
        for solver, experiment, *_ in self.parts:
            function = solver.outputs if p.ndim == 1 else solver.batch_outputs
            own_p = experiment.own(p).astype(float, "C")
            result = function(own_p) if function else [solver.outputs(row) for row in own_p]
            results.append(shaped("outputs", result, (*p.shape[:-1], *experiment.readings.shape)))
        if len(results) == len(self.parts[0].members) == 1:
            return results[0]
        rows, columns = self._shape
        whole = np.empty((*p.shape[:-1], rows + 1, columns))
        for part, result in zip(self.parts, results, strict=True):
            whole[..., part.rows, :] = result
        return whole[..., :-1, :]

    def loss_and_gradient(self, p: Array) -> tuple[Any, Array]:
        """Gives the problem's loss and its gradient, or one of each for every member of a batch."""
        function = _checked_gradient if p.ndim == 1 else _checked_batch_gradient
        mean, gradient = summed(((part.experiment, function, part) for part in self.parts), p)
        if self.posterior is None:
            return mean, gradient
        if p.ndim == 1:
            return self.posterior(p, mean, gradient)
        losses, gradients = zip(*map(self.posterior, p, mean, gradient), strict=True)
        return np.array(losses), np.array(gradients)

    def work(self) -> Work:
        """Gives that of the latest call, as far as every part's solver tells."""
        works = [part.solver.work() if part.solver.work else Work() for part in self.parts]
        totals = (None if None in n else int(sum(n)) for n in zip(*works, strict=True))
        return Work(*totals)

    def residuals_and_jacobian(self, p: Array) -> tuple[Array, Array]:
        """Gives residuals whose squares add up to the loss, but for a likelihood's offset."""
        if not self.likelihood:
            return self._of_readings(p)
        if self._problem.model.fits_sigma:
            if self._apart is None:
                self._apart = self._build_apart().with_data(with_terms_apart(self._problem))
            is_log = np.nonzero(self._apart._problem.weights)[1] >= self._shape[1]
            # Its mean is over twice the readings.
            both = [2**0.5 * np.array([x[~is_log], x[is_log]]) for x in self._apart._of_readings(p)]
        else:
            both = [np.array([x, np.zeros_like(x)]) for x in self._of_readings(p)]
        return self.likelihood.as_least_squares(self.likelihood.local(p, *both))

    def _of_readings(self, p: Array) -> tuple[Array, Array]:
        """Gives a weighted residual and a row of the Jacobian for each reading."""
        residuals = []
        jacobians = []
        places = []
        for solver, experiment, _, rows, readings, weights in self.parts:
            if solver.residuals_and_jacobian is None:
                raise UnsupportedError(
                    "it gives no Jacobian for least squares; try --optimizer lbfgs"
                )
            own_p = experiment.own(p).astype(float, "C")
            values, slopes = solver.residuals_and_jacobian(own_p, readings, weights)
            present = weights > 0
            root = np.sqrt(weights[present])
            residuals.append(root * shaped("residuals", values, readings.shape)[present])
            slopes = shaped("Jacobian", slopes, (*readings.shape, own_p.shape[-1]))
            jacobians.append(_by_all(experiment, root[:, None] * slopes[present], present, len(p)))
            places.append(np.broadcast_to(rows[..., None], present.shape)[present])
        if len(places) == len(self.parts[0].members) == 1:
            return residuals[0], jacobians[0]
        order = np.argsort(np.concatenate(places), kind="stable")
        return np.concatenate(residuals)[order], np.concatenate(jacobians)[order]

    def check_placement(self) -> None:
        is_apart = self._build_apart.cache_info().currsize  # then that may have done all the work
        for part in (self._build_apart() if is_apart else self).parts:
            require_on(self._device, part.solver.ran_on())


def _is_final(result: object) -> bool:
    return type(result) is np.ndarray and result.dtype == float


def _is_as_good(p: Array, used_copy: Array) -> bool:
    return bool(p.flags.carray) and p.tobytes() == used_copy.tobytes()


def _rows_of(experiment: Experiment, first_rows: Indices) -> Indices:
    if isinstance(experiment, Stack):
        return np.where(experiment.origins < 0, -1, first_rows + experiment.origins)
    return first_rows + np.arange(len(experiment.rows))


def _by_all(experiment: Experiment, jacobian: Array, present: Mask, count: int) -> Array:
    """Gives the Jacobian of the readings that are present all `count` columns."""
    if not isinstance(experiment, Stack) or experiment.places is None:
        return experiment.among(jacobian, count)
    whole = np.zeros((len(jacobian), count))
    np.put_along_axis(whole, experiment.places[np.nonzero(present)[1]], jacobian, axis=1)
    return whole


def _checked_gradient(p: Array, part: Part) -> tuple[float, Array]:
    given = p.astype(float, "C")
    loss, gradient = part.solver.loss_and_gradient(given, part.readings, part.weights)
    return float(loss), shaped("gradient", gradient, p.shape)


def _checked_batch_gradient(p: Array, part: Part) -> tuple[Array, Array]:
    given = p.astype(float, "C")
    data = (part.readings, part.weights)
    losses: Any
    gradients: Any
    if part.solver.batch_loss_and_gradient:
        losses, gradients = part.solver.batch_loss_and_gradient(given, *data)
    else:
        results = [part.solver.loss_and_gradient(row, *data) for row in given]
        losses, gradients = zip(*results, strict=True)
    return shaped("losses", losses, p.shape[:1]), shaped("gradient", gradients, p.shape)


def require_on(asked: str, actual: str) -> None:
    if actual.removesuffix(":0") != asked.removesuffix(":0"):
        raise SolverError(f"the work ran on {actual}, not on {asked} as asked")


def shaped(what: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Gives a copy of a backend's result, as it is at the moment that the call returns."""
    array = np.asarray(values, float).copy()
    if array.shape != shape:
        raise SolverError(f"the backend gave its {what} the shape {array.shape}, not {shape}")
    return array
