"""Placement. Without a GPU: a second JAX host device, lowering for CUDA, torch's meta device."""

from dataclasses import replace

import jax
import pytest
import torch
import torchdiffeq
from closed_forms import FOR_BACKENDS
from support import case, gradient_error
from torch.utils._python_dispatch import TorchDispatchMode

from odearena import Settings, SolverError
from odearena.catalog import builtin_backends, load_problem
from odearena.errors import UnavailableError
from odearena.frameworks import runtime
from odearena.objective import Objective

SETTINGS = Settings(rtol=1e-8, atol=1e-8, max_steps=1000)
JAX_BACKENDS = ["diffrax-tsit5", "jax-odeint"]


def load(name):
    return builtin_backends()[name].load()


@pytest.mark.parametrize("name", JAX_BACKENDS)
def test_jax_runs_on_the_device_that_is_asked_for(name):
    problem, expected = case("core", "pvtol")
    (experiment,) = problem.experiments
    solver = load(name).build(problem.model, experiment, replace(SETTINGS, device="cpu:1"))
    solver.outputs(problem.guess)
    assert solver.ran_on() == "cpu:1"
    weights = experiment.weights / problem.reading_count
    _, gradient = solver.loss_and_gradient(problem.guess, experiment.readings, weights)
    assert solver.ran_on() == "cpu:1"
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-6


@pytest.mark.parametrize("name", ["jax-odeint", "scipy-fd", "torchdiffeq-adjoint"])
def test_work_that_fell_back_to_the_cpu_is_caught(name):
    def stays_on_the_cpu(model, experiment, settings):
        return load(name).build(model, experiment, replace(settings, device="cpu"))

    problem = load_problem("pendulum")
    backend = replace(load(name), build=stays_on_the_cpu)
    objective = Objective(backend, problem, replace(SETTINGS, device="gpu"))
    objective.outputs(problem.guess)
    with pytest.raises(SolverError, match=r"ran on cpu.*not on gpu"):
        objective.check_placement()


@pytest.mark.parametrize("name", JAX_BACKENDS)
def test_the_gradient_lowers_for_cuda(name, monkeypatch):
    # diffrax's checks of its arguments would raise through a callback, which needs the real device.
    monkeypatch.setattr("equinox._errors.EQX_ON_ERROR", "nan")
    jax.clear_caches()
    jitted, jit = {}, jax.jit

    def remember(function, **options):
        jitted.setdefault(getattr(function, "__name__", ""), function)
        return jit(function, **options)

    problem = load_problem("pvtol")
    (experiment,) = problem.experiments
    runtime.start(load(name), "cpu", "float64")
    with monkeypatch.context() as patch:
        patch.setattr(jax, "jit", remember)
        load(name).build(problem.model, experiment, SETTINGS)
    traced = jit(jitted["packed_gradient"]).trace(
        problem.guess, None, experiment.readings, experiment.weights
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text
    assert "f64" in text


class DevicesUsed(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices, self.operations = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__ not in ("lift_fresh.default", "_to_copy.default"):  # the way there
            leaves = torch.utils._pytree.tree_leaves(args)
            self.devices |= {x.device.type for x in leaves if isinstance(x, torch.Tensor)}
        self.operations.add(function.__name__)
        return function(*args, **(kwargs or {}))


def test_torch_keeps_every_tensor_on_the_device(make_problem, monkeypatch):
    def one_euler_step(field, y0, ts, **options):  # step control needs values, and meta has none
        return y0 + (ts - ts[0])[:, None] * field(ts[0], y0)

    monkeypatch.setattr(torchdiffeq, "odeint_adjoint", one_euler_step)
    exact = FOR_BACKENDS["everything"]
    problem = make_problem(
        exact.toml.replace('"gain*b"', '"where(b > 1, 2, max(gain, 1))"'), exact.data
    )
    objective = Objective(load("torchdiffeq-adjoint"), problem, replace(SETTINGS, device="meta"))
    # It gets as far as the copy to the host, which is what waits for a GPU.
    with DevicesUsed() as used, pytest.raises(NotImplementedError, match="copy out of meta"):
        objective.loss_and_gradient(problem.guess)
    assert used.devices == {"meta"}
    assert "index_put.default" in used.operations  # the backward pass ran too
    objective.check_placement()


@pytest.mark.parametrize(
    "name", [name for name in builtin_backends() if name.startswith(("diffrax", "jax", "torch"))]
)
def test_on_a_real_gpu(name):
    try:
        card = runtime.start(load(name), "gpu", "float64")
    except UnavailableError as error:
        pytest.skip(str(error))
    problem, expected = case("core", "pvtol")
    objective = Objective(load(name), problem, replace(SETTINGS, device="gpu"))
    _, gradient = objective.loss_and_gradient(problem.guess)
    objective.check_placement()
    assert card != runtime.wake("numpy", "cpu")
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-6


def test_the_loop_flag_joins_the_users_own_flags(monkeypatch):
    monkeypatch.setattr(runtime, "_loop_flag_helps", lambda: True)
    monkeypatch.setenv("XLA_FLAGS", "--a --xla_backend_extra_options=b=1")
    assert runtime.environment("jax", "cpu", stock=False)["XLA_FLAGS"] == (
        "--a --xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000,b=1"
    )
    assert "XLA_FLAGS" not in runtime.environment("jax", "cpu", stock=True)
    assert "XLA_FLAGS" not in runtime.environment("jax", "gpu", stock=False)
