"""A user's own networks, against their framework's loss and gradient by a fixed-step method."""

import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import objective
from torch import nn
from torch.nn import functional

import odearena
from odearena.model.codegen import generate
from odearena.model.graph import Graph
from odearena.reference.cache import cached_at_guess

TIMES, START, K = np.array([0.0, 0.3, 0.6]), np.array([0.8, -0.5]), 0.9
READINGS = np.array([[0.8, -0.5], [0.5, 0.1], [0.2, 0.4]])
STEPS = 40  # of the classical Runge-Kutta method, between two readings


def definition(module, rate=lambda y, k, net: k * net(y)):
    return {
        "parameters": {"k": {"guess": K}},
        "modules": {"net": module},
        "states": {"y": {"initial": START, "rate": rate}},
        "data": {"time": "t"},
        "observe": {"a": "y[0]", "b": "y[1]"},
    }


def load(*args, **more):
    data = {"t": TIMES, "a": READINGS[:, 0], "b": READINGS[:, 1]}
    return odearena.load(definition(*args, **more), data)


def runge_kutta(rate, y, h=0.3 / STEPS):
    a = rate(y)
    b = rate(y + h / 2 * a)
    c = rate(y + h / 2 * b)
    return y + h / 6 * (a + 2 * b + 2 * c + rate(y + h * c))


class TorchGated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(4, 2)
        self.register_buffer("scale", torch.tensor([0.5, 2.0]))
        self.calls = 0

    def forward(self, y):
        self.calls += 1
        value, gate = self.norm(self.up(torch.cat([y, y**3], -1))).chunk(2, -1)
        return self.scale * self.down(functional.gelu(value) * torch.sigmoid(gate)) - y.flip(-1)


class TorchRecurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.first, self.again = nn.GRUCell(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
        self.again.weight = self.first.weight
        self.first.bias.requires_grad_(False)

    def forward(self, y):
        change = self.cell(functional.softplus(self.first(y)), y) - y
        change[0] += functional.silu(self.again(y)).sum()
        return change


class EquinoxGated(eqx.Module):
    up: eqx.nn.Linear
    norm: eqx.nn.LayerNorm
    down: eqx.nn.Linear

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.up, self.norm = eqx.nn.Linear(4, 8, key=first), eqx.nn.LayerNorm(8)
        self.down = eqx.nn.Linear(4, 2, key=second)

    def __call__(self, y):
        value, gate = jnp.split(self.norm(self.up(jnp.concatenate([y, y**3]))), 2)
        return self.down(jax.nn.gelu(value, approximate=False) * jax.nn.sigmoid(gate)) - y[::-1]


class EquinoxRecurrent(eqx.Module):
    cell: eqx.nn.GRUCell
    mixing: jax.Array

    def __call__(self, y):
        change = self.cell(jnp.einsum("ijk,j,k->i", self.mixing, y, y), y) - y
        return change.at[0].set(change[0] + jax.nn.silu(y).mean())


def torch_module(name):
    torch.manual_seed(0)
    layers = nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 2)
    return {
        "plain": lambda: nn.Sequential(*layers),
        "gated": TorchGated,
        "recurrent": TorchRecurrent,
    }[name]()


def equinox_module(name):
    key = jax.random.key(0)
    if name == "recurrent":
        return EquinoxRecurrent(eqx.nn.GRUCell(2, 2, key=key), jax.random.normal(key, (2, 2, 2)))
    return (
        EquinoxGated(key) if name == "gated" else eqx.nn.MLP(2, 2, 6, 2, jax.nn.softplus, key=key)
    )


def by_torch(module):
    module, k = module.double(), torch.tensor(K, dtype=torch.float64, requires_grad=True)
    ys = [y := torch.tensor(START)]
    for step in range(1, 2 * STEPS + 1):
        y = runge_kutta(lambda y: k * module(y), y)
        ys += [y] * (step % STEPS == 0)
    loss = ((torch.stack(ys) - torch.tensor(READINGS)) ** 2).mean()
    slopes = torch.autograd.grad(loss, [k, *(p for p in module.parameters() if p.requires_grad)])
    return loss.item(), torch.cat([each.flatten() for each in slopes]).numpy()


def by_equinox(module):
    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def loss(both):
        def step(y, _):
            return (runge_kutta(lambda y: both[0] * both[1](y), y),) * 2

        ys = jax.lax.scan(step, jnp.asarray(START), length=2 * STEPS)[1][STEPS - 1 :: STEPS]
        return ((ys - READINGS[1:]) ** 2).sum() / READINGS.size

    value, slopes = loss((jnp.asarray(K), module))
    return float(value), np.concatenate([np.ravel(each) for each in jax.tree.leaves(slopes)])


