"""From a PyTorch trajectory to a Solver: the loss, its gradient, placement and waiting."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from odearena.base.errors import UnavailableError, as_clause
from odearena.model.arrays import Array, remember_last
from odearena.model.experiment import Experiment
from odearena.model.model import Model
from odearena.programs.contract import Settings, Solver
from odearena.programs.descents import torch_descent
from odearena.programs.stack import ONE_STATE, Stack, as_slice


def torch_device(device: str) -> Any:
    """Torch's own object for a device that is spelt as in Settings."""
    import torch

    found = torch.device(device.replace("gpu", "cuda"))
    if found.type == "cuda" and (cause := _why_no_card(found.index or 0)):
        raise UnavailableError(f"PyTorch sees no {device.upper()}: {as_clause(cause)}")
    return found


def _why_no_card(index: int) -> str | None:
    """The cause in torch's own words, or None if it can use that card."""
    import torch

    cuda: Any = torch.cuda
    backend: Any = torch.backends.cuda
    if not backend.is_built():
        return f"torch {torch.__version__} was built without CUDA; a card needs a CUDA build"
    # A count of the cards would not do, since it includes those whose driver is too old.
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        is_available = cuda.is_available()
    if warned and not is_available:
        return str(warned[0].message)
    try:
        cuda.init()  # Torch warns only once, but this raises the cause every time.
    except (RuntimeError, AssertionError, cuda.DeferredCudaCallError) as error:
        return str(error) or type(error).__name__
    count = cuda.device_count()
    return f"it has only {count}" if index >= count else None


def torch_label(tensor: Any) -> str:
    """The device that holds the tensor, spelt as in Settings."""
    return f"{tensor.device.type.replace('cuda', 'gpu')}:{tensor.device.index or 0}"


def torch_placer(settings: Settings) -> Callable[[Array], Any]:
    """A function that copies an array into a tensor of the settings' dtype, on their device."""
    import torch

    device, dtype = torch_device(settings.device), getattr(torch, settings.dtype)
    return lambda array: torch.tensor(array, dtype=dtype, device=device)


def torch_solver(
    trajectory: Callable[..., Any],
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    batch_trajectory: Callable[[Any, Any], Any] | None = None,
) -> Solver:
    """`trajectory(y0, p)` gives the states at `experiment.times`, and raises if it fails.

    `batch_trajectory` does so for y0 and p with a row for each member, and gives (T, B, states).

    For a Stack, `trajectory(y0, p, members)` gives that shape too. `members` indexes those to
    solve, and is a tensor or a slice. y0 has a row for each of them, and so has p if they have
    parameters of their own.
    """
    import torch

    if isinstance(experiment, Stack):
        return _of_stack(trajectory, model, experiment, settings)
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

    def outputs(p: Array) -> Array:
        with torch.no_grad():
            functions, arguments = at_rows(place(p))
            return _to_host(functions.outputs(*arguments))

    def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[Any, Array]:
        leaf, placed_weights = place(p).requires_grad_(), place_weights(weights)
        functions, arguments = at_rows(leaf)
        residuals = functions.residuals(*arguments, place_readings(readings), placed_weights)
        loss = (placed_weights * residuals**2).sum((-2, -1))
        # The members share nothing, so the gradient of the sum is each one's own.
        (gradient,) = torch.autograd.grad(loss.sum(), leaf, materialize_grads=True)
        result = _to_host(torch.cat([loss[..., None], gradient], dim=-1))
        return result[..., 0], result[..., 1:]

    return Solver(
        outputs=outputs,
        loss_and_gradient=loss_and_gradient,
        ran_on=lambda: holder,
        batch_outputs=outputs if batch_trajectory else None,
        batch_loss_and_gradient=loss_and_gradient if batch_trajectory else None,
    )


def _to_host(tensor: Any) -> Array:
    return np.asarray(tensor.detach().cpu())  # waits for the device


def _of_stack(
    trajectory: Callable[..., Any], model: Model, stack: Stack, settings: Settings
) -> Solver:
    import torch

    functions, place = model.functions("torch", batched=True), torch_placer(settings)
    shape, every = stack.inputs.shape[:2], slice(None)
    times = place(np.broadcast_to(stack.times.reshape(shape[0], -1), shape))
    inputs, rows = place(stack.inputs), as_slice(stack.rows)
    rows = rows if isinstance(rows, slice) else torch.tensor(rows, device=times.device)
    place_readings, place_weights = remember_last(place), remember_last(place)
    holder = ""

    def at_rows(p: Any, members: Any) -> tuple[Any, ...]:
        nonlocal holder
        t, u = times[:, members], inputs[:, members]
        ys = trajectory(functions.initial(t[0], u[0], p.expand(t.shape[1], -1)), p, members)
        holder = torch_label(ys)
        return t[rows], ys[rows], u[rows], p

    def loss(p: Any, members: Any, readings: Any, weights: Any) -> Any:
        return (weights * functions.residuals(*at_rows(p, members), readings, weights) ** 2).sum()

    def outputs(p: Array) -> Array:
        with torch.no_grad():
            return _to_host(functions.outputs(*at_rows(place(p), every)))

    def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[float, Array]:
        leaf = place(p).requires_grad_()
        value = loss(leaf, every, place_readings(readings), place_weights(weights))
        (gradient,) = torch.autograd.grad(value, leaf, materialize_grads=True)
        return value.item(), _to_host(gradient)

    places = None if stack.places is None else torch.tensor(stack.places, device=times.device)

    def of_minibatch(p: Any, members: Any) -> Any:
        readings = place_readings(stack.readings)[:, members]
        weights = place_weights(stack.weights)[:, members]
        own = p if places is None else p[places[members]]
        return loss(own, members, readings, weights) / weights.count_nonzero()

    return Solver(
        outputs=outputs,
        loss_and_gradient=loss_and_gradient,
        ran_on=lambda: holder,
        batching=ONE_STATE,
        descent=partial(torch_descent, loss=of_minibatch, place=place),
    )
