"""A torch.nn.Module, traced by torch.export into ATen's core operations."""

import io
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from odearena.model import xp
from odearena.model.arrays import Array, Indices
from odearena.model.xp import Traced
from odearena.readers.modules import operations as ops
from odearena.readers.tracing.errors import UntraceableError

Call = Callable[[Any, Sequence[Any]], Sequence[Any]]  # from a module and its arrays to its results


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + ops.erf(math.sqrt(0.5) * x))


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    smooth = ops.softplus(beta * x) / beta
    return smooth if threshold >= 20 else xp.where(beta * x > threshold, x, smooth)


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    product = ops.matmul(weight, x) if len(x.shape) == 1 else ops.matmul(x, weight.T)
    return product if bias is None else product + bias


def _variance(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    squares = ops.reduced(ops.total, (x - ops.reduced(ops.mean, x, dim, True)) ** 2, dim, keepdim)
    count = math.prod(x.shape) // math.prod(squares.shape)
    return squares / (count - (1 if correction is None else correction))


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    axes = range(-len(shape), 0)
    centred = x - ops.reduced(ops.mean, x, axes, len(shape) < len(x.shape))
    variance = ops.reduced(ops.mean, centred**2, axes, len(shape) < len(x.shape))
    return (_affine(centred / xp.sqrt(variance + eps), weight, bias),)


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def _softmax(x: Any, dim: int, _: bool) -> Any:
    powers = xp.exp(x - ops.reduced(ops.largest, x, [dim], True))
    return powers / ops.reduced(ops.total, powers, [dim], True)


def _reduction(how: Any, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return ops.reduced(how, x, dim, keepdim)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        raise UntraceableError.of(f"{rounding_mode}_divide")
    return a / b


def _copy(x: Any, *_: Any, **__: Any) -> Any:
    """Its result is given its type afterwards, as every operation's is."""
    return x


def _logical(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*(xp.converted(each, bool) for each in operands))


# Torch would break these up into forms that are slower, or that have jumps.
_WHOLE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("matmul", "mv", "dot"), ops.matmul),
    "linear": _linear,
    "softplus": _softplus,
    "log_sigmoid": lambda x: -ops.softplus(-x),
    "mish": lambda x: x * xp.tanh(ops.softplus(x)),
    "gelu": _gelu,
    "elu": ops.elu,
    "celu": ops.celu,
    "leaky_relu": ops.leaky_relu,
    "prelu": lambda x, slope: ops.leaky_relu(x, slope.reshape(()) if len(slope) == 1 else slope),
    "hardtanh": lambda x, low=-1.0, high=1.0: ops.clipped(x, low, high),
}
_RULES: dict[str, Callable[..., Any]] = {
    **ops.ELEMENTWISE,
    **_WHOLE,
    **dict.fromkeys(("mm", "bmm"), ops.matmul),
    **dict.fromkeys(("alias", "clone", "detach", "_to_copy"), _copy),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_not": operator.invert,
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_not": _logical(operator.invert),
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b),
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "div": _divide,
    "addmm": lambda c, a, b, beta=1, alpha=1: beta * c + alpha * ops.matmul(a, b),
    "reciprocal": lambda x: 1 / x,
    "sigmoid": ops.expit,
    "relu": lambda x: xp.maximum(x, 0),
    "clamp": ops.clipped,
    "maximum": xp.maximum,
    "minimum": xp.minimum,
    "where": ops.where,
    "sum": partial(_reduction, ops.total),
    "mean": partial(_reduction, ops.mean),
    "amax": partial(_reduction, ops.largest),
    "var": _variance,
    "linalg_vector_norm": lambda x, order=2, *rest, **more: (
        _reduction(ops.total, (x if order == 2 else abs(x)) ** order, *rest, **more) ** (1 / order)
    ),
    "native_layer_norm": _layer_norm,
    "_softmax": _softmax,
}
_MOVES = (
    *("view", "_unsafe_view", "permute", "squeeze", "unsqueeze", "expand", "repeat", "flip"),
    *("slice", "select", "index", "index_select", "gather", "diagonal", "split_with_sizes", "cat"),
    *("copy", "select_scatter", "slice_scatter", "index_put", "constant_pad_nd"),
)
_OF_THE_SHAPE = ("full_like", "empty_like")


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
                raise UntraceableError(
                    "gives another result when it is called again, so it keeps or draws "
                    "something; put it in evaluation mode, or remove that state"
                )
        return values.detach().numpy(), torch.cat([each.flatten() for each in slopes]).numpy()

    def traced(self, call: Call, inputs: Sequence[Traced], weights: Mapping[str, Traced]) -> Any:
        import torch
        from torch.export.graph_signature import OutputKind

        class Called(torch.nn.Module):
            def forward(self, *arrays: Any) -> Any:
                return tuple(call(self.module, arrays))

        called = Called()
        called.module = module = deepcopy(self._given).to("cpu", self._dtype)
        table: Any = torch.export.default_decompositions()
        for name in _WHOLE:
            table.pop(getattr(torch.ops.aten, name).default, None)
        with warnings.catch_warnings(action="ignore"):
            examples = tuple(torch.ones(each.shape, dtype=self._dtype) for each in inputs)
            program = torch.export.export(called, examples, strict=False).run_decompositions(table)
        fitted = {id(module.get_parameter(name)): each for name, each in weights.items()}
        # A weight that two layers share is listed under both their names.
        known = called.state_dict(keep_vars=True) | program.constants
        if any(self._are_fitted(_addresses(each)) for each in program.constants.values()):
            raise UntraceableError(self.HOLDS_A_WEIGHT)
        left, signature = iter(inputs), program.graph_signature
        values: dict[str, Any] = {
            spec.arg.name: fitted.get(id(own := known[spec.target]), own.detach())
            if spec.target
            else next(left)
            for spec in signature.input_specs
        }
        for node in program.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: values[n.name])
            if node.op == "call_function":
                values[node.name] = _typed(
                    _applied(node.target, args, kwargs), node.meta.get("val")
                )
            elif node.op == "get_attr":  # the body of a branch or a loop, which is refused next
                values[node.name] = None
        results = zip(signature.output_specs, args[0], strict=True)  # of the last node
        return [_plain(each) for spec, each in results if spec.kind == OutputKind.USER_OUTPUT]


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


