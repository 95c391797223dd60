"""A problem's functions in `jax.numpy` or torch, and how often its modules are traced."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import odearena
from odearena.reference.cache import cached_at_guess

START = np.array([0.8, -0.5])
MIXING = torch.tensor([[0.0, 1.0], [-1.0, -0.5]])  # in float32
KNOTS = np.array([0.0, 0.4, 1.5])
LEVELS = np.array([1.0, 3.0, 0.8])


def load(rate, **modules):
    definition = {
        "parameters": {"k": {"guess": 1.5}},
        "modules": modules,
        "states": {"y": {"initial": START, "rate": rate}},
        "data": {"time": "t"},
        "observe": {"a": "y[0]"},
    }
    return odearena.load(definition, {"t": [0.0, 1.0], "a": [0.8, 0.0]})


def rate_at(problem, t=0.25, y=START):
    return problem.model.functions("numpy").rate(t, y, np.empty(0), problem.guess)


def in_numpy(t, y, k):
    return [y[1], (1.0 if t * y[0] < 0.8 else 0.0) - k * np.sin(y[0]) - 0.5 * y[1]]


def in_jax(t, y, k):
    import jax.numpy as library

    rate = library.array([y[1], -k * library.sin(y[0])]).at[1].add(-0.5 * y[1])
    return rate.at[1].add(1) if t * y[0] < 0.8 else rate


def in_torch(t, y, k):
    rate = torch.zeros(2)
    rate[:] = MIXING @ y.float()
    rate[1] += y[0] - k * torch.sin(y[0])
    if t * y[0] < 0.8:
        return [rate[0], rate[1] + 1]
    return rate


def by_methods(t, y, k):
    return [y[1], (t * y[0] < 0.8).double() - k * y[0].sin() - 0.5 * y[1]]


def wrapped_for_scipy(t, y, k):
    rate = in_torch(t, torch.as_tensor(y), k)
    return rate if isinstance(rate, list) else rate.detach().numpy()


@pytest.mark.parametrize("rate", [in_jax, in_torch, by_methods, wrapped_for_scipy])
def test_a_rate_may_be_written_in_a_framework(rate):
    problem = load(rate)
    for t in (0.25, 1.25):
        np.testing.assert_allclose(rate_at(problem, t), in_numpy(t, START, 1.5), rtol=1e-14)


def test_a_function_can_count_with_a_constant():
    definition = {
        "parameters": {"k": {"guess": 1.5}, "n": 3},
        "states": {"y": {"initial": START, "rate": lambda y, k, n: k * jnp.roll(y, int(n))}},
        "data": {"time": "t"},
        "observe": {"a": lambda y, n: torch.roll(y, int(n))[0]},
    }
    problem = odearena.load(definition, {"t": [0.0, 1.0], "a": [0.8, 0.0]})
    np.testing.assert_allclose(rate_at(problem), 1.5 * START[::-1])


def looked_up_in_jax(t, y, k):
    knots = jnp.asarray(KNOTS)
    left = jnp.clip(jnp.searchsorted(knots, t) - 1, 0, 1)
    levels = jnp.asarray(LEVELS)
    share = (t - knots[left]) / (knots[left + 1] - knots[left])
    return -k * y * (levels[left] + share * (levels[left + 1] - levels[left]))


def test_the_reference_follows_a_table_that_is_indexed_by_the_time():
    area = 0.4 * (1 + 3) / 2 + 0.6 * (3 + 1.8) / 2
    end = 0.8 * np.exp(-1.5 * area)
    reference = cached_at_guess(load(looked_up_in_jax))
    assert reference.loss.value == pytest.approx(end**2 / 2, rel=1e-8)
    assert reference.gradient.value == pytest.approx([-area * end**2], rel=1e-8)


def test_a_function_in_one_framework_differentiates_a_module_of_the_other():
    torch.manual_seed(0)
    layer = nn.Linear(2, 1).double()
    weight = layer.weight.detach().numpy()[0]
    slope = np.cos(weight @ START + layer.bias.item()) * weight
    problem = load(lambda y, net: jax.grad(lambda y: jnp.sin(net(y))[0])(y), net=layer)
    np.testing.assert_allclose(rate_at(problem), slope, rtol=1e-13)
    assert problem.model.functions("numpy").rate(0, START, np.empty(0), np.zeros(4)).tolist() == [
        0,
        0,
    ]

    def in_torch(y, net):
        y.requires_grad_()
        return torch.autograd.grad(torch.sin(net([y[0], y[1]])).sum(), y, create_graph=True)[0]

    other = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    slope = np.cos(other(START)) * other.weight[0]
    np.testing.assert_allclose(rate_at(load(in_torch, net=other)), slope, rtol=1e-6)


def unlike_its_trace(y):
    return jnp.sin(y) * (2 if isinstance(y, jax.core.Tracer) else 1)


def only_for_tracers(y):
    return jnp.sin(y) * y._trace.requires_low


@pytest.mark.parametrize(
    ("rate", "message"),
    [
        (unlike_its_trace, "where its trace gives"),
        (only_for_tracers, "cannot be checked"),
        (lambda y: torch.linalg.eigvalsh(y.diag()), r"uses linalg_eigh .*on line \d+ of test_fr"),
        (lambda y: jnp.convolve(y, y, "same"), r"uses convolution on line \d+ of test_fr"),
        (lambda y: torch.sin(y) @ torch.ones(3), r"line \d+.*RuntimeError"),
    ],
)
def test_a_function_in_a_framework_is_checked_and_refused_like_any_other(rate, message):
    with pytest.raises(odearena.InputError, match=message):
        load(rate)


CALLS = []


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2).double()

    def forward(self, y, t=1.0, *, powers=(1,), activation=torch.tanh):
        CALLS.append(t)
        return (t + 1) * activation(self.layer(y)) ** powers[0] + t


class TimedInJax(eqx.Module):
    gain: jax.Array

    def __call__(self, y, t):
        CALLS.append(t)
        return self.gain * jnp.sin(t * y)


@pytest.mark.parametrize(
    ("module", "call"),
    [
        (Timed(), lambda net, y, k: net(y + k)),
        (Timed(), lambda net, y, k: net(y, 0.1 * k)),
        (Timed(), lambda net, y, k: net(y, k)),
        (Timed(), lambda net, y, k: net(y + k, powers=(2,), activation=torch.sin)),
        (TimedInJax(jnp.ones(2)), lambda net, y, k: net(y, t=0.1 * k)),
    ],
    ids=["arrays", "floats", "whole numbers", "options", "floats in JAX"],
)
def test_a_hundred_calls_run_a_module_no_more_often_than_two(module, call):
    counts = []
    for count in (2, 100):
        CALLS.clear()
        problem = load(
            lambda y, net, count=count: sum(call(net, y, k) for k in range(count)), net=module
        )
        counts.append(len(CALLS))
    assert counts[0] == counts[1] < 15
    y = torch.tensor(START) if isinstance(module, nn.Module) else START
    with torch.no_grad():
        wanted = sum(call(module, y, k) for k in range(100))
    np.testing.assert_allclose(rate_at(problem), wanted, rtol=1e-6)


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.tensor([1.0, 2.0, 4.0]))

    def forward(self, y, k, scale):
        return self.gains[k] * y * (scale if isinstance(scale, float) else -scale)


def test_a_module_that_needs_its_python_numbers_gets_them():
    def rate(y, net):
        return sum(net(y, k, 1.0) for k in range(3)) + sum(net(y, 0, x) for x in (0.5, 0.25))

    np.testing.assert_allclose(rate_at(load(rate, net=Choosing())), 7.75 * START)
