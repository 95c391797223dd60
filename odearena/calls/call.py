"""A captured call as plain data, which any process can hold without importing a framework.

In the shapes, the call saves T times and has B members, each with N states. A call without a batch
has one member.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from odearena.model.arrays import Array, Indices
from odearena.model.codegen import Framework

# With "vmap", the script maps the whole call over the members. With "axis", its field takes them
# all at once, along the first axis of the state.
Batching = Literal["", "vmap", "axis"]
# How the script differentiates the call. It is empty if the script does not.
Mode = Literal["", "reverse", "forward"]


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of the call: a part of the start, or one that the field or the solver holds.

    Attributes:
        name: What the script calls it.
        value: Its entries.
        kind: What it was in its framework, such as a "parameter" in torch or a "tracer" in JAX.
        is_batched: Whether its first axis has an entry for each member.
        needs_gradient: Whether the script's framework would take the gradient by it.
        is_used: Whether the field depends on it. A field may hold much that it never touches.
        device: Where it was, as torch spells that.
        stems_from: The places of the other slots from which torch had computed it.
    """

    name: str
    value: NDArray[Any]
    kind: str = ""
    is_batched: bool = False
    needs_gradient: bool = False
    is_used: bool = True
    device: str = "cpu"
    stems_from: tuple[int, ...] = ()

    @property
    def member_shape(self) -> tuple[int, ...]:
        """The shape of one member's share."""
        return self.value.shape[1:] if self.is_batched else self.value.shape

    def of_members(self, members: Indices) -> "Leaf":
        return replace(self, value=self.value[members]) if self.is_batched else self


