"""Traces a function of a few arrays in JAX or torch, and compares it with the framework's own."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch

from odearena.model.codegen import generate
from odearena.model.derivative import pull_back
from odearena.model.graph import Graph
from odearena.model.xp import Traced, node_of
from odearena.readers.tracing.of_jax import trace_jax
from odearena.readers.tracing.of_torch import trace_torch

SHAPES = ((), (4,), (3, 3))  # of the time t, the vector x and the matrix m


def arrays_at(point, shapes):
    parts = np.split(point, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def as_list(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def traced(framework, function, shapes=SHAPES):
    """The graph, whose y are all the arguments, and the node of all the results."""
    graph = Graph()
    arguments = [Traced(graph, graph.variable("y", graph.length("y"), shape)) for shape in shapes]
    if framework == "jax":
        results = trace_jax(lambda *arrays: as_list(function(*arrays)), arguments)
    else:
        point = np.random.default_rng(99).uniform(0.2, 1.2, graph.length("y"))
        examples = [torch.tensor(array) for array in arrays_at(point, shapes)]
        results = trace_torch(lambda: as_list(function(*examples)), arguments, examples)
    return graph, graph.concatenate(node_of(graph, result) for result in results)


def by_jax(function, shapes, seed, *, jit):
    def flat(*arrays):
        return jnp.concatenate([jnp.ravel(x).astype(float) for x in as_list(function(*arrays))])

    def both(*arrays):
        values, pull = jax.vjp(flat, *arrays)
        return values, jnp.concatenate([jnp.ravel(slope) for slope in pull(seed)])

    compiled = jax.jit(both, compiler_options={"xla_backend_optimization_level": 0})
    return lambda point: (compiled if jit else both)(*map(jnp.asarray, arrays_at(point, shapes)))


def by_torch(function, shapes, seed):
    def both(point):
        leaves = [torch.tensor(array, requires_grad=True) for array in arrays_at(point, shapes)]
        results = as_list(function(*(leaf + 0 for leaf in leaves)))
        values = torch.cat([result.reshape(-1).double() for result in results])
        total = values @ torch.tensor(seed) + 0 * leaves[0].sum()
        slopes = torch.autograd.grad(total, leaves, materialize_grads=True)
        return values.detach(), torch.cat([slope.reshape(-1) for slope in slopes])

    return both


def assert_traced_rightly(framework, function, shapes=SHAPES, *, jit=True, gradient=True):
    """In value and gradient, at points on both sides of most branches."""
    graph, root = traced(framework, function, shapes)
    count = sum(map(math.prod, shapes))
    rng = np.random.default_rng(0)
    seed = rng.normal(size=graph.nodes[root].size)
    blocks = pull_back(graph, root, graph.array(seed))
    places = np.concatenate([[], *(graph.nodes[k].positions.ravel() for k in blocks)]).astype(int)
    ours = generate(graph, [root, *blocks.values()], "y", "numpy")
    with jax.enable_x64(True):
        if framework == "jax":
            theirs = by_jax(function, shapes, seed, jit=jit)
        else:
            theirs = by_torch(function, shapes, seed)
        for point in rng.uniform(-2, 2, (8, count)):
            values, shares = np.split(ours(point), [len(seed)])
            right_values, right_slopes = theirs(point)
            np.testing.assert_allclose(values, right_values, rtol=1e-8, atol=1e-10)
            if gradient:
                slopes = np.bincount(places, shares, count)
                np.testing.assert_allclose(slopes, right_slopes, rtol=1e-7, atol=1e-8)


def operations_in(graph, root):
    return [graph.nodes[node].op for node in graph.needed([root])]
