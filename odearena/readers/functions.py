"""Traces a user's function into the graph, and checks the trace against the function itself."""

import inspect
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from types import CodeType
from typing import Any

import numpy as np

from odearena.base.errors import one_line, suggest
from odearena.model.arrays import Array
from odearena.model.graph import Graph
from odearena.model.model import Parameter
from odearena.model.xp import Traced, is_mask
from odearena.readers.expression import ExpressionError, UnknownNameError, require_finite_parts
from odearena.readers.modules.module import UsersModule
from odearena.readers.points import Point
from odearena.readers.python_file import located
from odearena.readers.tracing.errors import UntraceableError
from odearena.readers.tracing.in_framework import FrameworkFunction
from odearena.readers.tracing.plain import FunctionFailedError, PlainTrace, trace_call

# The range of the variables at each point, and whether the parameters are near their guesses.
_POINTS = ((0.1, 0.9, True), (-2.0, 2.0, False), (1.0, 12.0, False), (20.0, 2000.0, True))
# A function with branches is checked at these too, so that more of its paths are taken.
_FURTHER_POINTS = 3 * ((-1.0, 1.0, True), (0.0, 3.0, True), (-9.0, 9.0, True), (0.0, 99.0, True))
_AGREEMENT = 1000  # times the rounding of one operation
_STATE = (
    "so it keeps or draws something, such as a counter, a changed array or a random number; "
    "make it depend on its arguments alone, and if it uses a value that another function has "
    "stored, make that a definition"
)


