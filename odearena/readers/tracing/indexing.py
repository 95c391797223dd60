"""Operations that pick, arrange or overwrite entries.

The framework itself says which entry goes where: its operation is run on the entries' numbers.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from odearena.model import xp
from odearena.model.arrays import Array, Indices
from odearena.model.xp import Traced
from odearena.readers.tracing import operations as ops

_MOST_CANDIDATES = 10_000  # among which an index that varies may choose


def moved(operands: Sequence[Any], how: Callable[[list[Array]], Sequence[Any]]) -> list[Any]:
    """For an operation that only picks and arranges entries, or fills in zeros.

    `how` is the framework's own. It is given each entry's number, from 1 on, in its place.
    """
    shapes = [np.shape(operand) for operand in operands]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    numbers = np.split(np.arange(1.0, ends[-1] + 1), ends[:-1])
    results = how([part.reshape(shape) for part, shape in zip(numbers, shapes, strict=True)])
    parts = [x.reshape(-1) for x, part in zip(operands, numbers, strict=True) if len(part)]

    def taken(result: Any) -> Any:
        if np.isnan(result).any():
            raise ValueError("an index is out of range")
        places = np.asarray(result).astype(np.intp) - 1
        if not places.size:
            return np.zeros(places.shape)
        pool = parts + ([np.zeros(1, bool)] if places.min() < 0 else [])  # at −1
        return (pool[0] if len(pool) == 1 else xp.concatenate(pool))[places]

    return [taken(result) for result in results]


def accumulated(base: Any, targets: Indices, updates: Any, combine: str) -> Any:
    """Combines each update with the entry of `base` that is its target, which may have several.

    Args:
        base: The array before.
        targets: For each update, a flat position in `base`, or −1 if it is dropped.
        updates: An array that broadcasts to the shape of `targets`.
        combine: "add" or "mul".
    """
    flat = np.ravel(targets)
    order = np.argsort(flat, kind="stable")
    order = order[flat[order] >= 0]
    if not len(order):
        return base
    ranks = np.arange(len(order)) - np.searchsorted(flat[order], flat[order])
    places = np.full((math.prod(base.shape), ranks.max() + 1), -1)
    places[flat[order], ranks] = order
    neutral = np.zeros(1) if combine == "add" else np.ones(1)
    pool = xp.concatenate([ops.broadcast(updates, np.shape(targets)).reshape(-1), neutral])
    terms = pool[places.reshape(*base.shape, -1)]
    return base + ops.total(terms) if combine == "add" else base * ops.product(terms)


def settled(index: Any) -> Any:
    """The index as plain whole numbers, if it does not vary after all."""
    values = index.graph.values(index.node) if isinstance(index, Traced) else None
    return index if values is None else values.astype(int)


def looked_up(
    table: Any,
    indices: Sequence[Any],
    lengths: Sequence[int],
    how: Callable[[Array, list[Indices]], Any],
) -> Any:
    """Picks entries by indices of which some vary, as a sum over all that those could pick.

    Args:
        table: The array from which it picks.
        indices: Arrays of whole numbers. One that varies is clipped to its range.
        lengths: For each of those, how many values it can take, from 0 on.
        how: The framework's operation, given numbers in place of the table and constant indices.
    """
    numbers = np.arange(float(math.prod(table.shape))).reshape(table.shape)
    varying = [k for k, index in enumerate(indices) if isinstance(index, Traced)]
    lowest = [np.zeros(x.shape, int) if isinstance(x, Traced) else x for x in indices]
    varying = [k for k in varying if lengths[k] > 1]
    _require_few([lengths[k] for k in varying])
    start = np.asarray(how(numbers, lowest)).astype(np.intp)

    def shift(k: int, index: Indices) -> Indices:
        """How far each entry of the result moves in the table if the index k takes these values."""
        shifted: Indices = np.asarray(how(numbers, [*lowest[:k], index, *lowest[k + 1 :]]))
        return shifted.astype(np.intp) - start

    places = start
    weights: list[Any] = []
    for k in varying:
        index = indices[k]
        # Which of its entries serves each entry of the result is found bit by bit.
        counting = np.arange(math.prod(index.shape)).reshape(index.shape)
        serving = np.zeros(start.shape, np.intp)
        for bit in range((counting.size - 1).bit_length()):
            serving += (shift(k, (counting >> bit) & 1) != 0) << bit
        unit_axes = (1,) * len(weights)
        step = shift(k, np.ones(index.shape, int)).reshape(*start.shape, *unit_axes, 1)
        places = places[..., None] + step * np.arange(lengths[k])
        weight = _one_hot(index.reshape(-1), lengths[k])[serving]
        weights.append(weight.reshape(*start.shape, *unit_axes, lengths[k]))
    picked = table.reshape(-1)[places]
    for weight in reversed(weights):
        picked = ops.total(picked * weight)
    return picked


def _one_hot(index: Any, length: int) -> Any:
    """On a new last axis, it is 1 at the clipped index and 0 elsewhere."""
    # The bounds lie between whole numbers, so that no index rests on a switch.
    bounds = np.arange(length + 1) - 0.5
    bounds[[0, -1]] = -1e18, 1e18
    has_passed = 1.0 * (index[..., None] > bounds)
    return has_passed[..., :-1] - has_passed[..., 1:]


def for_each_index(
    indices: Sequence[Any], lengths: Sequence[int], result_at: Callable[[list[int]], Any]
) -> Any:
    """The result for some single indices that vary, chosen from those for all values they can take.

    An index outside its range gets the result for its nearest value.
    """
    _require_few(lengths)
    hot = [_one_hot(index, length) for index, length in zip(indices, lengths, strict=True)]
    result: Any = 0.0
    for values in itertools.product(*map(range, lengths)):
        weight = math.prod(weights[value] for weights, value in zip(hot, values, strict=True))
        result = result + weight * result_at(list(values))
    return result


def _require_few(lengths: Sequence[int]) -> None:
    if (count := math.prod(lengths)) > _MOST_CANDIDATES:
        raise ValueError(
            f"an index that varies has {count:,} entries to choose from, "
            f"and the limit is {_MOST_CANDIDATES:,}"
        )
