"""The rows of a script: its own call, and the backends that are worth setting against it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from odearena.base.errors import InputError
from odearena.base.requirements import is_installed
from odearena.calls.routes import FEW_PARAMETERS
from odearena.calls.script import Script
from odearena.catalog.backend_ref import BackendRef
from odearena.catalog.backends import builtin_backends
from odearena.execution.cores import Threads
from odearena.measures.of_scripts.task import STIFF_STEPS, OwnCall, ScriptCell, ScriptTask
from odearena.programs import runtime
from odearena.runner.options import FINEST_FLOAT32, SWEEP, RunOptions
from odearena.store.columns import DEFAULT_TARGETS, YOURS, YOURS_WITH_FLAGS
from odearena.store.variables import added_flags

# The seconds for all of a backend's process, so that one far behind does not hold the answer up.
_BUDGET_S = 45.0
# From this many steps for stability on, an implicit method may win.
_MAY_BE_STIFF = 300
_MOST_IN_FORWARD_MODE = 12  # entries of p
_MOST_MEMBERS_IN_A_LOOP = 32
_MOST_STATES_IN_A_LOOP = 200
# These differ from another backend only in how they differentiate.
_FORWARDS = ("diffrax-tsit5-forward", "diffrax-tsit5-sensitivities")
_FOR_GRADIENTS = (*_FORWARDS, "torchdiffeq-adjoint", "torchdiffeq-seminorm")
_EXPLICIT = {
    "jax": ("diffrax-tsit5", *_FORWARDS, "diffrax-dopri5-backsolve", "jax-odeint"),
    "torch": (
        "torchdiffeq-backprop",
        "torchdiffeq-adjoint",
        "torchdiffeq-seminorm",
        "torchdiffeq-dopri8",
        "torchode-tsit5",
    ),
    "numpy": ("scipy-fd",),
}


class ScriptPlan:
    """Without `backends`, it chooses them. With `is_alone`, the script's own call is all."""

    def __init__(
        self,
        script: Script,
        backends: Sequence[BackendRef],
        options: RunOptions,
        *,
        is_alone: bool,
    ) -> None:
        self.script = script
        self._options = options
        self._measures = _measures_of(script, options)
        self._is_chosen = not backends
        self.is_race = self._is_chosen and "tols" not in options.overrides()
        self.backends: list[BackendRef] = [OwnCall.of_script(script)]
        if is_alone:
            return
        if not backends and self._would_gain_flags():
            self.backends.append(OwnCall.of_script(script, YOURS_WITH_FLAGS))
        self.backends += backends or _rivals(script, self._measures)
        if [ref.name for ref in self.backends].count(YOURS) > 1:
            raise InputError(
                f"a backend is named {YOURS!r}, as the script's own call is; rename it"
            )

    def _would_gain_flags(self) -> bool:
        call = self.script.call
        stock = self._options.stock
        flags = call.variables.get("XLA_FLAGS")
        ours = runtime.environment(call.framework, call.device, stock=stock, flags=flags)
        return bool(added_flags({**os.environ, **call.variables}, ours))

    def tasks(self) -> Iterator[ScriptTask]:
        default: Threads = "all" if self.script.call.device == "gpu" else 1
        for number, threads in enumerate(self._options.threads or [default]):
            for ref in self.backends:
                for cell in self._cells_of(ref):
                    on_threads = replace(cell, threads=threads, is_variant=number > 0)
                    yield from (ScriptTask(on_threads, measure) for measure in self._measures)

    def _cells_of(self, ref: BackendRef) -> Iterator[ScriptCell]:
        options = self._options
        call = self.script.call
        rtol, _ = self.script.tolerances
        cell = ScriptCell(self.script, ref, call.device, call.dtype, rtol, stock=options.stock)
        if isinstance(ref, OwnCall):
            yield replace(cell, budget=options.budget or cell.budget)
            return
        is_numpy = ref.framework == "numpy"
        device = ref.device_for(call.device) if options.device == "all" else options.device
        budget = options.budget or (_BUDGET_S if self._is_chosen else cell.budget)
        tols = options.overrides().get("tols", (rtol,))
        if "tols" not in options.overrides():
            target = options.target_error or DEFAULT_TARGETS[call.dtype]
            cell = replace(cell, target=target, follows_yours=not options.target_error)
        for dtype in options.dtype or ["float64" if is_numpy else call.dtype]:
            for stage, tol in enumerate(tols):
                if tols == SWEEP and dtype == "float32" and tol < FINEST_FLOAT32:
                    continue
                yield replace(
                    cell,
                    device=device,
                    dtype=dtype,
                    tol=tol,
                    max_steps=options.max_steps,
                    budget=budget if options.budget else budget * len(tols) * len(self._measures),
                    stage=stage,
                )

    def about(self) -> dict[str, Any]:
        """The script's entry among the problems of run.json."""
        script = self.script
        call = script.call
        return {
            "description": script.description,
            "digest": script.digest(),
            "parameters": [],
            "scored": (),
            "notes": script.notes,
            "script": {
                "source": script.source,
                "call": script.number,
                "library": call.library,
                "framework": call.framework,
                "has_fixed_steps": call.tolerances is None,
                "kept_out": script.kept_out,
                "changes": {ref.name: self._change_to(ref) for ref in self.backends},
                "libraries": {ref.name: next(iter(ref.requires), "") for ref in self.backends},
            },
        }

    def _change_to(self, ref: BackendRef) -> str:
        """The backend's call as the user would write it. It is empty if the field must change."""
        call = self.script.call
        if not ref.spelling or ref.framework != call.framework:
            return ""
        if call.batching == "vmap" and call.is_aligned and not ref.own_steps:
            return f"{ref.spelling} once for the whole batch, with jax.vmap around the field"
        if call.batching == "axis" and call.framework == "jax" and ref.own_steps:
            return f"{ref.spelling} for each member, under jax.vmap"
        if call.flags.get("grad_enabled") and not call.mode:  # a backend's solve keeps no graph
            return f"{ref.spelling} under torch.no_grad()"
        return ref.spelling


