"""A torch device that holds real values, and refuses what a CUDA card would refuse.

It is torch's PrivateUse1 device. Each of its tensors hides one on the CPU, which does the work.
A process cannot undo `install`, so the tests use the device in a process of their own.
"""

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

NAME = "card"

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Besides the pointwise operations, these take a tensor with no dimensions as a plain number.
_FILLING = {aten.fill, aten.fill_, aten.masked_fill, aten.masked_fill_}
# Torch builds the others, such as `zeros`, from these.
_FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
)
_libraries = []  # A kernel stays registered only while its library lives.


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=f"{NAME}:0",
        )
        tensor.hidden = values
        return tensor

    def __repr__(self):
        return f"OnCard({self.hidden})"

    def tolist(self):
        """CUDA copies to the host for this, but torch refuses it for any subclass."""
        return self.hidden.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.overloadpacket is not aten.copy_:
            _refuse_host_tensors(operation, args, kwargs)
        target = kwargs.get("device")
        result = operation(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        if target is not None and target.type == "cpu":
            return result
        if torch.Tag.inplace_view in operation.tags:
            return return_and_correct_aliasing(operation, args, kwargs, args[0])
        if result is not None and operation._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map(_on_card, result)


def _on_host(value):
    if isinstance(value, OnCard):
        return value.hidden
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value


def _on_card(value):
    return OnCard(value) if isinstance(value, torch.Tensor) else value


def _is_host_tensor(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, OnCard)


def _refuse_host_tensors(operation, args, kwargs):
    """One of the arguments is on the card, so the others must be, with CUDA's few exceptions."""
    family = operation.overloadpacket
    if family in _INDEXING:
        # The host may index the card, but not the other way round.
        written = [args[0]]
        read = args[2:]
    elif operation._schema.is_mutable:
        written = [kwargs.get("out", args[0])]
        read = [args, kwargs]
    else:
        written = []
        read = [args, kwargs]
    takes_numbers = torch.Tag.pointwise in operation.tags or family in _INDEXING | _FILLING
    strays = [each for each in tree_leaves(written) if _is_host_tensor(each)]
    for each in filter(_is_host_tensor, tree_leaves(read)):
        if each.ndim > 0 or not takes_numbers:
            strays.append(each)
    if strays:
        shape = tuple(strays[0].shape)
        raise RuntimeError(f"{operation} mixes the card with a CPU tensor of shape {shape}")


def _made_on_host(operation):
    """The kernel for an operation that makes a tensor from no other."""

    def kernel(*args, **kwargs):
        return OnCard(operation(*args, **kwargs | {"device": "cpu"}))

    return kernel


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    library = torch.library.Library("aten", "IMPL")
    for operation in _FACTORIES:
        library.impl(operation, _made_on_host(operation), "PrivateUse1")
    # torch.tensor copies to the device without asking the subclass.
    library.impl("_copy_from", _copy, "PrivateUse1")
    _libraries.append(library)
    # Autograd's thread for the device could outlive the interpreter, which it needs.
    torch.autograd.set_multithreading_enabled(False)
