"""From a PyTorch library's solve to a Solver."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.model.model import Model
from odearena.model.timed_switches import timed_switches
from odearena.programs.contract import Adam, Settings, Solver, TrainingSteps, Work
from odearena.programs.in_torch.devices import label_of, torch_device
from odearena.programs.in_torch.driver import Tensors, TorchDriver
from odearena.programs.in_torch.restarts import (
    ClockedRestarts,
    Restarts,
    SwitchingRestarts,
    TorchPiece,
    Unbroken,
)
from odearena.programs.smooth import SmoothSolve, is_unbroken, on_placed_data
from odearena.programs.stack import ONE_STATE, Stack
from odearena.programs.training_steps import torch_training

if TYPE_CHECKING:
    from torch import Tensor


def torch_solver(
    trajectory: SmoothSolve[Tensor] | Callable[..., Tensor],
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    batch_trajectory: Callable[[Tensor, Tensor], Tensor] | None = None,
    smooth: bool = False,
    adjoint: bool = False,
    own_steps: bool = False,
) -> Solver:
    """Makes a Solver from a solve in PyTorch, by adding the loss, its gradient and the placement.

    With `smooth`, the library solves one smooth problem, and switches, events, batches and stacks
    are seen to here. `trajectory(rate, y0, times, u, p, settings, first_step)` then solves
    dy/dt = `rate(t, y, u, p)`, and passes u and p on as they are. It gives the states at all the
    times, (T, N), and its number of steps. In a batch, y0 is (B, N) and the states are (T, B, N).
    `first_step` is None, or the whole span if that is likely to take one step.

    Without `smooth`, `trajectory(y0, p)` gives the states at `experiment.times`. For a Stack it is
    `trajectory(y0, p, members)`, where `members` is a tensor or a slice that picks those to solve.
    y0 has a row for each of them, and so has p if they have parameters of their own.

    Args:
        trajectory: The library's solve, in one of these two forms. It raises if it fails.
        model: The model that `build` was given.
        experiment: The experiment or the Stack that `build` was given.
        settings: The settings that `build` was given.
        batch_trajectory: Without `smooth`, the trajectory for y0 and p with a row for each member
            of a batch. It gives (T, B, N).
        smooth: Which of the two forms `trajectory` has.
        adjoint: The smooth solve differentiates by solving backwards. Its p is then a tuple of the
            tensors to differentiate by.
        own_steps: The smooth solve gives each member of a batch its own time. It may then get times
            of shape (T, B), and may call the rate with a t for each member.

    Returns:
        A Solver, which can be exported if it is `smooth`.
    """
    torch_device(settings.device)
    is_stack = isinstance(experiment, Stack)

    def driver_for(whole: Any, *, batched: bool) -> TorchDriver:
        functions = model.functions("torch", batched=batched)
        return TorchDriver(whole, functions.initial, functions.residuals, experiment, settings)

    if smooth:
        restarts = partial(_restarts, trajectory, model, experiment, adjoint, own_steps)
        driver = driver_for(restarts(is_batch=False), batched=is_stack)
        # A batch shares its times, and each of its members would have its own fitted switches.
        has_batch = not is_stack and not isinstance(driver.trajectory, SwitchingRestarts)
        batch: Unbroken | _Whole | None = restarts(is_batch=True) if has_batch else None
    else:
        driver = driver_for(_Whole(trajectory, is_stack), batched=is_stack)
        batch = _Whole(batch_trajectory, False) if batch_trajectory and not is_stack else None
    batch_driver = driver_for(batch, batched=True) if batch else None
    outputs = cache(lambda batched: model.functions("torch", batched=batched).outputs)
    batching = "per-member steps" if own_steps else ONE_STATE
    return _solver(driver, batch_driver, outputs, batching)


def _restarts(
    solve: Function,
    model: Model,
    experiment: Experiment,
    adjoint: bool,
    own_steps: bool,
    *,
    is_batch: bool,
) -> Unbroken:
    """Chooses the simplest trajectory that the experiment allows."""
    switches = timed_switches(model, experiment)
    has_own_times = experiment.times.ndim > 1
    if isinstance(experiment, Stack):
        if switches:
            raise UnsupportedError("a batch shares its times, and each member has its own switches")
        split, rate = model.stacked_rate("torch", own_times=own_steps or has_own_times)
    else:
        leading = set()
        if is_batch:
            leading |= {"y", "p"}
        if own_steps:
            leading |= {"t", "y", "u"} if experiment.slopes.any() else {"t", "y"}
        split, rate = (switches.smooth if switches else model).split_rate("torch", leading)
    shared: dict[str, Any] = {"solve": solve, "rate": rate, "split": split}
    shared |= {"is_scalar": model.is_scalar, "adjoint": adjoint}
    if model.events:
        shared["jump"] = model.events.functions("torch", batched=True).rate
    if switches:
        switch_times = switches.times.functions("torch").rate
        return SwitchingRestarts(**shared, switch_times=switch_times, switch_count=switches.number)
    if has_own_times and not own_steps:
        return ClockedRestarts(**shared)
    return Unbroken(**shared) if is_unbroken(model, experiment) else Restarts(**shared)


@dataclass(frozen=True)
class _Whole:
    """A library's own way through the whole record. Its only piece is the choice of members."""

    trajectory: Function
    is_stack: bool

    def cut(self, experiment: Experiment, tensor: Function) -> slice:
        return slice(None)

    def __call__(self, members: Any, y0: Tensor, p: Tensor, _: Settings) -> tuple[Tensor, int]:
        return self.trajectory(y0, p, members) if self.is_stack else self.trajectory(y0, p), 0


