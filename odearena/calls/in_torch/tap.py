"""Watches a call in PyTorch, and takes the cotangent that the backward pass brings to it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from odearena.base.errors import UnsupportedError
from odearena.calls.call import Call, Leaf, shared_times
from odearena.calls.libraries.contract import TorchLibraryCall
from odearena.calls.recorder import Recorder, place_of_call
from odearena.calls.taking import TWICE, arguments_of, scalar_tolerances

_ORDER = itertools.count()


@dataclass(eq=False)
class _Watched:
    """A call whose result needs a gradient, and the cotangents that have come for its outputs."""

    place: str
    make: Callable[[], Call]
    order: int = field(default_factory=lambda: next(_ORDER))
    cotangents: dict[int, NDArray[Any]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def differentiated(self) -> Call:
        call = self.make()
        cotangent = [
            self.cotangents.get(number, np.zeros_like(part))
            for number, part in enumerate(call.states)
        ]
        return replace(call, mode="reverse", cotangent=tuple(cotangent), notes=self.notes)


# The calls that the backward pass in hand has reached. It meets the last call first.
_reached: list[_Watched] = []


def tapped(library: TorchLibraryCall, solve: Callable[[], Any], recorder: Recorder) -> Any:
    """Makes the script's call, and tells the recorder of it now or after the backward pass."""
    place = place_of_call()
    if not torch.is_grad_enabled() and not recorder.wants_solve:
        result = solve()
        recorder.solved(place, _unwanted)
        return result

    before: dict[str, Any] | Exception
    try:
        before = _before_the_call(library)
    except Exception as error:  # it matters only if this call turns out to be the workload
        before = error
    result = solve()
    make = _maker(library, result, place, before)

    watched = _Watched(place, make)
    for number, output in enumerate(library.outputs(result) if torch.is_grad_enabled() else ()):
        if getattr(output, "requires_grad", False):
            output.register_hook(partial(_arrived, watched, number, library.time_axis, recorder))
    recorder.solved(place, make)
    return result


def _unwanted() -> Call:
    raise AssertionError("the recorder had not wanted this call")


def _before_the_call(library: TorchLibraryCall) -> dict[str, Any]:
    """The fields of a Call that the call itself may change, as a counter in a module is."""
    arguments = arguments_of(library, _is_slot)
    slots = [
        _leaf(name, tensor, sources_of(tensor, arguments.arrays))
        for name, tensor in zip(arguments.names, arguments.arrays, strict=True)
    ]
    return {
        "code": arguments.code,
        "slots": tuple(slots),
        "start": tuple(map(_leaf, arguments.start_names, arguments.start)),
        "device": "cpu" if arguments.start[0].device.type == "cpu" else "gpu",
        "flags": {
            "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
            "matmul_precision": torch.get_float32_matmul_precision(),
            "cudnn_tf32": torch.backends.cudnn.allow_tf32,
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "grad_enabled": torch.is_grad_enabled(),
        },
    }


def _maker(
    library: TorchLibraryCall, result: Any, place: str, before: dict[str, Any] | Exception
) -> Callable[[], Call]:
    """Copies the result at once, since the script may change it, and keeps none of its graph."""
    try:
        if isinstance(before, Exception):
            raise before
        library.require_success(result)
        start_times, times = shared_times(*map(_numbers, library.times(result)))
        tolerances = library.tolerances()
        call = Call(
            library=library.module,
            framework="torch",
            place=place,
            method=library.method(),
            start_times=start_times,
            times=times,
            states=tuple(map(_numbers, library.states(result))),
            tolerances=scalar_tolerances(tolerances and [*map(_tightest, tolerances)]),
            **before,
        )
    except Exception as error:
        return partial(_raise, error.with_traceback(None))
    return lambda: call


def _raise(error: Exception) -> Call:
    raise error


def _arrived(
    watched: _Watched, number: int, time_axis: int, recorder: Recorder, cotangent: Any
) -> None:
    if cotangent is None:
        return
    if not _reached:
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(partial(_after_backward, recorder))
    if not watched.cotangents:
        _reached.append(watched)
    # A backward pass keeps a graph only with create_graph, which torch.func always sets.
    if torch.is_grad_enabled() and torch.func.debug_unwrap(cotangent) is cotangent:
        watched.notes = (TWICE,)
    try:
        watched.cotangents[number] = _numbers(cotangent.movedim(time_axis, 0))
    except UnsupportedError as error:
        watched.make = partial(_raise, error.with_traceback(None))


def _after_backward(recorder: Recorder) -> None:
    for watched in sorted(_reached, key=lambda watched: watched.order):
        recorder.count_differentiated()
        if recorder.is_due:
            recorder.finish(watched.place, watched.differentiated)
    _reached.clear()


def _is_slot(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _numbers(tensor: Any) -> NDArray[Any]:
    given = torch.as_tensor(tensor)
    with torch._C._DisableFuncTorch():  # whose tensors only wrap those that have the numbers
        plain = torch.func.debug_unwrap(given)
        if plain.shape != given.shape:
            raise UnsupportedError("it is under torch's vmap; give the solver the batch itself")
        return np.array(plain.detach().cpu().resolve_conj().numpy(), order="C")


def _tightest(tolerance: Any) -> float:
    if isinstance(tolerance, list | tuple):
        return min(map(_tightest, tolerance))
    return float(tolerance.min() if torch.is_tensor(tolerance) else tolerance)


def _leaf(name: str, tensor: Any, stems_from: tuple[int, ...] = ()) -> Leaf:
    return Leaf(
        name,
        _numbers(tensor),
        kind="parameter" if isinstance(tensor, torch.nn.Parameter) else "tensor",
        needs_gradient=tensor.requires_grad,
        device=str(tensor.device),
        stems_from=stems_from,
    )


def sources_of(tensor: Any, slots: list[Any]) -> tuple[int, ...]:
    """The places of the slots that are leaves of the graph which computed the tensor."""
    leaves = set()
    seen = set()
    waiting = [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.add(id(node.variable))
        waiting += [earlier for earlier, _ in node.next_functions]
    return tuple(place for place, slot in enumerate(slots) if id(slot) in leaves)