def _typed(value: Any, example: Any) -> Any:
    """Gives a value the kind of type that torch does, where NumPy's rules would give another."""
    import torch

    if not isinstance(value, Traced):
        return value
    if example.dtype == torch.bool:
        return ops.typed(value, bool)
    return ops.typed(value, float if example.dtype.is_floating_point else int)


def _plain(value: Any) -> Any:
    import torch

    return value.detach().numpy() if torch.is_tensor(value) else value


def _applied(target: Any, args: Any, kwargs: Any) -> Any:
    import torch
    from torch.fx.node import map_aggregate

    if target is operator.getitem:
        return args[0][args[1]]
    name, leaves = getattr(target, "overloadpacket", target).__name__, list[Any]()
    map_aggregate((args, kwargs), leaves.append)
    if name.startswith("_assert"):
        return None
    if not hasattr(target, "tags") or torch.Tag.nondeterministic_seeded in target.tags:
        raise UntraceableError.of(name)
    if not any(isinstance(each, Traced) for each in leaves):
        return target(*args, **kwargs)
    if name in _OF_THE_SHAPE:
        zeros = torch.tensor(np.zeros(args[0].shape, args[0].dtype))
        return target(zeros, *args[1:], **kwargs).nan_to_num()
    if name in _RULES:
        plain: Any = map_aggregate((args, kwargs), _plain)
        found = _RULES[name](*plain[0], **plain[1])
        return torch.tensor(found) if isinstance(found, np.ndarray | np.generic) else found
    # These two move entries only if they neither add up nor fill in another number.
    does_more = {"index_put": args[3:], "constant_pad_nd": args[2:]}.get(name, ())
    if name not in _MOVES or any(does_more):
        raise UntraceableError.of(name)

    def is_data(value: Any) -> bool:
        if torch.is_tensor(value):  # whole numbers and masks are indices, but cat has none
            return name == "cat" or value.is_floating_point()
        return isinstance(value, Traced)

    def how(numbers: list[Array]) -> list[Any]:
        given = map(torch.tensor, numbers)
        own: Any = map_aggregate(args, lambda each: next(given) if is_data(each) else each)
        found = target(*own, **kwargs)
        return [*map(_plain, [found] if torch.is_tensor(found) else found)]

    results = ops.moved([_plain(each) for each in leaves if is_data(each)], how)
    results = [each if isinstance(each, Traced) else torch.tensor(each) for each in results]
    return results if name == "split_with_sizes" else results[0]
