"""How an observed column's readings are set against the model."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Array
from odearena.model.graph import Graph

# A backend sums squares. Where sigma is fitted, it is given √(r² + 2 log σ + LIFT) to square, which
# is real for any σ over 1e-43.
LIFT = 200.0
_CORNER = 1e-12  # of a sigma, within which |r| is rounded


class Noise(NamedTuple):
    sigma_node: int  # a constant, or an expression of the reading; 1 if there is `fitted`
    log: bool = False
    period: float | None = None
    fitted: int | None = None  # the node of a sigma that depends on the parameters or the state
    laplace: bool = False  # which needs its sigma in `fitted`

    def residual(self, graph: Graph, output: int, reading: int) -> int:
        """Its square is twice the reading's negative log-likelihood, but for sigma's own share."""
        f = graph.apply
        if self.log:
            output, reading = f("log", output), f("log", reading)
        misfit = f("subtract", output, reading)
        if self.period:
            turn = graph.constant(self.period / math.tau)
            angle = f("divide", misfit, turn)
            misfit = f("multiply", turn, f("atan2", f("sin", angle), f("cos", angle)))
        r = f("divide", misfit, self.sigma_node if self.fitted is None else self.fitted)
        if not self.laplace:
            return r
        size = f("sqrt", f("add", f("multiply", r, r), graph.constant(_CORNER**2)))
        return f("multiply", r, f("sqrt", f("divide", graph.constant(2), size)))

    def difference(self, outputs: Array, readings: Array) -> Array:
        """The same for numbers, before it is divided by sigma."""
        gap = np.log(outputs) - np.log(readings) if self.log else outputs - readings
        return gap - self.period * np.round(gap / self.period) if self.period else gap

    def centre(self, readings: Array, weights: Array) -> float:
        """The constant that fits the readings best."""
        if self.period:
            mean = np.average(np.exp(1j * math.tau * readings / self.period), weights=weights)
            return float(np.angle(mean) * self.period / math.tau)
        if self.log:
            return float(np.exp(np.average(np.log(readings), weights=weights)))
        return float(np.average(readings, weights=weights))


def noise_fields(graph: Graph, outputs: Sequence[int], noise: Sequence[Noise]) -> dict[str, Any]:
    """Those of a Model that follow from its columns' outputs and noise."""
    f, zero = graph.apply, graph.constant(0)
    squared: list[int] = []
    residuals: list[int] = []
    logs: list[int] = []
    for k, (output, each) in enumerate(zip(outputs, noise, strict=True)):
        r = whole = each.residual(graph, output, graph.variable("readings", k))
        log = zero if each.fitted is None else f("log", each.fitted)
        if each.fitted is not None:
            rest = f("add", f("multiply", graph.constant(2), log), graph.constant(LIFT))
            whole = f("sqrt", f("add", f("multiply", r, r), rest))
        # In a gap the output need not be finite (the log of a concentration at t = 0).
        present = f("less", zero, graph.variable("weights", k))
        for nodes, node in ((squared, whole), (residuals, r), (logs, log)):
            nodes.append(f("where", present, node, zero))
    return {
        "output_nodes": tuple(outputs),
        "residual_nodes": tuple(squared),
        "term_nodes": (*residuals, *logs),
        "sigmas": tuple(graph.value(each.sigma_node) or 1.0 for each in noise),
        "noise": tuple(noise),
    }
