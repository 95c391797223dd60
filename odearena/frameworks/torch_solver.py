"""From a PyTorch trajectory to a Solver: the loss, its gradient, placement and waiting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from odearena.backend import Settings, Solver
from odearena.errors import UnavailableError
from odearena.model.arrays import Array, remember_last
from odearena.model.experiment import Experiment
from odearena.model.problem import Model


def torch_device(device: str) -> Any:
    import torch

    found = torch.device(device.replace("gpu", "cuda"))
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        advice = "it needs an NVIDIA card, its driver and a CUDA build of torch"
        raise UnavailableError(f"PyTorch sees no {device.upper()}; {advice}")
    return found


def torch_label(tensor: Any) -> str:
    """The device that holds the tensor, spelt as in Settings."""
    return f"{tensor.device.type.replace('cuda', 'gpu')}:{tensor.device.index or 0}"


def torch_placer(settings: Settings) -> Callable[[Array], Any]:
    """A function that copies an array into a tensor of the settings' dtype, on their device."""
    import torch

    device, dtype = torch_device(settings.device), getattr(torch, settings.dtype)
    return lambda array: torch.tensor(array, dtype=dtype, device=device)


def torch_solver(
    trajectory: Callable[[Any, Any], Any],
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    batch_trajectory: Callable[[Any, Any], Any] | None = None,
) -> Solver:
    """`trajectory(y0, p)` gives the states at `experiment.times`, and raises if it fails.

    `batch_trajectory` does so for y0 and p with a row for each member, and gives (T, B, states).
    """
    import torch

    single, batched = model.functions("torch"), model.functions("torch", batched=True)
    place = torch_placer(settings)
    times, inputs = place(experiment.times), place(experiment.inputs)
    rows = torch.tensor(experiment.rows, device=times.device)
    row_times, row_inputs = times[rows], inputs[rows]
    place_readings, place_weights = remember_last(place), remember_last(place)
    holder = ""

    def at_rows(p: Any) -> tuple[Any, tuple[Any, ...]]:
        nonlocal holder
        solve, functions = (trajectory, single) if p.ndim == 1 else (batch_trajectory, batched)
        assert solve is not None
        ys = solve(functions.initial(times[0], inputs[0], p), p)[rows]
        holder = torch_label(ys)
        if p.ndim == 2:
            ys, p = ys.transpose(0, 1), p[:, None]
        return functions, (row_times, ys, row_inputs, p)

    def to_host(tensor: Any) -> Array:
        return np.asarray(tensor.detach().cpu())  # waits for the device

    def outputs(p: Array) -> Array:
        with torch.no_grad():
            functions, arguments = at_rows(place(p))
            return to_host(functions.outputs(*arguments))

    def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[Any, Array]:
        leaf, placed_weights = place(p).requires_grad_(), place_weights(weights)
        functions, arguments = at_rows(leaf)
        residuals = functions.residuals(*arguments, place_readings(readings), placed_weights)
        loss = (placed_weights * residuals**2).sum((-2, -1))
        # The members share nothing, so the gradient of the sum is each one's own.
        (gradient,) = torch.autograd.grad(loss.sum(), leaf, materialize_grads=True)
        result = to_host(torch.cat([loss[..., None], gradient], dim=-1))
        return result[..., 0], result[..., 1:]

    return Solver(
        outputs=outputs,
        loss_and_gradient=loss_and_gradient,
        ran_on=lambda: holder,
        batch_outputs=outputs if batch_trajectory else None,
        batch_loss_and_gradient=loss_and_gradient if batch_trajectory else None,
    )
