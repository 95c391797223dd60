"""Rates as people write them, against the same functions on plain numbers."""

import math
import sys
import threading

import numpy as np
import ordinary_rates
import pytest
from ordinary_rates import RATES
from scipy import optimize

import odearena
from odearena.model.codegen import generate
from odearena.model.derivative import derivatives
from odearena.model.graph import Graph
from odearena.model.xp import Traced
from odearena.readers.tracing.errors import UntraceableError
from odearena.readers.tracing.plain import trace_plain

DATA = {"t": [0.0, 1.0, 2.0], "y": [1.0, 0.4, 0.1]}
GUESS = np.array([0.8, 0.5, 1.2])


def definition_of(rate):
    return {
        "parameters": {"p": {"guess": GUESS}},
        "states": {"y": {"initial": [0.7, -0.4, 1.3, 0.2], "rate": rate}},
        "data": {"time": "t"},
        "observe": {"y": "y[0]"},
    }


def trace(rate, *constants, size=4):
    graph = Graph()
    shapes = {"t": (), "y": (size,), "p": (3,)}
    variables = [Traced(graph, graph.variable(name, 0, shape)) for name, shape in shapes.items()]
    return trace_plain(rate, [*variables, *constants])


def assert_same(traced, rate, *constants):
    function = generate(traced.graph, [traced.node], "t, y, p", "numpy")
    rng = np.random.default_rng(0)
    for _ in range(30):
        t = np.float64(rng.uniform(-0.2, 3.5))
        y = rng.uniform(-1.5, 2, traced.size)
        p = rng.uniform(0.2, 1.5, 3)
        wanted = np.array(rate(t, y.copy(), p, *constants), float)
        with np.errstate(invalid="ignore"):  # in a branch that is not taken
            np.testing.assert_allclose(function(t, y, p), wanted, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("name", RATES)
def test_an_ordinary_rate_is_traced_and_passes_the_check(name):
    assert_same(trace(RATES[name]), RATES[name])
    odearena.load(definition_of(RATES[name]), DATA)  # which refuses what fails the check


def test_constant_arguments_may_be_dicts_functions_and_buffers():
    def rate(t, y, p, settings, shape, out):
        out[:] = settings["matrix"].dot(y)
        out[0] += shape(t)
        return out

    constants = ({"matrix": ordinary_rates.A}, math.sin, np.zeros(4))
    traced = trace(rate, *constants)
    assert not constants[2].any()
    assert_same(traced, rate, *constants)


def test_a_function_that_numba_compiles_is_traced_from_its_source():
    numba = pytest.importorskip("numba")

    def force(x):
        return -math.sin(x)

    compiled = numba.njit(force)
    rate = numba.njit(lambda t, y, p: np.array([y[1], p[0] * compiled(y[0])]))
    assert_same(trace(rate, size=2), lambda t, y, p: [y[1], p[0] * force(y[0])])


def test_a_function_without_source_and_with_star_imports_is_traced():
    names = {}
    exec("from numpy import *\nrate = lambda t, y, p: array([y[1], sin(y[0]) * (t < 1)])", names)
    assert_same(trace(names["rate"], size=2), names["rate"])


HELPERS = """
from math import sin
import numpy as np

WORK = np.zeros(2)

def swing(y, k):
    WORK[0] = y[1]
    WORK[1] = -k * sin(y[0])
    return WORK

def spectrum(y):
    return np.fft.fft(y).real
"""
PROBLEM = """
import helpers

def problem():
    return {{
        "parameters": {{"k": {{"guess": 2.0}}}},
        "states": {{"y": {{"initial": [1.0, 0.5], "rate": lambda y, k: helpers.{}}}}},
        "simulate": {{"times": [0, 1]}},
        "observe": {{"y": "y[0]"}},
    }}
"""


def test_a_module_beside_the_file_is_followed_and_named(tmp_path):
    (tmp_path / "helpers.py").write_text(HELPERS)
    file = tmp_path / "mine.py"
    file.write_text(PROBLEM.format("swing(y, k)").replace('"guess"', '"truth": 1, "guess"'))
    problem = odearena.load(file)
    rate = problem.model.functions("numpy").rate(0.0, np.array([1, 0.5]), [], problem.guess)
    np.testing.assert_allclose(rate, [0.5, -2 * math.sin(1)])
    file.write_text(PROBLEM.format("spectrum(y)"))
    with pytest.raises(odearena.InputError, match=r"`np.fft.fft\(y\)` on line 13 of helpers.py"):
        odearena.load(file)


def test_tracing_changes_nothing_of_the_users_and_nothing_for_other_threads():
    seen = []
    motor = RATES["callable_object"]

    def look():
        seen.append((math.sin, np.zeros, type(ordinary_rates.BUFFER), type(motor.out)))

    thread = threading.Thread(target=look)  # which runs the original, and not a copy

    def rate(t, y, p):
        total = ordinary_rates.counted_and_logged(t, y, p) + ordinary_rates.global_buffer(t, y, p)
        if thread.ident is None:
            thread.start()
            thread.join()
        return total + motor(t, y, p)

    def state():
        return ordinary_rates.CALLS, len(ordinary_rates.HISTORY), motor.calls, *motor.out

    before = state()
    trace(rate)
    assert state() == before
    assert seen == [(math.sin, np.zeros, np.ndarray, np.ndarray)]


def operations_of(traced):
    return {traced.graph.nodes[node].op for node in traced.graph.needed([traced.node])}


def test_pythons_min_and_max_are_kinks_and_not_jumps():
    operations = operations_of(trace(ordinary_rates.builtin_extremes))
    assert {"minimum", "maximum"} <= operations
    assert not operations & {"where", "less"}


def test_a_guard_leaves_no_branch():
    assert "where" not in operations_of(trace(ordinary_rates.guards))


@pytest.mark.parametrize("size", [3, 50])
def test_a_branch_for_each_entry_keeps_the_jacobian_diagonal(size):
    def rate(t, y, p):
        change = np.zeros(len(y))
        for i in range(len(y)):
            if y[i] > 1:
                flow = y[i] ** 2
            elif y[i] > 0:
                flow = y[i]
            else:
                flow = 0
            change[i] = -flow
        return change

    traced = trace(rate, size=size)
    assert_same(traced, rate)
    graph = traced.graph
    leaves = [graph.variable("y", k) for k in range(size)]
    rows = derivatives(graph, graph.entries(traced.node), leaves)
    assert [list(row) for row in rows] == [[k] for k in range(size)]


def halved_until_small(t, y, p):
    x = y[0]
    while x > 1:
        x = x / 2
    return x * y


def iterated_until_close(t, y, p):
    x = y[0]
    for _ in range(sys.maxsize):
        x = math.cos(x)
        if abs(x - math.cos(x)) < 1e-9:
            break
    return x * y


def collecting_entries(t, y, p):
    chosen = [0]
    for k in range(10):
        if y[0] * (k + 1) > t:
            chosen.append(k)
    return y * len(chosen)


def with_a_root_finder(t, y, p):
    return y * optimize.brentq(lambda x: x - p[0], 0, 9)


def with_eigenvalues(t, y, p):
    return np.linalg.eigvalsh(np.diag(y))


def with_a_varying_count(t, y, p):
    return y * sum(range(int(t)))


def with_a_varying_selection(t, y, p):
    return y[y > 0] * y


def with_a_gap(t, y, p):
    if t < 1:
        return y
    return None


def with_two_shapes(t, y, p):
    return y if t < 1 else y[:2]


def with_a_mistake_in_one_branch(t, y, p):
    return y if t < 1 else y[7] * y


def that_always_raises(t, y, p):
    if t < 1:
        raise ValueError("too early")
    raise ValueError("too late")


@pytest.mark.parametrize(
    ("rate", "line", "message"),
    [
        (halved_until_small, 2, "uses `while` on {} with a condition that varies"),
        (iterated_until_close, 4, "has over 512 paths .* on {}, .* a fixed length"),
        (collecting_entries, 3, "has over 512 paths .* on {}, .* use np.where"),
        (with_a_root_finder, 1, r"uses `optimize.brentq\(.*\)` on {}, which odearena cannot"),
        (with_eigenvalues, 1, r"uses `np.linalg.eigvalsh\(np.diag\(y\)\)` on {}, which odearena"),
        (with_a_varying_count, 1, r"uses `range\(int\(t\)\)` on {}, .* needs a plain number"),
        (with_a_varying_selection, 1, r"uses `y\[y > 0\] \* y` on {}, .* use np.where"),
        (with_a_gap, 0, "expected finite numbers, not None"),
        (with_two_shapes, 0, r"gives the shapes \(4,\) and \(2,\) in two branches"),
        (with_a_mistake_in_one_branch, 1, "fails on {} with IndexError"),
        (that_always_raises, 2, "fails on {} with ValueError: too early"),
    ],
)
def test_a_refusal_names_the_call_and_its_line(rate, line, message):
    place = f"line {rate.__code__.co_firstlineno + line} of test_plain_functions.py"
    with pytest.raises(UntraceableError, match=message.format(place)):
        trace(rate)


def test_the_check_finds_a_side_effect_that_a_merged_branch_gets_wrong():
    def bumped(total):
        total[0] += 1
        return 1

    def rate(y):
        total = np.zeros(1)
        ones = [bumped(total) if x > k / 9 else 0 for x in y for k in range(9)]
        return y * total + sum(ones)

    with pytest.raises(odearena.InputError, match="on plain NumPy numbers where its trace gives"):
        odearena.load(definition_of(rate), DATA)


def test_an_ill_conditioned_solve_passes_the_check():
    size = 200
    matrix = np.eye(size, k=1) + np.eye(size, k=-1) - 2 * np.eye(size)
    definition = definition_of(lambda y, p: p[0] * np.linalg.solve(matrix, y))
    definition["states"]["y"]["initial"] = np.ones(size)
    problem = odearena.load(definition, DATA)
    rate = problem.model.functions("numpy").rate(0.0, np.ones(size), [], problem.guess)
    places = np.arange(1, size + 1)
    np.testing.assert_allclose(rate, -0.8 * places * (size + 1 - places) / 2, rtol=1e-10)
