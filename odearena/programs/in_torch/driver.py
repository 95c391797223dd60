"""From a trajectory in PyTorch to the loss and its gradient. Exported programs hold this code."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.programs.contract import Settings

if TYPE_CHECKING:
    from torch import Tensor


class Tensors(NamedTuple):
    """An experiment on the device. In a stack, the members are the second axis."""

    times: Tensor
    inputs: Tensor
    rows: Tensor
    pieces: Any  # as the trajectory has cut the record


@dataclass(eq=False)
class TorchDriver:
    """Solves one experiment or one stack of them, and differentiates its loss."""

    trajectory: Any
    initial: Function
    residuals: Function
    experiment: Experiment
    settings: Settings
    steps: int = field(default=0, init=False)

    def tensor(self, array: Any) -> Tensor:
        import torch

        device = self.settings.device.replace("gpu", "cuda")
        return torch.tensor(array, dtype=getattr(torch, self.settings.dtype), device=device)

    @cached_property
    def tensors(self) -> Tensors:
        import torch

        inputs = self.tensor(self.experiment.inputs)
        times = self.tensor(self.experiment.times)
        if times.ndim < inputs.ndim - 1:  # the members of a stack share their times
            times = times[:, None].expand(inputs.shape[:2])
        rows = torch.tensor(self.experiment.rows, device=inputs.device)
        return Tensors(times, inputs, rows, self.trajectory.cut(self.experiment, self.tensor))

    def place(self, readings: Array, weights: Array) -> tuple[Tensors, Tensor, Tensor]:
        return self.tensors, self.tensor(readings), self.tensor(weights)

    def solve(self, p: Tensor, tensors: Tensors) -> Tensor:
        """Gives the states at all the times."""
        times, inputs, _, pieces = tensors
        rows_of_p = p.expand(times.shape[1], -1) if times.ndim > 1 else p
        y0 = self.initial(times[0], inputs[0], rows_of_p)
        ys, self.steps = self.trajectory(pieces, y0, p, self.settings)
        self.ran_on = ys.device
        return ys  # type: ignore[no-any-return]

    def loss(self, p: Tensor, tensors: Tensors, readings: Tensor, weights: Tensor) -> Tensor:
        times, inputs, rows, _ = tensors
        ys = self.solve(p, tensors)
        residuals = self.residuals(times[rows], ys[rows], inputs[rows], p, readings, weights)
        return (weights * residuals**2).sum()  # type: ignore[no-any-return]

    def loss_and_gradient(self, p: Array, data: Any) -> tuple[float, Array]:
        import torch

        leaf = self.tensor(p).requires_grad_()
        loss = self.loss(leaf, *data)
        (gradient,) = torch.autograd.grad(loss, leaf, materialize_grads=True)
        return loss.item(), np.asarray(gradient.cpu())

    def objective(self, p: Tensor) -> Tensor:
        data = self.place(self.experiment.readings, self.experiment.weights)
        return self.loss(self.experiment.own(p), *data)  # type: ignore[arg-type]

    def states(self, p: Array) -> Array:
        return np.asarray(self.solve(self.tensor(p), self.tensors).cpu())
