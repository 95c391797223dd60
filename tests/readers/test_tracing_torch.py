"""Code in torch against its trace, in value and gradient. t is a number, x 4 long, and m 3 × 3."""

import math
import random
import sys

import numpy as np
import pytest
import torch
from framework_traces import assert_traced_rightly, operations_in, traced
from torch import nn
from torch.nn import functional as fn

from odearena.readers.tracing.errors import UntraceableError

KNOTS = torch.tensor([-1.5, -0.4, 0.1, 0.9, 1.6], dtype=torch.float64)
LEVELS = torch.arange(10.0, dtype=torch.float64).reshape(5, 2).sin()
EYE = torch.eye(3, dtype=torch.float64)
ACTIVATIONS = (
    *(fn.relu, fn.relu6, fn.leaky_relu, fn.elu, fn.selu, fn.celu, fn.gelu, fn.silu, fn.mish),
    *(fn.softplus, fn.softsign, fn.logsigmoid, fn.hardtanh, fn.hardswish, fn.tanhshrink),
    *(fn.softshrink, torch.sigmoid, torch.tanh, lambda x: fn.gelu(x, approximate="tanh")),
    *(lambda x: fn.softmax(x, -1), lambda x: fn.log_softmax(x, -1), lambda x: fn.elu(x, 0.5)),
    *(lambda x: fn.elu(x + 0, inplace=True), lambda x: fn.layer_norm(x, (4,))),
)


def filled(t, x, m):
    rate = torch.zeros_like(m)
    rate[0] = x[1:]
    rate[1, 1] = t
    rate[:, 2] += m[0]
    row = rate[2]
    row.add_(x[:3]).mul_(2).neg_()
    rate[[0, 2], [0, 1]] = x[:2]
    rate.diagonal().sub_(t)
    rate[1, 0] = 7
    if x.requires_grad:  # with which torch refuses `out`
        m[1] = x[:3] * t
    else:
        torch.mul(x[:3], t, out=m[1])
    return rate, row, m


def through_masks(t, x, m):
    x[x < 0] = 0.5
    m[m > 1] = t
    weights = m.masked_fill(EYE > 0, -math.inf).softmax(0)
    return (
        weights,
        x,
        m,
        m.masked_fill(m < 0, 2.0),
        (x > 1).any(),
        (x > 0.3).all(),
        (x > 1) ^ (x < 1.5),
    )


def branching(t, x, m):
    if t > 1:
        return x * t
    if x[0] > 0 and x.sum() < 1:
        x[1] = max(t, m[0, 0])
    return -x


def guarded(t, x, m):
    assert not torch.isnan(x).any() and torch.isfinite(x).all()
    if t > 100:
        raise ValueError("too late")
    unused = x.topk(2), torch.rand(2), f"{t:.2f} {x}"
    return x * len(unused)


def interpolated(t, x, m):
    k = (torch.searchsorted(KNOTS, t) - 1).clamp(0, 3)
    share = (t - KNOTS[k]) / (KNOTS[k + 1] - KNOTS[k])
    many = torch.bucketize(x.detach(), KNOTS, right=True).clamp(max=4)
    return torch.lerp(LEVELS[k], LEVELS[k + 1], share), LEVELS[many], LEVELS[many - 5, 1]


def looked_up(t, x, m):
    k = x[:3].abs().long()
    return (
        *(m[k], m[:, k], m[k, k.flip(0)], m[k[0], 1:], m[k[0], k[1]], x[x.argmin()]),
        *(m.index_select(1, k), m.gather(1, k[:, None]), fn.embedding(k, m)),
    )


def differentiated(t, x, m):
    x.requires_grad_()
    energies = [(t * activation(x * m[0, 0])).square().sum() for activation in ACTIVATIONS]
    energies.append((m @ x[1:]).norm() + x[[0, 0, 2]].prod() + x.cumsum(0).sin().sum())
    return [torch.autograd.grad(energy, x, create_graph=True)[0] for energy in energies]


with torch.random.fork_rng():
    torch.manual_seed(0)
    LSTM = nn.LSTMCell(4, 2).double()
    ATTENTION = nn.MultiheadAttention(3, 1).double()


def layers(t, x, m):
    means = torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64)
    return (
        *(*LSTM(x), ATTENTION(m, m, m)[0], fn.bilinear(x[:3], x[1:], m[None])),
        *(fn.group_norm(x[None], 2, x, -x), fn.rms_norm(m, (3,), x[:3]), fn.normalize(m)),
        *(fn.batch_norm(m, means, 1 + means), fn.prelu(m, x[:3]), fn.glu(x)),
    )


