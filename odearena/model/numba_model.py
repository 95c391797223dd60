"""The model, and its forward sensitivities, as loops for Numba to compile."""

from functools import cache
from typing import Any, NamedTuple

from odearena.model.codegen import Function
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.model.printing.kernels import KernelPrinter
from odearena.model.printing.sines import sin_and_cos


class Kernels(NamedTuple):
    """Functions for one row of data, each of which writes its m values to `out`.

    t is a number, and every other argument is a vector. `scratch` is theirs to use, and needs
    `scratch_size` entries. With n states and P parameters, the sensitivities follow the values:
    y has ∂y[i]/∂p[k] at n + i × P + k, and `out` has ∂out[i]/∂p[k] at m + i × P + k.
    """

    initial: Function  # (t, u, p, scratch, out)
    rate: Function  # (t, y, u, p, scratch, out)
    outputs: Function  # (t, y, u, p, scratch, out)
    residuals: Function  # (t, y, u, p, readings, weights, scratch, out)
    scratch_size: int


def jit(function: Function, **options: bool) -> Any:
    import numba

    return numba.njit(function, error_model="numpy", fastmath={"contract"}, **options)


def inlined(kernel: Function) -> Any:
    """Compiles without reference counts, which would cost more than a small model does."""
    _register_sines()
    return jit(kernel, forceinline=True, _nrt=False)


@cache
def _register_sines() -> None:
    """Lets compiled code call `sin_and_cos`, which is a plain function."""
    from numba.extending import register_jitable

    register_jitable(error_model="numpy", fastmath={"contract"}, forceinline=True)(sin_and_cos)


def numba_source(model: Model, *, sensitivities: bool) -> Kernels:
    """Prints the kernels of `numba_kernels` as plain Python functions, which needs no Numba."""
    functions = []
    scratch_size = 0
    for name, roots, signature in model.definitions:
        printer = KernelPrinter(
            Graph(model.nodes),
            signature,
            name=name,
            labels=model.labels,
            states=len(model.states),
            parameters=len(model.parameters),
        )
        functions.append(printer.compile(roots, sensitivities=sensitivities))
        scratch_size = max(scratch_size, printer.scratch_size)
    return Kernels._make([*functions, scratch_size])


def numba_kernels(model: Model, *, sensitivities: bool) -> Kernels:
    """Gives the model as functions that Numba compiles, and inlines into a compiled caller.

    Args:
        model: The model, or one that is derived from it, such as `model.events`.
        sensitivities: Whether y holds ∂y/∂p after the state, and each function writes the total
            derivatives of its values by p after those values.

    Returns:
        `initial(t, u, p, scratch, out)`, `rate(t, y, u, p, scratch, out)`, `outputs` with the same
        arguments, and `residuals(t, y, u, p, readings, weights, scratch, out)`. Each works on one
        row of data, writes to the vector `out`, and needs `scratch_size` entries in the vector
        `scratch`. With m values and P parameters, ∂out[i]/∂p[k] is at m + i × P + k, and y is laid
        out in the same way.
    """
    source = numba_source(model, sensitivities=sensitivities)
    return Kernels(
        initial=inlined(source.initial),
        rate=inlined(source.rate),
        outputs=inlined(source.outputs),
        residuals=inlined(source.residuals),
        scratch_size=source.scratch_size,
    )
