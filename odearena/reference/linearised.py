"""Parts of the model together with their first derivatives."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import generate
from odearena.model.derivative import derivatives, pull_back
from odearena.model.graph import Graph
from odearena.model.problem import Model

_Function = Callable[..., tuple[Array, Array]]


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
        sizes = {"y": self._states, "p": len(model.parameters), "t": 1, "u": graph.length("u")}
        starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        method = _by_pulling_back if graph.has_arrays(roots) else _by_entries
        self._function = method(graph, roots, signature, rows, starts, sum(sizes.values()))

    def __call__(self, *args: Array | float) -> tuple[Array, Array]:
        return self._function(*args)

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


def _by_entries(
    graph: Graph,
    roots: Sequence[int],
    signature: str,
    rows: bool,
    starts: dict[str, int],
    width: int,
) -> _Function:
    """One expression for each derivative that is not always zero."""
    leaves = [node for node in graph.needed(roots) if graph.nodes[node].op in starts]
    columns = [starts[graph.nodes[leaf].op] + int(graph.nodes[leaf].value) for leaf in leaves]
    entries = {
        row * width + columns[k]: node
        for row, found in enumerate(derivatives(graph, roots, leaves))
        for k, node in found.items()
    }
    count, filled = len(roots), np.array(list(entries), dtype=int)
    function = generate(graph, [*roots, *entries.values()], signature, "numpy", rows=rows)

    def linearise(*args: Array | float) -> tuple[Array, Array]:
        flat = function(*args)
        slopes = np.zeros((*flat.shape[:-1], count * width))
        slopes[..., filled] = flat[..., count:]
        return flat[..., :count], slopes.reshape(*flat.shape[:-1], count, width)

    return linearise


def _by_pulling_back(
    graph: Graph,
    roots: Sequence[int],
    signature: str,
    rows: bool,
    starts: dict[str, int],
    width: int,
) -> _Function:
    """Reverse mode, for all roots at once: the cost grows with the parameters, not their square."""
    seed = graph.variable("seed", 0, (len(roots),))
    blocks = pull_back(graph, graph.concatenate(roots), seed)
    values = generate(graph, roots, signature, "numpy", rows=rows)
    cotangents = [graph.concatenate([*blocks.values(), graph.constant(0)])]
    pulled = generate(graph, cotangents, f"{signature}, seed", "numpy", rows=rows, leading=["seed"])
    seeds, per_row = np.eye(len(roots)), [rows and name != "p" for name in signature.split(", ")]
    spans = [(starts[n.op] + int(n.value), n.size) for n in map(graph.nodes.__getitem__, blocks)]

    def linearise(*args: Array | float) -> tuple[Array, Array]:
        found = values(*args)
        spread = (np.expand_dims(a, 1) if has else a for a, has in zip(args, per_row, strict=True))
        flat, slopes, at = pulled(*spread, seeds), np.zeros((*found.shape, width)), 0
        for start, size in spans:
            slopes[..., start : start + size] += flat[..., at : at + size]
            at += size
        return found, slopes

    return linearise