@pytest.mark.parametrize("name", ["plain", "gated", "recurrent"])
@pytest.mark.parametrize(
    ("make", "own", "backend"),
    [(torch_module, by_torch, "jax-odeint"), (equinox_module, by_equinox, "torchdiffeq-backprop")],
    ids=["torch", "equinox"],
)
def test_a_module_has_its_own_frameworks_loss_and_gradient_in_the_other(make, own, backend, name):
    problem = load(module := make(name))
    loss, gradient = own(module)
    reference = cached_at_guess(problem)
    answers = [
        (reference.loss.value, reference.gradient.value),
        *(
            objective(problem, b, 1e-10).loss_and_gradient(problem.guess)
            for b in (backend, "casadi-cvodes-adams")
        ),
    ]
    for found_loss, found in answers:
        assert found_loss == pytest.approx(loss, rel=1e-6)
        assert np.linalg.norm(found - gradient) < 1e-6 * np.linalg.norm(gradient)


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(2, 4).double(), function

    def forward(self, *inputs, **options):
        return self.function(self.layer(inputs[0]), *inputs[1:], **options)


class EquinoxApplied(eqx.Module):
    layer: eqx.nn.Linear
    function: object

    def __init__(self, function):
        self.layer, self.function = eqx.nn.Linear(2, 4, key=jax.random.key(1)), function

    def __call__(self, y):
        return self.function(self.layer(y))


def rate_at_start(problem):
    return problem.model.functions("numpy").rate(0.25, START, np.empty(0), problem.guess)


def test_the_usual_operations_of_torch():
    layers = [
        *(nn.ReLU(), nn.LeakyReLU(0.2), nn.ELU(0.5), nn.SELU(), nn.CELU(2), nn.Mish(), nn.ReLU6()),
        *(nn.GELU("tanh"), nn.Softplus(3), nn.Softsign(), nn.Hardtanh(), nn.Hardswish(), nn.GLU()),
        *(nn.LogSigmoid(), nn.Softmax(-1), nn.Tanhshrink(), nn.RMSNorm(4, 1e-5, False)),
        nn.Dropout().eval(),
    ]

    def function(x):
        square = x.reshape(2, 2)
        others = [
            *(x.roll(1), x[[2, 0]], functional.pad(x, (1, 0)), (square @ square.mT).flatten()),
            *(x.var()[None], square.std(0), x.norm()[None], square.amax(1), square.mv(x[:2])),
            *(torch.where(x > 0, x, 0.1 * x), x.clamp(-0.1, 0.2), (1 + x * x).rsqrt(), 2**x, 1 - x),
            *(torch.stack(x.unbind()), torch.zeros_like(x) + x.erf(), torch.outer(x, x).sum(0)),
        ]
        every = torch.cat([*(layer(x) for layer in layers), *others])
        return torch.stack([every.sum(), (every * torch.arange(len(every))).sum()])

    module = Applied(function)
    wanted = K * module(torch.tensor(START)).detach().numpy()
    np.testing.assert_allclose(rate_at_start(load(module)), wanted, rtol=1e-12)


def test_a_softmax_of_large_or_masked_numbers_does_not_overflow():
    mask = torch.tensor([0, 0, 0, -1e9])
    module = Applied(lambda x: (torch.softmax(1e4 * x, -1) + torch.softmax(x + mask, -1))[:2])
    wanted = K * module(torch.tensor(START)).detach().numpy()
    np.testing.assert_allclose(rate_at_start(load(module)), wanted, rtol=1e-9)


def test_the_usual_operations_of_jax():
    names = "relu leaky_relu elu selu celu mish relu6 gelu soft_sign hard_tanh hard_swish glu"
    names += " log_sigmoid softmax standardize"

    def function(x):
        square = x.reshape(2, 2)
        others = [
            *(
                jnp.roll(x, 1),
                x[jnp.array([2, 0])],
                jnp.pad(x, (1, 0)),
                (square @ square.T).ravel(),
            ),
            *(
                x.var()[None],
                square.std(0),
                jnp.linalg.norm(x)[None],
                square.max(1),
                jnp.tile(x, 2),
            ),
            *(
                jnp.where(x > 0, x, 0.1 * x),
                x.clip(-0.1, 0.2),
                2**x,
                jnp.stack([*x]),
                jnp.outer(x, x)[0],
            ),
            *(eqx.nn.RMSNorm(4)(x), jax.vmap(jnp.dot)(square, square)),
        ]
        every = jnp.concatenate([*(getattr(jax.nn, name)(x) for name in names.split()), *others])
        return jnp.stack([every.sum(), every @ jnp.arange(len(every))])

    module = EquinoxApplied(function)
    wanted = K * eqx.filter_jit(module)(jnp.asarray(START))
    np.testing.assert_allclose(rate_at_start(load(module)), wanted, rtol=1e-12)


