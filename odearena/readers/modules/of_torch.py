"""A torch.nn.Module: its weights, its copies, its own gradient and its trace."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.xp import Traced
from odearena.readers.tracing.errors import UntraceableError
from odearena.readers.tracing.of_torch import trace_torch_as_written

Call = Callable[[Any, Sequence[Any]], Sequence[Any]]  # from a module and its arrays to its results
KEEPS_STATE = (
    "gives another result when it is called again, so it keeps or draws something; "
    "put it in evaluation mode, or remove that state"
)


class TorchModule:
    suffix = ".pt"
    HOLDS_A_WEIGHT = (
        "has a fitted weight as a constant too, as a buffer, a frozen weight, a plain list or a "
        "closure would; make it a parameter or a layer there as well, or clone it"
    )

    def __init__(
        self, module: Any, copies: dict[Any, Any], are_fitted: Callable[[Indices], bool]
    ) -> None:
        """`copies` is deepcopy's memo for all modules, so that their copies share what they do."""
        import torch

        self._given = _tied_copy(module, copies)  # as it is now
        self._original = module  # which keeps the addresses from being used again
        self._are_fitted = are_fitted
        is_double = any(each.dtype == torch.float64 for each in module.parameters())
        self._dtype = torch.float64 if is_double else torch.float32
        self.rounding = torch.finfo(self._dtype).eps
        fitted = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self.weights: dict[str, Array] = {
            name: each.detach().cpu().double().numpy().copy() for name, each in fitted.items()
        }
        # A copy loses these, and they may change a weight's gradient.
        self._hooks = {name: [*(x._backward_hooks or {}).values()] for name, x in fitted.items()}
        self.addresses = np.concatenate([np.arange(0), *map(_addresses, fitted.values())])

    @staticmethod
    def sizes(module: Any) -> tuple[int, int]:
        """The numbers of its fitted and of its constant entries."""
        fitted = sum(each.numel() for each in module.parameters() if each.requires_grad)
        every = sum(each.numel() for each in (*module.parameters(), *module.buffers()))
        return fitted, every - fitted

    def constants(self) -> Iterator[Indices]:
        """The addresses of each tensor that it holds in any way, but for its fitted weights."""
        import torch

        fitted = {id(self._original.get_parameter(name)) for name in self.weights}
        memo: dict[int, Any] = {}
        deepcopy(self._original, memo)
        for each in memo[id(memo)]:  # where deepcopy lists all that it has met
            if torch.is_tensor(each) and each.layout == torch.strided and id(each) not in fitted:
                yield _addresses(each)

    def with_weights(self, weights: Mapping[str, Array], copies: dict[Any, Any]) -> Any:
        return _filled(_tied_copy(self._given, copies), weights)

    def saved(self, weights: Mapping[str, Array]) -> bytes:
        import torch

        torch.save(self.with_weights(weights, {}).state_dict(), content := io.BytesIO())
        return content.getvalue()

    def pulled_back(
        self, call: Call, inputs: Sequence[Array], weights: Mapping[str, Array], seed: Array
    ) -> tuple[Array, Array]:
        """Flat: its results, and the gradient of seed · results by the inputs and weights."""
        import torch

        module = _filled(deepcopy(self._given), weights).to("cpu", self._dtype)
        arrays = [torch.tensor(each, dtype=self._dtype, requires_grad=True) for each in inputs]
        leaves = [*arrays, *map(module.get_parameter, weights)]
        for name, hooks in self._hooks.items():
            for hook in hooks:
                module.get_parameter(name).register_hook(hook)

        def results() -> Any:
            return torch.cat([each.flatten() for each in call(module, arrays)]).double()

        with torch.enable_grad():
            values = results()
            total = (values * torch.tensor(seed)).sum() + 0 * arrays[0].sum()
            slopes = torch.autograd.grad(total, leaves, materialize_grads=True)
            if not torch.allclose(results(), values, rtol=0, atol=0, equal_nan=True):
                raise UntraceableError(KEEPS_STATE)
        return values.detach().numpy(), torch.cat([each.flatten() for each in slopes]).numpy()

    def traced(
        self, call: Call, inputs: Sequence[Traced], weights: Mapping[str, Traced]
    ) -> list[Any]:
        """Its results for these traced inputs and weights."""
        import torch

        def refuse_a_weight(constant: Any) -> None:
            if self._are_fitted(_addresses(constant)):
                raise UntraceableError(self.HOLDS_A_WEIGHT)

        module = deepcopy(self._given).to("cpu", self._dtype)
        # The operations really run, so the examples are positive, and make no singular matrix.
        rng = np.random.default_rng(0)
        arrays = [torch.tensor(rng.uniform(0.2, 1.2, x.shape), dtype=self._dtype) for x in inputs]
        with torch.enable_grad():
            return trace_torch_as_written(
                lambda: call(module, arrays),
                [*inputs, *weights.values()],
                [*arrays, *map(module.get_parameter, weights)],
                refuse_a_weight,
            )

    @staticmethod
    def as_number(array: Any) -> Any:
        """A single entry, in the form in which it stands for a Python number."""
        from odearena.readers.modules.torch_number import TorchNumber

        return array.as_subclass(TorchNumber)


def _tied_copy(module: Any, copies: dict[Any, Any]) -> Any:
    """Torch's own deep copy would part two parameters that lie on one storage."""
    found = deepcopy(module, copies)
    for given, own in zip(module.parameters(), found.parameters(), strict=True):
        own.data = deepcopy(given.data, copies)
    return found


def _filled(module: Any, weights: Mapping[str, Array]) -> Any:
    import torch

    for name, values in weights.items():
        module.get_parameter(name).detach().copy_(torch.tensor(values))
    return module


def _addresses(tensor: Any) -> Indices:
    """Gives the address of each of the tensor's entries, in their flat order."""
    offsets = np.zeros((), np.intp)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = np.add.outer(offsets, stride * np.arange(size))
    addresses: Indices = tensor.data_ptr() + tensor.element_size() * offsets.ravel()
    return addresses
