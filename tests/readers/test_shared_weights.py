"""Weights that modules share, and what else a module may do besides computing its result."""

import json
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import command
from torch import nn

import odearena

TIMES = np.linspace(0, 2, 9)
# Those of y' = −k y from y = 1, where k y is observed and k = 2.
DECAY = {"t": TIMES, "y": 2 * np.exp(-2 * TIMES)}
START = np.array([0.8, -0.5])


def tied(a, b):
    definition = {
        "modules": {"a": a, "b": b},
        "states": {"y": {"initial": [1.0], "rate": lambda y, a: -a(y)}},
        "data": {"time": "t"},
        "observe": {"y": lambda y, b: b(y)[0]},
    }
    return odearena.load(definition, DECAY)


def load(rate, **modules):
    definition = {
        "parameters": {"k": {"guess": 1.0}},
        "modules": modules,
        "states": {"y": {"initial": START, "rate": rate}},
        "data": {"time": "t"},
        "observe": {"y": "y[0]"},
    }
    return odearena.load(definition, DECAY)


def rate_at(problem, p=None):
    p = problem.guess if p is None else p
    return problem.model.functions("numpy").rate(0.0, START, np.empty(0), p)


def torch_layer():
    layer = nn.Linear(1, 1, bias=False).double()
    nn.init.ones_(layer.weight)
    return layer


def equinox_layer():
    layer = eqx.nn.Linear(1, 1, use_bias=False, key=jax.random.key(0))
    return eqx.tree_at(lambda each: each.weight, layer, jnp.ones((1, 1)))


def on_one_storage(layer):
    other = torch_layer()
    other.weight = nn.Parameter(layer.weight.T)
    return other


@pytest.mark.parametrize(
    ("make", "beside"),
    [
        (torch_layer, nn.Sequential),
        (torch_layer, on_one_storage),
        (equinox_layer, lambda layer: eqx.nn.Sequential([layer])),
    ],
    ids=["torch nested", "torch storage", "equinox nested"],
)
def test_a_shared_weight_is_one_parameter_in_the_fit_and_in_what_it_gives(
    make, beside, fits_here, tmp_path
):
    first = make()
    second = beside(first)
    result = odearena.fit(tied(first, second), "scipy-fd", save_modules=tmp_path)
    assert result.parameters == {"a.weight[0,0]": pytest.approx(2, rel=1e-5)}
    assert tied(**result.modules).guess == pytest.approx([2], rel=1e-5)
    assert tied(first, second).guess == [1]
    if make is torch_layer:
        (saved,) = torch.load(tmp_path / "b.pt").values()
    else:
        (saved,) = jax.tree.leaves(eqx.tree_deserialise_leaves(tmp_path / "b.eqx", second))
    assert saved.item() == pytest.approx(2, rel=1e-5)


def test_weights_are_one_exactly_where_their_memory_overlaps():
    storage = torch.arange(1.0, 9.0, dtype=torch.float64)
    layers = {name: nn.Linear(2, 2, bias=False) for name in "abc"}
    layers["a"].weight = nn.Parameter(storage[:4].reshape(2, 2))
    layers["b"].weight = nn.Parameter(storage[2:6].reshape(2, 2).T)
    layers["c"].weight = nn.Parameter(storage[:4].reshape(2, 2).clone())
    problem = load(lambda y, a, b, c: a(y) + b(y**2) + c(y), **layers)
    assert problem.guess.tolist() == [1, 1, 2, 3, 4, 5, 6, 1, 2, 3, 4]
    p = np.random.default_rng(0).normal(size=11)
    a, b, c = p[1:5].reshape(2, 2), p[3:7].reshape(2, 2).T, p[7:].reshape(2, 2)
    np.testing.assert_allclose(rate_at(problem, p), a @ START + b @ START**2 + c @ START)


