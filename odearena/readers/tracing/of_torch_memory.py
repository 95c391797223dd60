"""What the tensors of a running trace stand for.

That is kept for each storage, and not for each tensor. So every view knows its entries without a
rule of its own, and sees what is written through another.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from odearena.model.arrays import Array, Indices
from odearena.model.graph import Shape
from odearena.model.xp import Traced
from odearena.readers.tracing import operations as ops
from odearena.readers.tracing.errors import UntraceableError
from odearena.readers.tracing.indexing import moved


class _Content(NamedTuple):
    """The entry of a storage at the offset k is that of `value` at the flat position places[k]."""

    value: Any
    places: Indices
    dtype: torch.dtype

    def at(self, offsets: Indices) -> Any:
        """The entries at those offsets."""
        places = self.places[offsets]
        if not isinstance(self.value, Traced):
            return np.asarray(np.ravel(self.value)[places])
        return self.value.rearranged(lambda entries: np.ravel(entries)[places])


class _Layout(NamedTuple):
    """How a tensor lies in its storage."""

    storage: int | None
    shape: Shape
    strides: tuple[int, ...]
    start: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Layout":
        start = int(tensor.storage_offset())
        return cls(storage_of(tensor), tuple(tensor.shape), tensor.stride(), start)

    def offsets(self) -> Indices:
        """Where each of the tensor's entries lies in the storage."""
        offsets = np.array(self.start, np.intp)
        for size, stride in zip(self.shape, self.strides, strict=True):
            offsets = np.add.outer(offsets, stride * np.arange(size))
        return offsets


def kind_of(dtype: torch.dtype) -> type:
    """Whether that type holds truth values, whole numbers or real ones."""
    if dtype == torch.bool:
        return bool
    return float if dtype.is_floating_point else int


def storage_of(tensor: torch.Tensor) -> int | None:
    """A number for its storage. A sparse tensor has none, nor has a wrapper of `torch.func`."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def as_numpy(tensor: torch.Tensor) -> Any:
    """A copy of its entries, which later changes do not reach."""
    return tensor.detach().to_dense().numpy(force=True).copy()


def _all_of_storage(tensor: torch.Tensor) -> torch.Tensor:
    """It shares no count of changes with the tensor, so autograd does not notice one."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def _replaced(array: Any, offsets: Indices, written: Indices, value: Any) -> Any:
    """The array, whose entries lie at `offsets`, with the value in those at `written`."""

    def how(numbers: list[Array]) -> list[Array]:
        storage = np.zeros(offsets.max() + 1)
        storage[offsets] = numbers[0]
        storage[written] = numbers[1]
        return [storage[offsets]]

    return moved([array, value], how)[0]


class TensorValues:
    """A storage without a content is a constant, whose real entries are its value.

    A content may be the UntraceableError that says why it is not known. That counts only if a
    result needs it, so code for checks and logs does no harm.
    """

    def __init__(
        self,
        examples: Sequence[torch.Tensor],
        arguments: Sequence[Traced],
        check_constant: Callable[[torch.Tensor], None] | None,
    ) -> None:
        self._check_constant = check_constant
        self._contents: dict[int | None, _Content | UntraceableError] = {}
        # Holding the storages keeps their numbers from being used again.
        self._made: dict[int | None, Any] = {}
        self._originals: dict[int | None, tuple[torch.Tensor, torch.Tensor]] = {}
        # For a part of a tensor: that tensor, and the axis if an index has removed one.
        self._wholes: dict[_Layout, tuple[_Layout, int | None]] = {}
        for example, argument in zip(examples, arguments, strict=True):
            self.write(example, argument.reshape(tuple(example.shape)))

    def varies(self, tensor: Any) -> bool:
        """Whether it is a tensor whose real entries may not be its value."""
        return torch.is_tensor(tensor) and storage_of(tensor) in self._contents

    def read(self, tensor: Any) -> Any:
        """The traced value or the NumPy array that it stands for."""
        if not torch.is_tensor(tensor):
            return tensor if isinstance(tensor, Traced) else np.asarray(tensor)
        content = self._contents.get(storage_of(tensor))
        if content is None or not tensor.numel():
            return as_numpy(tensor)
        if isinstance(content, UntraceableError):
            raise content.with_traceback(None)
        if content.dtype != tensor.dtype:
            raise UntraceableError.of("a view in another dtype")
        return content.at(_Layout.of(tensor).offsets())

    def write(self, tensor: torch.Tensor, value: Any) -> None:
        """Notes that the tensor now stands for the value, which may be an UntraceableError."""
        if not tensor.numel():
            return
        layout = _Layout.of(tensor)
        if isinstance(value, UntraceableError):
            self._contents[layout.storage] = value
            return
        value = ops.broadcast(value, layout.shape)
        if isinstance(value, Traced):
            value = ops.typed(value, kind_of(tensor.dtype))
        places = np.full(tensor.untyped_storage().nbytes() // tensor.element_size(), -1)
        places[layout.offsets().ravel()] = np.arange(tensor.numel())
        if places.min() >= 0:
            self._contents[layout.storage] = _Content(value, places, tensor.dtype)
            return
        before = self._contents.get(layout.storage)
        if before is None:
            constants = as_numpy(_all_of_storage(tensor))
            before = _Content(constants, np.arange(len(places)), tensor.dtype)
        if not isinstance(before, UntraceableError):
            self._contents[layout.storage] = self._overwritten(before, layout, value)

    def _overwritten(self, content: _Content, layout: _Layout, value: Any) -> _Content:
        """The value goes up through each part that it was written in, as in x[0][1:] = value.

        The nodes that this makes are part of a problem's digest.
        """
        while layout in self._wholes:
            whole, axis = self._wholes[layout]
            offsets = whole.offsets()
            if len(np.unique(offsets)) < offsets.size:  # it has an entry twice
                break
            if axis is None:
                value = _replaced(content.at(offsets), offsets, layout.offsets(), value)
            else:
                spread = ops.broadcast(np.expand_dims(value, axis), whole.shape)
                others = tuple(k for k in range(offsets.ndim) if k != axis % offsets.ndim)
                is_written = np.isin(offsets, layout.offsets()).any(others, keepdims=True)
                value = ops.where(is_written, spread, content.at(offsets))
            layout = whole
        offsets = np.argsort(content.places).reshape(content.value.shape)
        return content._replace(value=_replaced(content.value, offsets, layout.offsets(), value))

    def note_part(self, part: torch.Tensor, whole: torch.Tensor, axis: int | None) -> None:
        """Notes a view by a slice, or by an index on that axis."""
        if part.numel() < whole.numel():
            self._wholes[_Layout.of(part)] = (_Layout.of(whole), axis)

    def note_made(self, tensor: torch.Tensor) -> None:
        """Notes a tensor whose storage the traced code has made."""
        if (key := storage_of(tensor)) is not None:
            self._made[key] = tensor.untyped_storage()

    def note_used(self, tensor: torch.Tensor) -> None:
        """Notes an operand, which may be a constant from outside."""
        key = storage_of(tensor)
        is_outside = key is not None and key not in self._made and key not in self._contents
        if is_outside and self._check_constant:
            self._check_constant(tensor)

    def note_changed(self, tensor: torch.Tensor) -> None:
        """Keeps the entries of a storage from outside, which are about to change."""
        key = storage_of(tensor)
        if key is not None and key not in self._made and key not in self._originals:
            entries = _all_of_storage(tensor)
            self._originals[key] = (entries, entries.clone())

    def restore(self) -> None:
        """Gives each storage from outside the entries that it had."""
        for entries, original in self._originals.values():
            entries.copy_(original)