def positive(m):
    return m @ m.T + EYE


CASES = {
    "activations": lambda t, x, m: [activation(x) for activation in ACTIVATIONS],
    "arithmetic": lambda t, x, m: (
        *(x.asinh(), (x / 3).atanh(), (2 + x * x).acosh(), x.exp2(), (1 + x * x).log2()),
        *(torch.atan2(x, t), torch.hypot(x, t), x.addcmul(x, x, value=2), 3 / x, x.sinc()),
        *(x.clamp(min=t), x.clamp(-1, 1), torch.logaddexp(x, t), x.logsumexp(0), x.erfc()),
    ),
    "remainders": lambda t, x, m: (
        *(x % 0.7, x.fmod(0.7), x.remainder(t), x.floor(), x.ceil(), x.round(), x.trunc()),
        *(x.frac(), x.div(0.3, rounding_mode="floor"), x.long() // 2, x.int() * t),
    ),
    "reductions": lambda t, x, m: (
        *(m.prod(), m.prod(0), m.amin(1), m.max(), *m.max(0), *m.min(1, keepdim=True)),
        *(m.argmax(), m.std(1), m.trace(), x.cumsum(0), m.cumprod(1), x.diff(), x.sort().values),
        *(x.norm(1), torch.linalg.norm(m), torch.linalg.norm(x, math.inf), torch.trapezoid(x)),
    ),
    "arranging": lambda t, x, m: (
        *(m.roll((1, -1), (0, 1)), m.flip(0), m.triu(), x.diag(), t.reshape(1, 1), x.tile(2)),
        *(fn.pad(x, (1, 2), value=3.0), fn.pad(m[None], (1, 1), "circular"), x.unfold(0, 2, 1)),
        *(fn.pad(m[None], (1, 1), "replicate"), fn.pad(m[None], (1, 1), "reflect")),
        *(x.repeat_interleave(2), torch.block_diag(m, m), m[EYE > 0], x.expand(2, 4).T),
    ),
    "adding at indices": lambda t, x, m: (
        x.index_add(0, torch.tensor([0, 0, 2]), m[0]),
        x.scatter_add(0, torch.tensor([3, 3]), m[1, 1:]),
        x.scatter(0, torch.tensor([1]), 2.0),
        x.index_put((torch.tensor([1, 1]),), t, accumulate=True),
    ),
    "products": lambda t, x, m: (
        *(m @ m, x[:3] @ m, m @ x[1:], x @ x, torch.outer(x, x), torch.kron(x, x)),
        *(m[:, None] @ m[:, :, None], m.expand(2, 3, 3) @ torch.stack([m, m.T]), m[:, None] @ m),
        *(torch.einsum("ij,j,k->ki", m, x[1:], x), torch.linalg.cross(m, x[None, :3])),
        *(EYE.to_sparse() @ m, torch.linalg.matrix_power(m, 3), torch.addmm(t, m, m, alpha=2)),
    ),
    "linear algebra": lambda t, x, m: (
        *(torch.linalg.solve(m, x[:3]), torch.linalg.solve(m, m.T, left=False), m.inverse()),
        *(torch.linalg.solve(torch.stack([m, m.T]), m[:2]), m.det()),
        torch.linalg.cholesky(positive(m)),
        *(m.pinverse(), torch.linalg.pinv(m[:2]), positive(m).logdet(), torch.cdist(m, m[:2] + 1)),
        torch.cholesky_solve(m, positive(m).tril()),
        torch.linalg.solve_triangular(positive(m), m, upper=True),
    ),
    "filled": filled,
    "through masks": through_masks,
    "branching": branching,
    "guarded": guarded,
    "interpolated": interpolated,
    "looked up": looked_up,
    "differentiated": differentiated,
    "transformed": lambda t, x, m: (
        torch.func.vmap(torch.func.grad(lambda v: (m @ v).tanh().sum()))(m),
        torch.func.hessian(lambda v: fn.softplus(m @ v).sum())(x[1:]),
        torch.func.jacrev(lambda v: fn.linear(v, m).sin())(x[1:]),
    ),
    "layers": layers,
}


@pytest.mark.parametrize("name", CASES)
def test_a_trace_has_torchs_values_and_gradient(name):
    assert_traced_rightly("torch", CASES[name])


@pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:__array_wrap__")
def test_numbers_that_are_taken_out_of_tensors_still_vary():
    def function(t, x, m):
        first, second, *_ = x.tolist()
        matrix = torch.tensor([[t, 1], [first * second, x[2].item()]], dtype=torch.float64)
        matrix = matrix * math.sin(t) + math.atan2(x[0], 2) + np.cos(t.detach())
        return matrix, x.new_tensor([t, 2.0]), x * (t.item() if (t > 0).item() else 3)

    assert_traced_rightly("torch", function, gradient=False)
    assert math is sys.modules["math"]


STEPS = (
    lambda a, b: a * b,
    lambda a, b: a - b[0],
    lambda a, b: a.T + b[:, :1],
    lambda a, b: a @ b / 3,
    lambda a, b: (a[:, None] @ b[:, :, None]).expand(3, 3, 1)[..., 0],
    lambda a, b: (a[:, None] * b[None]).mean(2),
    lambda a, b: (a[:, None] * b[None]).sum(0).tanh(),
    lambda a, b: torch.where(a > b + 0.1, a.sin(), b),
    lambda a, b: a.roll(1, 0).cumsum(1).cos(),
    lambda a, b: torch.cat([a[:1], b[1:]]).softmax(0),
    lambda a, b: a.clone().index_put_((torch.tensor([2, 0]),), b[1]),
    lambda a, b: (a + 0).T[1:].add_(b[0])._base,
    lambda a, b: fn.linear(a[0], b, b[2]).expand(3, 3),
    lambda a, b: fn.elu(a.sum(1, keepdim=True) * b[:1]),
    lambda a, b: a if b[0, 1] > 0.1 else b.flip(1),
)


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_is_traced_rightly(seed):
    def program(t, x, m):
        rng = random.Random(seed)
        values = [m, x[1:].expand(3, 3), t * EYE + x[:3, None]]
        for _ in range(6):
            values.append(rng.choice(STEPS)(values[-1], rng.choice(values)))
        return values[-1]

    assert_traced_rightly("torch", program)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t, x, m: fn.conv1d(m, m[None]), r"uses convolution \(in conv1d\)"),
        (lambda t, x, m: torch.linalg.eigvalsh(m), r"uses linalg_eigh \(in linalg_eigvalsh\)"),
        (lambda t, x, m: x * float(t), "takes a plain number from a tensor that varies, by float"),
        (lambda t, x, m: torch.full((2,), t), "takes a plain number .* by full"),
        (lambda t, x, m: torch.Tensor([t, t]), "takes a plain number"),
        (lambda t, x, m: torch.tensor(np.sort(x)), "takes a plain number"),
        (lambda t, x, m: x[: int(t)], "takes a plain number .* by int"),
        (lambda t, x, m: m[:, [x.argmin(), 0]], "takes a plain number"),
        (lambda t, x, m: x[x > 0], "uses indexing by a mask that varies"),
        (lambda t, x, m: x * torch.equal(x, -x), "uses equal"),
        (lambda t, x, m: x + torch.randn(4), "uses randn"),
        (lambda t, x, m: x + torch.empty(4).normal_(), "uses normal"),
        (lambda t, x, m: torch.fft.fft(x).real, "uses complex numbers"),
        (lambda t, x, m: x @ m, "fails"),
    ],
)
def test_a_refusal_names_the_call_and_its_line(function, message):
    line = function.__code__.co_firstlineno
    with pytest.raises(UntraceableError, match=f"^{message}.* on line {line} of test_tracing_t"):
        traced("torch", function)