class Tracer:
    """`names` and `modules` are those that have been declared so far, and `definitions` all."""

    def __init__(
        self,
        graph: Graph,
        names: Mapping[str, int],
        modules: Mapping[str, UsersModule],
        definitions: Container[str],
    ) -> None:
        self._graph = graph
        self._names = names
        self._modules = modules
        self._definitions = definitions
        self._masks: set[str] = set()  # the definitions whose functions gave one
        # For each function that stores something, this calls it on plain numbers at a point.
        self._storing: list[Callable[[Point], object]] = []
        self.parameters: Sequence[Parameter] = ()  # the fitted ones, once they are all known

    def trace(self, function: Callable[..., Any], defines: str | None = None) -> int:
        """The node for what the function returns. Its arguments are looked up by their names."""
        nodes, modules = self._arguments(function, defines)
        code = _code_of(function)
        in_framework: FrameworkFunction | None = None  # if it fails on plain traced values

        def traced(points: Sequence[Point]) -> PlainTrace:
            nonlocal in_framework
            # If it reads what an earlier function stores, its trace depends on these points.
            for call, point in product(self._storing, points):
                with suppress(Exception, SystemExit):
                    call(point)
            arguments = {name: self._traced(name, node) for name, node in nodes.items()}
            try:
                if in_framework is None:
                    try:
                        return trace_call(self._graph, function, (), arguments | modules)
                    except UntraceableError as error:
                        in_framework = FrameworkFunction.after(error, function, modules)
                return in_framework.traced(self._graph, arguments)
            except FunctionFailedError as failure:
                if isinstance(failure.error, ExpressionError):  # which says all there is
                    raise failure.error from None
                raise ExpressionError(located(failure.error, code.co_filename)) from None
            except UntraceableError as error:
                raise ExpressionError(f"the function {error}") from None

        first = traced(self._points[:1])
        root = first.result.node
        require_finite_parts(self._graph, root)
        points = self._points if first.has_branches else self._points[: len(_POINTS)]
        called_at = partial(self._called_at, in_framework or function, nodes, modules)
        cause = self._difference(called_at, nodes, root, points, must_run=bool(in_framework))
        try:
            if traced(self._points[1 : len(_POINTS)]).result.node != root:
                cause = f"gives another result when it is called again, {_STATE}"
        except ExpressionError as error:
            cause = f"fails when it is called again ({error}), {_STATE}"
        if cause:
            place = f"line {code.co_firstlineno} of {code.co_filename}"
            raise ExpressionError(f"the function on {place} {cause}")
        if defines and is_mask(first.result):
            self._masks.add(defines)
        if first.stores:
            self._storing.append(called_at)
        return root

    def _arguments(
        self, function: Callable[..., Any], defines: str | None
    ) -> tuple[dict[str, int], dict[str, UsersModule]]:
        nodes: dict[str, int] = {}
        modules: dict[str, UsersModule] = {}
        time = self._graph.variable("t")
        for name, argument in inspect.signature(function).parameters.items():
            if name in self._modules:
                modules[name] = self._modules[name]
            elif name in self._names or name == "t":
                nodes[name] = self._names.get(name, time)
            elif argument.default is argument.empty or (
                name in self._definitions and name != defines  # a default must not stand in for it
            ):
                advice = suggest(name, ["t", *self._names, *self._modules])
                raise UnknownNameError(f"unknown name {name!r}; {advice}", name)
        return nodes, modules

    def _dtype(self, name: str) -> type:
        return bool if name in self._masks else float

    def _traced(self, name: str, node: int) -> Traced:
        return Traced(self._graph, node, np.zeros(self._graph.shape(node), self._dtype(name))[()])

    @cached_property
    def _points(self) -> list[Point]:
        guess = np.array([each.guess for each in self.parameters])
        return [
            Point(self._graph, seed, low, high, guess if is_near else None)
            for seed, (low, high, is_near) in enumerate(_POINTS + _FURTHER_POINTS)
        ]

    def _difference(
        self,
        called_at: Callable[[Point], tuple[Any, bool]],
        nodes: Mapping[str, int],
        root: int,
        points: Sequence[Point],
        *,
        must_run: bool,
    ) -> str | None:
        """How the function differs from its trace, if it does.

        Where it is undefined, there is nothing to compare. If only a part of it is, the graph
        may have simplified that away, as in 0 * log(y) < 1, so any sound point overrules this one.
        With `must_run`, it may not fail at every point.
        """
        doubts: list[str | None] = []
        failures: list[BaseException] = []
        for point in points:
            *values, found = point.values([*nodes.values(), root])
            is_sound = all(np.isfinite(value).all() for value in values)
            try:
                result, is_defined = called_at(point)
            except (Exception, SystemExit) as error:  # as where it is undefined
                failures.append(error)
                continue
            cause = self._compared(result, found, point, root, [*nodes.values()])
            if cause and is_sound and is_defined:
                return cause
            if cause or (is_sound and is_defined):
                doubts.append(cause)
        if must_run and len(failures) == len(points):
            return f"cannot be checked, since it fails on plain arrays: {one_line(failures[0])}"
        return doubts[0] if doubts and all(doubts) else None

    def _called_at(
        self,
        function: Callable[..., Any] | FrameworkFunction,
        nodes: Mapping[str, int],
        modules: Mapping[str, UsersModule],
        point: Point,
    ) -> tuple[Any, bool]:
        arguments: dict[str, Any] = {
            name: np.array(value, self._dtype(name), order="C")[()]
            for name, value in zip(nodes, point.values([*nodes.values()]), strict=True)
        }
        if isinstance(function, FrameworkFunction):
            weights = point.values([module.traced_weights().node for module in modules.values()])
            return _called(partial(function.at, arguments, weights), {})
        arguments |= {name: partial(module.at, point) for name, module in modules.items()}
        return _called(function, arguments)

    def _compared(
        self, result: Any, found: Array, point: Point, root: int, inputs: Sequence[int]
    ) -> str | None:
        try:
            wanted = np.asarray(result, dtype=float)
        except (TypeError, ValueError):
            return "gives no numbers when it is called on plain NumPy numbers"
        if wanted.shape != found.shape:
            ours, theirs = (f"the shape {each.shape}" for each in (found, wanted))
        else:
            with np.errstate(all="ignore"):
                gap = np.abs(found - wanted)
                rounding = _AGREEMENT * float(np.finfo(float).eps)
                differs = np.isfinite(wanted) & ~(gap <= rounding * np.abs(wanted))
                if differs.any():
                    differs &= ~self._is_rounding(gap, point, root, inputs)
            if not differs.any():
                return None
            ours, theirs = (f"{each[differs][0]:.10g}" for each in (np.asarray(found), wanted))
        return (
            f"gives {theirs} on plain NumPy numbers where its trace gives {ours}; make it depend "
            "on its arguments' values alone, and not on their types or on earlier calls"
        )

    def _is_rounding(self, gap: Array, point: Point, root: int, inputs: Sequence[int]) -> Any:
        """NumPy computes in float32 where a mask meets such a constant, and the graph does not."""
        graph = self._graph
        has_masks = any(graph.nodes[k].op == "where" for k in graph.needed([root], set(inputs)))
        rounding = np.finfo(np.float32).eps if has_masks else 10 * np.finfo(float).eps
        error = point.rounding_error(root, inputs, float(rounding))
        return np.isinf(error) | (gap <= 100 * error)


def _code_of(function: Any) -> CodeType:
    """The code behind a function, a method, a `partial` or an object that can be called."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _code_of(function.func)
    for holder in (function, type(function).__call__):
        if isinstance(code := getattr(holder, "__code__", None), CodeType):
            return code
    raise ExpressionError(f"{function!r:.60} is not written in Python; call it from a function")


def _called(function: Callable[..., Any], arguments: Mapping[str, Any]) -> tuple[Any, bool]:
    """Its result, and whether each of its operations had a finite one."""
    faults: list[str] = []
    with (
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="call", under="ignore", call=lambda fault, _: faults.append(fault)),
    ):
        result = function(**arguments)
    return result, not faults
