"""The model, and its forward sensitivities, as loops for Numba to compile."""

from typing import NamedTuple

from odearena.model.codegen import Function
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.model.printing.kernels import KernelPrinter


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
    import numba

    # Without reference counts, which would cost more than a small model's arithmetic.
    jit = numba.njit(error_model="numpy", fastmath={"contract"}, _nrt=False, forceinline=True)
    source = numba_source(model, sensitivities=sensitivities)
    return Kernels(
        initial=jit(source.initial),
        rate=jit(source.rate),
        outputs=jit(source.outputs),
        residuals=jit(source.residuals),
        scratch_size=source.scratch_size,
    )
