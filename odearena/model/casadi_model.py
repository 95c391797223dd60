"""The model for CasADi. Every array is a column of its entries, in NumPy's order."""

from collections.abc import Sequence
from typing import Literal

from odearena.model.codegen import Function
from odearena.model.graph import VARIABLES, Graph
from odearena.model.guard import guard_branches
from odearena.model.model import SIGNATURES, Model, ModelFunctions
from odearena.model.printing.casadi_dialect import CasadiPrinter

_MOST_EXPANDED = 2000  # entries of all nodes; up to here, single numbers beat matrix operations


def symbol_kind(model: Model) -> Literal["SX", "MX"]:
    """The class of CasADi's symbols with which this model is evaluated faster."""
    entries = sum(node.size for node in model.nodes if node.shape)
    return "MX" if entries > _MOST_EXPANDED else "SX"


def casadi_source(model: Model) -> ModelFunctions:
    """Prints the model as Python functions that take and give CasADi's columns, for one row.

    Each imports CasADi when it is called, so printing them does not need it.
    """
    graph = Graph(model.nodes)
    keeps_matrices = symbol_kind(model) == "MX"

    def printed(name: str, roots: Sequence[int], signature: str) -> Function:
        if keeps_matrices or graph.has_arrays(roots):
            roots = [graph.concatenate(roots)]
        printer = CasadiPrinter(graph, signature, name=name, labels=model.labels)
        return printer.compile(guard_branches(graph, roots))

    return ModelFunctions._make(printed(*definition) for definition in model.definitions)


def casadi_functions(model: Model) -> ModelFunctions:
    """Gives the model as CasADi functions, which CasADi can differentiate and integrate.

    Args:
        model: The model, or one that is derived from it, such as `model.events`.

    Returns:
        `initial(t, u, p)`, `rate(t, y, u, p)`, `outputs(t, y, u, p)` and
        `residuals(t, y, u, p, readings, weights)`, each a `casadi.Function`. They work on one row
        of data: t is a number, and every other argument and each result is a column.
    """
    import casadi

    graph = Graph(model.nodes)
    kind = getattr(casadi, symbol_kind(model))
    symbols = {name: kind.sym(name, graph.length(name)) for name in VARIABLES}
    symbols["t"] = kind.sym("t")

    functions = []
    for printed, signature in zip(casadi_source(model), SIGNATURES.values(), strict=True):
        arguments = [symbols[name] for name in signature.split(", ")]
        result = kind(printed(*arguments))
        functions.append(casadi.Function(printed.__name__, arguments, [result]))
    return ModelFunctions._make(functions)
