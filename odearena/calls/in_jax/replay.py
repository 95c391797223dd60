"""Makes a captured call again in JAX: as the script made it, by a backend, or in float64."""

import warnings
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from numpy.typing import NDArray

from odearena.base.errors import SolverError
from odearena.calls.call import Call, Leaf
from odearena.calls.libraries.contract import JaxLibraryCall
from odearena.calls.replay import Float64Field, Grid, Replay
from odearena.calls.snapshot import restored
from odearena.model.arrays import Array, Indices
from odearena.model.xp import Traced
from odearena.programs.contract import FunctionSolver, Settings
from odearena.programs.in_jax.devices import jax_device, jax_label
from odearena.programs.objective import require_on

_SAMPLERS = ("normal", "uniform", "rademacher", "bernoulli", "randint")
_config: Any = jax.config

# Arrays by the place of their slots.
Slots = dict[int, Any]
# From the slots and the parts of the start, it gives the parts of the states with the times first,
# the number of steps or 0, and whether the steps ran out.
Solve = Callable[[Slots, list[Any]], tuple[list[Any], Any, Any]]


def apply_flags(call: Call) -> None:
    for name, value in call.flags.items():
        _config.update(name, value)


@dataclass(frozen=True)
class _Loader:
    """Puts arrays into the user's objects. Those that are real take `dtype`, if it is given."""

    call: Call
    dtype: str | None = None

    def typed(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.astype(self.dtype) if self.dtype and values.dtype.kind == "f" else values

    def data(self) -> tuple[Slots, list[Any]]:
        """The slots that are arguments of the compiled code and not in p, and then the start.

        What was a constant to the script stays one, since the field may read it in Python.
        """
        call = self.call
        slots = {
            place: self.typed(leaf.value)
            for place, leaf in enumerate(call.slots)
            if (leaf.kind != "constant" or leaf.is_batched) and place not in call.parameter_slots
        }
        return slots, [] if call.start_is_argument else [self.typed(x.value) for x in call.start]

    def inputs(self, p: Any, data: tuple[Slots, list[Any]]) -> tuple[Slots, list[Any]]:
        """All slots that are not constants, and the parts of the start."""
        call = self.call
        parts = [
            part.astype(self.dtype or leaf.value.dtype)
            for part, leaf in zip(call.split(p), call.arguments, strict=True)
        ]
        slots, start = data
        count = len(call.parameter_slots)
        return slots | dict(zip(call.parameter_slots, parts, strict=False)), start or parts[count:]

    def library(self, slots: Slots) -> JaxLibraryCall:
        arrays = [self._array(leaf, slots.get(k)) for k, leaf in enumerate(self.call.slots)]
        library: JaxLibraryCall = restored(self.call.code, arrays)
        return library

    def _array(self, leaf: Leaf, given: Any) -> Any:
        if given is None:
            with jax.ensure_compile_time_eval():
                given = jnp.asarray(self.typed(leaf.value))
        return jax.random.wrap_key_data(given) if leaf.kind == "key" else given

    def axes(self, slots: Slots) -> dict[int, int | None]:
        """The `in_axes` with which `vmap` goes over the members."""
        return {place: 0 if self.call.slots[place].is_batched else None for place in slots}

    def member_rate(self, t: Any, parts: list[Any], slots: Slots) -> list[Any]:
        """The field of one member, whose arrays have no axis for the batch."""
        if self.call.batching != "axis":
            return self._rate(t, parts, slots)
        axes = self.axes(slots)
        alone = {place: x if axes[place] is None else x[None] for place, x in slots.items()}
        return [rate[0] for rate in self._rate(t, [part[None] for part in parts], alone)]

    def batch_rate(self, t: Any, parts: list[Any], slots: Slots) -> list[Any]:
        """The field of all members at one time."""
        if self.call.batching != "vmap":
            return self._rate(t, parts, slots)
        rates: list[Any] = jax.vmap(self._rate, (None, 0, self.axes(slots)))(t, parts, slots)
        return rates

    def _rate(self, t: Any, parts: list[Any], slots: Slots) -> list[Any]:
        rates = self.library(slots).field()(t, parts)
        pairs = zip(rates, parts, strict=True)
        return [jnp.broadcast_to(jnp.asarray(rate, part.dtype), part.shape) for rate, part in pairs]


def _joined(parts: Sequence[Any], leading: tuple[int, ...]) -> Any:
    return jnp.concatenate([part.reshape(*leading, -1) for part in parts], axis=-1)


class _JaxReplay(Replay):
    """Each call is one compiled program, whose results come back in one array."""

    def __init__(self, loader: _Loader, solve: Solve, *, is_forward: bool, device: str) -> None:
        self._loader = loader
        self._solve = solve
        self._device = device
        self._differentiate: Any = jax.jacfwd if is_forward else jax.grad
        self._dtype = np.dtype(loader.dtype or loader.call.dtype)
        self._type_of_p = np.result_type(*(loader.typed(x.value) for x in loader.call.arguments))
        self._data = self._placed(loader.data())
        self._compiled_states = jax.jit(self._packed_states)
        self._compiled_gradient = jax.jit(self._packed_gradient)
        self._latest: Any = None
        self.step_limit = 0

    def _placed(self, tree: Any) -> Any:
        return jax.device_put(tree, jax_device(self._device))

    def _packed_states(self, p: Any, data: Any) -> Any:
        parts, *status = self._solve(*self._loader.inputs(p, data))
        states = _joined(parts, (len(parts[0]), self._loader.call.members))
        return jnp.concatenate([states.ravel(), *map(jnp.ravel, status)], dtype=self._dtype)

    def _packed_gradient(self, p: Any, data: Any, cotangent: list[Any]) -> Any:
        def loss(p: Any) -> Any:
            parts, *status = self._solve(*self._loader.inputs(p, data))
            value = sum(map(jnp.vdot, parts, cotangent))
            return value, (value, *status)

        # The loss is among the results, or the compiler would drop a part of the forward solve.
        gradient, rest = self._differentiate(loss, has_aux=True)(p)
        return jnp.concatenate([gradient, *map(jnp.ravel, rest)], dtype=gradient.dtype)

    def _fetched(self, packed: Any) -> NDArray[Any]:
        self._latest = packed
        result = np.asarray(packed)  # this waits for the device
        if result.item(-1):
            raise SolverError.step_limit(self.step_limit)
        return result

    def states(self, p: Array) -> NDArray[Any]:
        call = self._loader.call
        result = self._fetched(self._compiled_states(p.astype(self._type_of_p), self._data))
        return result[:-2].reshape(-1, call.members, call.state_count)

    def gradient_for(self, cotangent: Sequence[NDArray[Any]]) -> Callable[[Array], NDArray[Any]]:
        placed = self._placed([self._loader.typed(part) for part in cotangent])

        def gradient(p: Array) -> NDArray[Any]:
            packed = self._compiled_gradient(p.astype(self._type_of_p), self._data, placed)
            return self._fetched(packed)[:-3]

        return gradient

    def work(self) -> dict[str, int]:
        steps = int(np.asarray(self._latest)[-2])
        return {"steps": steps} if steps else {}

    def check_placement(self) -> None:
        require_on(self._device, jax_label(self._latest))


def own_call(call: Call, tighter_by: float) -> Replay:
    loader = _Loader(call)

    def solve_one(slots: Slots, start: list[Any]) -> tuple[list[Any], Any]:
        library = loader.library(slots)
        result = library.solve(start, tighter_by)
        return library.states(result), library.work(result).get("steps", 0)

    def solve(slots: Slots, start: list[Any]) -> tuple[list[Any], Any, Any]:
        function = solve_one
        if call.batching == "vmap":
            function = jax.vmap(solve_one, (loader.axes(slots), 0), (1, 0))
        states, steps = function(slots, start)
        return states, jnp.max(steps), 0

    return _JaxReplay(loader, solve, is_forward=call.mode == "forward", device=call.device)


def by_backend(call: Call, solver: FunctionSolver, settings: Settings) -> Replay:
    if settings.dtype == call.dtype:
        _config.update("jax_enable_x64", call.flags["jax_enable_x64"])
    loader = _Loader(call, None if settings.dtype == call.dtype else settings.dtype)
    library_solve = solver.make()
    grid = Grid.of(call)
    times = grid.times.astype(settings.dtype)
    sign = -1 if grid.is_backwards else 1
    differentiated = set(call.parameter_slots)

    def solved(
        rate: Callable[..., list[Any]], slots: Slots, start: list[Any], times: Any
    ) -> tuple[list[Any], Any, Any]:
        """A backend takes the state as one array, and the parameters apart from other data."""
        leading = start[0].shape[:1] if rate == loader.batch_rate and call.batching else ()
        ends = np.cumsum([part[(0,) * len(leading)].size for part in start])[:-1]

        def parts_of(y: Any) -> list[Any]:
            pieces = zip(jnp.split(y, ends, axis=-1), start, strict=True)
            saved = y.shape[: y.ndim - len(leading) - 1]
            return [piece.reshape(saved + part.shape) for piece, part in pieces]

        def flat_rate(t: Any, y: Any, u: Slots, p: Slots) -> Any:
            return sign * _joined(rate(sign * t, parts_of(y), u | p), leading)

        p = {place: x for place, x in slots.items() if place in differentiated}
        u = {place: x for place, x in slots.items() if place not in differentiated}
        states, ran_out, steps = library_solve(
            flat_rate, _joined(start, leading), times, u, p, settings
        )
        return parts_of(states[grid.rows]), jnp.asarray(steps), jnp.asarray(ran_out)

    def solve(slots: Slots, start: list[Any]) -> tuple[list[Any], Any, Any]:
        if not call.batching or solver.takes_one_state(call.is_aligned):
            return solved(loader.batch_rate, slots, start, times[0])
        axes = (loader.axes(slots), 0, None if call.is_aligned else 0)
        by_member = jax.vmap(partial(solved, loader.member_rate), axes, (1, 0, 0))
        states, steps, ran_out = by_member(slots, start, times[0] if call.is_aligned else times)
        return states, steps.max(), ran_out.any()

    replay = _JaxReplay(loader, solve, is_forward=solver.is_forward, device=settings.device)
    replay.step_limit = settings.max_steps
    return replay


class _JaxField(Float64Field):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._loader = _Loader(call, "float64")
        self._data = jax.device_put(self._loader.data())
        self._compiled_rate = jax.jit(self._rate)
        self._compiled_pull_back = jax.jit(self._pull_back)
        self._by_size = {call.members: self}

    def of_members(self, members: Indices) -> "_JaxField":
        """Fields with as many members share what is compiled, since their data are arguments."""
        call = self.call.of_members(members)
        if call.members not in self._by_size:
            self._by_size[call.members] = _JaxField(call)
        field = copy(self._by_size[call.members])
        field.call = call
        field._data = jax.device_put(_Loader(call, "float64").data())
        return field

    def _rate(self, t: Any, y: Any, p: Any, data: Any) -> Any:
        call = self._loader.call
        slots, _ = self._loader.inputs(p, data)
        return _joined(self._loader.batch_rate(t, call.by_part(y), slots), (call.members,))

    def _pull_back(self, t: Any, y: Any, p: Any, data: Any, cotangent: Any) -> Any:
        _, pull = jax.vjp(lambda y, p: self._rate(t, y, p, data), y, p)
        by_state, by_p = pull(cotangent)
        return jnp.concatenate([by_state.ravel(), by_p[: self._loader.call.parameter_count]])

    def rate(self, t: float, y: Array, p: Array) -> Array:
        return np.asarray(self._compiled_rate(np.float64(t), y, p, self._data))

    def pull_back(self, t: float, y: Array, p: Array, cotangent: Array) -> tuple[Array, Array]:
        both = np.asarray(self._compiled_pull_back(np.float64(t), y, p, self._data, cotangent))
        return both[: y.size].reshape(y.shape), both[y.size :]

    def briefest_feature(self) -> float:
        return _Loader(self.call, "float64").library({}).step_hints().briefest_feature

    def used_slots(self) -> set[int]:
        call = self.call
        slots, start = self._loader.inputs(call.point, self._loader.data())
        program = jax.make_jaxpr(lambda slots: self._loader.batch_rate(0.0, start, slots))(slots)
        _, is_used = dce_jaxpr(program.jaxpr, [True] * len(program.jaxpr.outvars))
        return {place for place, used in zip(sorted(slots), is_used, strict=True) if used}

    def traced(self, t: Traced, parts: list[Traced], slots: dict[int, Traced]) -> list[Any]:
        from odearena.readers.tracing.of_jax import trace_jax  # which no timed worker needs

        def rates(t: Any, *arrays: Any) -> list[Any]:
            given = dict(zip(slots, arrays[len(parts) :], strict=True))
            return self._loader.member_rate(t, list(arrays[: len(parts)]), given)

        return trace_jax(rates, [t, *parts, *slots.values()])


def own_rates(call: Call, t: float, y: Array) -> list[Any]:
    apply_flags(call)
    loader = _Loader(call)
    parts = [part.astype(call.dtype) for part in call.by_part(y)]

    def rates(p: Any, data: Any) -> list[Any]:
        slots, _ = loader.inputs(p, data)
        return loader.batch_rate(jnp.asarray(t, call.dtype), [*map(jnp.asarray, parts)], slots)

    return [*map(np.asarray, jax.jit(rates)(call.point, loader.data()))]


def float64_field(call: Call) -> Float64Field:
    _config.update("jax_enable_x64", True)
    _config.update("jax_default_matmul_precision", "highest")
    vars(jnp)["float32"] = jnp.float64  # for a field that names its dtype
    for name in () if call.flags["jax_enable_x64"] else _SAMPLERS:
        sampler = getattr(jax.random, name)
        if not isinstance(sampler, partial):
            setattr(jax.random, name, partial(_drawn_in_32_bits, sampler))
    return _JaxField(call)


def _drawn_in_32_bits(sampler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Draws the numbers that the script drew, since a key gives different ones with 64 bits."""
    with jax.enable_x64(False), warnings.catch_warnings(action="ignore"):
        numbers = sampler(*args, **kwargs)
    return numbers.astype(float) if jnp.issubdtype(numbers.dtype, jnp.floating) else numbers
