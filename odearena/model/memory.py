"""The memory of a traced array, which its views share and an assignment changes."""

import numpy as np

from odearena.model.arrays import Indices
from odearena.model.graph import Graph


class Memory:
    """The entries of a traced array, which start as those of one node.

    Each entry then remembers the node that was last written to it. So an assignment costs only as
    much as it writes, and a loop over the entries stays linear.

    Attributes:
        writes: The number of assignments so far, by which a view can tell that it is out of date.
    """

    def __init__(self, graph: Graph, node: int) -> None:
        self._graph = graph
        self._first = node
        self._sources: Indices | None = None  # the node of each entry, once any is written
        self._positions: Indices | None = None  # of each entry in its source
        self.writes = 0

    @property
    def places(self) -> Indices:
        """The flat positions of its entries, in the shape of the array that owns it."""
        return self._graph.places(self._first)

    def write(self, places: Indices, node: int) -> None:
        """Assigns the node to those places, to which it is broadcast as in NumPy."""
        if self._sources is None or self._positions is None:
            self._sources = np.full(self.places.size, self._first)
            self._positions = self.places.flatten()
        positions = np.empty(np.shape(places), np.intp)
        positions[...] = self._graph.places(node)
        self._sources[np.ravel(places)] = node
        self._positions[np.ravel(places)] = positions.ravel()
        self.writes += 1

    def read(self, places: Indices) -> int:
        """The node for what is now at those places."""
        graph = self._graph
        if self._sources is None or self._positions is None:
            return graph.take(self._first, places)
        sources = np.ravel(self._sources[places])
        if (sources == sources[0]).all():
            return graph.take(int(sources[0]), self._positions[places])
        # The entries are gathered source by source, and are then put back into their order.
        order = np.argsort(sources, kind="stable")
        distinct, starts = np.unique(sources[order], return_index=True)
        groups = np.split(np.ravel(self._positions[places])[order], starts[1:])
        parts = [
            graph.take(graph.as_number(source), positions)
            for source, positions in zip(distinct.tolist(), groups, strict=True)
        ]
        return graph.take(graph.concatenate(parts), np.argsort(order).reshape(np.shape(places)))
