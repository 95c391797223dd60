"""Captures and examines a call in the tests' own process, which spares a test two workers."""

import importlib
from contextlib import contextmanager
from functools import reduce
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from odearena.calls import running
from odearena.calls.recorder import Recorder, Taken
from odearena.calls.script import Script, _examine
from odearena.catalog.backends import builtin_backends
from odearena.measures.of_scripts.objective import built
from odearena.measures.of_scripts.scores import score_gradient, score_states
from odearena.measures.of_scripts.task import OwnCall, ScriptCell


@contextmanager
def settings_kept():
    """The reference and the rows set their processes up, which here is that of all tests."""
    dtype = torch.get_default_dtype()
    threads = torch.get_num_threads()
    float32 = jnp.float32
    samplers = dict(vars(jax.random))
    names = ("jax_enable_x64", "jax_default_matmul_precision")
    config = {name: getattr(jax.config, name) for name in names}
    try:
        torch.set_num_threads(1)  # as in their workers
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)
        jnp.float32 = float32
        vars(jax.random).update(samplers)
        for name, value in config.items():
            jax.config.update(name, value)


def taken_from(program, number=1, *, x64=True):
    """The Call or the Refusal that the program gives, and what it returns when it runs on."""
    messages = []
    with pytest.MonkeyPatch.context() as patch, settings_kept():
        patch.setattr(Recorder, "_stop", lambda _: None)
        patch.setattr("odearena.calls.recorder.imported", lambda _: {})
        recorder = Recorder(number, SimpleNamespace(send=messages.append))
        for library in running._LIBRARIES:
            module = importlib.import_module(library.module)
            for entry in library.entries:
                *classes, name = entry.split(".")
                owner = reduce(getattr, classes, module)
                watched = running.watching(library, entry, getattr(owner, name), recorder)
                patch.setattr(owner, name, watched)
        jax.config.update("jax_enable_x64", x64)
        torch.manual_seed(0)
        result = jax.block_until_ready(program())
    taken = [message for message in messages if isinstance(message, Taken)]
    best = max(taken, key=lambda message: (message.is_final, message.is_differentiated))
    return best.call, result


def examined(call, *, of_all_members=True):
    messages = []
    with settings_kept():
        script = Script("program", call, reference_timeout=120)
        _examine(script, of_all_members, SimpleNamespace(send=messages.append))
    return messages[-1]


def script_of(program, number=1, **options):
    """The examined script, and what the program returns."""
    call, result = taken_from(program, number, **options)
    return examined(call), result


def score_of(script, backend="yours", tol=None):
    """The score of that row's answer, on the members that the script's reference has."""
    call = script.call
    ref = OwnCall.of_script(script) if backend == "yours" else builtin_backends()[backend]
    dtype = "float64" if ref.framework == "numpy" else call.dtype
    cell = ScriptCell(script, ref, "cpu", dtype, script.tolerances[0])
    with settings_kept():
        jax.config.update("jax_enable_x64", dtype == "float64")
        objective = built(cell, tol)
        members = script.right.members
        if not call.mode:
            states = objective.timed_call("solve")(call.point)[:, members]
            return score_states(script.right, np.asarray(states, float), cell.tol)
        if len(members) < call.members:
            return score_gradient(call, script.right, objective.gradient_of(members), cell.tol)
        gradient = np.asarray(objective.timed_call("gradient")(call.point), float)
        return score_gradient(call, script.right, gradient, cell.tol)


def error_of(script, backend="yours", tol=None):
    errors = score_of(script, backend, tol).errors
    return errors["gradient_error" if script.call.mode else "solution_error"]
