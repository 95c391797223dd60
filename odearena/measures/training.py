"""A timed training: what is kept of its steps, and what the reference makes of them."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from odearena.base.errors import SolverError
from odearena.fitting.adam import BETA1
from odearena.measures.cell import Cell
from odearena.model.arrays import Array, Indices
from odearena.programs.contract import Backend, Settings
from odearena.programs.descents import import_optimiser
from odearena.programs.minibatches import MinibatchTrainer, minibatches, with_held_out
from odearena.reference.validation import validate
from odearena.store.measurement import rounded

_SNAPSHOTS = 60  # of the parameters, at most
_SCORED = 8  # of those, for the curve; more are scored around the target
_TARGET_SHARE = 0.01  # of the held-out loss at the guess


class Step(NamedTuple):
    """With the very gradient that the optimiser was given."""

    number: int
    members: Indices
    p: Array
    loss: float
    gradient: Array


class TimedTraining:
    """Its clock starts with the building, and runs only while a step does."""

    def __init__(self, cell: Cell, backend: Backend, settings: Settings) -> None:
        self._config, self.problem = cell.training, with_held_out(cell.problem)
        self._batches = minibatches(len(self.problem.experiments), self._config.minibatch)
        import_optimiser(backend.framework)
        self._members, began = next(self._batches), perf_counter()
        self.trainer = MinibatchTrainer(
            backend, self.problem, settings, self._config.lr, self._members
        )
        self.seconds, self.losses = [perf_counter() - began], list[float]()
        self.checked: list[Step] = []
        self._snapshots = {0: self.problem.guess}

    def step(self, clocked: Callable[[Callable[[], float]], float], *, checked: bool) -> None:
        """`clocked` makes the call. A `checked` step is kept, to be held against the reference."""
        number, members = len(self.losses) + 1, self._members
        before = self.trainer.state() if checked else None
        try:
            loss = clocked(self._step)
            if not math.isfinite(loss):
                raise SolverError("the loss is not finite")
        except SolverError as error:
            if number == 1:
                raise
            raise SolverError(f"step {number} failed, so --lr may be too high: {error}") from None
        self.losses.append(loss)
        self._members = next(self._batches)
        if before or number % math.ceil(self._config.steps / _SNAPSHOTS) == 0:
            self._snapshots[number], mean = self.trainer.state()
        if before:  # mean = β₁ × the mean before + (1 − β₁) × the gradient
            p, used = before[0], (mean - BETA1 * before[1]) / (1 - BETA1)
            self.checked.append(Step(number, members, p, loss, self.trainer.by_parameters(used, p)))

    def _step(self) -> float:
        began = perf_counter()
        loss = self.trainer.step(self._members)
        self.seconds.append(perf_counter() - began)
        return loss

    def once_more(self) -> None:
        """For what a step costs besides time. Nothing of it is kept."""
        self.trainer.step(self._members)

    def columns(self) -> dict[str, Any]:
        steps, members = len(self.losses), len(self._members)
        return {"iterations": steps, "minibatch": members, "batching": self.trainer.batching}

    def held_out(self, deadline: float) -> tuple[dict[str, Any], dict[str, Any]]:
        """The columns and the curves. Bisection finds the first snapshot within the target."""
        numbers, found = sorted(self._snapshots), dict[int, float]()

        def loss_at(place: int) -> float:
            if place not in found:
                validation = validate(self.problem, self._snapshots[numbers[place]])
                assert validation
                found[place] = validation.rmse**2
            return found[place]

        last = len(numbers) - 1
        target = self._config.target_loss or _TARGET_SHARE * loss_at(0)
        for place in [0, last, *np.geomspace(1, last, _SCORED).round().astype(int).tolist()]:
            if place in (0, last) or perf_counter() < deadline:
                loss_at(place)
        above, within = -1, min((k for k in found if found[k] <= target < math.inf), default=None)
        if within is not None:
            above = max((k for k in found if k < within), default=above)
            while within - above > 1 and perf_counter() < deadline:
                middle = (above + within) // 2
                above, within = (above, middle) if loss_at(middle) <= target else (middle, within)
        clock = np.cumsum(self.seconds)
        columns = {
            "held_out_loss": found[last],
            "initial_held_out_loss": found[0],
            "target_loss": target if target < math.inf else None,
            "steps_to_target": None if within is None else numbers[within],
            "time_to_target_s": None if within is None else float(clock[numbers[within]]),
        }
        scored = np.array([(clock[numbers[k]], found[k]) for k in sorted(found)])
        every = math.ceil(len(self.losses) / 1000)
        curves = {
            "held_out": rounded(scored[np.isfinite(scored[:, 1])].T),
            "minibatch": rounded([clock[1::every], self.losses[::every]]),
        }
        return columns, curves