def _measures_of(script: Script, options: RunOptions) -> tuple[str, ...]:
    is_differentiated = bool(script.call.mode)
    for measure in options.measure or ():
        if measure not in ("gradient", "solve"):
            raise InputError(f"--measure: a script has a gradient and a solve, but no {measure}")
        if measure == "gradient" and not is_differentiated:
            raise InputError(f"--measure: {script.name} differentiates no call; measure its solve")
    if options.batch:
        raise InputError("--batch: a script has a batch of its own")
    return options.measure or (("gradient",) if is_differentiated else ("solve",))


def _rivals(script: Script, measures: Sequence[str]) -> list[BackendRef]:
    """The backends of the script's own framework, and the likeliest of each other library."""
    call = script.call
    builtins = builtin_backends()
    names = list(_of_own_framework(script, measures))
    if script.graph:
        names += _of_other_frameworks(script, measures)
    refs = [builtins[name] for name in dict.fromkeys(names)]
    if call.mode == "forward":  # it may want the whole Jacobian, which no adjoint gives
        refs = [ref for ref in refs if ref.is_forward or ref.framework == "numpy"]
    if call.device == "gpu":
        refs = [ref for ref in refs if ref.framework != "numpy"]
    return [ref for ref in refs if all(map(is_installed, runtime.modules_of(ref)))]


def _of_own_framework(script: Script, measures: Sequence[str]) -> Iterator[str]:
    call = script.call
    has_few = len(call.point) <= _MOST_IN_FORWARD_MODE or call.mode == "forward"
    is_stiff = script.explicit_steps > STIFF_STEPS and call.framework != "torch"
    for name in () if is_stiff else _EXPLICIT[call.framework]:
        if name in _FOR_GRADIENTS and "gradient" not in measures:
            continue
        if name in _FORWARDS and not has_few:
            continue
        if name.startswith("torchdiffeq") and not call.is_aligned:
            continue
        yield name
    if call.framework == "numpy":
        yield "scipy-lsoda-fd"
    if call.framework == "jax" and script.explicit_steps > _MAY_BE_STIFF:
        yield "diffrax-kvaerno5"
        if has_few and "gradient" in measures:
            yield "diffrax-kvaerno5-forward"


def _of_other_frameworks(script: Script, measures: Sequence[str]) -> Iterator[str]:
    call = script.call
    is_stiff = script.explicit_steps > STIFF_STEPS
    may_be_stiff = script.explicit_steps > _MAY_BE_STIFF
    if call.framework != "jax":
        if not is_stiff:
            yield "diffrax-tsit5"
        if may_be_stiff:
            yield "diffrax-kvaerno5"
        if call.mode and not is_stiff:
            yield "jax-odeint"
    if call.framework != "torch" and not is_stiff:
        # torchdiffeq would loop over members that have times of their own.
        takes_own_times = not call.is_aligned and is_installed("torchode")
        yield "torchode-tsit5" if takes_own_times else "torchdiffeq-backprop"

    # The remaining libraries solve one member at a time. All but an adjoint also pay for each
    # parameter.
    has_few = "gradient" not in measures or len(call.point) <= FEW_PARAMETERS
    is_small = call.members <= _MOST_MEMBERS_IN_A_LOOP
    if has_few and is_small and call.state_count <= _MOST_STATES_IN_A_LOOP:
        yield "scipy-lsoda-fd"
        if may_be_stiff:
            yield from ("casadi-cvodes", "diffsol-bdf")
        else:
            yield from ("casadi-cvodes-adams", "diffsol-tsit45", "heyoka-taylor")
    elif may_be_stiff and is_small and not has_few:
        yield "diffsol-bdf-adjoint"
