"""Follows running code in PyTorch, at two depths.

The dispatcher shows every ATen operation, also those of `torch.autograd.grad`. The calls in Python
show the ways by which a number can leave torch, and the products that torch would break up.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from odearena.model.xp import Traced
from odearena.readers.tracing import of_torch_rules as rules
from odearena.readers.tracing.errors import UntraceableError, users_place
from odearena.readers.tracing.of_torch_memory import TensorValues, storage_of

# Their results depend on an operand's shape and type alone.
_OF_THE_SHAPE = (
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
)
_PARTS = ("select", "slice", "split", "split_with_sizes")
_CHECKS = ("_is_all_true", "_is_any_true")  # by which torch's own code validates arguments
_TO_PLAIN_NUMBERS = {"__float__": float, "__int__": int, "__index__": int, "__complex__": complex}
_TO_PLAIN_ARRAYS = ("__array__", "__dlpack__", "sparse_coo_tensor", "apply_", "map_")
_TAKE_LISTS = ("__getitem__", "__setitem__", "new")  # and copy them as plain numbers
_DEEPEST = 4  # times that a decomposition may lead back to its operation, as for each axis
_TO_TEXT = ("__repr__", "__str__", "__format__")
_FROM_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor")


@contextmanager
def recording(values: TensorValues) -> Iterator[None]:
    """Inside it, each tensor that is computed from those in `values` is entered there too."""
    operations = _Operations(values)
    with warnings.catch_warnings(action="ignore"), operations, _Calls(values, operations):
        yield


@functools.cache
def _decompositions() -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Torch's own ways to write operations in simpler ones: down to ATen's core, and further."""
    from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table

    return _core_aten_decompositions_post_autograd(), decomposition_table


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf)]


def _is_composite(operation: Any) -> bool:
    """Autograd would have broken such an operation up, but a decomposition runs below that."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key)


def _changed(operation: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The operands that the operation writes to."""
    declared = operation._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    names = [x.name for x in declared if x.alias_info is not None and x.alias_info.is_write]
    return _tensors([given.get(name) for name in names])


