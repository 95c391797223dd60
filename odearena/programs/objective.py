"""A backend on a whole problem: adds up the experiments and checks what comes back."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from odearena.base.errors import SolverError, UnsupportedError
from odearena.model.arrays import Array, Indices, read_only
from odearena.model.experiment import Experiment
from odearena.model.likelihood import Likelihood, with_terms_apart
from odearena.model.problem import Problem
from odearena.programs.contract import Backend, Settings, Solver, Work
from odearena.programs.stack import Stack, aligned_groups, large_groups, padded_groups, stacked

LOOP = "loop"
_Made = TypeVar("_Made")


class Part(NamedTuple):
    """One experiment or a Stack of them, with its solver."""

    solver: Solver
    experiment: Experiment
    members: list[int]  # among the problem's experiments
    rows: Indices  # among the problem's rows, and −1 for padding
    readings: Array
    weights: Array  # with these, the backends' sums add up to the mean over all readings


class Objective:
    """With `stacks`, a backend that can is given several experiments at once."""

    def __init__(
        self, backend: Backend, problem: Problem, settings: Settings, *, stacks: bool = True
    ) -> None:
        if not all(has_distinct_times(each, settings) for each in problem.experiments):
            raise UnsupportedError(f"{settings.dtype} cannot tell the times apart; use float64")
        if problem.model.events and not backend.events:
            raise UnsupportedError(
                "it has no events; apply model.events in it, and set events=True"
            )
        self._device, self._count = settings.device, len(problem.parameters)
        self._shape = problem.readings.shape
        starts = np.cumsum([0, *(len(each.rows) for each in problem.experiments)])
        self.parts = [
            Part(solver, own, members, _rows_of(own, starts[members]), own.readings, own.weights)
            for solver, own, members in _built(backend, problem, settings, stacks=stacks)
        ]
        self._take_data(problem)
        self._build_apart = _apart(backend, problem, settings, stacks=stacks)
        self._backend, self._stacks = backend, stacks

    @property
    def takes_any_tolerance(self) -> bool:
        return all(part.solver.with_tolerance for part in self.parts)

    def with_tolerance(self, settings: Settings) -> "Objective | None":
        """None if the backend must be built again for that."""
        if not self.takes_any_tolerance:
            return None
        other = copy(self)
        other.parts = [
            part._replace(solver=part.solver.with_tolerance(settings.rtol, settings.atol))
            for part in self.parts
            if part.solver.with_tolerance
        ]
        other._build_apart = _apart(self._backend, self._problem, settings, stacks=self._stacks)
        other._apart = None
        return other

    def with_data(self, problem: Problem) -> "Objective":
        """For a problem that differs only in its readings and weights. Nothing is built again."""
        other = copy(self)
        other._take_data(problem)
        return other

    def of_experiments(self, numbers: Collection[int]) -> "Objective":
        """Their share of the loss. A stack is still solved whole, and so with the same steps."""
        other = copy(self)
        wanted = set(numbers)
        other.parts = [part for part in self.parts if not wanted.isdisjoint(part.members)]
        for k, part in enumerate(other.parts):
            if len(part.members) > 1:
                counts = np.isin(part.members, list(wanted))[:, None]
                other.parts[k] = part._replace(weights=read_only(part.weights * counts))
        if self.likelihood:  # the share is of a sum over all readings, and no longer of their mean
            share = self._problem.of_experiments(sorted(wanted))
            other.likelihood = Likelihood(share)
            scale = self._problem.reading_count / share.reading_count
            other.parts = [x._replace(weights=read_only(x.weights * scale)) for x in other.parts]
        return other

    def _take_data(self, problem: Problem) -> None:
        self._problem, self.likelihood = problem, Likelihood.of(problem)
        self._apart: Objective | None = None
        both = (problem.readings, problem.weights / problem.reading_count)
        readings, weights = (np.pad(each, ((0, 1), (0, 0))) for each in both)  # a gap, at −1
        self.parts = [
            part._replace(
                readings=read_only(readings[part.rows]), weights=read_only(weights[part.rows])
            )
            for part in self.parts
        ]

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
            found = outputs(own := p.astype(float, "C"))
            final = shaped("outputs", found, readings.shape)
            outputs_are_safe = _is_final(found) and _is_as_good(p, own)
            return final

        def timed_gradient(p: Array) -> tuple[float, Array]:
            nonlocal gradient_is_safe
            if gradient_is_safe:
                return gradient(p, readings, weights)
            if p.ndim > 1:
                return self.loss_and_gradient(p)
            loss, found = gradient(own := p.astype(float, "C"), readings, weights)
            final = shaped("gradient", found, p.shape)
            gradient_is_safe = isinstance(loss, float) and _is_final(found) and _is_as_good(p, own)
            return float(loss), final

        other = copy(self)
        vars(other).update(outputs=timed_outputs, loss_and_gradient=timed_gradient)
        return other

    def wrapped(self, wrap: Callable[[Any], Any]) -> "Objective":
        """A copy in which `wrap` has been applied to the functions for outputs and gradients."""
        names = ("outputs", "loss_and_gradient", "batch_outputs", "batch_loss_and_gradient")
        other = copy(self)
        other.parts = []
        for part in self.parts:
            own = {name: wrap(each) for name in names if (each := getattr(part.solver, name))}
            other.parts.append(part._replace(solver=replace(part.solver, **own)))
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
        """For rows of p."""
        solvers = (part.solver for part in self.parts)
        return all(each.batch_outputs and each.batch_loss_and_gradient for each in solvers)

    @property
    def batching(self) -> str:
        """How it solves the experiments."""
        ways = {part.solver.batching if len(part.members) > 1 else LOOP for part in self.parts}
        groups = f", in {len(self.parts)} groups" * (len(self.parts) > 1)
        return " and ".join(sorted(ways - {LOOP})) + groups if ways != {LOOP} else LOOP

    def outputs(self, p: Array) -> Array:
        """Of all experiments' rows, one below the other. For rows of p, with a leading axis."""
        parts = []
        for solver, experiment, *_ in self.parts:
            function = solver.outputs if p.ndim == 1 else solver.batch_outputs
            own = experiment.own(p).astype(float, "C")
            found = function(own) if function else [*map(solver.outputs, own)]
            parts.append(shaped("outputs", found, (*p.shape[:-1], *experiment.readings.shape)))
        if len(parts) == len(self.parts[0].members) == 1:
            return parts[0]
        whole = np.empty((*p.shape[:-1], self._shape[0] + 1, self._shape[1]))
        for part, found in zip(self.parts, parts, strict=True):
            whole[..., part.rows, :] = found
        return whole[..., :-1, :]

    def loss_and_gradient(self, p: Array) -> tuple[Any, Array]:
        """For rows of p, a loss and a gradient for each."""
        total: Any = None
        for solver, experiment, _, _, readings, weights in self.parts:
            own = experiment.own(p).astype(float, "C")
            if p.ndim == 1:
                loss, gradient = solver.loss_and_gradient(own, readings, weights)
                found: Any = float(loss), shaped("gradient", gradient, own.shape)
            else:
                found = _batch_gradient(solver, own, readings, weights)
            if experiment.places is not None:
                found = found[0], experiment.among(found[1], self._count)
            total = found if total is None else (total[0] + found[0], total[1] + found[1])
        return self.likelihood.with_priors(p, *total) if self.likelihood else (total[0], total[1])

    def work(self) -> Work:
        """Of the latest call, as far as every part's solver tells."""
        each = [part.solver.work() if part.solver.work else Work() for part in self.parts]
        return Work(*(None if None in n else int(sum(n)) for n in zip(*each, strict=True)))

    def residuals_and_jacobian(self, p: Array) -> tuple[Array, Array]:
        """The loss is the sum of the squares, but for a likelihood's offset."""
        if not self.likelihood:
            return self._of_readings(p)
        if self._problem.model.fits_sigma:
            apart = self._apart or self._build_apart().with_data(with_terms_apart(self._problem))
            self._apart, is_log = apart, np.nonzero(apart._problem.weights)[1] >= self._shape[1]
            # Its mean is over twice the readings.
            both = [2**0.5 * np.array([x[~is_log], x[is_log]]) for x in apart._of_readings(p)]
        else:
            both = [np.array([x, np.zeros_like(x)]) for x in self._of_readings(p)]
        return self.likelihood.as_least_squares(self.likelihood.local(p, *both))

    def _of_readings(self, p: Array) -> tuple[Array, Array]:
        """One row for each."""
        residuals, jacobians, places = [], [], []
        for solver, experiment, _, rows, readings, weights in self.parts:
            if solver.residuals_and_jacobian is None:
                raise UnsupportedError(
                    "it gives no Jacobian for least squares; try --optimizer lbfgs"
                )
            own = experiment.own(p).astype(float, "C")
            values, slopes = solver.residuals_and_jacobian(own, readings, weights)
            present = weights > 0
            root = np.sqrt(weights[present])
            residuals.append(root * shaped("residuals", values, readings.shape)[present])
            slopes = shaped("Jacobian", slopes, (*readings.shape, own.shape[-1]))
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


