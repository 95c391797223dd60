"""Placement. Without a GPU: a second JAX host device, lowering for CUDA, torch's meta device."""

from dataclasses import replace

import jax
import many_experiments
import numpy as np
import pytest
import torch
import torchdiffeq
from closed_forms import FOR_BACKENDS
from support import case, gradient_error
from torch.utils._python_dispatch import TorchDispatchMode

from odearena import Settings, SolverError
from odearena.catalog import builtin_backends, load_problem
from odearena.errors import UnavailableError
from odearena.fitting.minibatches import MinibatchTrainer
from odearena.frameworks import runtime
from odearena.hardware import card_name
from odearena.measure import cost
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
        self.devices, self.operations, self.on_the_host = set(), set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__ not in ("lift_fresh.default", "_to_copy.default"):  # the way there
            leaves = torch.utils._pytree.tree_leaves(args)
            devices = {x.device.type for x in leaves if isinstance(x, torch.Tensor)}
            self.devices |= devices
            self.on_the_host |= {function.__name__} if "cpu" in devices else set()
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


def trainer_on(device, name, problem):
    settings = replace(SETTINGS, device=device)
    return MinibatchTrainer(load(name), problem, settings, 0.01, np.arange(2))


def test_a_training_in_jax_stays_on_its_device():
    trainer = trainer_on("cpu:1", "jax-odeint", load_problem("hybrid:n=3:width=2"))
    first = trainer.step(np.arange(2))
    with jax.transfer_guard_device_to_device("disallow"):
        assert trainer.step(np.arange(2)) < first
    trainer.check_placement()


def test_a_training_in_torch_keeps_every_tensor_on_the_device(monkeypatch):
    def one_euler_step(field, y0, ts, **options):
        return y0 + (ts - ts[0])[:, None, None] * field(ts[0], y0)

    monkeypatch.setattr(torchdiffeq, "odeint", one_euler_step)
    trainer = trainer_on("meta", "torchdiffeq-backprop", many_experiments.problem("uneven", 3, "k"))
    with DevicesUsed() as used, pytest.raises(RuntimeError, match="meta"):  # as it reads the loss
        trainer.step(np.arange(2))
    assert "addcdiv_.default" in used.operations  # so Adam has moved the parameters
    # Adam counts its steps on the host.
    assert used.on_the_host <= {"add_.Tensor", "_local_scalar_dense.default"}
    trainer.check_placement()


@pytest.mark.parametrize(
    "name", ["diffrax-tsit5", "jax-odeint", "torchdiffeq-adjoint", "torchode-tsit5"]
)
def test_a_training_on_a_real_gpu(name):
    try:
        runtime.start(load(name), "gpu", "float64")
    except UnavailableError as error:
        pytest.skip(str(error))
    problem = load_problem("hybrid:n=4")
    trainers = [trainer_on("gpu", name, problem), trainer_on("cpu", "scipy-fd", problem)]
    losses = [[each.step(np.arange(4)) for _ in range(3)] for each in trainers]
    trainers[0].check_placement()
    np.testing.assert_allclose(*losses, rtol=1e-5)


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


@pytest.fixture(params=["jax-odeint", "torchdiffeq-adjoint"])
def on_gpu(request):
    """A framework in float32, and a function that puts an array on the card."""
    if not card_name():
        pytest.skip("this machine has no NVIDIA card")
    runtime.start(backend := load(request.param), "gpu", "float32")  # so an unusable card fails
    if backend.framework == "jax":
        return "jax", lambda array: jax.device_put(array, jax.devices("gpu")[0])
    return "torch", lambda array: torch.tensor(array, device="cuda")


def test_a_real_gpu_multiplies_in_full_float32(on_gpu):
    matrix = np.random.default_rng(0).normal(size=(512, 512)).astype("float32")
    placed, right = on_gpu[1](matrix), matrix.astype(float) @ matrix
    error = np.linalg.norm(np.array((placed @ placed).tolist()) - right) / np.linalg.norm(right)
    assert error < 1e-5  # TF32 gives about 3e-4


def test_a_real_gpus_memory_is_that_of_the_call_alone(on_gpu):
    framework, place = on_gpu

    def taking(megabytes):
        array = place(np.zeros(megabytes * 10**6, "uint8"))
        return jax.block_until_ready(array)

    taking(800)
    kept = taking(200)
    found = cost.memory_of(lambda: taking(100), framework, "gpu")
    assert found["device_memory_mb"] == pytest.approx(100, rel=0.5)  # allocators round up
    del kept


def test_jaxs_memory_is_counted_above_an_earlier_peak(monkeypatch):
    """The CPU keeps no statistics, so they are made here from JAX's live arrays."""
    peak, limit = 0, 10**10

    def memory_stats(_=None):
        nonlocal peak
        held = sum(array.nbytes for array in jax.live_arrays("cpu"))
        peak = max(peak, held)
        return {"bytes_in_use": held, "peak_bytes_in_use": peak, "bytes_limit": limit}

    def taking(megabytes):
        array = jax.device_put(np.zeros(megabytes * 10**6, "uint8"), cpu)
        memory_stats()
        return array

    monkeypatch.setattr(type(cpu := jax.devices("cpu")[0]), "memory_stats", memory_stats)
    monkeypatch.setattr(cost, "jax_device", lambda _: cpu)
    taking(80)
    kept = taking(20)
    found = cost.memory_of(lambda: taking(5), "jax", "gpu")
    assert found["device_memory_mb"] == pytest.approx(5, abs=0.5)
    limit = peak  # with no room for ballast, there is no figure
    assert "device_memory_mb" not in cost.memory_of(lambda: taking(5), "jax", "gpu")
    del kept


def test_neither_framework_is_left_to_use_tf32():
    jax.config.update("jax_default_matmul_precision", None)
    torch.set_float32_matmul_precision("high")
    runtime.start(load("jax-odeint"), "cpu", "float32")
    runtime.start(load("torchdiffeq-adjoint"), "cpu", "float32")
    traced = jax.jit(lambda a: a @ a).trace(np.eye(2, dtype="float32"))
    assert "HIGHEST" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cudnn.allow_tf32


def test_the_loop_flag_joins_the_users_own_flags(monkeypatch):
    monkeypatch.setattr(runtime, "_loop_flag_helps", lambda: True)
    monkeypatch.setenv("XLA_FLAGS", "--a --xla_backend_extra_options=b=1")
    assert runtime.environment("jax", "cpu", stock=False)["XLA_FLAGS"] == (
        "--a --xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000,b=1"
    )
    assert "XLA_FLAGS" not in runtime.environment("jax", "cpu", stock=True)
    assert "XLA_FLAGS" not in runtime.environment("jax", "gpu", stock=False)