class _Operations(TorchDispatchMode):
    """Runs each operation, and notes what its results stand for.

    Attributes:
        call: The name of the function that the user's code is calling, for a refusal.
    """

    def __init__(self, values: TensorValues) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values = values
        self._decomposing: list[Any] = []
        self.call = ""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._followed(func, args, kwargs or {})

    def _followed(self, operation: Any, args: Any, kwargs: Any) -> Any:
        values = self._values
        name = operation.overloadpacket.__name__
        operands = _tensors((args, kwargs))
        if name != "lift_fresh":
            for operand in operands:
                values.note_used(operand)
        varies = any(map(values.varies, operands))
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        if name == "_local_scalar_dense" and varies:
            return self.plain_number(args[0])
        if name.startswith(("_assert", "_linalg_check")) and varies:
            return None
        if name in _CHECKS and varies:
            return torch.tensor(name == "_is_all_true")
        if varies and name not in rules.WHOLE and _is_composite(operation):
            with self:
                return operation.decompose(*args, **kwargs)
        changed = _changed(operation, args, kwargs)
        if changed and torch.Tag.inplace_view not in operation.tags:
            return self._in_place(operation, args, kwargs, changed, is_needed=varies or is_random)

        result = operation(*args, **kwargs)
        results = _tensors(result)
        storages = set(map(storage_of, operands))
        if results and all(storage_of(tensor) in storages for tensor in results):
            for view in results if name in _PARTS else ():
                values.note_part(view, args[0], args[1] if name == "select" else None)
            return result  # they are views
        for tensor in results:
            values.note_made(tensor)
        if "empty" in name:
            return result.zero_()
        if not (is_random or varies) or name in _OF_THE_SHAPE:
            return result
        if not results and result is not None:  # as of torch.equal
            raise self._refusal(name)
        outcomes = self._outcomes(operation, args, kwargs, result)
        for tensor, outcome in zip(results, outcomes, strict=True):
            if isinstance(outcome, Traced | UntraceableError):
                values.write(tensor, outcome)
            else:
                tensor.copy_(torch.tensor(np.array(outcome)))
        return result

    def plain_number(self, tensor: torch.Tensor) -> Any:
        """A truth value is a branch, and any other number that varies is refused."""
        value = self._values.read(tensor).reshape(())
        if not isinstance(value, Traced):
            return value.item()
        if tensor.dtype != torch.bool:
            raise self.lost_number()
        return bool(value)

    def lost_number(self) -> UntraceableError:
        """The refusal of a call that would freeze a tensor's present entries into the trace."""
        return UntraceableError(
            f"takes a plain number from a tensor that varies, by {self.call.strip('_') or 'item'}"
            f"{users_place()}, which odearena cannot trace; keep it a tensor"
        )

    def _in_place(
        self, operation: Any, args: Any, kwargs: Any, changed: list[Any], *, is_needed: bool
    ) -> Any:
        """It is followed as the operation that gives a new tensor, and an assignment of that."""
        values = self._values
        outcomes = self._new_entries(operation, args, kwargs, changed) if is_needed else []
        for tensor in changed:
            values.note_changed(tensor)
        result = operation(*args, **kwargs)
        for tensor, outcome in zip(changed, outcomes, strict=False):
            try:
                values.write(tensor, outcome)
            except (TypeError, ValueError) as error:
                values.write(tensor, self._refusal("an assignment", error))
        return result

    def _new_entries(self, operation: Any, args: Any, kwargs: Any, changed: list[Any]) -> list[Any]:
        name = operation.overloadpacket.__name__
        pure = getattr(torch.ops.aten, name.removesuffix("_"), None)
        if pure is None or torch.Tag.nondeterministic_seeded in operation.tags:
            return [self._refusal(name.removesuffix("_"))] * len(changed)
        inputs = {key: x for key, x in kwargs.items() if not any(x is out for out in changed)}
        if not name.endswith("_") and len(inputs) == len(kwargs):
            return [self._refusal(name)] * len(changed)
        with self:
            results = _tensors(pure(*args, **inputs))
        return [self._outcome_of(tensor) for tensor in results]

    def _outcome_of(self, tensor: torch.Tensor) -> Any:
        try:
            return self._values.read(tensor)
        except UntraceableError as error:
            return error

    def _outcomes(self, operation: Any, args: Any, kwargs: Any, result: Any) -> list[Any]:
        """For each tensor in the result, its value or why that is not known."""
        name = operation.overloadpacket.__name__
        results = _tensors(result)
        try:
            if any(tensor.is_complex() for tensor in results):
                raise NotImplementedError("complex numbers")
            if decomposition := self._decomposition(operation):
                return self._decomposed(operation, decomposition, args, kwargs, result)
            if torch.Tag.nondeterministic_seeded in operation.tags:
                raise NotImplementedError(name)
            outcomes = rules.applied(operation, args, kwargs, self._values)
            unknown = self._refusal(name) if len(outcomes) < len(results) else None
            return outcomes[: len(results)] + [unknown] * (len(results) - len(outcomes))
        except UntraceableError as error:
            refusal = error
        except NotImplementedError as error:
            refusal = self._refusal(str(error))
        except (TypeError, ValueError) as error:
            refusal = self._refusal(name, error)
        if torch.Tag.dynamic_output_shape in operation.tags and name != "index":
            raise refusal  # since even the shape is not known
        if name == "index" and any(self._is_varying_mask(index) for index in args[1]):
            raise refusal
        return [refusal] * len(results)

    def _is_varying_mask(self, tensor: Any) -> bool:
        return self._values.varies(tensor) and tensor.dtype == torch.bool

    def _decomposition(self, operation: Any) -> Callable[..., Any] | None:
        name = operation.overloadpacket.__name__
        if name in rules.WHOLE or self._decomposing.count(operation) > _DEEPEST:
            return None
        if operation.namespace == "prims":  # into which some decompositions lead
            return getattr(operation, "impl_aten", None)
        to_the_core, further = _decompositions()
        if operation in to_the_core or rules.has_rule(name):
            return to_the_core.get(operation)
        if torch.Tag.nondeterministic_seeded in operation.tags:
            return None
        return further.get(operation)

    def _decomposed(
        self, operation: Any, decomposition: Any, args: Any, kwargs: Any, result: Any
    ) -> list[Any]:
        name = operation.overloadpacket.__name__
        self._decomposing.append(operation)
        try:
            with self:
                parts = decomposition(*args, **kwargs)
        except (RuntimeError, AssertionError):  # it does not cover this case
            raise NotImplementedError(name) from None
        finally:
            self._decomposing.pop()
        if parts is NotImplemented:
            return rules.applied(operation, args, kwargs, self._values)
        pairs = zip(tree_leaves(parts), tree_leaves(result), strict=True)
        return [
            self._outcome_of(part.reshape(tensor.shape))
            if torch.is_tensor(part) and part.numel() == tensor.numel()
            else self._refusal(name)
            for part, tensor in pairs
            if torch.is_tensor(tensor)
        ]

    def _refusal(self, operation: str, reason: Exception | None = None) -> UntraceableError:
        operation = operation.strip("_")
        call = self.call.strip("_")
        if call and call not in operation:
            operation = f"{operation} (in {call})"
        return UntraceableError.of(operation, reason=reason)


