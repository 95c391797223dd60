"""Calls in PyTorch. The right answers are closed forms, or a matrix exponential's own gradient."""

import threading

import numpy as np
import pytest
import torch
import torchdiffeq
import torchode
from captured_here import error_of, examined, score_of, script_of, settings_kept, taken_from
from torch import nn

from odearena.calls.survey import surveyed

TIGHT = {"rtol": 1e-9, "atol": 1e-9}
TIMES = torch.tensor([0.0, 0.4, 1.0], dtype=torch.float64)


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2, bias=False, dtype=torch.float64)
        self.unused = nn.Linear(2, 2)
        self.calls = 0

    def forward(self, t, y):
        self.calls += 1
        return self.layer(y)


def by_exponential(weight, start, loss, times=TIMES):
    """The gradients by the matrix and by the start, with no ODE solver."""
    weight, start = (x.detach().clone().requires_grad_() for x in (weight, start))
    states = torch.stack([start @ torch.matrix_exp(t * weight).T for t in times - times[0]])
    return [x.numpy() for x in torch.autograd.grad(loss(states), [weight, start])]


def cubes(states):
    return (states[1:] ** 3).sum()


def by_torchode(kind):
    def solve(field, start, times, **tolerances):
        term = torchode.ODETerm(field)
        parts = (torchode.Tsit5(term), torchode.IntegralController(**tolerances, term=term))
        solver = kind(*parts) if kind is torchode.AutoDiffAdjoint else kind(term, *parts)
        problem = torchode.InitialValueProblem(start, t_eval=times.expand(len(start), -1))
        return solver.solve(problem).ys.transpose(0, 1)

    return solve


@pytest.mark.parametrize(
    "solve",
    [
        pytest.param(lambda *a, **k: torchdiffeq.odeint(*a, **k), id="odeint"),
        pytest.param(lambda *a, **k: torchdiffeq.odeint_adjoint(*a, **k), id="adjoint"),
        pytest.param(by_torchode(torchode.AutoDiffAdjoint), id="torchode"),
        pytest.param(by_torchode(torchode.BacksolveAdjoint), id="back", marks=pytest.mark.slow),
        pytest.param(
            by_torchode(torchode.JointBacksolveAdjoint), id="joint", marks=pytest.mark.slow
        ),
    ],
)
def test_the_gradients_by_the_field_and_by_the_start(solve):
    def program():
        field = Linear()
        start = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
        with torch.no_grad():
            solve(field, 2 * start, TIMES, **TIGHT)
        cubes(solve(field, start, TIMES, **TIGHT)).backward()
        return by_exponential(field.layer.weight, start, cubes)

    script, (by_weight, by_start) = script_of(program)
    assert script.call.members == 3
    assert list(script.gradient) == ["layer.weight"]
    assert script.gradient["layer.weight"] == pytest.approx(by_weight, rel=1e-6)
    assert script.start_gradient["y0"] == pytest.approx(by_start, rel=1e-6)
    errors = score_of(script).errors
    assert errors["start_gradient_error"] <= errors["gradient_error"] < 1e-6


def test_a_large_batch_is_scored_on_a_sample_within_it_by_every_kind_of_row():
    def program():
        field = Linear()
        start = torch.randn(50, 2, dtype=torch.float64, requires_grad=True)
        cubes(torchdiffeq.odeint(field, start, -TIMES, rtol=1e-7, atol=1e-7)).backward()
        return field.layer.weight, start

    call, (weight, start) = taken_from(program)
    script = examined(call, of_all_members=False)
    members = script.right.members
    assert len(members) == 32
    assert (members[0], members[-1]) == (0, 49)
    by_weight, by_start = by_exponential(weight, start[members], cubes, -TIMES)
    assert script.right.gradient == pytest.approx(np.append(by_weight, by_start), rel=1e-4)
    others = ("torchdiffeq-seminorm", "torchdiffeq-dopri8", "torchode-tsit5", "jax-odeint")
    for backend in ("yours", *others):
        assert 0 < error_of(script, backend) < 1e-5, backend