def _solver(
    driver: TorchDriver,
    batch_driver: TorchDriver | None,
    outputs_for: Callable[[bool], Function],
    batching: str,
) -> Solver:
    import torch

    is_stack = isinstance(driver.experiment, Stack)
    latest = driver

    def at_rows(p: Tensor, *, is_batch: bool) -> tuple[Tensor, ...]:
        """Gives t, y, u and p at the rows. In a batch, the members are their first axis."""
        nonlocal latest
        latest = batch_driver if batch_driver and is_batch else driver
        times, inputs, rows, _ = latest.tensors
        ys = latest.solve(p, latest.tensors)[rows]
        if is_batch:
            return times[rows], ys.transpose(0, 1), inputs[rows], p[:, None]
        return times[rows], ys, inputs[rows], p

    def outputs(p: Array, *, is_batch: bool = False) -> Array:
        with torch.no_grad():
            arguments = at_rows(driver.tensor(p), is_batch=is_batch)
            return np.asarray(outputs_for(is_batch or is_stack)(*arguments).cpu())

    def loss_and_gradient(p: Array, data: Any) -> tuple[float, Array]:
        nonlocal latest
        latest = driver
        return driver.loss_and_gradient(p, data)

    def batch_loss_and_gradient(p: Array, data: Any) -> tuple[Array, Array]:
        _, readings, weights = data
        leaf = driver.tensor(p).requires_grad_()
        arguments = at_rows(leaf, is_batch=True)
        losses = (weights * latest.residuals(*arguments, readings, weights) ** 2).sum((-2, -1))
        # The members share nothing, so the gradient of the sum is each one's own.
        (gradients,) = torch.autograd.grad(losses.sum(), leaf, materialize_grads=True)
        return losses.detach().cpu().numpy(), gradients.detach().cpu().numpy()

    def changed(**fields: Any) -> Solver:
        other_batch = replace(batch_driver, **fields) if batch_driver else None
        return _solver(replace(driver, **fields), other_batch, outputs_for, batching)

    solver = Solver(
        outputs=outputs,
        loss_and_gradient=on_placed_data(loss_and_gradient, driver.place),
        ran_on=lambda: label_of(latest.ran_on),
    )
    if batch_driver:
        solver = replace(
            solver,
            batch_outputs=partial(outputs, is_batch=True),
            batch_loss_and_gradient=on_placed_data(batch_loss_and_gradient, batch_driver.place),
        )
    if is_stack:
        solver = replace(solver, batching=batching, descent=partial(_training, driver))
    if isinstance(driver.trajectory, _Whole):
        return solver
    return replace(
        solver,
        work=lambda: Work(steps=latest.steps or None),
        with_tolerance=lambda rtol, atol: changed(
            settings=replace(driver.settings, rtol=rtol, atol=atol)
        ),
        with_experiment=lambda experiment: changed(experiment=experiment),
        driver=lambda: driver,
    )


def _training(driver: TorchDriver, adam: Adam) -> TrainingSteps:
    import torch

    stack = driver.experiment
    (times, inputs, rows, pieces), readings, weights = driver.place(stack.readings, stack.weights)
    places = None if stack.places is None else torch.tensor(stack.places, device=rows.device)

    def minibatch_loss(p: Tensor, members: Tensor) -> Tensor:
        tensors = Tensors(times[:, members], inputs[:, members], rows, _chosen(pieces, members))
        own_p = p if places is None else p[places[members]]
        own_weights = weights[:, members]
        total = driver.loss(own_p, tensors, readings[:, members], own_weights)
        return total / own_weights.count_nonzero()

    return torch_training(adam, minibatch_loss, driver.tensor)


def _chosen(pieces: slice | Tensor | list[TorchPiece], members: Tensor) -> Any:
    """Gives what a trajectory has cut from a stack, for only those members."""
    if isinstance(pieces, slice):
        return members
    if not isinstance(pieces, list):  # they are times
        return pieces[:, members] if pieces.ndim > 1 else pieces
    chosen = []
    for piece in pieces:
        rows = {
            name: tensor[members]
            for name in ("start", "level", "slope", "span", "picks")
            if (tensor := getattr(piece, name)) is not None
        }
        chosen.append(replace(piece, times=_chosen(piece.times, members), **rows))
    return chosen
