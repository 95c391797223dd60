"""Calls in JAX, under each of its transformations. Most solve y' = −k y, whose answer is known."""

from dataclasses import dataclass

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from captured_here import error_of, examined, script_of, taken_from
from jax.experimental import ode

from odearena.calls.recorder import Refusal

TIMES = np.array([0.0, 0.5, 2.0])
STARTS = np.array([[1.0, 2.0], [3.0, -1.0], [0.5, 0.25]])
K = 0.7


def decay(k, start, times=TIMES):
    return ode.odeint(lambda y, t, k: -k * y, start, times, k, rtol=1e-9, atol=1e-9)


def slope_of_squares(starts, k=K, times=TIMES):
    """d/dk of Σ (y₀ exp(−k t))²."""
    elapsed = times - times[0]
    return np.sum(starts**2) * np.sum(-2 * elapsed * np.exp(-2 * k * elapsed))


def in_diffrax(field, start, args, t0=0.0, t1=2.0, **options):
    options.setdefault("stepsize_controller", diffrax.PIDController(1e-9, 1e-9))
    term = diffrax.ODETerm(field)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), t0, t1, None, start, args, **options)


def squares(k):
    return jnp.sum(jax.vmap(decay, (None, 0))(k, STARTS) ** 2)


def nested(k):
    twice = jax.vmap(jax.vmap(decay, (None, 0)), (None, 0))
    return jnp.sum(twice(k, STARTS.T[:, :, None]) ** 2)


