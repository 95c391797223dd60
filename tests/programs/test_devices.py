"""Placement. Without a GPU: a second JAX host device, lowering for CUDA, a strict torch device."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import jax
import many_experiments
import numpy as np
import on_strict_device
import pytest
import strict_device
import torch
from closed_forms import FOR_BACKENDS, FOR_REFERENCE
from support import DECAY_DATA, case, gradient_error, one_state

from odearena import Settings, SolverError
from odearena.base.errors import UnavailableError
from odearena.base.hardware import card_name
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.pinn.config import PinnConfig
from odearena.pinn.network import Network
from odearena.programs import runtime
from odearena.programs.minibatches import MinibatchTrainer
from odearena.programs.objective import LOOP, Objective
from odearena.store.variables import added_flags
from odearena.timing import memory

SETTINGS = Settings(rtol=1e-8, atol=1e-8, max_steps=1000)
JAX_BACKENDS = ["diffrax-tsit5", "jax-odeint"]
TORCHDIFFEQ = ["torchdiffeq-adjoint", "torchdiffeq-seminorm", "torchdiffeq-backprop"]
TORCH_BACKENDS = [*TORCHDIFFEQ, "torchode-tsit5"]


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
    problem = load_problem("pvtol")
    (experiment,) = problem.experiments
    runtime.start(load(name), "cpu", "float64")
    driver = load(name).build(problem.model, experiment, SETTINGS).driver()
    arguments = (problem.guess, {}, experiment.readings, experiment.weights)
    traced = jax.jit(driver.packed_gradient).trace(*arguments)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text
    assert "f64" in text


@pytest.fixture(scope="module")
def on_card():
    """Calls a function in the one process that has the strict device."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=strict_device.install) as process:
        yield lambda function, *args: process.submit(function, *args).result()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("expression", "device", "values"),
    [
        ("card * card", "card", [1, 4, 9]),
        ("card * host[1]", "card", [2, 4, 6]),
        ("host[1] * card", "card", [2, 4, 6]),
        ("card[host > 1]", "card", [2, 3]),
        ("card[torch.tensor([2, 0])]", "card", [3, 1]),
        ("(card[1:].zero_(), card)[1]", "card", [1, 0, 0]),
        ("torch.zeros_like(card).copy_(host)", "card", [1, 2, 3]),
        ("host.copy_(2 * card)", "cpu", [2, 4, 6]),
        ("torch.from_numpy(card.cpu().numpy())", "cpu", [1, 2, 3]),
    ],
)
def test_the_strict_device_allows_what_cuda_allows(on_card, expression, device, values):
    assert on_card(on_strict_device.evaluate, expression) == (device, values)


@pytest.mark.parametrize(
    "expression",
    [
        "card + host",
        "card + host[:1]",
        "card @ host",
        "torch.cat([card, host])",
        "torch.stack([card[0], host[0]])",
        "torch.where(host > 1, card, card)",
        "host[card > 1]",
        "host[0].add_(card[0])",
        "card.gather(0, torch.tensor([0]))",
        "card.numpy()",
        "np.asarray(card)",
    ],
)
def test_the_strict_device_refuses_what_cuda_refuses(on_card, expression):
    with pytest.raises((RuntimeError, TypeError), match=r"mixes the card|\.cpu\(\)|subclasses"):
        on_card(on_strict_device.evaluate, expression)


def test_the_strict_device_catches_a_misplacement_that_the_cpu_hides(on_card, make_problem):
    problem = make_problem(one_state(k="{ guess = 0.5 }"), DECAY_DATA)
    misplaced = on_strict_device.solve_with_times_left_on_the_host
    assert on_card(misplaced, problem, "cpu") == pytest.approx([0], abs=1e-9)
    with pytest.raises(RuntimeError, match=r"mixes the card with a CPU tensor of shape \(3,\)"):
        on_card(misplaced, problem, "card")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, "everything") for name in TORCH_BACKENDS),
        ("torchdiffeq-adjoint", "fitted switching time"),
        ("torchdiffeq-backprop", "fitted switching time"),
        slow("torchdiffeq-seminorm", "fitted switching time"),
        *(slow(name, "uneven steps") for name in TORCH_BACKENDS),
        *(slow(name, "pulse on the clock") for name in TORCH_BACKENDS),
        *(slow(name, "rate of time alone") for name in TORCH_BACKENDS),
    ],
)
def test_a_gradient_in_torch_on_the_strict_device(on_card, make_problem, name, form):
    exact = FOR_REFERENCE[form]
    # Numbers as the branches of a choice are easily left on the host. The value stays the same.
    toml = exact.toml.replace('"gain*b"', '"max(gain, 1)*b*where(b > 9, 2, 1)"')
    problem = make_problem(toml, exact.data)
    _, loss, gradient, _ = on_card(on_strict_device.solve, name, problem, problem.guess)
    right_loss, right_gradient = exact.loss_and_gradient(problem.guess)
    assert loss == pytest.approx(right_loss, rel=1e-5)
    assert gradient_error(problem, gradient, right_gradient) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", TORCH_BACKENDS)
@pytest.mark.parametrize("problem_name", ["pendulum", "pvtol"])
def test_a_core_problem_on_the_strict_device(on_card, name, problem_name):
    problem, expected = case("core", problem_name)
    _, loss, gradient, _ = on_card(on_strict_device.solve, name, problem, problem.guess)
    assert loss == pytest.approx(expected["loss"], rel=1e-4)
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", TORCH_BACKENDS)
@pytest.mark.parametrize("problem_name", ["neural-ode", "hybrid:n=3:width=2", "fisher:n=5"])
def test_a_model_with_arrays_on_the_strict_device(on_card, name, problem_name):
    problem = load_problem(problem_name)
    _, _, gradient, _ = on_card(on_strict_device.solve, name, problem, problem.guess)
    in_jax = Objective(load("diffrax-tsit5"), problem, SETTINGS)
    assert gradient_error(problem, gradient, in_jax.loss_and_gradient(problem.guess)[1]) < 1e-3