def test_what_the_code_changes_in_place_is_restored():
    count = torch.zeros(2, dtype=torch.float64)

    def function(t, x, m):
        count[0] += 1
        count[1] = t
        return count * (1 if t > 0 else 2)

    graph, root = traced("torch", function)
    assert count.tolist() == [0, 0]
    assert graph.depends_on([root]) == {"y"}


def test_a_batch_of_one_is_traced_without_its_unit_axes():
    def network(x, first, bias, second):
        return fn.linear(fn.elu(fn.linear(x, first, bias)), second)

    graph, root = traced("torch", network, [(1, 4), (8, 4), (8,), (4, 8)])
    operations = operations_in(graph, root)
    assert operations.count("matmul") == 2
    assert not {"take", "sum", "where"} & set(operations)


def test_a_batch_of_products_with_unit_axes_is_one_product():
    def planar(z, w, u):
        hidden = torch.matmul(z[None].repeat(8, 1, 1), w).tanh()
        return torch.matmul(hidden, u).mean(0)

    shapes = [(1, 2), (8, 2, 1), (8, 1, 2)]
    assert_traced_rightly("torch", planar, shapes)
    operations = [op for op in operations_in(*traced("torch", planar, shapes)) if op != "y"]
    assert operations == ["constant", "matmul", "tanh", "matmul", "divide"]
