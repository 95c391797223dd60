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
from time import perf_counter
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.graph import Graph
from odearena.model.printing.llvm import FUNCTION, LlvmPrinter, operation_count
from odearena.model.printing.llvm_routines import translated
from odearena.model.vectorised import Vectorised, shape_of_points, vectorised

# Each number may take a place on the stack, of which a thread may have only a few megabytes.
_MOST_OPERATIONS = 150_000
# For each node of the graph. With larger arrays, NumPy's own loops are faster.
_OPERATIONS_AT_MANY_POINTS = 12
_OPERATIONS_AT_ONE_POINT = 300
_OLDEST_LLVMLITE = (0, 45)
_OPTIMISED_AFTER_S = 0.1  # of running the routines, which is about what optimising them takes


@cache
def is_available() -> bool:
    """Whether code can be compiled here. On Windows, a large frame would need a runtime's help."""
    if sys.platform == "win32" or not find_spec("llvmlite"):
        return False
    import llvmlite

    return tuple(map(int, llvmlite.__version__.split(".")[:2])) >= _OLDEST_LLVMLITE


def _compiled(text: str, *, has_variables: bool = False, level: int = 0) -> Any:
    """Returns the engine that has the module's code, which lasts only as long as that does."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly(text)
    target = llvm.Target.from_default_triple()
    if has_variables:
        features = llvm.get_host_cpu_features().flatten()
        machine = target.create_target_machine(llvm.get_host_cpu_name(), features, level, jit=True)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # which moves the variables from the stack to registers
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    else:
        machine = target.create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


class MachineCode:
    """A compiled function that can be called as the result of `vectorised` is."""

    def __init__(
        self, graph: Graph, roots: Sequence[int], signature: str, shared: Sequence[str] = ("p",)
    ) -> None:
        variables = signature.split(", ")
        printer = LlvmPrinter(graph, variables)
        self._engine = _compiled(printer.module(roots, graph.needed(roots)))
        pairs = [ctypes.c_void_p, ctypes.c_int64] * len(variables)
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, *pairs)
        self.kernel = prototype(self._engine.get_function_address(FUNCTION))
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
        self.kernel(math.prod(points), out.ctypes.data, *arguments)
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
        call = partial(self.kernel, ctypes.c_int64(1), out_pointer, *pairs)
        call.owner = self  # type: ignore[attr-defined]  # and this the code
        return call


class Packed(NamedTuple):
    """A record as the routines read it, with one word for each field."""

    words: Indices
    fields: list[object]  # which keeps alive what the words point to


class Routines:
    """The functions of a module, as `llvm_routines.py` translates them.

    They are optimised once they have run for a while. That changes none of their results.
    """

    def __init__(self, module: ModuleType) -> None:
        self._text = translated(module)
        self._engine = _compiled(self._text, has_variables=True)
        self._seconds_until_optimised = _OPTIMISED_AFTER_S

    def call(self, name: str, *args: object) -> int:
        """Calls the routine of that name, which returns an int and takes no float."""
        if self._seconds_until_optimised < 0:
            self._seconds_until_optimised = math.inf
            self._engine = _compiled(self._text, has_variables=True, level=1)
        engine = self._engine  # which another thread may replace meanwhile
        arguments = self.packed(args)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(args))
        began = perf_counter()
        result: int = prototype(engine.get_function_address(name))(*arguments.words.tolist())
        self._seconds_until_optimised -= perf_counter() - began
        return result

    @classmethod
    def packed(cls, record: tuple[object, ...]) -> Packed:
        """Packs a record, which spares doing so in each call that takes it."""
        fields = [
            cls.packed(field) if isinstance(field, tuple) and type(field) is not Packed else field
            for field in record
        ]
        return Packed(np.array([*map(_word, fields)], np.int64), fields)


def _word(field: Any) -> int:
    match field:
        case np.ndarray():
            assert field.flags.c_contiguous and field.itemsize == 8
            return field.ctypes.data
        case int():
            return field
        case float():
            return int(np.float64(field).view(np.int64))
        case Packed():
            return field.words.ctypes.data
    return ctypes.cast(field, ctypes.c_void_p).value or 0  # a kernel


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
    most_per_node = _OPERATIONS_AT_ONE_POINT if at_one_point else _OPERATIONS_AT_MANY_POINTS
    most = min(most_per_node * len(needed), _MOST_OPERATIONS)
    return bool(needed) and operation_count(graph, needed) <= most


def for_many_points(
    graph: Graph, roots: Sequence[int], signature: str, shared: Sequence[str] = ("p",)
) -> Vectorised:
    """Returns what `vectorised` would, in machine code where that is faster."""
    evaluator = MachineCode if is_worth_compiling(graph, roots) else vectorised
    return evaluator(graph, roots, signature, shared)
