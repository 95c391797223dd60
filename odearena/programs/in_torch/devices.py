"""Torch's devices, and why it sees no GPU if it sees none."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from odearena.base.errors import UnavailableError, as_clause
from odearena.model.arrays import Array
from odearena.programs.contract import Settings

if TYPE_CHECKING:
    import torch


def torch_device(device: str) -> "torch.device":
    """Gives torch's own object for a device that is spelt as in Settings."""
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


def torch_label(tensor: "torch.Tensor") -> str:
    """Gives the device that holds a tensor, spelt as in Settings."""
    return label_of(tensor.device)


def label_of(device: "torch.device") -> str:
    return f"{device.type.replace('cuda', 'gpu')}:{device.index or 0}"


def torch_placer(settings: Settings) -> Callable[[Array], "torch.Tensor"]:
    """Gives a function that copies an array to the settings' device, in their dtype."""
    import torch

    device = torch_device(settings.device)
    dtype = getattr(torch, settings.dtype)
    return lambda array: torch.tensor(array, dtype=dtype, device=device)
