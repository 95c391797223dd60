"""Makes a captured call again in PyTorch: as the script made it, by a backend, or in float64."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.integrate import RK23
from torch import Tensor

from odearena.base.errors import SolverError, UnsupportedError
from odearena.calls.call import Call, Leaf
from odearena.calls.in_torch.tap import sources_of
from odearena.calls.libraries.contract import TorchLibraryCall
from odearena.calls.replay import Float64Field, Grid, Replay
from odearena.calls.routes import longest_step
from odearena.calls.snapshot import restored
from odearena.model.arrays import Array, Indices
from odearena.model.xp import Traced
from odearena.programs.contract import FunctionSolver, Settings
from odearena.programs.in_torch.devices import label_of
from odearena.programs.objective import require_on
from odearena.readers.tracing.of_torch_float64 import InFloat64

_MOST_EVALUATIONS = 20_000  # in the search for parameters that the field uses only at some times


def apply_flags(call: Call) -> None:
    torch.set_default_dtype(getattr(torch, call.flags["default_dtype"]))
    torch.set_float32_matmul_precision(call.flags["matmul_precision"])
    torch.backends.cudnn.allow_tf32 = call.flags["cudnn_tf32"]
    torch.backends.cudnn.benchmark = call.flags["cudnn_benchmark"]


class _Loaded:
    """The user's objects with new tensors in them. Those that are real take `dtype`, if given.

    Attributes:
        library: The call's arguments.
        slots: The tensor in each slot.
        start: The parts of the start.
        arguments: Those of the tensors that make p.
    """

    def __init__(self, call: Call, dtype: str | None = None, device: str | None = None) -> None:
        self._call = call
        self._dtype = dtype
        self._device = device
        self.slots = [self._tensor(leaf) for leaf in call.slots]
        self.start = [self._tensor(leaf) for leaf in call.start]
        self.library: TorchLibraryCall = restored(call.code, self.slots)
        self.library.follow(
            [
                (tensor, [self.slots[place] for place in leaf.stems_from])
                for tensor, leaf in zip(self.slots, call.slots, strict=True)
                if leaf.stems_from
            ]
        )
        self.parameters = [self.slots[place] for place in call.parameter_slots]
        self.arguments = self.parameters + (self.start if call.start_is_argument else [])
        if call.start_needs_gradient:
            for part in self.start:
                part.requires_grad_()
        self._p = call.point

    def _tensor(self, leaf: Leaf) -> Tensor:
        tensor = torch.tensor(leaf.value, device=self._device or leaf.device)
        if self._dtype and tensor.is_floating_point():
            tensor = tensor.to(getattr(torch, self._dtype))
        if leaf.kind == "parameter":
            return torch.nn.Parameter(tensor, leaf.needs_gradient)
        return tensor.requires_grad_(leaf.needs_gradient)

    def like_start(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(values, dtype=self.start[0].dtype, device=self.start[0].device)

    def move_to(self, p: Array) -> None:
        if np.array_equal(p, self._p):
            return
        self._p = p.copy()
        with torch.no_grad():
            for tensor, values in zip(self.arguments, self._call.split(self._p), strict=True):
                tensor.copy_(torch.from_numpy(values))


def _flat(tensors: Sequence[Tensor]) -> NDArray[Any]:
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu().numpy()


class _TorchReplay(Replay):
    """`solve` gives the parts of the states, each with the times first."""

    def __init__(self, call: Call, loaded: _Loaded, solve: Callable[[], list[Tensor]]) -> None:
        self._call = call
        self._loaded = loaded
        self._solve = solve
        self.keeps_graph = False  # in a solve that is not differentiated

    def states(self, p: Array) -> NDArray[Any]:
        self._loaded.move_to(p)
        with torch.set_grad_enabled(self.keeps_graph):
            parts = self._solve()
        return self._call.by_member([part.detach().cpu().numpy() for part in parts])

    def gradient_for(self, cotangent: Sequence[NDArray[Any]]) -> Callable[[Array], NDArray[Any]]:
        loaded = self._loaded
        weights = [loaded.like_start(part) for part in cotangent]

        def gradient(p: Array) -> NDArray[Any]:
            loaded.move_to(p)
            pairs = zip(self._solve(), weights, strict=True)
            first, *others = ((part * weight).sum() for part, weight in pairs)
            loss = sum(others, first)
            return _flat(torch.autograd.grad(loss, loaded.arguments, materialize_grads=True))

        return gradient


class _OwnCall(_TorchReplay):
    def __init__(self, call: Call, tighter_by: float) -> None:
        super().__init__(call, _Loaded(call), self._made_again)
        self.keeps_graph = call.flags["grad_enabled"] and not call.mode
        self._tighter_by = tighter_by
        self._work: dict[str, Any] = {}

    def _made_again(self) -> list[Tensor]:
        library = self._loaded.library
        result = library.solve(self._loaded.start, self._tighter_by)
        library.require_success(result)
        self._work = library.work(result)
        return library.states(result)

    def work(self) -> dict[str, int]:
        return {name: int(counts.max()) for name, counts in self._work.items()}


def own_call(call: Call, tighter_by: float) -> Replay:
    return _OwnCall(call, tighter_by)


class _ByBackend(_TorchReplay):
    """A backend takes the state as one tensor, and so several parts are joined for it."""

    def __init__(self, call: Call, solver: FunctionSolver, settings: Settings) -> None:
        is_moved = settings.device != call.device
        device = settings.device.replace("gpu", "cuda") if is_moved else None
        dtype = settings.dtype if settings.dtype != call.dtype else None
        torch.set_default_dtype(getattr(torch, dtype or call.flags["default_dtype"]))
        super().__init__(call, _Loaded(call, dtype, device), self._solved)
        self._settings = settings
        self._library_solve = solver.make()
        self._field = self._loaded.library.field()
        self._grid = Grid.of(call)
        self._is_for_batches = solver.own_steps
        if not call.is_aligned and not solver.own_steps:
            raise UnsupportedError("the members have times of their own, and it takes one set")
        # Members can take steps of their own only if the field lets them differ in time.
        takes_times = call.library == "torchode" or not call.uses_time
        self._is_one_member = solver.own_steps and not (call.batching and takes_times)
        self._is_plain = len(call.start) == 1 and not solver.own_steps
        times = self._grid.times
        self._times = self._loaded.like_start(times[0] if call.is_aligned else times.T)

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        if self._is_plain:
            return parts[0]
        flat = [part.reshape(self._call.members, -1) for part in parts]
        whole = flat[0] if len(flat) == 1 else torch.cat(flat, -1)
        return whole.reshape(1, -1) if self._is_one_member else whole

    def _parts(self, y: Tensor, leading: tuple[int, ...] = ()) -> list[Tensor]:
        if self._is_plain:
            return [y]
        call = self._call
        if len(call.start) == 1:
            return [y.reshape(*leading, *call.start[0].value.shape)]
        return call.by_part(y.reshape(*leading, call.members, -1))

    def _rate(self, t: Tensor, y: Tensor, *_: object) -> Tensor:
        is_own_time = self._call.library == "torchode" and not self._is_one_member
        if self._is_for_batches and not is_own_time:
            t = t[0]
        if self._grid.is_backwards:
            return -self._joined(self._field(-t, self._parts(y)))
        return self._joined(self._field(t, self._parts(y)))

    def _solved(self) -> list[Tensor]:
        start = self._joined(self._loaded.start)
        parameters = self._loaded.parameters
        try:
            states, _ = self._library_solve(
                self._rate, start, self._times, None, parameters, self._settings, None
            )
        except AssertionError as error:  # by which torchdiffeq reports a failure
            raise SolverError(f"it gave up: {str(error).partition(':')[0]}") from None
        self._ran_on = states.device
        saved = states[self._grid.rows]
        return self._parts(saved, (len(saved),))

    def check_placement(self) -> None:
        require_on(self._settings.device, label_of(self._ran_on).partition(":")[0])


def by_backend(call: Call, solver: FunctionSolver, settings: Settings) -> Replay:
    return _ByBackend(call, solver, settings)


class _TorchField(Float64Field):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        torch.set_default_dtype(torch.float64)
        self._loaded = _Loaded(call, "float64")
        self._field = self._loaded.library.field()
        # The mode slows each operation down, so it is kept only for a field that asks for float32.
        t, y = call.points_along(2)[-1]
        point = (t * (1 - 1e-9), y * (1 - 1e-9), call.point)  # which float32 cannot hold
        self._mode: Any = InFloat64()
        wanted = self.rate(*point)
        self._mode = nullcontext()
        with suppress(RuntimeError):  # as when the two precisions meet in a product
            if np.array_equal(self.rate(*point), wanted):
                return
        self._mode = InFloat64()

    def of_members(self, members: Indices) -> "_TorchField":
        return _TorchField(self.call.of_members(members))

    def _rate(self, t: float, y: Tensor) -> Tensor:
        call = self.call
        with self._mode:
            parts = self._field(y.new_tensor(t), [part.clone() for part in call.by_part(y)])
        rates = [
            part.broadcast_to(leaf.value.shape) if part.numel() < leaf.value.size else part
            for part, leaf in zip(parts, call.start, strict=True)
        ]
        return torch.cat([rate.reshape(call.members, -1) for rate in rates], -1)

    def rate(self, t: float, y: Array, p: Array) -> Array:
        self._loaded.move_to(p)
        with torch.set_grad_enabled(self.call.flags["grad_enabled"]):
            return self._rate(t, self._loaded.like_start(y)).detach().cpu().numpy()

    def pull_back(self, t: float, y: Array, p: Array, cotangent: Array) -> tuple[Array, Array]:
        self._loaded.move_to(p)
        state = self._loaded.like_start(y).requires_grad_()
        rate = self._rate(t, state)
        if not rate.requires_grad:
            return np.zeros_like(y), np.zeros(self.call.parameter_count)
        by = [state, *self._loaded.parameters]
        weights = self._loaded.like_start(cotangent)
        both = _flat(torch.autograd.grad(rate, by, weights, materialize_grads=True))
        return both[: y.size].reshape(y.shape), both[y.size :]

    def briefest_feature(self) -> float:
        return self._loaded.library.step_hints().briefest_feature

    def used_slots(self) -> set[int]:
        """A field may branch, so it is asked at saved states, and then along a rough solve."""
        call = self.call
        unused = {place for place, leaf in enumerate(call.slots) if leaf.needs_gradient}
        evaluations = 0

        def rate(t: float, y: Array) -> Array:
            nonlocal evaluations
            evaluations += 1
            rates = self._rate(t, self._loaded.like_start(y).reshape(call.members, -1))
            unused.difference_update(sources_of(rates, self._loaded.slots))
            return rates.detach().cpu().numpy().ravel()

        for t, y in call.points_along(most=20) if call.mode else ():
            if unused:
                rate(t, y)
        if unused and call.mode:
            start_time, times = call.times_of(0)
            step = longest_step(abs(times[-1] - start_time), self.briefest_feature())
            solver = RK23(rate, start_time, call.flat_start.ravel(), times[-1], max_step=step)
            while unused and solver.status == "running" and evaluations < _MOST_EVALUATIONS:
                solver.step()
        return set(range(len(call.slots))) - unused

    def traced(self, t: Traced, parts: list[Traced], slots: dict[int, Traced]) -> list[Any]:
        from odearena.readers.tracing.of_torch import trace_torch  # which no timed worker needs

        call = self.call
        loaded = self._loaded
        time = loaded.like_start(call.start_times[:1]).reshape(())
        start = [part.detach().clone() for part in loaded.start]
        examples = [time, *start, *(loaded.slots[place] for place in slots)]
        # The field takes a batch, which here has one member.
        arguments = [
            value.reshape(example.shape)
            for value, example in zip([t, *parts, *slots.values()], examples, strict=True)
        ]

        def rates() -> list[Tensor]:
            with self._mode:
                return self._field(time, start)

        return trace_torch(rates, arguments, examples)


def own_rates(call: Call, t: float, y: Array) -> list[Any]:
    apply_flags(call)
    loaded = _Loaded(call)
    parts = [loaded.like_start(part) for part in call.by_part(y)]
    rates = loaded.library.field()(loaded.like_start(np.array(t)), parts)
    return [rate.detach().cpu().numpy() for rate in rates]


def float64_field(call: Call) -> Float64Field:
    return _TorchField(call)
