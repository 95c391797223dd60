"""What a few evaluations of a captured field tell: its parameters, its batch and its stiffness."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from odearena.base.errors import NoReferenceError
from odearena.calls.call import Call
from odearena.calls.replay import Float64Field, framework_of
from odearena.calls.taking import seeded_cotangent
from odearena.model.arrays import Array, norm

_SAME = 1e-9  # two values of a field that differ by this share are equal but for rounding
_SAME_IN_FLOAT32 = 0.01
_TIMES_TRIED = 48
_ITERATIONS = 10  # of the power method, of which the later half counts
# An explicit method is stable with steps up to about this many of the fastest time constants.
_STABLE_STEP = 3.0
_NO_LOSS = "The script's loss sends back only zeros, so random weights stand in for it."
_NOT_FINITE = "The script's loss sends back what is not finite, so random weights stand in for it."


def surveyed(call: Call) -> Float64Field:
    """The call's field, whose own `call` says what it uses and which axis is a batch.

    Raises NoReferenceError if the field is not a function of its arguments.
    """
    framework = framework_of(call)
    t, y = call.points_along(2)[-1]
    y = y + 0.01 * call.peaks  # away from any balance, where rounding would be all of the rate
    own_rates = framework.own_rates(call, t, y) if call.dtype == "float32" else None
    field = framework.float64_field(call)
    rate = field.rate(t, y, call.point)
    if np.isfinite(rate).all():
        _require_same_field(rate, field.rate(t, y, call.point), own_rates, call)
    call = replace(_with_used_slots(field), uses_time=_uses_time(field))
    call = _with_cotangent(call)
    for batched in _ways_to_batch(call):
        if _has_independent_members(batched):
            return framework.float64_field(batched)
    if not call.is_aligned and not call.batching:
        raise NoReferenceError("its members have times of their own, but the field couples them")
    return framework.float64_field(call)


def _require_same_field(rate: Array, again: Array, own_rates: list[Any] | None, call: Call) -> None:
    if not _are_equal(again, rate):
        raise NoReferenceError(
            "the field gives another value when it is called again, so it draws random numbers "
            "or keeps a state, and no ODE has it as its rate"
        )
    for own, wide in zip(own_rates, call.by_part(rate), strict=True) if own_rates else ():
        gap = own.reshape(wide.shape) - wide if own.size == wide.size else own - wide
        if norm(gap) > _SAME_IN_FLOAT32 * norm(rate):
            raise NoReferenceError(
                f"the field changes by {norm(gap) / norm(rate):.0e} when it is computed in "
                "float64, as it would if it drew numbers from a seed; draw them beforehand"
            )


def _with_used_slots(field: Float64Field) -> Call:
    used = field.used_slots()
    slots = [replace(leaf, is_used=place in used) for place, leaf in enumerate(field.call.slots)]
    call = replace(field.call, slots=tuple(slots))
    if call.mode and not call.parameter_slots and not call.start_needs_gradient:
        note = "The script differentiates by the times alone, so only the solve is measured."
        return replace(call, mode="", cotangent=()).with_note(note)
    return call


def _with_cotangent(call: Call) -> Call:
    if not call.mode:
        return call
    is_finite = all(np.isfinite(part).all() for part in call.cotangent)
    if is_finite and any(part.any() for part in call.cotangent):
        return call
    noted = call.with_note(_NO_LOSS if is_finite else _NOT_FINITE)
    return replace(noted, cotangent=seeded_cotangent(call.states))


def _uses_time(field: Float64Field) -> bool:
    call = field.call
    _, y = call.points_along(2)[-1]
    start_time, times = call.times_of(0)
    first = field.rate(start_time, y, call.point)
    # A time that is no number shows up in any smooth term, however brief that is.
    others = [*np.linspace(start_time, times[-1], _TIMES_TRIED)[1:], np.nan]
    try:
        return not all(np.array_equal(field.rate(t, y, call.point), first) for t in others)
    except Exception:  # as when it looks the time up in a table
        return True


def _ways_to_batch(call: Call) -> Iterator[Call]:
    """The call with the first axis of its state as a batch, and with guesses at what shares it."""
    values = [leaf.value for leaf in call.start]
    if call.batching or not all(value.ndim for value in values):
        return
    members = len(values[0])
    is_table = any(value.ndim > 1 for value in values)
    if members < 2 or not is_table or any(len(value) != members for value in values):
        return
    start = tuple(replace(leaf, is_batched=True) for leaf in call.start)
    alike = [k for k, leaf in enumerate(call.slots) if leaf.value.shape[:1] == (members,)]
    data = [k for k in alike if call.slots[k].kind != "parameter"]
    # A layer may be as wide as the batch by chance, so the fewest slots are tried first.
    for places in dict.fromkeys([(), tuple(data), tuple(alike)]):
        slots = [replace(leaf, is_batched=k in places) for k, leaf in enumerate(call.slots)]
        yield replace(call, batching="axis", start=start, slots=tuple(slots))


def _has_independent_members(call: Call) -> bool:
    """Whether the field gives some members alone what it gives them within the whole batch."""
    whole = framework_of(call).float64_field(call)
    rng = np.random.default_rng(0)
    t, y = call.points_along(2)[-1]
    y = y * rng.uniform(0.9, 1.0, y.shape)  # so that no two members are alike
    wanted = whole.rate(t, y, call.point)
    for members in (np.array([call.members - 1]), rng.permutation(call.members)[:3]):
        try:
            alone = whole.of_members(members)
            rates = alone.rate(t, y[members], alone.call.point)
        except Exception:  # the field counts on the size of its batch
            return False
        if not _are_equal(rates, wanted[members]):
            return False
    return True


def _are_equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and norm(first - second) <= _SAME * norm(second)


def explicit_steps(field: Float64Field) -> float:
    """About how many steps an explicit method would need for its stability alone.

    The Jacobian's largest eigenvalue is found by the power method, on differences of the field.
    """
    call = field.call
    p = call.point
    peaks = call.peaks
    rng = np.random.default_rng(0)
    fastest = 0.0
    for t, y in call.points_along(5):
        rate = field.rate(t, y, p)
        direction = rng.normal(size=y.shape)
        growths = []
        for _ in range(_ITERATIONS):
            direction /= np.abs(direction).max() or 1.0
            moved = field.rate(t, y + 1e-7 * peaks * direction, p)
            image = (moved - rate) / (1e-7 * peaks)
            growths.append(norm(image) / (norm(direction) or 1.0))
            direction = np.nan_to_num(image, posinf=0, neginf=0)
        later = growths[_ITERATIONS // 2 :]
        fastest = float(np.fmax(fastest, np.prod(later) ** (1 / len(later))))
    span = float(np.abs(call.times - call.start_times[:, None]).max())
    return fastest * span / _STABLE_STEP