def test_a_pair_with_a_context_for_each_member_that_an_encoder_gives():
    def program():
        raw = torch.tensor([[0.3], [0.5], [0.9]], dtype=torch.float64, requires_grad=True)
        rates = raw**2
        start = (torch.ones(3, 1, dtype=torch.float64), torch.zeros(3, dtype=torch.float64))
        states = torchdiffeq.odeint_adjoint(
            lambda t, y: (-rates * y[0], t.float() * y[0][:, 0] * 0),
            start,
            TIMES,
            adjoint_params=(x for x in [raw]),
            **TIGHT,
        )
        states[0][-1].sum().backward()
        return rates.detach().numpy()

    script, rates = script_of(program)
    assert script.call.members == 3
    assert script.gradient == {"rates": pytest.approx(-np.exp(-rates))}
    # The adjoint had reached `raw` through `rates`, and the copy must not lose that.
    for backend in ("yours", "torchdiffeq-backprop", "torchode-tsit5", "scipy-lsoda-fd"):
        assert error_of(script, backend) < 1e-5, backend


def test_an_adjoint_that_misses_a_tensor_is_told_which():
    def program():
        field = Linear()
        drag = torch.tensor(1e-3, dtype=torch.float64, requires_grad=True)
        field.forward = lambda t, y: field.layer(y) - drag**2 * y
        start = torch.ones(2, dtype=torch.float64)
        cubes(torchdiffeq.odeint_adjoint(field, start, TIMES, **TIGHT)).backward()

    script, _ = script_of(program)
    assert score_of(script).complaint.startswith("it finds no gradient by forward.drag")
    assert not score_of(script, "torchdiffeq-adjoint").complaint


def test_members_that_the_field_couples_are_one_system():
    def program():
        k = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
        start = torch.tensor([[1.0], [3.0]], dtype=torch.float64)
        torchdiffeq.odeint(lambda t, y: k * (y.mean() - y), start, TIMES)[-1, 1].backward()

    script, _ = script_of(program)
    assert (script.call.members, script.call.state_count) == (1, 2)
    assert script.gradient["k"] == pytest.approx(-np.exp(-0.5))


def test_a_field_outside_the_graph_is_scored_within_torch():
    def program():
        mix = nn.Conv1d(1, 1, 1, bias=False)
        nn.init.constant_(mix.weight, -0.5)
        states = torchdiffeq.odeint(lambda t, y: mix(y), torch.ones(2, 1, 3), TIMES.float())
        states[-1].sum().backward()

    script, _ = script_of(program)
    assert script.graph is None
    assert "convolution" in script.kept_out
    assert "test_in_torch.py" in script.kept_out
    assert script.gradient["mix.weight"].item() == pytest.approx(6 * np.exp(-0.5), rel=1e-6)
    assert error_of(script, "torchode-tsit5") < 1e-4


def test_a_field_that_draws_random_numbers_has_no_reference():
    def program():
        net = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
        solved = torchdiffeq.odeint(lambda t, y: net(y), torch.ones(8), TIMES.float(), method="rk4")
        solved.sum().backward()

    script, _ = script_of(program)
    assert script.right is None
    assert "draws random numbers" in script.failure


def test_a_field_that_is_another_in_float64_has_no_reference():
    def program():
        def field(t, y):
            return torch.rand(8, generator=torch.Generator().manual_seed(0)) - y

        torchdiffeq.odeint(field, torch.ones(8), TIMES.float())

    script, _ = script_of(program)
    assert "when it is computed in float64" in script.failure


def test_fixed_steps_give_the_others_the_tolerance_of_their_error():
    def program():
        k = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
        start = torch.ones(1, dtype=torch.float64)
        times = torch.linspace(0, 1, 11, dtype=torch.float64)
        torchdiffeq.odeint(lambda t, y: -k * y, start, times, method="midpoint")[-1].backward()

    script, _ = script_of(program)
    exact = np.exp(-np.linspace(0, 1, 11))
    error = np.linalg.norm(0.905 ** np.arange(11) - exact) / np.linalg.norm(exact)
    assert script.solution_error == pytest.approx(error, rel=1e-4)
    assert script.tolerances == (1e-4, 1e-4)