def _apart(backend: Backend, problem: Problem, settings: Settings, *, stacks: bool) -> Any:
    """Only least squares with a fitted sigma needs it, so it is built when that asks."""
    return cache(lambda: Objective(backend, with_terms_apart(problem), settings, stacks=stacks))


def _is_final(result: object) -> bool:
    return type(result) is np.ndarray and result.dtype == float


def _is_as_good(p: Array, used_copy: Array) -> bool:
    return bool(p.flags.carray) and p.tobytes() == used_copy.tobytes()


def has_distinct_times(experiment: Experiment, settings: Settings) -> bool:
    return bool((np.diff(experiment.times.astype(settings.dtype), axis=0) > 0).all())


def _rows_of(experiment: Experiment, starts: Indices) -> Indices:
    if isinstance(experiment, Stack):
        return np.where(experiment.origins < 0, -1, starts + experiment.origins)
    return starts + np.arange(len(experiment.rows))


def _by_all(experiment: Experiment, jacobian: Array, present: Any, count: int) -> Array:
    """Its rows are those of the readings that are present."""
    if not isinstance(experiment, Stack) or experiment.places is None:
        return experiment.among(jacobian, count)
    whole = np.zeros((len(jacobian), count))
    np.put_along_axis(whole, experiment.places[np.nonzero(present)[1]], jacobian, axis=1)
    return whole


