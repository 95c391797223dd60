"""From a PyTorch trajectory to a Solver: the loss, its gradient, placement and waiting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from odearena.backend import Settings, Solver
from odearena.errors import UnavailableError
from odearena.frameworks.transfer import remember_last
from odearena.model.arrays import Array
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
    trajectory: Callable[[Any, Any], Any], model: Model, experiment: Experiment, settings: Settings
) -> Solver:
    """`trajectory(y0, p)` gives the states at `experiment.times`, and raises if it fails."""
    import torch

    functions = model.functions("torch")
    place = torch_placer(settings)
    times, inputs = place(experiment.times), place(experiment.inputs)
    rows = torch.tensor(experiment.rows, device=times.device)
    row_times, row_inputs = times[rows], inputs[rows]
    place_readings, place_weights = remember_last(place), remember_last(place)
    latest: Any = None

    def at_rows(p: Any) -> tuple[Any, ...]:
        nonlocal latest
        ys = trajectory(functions.initial(times[0], inputs[0], p), p)
        latest = ys.detach()
        return row_times, ys[rows], row_inputs, p

    def to_host(tensor: Any) -> Array:
        return np.asarray(tensor.detach().cpu())  # waits for the device

    def outputs(p: Array) -> Array:
        with torch.no_grad():
            return to_host(functions.outputs(*at_rows(place(p))))

    def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[float, Array]:
        leaf, placed_weights = place(p).requires_grad_(), place_weights(weights)
        residuals = functions.residuals(*at_rows(leaf), place_readings(readings), placed_weights)
        loss = (placed_weights * residuals**2).sum()
        (gradient,) = torch.autograd.grad(loss, leaf, materialize_grads=True)
        result = to_host(torch.cat([loss[None], gradient]))
        return result[0], result[1:]

    return Solver(
        outputs=outputs, loss_and_gradient=loss_and_gradient, ran_on=lambda: torch_label(latest)
    )
