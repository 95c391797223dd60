"""A graph that refuses an array beyond the limits, before it takes the memory for one."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from odearena.base.errors import InputError
from odearena.model.graph import Graph, Shape
from odearena.readers import limits


class TooLargeError(InputError):
    """A caller that knows the key can put that before `cause`."""

    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"{place}: {cause}")
        self.cause = cause


class BoundedGraph(Graph):
    """A constant array stores its entries, and a rearranged or broadcast one their positions."""

    def __init__(self, place: str) -> None:
        super().__init__()
        self._place = place
        self._stored = 0
        self._by_content: dict[tuple[Any, ...], int] = {}

    def array(self, values: ArrayLike) -> int:
        self._require_room(np.shape(values))
        return super().array(values)

    def apply(self, op: str, *args: int) -> int:
        shapes = {self.nodes[arg].shape for arg in args} - {()}
        if len(shapes) > 1:
            self._require_room(np.broadcast_shapes(*shapes))
        return super().apply(op, *args)

    def take(self, node: int, positions: ArrayLike) -> int:
        self._require_room(np.shape(positions))
        return super().take(node, positions)

    def matmul(self, a: int, b: int) -> int:
        self._require_room(self.shape(a)[:-1] + self.shape(b)[1:])
        return super().matmul(a, b)

    def concatenate(self, nodes: Iterable[int]) -> int:
        nodes = list(nodes)
        self._require_room((sum(self.nodes[node].size for node in nodes),))
        return super().concatenate(nodes)

    def _require_room(self, shape: Shape) -> None:
        if (size := math.prod(shape)) > limits.ENTRIES:
            cause = f"an array of the shape {shape} has {size:,} entries"
            raise TooLargeError(self._place, f"{cause}, and the limit is {limits.ENTRIES:,}")

    def _with_entries(self, op: str, args: tuple[int, ...], entries: NDArray[Any]) -> int:
        """A node takes five times the memory of an array, so one that is known is not made."""
        key = (op, args, entries.shape, hashlib.sha256(entries.tobytes()).digest())
        if key not in self._by_content:
            self._stored += entries.size
            if self._stored > limits.ENTRIES:
                raise TooLargeError(
                    self._place,
                    "the model's constant, rearranged and broadcast arrays come to over "
                    f"{limits.ENTRIES:,} entries, which is the limit",
                )
            self._by_content[key] = super()._with_entries(op, args, entries)
        return self._by_content[key]
