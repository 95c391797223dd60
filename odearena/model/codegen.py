"""Makes Python functions for NumPy, JAX or PyTorch from part of a graph.

Each function keeps its text in the attribute `source`. The only text of the user's in it is the
names of its variables, which `printing/names.py` reduces to letters, digits and underscores.
"""

import importlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

from odearena.model.graph import VARIABLES, Graph
from odearena.model.guard import guard_branches
from odearena.model.printing.array_dialects import (
    ArrayPrinter,
    JaxPrinter,
    NumPyPrinter,
    TorchPrinter,
)
from odearena.model.printing.floats import FloatsPrinter, ListsPrinter
from odearena.model.printing.names import NO_LABELS, Labels
from odearena.model.source import function_of

Framework = Literal["numpy", "jax", "torch"]
Function = Callable[..., Any]

_PRINTERS: dict[Framework, type[ArrayPrinter]] = {
    "numpy": NumPyPrinter,
    "jax": JaxPrinter,
    "torch": TorchPrinter,
}


def array_module(framework: Framework) -> Any:
    """The framework's module with NumPy's functions: `numpy`, `jax.numpy` or `torch`."""
    return importlib.import_module(_PRINTERS[framework].module)


def generate(
    graph: Graph,
    roots: Sequence[int],
    signature: str,
    framework: Framework,
    *,
    rows: bool = False,
    leading: Collection[str] = (),
    parts: Sequence[int] | None = None,
    name: str = "function",
    labels: Labels = NO_LABELS,
) -> Function:
    """Prints and compiles the function that gives the entries of the roots as one vector.

    Args:
        graph: The graph that has the roots. It may gain nodes.
        roots: The nodes to compute.
        signature: The function's arguments, such as "t, y, p". Each is one of VARIABLES.
        framework: The library whose arrays the function takes and gives.
        rows: Whether all arguments but p have leading axes.
        leading: Further arguments that have leading axes. All leading axes broadcast, and the
            result has them too.
        parts: If it is given, the function takes the result of `generate_split` in place of p.
        name: The function's name.
        labels: What the user calls the nodes, which is `Model.labels` for a model's graph.
    """
    if rows:
        leading = {*leading, *(variable for variable in VARIABLES if variable != "p")}
    has_arrays = graph.has_arrays(roots)
    roots = guard_branches(graph, [graph.concatenate(roots)] if has_arrays else roots)
    if framework == "numpy" and not has_arrays and not leading and parts is None:
        return _on_floats(FloatsPrinter, graph, roots, signature, name, labels)
    printer = _PRINTERS[framework](
        graph, signature, name=name, labels=labels, leading=leading, parts=parts
    )
    return printer.compile(roots)


def generate_split(
    graph: Graph,
    parts: Sequence[int],
    framework: Framework,
    *,
    of_first_row: bool = False,
    labels: Labels = NO_LABELS,
) -> Function:
    """Prints and compiles `split(p)`, which gives the values of some nodes of p as a tuple.

    Without any `parts`, the tuple holds p itself. p may have leading axes, which the parts keep.
    With `of_first_row`, only p[0] is split.
    """
    printer = _PRINTERS[framework](graph, "p", name="split", labels=labels, leading=["p"])
    return printer.compile_split(parts, of_first_row=of_first_row)


def generate_for_lists(
    graph: Graph, roots: Sequence[int], *, name: str, labels: Labels
) -> tuple[Function, Function]:
    """Prints `split(p)`, which makes a list, and a rate without arrays that takes that list.

    The rate's arguments are t, y, u and that list. It also takes u as a list, and it gives a list.
    """
    split = function_of("def split(p):\n    return p.tolist()")
    roots = guard_branches(graph, roots)
    return split, _on_floats(ListsPrinter, graph, roots, "t, y, u, p", name, labels)


def _on_floats(
    printer: type[FloatsPrinter],
    graph: Graph,
    roots: Sequence[int],
    signature: str,
    name: str,
    labels: Labels,
) -> Function:
    in_numpy = NumPyPrinter(graph, signature, name=f"{name}_in_numpy", labels=labels).compile(roots)
    return printer(graph, signature, in_numpy, name=name, labels=labels).compile(roots)
