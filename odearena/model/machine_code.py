"""Compiles part of a graph to machine code, if llvmlite is installed.

Nothing is optimised. That takes about 3 µs for each instruction, which is less than building the
graph did, and the code is still tens of times as fast as NumPy on a few points. It also leaves
the arithmetic exactly as the graph has it.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.graph import Graph
from odearena.model.printing.llvm import FUNCTION, LlvmPrinter, operation_count
from odearena.model.vectorised import Vectorised, shape_of_points, vectorised

# Each number may take a place on the stack, of which a thread may have only a few megabytes.
_MOST_OPERATIONS = 150_000
# For each node of the graph. With larger arrays, NumPy's own loops are faster.
_OPERATIONS_AT_MANY_POINTS = 12
_OPERATIONS_AT_ONE_POINT = 300


@cache
def is_available() -> bool:
    """Whether code can be compiled here. On Windows, a large frame would need a runtime's help."""
    return sys.platform != "win32" and find_spec("llvmlite") is not None


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


class MachineCode:
    """A compiled function that can be called as the result of `vectorised` is."""

    def __init__(
        self, graph: Graph, roots: Sequence[int], signature: str, shared: Sequence[str] = ("p",)
    ) -> None:
        variables = signature.split(", ")
        printer = LlvmPrinter(graph, variables)
        llvm = _llvm()
        module = llvm.parse_assembly(printer.module(roots, graph.needed(roots)))
        machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
        self._engine = llvm.create_mcjit_compiler(module, machine)  # which owns the code
        self._engine.finalize_object()
        pairs = [ctypes.c_void_p, ctypes.c_int64] * len(variables)
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, *pairs)
        self._function = prototype(self._engine.get_function_address(FUNCTION))
        self.size = printer.size
        self._lengths = list(printer.lengths.values())
        self._is_time = [variable == "t" for variable in variables]
        self._ends = [
            (k, None if variable == "t" else -1)
            for k, variable in enumerate(variables)
            if variable not in shared
        ]

    def __call__(self, *args: Any) -> Array:
        arrays = [np.asarray(arg, np.float64, order="C") for arg in args]
        points = shape_of_points(arrays, self._ends)
        out = np.empty((*points, self.size))
        if not out.size:
            return out
        arguments = []
        for k, length in enumerate(self._lengths):
            if not length:
                arguments += [0, 0]
                continue
            array = arrays[k][..., None] if self._is_time[k] else arrays[k]
            width = _checked_width(array, length)
            if array.size == width:
                width = 0  # all points share it
            elif array.shape[:-1] != points:
                array = arrays[k] = np.broadcast_to(array, (*points, width)).copy()
            arguments += [array.ctypes.data, width]
        self._function(math.prod(points), out.ctypes.data, *arguments)
        return out

    def bound(self, out: Array, *vectors: Array) -> Callable[[], None]:
        """Returns a call for one point, which reads these very vectors and writes to `out`.

        It costs a fraction of a microsecond. Here the time too is a vector, of one entry.
        """
        arguments: list[Any] = []
        for vector, length in zip([out, *vectors], [self.size, *self._lengths], strict=True):
            assert vector.dtype == np.float64 and vector.flags.c_contiguous
            _checked_width(vector, length)
            # Such a pointer keeps its array alive.
            arguments += [vector.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(0)]
        out_pointer, _, *pairs = arguments
        call = partial(self._function, ctypes.c_int64(1), out_pointer, *pairs)
        call.owner = self  # type: ignore[attr-defined]  # and this the code
        return call


def _checked_width(array: Array, length: int) -> int:
    """The machine code checks no index, so an array that is too short must not get there."""
    width: int = array.shape[-1]
    if width < length:
        raise IndexError(f"an argument has {width} entries, and {length} are needed")
    return width


def is_worth_compiling(graph: Graph, roots: Sequence[int], *, at_one_point: bool = False) -> bool:
    """Whether machine code for the roots can be had, and would be faster than NumPy."""
    if not is_available():
        return False
    needed = graph.needed(roots)
    has_work = any(graph.nodes[node].args for node in needed)
    most_per_node = _OPERATIONS_AT_ONE_POINT if at_one_point else _OPERATIONS_AT_MANY_POINTS
    most = min(most_per_node * len(needed), _MOST_OPERATIONS)
    return has_work and operation_count(graph, needed) <= most


def for_many_points(
    graph: Graph, roots: Sequence[int], signature: str, shared: Sequence[str] = ("p",)
) -> Vectorised:
    """Returns what `vectorised` would, in machine code where that is faster."""
    evaluator = MachineCode if is_worth_compiling(graph, roots) else vectorised
    return evaluator(graph, roots, signature, shared)