@pytest.mark.parametrize(
    "name", ["torchdiffeq-backprop", "torchode-tsit5", *map(slow, TORCHDIFFEQ[:2])]
)
def test_a_batch_in_torch_on_the_strict_device(on_card, make_problem, name):
    exact = FOR_BACKENDS["everything"]
    problem = make_problem(exact.toml, exact.data)
    batch = np.array([problem.guess, 1.2 * problem.guess])
    _, losses, gradients, _ = on_card(on_strict_device.solve, name, problem, batch)
    for p, loss, gradient in zip(batch, losses, gradients, strict=True):
        right_loss, right_gradient = exact.loss_and_gradient(p)
        assert loss == pytest.approx(right_loss, rel=1e-5)
        assert gradient_error(problem, gradient, right_gradient) < 1e-4


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("torchdiffeq-adjoint", "shifted"),
        ("torchdiffeq-backprop", "uneven"),
        ("torchode-tsit5", "aligned"),
        slow("torchdiffeq-adjoint", "uneven"),
        slow("torchdiffeq-seminorm", "aligned"),
        slow("torchdiffeq-backprop", "aligned"),
        slow("torchode-tsit5", "uneven"),
    ],
)
def test_a_stack_with_events_and_its_training_on_the_strict_device(on_card, name, kind):
    problem = many_experiments.problem(kind, 3, "k")
    _, right_loss, right_gradient = many_experiments.exact(problem)
    _, _, gradient, batching = on_card(on_strict_device.solve, name, problem, problem.guess)
    assert batching != LOOP
    assert gradient_error(problem, gradient, right_gradient) < 1e-4

    loss, p, mean, batching = on_card(on_strict_device.train_one_step, name, problem, 0.01)
    assert batching != LOOP
    assert loss == pytest.approx(right_loss, rel=1e-5)
    # Adam's first step is the learning rate downhill, and its mean is a tenth of the gradient.
    assert p == pytest.approx(problem.guess - 0.01 * np.sign(right_gradient))
    assert gradient_error(problem, 10 * mean, right_gradient) < 1e-4


@pytest.mark.parametrize("members", [1, 2])
def test_a_network_in_torch_on_the_strict_device(on_card, members):
    problem = load_problem("pinn-pendulum")
    config = PinnConfig(width=4, depth=2, collocation=8, passivity=True, learned_damping=True)
    found = on_card(on_strict_device.train_network, problem, config, members, 0.01)
    loss, gradient, training, ran_on = found
    assert ran_on == "card:0"

    network = Network(problem, config)
    in_jax = jax.jit(jax.value_and_grad(network.loss("jax", np.asarray)))
    weights = [network.initial_weights(member) for member in range(members)]
    right = [in_jax(each, problem.experiments[0].weights) for each in weights]
    assert loss == pytest.approx(float(right[0][0]))
    np.testing.assert_allclose(gradient, right[0][1], rtol=1e-8, atol=1e-12)
    for member, (_, slope) in enumerate(right):
        moved = weights[member] - 0.01 * slope / (abs(slope) + 1e-8)
        np.testing.assert_allclose(training.weights[member], moved, atol=1e-7)


def trainer_on(device, name, problem):
    settings = replace(SETTINGS, device=device)
    return MinibatchTrainer(load(name), problem, settings, 0.01, np.arange(2))


def test_a_training_in_jax_stays_on_its_device():
    trainer = trainer_on("cpu:1", "jax-odeint", load_problem("hybrid:n=3:width=2"))
    first = trainer.step(np.arange(2))
    with jax.transfer_guard_device_to_device("disallow"):
        assert trainer.step(np.arange(2)) < first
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
    found = memory.memory_of(lambda: taking(100), framework, "gpu")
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
    monkeypatch.setattr(memory, "jax_device", lambda _: cpu)
    taking(80)
    kept = taking(20)
    found = memory.memory_of(lambda: taking(5), "jax", "gpu")
    assert found["device_memory_mb"] == pytest.approx(5, abs=0.5)
    limit = peak  # with no room for ballast, there is no figure
    assert "device_memory_mb" not in memory.memory_of(lambda: taking(5), "jax", "gpu")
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


def test_a_gpu_gets_a_loop_flag_that_xla_accepts(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    variables = runtime.environment("jax", "gpu", stock=False)
    flag = "--xla_gpu_enable_command_buffer=+WHILE,+CONDITIONAL"
    assert variables["XLA_FLAGS"] == f"--xla_cpu_enable_fast_math=false {flag}"
    assert added_flags(os.environ, variables)[0] == f"XLA_FLAGS={flag}"
    # XLA aborts on a flag that it cannot read, with or without a card.
    command = [sys.executable, "-c", "import jax; jax.numpy.ones(1) + 1"]
    subprocess.run(command, env=os.environ | variables, check=True)
    assert "XLA_FLAGS" not in runtime.environment("jax", "gpu", stock=True)

    monkeypatch.setenv("XLA_FLAGS", own := "--xla_gpu_enable_command_buffer=FUSION")
    assert runtime.environment("jax", "gpu", stock=False)["XLA_FLAGS"] == own
