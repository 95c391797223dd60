"""Watches a call in JAX, also under `jit`, `grad` and `vmap`, where it has only tracers.

The arguments are pickled when the call is traced. Their numbers come later, through a callback from
the running program. A callback whose result is not used would be dropped, so each gives a zero that
is added to what the script goes on with.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from numpy.typing import NDArray

from odearena.calls.call import Call, Leaf, Mode, shared_times
from odearena.calls.libraries.contract import JaxLibraryCall
from odearena.calls.recorder import Recorder, place_of_call
from odearena.calls.taking import (
    TWICE,
    Arguments,
    arguments_of,
    scalar_tolerances,
    seeded_cotangent,
)

_NOT_JITTED = "The script makes this call outside jax.jit, and yours is timed inside it."
_FORWARD = "The script differentiates in forward mode, so random weights stand in for its loss."
_OTHER_RESULT = (
    "The script's call saves a dense solution, its steps or a function of the state. Yours saves "
    "the state in their place"
)
_OTHER_CALL = "The call that was asked for gets no cotangent, so a later one is taken."
_JACOBIAN = "The script takes a whole Jacobian, and one random mix of its rows is measured."


class _Numbers(NamedTuple):
    """What a callback is given. Each array has a further leading axis for each `vmap`."""

    start_time: Any
    times: Any
    tolerances: Any
    slots: list[Any]
    start: list[Any]
    states: list[Any]


@dataclass(frozen=True, eq=False)
class _Site:
    """One traced call. It may run many times, as the step of a training does.

    Attributes:
        arguments: Its arguments without their tracers, or the reason that it cannot be measured.
        kinds: What each slot held.
        is_plain: Whether the script's own result is the states that are reported.
        perturbed: For each slot and then each part of the start, whether it has a tangent.
        later_notes: What JAX's further transformations of the call have shown.
    """

    recorder: Recorder
    place: str
    library: str
    method: str
    arguments: Arguments | Exception
    kinds: Sequence[str] = ()
    is_plain: bool = True
    is_jitted: bool = True
    device: str = "cpu"
    flags: dict[str, Any] | None = None
    perturbed: Sequence[bool] = ()
    later_notes: set[str] = field(default_factory=set)


class _Awaited(NamedTuple):
    """The wanted solve. A site in a loop makes many, which only their states tell apart."""

    site: _Site
    states: list[NDArray[Any]]

    def is_solve(self, site: _Site, states: list[NDArray[Any]]) -> bool:
        return site is self.site and all(
            known.size != given.size or np.allclose(known.ravel(), given.ravel(), 1e-6, 0, True)
            for known, given in zip(self.states, states, strict=True)
        )


def tapped(library: JaxLibraryCall, solve: Callable[[], Any], recorder: Recorder) -> Any:
    """Makes the script's call, and gives its result with the callbacks tied in."""
    result = solve()
    site = _Site(recorder, place_of_call(), library.module, library.method(), Exception())
    try:
        site, numbers = _described(site, library, result)
    except Exception as error:  # it matters only if this call turns out to be the workload
        site = replace(site, arguments=error.with_traceback(None), is_plain=False)
        numbers = _Numbers(jnp.zeros(()), jnp.zeros(1), None, [], [], [])
    if site.is_plain:
        return library.with_states(result, _tap(site, library.states(result), numbers))

    leaves, structure = jax.tree.flatten(result)
    places = [place for place, leaf in enumerate(leaves) if _is_real(leaf)]
    watched = _tap(site, [leaves[place] for place in places], numbers)
    for place, leaf in zip(places, watched, strict=True):
        leaves[place] = leaf
    return jax.tree.unflatten(structure, leaves)


