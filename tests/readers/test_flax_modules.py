"""Modules of Flax, in NNX and in Linen, against what Flax itself computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization

import odearena

TIMES = np.linspace(0, 2, 9)
START = np.array([0.8, -0.5])


class NnxNetwork(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(2, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)])
        self.norm = nnx.BatchNorm(3, use_running_average=True, use_bias=False, rngs=rngs)
        self.norm.mean[...] = jnp.array([0.5, 0.25, 1], "float32")
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)

    def __call__(self, y):
        return self.layers[1](self.dropout(nnx.gelu(self.norm(self.layers[0](y)))))


class LinenNetwork(linen.Module):
    @linen.compact
    def __call__(self, y):
        scale = self.variable("constants", "scale", lambda: jnp.array([0.5, 2.0]))
        return scale.value * linen.Dense(2)(linen.tanh(linen.Dense(3)(y)))


def linen_pair():
    """With NumPy's arrays, as a checkpoint has them."""
    module = LinenNetwork()
    return module, jax.tree.map(np.asarray, module.init(jax.random.key(0), START))


def load(rate, start=START, **modules):
    definition = {
        "modules": modules,
        "states": {"y": {"initial": start, "rate": rate}},
        "data": {"time": "t"},
        "observe": {"y": "y[0]"},
    }
    return odearena.load(definition, {"t": TIMES, "y": np.exp(-2 * TIMES)})


def rate_at_start(problem):
    return problem.model.functions("numpy").rate(0.0, START, np.empty(0), problem.guess)


def test_an_nnx_module_fits_its_params_and_no_other_variables():
    module = NnxNetwork()
    problem = load(lambda y, net: net(y), net=module)
    names = [parameter.name for parameter in problem.parameters]
    assert len(names) == 9 + 8 + 3 and "net.layers.1.kernel[2,1]" in names
    np.testing.assert_allclose(rate_at_start(problem), module(jnp.asarray(START)), rtol=1e-5)


def test_a_linen_module_is_given_bound_or_with_its_variables():
    module, variables = linen_pair()
    problem = load(lambda y, net: net(y), net=(module, variables))
    names = [parameter.name for parameter in problem.parameters]
    assert len(names) == 9 + 8 and "net.Dense_1.kernel[1,2]" in names
    np.testing.assert_allclose(rate_at_start(problem), module.apply(variables, START), rtol=1e-5)
    assert load(lambda y, net: net(y), net=module.bind(variables)).digest() == problem.digest()


def test_an_nnx_param_in_two_modules_is_fitted_once_and_given_back_shared(fits_here, tmp_path):
    def modules():
        layer = nnx.Linear(
            1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
        )
        return layer, nnx.Sequential(layer)

    layer, nested = modules()
    problem = load(lambda y, a, b: -(a(y) + b(y)) / 2, [1.0], a=layer, b=nested)
    result = odearena.fit(problem, "scipy-fd", save_modules=tmp_path)
    assert result.parameters == {"a.kernel[0,0]": pytest.approx(2, rel=1e-4)}
    fitted = result.modules
    assert fitted["a"].kernel is fitted["b"].layers[0].kernel
    assert fitted["a"](jnp.ones(1)) == pytest.approx(2, rel=1e-4)
    assert layer.kernel[0, 0] == 1
    _, fresh = modules()
    content = (tmp_path / "b.msgpack").read_bytes()
    nnx.update(fresh, nnx.restore_int_paths(serialization.msgpack_restore(content)))
    assert fresh(jnp.ones(1)) == pytest.approx(2, rel=1e-4)


def test_a_linen_module_is_given_back_in_the_form_that_it_came_in(fits_here, tmp_path):
    module = linen.Dense(1, use_bias=False)
    variables = {"params": {"kernel": jnp.ones((1, 1))}}
    forms = {"pair": (module, variables), "bound": module.bind(variables)}
    problem = load(lambda y, pair, bound: -(pair(y) + bound(y)) / 2, [1.0], **forms)
    result = odearena.fit(problem, "scipy-fd", save_modules=tmp_path)
    assert result.parameters == {"pair.kernel[0,0]": pytest.approx(2, rel=1e-4)}
    assert result.modules["bound"](jnp.ones(1)) == pytest.approx(2, rel=1e-4)
    saved = serialization.from_bytes(variables, (tmp_path / "bound.msgpack").read_bytes())
    for fitted in (result.modules["pair"][1], saved):
        assert module.apply(fitted, jnp.ones(1)) == pytest.approx(2, rel=1e-4)


class Counting(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.ones(()))
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, y):
        self.calls[...] += 1
        return self.gain * self.calls * y


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (LinenNetwork, r"give module.bind\(variables\)"),
        (lambda: (LinenNetwork(), {"Dense_0": {}}), "have no 'params'"),
        (lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), "put the module in evaluation mode"),
        (Counting, "gives another result when it is called again"),
    ],
)
def test_what_is_missing_or_kept_is_refused(make, message):
    with pytest.raises(odearena.InputError, match=message):
        load(lambda y, net, other: net(y), net=make(), other=nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