def in_stacks(
    experiments: Sequence[Experiment], settings: Settings, take: Callable[[Stack], _Made]
) -> Iterator[tuple[_Made | None, Experiment, list[int]]]:
    """The stacks that `take` accepts, each with its result, and then the experiments left over."""
    left = dict(enumerate(experiments))
    for grouping in (large_groups, padded_groups, aligned_groups):
        numbers = list(left)
        for group in grouping([*left.values()]):
            if len(members := [numbers[k] for k in group]) == 1:
                continue
            stack = stacked([left[k] for k in members])
            with suppress(UnsupportedError):
                if has_distinct_times(stack, settings):
                    yield take(stack), stack, members
                    left = {k: left[k] for k in sorted(left.keys() - set(members))}
    yield from ((None, each, [k]) for k, each in left.items())


def _built(
    backend: Backend, problem: Problem, settings: Settings, *, stacks: bool
) -> Iterator[tuple[Solver, Experiment, list[int]]]:
    """Single experiments of one layout share what is compiled, if the backend can do that."""

    def build(experiment: Experiment, *, shared: bool = True) -> Solver:
        return backend.build(problem.model, experiment, replace(settings, shared=shared))

    parts: list[tuple[Solver | None, Experiment, list[int]]]
    if stacks and backend.stacks:
        parts = list(in_stacks(problem.experiments, settings, build))
    else:
        parts = [(None, each, [k]) for k, each in enumerate(problem.experiments)]
    counts = Counter(experiment.layout for solver, experiment, _ in parts if not solver)
    built: dict[object, Solver] = {}
    for solver, experiment, members in parts:
        if solver is None:
            first = built.get(layout := experiment.layout)
            if first and first.with_experiment:
                solver = first.with_experiment(experiment)
            else:
                solver = built[layout] = build(experiment, shared=counts[layout] > 1)
        yield solver, experiment, members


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
    """A copy of a backend's result, as it is at the moment that the call returns."""
    array = np.asarray(values, float).copy()
    if array.shape != shape:
        raise SolverError(f"the backend gave its {what} the shape {array.shape}, not {shape}")
    return array