@dataclass(frozen=True, eq=False, kw_only=True)
class Call:
    """One call of a solver, with all that is needed to make it again.

    Attributes:
        library: The module that was called, such as "diffrax".
        place: The file and the line of the call.
        method: The function, its method and its way to differentiate, in a few words.
        code: The script's own arguments, pickled with a numbered slot in the place of each array.
        slots: The arrays for those slots.
        start: The parts of the state at the start.
        start_times: When it starts, (1,) or (B,).
        times: The times that it saves, (1, T) or (B, T).
        states: What the script's call gave for each part of the state, with the times first.
        cotangent: What its loss sent back to those, or nothing if it is not differentiated.
        tolerances: Its rtol and atol, or None if it takes fixed steps.
        uses_time: Whether the field may depend on the time.
        flags: The settings of its framework, such as whether JAX had 64 bits.
        variables: The environment variables that the script had set to change speed.
        paths: The folders that it could import from.
        imported: The path and the version of each package that it had imported.
        notes: What the user should know about how the call was taken.
    """

    library: str
    framework: Framework
    place: str
    method: str
    code: bytes
    slots: tuple[Leaf, ...]
    start: tuple[Leaf, ...]
    start_times: Array
    times: Array
    states: tuple[NDArray[Any], ...]
    cotangent: tuple[NDArray[Any], ...] = ()
    mode: Mode = ""
    batching: Batching = ""
    tolerances: tuple[float, float] | None = None
    uses_time: bool = True
    device: str = "cpu"
    flags: Mapping[str, Any] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    paths: tuple[str, ...] = ()
    imported: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def dtype(self) -> str:
        return str(np.result_type(*self.states))

    @property
    def members(self) -> int:
        return len(self.start[0].value) if self.batching else 1

    @property
    def state_count(self) -> int:
        """The number of states of one member."""
        return sum(math.prod(leaf.member_shape) for leaf in self.start)

    @property
    def is_aligned(self) -> bool:
        """Whether all members have the same times."""
        return len(self.times) == 1

    @property
    def parameter_slots(self) -> list[int]:
        """The places of the slots that hold the field's parameters."""
        if not self.mode:
            return []
        return [k for k, leaf in enumerate(self.slots) if leaf.needs_gradient and leaf.is_used]

    @property
    def parameters(self) -> list[Leaf]:
        return [self.slots[k] for k in self.parameter_slots]

    @property
    def parameter_count(self) -> int:
        return sum(leaf.value.size for leaf in self.parameters)

    @property
    def start_needs_gradient(self) -> bool:
        return bool(self.mode) and any(leaf.needs_gradient for leaf in self.start)

    @property
    def start_is_argument(self) -> bool:
        """Whether p ends with the start. A call without parameters has no other argument."""
        return self.start_needs_gradient or not self.parameter_slots

    @property
    def arguments(self) -> list[Leaf]:
        """The leaves whose entries, one leaf after the other, make the vector p."""
        return [*self.parameters, *self.start] if self.start_is_argument else self.parameters

    @property
    def point(self) -> Array:
        """The p at which the script made the call."""
        return joined([leaf.value for leaf in self.arguments])

    def split(self, p: Any) -> list[Any]:
        """Cuts p, or a gradient by it, into the shapes of `arguments`, in any framework."""
        parts = []
        end = 0
        for leaf in self.arguments:
            end += leaf.value.size
            parts.append(p[end - leaf.value.size : end].reshape(leaf.value.shape))
        return parts

    def by_member(self, parts: Sequence[NDArray[Any]]) -> Array:
        """Joins arrays in the shapes of `states` into one of the shape (T, B, N)."""
        flat = [np.reshape(part, (len(part), self.members, -1)) for part in parts]
        return np.concatenate(flat, axis=-1, dtype=float)

    def by_part(self, flat: Any) -> list[Any]:
        """Cuts an array of the shape (..., B, N) into the parts of the state, in any framework."""
        parts = []
        end = 0
        for leaf in self.start:
            size = math.prod(leaf.member_shape)
            end += size
            parts.append(flat[..., end - size : end].reshape((*flat.shape[:-2], *leaf.value.shape)))
        return parts

    @property
    def flat_start(self) -> Array:
        """The start, (B, N)."""
        start: Array = self.by_member([leaf.value[None] for leaf in self.start])[0]
        return start

    def times_of(self, member: int) -> tuple[float, Array]:
        """The time at which a member starts, and the times that it saves."""
        row = 0 if self.is_aligned else member
        return float(self.start_times[row]), self.times[row]

    def points_along(self, most: int) -> list[tuple[float, Array]]:
        """The start and some saved states, (B, N), each with the first member's time there."""
        start_time, times = self.times_of(0)
        points = [(start_time, self.flat_start)]
        for row in np.unique(np.linspace(len(times) - 1, 0, most - 1).astype(int)):
            (states,) = self.by_member([part[row : row + 1] for part in self.states])
            if np.isfinite(states).all():
                points.append((float(times[row]), states))
        return points

    @property
    def peaks(self) -> Array:
        """The size that each of the N states reaches in the script's own solution."""
        sizes = np.abs(np.concatenate([self.flat_start[None], self.by_member(self.states)]))
        peaks = np.where(np.isfinite(sizes), sizes, 0).max(axis=(0, 1))
        return np.asarray(np.where(peaks > 1e-13 * peaks.max(), peaks, peaks.max() or 1.0))

    def of_members(self, members: Indices) -> "Call":
        """Returns a call that solves only the given members of this call's batch."""
        if not self.batching:
            return self
        rows = [0] if self.is_aligned else members
        start_times, times = shared_times(self.start_times[rows], self.times[rows])
        return replace(
            self,
            slots=tuple(leaf.of_members(members) for leaf in self.slots),
            start=tuple(leaf.of_members(members) for leaf in self.start),
            start_times=start_times,
            times=times,
            states=tuple(part[:, members] for part in self.states),
            cotangent=tuple(part[:, members] for part in self.cotangent),
        )

    def places_of(self, members: Indices) -> Indices:
        """The places in p of the entries that make the p of `of_members(members)`."""
        counting = self.split(np.arange(sum(leaf.value.size for leaf in self.arguments)))
        kept = [
            places[members] if leaf.is_batched else places
            for leaf, places in zip(self.arguments, counting, strict=True)
        ]
        return np.concatenate([places.ravel() for places in kept])

    def with_note(self, note: str) -> "Call":
        return replace(self, notes=(*self.notes, note))


def joined(parts: Sequence[Any]) -> Array:
    """All the entries of the arrays, as one vector in float64."""
    return np.concatenate([np.ravel(part) for part in parts], dtype=float)


def shared_times(start_times: Any, times: Any) -> tuple[Array, Array]:
    """Gives the start times and the saved times as a Call holds them: once, if all are alike."""
    table = np.asarray(times, float)
    table = table.reshape(-1, table.shape[-1])
    starts = np.ravel(np.asarray(start_times, float))
    count = max(len(starts), len(table))
    starts = np.broadcast_to(starts, count)
    table = np.broadcast_to(table, (count, table.shape[1]))
    if (starts == starts[0]).all() and (table == table[0]).all():
        return starts[:1].copy(), table[:1].copy()
    return starts.copy(), table.copy()
