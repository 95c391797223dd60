"""Copies a user's function, with all of the user's code and data that it can reach.

The copy is what is traced. It finds substitutes under the libraries' names, and what it stores
goes into its own lists, dicts and objects. So tracing patches no library and no module of the
user's, nothing has to be put back, and no other thread sees any of it.
"""

import abc
import builtins
import operator
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic

import numpy as np

from odearena.model.graph import Graph
from odearena.model.xp import Traced, as_operand, graph_in, held, is_constant
from odearena.readers.tracing import predicates
from odearena.readers.tracing.rewriting import PREDICATES, with_merged_branches
from odearena.readers.tracing.substitutes import Libraries
from odearena.readers.tracing.user_code import instruction_of, is_users

_ATOMS = {int, float, complex, bool, str, bytes, type(None), np.float64}
_PLAIN_BASES = (object, tuple, abc.ABC, Generic)
# The members that a class makes for itself.
_GENERATED = ("__dict__", "__weakref__", "_abc_impl", "__abstractmethods__")


class _Table(list[Any]):
    """A list that a traced whole number can index, as in doses[int(t)]."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Traced) and not is_constant(index):
            table = as_operand(list(self)) if graph_in(self) else held(index.graph, np.array(self))
            return table[index]
        return super().__getitem__(index)


class _UsersModule:
    """Gives a copy of each name in a module of the user's, when that is first asked for."""

    def __init__(self, lookup: Callable[[str], Any], namespace: dict[str, Any]) -> None:
        vars(self).update(_lookup=lookup, _namespace=namespace)

    def __getattr__(self, name: str) -> Any:
        return self._lookup(name)

    def __setattr__(self, name: str, value: Any) -> None:
        with suppress(AttributeError):
            self._lookup(name)  # or the original would later be copied over it
        self._namespace[name] = value


