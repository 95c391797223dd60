"""Parts of the model together with their first derivatives."""

from collections.abc import Sequence

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import generate
from odearena.model.derivative import derivatives
from odearena.model.graph import Graph
from odearena.model.problem import Model


class Linearised:
    """Gives the roots' values, and their derivatives by the columns [y…, p…, t, u…]."""

    def __init__(
        self,
        model: Model,
        roots: Sequence[int],
        signature: str,
        *,
        rows: bool = False,
        graph: Graph | None = None,  # one that extends the model's
    ) -> None:
        graph = graph or Graph(model.nodes)
        self._states = len(model.states)
        self._through = self._states + len(model.parameters)
        inputs = sum(node.op == "u" for node in model.nodes)
        sizes = {"y": self._states, "p": len(model.parameters), "t": 1, "u": inputs}
        leaves = [graph.variable(name, k) for name, size in sizes.items() for k in range(size)]
        entries = {
            row * len(leaves) + column: node
            for row, found in enumerate(derivatives(graph, roots, leaves))
            for column, node in found.items()
        }
        self._shape = (len(roots), len(leaves))
        self._filled = np.array(list(entries), dtype=int)
        self._function = generate(graph, [*roots, *entries.values()], signature, "numpy", rows=rows)

    def __call__(self, *args: Array | float) -> tuple[Array, Array]:
        flat = self._function(*args)
        count, width = self._shape
        slopes = np.zeros((*flat.shape[:-1], count * width))
        slopes[..., self._filled] = flat[..., count:]
        return flat[..., :count], slopes.reshape(*flat.shape[:-1], count, width)

    def by_state(self, slopes: Array) -> Array:
        return slopes[..., : self._states]

    def by_parameter(self, slopes: Array) -> Array:
        return slopes[..., self._states : self._through]

    def along_time(self, slopes: Array, y_dot: Array, u_dot: Array) -> Array:
        """The total derivative by t."""
        rest = slopes[..., self._through :]
        total: Array = self.by_state(slopes) @ y_dot + rest @ np.append(1.0, u_dot)
        return total

    def total(self, slopes: Array, sensitivity: Array) -> Array:
        """The total derivative by p, given the sensitivity ∂y/∂p."""
        by_state = self.by_state(slopes)
        product: Array = by_state @ sensitivity
        if not np.isfinite(product).all():  # an exact zero beats an infinite slope
            terms = by_state[..., None] * sensitivity[..., None, :, :]
            product = np.where(sensitivity[..., None, :, :] == 0, 0.0, terms).sum(axis=-2)
        return product + self.by_parameter(slopes)