class _Calls(TorchFunctionMode):
    """Sees the outermost call of each of torch's functions and methods."""

    def __init__(self, values: TensorValues, operations: _Operations) -> None:
        super().__init__()
        self._values = values
        self._operations = operations

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operations.call = name = getattr(func, "__name__", "")
        try:
            return self._followed(func, name, args, kwargs or {})
        finally:
            self._operations.call = ""

    def _followed(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        values = self._values
        if not any(map(values.varies, _tensors((args, kwargs)))):
            return function(*args, **kwargs)
        if name in _TO_PLAIN_NUMBERS:  # which the dispatcher may not get to see
            with _disable_current_modes():  # type: ignore[no-untyped-call]
                return _TO_PLAIN_NUMBERS[name](self._operations.plain_number(args[0]))
        if name in _TO_PLAIN_ARRAYS or (name in _TAKE_LISTS and self._has_varying_list(args[1:2])):
            raise self._operations.lost_number()
        if name == "numpy":
            with _disable_current_modes():  # type: ignore[no-untyped-call]
                return values.read(args[0])
        if name == "tolist":
            return _as_list(args[0].detach())
        if name == "item" and args[0].dtype != torch.bool:
            return args[0].detach().reshape(()).clone()  # which serves as a number does
        if name in _TO_TEXT:
            with _disable_current_modes():  # type: ignore[no-untyped-call]
                return function(*args, **kwargs)
        if name == "__bool__":
            return function(args[0] != 0 if args[0].dtype != torch.bool else args[0])
        if name in _FROM_LISTS:
            return _from_list(function, args, kwargs)
        if name == "__getitem__":
            return self._indexed(*args)
        result = function(*args, **kwargs)
        if name in rules.PRODUCTS and "out" not in kwargs and values.varies(result):
            self._keep_whole(rules.PRODUCTS[name], args, kwargs, result)
        return result

    def _has_varying_list(self, value: Any) -> bool:
        if isinstance(value, list):
            return any(map(self._values.varies, _tensors(value)))
        return isinstance(value, tuple) and any(map(self._has_varying_list, value))

    def _keep_whole(self, rule: Any, args: Any, kwargs: Any, result: torch.Tensor) -> None:
        values = self._values
        with _disable_current_modes():  # type: ignore[no-untyped-call]
            try:
                args, kwargs = tree_map_only(torch.Tensor, values.read, (args, kwargs))
                values.write(result, rule(*args, **kwargs))
            except (UntraceableError, TypeError, ValueError):
                return  # what its parts came to stands

    def _indexed(self, tensor: torch.Tensor, key: Any) -> Any:
        """Torch would make a plain number of a single index, unless that has an axis."""
        parts = key if isinstance(key, tuple) else (key,)
        singles = [x for x in parts if self._values.varies(x) and not x.dim()]
        singles = [x for x in singles if x.dtype != torch.bool]
        if not singles:
            return tensor[key]

        def replaced(by: Callable[[torch.Tensor], Any]) -> tuple[Any, ...]:
            return tuple(by(x) if any(x is single for single in singles) else x for x in parts)

        if any(isinstance(x, list | np.ndarray | torch.Tensor) for x in replaced(lambda _: 0)):
            return tensor[key]
        return tensor[replaced(lambda x: x[None])].reshape(tensor[replaced(lambda _: 0)].shape)


def _as_list(tensor: torch.Tensor) -> Any:
    return [_as_list(row) for row in tensor] if tensor.dim() else tensor.clone()


def _from_list(function: Any, args: Any, kwargs: Any) -> Any:
    """Stacks the tensors in a list, which torch would copy as plain numbers, without a gradient."""
    is_method = function.__name__ == "new_tensor"
    data = args[is_method] if len(args) > is_method else kwargs.get("data", kwargs.get("obj"))
    if not isinstance(data, list | tuple):
        return function(*args, **kwargs)

    def stacked(entries: Any, dtype: torch.dtype) -> torch.Tensor:
        if isinstance(entries, list | tuple):
            return torch.stack([stacked(entry, dtype) for entry in entries])
        return torch.as_tensor(entries, dtype=dtype).detach().reshape(())

    with _disable_current_modes():  # type: ignore[no-untyped-call]
        like = function(*args, **kwargs)
    return stacked(data, like.dtype).requires_grad_(like.requires_grad)
