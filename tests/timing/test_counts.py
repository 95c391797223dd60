"""Fixed steps, so that the right count of evaluations is a product."""

import warnings
from time import perf_counter

import numpy as np
import pytest
from support import DECAY_DATA, one_state

from odearena import Backend, Solver, jax_solver, torch_solver
from odearena.catalog.backend_ref import BackendRef
from odearena.catalog.problems import load_problem
from odearena.cli.new import template
from odearena.measures.builders import solver_builder
from odearena.measures.cell import Cell
from odearena.timing.cost import CallTimes, TimedCall, cost_of

STEPS = 10  # of the midpoint rule, from t = 0 to 2
SOLVE = 2 * STEPS


def step(rate, k, y, p):
    h = 2 / STEPS
    return y + h * rate(h * (k + 0.5), y + h / 2 * rate(h * k, y, None, p), None, p)


def unrolled(rate, y, p):
    states = [y]
    for k in range(STEPS):
        states.append(step(rate, k, states[-1], p))
    return states[:: STEPS // 2]


def in_jax(mode):
    def build(model, experiment, settings):
        import jax
        import jax.numpy as jnp

        rate = model.functions("jax").rate

        def scanned(y, p):
            def body(y, k):
                return (step(rate, k, y, p),) * 2

            body = jax.checkpoint(body) if mode == "checkpointed" else body
            states = jax.lax.scan(body, y, jnp.arange(STEPS))[1]
            return jnp.concatenate([y[None], states])[:: STEPS // 2]

        def trajectory(y, p):
            if mode == "unrolled":
                return jnp.stack(unrolled(rate, y, p)), False
            if mode != "solved backwards":
                return scanned(y, p), False
            own = jax.custom_vjp(scanned)
            own.defvjp(lambda *x: (scanned(*x), x), lambda x, g: jax.vjp(scanned, *x)[1](g))
            return own(y, p), False

        forward_mode = trajectory if mode == "forward" else None
        return jax_solver(trajectory, model, experiment, settings, forward_mode=forward_mode)

    return Backend(name=mode, framework="jax", build=build)


def in_torch(mode):
    def build(model, experiment, settings):
        import torch
        from torch.utils.checkpoint import checkpoint

        rate = model.functions("torch").rate

        def plain(y, p):
            return torch.stack(unrolled(rate, y, p))

        def trajectory(y, p):
            if mode == "checkpointed":
                return checkpoint(plain, y, p, use_reentrant=False, early_stop=False)
            if mode == "traced":  # all but a first look at the rate
                rate(0.0, y, None, p)
                return traced(y, p)
            return plain(y, p)

        if mode == "traced":
            with warnings.catch_warnings(action="ignore"):
                traced = torch.jit.trace(plain, (torch.ones(1).double(), torch.ones(1).double()))
        return torch_solver(trajectory, model, experiment, settings)

    return Backend(name=mode, framework="torch", build=build)


def in_numpy(model, experiment, settings):
    rate = model.functions("numpy").rate
    rate(0.0, np.ones(1), None, np.ones(1))  # no part of any call

    def outputs(p):
        return np.array(unrolled(rate, np.array([2.0]), p))

    def loss_and_gradient(p, readings, weights):
        low, at, high = (
            np.sum(weights * (outputs(p + h) - readings) ** 2) for h in (-1e-6, 0, 1e-6)
        )
        return at, np.array([(high - low) / 2e-6])

    return Solver(outputs=outputs, loss_and_gradient=loss_and_gradient)


@pytest.fixture
def counts(monkeypatch):
    """Those of a solve and of a gradient."""

    def count(problem, backend, p):
        monkeypatch.setattr(BackendRef, "load", lambda _: backend)
        cell = Cell(problem, object.__new__(BackendRef))
        builder = solver_builder(cell, 1.0)
        times = CallTimes(0.0, 0.0, perf_counter() + 1e6)
        monkeypatch.setattr("odearena.timing.cost._LONGEST_COUNT_S", 1e6)
        monkeypatch.setattr("odearena.timing.cost.memory_of", lambda *_: {})
        objective = builder.build()
        return [
            cost_of(builder, objective, TimedCall(call, call), times)["rate_evaluations"]
            for call in (lambda each: each.outputs(p), lambda each: each.loss_and_gradient(p))
        ]

    return count


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        (in_jax("scanned"), [SOLVE, SOLVE]),
        (in_jax("unrolled"), [SOLVE, SOLVE]),
        (in_jax("forward"), [SOLVE, SOLVE]),
        (in_jax("checkpointed"), [SOLVE, 2 * SOLVE]),
        (in_jax("solved backwards"), [SOLVE, 2 * SOLVE]),
        (in_torch("plain"), [SOLVE, SOLVE]),
        (in_torch("checkpointed"), [SOLVE, 2 * SOLVE]),
        (in_torch("traced"), [None, None]),
        (Backend(name="differences", build=in_numpy), [SOLVE, 3 * SOLVE]),
    ],
    ids=lambda each: f"{each.framework} {each.name}" if isinstance(each, Backend) else "",
)
def test_a_count_is_exact_or_absent(make_problem, counts, backend, expected):
    problem = make_problem(one_state("-k*sin(y)"), DECAY_DATA)
    assert counts(problem, backend, np.ones(1)) == expected


def test_a_call_for_a_whole_batch_counts_once(make_problem, counts):
    problem = make_problem(one_state(), DECAY_DATA)
    assert counts(problem, in_jax("scanned"), np.ones((500, 1))) == [SOLVE, SOLVE]


def test_the_backend_that_new_writes_takes_200_evaluations_between_readings(counts):
    exec(template("backend.py.txt"), names := {})
    problem = load_problem("pendulum")
    guess = np.array([each.guess for each in problem.parameters])
    assert counts(problem, names["BACKENDS"][0], guess) == [20_000, 20_000]
