"""The networks' loss, gradient and training, in both frameworks."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import curve_fit
from support import DECAY_DATA, NETWORKS, ROOT, command, one_state, table

from odearena import Settings, Trainer, Training, UnsupportedError
from odearena.base.errors import InputError
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.measures.network import GradientCheck
from odearena.measures.trajectories import trajectory_errors
from odearena.model.structure import positions, velocities
from odearena.pinn.config import PRESETS, PinnConfig
from odearena.pinn.network import Network
from odearena.pinn.training import Callbacks, Continuation, train, untrained

SETTINGS = Settings(rtol=1e-6, atol=1e-6, max_steps=1)
SMALL = PinnConfig(width=8, depth=2, collocation=32, epochs=250)
OSCILLATOR = """
    [parameters]
    c = { guess = 5.2, truth = 4 }
    k = { guess = 280, truth = 400 }
    [states]
    x = { initial = 1, rate = "v" }
    v = { initial = 0, rate = "-c*v - k*x" }
    [observe]
    x = "x"
    [data]
    file = "data.csv"
    time = "t"
"""


def trainer(name, network, **settings):
    return builtin_backends()[name].load().build(network, replace(SETTINGS, **settings))


def pendulum(config):
    problem = load_problem("pinn-pendulum")
    return Network(problem, config), problem.experiments[0].weights


def test_the_published_loss_is_the_studys_formula():
    """Written out again, with the derivatives by autodiff."""
    network, data_weights = pendulum(replace(PRESETS["published"], passivity=True))
    w = network.initial_weights()
    t, theta, omega = np.loadtxt(ROOT / "problems/pinn-pendulum.csv", delimiter=",", skiprows=1).T
    g, length, c = jax.nn.softplus(w[:3])
    assert [g, length, c] == pytest.approx([10, 1.1, 0.08])

    def angle(t):
        k = 2 * jnp.pi * jnp.arange(1, 7)
        z, at = jnp.concatenate([t[None], jnp.sin(k * t), jnp.cos(k * t)]), 3
        for m, n in [(13, 32), (32, 32), (32, 32), (32, 1)]:
            z = z @ w[at : at + m * n].reshape(m, n) + w[at + m * n : at + m * n + n]
            z, at = jnp.tanh(z) if n > 1 else z[0], at + m * n + n
        assert at == len(w)
        return z

    def energy(t):
        return length**2 * speed(t) ** 2 / 2 + g * length * (1 - jnp.cos(angle(t)))

    def physics(t):
        return jax.grad(speed)(t) + c * speed(t) + g / length * jnp.sin(angle(t))

    @jax.jit
    def formula():
        inside, zero = jnp.linspace(0, t[-1], 1000), jnp.zeros(())
        return (
            jnp.mean((jax.vmap(angle)(t) - theta) ** 2)
            + jnp.mean((jax.vmap(speed)(t) - omega) ** 2)
            + 10 * jnp.mean(jax.vmap(physics)(inside) ** 2)
            + ((angle(zero) - jnp.pi / 6) ** 2 + speed(zero) ** 2) / 2
            + jnp.mean(jax.nn.relu(jax.vmap(jax.grad(energy))(inside) + 1e-5) ** 2)
        )

    speed = jax.grad(angle)
    assert network.loss("numpy", np.asarray)(w, data_weights) == pytest.approx(
        float(formula()), rel=1e-11
    )
    assert w[3 + 14 * 32 :][: 32 * 32].std() == pytest.approx((2 / 64) ** 0.5, rel=0.1)


@pytest.mark.parametrize(
    "config",
    [PinnConfig(), PRESETS["published"], PinnConfig(passivity=True, learned_damping=True)],
    ids=["default", "published", "switches"],
)
def test_both_frameworks_and_the_check_agree(config):
    network, data_weights = pendulum(config)
    w = network.initial_weights()
    w = w + 0.01 * np.random.default_rng(0).normal(size=len(w))
    ours, theirs = (trainer(name, network).loss_and_gradient(w, data_weights) for name in NETWORKS)
    assert ours[0] == pytest.approx(theirs[0], rel=1e-10)
    assert np.linalg.norm(ours[1] - theirs[1]) < 1e-10 * np.linalg.norm(ours[1])
    check = GradientCheck(network, w)
    assert check.gradient.error(check.project(ours[1])) < 1e-7
    wrong = ours[1] * np.where(np.arange(len(w)) < 400, 1.01, 1)
    assert check.gradient.error(check.project(wrong)) > 1e-4


@pytest.mark.parametrize("name", NETWORKS)
def test_training_is_adam_and_members_do_not_mix(name):
    network, data_weights = pendulum(SMALL)
    backend = trainer(name, network)
    data = np.stack([data_weights, data_weights * (np.arange(100) % 3)[:, None]])
    rates = np.array([0.01, 0.02, 0.005])
    state = backend.fit(backend.fit(untrained(network, 2), data, rates[:1]), data, rates[1:])
    for member in range(2):
        w, m, v = network.initial_weights(member), 0, 0
        for step, rate in enumerate(rates, start=1):
            g = backend.loss_and_gradient(w, data[member])[1]
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            w = w - rate * m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
        assert state.weights[member] == pytest.approx(w, abs=1e-8)


@pytest.mark.slow
def test_the_default_preset_recovers_another_problem_untouched(write_problem, tmp_path):
    t, w = np.linspace(0, 1, 100), np.sqrt(396)
    x = np.exp(-2 * t) * (np.cos(w * t) + 2 / w * np.sin(w * t))
    path = write_problem(
        OSCILLATOR, table(t=t, x=x + np.random.default_rng(1).normal(0, 0.01, 100))
    )
    result = command("fit", path, "-b", "pinn-jax", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["parameters"] == pytest.approx({"c": 4, "k": 400}, rel=0.02)


def test_few_noisy_readings_lead_to_the_least_squares_optimum(make_problem):
    """The optimum is that of the closed form. It takes light data and pooled columns."""

    def motion(t, c, k):
        w = np.sqrt(k - c * c / 4)
        waves = [np.cos(w * t) + c / 2 / w * np.sin(w * t), -k / w * np.sin(w * t)]
        return np.ravel(np.exp(-c * t / 2) * waves)

    t = np.linspace(0, 1, 10)
    readings = motion(t, 0.3, 300) + np.random.default_rng(0).normal(0, 0.3, 20)
    text = OSCILLATOR.replace('x = "x"', 'x = "x"\nv = "v"')
    problem = make_problem(text, table(t=t, x=readings[:10], v=readings[10:]))
    optimum = curve_fit(motion, t, readings, [0.3, 300])[0]
    config = PinnConfig(width=16, depth=2, harmonics=3, collocation=64)
    backend = trainer("pinn-jax", Network(problem, config))

    def gap(**changes):
        network = Network(problem, replace(config, **changes))
        (w,), _ = train(network, backend, problem.weights[None], Callbacks())
        return np.abs(network.parameters(w) / optimum - 1).max()

    assert gap() < 0.02
    assert min(gap(continuation=1.0), gap(pool_columns=False)) > 0.04


@pytest.mark.parametrize(("memory", "counts"), [(50, [0, 50, 50]), (0, [0, 100, 200])])
def test_a_short_memory_keeps_adams_estimates(memory, counts):
    """Under a constant gradient of 3, the corrected moments are 3 and 9 at any count."""
    seen = []

    def fit(training, reading_weights, rates):
        w, m, v, count = training
        seen.append(count)
        for step in range(count + 1, count + 1 + len(rates)):
            m, v = 0.9 * m + 0.1 * 3, 0.999 * v + 0.001 * 9
            assert [m[0, 0] / (1 - 0.9**step), v[0, 0] / (1 - 0.999**step)] == pytest.approx([3, 9])
        return Training(w, m, v, count + len(rates))

    network, data_weights = pendulum(replace(SMALL, adam_memory=memory))
    backend = Trainer(loss_and_gradient=None, fit=fit)
    _, history = train(network, backend, data_weights[None], Callbacks())
    assert (seen, [point.evaluations for point in history]) == (counts, [0, 100, 200, 250])


def test_a_column_stays_heavy_while_the_equations_are_the_worse_part():
    """Member 0 is untrained. Member 1 is too, but its readings count for far more."""
    network, data_weights = pendulum(SMALL)
    data = np.stack([1e-6 * data_weights, 1e9 * data_weights])
    weights, continuation = untrained(network, 2).weights, Continuation(network)
    assert (continuation(100, weights, data) == data).all()
    variances = network.problem.experiments[0].readings.var(axis=0)
    factors = (continuation(200, weights, data) / data)[:, 0]
    assert factors == pytest.approx(np.array([[1, 1], variances / variances.mean() / 30]))


def test_the_truth_plays_no_part():
    problem = load_problem("pinn-pendulum")
    blind = tuple(replace(each, truth=None) for each in problem.parameters)
    losses = [
        (network := Network(each, PinnConfig())).loss("numpy", np.asarray)(
            network.initial_weights(), problem.weights
        )
        for each in (problem, replace(problem, model=replace(problem.model, parameters=blind)))
    ]
    assert losses[0] == losses[1]


def test_a_first_order_model_with_a_linear_input_a_gap_and_a_bound(make_problem):
    t = np.linspace(0, 2, 21)
    y = np.where(t == 1, np.nan, 2 + 3 * t**2 / 2)
    inputs = 'm = { guess = 0.5, min = 0.4 }\n[inputs]\nu = { column = "u", hold = "linear" }'
    problem = make_problem(
        one_state("k*u + m", k="{ guess = 2.5 }", extra=inputs), table(t=t, u=t, y=y)
    )
    network = Network(problem, replace(SMALL, epochs=3000, learning_rate=0.02, harmonics=0))
    (w,), _ = train(network, trainer("pinn-jax", network), problem.weights[None], Callbacks())
    k, m = network.parameters(w)
    assert m == pytest.approx(0.4)  # it would go to 0
    assert k == pytest.approx(3 - 0.4 * 2 * np.sum(t**3) / np.sum(t**4), abs=0.1)


def test_a_velocity_is_the_derivative_of_its_position(make_problem):
    assert velocities(load_problem("pvtol").model) == {0: 3, 1: 4, 2: 5}
    chain = 'v = { initial = 0, rate = "y" }\nx = { initial = 0, rate = "v" }\n[observe]'
    model = make_problem(one_state().replace("[observe]", chain), DECAY_DATA).model
    assert (velocities(model), positions(model)) == ({2: 1}, [0, 2])
    network, _ = pendulum(PinnConfig())
    before, here, after = network.states(network.initial_weights(), np.array([2.99999, 3, 3.00001]))
    assert here[1] == pytest.approx((after[0] - before[0]) / 2e-5, rel=1e-7)


def test_learned_damping_starts_as_the_guess_and_then_varies():
    (plain, data_weights), (learned, _) = (
        pendulum(PinnConfig()),
        pendulum(PinnConfig(learned_damping=True)),
    )
    w = learned.initial_weights()
    assert len(w) - len(plain.initial_weights()) == 3 * 16 + 17 * 16 + 17
    loss = learned.loss("numpy", np.asarray)
    assert loss(w, data_weights) == pytest.approx(plain.loss("numpy", np.asarray)(w, data_weights))
    w[-1] = np.log(2)
    assert learned.parameters(w) == pytest.approx([10, 1.1, 0.16])


def test_what_a_network_cannot_take(make_problem):
    decay = make_problem(one_state(k="{ guess = -1 }"), DECAY_DATA)
    for problem, config, message in [
        (load_problem("pvtol"), PinnConfig(), "an input jumps at t = 0.05"),
        (decay, PinnConfig(passivity=True), "needs the problem's energy"),
        (decay, PinnConfig(learned_damping=True), "this model has 0"),
        (decay, PRESETS["published"], "softplus needs a guess above 0"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            Network(problem, config)


def test_rmse_and_energy_drift(make_problem):
    problem = make_problem(one_state("0*k", initial=0, top='energy = "k*y^2"'), DECAY_DATA)
    p = np.array([3.0])
    errors = trajectory_errors(problem, lambda e: np.cos(np.pi * e.times)[:, None], p, p)
    assert errors == pytest.approx({"trajectory_rmse": 0.5**0.5, "energy_drift": 3}, rel=1e-3)
    falling = trajectory_errors(problem, lambda e: np.exp(-e.times)[:, None], p, p)
    assert falling["energy_drift"] == 0


def test_an_interrupted_training_resumes_to_the_same_weights(tmp_path):
    def interrupt(epoch, epochs, loss):
        if epoch == 200:
            raise KeyboardInterrupt

    network, data_weights = pendulum(SMALL)
    backend, file, seen = trainer("pinn-jax", network), tmp_path / "state.npz", []
    whole, history = train(network, backend, data_weights[None], Callbacks())
    with pytest.raises(KeyboardInterrupt):
        train(network, backend, data_weights[None], Callbacks(interrupt, file))
    callbacks = Callbacks(lambda epoch, *_: seen.append(epoch), file, tmp_path / "logs")
    resumed, again = train(network, trainer("pinn-torch", network), data_weights[None], callbacks)
    assert seen == [250]
    assert resumed == pytest.approx(whole, abs=1e-8)
    assert [point.loss for point in again] == pytest.approx([point.loss for point in history])
    assert b"parameters/c" in next((tmp_path / "logs").iterdir()).read_bytes()

    other, _ = pendulum(replace(SMALL, physics_weight=1.0))
    with pytest.raises(InputError, match=r"was trained with physics_weight = 10\.0"):
        train(other, backend, data_weights[None], Callbacks(checkpoint=file))
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(InputError, match="is damaged"):
        train(network, backend, data_weights[None], Callbacks(checkpoint=file))
    assert file.stat().st_size == 500


def test_placement_without_a_gpu():
    network, data_weights = pendulum(replace(SMALL, passivity=True, learned_damping=True))
    backend = trainer("pinn-jax", network, device="cpu:1", dtype="float32")
    state = backend.fit(untrained(network, 1), data_weights[None], np.ones(1))
    assert (backend.ran_on(), state.weights.dtype) == ("cpu:1", np.float32)
    gradient = jax.jit(jax.grad(network.loss("jax", np.asarray)))
    lowered = gradient.trace(network.initial_weights(), data_weights).lower(
        lowering_platforms=("cuda",)
    )
    assert "stablehlo.tanh" in lowered.as_text()


@pytest.mark.slow
def test_a_network_that_misses_the_data_is_inaccurate(tmp_path):
    """The published preset, cut short. The whole of it takes a minute."""
    (tmp_path / "net.toml").write_text('preset = "published"\nepochs = 9\ncollocation = 300')
    words = ["-b", "pinn-jax", "--network", "net.toml", "--epochs", "2000", "--json"]
    result = command("fit", "pinn-pendulum", *words, cwd=tmp_path)
    found = json.loads(result.stdout)
    assert (result.returncode, found["status"], found["stderr"]) == (1, "inaccurate", {})
    assert found["reason"].startswith("the network does not fit the data")
    assert found["trajectory_rmse"] == pytest.approx(0.327, rel=0.15)
    assert PinnConfig(**found["network"]) == replace(
        PRESETS["published"], epochs=2000, collocation=300
    )
