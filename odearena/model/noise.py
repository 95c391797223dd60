"""How an observed column's readings are set against the model."""

import math
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array
from odearena.model.graph import Graph


class Noise(NamedTuple):
    sigma_node: int  # a constant, or an expression of the reading
    log: bool = False
    period: float | None = None

    def residual(self, graph: Graph, output: int, reading: int) -> int:
        f = graph.apply
        if self.log:
            output, reading = f("log", output), f("log", reading)
        misfit = f("subtract", output, reading)
        if self.period:
            turn = graph.constant(self.period / math.tau)
            angle = f("divide", misfit, turn)
            misfit = f("multiply", turn, f("atan2", f("sin", angle), f("cos", angle)))
        return f("divide", misfit, self.sigma_node)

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