def _described(site: _Site, library: JaxLibraryCall, result: Any) -> tuple[_Site, _Numbers]:
    plain = library.with_plain_result()
    library = plain or library
    arguments = arguments_of(library, _is_slot)
    if plain:
        result = plain.solve(arguments.start)
    states = library.states(result)
    start = [
        jnp.asarray(part, state.dtype) for part, state in zip(arguments.start, states, strict=True)
    ]
    start_time, times = library.times(result)
    numbers = _Numbers(
        jnp.asarray(start_time),
        jnp.asarray(times),
        jax.tree.map(lambda tolerance: jnp.min(jnp.asarray(tolerance)), library.tolerances()),
        [jax.random.key_data(x) if _is_key(x) else x for x in arguments.arrays],
        start,
        states,
    )
    # `vmap` may have wrapped a NumPy array, which a custom derivative does not take as it is.
    numbers = jax.tree.map(jnp.copy, numbers)
    config: Any = jax.config
    described = replace(
        site,
        arguments=arguments._replace(arrays=[], start=[None] * len(start)),
        kinds=[*map(_kind_of, arguments.arrays)],
        is_plain=plain is None,
        is_jitted=isinstance(jnp.zeros(()) + 1, jax.core.Tracer),
        device="cpu" if jax.default_backend() == "cpu" else "gpu",
        flags={
            "jax_enable_x64": config.jax_enable_x64,
            "jax_default_matmul_precision": config.jax_default_matmul_precision,
        },
    )
    return described, numbers


