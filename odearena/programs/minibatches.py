"""Training by Adam on minibatches of experiments. Every backend gets the same start and batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.arrays import Array, Indices
from odearena.model.problem import Problem
from odearena.programs.contract import Adam, Backend, Settings, Solver, TrainingSteps
from odearena.programs.grouping import BuiltGroup, group_for_minibatches
from odearena.programs.objective import LOOP, Objective, require_on, shaped
from odearena.programs.stack import Stack
from odearena.programs.training_steps import numpy_training, parameters_of

_HELD_OUT_SHARE = 5  # one experiment in so many
_MOST_HELD_OUT = 16


@dataclass(frozen=True)
class TrainingConfig:
    steps: int = 300
    lr: float = 0.01
    minibatch: int = 16  # experiments, or all if there are fewer
    target_loss: float | None = None  # held out; by default a hundredth of that at the guess

    def __str__(self) -> str:
        return f"{self.steps} steps of Adam at {self.lr:g}"


def with_held_out(problem: Problem) -> Problem:
    """Gives the problem with experiments held out: its own choice, or else evenly spaced ones."""
    if problem.held_out:
        return problem
    count = len(problem.experiments)
    held = min(max(count // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT)
    numbers = (np.arange(1, held + 1) * count // held - 1).tolist()
    kept = problem.of_experiments(sorted(set(range(count)) - set(numbers)))
    return replace(kept, held_out=problem.of_experiments(numbers))


def minibatches(count: int, size: int) -> Iterator[Indices]:
    """Shuffles anew for each epoch, and drops its remainder so that all batches have one shape."""
    rng = np.random.default_rng(0)
    size = min(size, count)
    while True:
        yield from rng.permutation(count)[: count - count % size].reshape(-1, size)


class MinibatchTrainer:
    """A backend, built to train on a problem's experiments. `first` is the first minibatch."""

    def __init__(
        self, backend: Backend, problem: Problem, settings: Settings, lr: float, first: Indices
    ) -> None:
        self._problem = problem
        self._device = settings.device
        self._log = np.array([parameter.log for parameter in problem.parameters])
        self._solvers: list[Solver] = []
        self.batching = LOOP
        with np.errstate(all="ignore"):
            points = np.array([problem.guess, *problem.bounds])
            start, lower, upper = np.where(self._log, np.log(points.clip(0)), points)
        adam = Adam(start, lr, lower, upper, self._log)
        group = group_for_minibatches(backend, problem, settings, len(first))
        on_a_stack = self._on_a_stack(group, adam, first) if group else None
        self._steps = on_a_stack or self._in_a_loop(backend, settings, adam)
        self.step = self._steps.step

    def state(self) -> tuple[Array, Array]:
        """Gives the parameters, and Adam's running mean of the gradient by its own coordinates."""
        x, mean = self._steps.state()
        return parameters_of(np, x, self._log), mean

    def by_parameters(self, gradient: Array, p: Array) -> Array:
        """Turns a gradient by Adam's coordinates into one by the parameters."""
        return np.asarray(gradient / np.where(self._log, p, 1))

    def check_placement(self) -> None:
        for solver in self._solvers:
            require_on(self._device, solver.ran_on())

    def _on_a_stack(self, group: BuiltGroup, adam: Adam, first: Indices) -> TrainingSteps | None:
        """Gives None if the backend cannot draw minibatches from its stack."""
        solver, stack, _ = group
        assert isinstance(stack, Stack)
        if solver.descent:
            self._solvers = [solver]
            self.batching = solver.batching
            return solver.descent(adam)
        with_experiment = solver.with_experiment
        if with_experiment is None:
            return None
        try:
            with_experiment(stack.take(first))
        except UnsupportedError:  # a minibatch may be too small to be worth a stack
            return None

        def loss_and_gradient(p: Array, members: Indices) -> tuple[float, Array]:
            minibatch = stack.take(members)
            self._solvers = [with_experiment(minibatch)]
            own_p = minibatch.own(p).copy()
            weights = minibatch.weights / np.count_nonzero(minibatch.weights)
            loss, gradient = self._solvers[0].loss_and_gradient(own_p, minibatch.readings, weights)
            return loss, minibatch.among(shaped("gradient", gradient, own_p.shape), len(p))

        self.batching = solver.batching
        return numpy_training(adam, loss_and_gradient)

    def _in_a_loop(self, backend: Backend, settings: Settings, adam: Adam) -> TrainingSteps:
        objective = Objective(backend, self._problem, settings, stacks=False)
        objective.loss_and_gradient(self._problem.guess)  # each may have its own code to compile
        self._solvers = [part.solver for part in objective.parts]
        counts = np.array([np.count_nonzero(part.weights) for part in objective.parts])
        shares = counts / counts.sum()

        def loss_and_gradient(p: Array, members: Indices) -> tuple[float, Array]:
            loss, gradient = objective.of_experiments(members.tolist()).loss_and_gradient(p)
            share = shares[members].sum()
            return loss / share, gradient / share

        return numpy_training(adam, loss_and_gradient)
