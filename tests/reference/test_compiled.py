"""The reference's machine code, against NumPy's own complex numbers and matrix exponentials."""

import numpy as np
import pytest
from scipy.linalg import expm, expm_frechet
from support import gradient_error

import odearena
from odearena.model import machine_code
from odearena.model.graph import Graph
from odearena.model.machine_code import MachineCode, Routines
from odearena.model.operations import OPERATIONS, PIECEWISE_CONSTANT
from odearena.model.printing.llvm_routines import translated
from odearena.reference import compiled, routines
from odearena.reference.complex_parts import in_parts
from odearena.reference.complex_step import STEP, _Careful
from odearena.reference.factors import plan_for
from odearena.reference.newton import Collocation
from odearena.reference.solver import ReferenceSolver

needs_llvm = pytest.mark.skipif(not machine_code.is_available(), reason="it needs llvmlite")
NOT_IN_A_RATE = (*PIECEWISE_CONSTANT, "where", "chain")


@needs_llvm
@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in NOT_IN_A_RATE])
def test_each_operation_in_parts_is_the_complex_one_wherever_it_is_finite(name):
    graph = Graph()
    args = [graph.variable("y", k) for k in range(OPERATIONS[name].arity)]
    roots = [graph.apply(name, *args)]
    if name == "power":
        roots += [graph.apply(name, args[0], graph.constant(n)) for n in (-3, 0, 2, 0.5, 11)]
    parts = in_parts(graph, roots)
    if name == "erf":
        assert parts is None
        return
    sizes = [-5.0, -0.6, 0.0, 0.3, 0.9, 2.0, 400.0]
    y = np.stack(np.meshgrid(sizes, sizes), axis=-1).reshape(-1, 2) + 1j * STEP * np.array([1, -2])
    found = MachineCode(*parts, "y")(y.view(float)).view(complex)
    with np.errstate(all="ignore"):
        expected = _Careful(graph, "y", leading=["y"]).compile(roots)(y)
    is_finite = np.isfinite(found)
    assert is_finite.mean() > 0.5
    found, expected = found[is_finite], expected[is_finite]
    np.testing.assert_allclose(found.real, expected.real, rtol=1e-12, atol=1e-150)
    np.testing.assert_allclose(found.imag, expected.imag, rtol=1e-12, atol=1e-14 * STEP)


@pytest.mark.parametrize("seed", range(10))
def test_the_plan_of_the_factors_solves_a_sparse_system_and_its_transpose(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 30)
    entries = rng.normal(size=(n, n)) * (rng.random((n, n)) < 0.15)
    rows, columns = entries.nonzero()
    matrix = entries + 10 * np.eye(n)
    plan = plan_for(rows, columns, n)
    factors = np.zeros(plan.filled_count)
    factors[:n] = 10
    factors[plan.places] += entries[rows, columns]
    for t, a, b in plan.eliminations:
        product = factors[a] * factors[b]
        factors[t] = 1 / factors[t] if t == b else product if t == a else factors[t] - product
    for substitutions, expected in (
        (plan.substitutions, matrix),
        (plan.transposed_substitutions, matrix.T),
    ):
        x = np.arange(1.0, n + 1)
        for t, e, s in substitutions:
            x[t] = factors[e] * x[s] if t == s else x[t] - factors[e] * x[s]
        assert expected @ x == pytest.approx(np.arange(1.0, n + 1), rel=1e-12)


TIMES = np.array([0.0, 1e-3, 0.02, 0.1])


def ring(states):
    """A stiff ring of compartments, with a rate for each, and its loss and gradient by expm."""
    rates = np.random.default_rng(0).permutation(np.logspace(0, 4, states))
    weights = np.arange(1.0, states + 1)
    start = np.eye(states)[0]
    definition = {
        "parameters": {"k": {"guess": rates}},
        "states": {"y": {"initial": start, "rate": lambda y, k: np.roll(k * y, 1) - k * y}},
        "data": {"time": "t"},
        "observe": {"place": lambda y: weights @ y},
    }
    problem = odearena.load(definition, {"t": TIMES, "place": 0 * TIMES})
    matrix = np.roll(np.diag(rates), 1, axis=0) - np.diag(rates)
    places = np.array([weights @ expm(matrix * t) @ start for t in TIMES])
    by_matrix = sum(
        2 * place * t * expm_frechet(matrix.T * t, np.outer(weights, start), compute_expm=False)
        for place, t in zip(places, TIMES, strict=True)
    )
    gradient = np.diag(np.roll(by_matrix, -1, axis=0) - by_matrix) / len(TIMES)
    return problem, np.mean(places**2), gradient


def assert_solves(problem, loss, gradient):
    for jacobian in (True, False):
        found = ReferenceSolver(problem).solve(problem.guess, jacobian=jacobian)
        assert found.loss == pytest.approx(loss, rel=1e-9)
        assert gradient_error(problem, found.gradient, gradient) < 1e-9


@pytest.mark.parametrize("states", [3, 11, 70])
def test_steps_sensitivities_and_adjoints_are_right_either_way(either_way, states):
    assert_solves(*ring(states))


@needs_llvm
def test_an_ordinary_model_never_leaves_the_machine_code(monkeypatch):
    monkeypatch.delattr(Collocation, "solve")
    monkeypatch.delattr("odearena.reference.sensitivity.DenseSystem")
    assert_solves(*ring(11))


@needs_llvm
def test_numpy_takes_over_whatever_the_routines_give_up(monkeypatch):
    def giving_up(self, name, *args):
        if name == "take_steps":
            args[-1][1] = 1
        return 0

    monkeypatch.setattr(Routines, "call", giving_up)
    assert_solves(*ring(11))


@needs_llvm
def test_the_routines_keep_within_their_arrays(monkeypatch):
    """Python checks each index, which the machine code does not."""

    class InPython:
        packed = staticmethod(lambda record: record)

        def call(self, name, *args):
            return getattr(routines, name)(*args)

    def with_checks(code):
        def kernel(count, out, *pairs):
            assert len(out) >= count * code.size
            arguments = []
            for array, step, length in zip(pairs[::2], pairs[1::2], code._lengths, strict=False):
                assert len(array) >= (count - 1) * step + length
                arguments += [array.ctypes.data, step]
            compiled_kernel(count, out.ctypes.data, *arguments)

        compiled_kernel = code.kernel
        return kernel

    take = compiled.Stepper.take

    def checked_take(stepper, *args):
        rate = ReferenceSolver(problem).equations.rate
        stepper._packed = stepper._stepping._replace(
            rate=with_checks(rate.with_tangent),
            rounding=with_checks(rate.rounding),
            jacobian=with_checks(rate.jacobian_kernel.function),
        )
        return take(stepper, *args)

    problem, _, _ = ring(2)
    expected = [ReferenceSolver(problem).solve(problem.guess, 1e-3, jacobian=j) for j in (1, 0)]
    monkeypatch.setattr(compiled, "_routines", InPython)
    monkeypatch.setattr(compiled.Stepper, "take", checked_take)
    for solution in expected:
        found = ReferenceSolver(problem).solve(problem.guess, 1e-3, jacobian=solution.has_jacobian)
        assert found.gradient == pytest.approx(solution.gradient, rel=1e-13)


@needs_llvm
def test_llvm_finds_the_routines_well_formed():
    from llvmlite import binding

    module = binding.parse_assembly(translated(routines))
    module.verify()
    assert {"take_steps", "go_forward", "go_backward"} < {each.name for each in module.functions}
