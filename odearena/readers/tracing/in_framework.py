"""A problem's function that is written in `jax.numpy` or torch, which nothing declares."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import Framework
from odearena.model.graph import Graph
from odearena.model.xp import Traced, as_plain, graph_in, is_constant, is_mask, node_of
from odearena.readers.expression import ExpressionError
from odearena.readers.tracing.errors import UntraceableError
from odearena.readers.tracing.of_jax import trace_jax
from odearena.readers.tracing.of_torch import trace_torch
from odearena.readers.tracing.plain import FunctionFailedError, PlainTrace
from odearena.readers.tracing.user_code import entries_of, is_users

_FRAMEWORKS: dict[str, Framework] = {
    **dict.fromkeys(("jax", "jaxlib", "equinox", "flax", "diffrax"), "jax"),
    "torch": "torch",
}


class Module(Protocol):
    """One of the problem's modules."""

    def traced_weights(self) -> Traced:
        """All its fitted entries as one vector."""

    def in_framework(self, framework: Framework, weights: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Its result for those weights, on the framework's arrays."""


def _frameworks_in(error: BaseException) -> list[Framework]:
    """The frameworks that the code was using when it failed on traced values, likeliest first."""
    packages = []
    for entry in reversed(entries_of(error)):
        frame = entry.tb_frame
        packages.append(str(frame.f_globals.get("__name__")))
        if is_users(frame.f_globals):
            named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
            for value in (*frame.f_locals.values(), *named):
                packages.extend(_packages_of(value))
    # A function may use nothing but the methods of its arguments, as in y.at[0] or y.unsqueeze(0).
    if isinstance(error, AttributeError) and isinstance(error.obj, Traced):
        name = error.name or ""
        if name == "at":
            packages.append("jax")
        elif "torch" in sys.modules and not hasattr(np.ndarray, name):
            packages.extend(["torch"] if hasattr(sys.modules["torch"].Tensor, name) else [])
    roots = (package.partition(".")[0] for package in packages)
    return list(dict.fromkeys(_FRAMEWORKS[root] for root in roots if root in _FRAMEWORKS))


def _packages_of(value: Any) -> Iterator[str]:
    if isinstance(value, ModuleType):
        yield value.__name__
        return
    for cls in type(value).__mro__:
        yield str(cls.__module__)
    if callable(value):
        yield str(getattr(value, "__module__", ""))


class FrameworkFunction(NamedTuple):
    """A function that takes its framework's arrays in float64, and the modules, by their names."""

    framework: Framework
    function: Callable[..., Any]
    modules: Mapping[str, Module]

    @classmethod
    def after(
        cls, refusal: UntraceableError, function: Callable[..., Any], modules: Mapping[str, Module]
    ) -> "FrameworkFunction":
        """The function in the framework that it used when a plain trace gave that refusal.

        Raises:
            UntraceableError: That refusal, if it used none.
        """
        error = refusal.__cause__
        if error is None or isinstance(error, ExpressionError):  # as of a module
            raise refusal
        if not (frameworks := _frameworks_in(error)):
            raise refusal
        return cls(frameworks[0], function, modules)

    def traced(self, graph: Graph, arguments: Mapping[str, Traced]) -> PlainTrace:
        """What it returns. Its branches and what it stores are not watched, so it may have both."""
        given = [*arguments.values(), *(x.traced_weights() for x in self.modules.values())]
        try:
            result = self._traced(list(arguments), given)
        except UntraceableError as refusal:
            if refusal.__cause__ is None:
                raise
            raise FunctionFailedError(str(refusal), refusal.__cause__) from None
        node = node_of(graph, result)
        stand_in = np.zeros(graph.shape(node), bool if is_mask(result) else float)
        return PlainTrace(Traced(graph, node, stand_in[()]), has_branches=True, stores=True)

    def _traced(self, names: Sequence[str], given: Sequence[Traced]) -> Any:
        """A constant is passed as a real array, so the function can count or index with it."""
        # Torch's operations really run, so the examples are positive, and make no singular matrix.
        rng = np.random.default_rng(0)
        arrays = self._arrays(
            [
                as_plain(x) if is_constant(x) else rng.uniform(0.2, 1.2, x.shape).astype(x.dtype)
                for x in given
            ]
        )
        places = [k for k, argument in enumerate(given) if not is_constant(argument)]
        varying = [given[k] for k in places]
        if self.framework == "torch":
            examples = [arrays[k] for k in places]
            return trace_torch(lambda: [self._called(names, arrays)], varying, examples)[0]

        def called(*tracers: Any) -> list[Any]:
            replaced = dict(enumerate(arrays)) | dict(zip(places, tracers, strict=True))
            return [self._called(names, list(replaced.values()))]

        return trace_jax(called, varying)[0]

    def _arrays(self, values: Sequence[Any]) -> list[Any]:
        if self.framework == "torch":
            import torch

            return [torch.tensor(np.array(value)) for value in values]
        import jax

        with jax.enable_x64(True):
            return [jax.device_put(np.array(value)) for value in values]

    def at(self, arguments: Mapping[str, Any], weights: Sequence[Array]) -> Any:
        """What the function itself returns for these numbers and the modules' weights."""
        arrays = self._arrays([*arguments.values(), *weights])
        if self.framework == "torch":
            result = self._called(list(arguments), arrays)
            return result.numpy(force=True) if hasattr(result, "numpy") else result
        import jax

        with jax.enable_x64(True):
            return np.asarray(self._called(list(arguments), arrays))

    def _called(self, names: Sequence[str], arrays: Sequence[Any]) -> Any:
        """`arrays` are the arguments of those names, and then the modules' weights."""
        arguments = dict(zip(names, arrays, strict=False))
        for (name, module), weights in zip(self.modules.items(), arrays[len(names) :], strict=True):
            arguments[name] = partial(module.in_framework, self.framework, weights)
        if self.framework == "jax":
            import jax.numpy as jnp

            return jnp.asarray(self.function(**arguments))
        import torch

        from odearena.readers.tracing.of_torch_float64 import InFloat64

        with torch.enable_grad(), InFloat64():
            return _stacked(self.function(**arguments))


def _stacked(result: Any) -> Any:
    """A list of tensors and numbers as one tensor. What `.numpy()` gave is traced already."""
    import torch

    if graph_in(result):
        return result
    if isinstance(result, list | tuple):
        return torch.stack([_stacked(entry) for entry in result])
    return torch.as_tensor(result)
