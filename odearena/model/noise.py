"""How an observed column's readings are set against the model."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from odearena.model.arrays import Array
from odearena.model.graph import Graph
from odearena.model.terms import Term, call

# A backend sums squares. Where sigma is fitted, it is given √(r² + 2 log σ + LIFT) to square, which
# is real for any σ over 1e-43.
LIFT = 200.0
_CORNER = 1e-12  # in sigmas; nearer to 0 than this, the corner of |r| is rounded off


class Noise(NamedTuple):
    """The law of one column's errors.

    Attributes:
        sigma_node: The standard deviation, as a constant or an expression of the reading. It is 1
            if there is `fitted`.
        log: Whether the errors are those of the logarithm.
        period: The period of an angle, whose errors are taken the short way round.
        fitted: The node of a sigma that depends on the parameters or the state.
        laplace: Whether the errors follow Laplace's law. That needs its sigma in `fitted`.
    """

    sigma_node: int
    log: bool = False
    period: float | None = None
    fitted: int | None = None
    laplace: bool = False

    def residual(self, graph: Graph, output: int, reading: int) -> int:
        """The node of the residual.

        Its square is twice the reading's negative log-likelihood, but for sigma's own share.
        """
        predicted = Term(graph, output)
        observed = Term(graph, reading)
        if self.log:
            predicted = call("log", predicted)
            observed = call("log", observed)
        misfit = predicted - observed
        if self.period:
            per_radian = self.period / math.tau
            angle = misfit / per_radian
            misfit = per_radian * call("atan2", call("sin", angle), call("cos", angle))
        r = misfit / Term(graph, self.sigma_node if self.fitted is None else self.fitted)
        if not self.laplace:
            return r.node
        # The square of r √(2 / |r|) is 2 |r|.
        magnitude = call("sqrt", r * r + _CORNER**2)
        return (r * call("sqrt", 2 / magnitude)).node

    def difference(self, outputs: Array, readings: Array) -> Array:
        """The misfit of these numbers, before it is divided by sigma."""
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


class NoiseFields(TypedDict):
    """The fields of a Model that follow from its columns' outputs and noise."""

    output_nodes: tuple[int, ...]
    residual_nodes: tuple[int, ...]
    term_nodes: tuple[int, ...]
    sigmas: tuple[float, ...]
    noise: tuple[Noise, ...]


def noise_fields(graph: Graph, outputs: Sequence[int], noise: Sequence[Noise]) -> NoiseFields:
    """Adds the residuals of these outputs to the graph, and gives what a Model keeps of them."""
    zero = Term(graph, graph.constant(0))
    to_square: list[int] = []
    residuals: list[int] = []
    log_sigmas: list[int] = []
    for k, (output, law) in enumerate(zip(outputs, noise, strict=True)):
        r = Term(graph, law.residual(graph, output, graph.variable("readings", k)))
        if law.fitted is None:
            log_sigma = zero
            whole = r
        else:
            log_sigma = call("log", Term(graph, law.fitted))
            share_of_sigma = 2 * log_sigma + LIFT
            whole = call("sqrt", r * r + share_of_sigma)
        # In a gap the output need not be finite (the log of a concentration at t = 0).
        is_present = call("less", zero, Term(graph, graph.variable("weights", k)))
        to_square.append(call("where", is_present, whole, zero).node)
        residuals.append(call("where", is_present, r, zero).node)
        log_sigmas.append(call("where", is_present, log_sigma, zero).node)
    return NoiseFields(
        output_nodes=tuple(outputs),
        residual_nodes=tuple(to_square),
        term_nodes=(*residuals, *log_sigmas),
        sigmas=tuple(graph.value(law.sigma_node) or 1.0 for law in noise),
        noise=tuple(noise),
    )