@pytest.mark.parametrize(
    ("program", "members"),
    [
        pytest.param(lambda: jax.jit(jax.grad(squares))(K), 3, id="jit of grad of vmap"),
        pytest.param(lambda: jax.grad(jax.jit(squares))(K), 3, id="grad of jit"),
        pytest.param(lambda: jax.grad(nested)(K), 6, id="two vmaps", marks=pytest.mark.slow),
        pytest.param(
            lambda: jax.jit(jax.vmap(jax.grad(lambda k, y: jnp.sum(decay(k, y) ** 2)), (None, 0)))(
                K, STARTS
            ).sum(),
            3,
            id="vmap of grad",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: jax.grad(lambda k: jnp.sum(decay(k, STARTS) ** 2))(K),
            3,
            id="a batch in the state",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_gradient_is_that_of_the_scripts_own_loss(program, members):
    script, own = script_of(program)
    assert script.call.members == members
    assert script.gradient["args[0]"] == pytest.approx(slope_of_squares(STARTS), rel=1e-7)
    assert own == pytest.approx(slope_of_squares(STARTS), rel=1e-7)  # the watching changes nothing
    assert script.start_gradient == {}


def test_the_solve_that_makes_the_data_is_not_the_workload_and_call_counts_the_others():
    def program():
        decay(5.0, STARTS[0])
        step = jax.jit(jax.grad(lambda k: jnp.sum(decay(k, STARTS[0]) ** 2)))
        return [step(k).block_until_ready() for k in (0.1, 0.2, 0.3)]

    call, _ = taken_from(program, 2)
    assert (call.mode, call.slots[0].value) == ("reverse", 0.2)


def test_of_two_calls_in_one_loss_the_first_is_taken():
    def loss(k):
        middle = decay(k, STARTS[0])[-1]
        return decay(2 * k, middle)[-1].sum()

    call, _ = taken_from(lambda: jax.jit(jax.grad(loss))(K))
    assert call.slots[0].value == K
    assert call.cotangent[0][-1] == pytest.approx(np.exp(-4 * K))


class Pair(eqx.Module):
    """A state that is a tree of the user's own, with a part that is no array."""

    label: str = eqx.field(static=True)
    fast: jax.Array
    slow: jax.Array


@pytest.mark.slow
def test_a_tree_backwards_in_time_with_times_and_data_for_each_member():
    ends = np.array([-1.0, -2.0, -0.5])
    gains = np.array([1.0, 2.0, 3.0])

    def loss(k, starts):
        def final(start, end, gain):
            def field(t, y, _):
                return Pair(y.label, -gain * k * y.fast, 0.1 * t * y.slow)

            ys = in_diffrax(field, Pair("pair", start, start[0]), None, t1=end).ys
            return ys.fast.sum() + ys.slow.sum()

        return jax.vmap(final)(starts, ends, gains).sum()

    script, _ = script_of(lambda: jax.jit(jax.grad(loss, (0, 1)))(K, STARTS))
    growth = np.exp(-gains * K * ends)
    assert script.gradient == {"k": pytest.approx(np.sum(-gains * ends * growth * STARTS.sum(1)))}
    assert script.start_gradient["y0_0"] == pytest.approx(np.outer(growth, [1, 1]))
    assert script.start_gradient["y0_1"] == pytest.approx(np.exp(0.05 * ends**2))
    for backend in ("jax-odeint", "scipy-lsoda-fd", "torchode-tsit5"):
        assert error_of(script, backend) < 1e-5, backend


@pytest.mark.slow
def test_registered_classes_flax_modules_and_keys_come_along():
    nnx = pytest.importorskip("flax.nnx")
    from flax import linen

    @jax.tree_util.register_dataclass
    @dataclass
    class Rates:
        k: jax.Array

    class Layer(linen.Module):
        width: int = 2

        @linen.compact
        def __call__(self, y):
            return linen.Dense(self.width)(linen.relu(y))

    class Other(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

        def __call__(self, y):
            return jnp.tanh(self.linear(y))

    def loss(parameters, key):
        rates, variables, other = parameters

        def field(t, y, rates):
            noise = jax.random.normal(key, (2,))
            return -rates.k * y + Layer().apply(variables, y) + other(y) + noise

        return jnp.sum(in_diffrax(field, jnp.ones(2, jnp.float32), rates, t1=0.5).ys ** 2)

    def program():
        key = jax.random.key(0)
        parameters = (Rates(jnp.array(K)), Layer().init(key, jnp.ones(2)), Other())
        return jax.tree.leaves(jax.jit(jax.grad(loss))(parameters, key))

    call, own = taken_from(program, x64=False)
    script = examined(call)
    assert call.dtype == "float32"
    assert len(script.gradient) == 5
    assert error_of(script) < 1e-4
    entries = np.concatenate([np.ravel(part) for part in script.gradient.values()])
    assert len(entries) == sum(part.size for part in own)


@pytest.mark.slow
def test_forward_mode_is_timed_as_forward_mode():
    def states(k):
        return in_diffrax(lambda t, y, k: -k * y, 1.0, k, adjoint=diffrax.ForwardMode()).ys

    script, _ = script_of(lambda: jax.jit(jax.jacfwd(states))(K))
    (weight,) = script.call.cotangent[0]
    assert script.call.mode == "forward"
    assert script.gradient["args"] == pytest.approx(weight * -2 * np.exp(-2 * K))
    assert error_of(script) < 1e-7


@pytest.mark.slow
def test_a_whole_jacobian_gives_one_mix_of_its_rows():
    script, _ = script_of(lambda: jax.jit(jax.jacrev(lambda k: decay(k, 1.0)))(K))
    assert script.call.members == 1
    wanted = script.call.cotangent[0] @ (-TIMES * np.exp(-K * TIMES))
    assert script.gradient["args[0]"] == pytest.approx(wanted)
    assert "Jacobian" in script.notes[0]


@pytest.mark.slow
def test_a_training_inside_scan_gives_its_first_step():
    def step(k, _):
        return k - 0.01 * jax.grad(squares)(k), None

    script, _ = script_of(lambda: jax.lax.scan(step, K, None, length=3))
    assert script.gradient["args[0]"] == pytest.approx(slope_of_squares(STARTS), rel=1e-7)


@pytest.mark.slow
def test_a_dense_solution_is_measured_at_its_end():
    def loss(k):
        solution = in_diffrax(lambda t, y, k: -k * y, 1.0, k, saveat=diffrax.SaveAt(dense=True))
        return solution.evaluate(1.0)

    script, own = script_of(lambda: jax.jit(jax.grad(loss))(K))
    assert own == pytest.approx(-np.exp(-K))
    (weight,) = script.call.cotangent[0]
    assert script.gradient["args"] == pytest.approx(weight * -2 * np.exp(-2 * K))
    assert "dense solution" in script.notes[0]


@pytest.mark.slow
def test_events_and_noise_are_refused_by_name():
    def falling():
        event = diffrax.Event(lambda t, y, args, **_: y < 0.5)
        return in_diffrax(lambda t, y, args: -y, 1.0, None, event=event).ys

    def noisy():
        path = diffrax.VirtualBrownianTree(0, 1, 0.01, (), jax.random.key(0))
        term = diffrax.ControlTerm(lambda t, y, args: 0.1 * y, path)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, 1.0).ys

    for program, cause in ((falling, "events"), (noisy, "stochastic")):
        refusal, _ = taken_from(program)
        assert isinstance(refusal, Refusal)
        assert cause in refusal.cause
        assert refusal.place.endswith("of test_in_jax.py")


@pytest.mark.slow
def test_a_jump_with_the_state_makes_the_scripts_gradient_wrong():
    """y' is −k above 0 and −1 below, so y(2) = 1/k − 2. Autodiff leaves the crossing's time out."""

    def loss(k):
        field = lambda y, t, k: jnp.where(y > 0, -k, -1.0)  # noqa: E731
        return ode.odeint(field, 1.0, jnp.array([0.0, 2.0]), k)[-1]

    script, own = script_of(lambda: jax.grad(loss)(2.0))
    assert script.gradient["args[0]"] == pytest.approx(-1 / 4, rel=1e-6)
    assert own == pytest.approx(-1 / 2, rel=1e-4)
    assert error_of(script) == pytest.approx(1, rel=1e-3)


@pytest.mark.slow
def test_a_stiff_gradient():
    def loss(k):
        term = diffrax.ODETerm(lambda t, y, k: jnp.array([-k * y[0], 1e7 * (y[0] - y[1])]))
        steps = diffrax.PIDController(1e-8, 1e-8)
        start = jnp.array([1.0, 0.0])
        solver = diffrax.Kvaerno5()
        ys = diffrax.diffeqsolve(term, solver, 0, 2, None, start, k, stepsize_controller=steps).ys
        return ys[0, 1]

    script, _ = script_of(lambda: jax.jit(jax.grad(loss))(K))
    assert script.right.method.startswith("Radau with the adjoint")
    assert script.gradient["args"] == pytest.approx(-2 * np.exp(-2 * K), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "options"),
    [
        (diffrax.Kvaerno5(), {}),
        (diffrax.Kvaerno3(), {"adjoint": diffrax.DirectAdjoint()}),
        (diffrax.Dopri8(), {"adjoint": diffrax.BacksolveAdjoint()}),
        (diffrax.HalfSolver(diffrax.Heun()), {"max_steps": 50_000}),
        (diffrax.Bosh3(), {"progress_meter": diffrax.TextProgressMeter()}),
        (diffrax.Tsit5(), {"adjoint": diffrax.RecursiveCheckpointAdjoint(checkpoints=4)}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_scripts_own_call_is_made_again_with_any_of_diffraxs_parts(solver, options):
    def loss(k):
        steps = diffrax.PIDController(1e-8, 1e-8, pcoeff=0.3, icoeff=0.4, jump_ts=jnp.ones(1))
        term = diffrax.ODETerm(lambda t, y, k: -k * y)
        given = (term, solver, 0, 2, 0.1, jnp.ones(1), k)
        return diffrax.diffeqsolve(*given, stepsize_controller=steps, **options).ys.sum()

    script, _ = script_of(lambda: jax.jit(jax.grad(loss))(K))
    assert script.right.gradient == pytest.approx([-2 * np.exp(-2 * K)])
    assert error_of(script) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("derivative", [jax.grad, jax.hessian])
def test_a_second_derivative_is_noted(derivative):
    def loss(k):
        adjoint = diffrax.DirectAdjoint()
        return in_diffrax(lambda t, y, k: -k * y, 1.0, k, adjoint=adjoint).ys.sum()

    call, value = taken_from(lambda: jax.jit(derivative(loss))(K))
    is_twice = derivative is jax.hessian
    assert value == pytest.approx((4 if is_twice else -2) * np.exp(-2 * K), rel=1e-5)
    assert any("twice" in note for note in call.notes) == is_twice


@pytest.mark.parametrize("number", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_solves_of_a_scan_are_counted_in_their_order(number):
    def loss(k):
        end, _ = jax.lax.scan(lambda y, _: (decay(k, y)[-1], None), jnp.ones(1), length=3)
        return end[0]

    call, _ = taken_from(lambda: jax.jit(jax.grad(loss))(K), number)
    assert call.flat_start.item() == pytest.approx(np.exp(-2 * K * (number - 1)))
    assert call.cotangent[0][-1].item() == pytest.approx(np.exp(-2 * K * (3 - number)))


@pytest.mark.slow
def test_a_dense_solution_beside_saved_times_is_noted():
    def loss(k):
        saveat = diffrax.SaveAt(t1=True, dense=True)
        return in_diffrax(lambda t, y, k: -k * y, 1.0, k, saveat=saveat).evaluate(1.0)

    call, _ = taken_from(lambda: jax.jit(jax.grad(loss))(K))
    assert "random weights stand in" in call.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("hint", ["jumps", "fixed steps"])
def test_a_networks_reference_meets_the_pulse_that_the_script_meets(hint):
    def loss(weights):
        def field(t, y, weights):
            return jnp.where((t >= 1.24) & (t < 1.26), 100.0, 0) - weights.mean() * y

        steps = diffrax.PIDController(1e-9, 1e-9, jump_ts=jnp.array([1.24, 1.26]))
        if hint == "fixed steps":
            steps = diffrax.StepTo(jnp.linspace(0, 2, 2001))
        return in_diffrax(field, 0.0, weights, stepsize_controller=steps).ys[0]

    script, _ = script_of(lambda: jax.jit(jax.grad(loss))(jnp.full(60, K)))
    slope = -2 * 0.75 * np.exp(-0.75 * K)  # of a dose of 2, which decays for 0.75 on average
    assert script.right.gradient.sum() == pytest.approx(slope, rel=1e-3)
