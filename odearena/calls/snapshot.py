"""Pickles a user's objects with their code, and with a numbered slot in the place of each array.

Whoever loads a snapshot chooses what goes into the slots. So the user's own function can be called
in another process, in float64, on some members of its batch, or on new tracers.
"""

import dataclasses
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from odearena.base.errors import UnsupportedError, one_line
from odearena.store.imports import is_installed_copy

# They are never taken for the user's own code, even in a checkout of one of them.
_LIBRARIES = ("odearena", "diffrax", "equinox", "jax", "scipy", "torch", "torchdiffeq", "torchode")
_MOST_LEFT_OUT = 50


class Snapshot(NamedTuple):
    """The pickled objects, and the arrays that were taken out of them."""

    code: bytes
    arrays: list[Any]


class StandIn:
    """Takes the place of what cannot be pickled, such as an open file, a lock or a progress bar.

    It lets itself be called and entered, and has no value. So a field that only reports to such a
    thing still works, and one that computes with it fails.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> "StandIn":
        return self

    def __enter__(self) -> "StandIn":
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def _refuse(self, *_: object, **__: object) -> Any:
        raise TypeError(f"it computes with a {self._kind}, which cannot be copied to a worker")

    __array__ = __float__ = __bool__ = __getitem__ = __iter__ = __next__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = _refuse


def snapshot_of(value: object, is_array: Callable[[object], bool]) -> Snapshot:
    """Pickles the value. The code and the state of modules that are not installed go along."""
    left_out: dict[int, object] = {}
    with _own_modules_by_value():
        while True:
            stream = io.BytesIO()
            pickler = _Pickler(stream, is_array, left_out)
            try:
                pickler.dump(value)
            except Exception as error:  # each kind of object refuses in its own way
                if id(pickler.latest) in left_out or len(left_out) == _MOST_LEFT_OUT:
                    cause = f"its arguments cannot be copied to a worker: {one_line(error)}"
                    raise UnsupportedError(cause) from None
                left_out[id(pickler.latest)] = pickler.latest
            else:
                return Snapshot(stream.getvalue(), pickler.arrays)


def restored(code: bytes, arrays: Sequence[Any]) -> Any:
    """New objects from a snapshot, with these arrays in its slots. Its classes are new too."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, slot: int) -> Any:
            return arrays[slot]

    return Unpickler(io.BytesIO(code)).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`latest` is the object in hand, and so the one to blame when pickling fails."""

    def __init__(
        self, stream: io.BytesIO, is_array: Callable[[object], bool], left_out: dict[int, object]
    ) -> None:
        super().__init__(stream)
        self._is_array = is_array
        self._left_out = left_out
        self._slots: dict[int, int] = {}
        self.arrays: list[Any] = []
        self.latest: object = None

    def persistent_id(self, value: object) -> int | None:
        self.latest = value
        if not self._is_array(value):
            return None
        if id(value) not in self._slots:
            self._slots[id(value)] = len(self.arrays)
            self.arrays.append(value)
        return self._slots[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._left_out:
            return StandIn, (type(value).__name__,)
        if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its file
            return marshal.loads, (marshal.dumps(value),)
        if name := _name_in_library(value) or _name_of_sentinel(value):
            return _from_library, name
        if _is_torchscript(value):
            return _reduced_torchscript(value)
        if _is_parametrized(value):  # torch refuses it, since pickle cannot name its class
            return object.__new__, (type(value),), vars(value)
        reduced = super().reducer_override(value)
        is_own_class = isinstance(value, type) and reduced is not NotImplemented
        if is_own_class and reduced[0].__name__ == "_make_skeleton_class":
            return _reduced_class(value, reduced)
        return reduced


def _name_in_library(value: Any) -> tuple[str, str] | None:
    """The module and the name of a library's wrapped function, such as `jax.nn.relu`."""
    if not callable(value) or isinstance(value, type | StandIn):
        return None
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" not in attributes:
        return None
    module = getattr(value, "__module__", None) or ""
    name = getattr(value, "__name__", "")
    is_library = module.partition(".")[0] in _LIBRARIES
    if is_library and getattr(sys.modules.get(module), name, None) is value:
        return module, name
    return None


