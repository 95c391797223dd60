"""Training by Adam on minibatches of experiments. Every backend gets the same start and batches."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.arrays import Array, Indices
from odearena.model.problem import Problem
from odearena.programs.contract import Adam, Backend, Descent, Settings, Solver
from odearena.programs.descents import numpy_descent, parameters_of
from odearena.programs.objective import LOOP, Objective, has_distinct_times, require_on, shaped
from odearena.programs.stack import MOST_PADDING, Stack, stacked

_HELD_OUT_SHARE, _MOST_HELD_OUT = 5, 16  # one in five


@dataclass(frozen=True)
class TrainingConfig:
    steps: int = 300
    lr: float = 0.01
    minibatch: int = 16  # experiments, or all if there are fewer
    target_loss: float | None = None  # held out; by default a hundredth of that at the guess

    def __str__(self) -> str:
        return f"{self.steps} steps of Adam at {self.lr:g}"


def with_held_out(problem: Problem) -> Problem:
    """Where the problem holds none out itself, evenly spaced ones are."""
    if problem.held_out:
        return problem
    count = len(problem.experiments)
    held = min(max(count // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT)
    numbers = (np.arange(1, held + 1) * count // held - 1).tolist()
    kept = problem.of_experiments(sorted(set(range(count)) - set(numbers)))
    return replace(kept, held_out=problem.of_experiments(numbers))


def minibatches(count: int, size: int) -> Iterator[Indices]:
    """Each epoch is a new shuffle. Its remainder is dropped, so that all have one shape."""
    rng, size = np.random.default_rng(0), min(size, count)
    while True:
        yield from rng.permutation(count)[: count - count % size].reshape(-1, size)


class MinibatchTrainer:
    """A backend, built to train on a problem's experiments. `first` is the first minibatch."""

    def __init__(
        self, backend: Backend, problem: Problem, settings: Settings, lr: float, first: Indices
    ) -> None:
        self._problem, self._device = problem, settings.device
        self._log = np.array([each.log for each in problem.parameters])
        with np.errstate(all="ignore"):
            points = np.array([problem.guess, *problem.bounds])
            start, lower, upper = np.where(self._log, np.log(points.clip(0)), points)
        adam = Adam(start, lr, lower, upper, self._log)
        self._solvers: list[Solver] = []
        self.batching, descent = LOOP, None
        # Padded to the longest, a stack may have more times than a whole minibatch has in a loop.
        lengths = [len(each.times) for each in problem.experiments]
        is_even = max(lengths) <= max(len(first), MOST_PADDING) * np.mean(lengths)
        if backend.stacks and len(lengths) > 1 and is_even:
            with suppress(UnsupportedError):
                descent = self._on_a_stack(backend, replace(settings, shared=True), adam, first)
        self._descent = descent or self._in_a_loop(backend, settings, adam)
        self.step = self._descent.step

    def state(self) -> tuple[Array, Array]:
        """The parameters, and Adam's running mean of the gradient by its own coordinates."""
        x, mean = self._descent.state()
        return parameters_of(np, x, self._log), mean

    def by_parameters(self, gradient: Array, p: Array) -> Array:
        return np.asarray(gradient / np.where(self._log, p, 1))

    def check_placement(self) -> None:
        for solver in self._solvers:
            require_on(self._device, solver.ran_on())

    def _on_a_stack(
        self, backend: Backend, settings: Settings, adam: Adam, first: Indices
    ) -> Descent | None:
        problem = self._problem
        stack = stacked(problem.experiments)
        if not (
            has_distinct_times(stack, settings) and (backend.events or not problem.model.events)
        ):
            return None
        solver = backend.build(problem.model, stack, settings)
        if solver.descent:
            self._solvers, self.batching = [solver], solver.batching
            return solver.descent(adam)
        if (with_experiment := solver.with_experiment) is None:
            return None
        with_experiment(stack.take(first))  # which may be too small for it

        def loss_and_gradient(p: Array, members: Indices) -> tuple[float, Array]:
            part: Stack = stack.take(members)
            self._solvers, own = [with_experiment(part)], part.own(p)
            weights = part.weights / np.count_nonzero(part.weights)
            loss, gradient = self._solvers[0].loss_and_gradient(own.copy(), part.readings, weights)
            return loss, part.among(shaped("gradient", gradient, own.shape), len(p))

        self.batching = solver.batching
        return numpy_descent(adam, loss_and_gradient)

    def _in_a_loop(self, backend: Backend, settings: Settings, adam: Adam) -> Descent:
        problem = self._problem
        objective = Objective(backend, problem, settings, stacks=False)
        objective.loss_and_gradient(problem.guess)  # each may have something of its own to compile
        self._solvers = [part.solver for part in objective.parts]
        shares = np.array([np.count_nonzero(part.weights) for part in objective.parts])
        shares = shares / shares.sum()

        def loss_and_gradient(p: Array, members: Indices) -> tuple[float, Array]:
            loss, gradient = objective.of_experiments(members.tolist()).loss_and_gradient(p)
            return loss / shares[members].sum(), gradient / shares[members].sum()

        return numpy_descent(adam, loss_and_gradient)