def test_a_module_takes_several_inputs_and_may_give_several_results():
    module = Applied(lambda x, t, *, gain: (gain * x[:2] * t, x[2:]))

    def rate(t, y, net):
        first, second = net(y, t, gain=3.0)
        return first + second + net([y[1], y[0]], t, gain=1.0)[1]

    x, swapped = (
        module.layer(torch.tensor(y.copy())).detach().numpy() for y in (START, START[::-1])
    )
    wanted = 0.75 * x[:2] + x[2:] + swapped[2:]
    np.testing.assert_allclose(rate_at_start(load(module, rate)), wanted, rtol=1e-12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: Applied(lambda x: x.topk(2).values),
            "'net' uses topk on line \\d+ of test_modules",
        ),
        (lambda: Applied(lambda x: functional.dropout(x[:2])), "put the module in evaluation mode"),
        (lambda: Applied(lambda x: x[:2] * x[2:].detach()), "differ in their gradient.*detached"),
        (lambda: Applied(lambda x: x[:2] * float(x[0])), "takes a plain number from a tensor"),
        (lambda: nn.Linear(3, 2), r"cannot be traced on inputs of the shapes \(2,\)"),
        (lambda: EquinoxApplied(lambda x: jax.lax.top_k(x, 2)[0]), "uses top_k on line"),
        (lambda: EquinoxApplied(lambda x: x[:2] * jax.lax.stop_gradient(x[2:])), "their gradient"),
        (lambda: np.tanh, r"\[modules\] net: should be a module of torch, Equinox or Flax"),
    ],
)
def test_what_cannot_be_traced_is_refused_by_name(make, message):
    with pytest.raises(odearena.InputError, match=message):
        load(make())


@pytest.mark.parametrize("make", [torch_module, equinox_module])
def test_a_fit_gives_the_weights_back_in_the_modules_own_form(make, fits_here, tmp_path):
    problem = load(module := make("plain"))
    result = odearena.fit(problem, "casadi-cvodes-adams", steps=3, save_modules=tmp_path)
    fitted = result.modules["net"]
    assert type(fitted) is type(module) and result.loss < result.initial_loss / 2
    if make is torch_module:
        saved = make("plain")
        saved.load_state_dict(torch.load(tmp_path / "net.pt"))
    else:
        saved = eqx.tree_deserialise_leaves(tmp_path / "net.eqx", module)
    np.testing.assert_array_equal(load(module).guess, problem.guess)  # the user's own is untouched
    for each in (fitted, saved):
        np.testing.assert_allclose(load(each).guess[1:], [*result.parameters.values()][1:], 1e-6)


def test_a_worker_gets_the_graph_and_no_framework():
    program = (
        "import pickle, sys; problem = pickle.load(sys.stdin.buffer)\n"
        "assert not {'torch', 'jax'} & set(sys.modules); print(problem.parameters[1].name)"
    )
    sent = pickle.dumps(load(torch_module("plain")))
    done = subprocess.run(
        [sys.executable, "-c", program], input=sent, capture_output=True, check=True
    )
    assert done.stdout.strip() == b"net.0.weight[0,0]"


@pytest.mark.parametrize("op", ["erf", "expit", "softplus"])
def test_an_activation_is_the_same_in_each_library_even_far_out(op):
    graph, x = Graph(), np.array([-800.0, -3.0, 0.0, 0.4, 800.0])
    root = graph.apply(op, graph.variable("y"))
    with np.errstate(over="ignore"):
        wanted = {
            "erf": [-1, -0.9999779095030014, 0, 0.42839235504666845, 1],
            "expit": 1 / (1 + np.exp(-x)),
            "softplus": np.logaddexp(x, 0),
        }[op]
    for framework, array in (("numpy", np.array), ("jax", jnp.array), ("torch", torch.tensor)):
        function = generate(graph, [root], "y", framework)
        found = [float(function(array(np.array([each])))[0]) for each in x]
        np.testing.assert_allclose(found, wanted, rtol=1e-13)


UNSEEDED = """
import os
import numpy as np
import torch

def problem():
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    return {
        "modules": {"net": torch.nn.Linear(1, 1)},
        "states": {"y": {"initial": [np.random.rand()], "rate": lambda y, net: net(y)}},
        "observe": {"y": lambda y: y[0]},
        "data": {"file": "data.csv", "time": "t"},
    }
"""


def test_a_file_without_a_seed_is_the_same_problem_at_each_load(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    (tmp_path / "model.py").write_text(UNSEEDED)
    (tmp_path / "data.csv").write_text("t,y\n0,2\n1,1\n")
    digests = set()
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        digests.add(odearena.load(tmp_path / "model.py").digest())
        assert torch.equal(torch.get_rng_state(), before)
    assert len(digests) == 1
