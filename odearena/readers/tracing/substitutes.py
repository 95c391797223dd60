"""What a copy of the user's code gets in place of the libraries' modules, functions and classes.

`math.sin(y)`, `np.array([y, v])` and `max(y, 0)` never ask their arguments what to do, as
`np.sin(y)` does. So the copy calls a substitute, which follows the rule if an argument is traced,
and otherwise calls the library.
"""

import builtins
import inspect
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import ModuleType
from typing import Any

import numpy as np

from odearena.model import xp
from odearena.model.graph import Graph
from odearena.model.masked import Masked, NoRuleError
from odearena.model.numpy_rules.objects import rule_of_call, rule_of_product
from odearena.model.xp import RULES, Traced, by_rule, graph_in, held, is_constant

_PACKAGES = ("math", "numpy", "scipy")
_NUMBERS = (float, int, np.float64, np.int64)
# Objects of the classes in these modules have rules, or make objects that do.
_WITH_OBJECTS = ("scipy.interpolate", "scipy.sparse", "numpy.polynomial")


class Substitute:
    """It acts as the `original`, apart from what a subclass changes."""

    def __init__(self, original: Any, libraries: "Libraries") -> None:
        self._original = original
        self._libraries = libraries

    def __getattr__(self, name: str) -> Any:
        return self._libraries.substitute(getattr(self._original, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._libraries.call(self._original, *args, **kwargs)

    def __repr__(self) -> str:
        return repr(self._original)


class _Joiner(Substitute):
    """It stands for np.r_ or np.c_."""

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not graph_in(parts):
            return self._libraries.result(self._original[key])
        join = np.hstack if self._original is np.r_ else np.column_stack
        return by_rule(join, [np.r_[part] if isinstance(part, slice) else part for part in parts])


def _passed_on(function: Callable[..., Any], *, swap: bool = False) -> Callable[..., Any]:
    def method(self: Substitute, *others: Any) -> Any:
        operands = (*others, self) if swap else (self, *others)
        return self._libraries.call(function, *operands)

    return method


class _Object(Substitute):
    """It stands for a sparse matrix, an interpolant or a polynomial."""

    __array_ufunc__ = None  # so that an array on the left defers to the methods below

    __matmul__ = _passed_on(operator.matmul)
    __rmatmul__ = _passed_on(operator.matmul, swap=True)
    __mul__ = _passed_on(operator.mul)
    __rmul__ = _passed_on(operator.mul, swap=True)
    __add__ = _passed_on(operator.add)
    __radd__ = _passed_on(operator.add, swap=True)
    __sub__ = _passed_on(operator.sub)
    __rsub__ = _passed_on(operator.sub, swap=True)
    __truediv__ = _passed_on(operator.truediv)
    __neg__ = _passed_on(operator.neg)
    __getitem__ = _passed_on(operator.getitem)
    __setitem__ = _passed_on(operator.setitem)

    def dot(self, other: Any) -> Any:
        return self @ other if np.ndim(other) else self * other


class _Class(type):
    """The type of a class's substitute, which must still serve in `isinstance` and as a dtype."""

    _original: Any
    _make: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._make(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls._original)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls._original)

    def __getattr__(cls, name: str) -> Any:
        if name == "dtype" and cls._original in _NUMBERS:
            return np.dtype(cls._original)
        return getattr(cls._original, name)

    def __eq__(cls, other: object) -> bool:
        return bool(cls._original == original_of(other))

    def __hash__(cls) -> int:
        return hash(cls._original)


def _class_like(original: type, make: Callable[..., Any]) -> type:
    return _Class(original.__name__, (), {"_original": original, "_make": staticmethod(make)})


def original_of(value: Any) -> Any:
    """What a substitute stands for. Any other value is given as it is."""
    return value._original if isinstance(value, Substitute | _Class) else value


def _number(kind: type, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Traced) and not is_constant(args[0]):
        return args[0].item().astype(kind) if kind in (float, int) else args[0].astype(kind)
    return kind(*args, **kwargs)


def _extreme(builtin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A minimum or a maximum is a kink. Python's own would compare, which is a jump and a path."""
    if len(args) == 1 and isinstance(args[0], Traced) and args[0].ndim == 1 and not kwargs:
        return args[0].max() if builtin is max else args[0].min()
    entries = list(args[0] if len(args) == 1 else args)
    is_traced = any(isinstance(entry, Traced) for entry in entries)
    if not is_traced or "key" in kwargs or any(np.size(entry) != 1 for entry in entries):
        return builtin(entries, **kwargs)
    return reduce(xp.maximum if builtin is max else xp.minimum, entries)


def _isinstance(value: Any, classes: Any) -> bool:
    """A traced value is also of the type that it has when the function is called on numbers."""
    plain = value.stand_in if isinstance(value, Traced) else original_of(value)
    return isinstance(value, classes) or isinstance(plain, classes)


_BUILTINS: dict[str, Any] = {
    "min": partial(_extreme, min),
    "max": partial(_extreme, max),
    "isinstance": _isinstance,
    "float": _class_like(float, partial(_number, float)),
    "int": _class_like(int, partial(_number, int)),
}


class Libraries:
    """Makes the substitutes for one call of a function.

    With `holds_arrays`, each array that a library gives is a traced constant, which can be filled
    with traced values. Sparse matrices and interpolants then have substitutes too.
    """

    def __init__(self, graph: Graph, *, holds_arrays: bool) -> None:
        self._graph = graph
        self._holds_arrays = holds_arrays
        self.builtins = vars(builtins) | _BUILTINS

    def substitute(self, value: Any) -> Any:
        """The substitute for something of a library's, or the value itself if it needs none."""
        if isinstance(value, ModuleType):
            is_known = value.__name__.partition(".")[0] in _PACKAGES
            return Substitute(value, self) if is_known else value
        if isinstance(value, type):
            return self._for_class(value)
        if value is np.r_ or value is np.c_:
            return _Joiner(value, self)
        if value is min or value is max:
            return _BUILTINS[value.__name__]
        if self._has_rules(type(value)) or isinstance(value, np.ndarray):
            return self.result(value)
        if isinstance(value, np.ufunc) or (inspect.isroutine(value) and _is_of_a_library(value)):
            return Substitute(value, self)
        return value

    def _for_class(self, cls: type) -> type:
        if cls in _NUMBERS:
            return _class_like(cls, partial(_number, cls))
        return _class_like(cls, partial(self.call, cls)) if self._has_rules(cls) else cls

    def _has_rules(self, cls: type) -> bool:
        has_rules = str(cls.__module__).startswith(_WITH_OBJECTS) or cls is np.vectorize
        return self._holds_arrays and has_rules

    def result(self, value: Any) -> Any:
        """What the user's code gets for a library's result."""
        if not self._holds_arrays:
            return value
        if type(value) in (tuple, list):
            return type(value)(map(self.result, value))
        return _Object(value, self) if self._has_rules(type(value)) else held(self._graph, value)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a library's function, by its rule if an argument is traced."""
        if function in (math.fsum, np.fromiter) and args and isinstance(args[0], Iterator):
            args = (list(args[0]), *args[1:])
        if function is np.empty and self._holds_arrays:  # whose entries differ from call to call
            function = np.zeros
        is_passed_on = function is np.vectorize or function is np.piecewise  # they call back
        args = args if is_passed_on else tuple(map(original_of, args))
        kwargs = {name: original_of(value) for name, value in kwargs.items()}
        return self.result(_called(function, args, kwargs))


def _called(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = [*args, *kwargs.values()]
    if not graph_in(given) or any(isinstance(value, Masked) for value in given):
        try:
            return function(*args, **kwargs)
        except (NoRuleError, SystemError) as error:
            # A callback may give compiled code a traced value. This call is then the one to name.
            raise NoRuleError(*error.args if isinstance(error, NoRuleError) else ()) from None
    rule = rule_of_product(function, args) or rule_of_call(function)
    if rule and not is_constant(given):
        return rule(*args, **kwargs)
    if rule is None and function in RULES:
        return by_rule(function, *args, **kwargs)
    if is_constant(given):
        return xp.on_constants(function, args, kwargs)
    return function(*args, **kwargs)  # which works if it is made of functions that have rules


def _is_of_a_library(function: Any) -> bool:
    is_of_ufunc = isinstance(getattr(function, "__self__", None), np.ufunc)
    return is_of_ufunc or str(getattr(function, "__module__", "")).partition(".")[0] in _PACKAGES