@pytest.mark.slow
def test_torchscript_and_what_cannot_be_pickled_come_along(tmp_path):
    def program():
        layer = torch.jit.script(nn.Linear(2, 2, bias=False, dtype=torch.float64))
        lock = threading.Lock()
        start = torch.ones(1, 2, dtype=torch.float64)
        with (tmp_path / "log").open("w") as log:

            def field(t, y):
                with lock:
                    print(t, file=log)
                return layer(y)

            cubes(torchdiffeq.odeint(field, start, TIMES, **TIGHT)).backward()
        return by_exponential(layer.weight, start, cubes)[0]

    script, by_weight = script_of(program)
    (gradient,) = script.gradient.values()
    assert gradient == pytest.approx(by_weight, rel=1e-6)
    assert error_of(script) < 1e-6


def test_of_two_blocks_the_first_is_taken_and_call_goes_on_to_the_next_step():
    def program():
        field = Linear()
        for step in (1.0, 2.0):
            start = torch.full((2,), step, dtype=torch.float64)
            middle = torchdiffeq.odeint(field, start, TIMES)[-1]
            torchdiffeq.odeint(field, middle, TIMES).sum().backward()

    first, third = (taken_from(program, number)[0] for number in (1, 3))
    assert first.start[0].value.tolist() == [1, 1]
    assert third.start[0].value.tolist() == [2, 2]


def test_a_controller_that_wraps_another_has_its_tolerances():
    class Logged(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def __getattr__(self, name):
            is_passed_on = name in ("init", "adapt_step_size", "merge_states")
            return getattr(self.inner, name) if is_passed_on else super().__getattr__(name)

    def program():
        term = torchode.ODETerm(Linear())
        controller = Logged(torchode.IntegralController(atol=0.5, rtol=0.25, term=term))
        problem = torchode.InitialValueProblem(torch.ones(1, 2).double(), t_eval=TIMES[None])
        torchode.AutoDiffAdjoint(torchode.Tsit5(term), controller).solve(problem)

    call, _ = taken_from(program)
    assert call.tolerances == (0.25, 0.5)


@pytest.mark.parametrize("is_twice", [False, True])
def test_a_second_derivative_is_noted(is_twice):
    def program():
        start = torch.ones(1, 2, dtype=torch.float64, requires_grad=True)
        loss = cubes(torchdiffeq.odeint(Linear(), start, TIMES))
        torch.autograd.grad(loss, start, create_graph=is_twice)

    call, _ = taken_from(program)
    assert any("twice" in note for note in call.notes) == is_twice


def test_parameters_that_act_only_between_the_saved_times_are_found():
    def program():
        levels = [nn.Parameter(torch.tensor(0.5, dtype=torch.float64)) for _ in range(3)]
        times = torch.tensor([0.0, 3.0], dtype=torch.float64)
        start = torch.ones(1, dtype=torch.float64)
        states = torchdiffeq.odeint(lambda t, y: levels[min(int(t), 2)] - y, start, times)
        states[-1].sum().backward()

    call, _ = taken_from(program)
    with settings_kept():
        assert [leaf.name for leaf in surveyed(call).call.parameters] == [
            f"levels[{k}]" for k in range(3)
        ]


@pytest.mark.slow
def test_a_parametrized_module_comes_along():
    def program():
        layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, False, dtype=torch.float64))
        start = torch.ones(1, 2, dtype=torch.float64)
        cubes(torchdiffeq.odeint(lambda t, y: layer(y), start, TIMES, **TIGHT)).backward()
        exact = torch.stack([start @ torch.matrix_exp(t * layer.weight).T for t in TIMES])
        return torch.autograd.grad(cubes(exact), [*layer.parameters()])

    script, wanted = script_of(program)
    for given, exact in zip(script.gradient.values(), wanted, strict=True):
        assert given == pytest.approx(exact.numpy(), rel=1e-6)
    assert error_of(script) < 1e-6


def test_a_call_under_torchs_functional_gradient():
    def loss(k):
        steps = {"method": "rk4", "options": {"step_size": 0.02}}
        states = torchdiffeq.odeint(lambda t, y: -k * y, torch.ones(1), TIMES.float(), **steps)
        return states[-1, 0] ** 2

    call, _ = taken_from(lambda: torch.func.grad(loss)(torch.tensor(2.0)))
    assert call.cotangent[0].ravel() == pytest.approx([0, 0, 2 * np.exp(-2)], rel=1e-5)
    assert ([leaf.name for leaf in call.parameters], call.notes) == (["k"], ())