def _is_slot(value: object) -> bool:
    return isinstance(value, jax.Array)


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _is_real(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _kind_of(array: Any) -> str:
    if _is_key(array):
        return "key"
    return "tracer" if isinstance(array, jax.core.Tracer) else "constant"


def _tap(site: _Site, watched: list[Any], numbers: _Numbers) -> list[Any]:
    """The identity on `watched`, which reports how it is used: plainly, forwards or in reverse."""

    @jax.custom_jvp
    def tap(watched: list[Any], numbers: _Numbers) -> list[Any]:
        return _tied(watched, partial(_solved, site), numbers)

    def tangent(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        watched, numbers = primals
        slopes, of_numbers = tangents
        moving = [k for k, slope in enumerate(slopes) if not isinstance(slope, SymbolicZero)]
        if not moving:
            return tap(watched, numbers), slopes
        inputs = [*of_numbers.slots, *of_numbers.start]
        perturbed = [not isinstance(slope, SymbolicZero) for slope in inputs]
        differentiated = replace(site, perturbed=perturbed)
        *watched, start_time = _tied(
            [*watched, numbers.start_time.astype(float)],
            partial(_began, differentiated),
            numbers._replace(slots=[], start=[]),
        )
        numbers = numbers._replace(start_time=start_time)  # so the later callbacks follow this one

        # A linear solve with the identity matrix lets each direction have a function of its own.
        def forwards(_: Any, slopes: list[Any]) -> list[Any]:
            return _tied(slopes, partial(_arrived, differentiated, "forward", ()), numbers)

        def in_reverse(_: Any, cotangent: list[Any]) -> list[Any]:
            report = partial(_arrived, differentiated, "reverse", moving)
            return _tied(cotangent, report, numbers, cotangent if site.is_plain else [])

        moved = jax.lax.custom_linear_solve(
            lambda slopes: slopes, [slopes[k] for k in moving], forwards, in_reverse
        )
        by_place = dict(zip(moving, moved, strict=True))
        watched = _noting_second_derivative(site, watched)
        return watched, [by_place.get(k, slope) for k, slope in enumerate(slopes)]

    tap.defjvp(tangent, symbolic_zeros=True)
    return tap(watched, numbers)


def _noting_second_derivative(site: _Site, values: list[Any]) -> list[Any]:
    """The identity on the results of a derivative, which only a second one differentiates."""

    @jax.custom_jvp
    def identity(values: list[Any]) -> list[Any]:
        return values

    def tangent(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        site.later_notes.add(TWICE)
        return primals[0], tangents[0]

    identity.defjvp(tangent)
    return identity(values)


def _tied(values: list[Any], report: Callable[..., None], *arguments: Any) -> list[Any]:
    """The values, which the program can have only after it has reported the arguments."""

    def callback(*given: Any) -> NDArray[Any]:
        given = jax.tree.map(np.array, given)
        report(*given)
        return np.zeros(_batch_shape(given, given[0].start_time.ndim), np.int32)

    zero = jax.pure_callback(
        callback,
        jax.ShapeDtypeStruct((), np.int32),  # type: ignore[no-untyped-call]
        *jax.lax.stop_gradient(arguments),
        vmap_method="expand_dims",
    )
    return [value + zero.astype(value.dtype) for value in values]


def _batch_shape(arrays: Any, levels: int) -> tuple[int, ...]:
    return np.broadcast_shapes(*(array.shape[:levels] for array in jax.tree.leaves(arrays)))


def _solved(site: _Site, numbers: _Numbers) -> None:
    site.recorder.solved(site.place, partial(_call, site, numbers, "", {}))


def _began(site: _Site, numbers: _Numbers) -> None:
    recorder = site.recorder
    if recorder.has_offered:  # the step is over, and the wanted call has had no cotangent
        recorder.end()
    elif recorder.awaited is None:
        recorder.count_differentiated()
        if recorder.is_due:
            recorder.awaited = _Awaited(site, numbers.states)


def _arrived(
    site: _Site, mode: Mode, moving: Sequence[int], numbers: _Numbers, cotangent: Sequence[Any] = ()
) -> None:
    recorder = site.recorder
    make = partial(_call, site, numbers, mode, dict(zip(moving, cotangent, strict=False)))
    awaited = recorder.awaited
    if not isinstance(awaited, _Awaited):
        return
    if awaited.is_solve(site, numbers.states):
        recorder.finish(site.place, make)
    elif not recorder.has_offered:
        recorder.offer(site.place, lambda: make().with_note(_OTHER_CALL))


def _call(site: _Site, numbers: _Numbers, mode: Mode, cotangents: dict[int, Any]) -> Call:
    """Makes one batch of the members of all the script's `vmap`s."""
    arguments = site.arguments
    if isinstance(arguments, Exception):
        raise arguments
    levels = numbers.start_time.ndim
    batch = _batch_shape(numbers, levels)
    members = int(np.prod(batch))

    def by_member(array: NDArray[Any]) -> NDArray[Any]:
        shape = array.shape[levels:]
        whole = np.broadcast_to(array, batch + shape).reshape(members, *shape)
        return whole.copy() if members > 1 else whole[0].copy()

    def time_first(array: NDArray[Any]) -> NDArray[Any]:
        return np.moveaxis(by_member(array), 0, 1).copy() if members > 1 else by_member(array)

    perturbed = site.perturbed or [False] * (len(numbers.slots) + len(numbers.start))
    slots = []
    for place, array in enumerate(numbers.slots):
        is_batched = np.prod(array.shape[:levels]) > 1
        value = by_member(array) if is_batched else array.reshape(array.shape[levels:])
        name = arguments.names[place]
        slots.append(Leaf(name, value, site.kinds[place], bool(is_batched), perturbed[place]))
    start = [
        Leaf(name, by_member(part), "tracer", members > 1, is_perturbed)
        for name, part, is_perturbed in zip(
            arguments.start_names, numbers.start, perturbed[len(slots) :], strict=True
        )
    ]
    states = tuple(map(time_first, numbers.states))

    notes = [] if site.is_jitted else [_NOT_JITTED]
    cotangent: tuple[NDArray[Any], ...] = ()
    if cotangents:
        mixed = {place: _mixed(part, batch) for place, part in cotangents.items()}
        cotangent = tuple(
            time_first(mixed[place]) if place in mixed else np.zeros_like(part)
            for place, part in enumerate(states)
        )
        if _batch_shape(cotangents, levels) != _batch_shape(mixed, levels):
            notes.append(_JACOBIAN)
    elif mode:
        cotangent = seeded_cotangent(states)
    if mode == "forward":
        notes.append(_FORWARD)
    if not site.is_plain:
        ending = ", and random weights stand in for its loss." if mode == "reverse" else "."
        notes.append(_OTHER_RESULT + ending)

    start_times, times = shared_times(by_member(numbers.start_time), by_member(numbers.times))
    return Call(
        library=site.library,
        framework="jax",
        place=site.place,
        method=site.method,
        code=arguments.code,
        slots=tuple(slots),
        start=tuple(start),
        start_times=start_times,
        times=times,
        states=states,
        cotangent=cotangent,
        mode=mode,
        batching="vmap" if members > 1 else "",
        tolerances=scalar_tolerances(numbers.tolerances),
        device=site.device,
        flags=site.flags or {},
        notes=(*notes, *site.later_notes),
    )


def _mixed(cotangent: NDArray[Any], batch: tuple[int, ...]) -> NDArray[Any]:
    """Adds up, with random weights, the cotangents that `jacrev` sends back through one solve."""
    rng = np.random.default_rng(0)
    for axis, members in enumerate(batch):
        count = cotangent.shape[axis]
        if members == 1 and count > 1:
            weights = rng.normal(size=(count,)).astype(cotangent.dtype)
            cotangent = np.expand_dims(np.tensordot(weights, cotangent, (0, axis)), axis)
    return cotangent