def test_an_exported_program_fits_a_shared_weight_once(tmp_path):
    (tmp_path / "tied.py").write_text(
        "import numpy as np, pandas as pd, torch\n"
        "def problem():\n"
        "    layer, t = torch.nn.Linear(1, 1, bias=False), np.linspace(0, 2, 9)\n"
        "    torch.nn.init.ones_(layer.weight)\n"
        "    return {'modules': {'a': layer, 'b': layer},\n"
        "        'states': {'y': {'initial': [1.0], 'rate': lambda y, a: -a(y)}},\n"
        "        'data': {'file': pd.DataFrame({'t': t, 'y': 2 * np.exp(-2 * t)}), 'time': 't'},\n"
        "        'observe': {'y': lambda y, b: b(y)[0]}}\n"
    )
    done = command("export", "tied.py", "-b", "scipy-fd", "--out", "program.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    printed = subprocess.check_output([sys.executable, "program.py"], cwd=tmp_path, text=True)
    found = json.loads(printed[printed.index("{") :])
    assert found["parameters"] == {"a.weight[0,0]": pytest.approx(2, rel=1e-4)}


class Holding(nn.Module):
    def __init__(self, function, held=None):
        super().__init__()
        self.function = function
        self.held = held

    def forward(self, y):
        return self.function(self, y)


def as_a_buffer(layer):
    module = Holding(lambda self, y: self.weight @ y)
    module.register_buffer("weight", layer.weight.detach())
    return module


@pytest.mark.parametrize(
    "beside",
    [
        as_a_buffer,
        lambda layer: on_one_storage(layer).requires_grad_(False),
        lambda layer: Holding(lambda self, y: self.held[0](y), [layer]),
        lambda layer: Holding(lambda self, y: layer(y)),
    ],
    ids=["buffer", "frozen", "list", "closure"],
)
def test_a_weight_that_is_fitted_and_constant_too_is_refused(beside):
    layer = torch_layer()
    with pytest.raises(odearena.InputError, match=r"b.* has a fitted weight as a constant too"):
        tied(layer, beside(layer))


def test_an_array_that_stands_twice_in_one_equinox_module_is_two_weights():
    layer = equinox_layer()
    twice = eqx.nn.Sequential([layer, layer])
    assert len(tied(twice, twice).parameters) == 2
    with pytest.raises(odearena.InputError, match=r"\[modules\] a: .* b.weight more than once"):
        tied(twice, layer)


def counted(self, y):
    self.held += 1
    return y * (1 + 1e-6 * self.held)


def test_a_module_whose_calls_change_its_result_is_refused():
    with pytest.raises(odearena.InputError, match="'net' gives another result when it is called"):
        load(lambda y, net: net(y), net=Holding(counted, 0))


def test_a_hook_that_freezes_some_of_a_weight_is_refused():
    layer = nn.Linear(2, 2)
    layer.weight.register_hook(lambda slopes: slopes * torch.eye(2))
    with pytest.raises(odearena.InputError, match="differ in their gradient"):
        load(lambda y, net: net(y), net=layer)


def test_an_active_dropout_in_equinox_is_refused():
    with pytest.raises(odearena.InputError, match="put the module in evaluation mode"):
        load(lambda y, net: net(y, key=jax.random.key(0)), net=eqx.nn.Dropout(0.5))


def test_a_module_that_changes_its_input_does_so_in_the_trace():
    problem = load(lambda y, net: 2 * net(y) + y, net=nn.ReLU(inplace=True))
    np.testing.assert_allclose(rate_at(problem), [2.4, 0])


ALWAYS = torch.tensor([True])


def masks_in_torch(_, y):
    high, low = y > 0, y < 1
    union = (high + low) * y + (high * low).sum() + torch.logical_not(y * high)
    return union + (high.double() + low.double()) - high.long() + (~torch.cat([high, ALWAYS]))[1:]


class MasksInJax(eqx.Module):
    def __call__(self, y):
        high, low = y > 0, y < 1
        union = (high + low) * y + (high * low).sum() + jnp.where(high, 1, -1)
        return union - high.astype(float) + low.astype(float) + (~jnp.pad(high, 1))[:2]


def test_masks_in_a_module_mean_what_they_mean_in_its_framework():
    module = Holding(masks_in_torch)
    problem = load(lambda y, net: net(y), net=module)
    np.testing.assert_allclose(rate_at(problem), module(torch.tensor(START)), rtol=1e-6)
    problem = load(lambda y, net: net(y), net=MasksInJax())
    np.testing.assert_allclose(rate_at(problem), MasksInJax()(jnp.asarray(START)), rtol=1e-6)


def test_a_function_that_calls_a_module_is_checked_too():
    def rate(y, t, net):
        change = net(y, t)
        return 2 * change if type(change) is np.ndarray else change

    class Timed(eqx.Module):
        def __call__(self, y, t):
            return t * y

    with pytest.raises(odearena.InputError, match="on plain NumPy numbers where its trace gives"):
        load(rate, net=Timed())