class Copier:
    """Makes the copies for one call. What is shared among the originals is shared among them.

    Args:
        graph: The graph that the call adds to.
        holds_arrays: Whether NumPy's arrays become traced constants, which traced values can fill.
        merges_branches: Whether simple branches are rewritten so that they need no further path.
    """

    def __init__(self, graph: Graph, *, holds_arrays: bool, merges_branches: bool) -> None:
        self._graph = graph
        self._holds_arrays = holds_arrays
        self._merges_branches = merges_branches
        self._libraries = Libraries(graph, holds_arrays=holds_arrays)
        self._builtins = self._libraries.builtins
        self._builtins["__import__"] = self._import
        self._builtins[PREDICATES] = predicates
        self._copies: dict[int, tuple[Any, Any]] = {}  # each keeps its original, and so its id
        self._namespaces: dict[int, tuple[dict[str, Any], set[str]]] = {}  # with the copied names
        self._watched: list[tuple[Callable[[], Iterable[Any]], list[Any]]] = []

    def has_changes(self) -> bool:
        """Whether anything was stored in a copy since it was made."""
        for contents, at_first in self._watched:
            now = list(contents())
            if len(now) != len(at_first) or any(map(operator.is_not, now, at_first)):
                return True
        return False

    def copy(self, value: Any) -> Any:
        """The value's copy or substitute, or the value itself if it needs neither."""
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._copies:
            self._keep(value, self._new_copy(value))
        return self._copies[id(value)][1]

    def _keep(self, original: Any, copy: Any) -> None:
        """A container is kept before it is filled, since its contents may lead back to it."""
        self._copies.setdefault(id(original), (original, copy))

    def _watch(self, contents: Callable[[], Iterable[Any]]) -> None:
        self._watched.append((contents, list(contents())))

    def _new_copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType and is_users(value.__globals__):
            return self._function(value)
        if kind is Traced:
            return value.copy("K")
        if kind is np.ndarray and self._holds_arrays:
            return self._array(value)
        if kind is tuple:
            return tuple(map(self.copy, value))
        if kind is list:
            return self._list(value)
        if kind is deque:
            queue = deque(map(self.copy, value), value.maxlen)
            self._watch(queue.__iter__)
            return queue
        if kind in (dict, OrderedDict):
            return self._filled(value, kind())
        if kind is defaultdict:
            return self._filled(value, defaultdict(self.copy(value.default_factory)))
        if kind is SimpleNamespace:
            namespace = SimpleNamespace()
            self._keep(value, namespace)
            self._filled(vars(value), vars(namespace))
            return namespace
        if kind is ModuleType and hasattr(value, "__file__") and is_users(vars(value)):
            return _UsersModule(partial(self._attribute, value), self._namespace(vars(value))[0])
        if isinstance(value, type) and _is_plain_class(value):
            return self._class(value)
        if _is_plain_class(kind):
            return self._instance(value)
        return self._wrapper(value)

    def _wrapper(self, value: Any) -> Any:
        """The copy of something that holds a function, or else a library's substitute."""
        kind = type(value)
        if kind is MethodType and is_users(getattr(value.__func__, "__globals__", vars(np))):
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if kind is partial:
            return partial(
                self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords)
            )
        if kind in (staticmethod, classmethod):
            return kind(self.copy(value.__func__))
        if kind is property:
            return property(*map(self.copy, (value.fget, value.fset, value.fdel)))
        if kind is cached_property:
            copy = cached_property(self.copy(value.func))
            copy.attrname = value.attrname
            return copy
        if kind is np.vectorize and self._holds_arrays and not (value.excluded or value.signature):
            return self._libraries.substitute(np.vectorize(self.copy(value.pyfunc), value.otypes))
        if str(kind.__module__).startswith("numba") and hasattr(value, "py_func"):
            return self.copy(value.py_func)
        if kind.__name__ == "_lru_cache_wrapper" and self._holds_arrays:
            return self.copy(value.__wrapped__)
        return self._libraries.substitute(value)

    def _list(self, original: list[Any]) -> list[Any]:
        copy = _Table() if self._holds_arrays else []
        self._keep(original, copy)
        is_flat = set(map(type, original)) <= _ATOMS
        copy.extend(original if is_flat else map(self.copy, original))
        self._watch(copy.__iter__)
        return copy

    def _filled(self, original: dict[Any, Any], copy: dict[Any, Any]) -> dict[Any, Any]:
        self._keep(original, copy)
        for key, value in list(original.items()):
            copy[self.copy(key)] = self.copy(value)
        self._watch(copy.values)
        return copy

    def _array(self, array: np.ndarray) -> Any:
        """A view of another array becomes the same view of that one's copy."""
        base = array.base
        is_view = type(base) is np.ndarray and base.dtype == array.dtype and base.flags.c_contiguous
        if not is_view or not array.size or not array.flags.writeable:
            copy = held(self._graph, array)
            if isinstance(copy, Traced):
                self._watch(lambda: [copy.is_written])
            return copy
        assert isinstance(base, np.ndarray)
        whole = self.copy(base)
        if not isinstance(whole, Traced):
            return array
        start = (array.ctypes.data - base.ctypes.data) // array.itemsize

        def view(entries: np.ndarray) -> np.ndarray:
            strides = [stride // array.itemsize * entries.itemsize for stride in array.strides]
            return np.lib.stride_tricks.as_strided(entries.ravel()[start:], array.shape, strides)

        return whole.rearranged(view)

    def _function(self, function: FunctionType) -> FunctionType:
        code = function.__code__
        if self._merges_branches:
            code = with_merged_branches(code)
        cells = function.__closure__ or ()
        unfilled = [cell for cell in cells if id(cell) not in self._copies]
        for cell in unfilled:
            self._keep(cell, CellType())
        namespace, _ = self._namespace(function.__globals__)
        copy = FunctionType(code, namespace, function.__name__, None, tuple(map(self.copy, cells)))
        self._keep(function, copy)
        for cell in unfilled:
            self._fill_cell(cell, self.copy(cell))
        for name in _names_in(code):
            self._copy_global(function.__globals__, name)
        copy.__defaults__ = self.copy(function.__defaults__)
        copy.__kwdefaults__ = self.copy(function.__kwdefaults__)
        copy.__annotations__ = function.__annotations__
        self._filled(vars(function), vars(copy))
        return copy

    def _fill_cell(self, original: CellType, copy: CellType) -> None:
        try:
            contents = original.cell_contents
        except ValueError:  # its variable has no value yet
            return
        copy.cell_contents = self.copy(contents)
        self._watch(lambda: [copy.cell_contents])

    def _namespace(self, original: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
        """The copy of a module's names. They keep their originals until some code names them."""
        if id(original) not in self._namespaces:
            namespace = original | {"__builtins__": self._builtins}
            self._namespaces[id(original)] = (namespace, {"__builtins__"})
            self._watch(lambda: [name for name in namespace if name not in original])
        return self._namespaces[id(original)]

    def _copy_global(self, original: dict[str, Any], name: str) -> None:
        namespace, copied = self._namespace(original)
        if name in original and name not in copied:
            copied.add(name)
            namespace[name] = self.copy(original[name])
            self._watch(lambda: [namespace.get(name)])

    def _attribute(self, module: ModuleType, name: str) -> Any:
        namespace, _ = self._namespace(vars(module))
        self._copy_global(vars(module), name)
        return namespace[name] if name in namespace else self.copy(getattr(module, name))

    def _import(self, *args: Any, **kwargs: Any) -> Any:
        """An `import` inside a function gets a copy or a substitute too.

        Compiled code imports through its caller's builtins, and needs the module itself.
        """
        module = builtins.__import__(*args, **kwargs)
        caller = sys._getframe(1)
        is_statement = instruction_of(caller, caller.f_lasti) == "IMPORT_NAME"
        return self.copy(module) if is_statement else module

    def _class(self, cls: type) -> type:
        bases = tuple(map(self.copy, cls.__bases__))
        if id(cls) in self._copies:  # a method of a base has named it
            return self.copy(cls)  # type: ignore[no-any-return]
        members = {
            name: member
            for name, member in vars(cls).items()
            if name not in _GENERATED and not isinstance(member, MemberDescriptorType)
        }
        copy: type = type(cls)(cls.__name__, bases, members)
        self._keep(cls, copy)
        for name, member in members.items():
            if self.copy(member) is not member and name not in ("__slots__", "__annotations__"):
                setattr(copy, name, self.copy(member))
        self._watch(vars(copy).values)
        return copy

    def _instance(self, instance: Any) -> Any:
        cls = self.copy(type(instance))
        if id(instance) in self._copies:  # a method of its class has named it
            return self.copy(instance)
        if isinstance(instance, tuple):
            copy = tuple.__new__(cls, map(self.copy, instance))
        else:
            copy = object.__new__(cls)
        self._keep(instance, copy)
        slots = [name for name in _slots_of(cls) if hasattr(instance, name)]
        for name in slots:
            object.__setattr__(copy, name, self.copy(getattr(instance, name)))
        self._watch(lambda: [getattr(copy, name, None) for name in slots])
        if hasattr(instance, "__dict__"):
            self._filled(vars(instance), vars(copy))
        return copy


def _names_in(code: CodeType) -> Iterator[str]:
    """The global names and attributes in the code, and in the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _slots_of(cls: type) -> list[str]:
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _is_plain_class(cls: type) -> bool:
    """Whether it is the user's, and neither its copy nor a copy's end would have any effect."""
    if type(cls) not in (type, abc.ABCMeta) or cls in _PLAIN_BASES:
        return False
    module = sys.modules.get(cls.__module__)
    if not is_users(vars(module) if module else {"__name__": cls.__module__}):
        return False
    if "__del__" in vars(cls) or "__init_subclass__" in vars(cls):
        return False
    if "__new__" in vars(cls) and not issubclass(cls, tuple):  # as has any compiled class
        return False
    return all(base in _PLAIN_BASES or _is_plain_class(base) for base in cls.__bases__)