def _name_of_sentinel(value: object) -> tuple[str, str] | None:
    """The module and the name of a library's sentinel. A copy would fail its identity test."""
    module = type(value).__module__
    if module.partition(".")[0] not in _LIBRARIES or getattr(value, "__dict__", None) != {}:
        return None
    attributes = vars(sys.modules[module]) if module in sys.modules else {}
    return next(((module, name) for name, known in attributes.items() if known is value), None)


def _from_library(module: str, name: str) -> Any:
    __import__(module)
    return getattr(sys.modules[module], name)


def _is_parametrized(value: object) -> bool:
    nn = sys.modules.get("torch.nn")
    is_module = nn is not None and isinstance(value, nn.Module)
    return is_module and "parametrizations" in vars(value).get("_modules", ())


def _is_torchscript(value: object) -> bool:
    jit = sys.modules.get("torch.jit")
    return jit is not None and isinstance(value, jit.ScriptModule | jit.ScriptFunction)


def _reduced_torchscript(module: Any) -> tuple[Any, ...]:
    """TorchScript has a format of its own, and its tensors are named beside it to become slots."""
    stream = io.BytesIO()
    sys.modules["torch.jit"].save(module, stream)
    tensors = module.state_dict(keep_vars=True) if hasattr(module, "state_dict") else {}
    return _torchscript, (stream.getvalue(), dict(tensors))


def _torchscript(saved: bytes, tensors: dict[str, Any]) -> Any:
    import torch

    module = torch.jit.load(io.BytesIO(saved))  # type: ignore[no-untyped-call]
    for path, tensor in tensors.items():
        *owners, name = path.split(".")
        owner = module
        for attribute in owners:
            owner = getattr(owner, attribute)
        setattr(owner, name, tensor)
    return module


def _reduced_class(kind: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Changes how cloudpickle makes a class again, so that JAX knows it as the tree that it was.

    cloudpickle makes an empty class and fills it afterwards. Equinox would find no fields in that,
    and a decorator that registered the class would not be run at all.
    """
    _, (metaclass, name, bases, namespace, *_), state, _, _, set_state = reduced
    registry = getattr(sys.modules.get("jax._src.tree_util"), "_registry", {})
    entry = registry.get(kind)
    fields = {}
    if entry and dataclasses.is_dataclass(kind):
        declared = vars(kind).get("__annotations__", {})
        for field in dataclasses.fields(kind):
            if field.name in declared:
                fields[field.name] = dict(field.metadata)
    flattening = (entry.to_iter, entry.from_iter) if entry else None
    arguments = (metaclass, name, bases, namespace, fields)
    return _empty_class, arguments, (state, set_state, flattening), None, None, _fill_class


def _empty_class(
    metaclass: type,
    name: str,
    bases: tuple[type, ...],
    namespace: dict[str, Any],
    fields: dict[str, dict[str, Any]],
) -> type:
    body = dict(namespace)
    if fields:
        body["__annotations__"] = dict.fromkeys(fields, Any)
        for field, metadata in fields.items():
            body[field] = dataclasses.field(metadata=metadata, kw_only=True)
    return types.new_class(name, bases, {"metaclass": metaclass}, lambda empty: empty.update(body))


def _fill_class(kind: type, content: tuple[Any, Any, Any]) -> None:
    state, set_state, flattening = content
    for name, value in list(vars(kind).items()):
        if isinstance(value, dataclasses.Field):  # no base class has turned it into a field
            delattr(kind, name)
    set_state(kind, state)
    if flattening:
        import jax

        if not jax.tree_util.is_tree_node(kind):
            jax.tree_util.register_pytree_node(kind, *flattening)


@contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """A worker that imported the user's module again would draw its random weights again."""
    already = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name not in already and _is_own(name, module)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_own(name: str, module: object) -> bool:
    attributes = getattr(module, "__dict__", {})
    file = attributes.get("__file__")
    top = name.partition(".")[0]
    if not isinstance(file, str) or attributes.get("__name__") != name:
        return False
    if top in _LIBRARIES or top in sys.stdlib_module_names:
        return False
    return file.endswith(".py") and not is_installed_copy(Path(file))
