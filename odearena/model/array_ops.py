"""The graph's array nodes as functions, for any library that spells things as NumPy does.

A value has its node's shape, after leading axes for rows or members if the node `leads`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from odearena.model.arrays import Indices
from odearena.model.graph import Node, Shape

Operation = Callable[..., Any]


def constant(xp: Any, node: Node) -> Operation:
    """A function of any array, whose dtype and device the constant is to have."""
    values = np.reshape(node.entries, node.shape)
    if xp.__name__ != "torch":
        return lambda like: xp.asarray(values, dtype=like.dtype)
    placed = cache(lambda dtype, device: xp.tensor(values, dtype=dtype, device=device))
    return lambda like: placed(like.dtype, like.device)


def structural(xp: Any, node: Node, args: Sequence[Node], leads: Sequence[bool]) -> Operation:
    match node.op:
        case "take":
            return take(xp, args[0].shape, node.positions)
        case "sum":
            return lambda x: x.sum(-1)
        case "matmul":
            return _matmul(len(args[0].shape), len(args[1].shape), leads)
    if not any(leads):
        return lambda *parts: xp.concatenate(parts)

    def concatenate(*parts: Any) -> Any:
        lead = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
        return xp.concatenate([with_lead(xp, part, lead) for part in parts], axis=-1)

    return concatenate


def with_lead(xp: Any, vector: Any, lead: Shape) -> Any:
    if vector.shape[:-1] == lead:
        return vector
    return xp.broadcast_to(
        vector, (*np.broadcast_shapes(lead, vector.shape[:-1]), vector.shape[-1])
    )


def take(xp: Any, shape: Shape, positions: Indices) -> Operation:
    """A view wherever one will do, since a gather costs a scatter on the way back."""
    wanted, size = positions.shape, int(np.prod(shape))
    if any(repeats := repeated_axes(positions)):
        once = take(xp, shape, positions[tuple(slice(1 if r else None) for r in repeats)])
        return lambda x: xp.broadcast_to(once(x), _lead(x, shape) + wanted)
    if len(shape) == 2 and np.array_equal(positions, np.arange(size).reshape(shape).T):
        return lambda x: x.mT
    flat = positions.ravel()
    picked = (even := slice_of(flat)) or flat
    if even and len(flat) == size:
        return lambda x: x if shape == wanted else x.reshape(_lead(x, shape) + wanted)

    def gather(x: Any) -> Any:
        lead = _lead(x, shape)
        found = (x if len(shape) == 1 else x.reshape((*lead, size)))[..., picked]
        return found if len(wanted) == 1 else found.reshape(lead + wanted)

    return gather


def repeated_axes(positions: Indices) -> list[bool]:
    return [n > 1 and not np.diff(positions, axis=k).any() for k, n in enumerate(positions.shape)]


def slice_of(flat: Indices) -> slice | None:
    """If they rise evenly."""
    step = int(flat[1] - flat[0]) if len(flat) > 1 else 1
    is_even = step > 0 and (np.diff(flat) == step).all()
    return slice(int(flat[0]), int(flat[-1]) + 1, step) if is_even else None


def _lead(x: Any, shape: Shape) -> Shape:
    return tuple(x.shape[: x.ndim - len(shape)])


def _matmul(left: int, right: int, leads: Sequence[bool]) -> Operation:
    """By the numbers of axes. With leading axes, `@` would take a vector for a matrix."""
    if left == right == 2:
        return lambda a, b: a @ b
    if left == right:
        return lambda a, b: (a * b).sum(-1)
    if left == 1:
        return lambda a, b: (a[..., None, :] @ b)[..., 0, :]
    return (lambda a, b: (a @ b[..., None])[..., 0]) if leads[0] else (lambda a, b: b @ a.T)
