"""Follows each ATen operation of running code in torch, also those of `torch.autograd.grad`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from odearena.model.xp import Traced
from odearena.readers.tracing import of_torch_rules as rules
from odearena.readers.tracing.errors import UntraceableError, users_place
from odearena.readers.tracing.of_torch_memory import TensorValues, storage_of

# Their results depend on an operand's shape and type alone.
_OF_THE_SHAPE = (
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
    "_new_zeros_with_same_feature_meta",
)
_PARTS = ("select", "slice", "split", "split_with_sizes")
_CHECKS = ("_is_all_true", "_is_any_true")  # by which torch's own code validates arguments
_DEEPEST = 4  # times that a decomposition may lead back to its operation, as for each axis


class PlainNumberError(UntraceableError):
    """The code has asked for the entries of a tensor that varies."""


@functools.cache
def _decompositions() -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Torch's own ways to write operations in simpler ones: down to ATen's core, and further."""
    from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table

    return _core_aten_decompositions_post_autograd(), decomposition_table


def tensors_in(values: Any) -> list[torch.Tensor]:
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
    return tensors_in([given.get(name) for name in names])


class Operations(TorchDispatchMode):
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
        operands = tensors_in((args, kwargs))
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
        results = tensors_in(result)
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

    def lost_number(self) -> PlainNumberError:
        """The refusal of a call that would freeze a tensor's present entries into the trace."""
        return PlainNumberError(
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
        if not operation.overloadpacket.__name__.endswith("_"):  # it may resize its `out`
            result = operation(*args, **kwargs)
            self._assign(changed, outcomes)
            return result
        self._assign(changed, outcomes)  # while the entries of a constant are still as they were
        return operation(*args, **kwargs)

    def _assign(self, tensors: list[torch.Tensor], outcomes: list[Any]) -> None:
        for tensor, outcome in zip(tensors, outcomes, strict=False):
            try:
                self._values.write(tensor, outcome)
            except (TypeError, ValueError) as error:
                self._values.write(tensor, self._refusal("an assignment", error))

    def _new_entries(self, operation: Any, args: Any, kwargs: Any, changed: list[Any]) -> list[Any]:
        name = operation.overloadpacket.__name__
        pure = getattr(torch.ops.aten, name.removesuffix("_"), None)
        if pure is None or torch.Tag.nondeterministic_seeded in operation.tags:
            return [self._refusal(name.removesuffix("_"))] * len(changed)
        inputs = {key: x for key, x in kwargs.items() if not any(x is out for out in changed)}
        if not name.endswith("_") and len(inputs) == len(kwargs):
            return [self._refusal(name)] * len(changed)
        with self:
            results = tensors_in(pure(*args, **inputs))
        return [self._outcome_of(tensor) for tensor in results]

    def _outcome_of(self, tensor: torch.Tensor) -> Any:
        try:
            return self._values.read(tensor)
        except UntraceableError as error:
            return error

    def _outcomes(self, operation: Any, args: Any, kwargs: Any, result: Any) -> list[Any]:
        """For each tensor in the result, its value or why that is not known."""
        name = operation.overloadpacket.__name__
        results = tensors_in(result)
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
