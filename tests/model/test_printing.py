"""The printed functions: their text is what runs, reads well, and holds no code of the user's."""

import ast
import dataclasses
import math
import pickle
import subprocess
import sys
from types import FunctionType, ModuleType

import numpy as np
import pytest
import torch
from support import DECAY_DATA, one_state

import odearena
from odearena.model.casadi_model import casadi_source
from odearena.model.codegen import generate
from odearena.model.graph import Graph
from odearena.model.numba_model import numba_source
from odearena.model.printing.names import Labels
from odearena.model.vectorised import vectorised
from odearena.readers.expression import parse


def printed_functions(model):
    for framework in ("numpy", "jax", "torch"):
        yield from model.functions(framework)
        yield from model.functions(framework, batched=True)
        yield from model.split_rate(framework)
        yield from model.stacked_rate(framework, own_times=True)
    yield from casadi_source(model)
    yield from numba_source(model, sensitivities=True)[:4]


def is_exportable(value):
    if isinstance(value, FunctionType):
        helpers = ("odearena.model.array_ops", "odearena.model.printing.sines")
        return hasattr(value, "source") or value.__module__ in helpers
    return isinstance(value, ModuleType | np.ndarray) or dataclasses.is_dataclass(value)


def test_a_rate_reads_as_it_was_written():
    _, rate = odearena.load("pendulum").model.split_rate("numpy")
    assert "    theta, omega = y.tolist()\n    b, c = p\n" in rate.source
    assert "return [omega, -b * omega - c * math.sin(theta)]" in rate.source


@pytest.mark.parametrize("name", ["pvtol", "hybrid", "fisher"])
def test_each_function_is_one_short_lined_def_with_plain_globals(name):
    for function in printed_functions(odearena.load(name).model):
        (definition,) = ast.parse(function.source).body
        assert definition.name == function.__name__
        assert max(map(len, function.source.splitlines())) <= 100
        names = {k: value for k, value in function.__globals__.items() if k != "__builtins__"}
        assert [k for k, value in names.items() if not is_exportable(value)] == []
        assert names.keys().isdisjoint(function.__code__.co_varnames)


def test_a_derived_model_names_its_rate_and_keeps_the_users_names(make_problem):
    problem = make_problem(one_state("where(t < k, 0, -y)"), DECAY_DATA)
    switches = odearena.timed_switches(problem.model, problem.experiments[0])
    nameless = dataclasses.replace(switches.times, names=())
    for model in (switches.times, nameless):
        source = model.functions("jax").rate.source
        assert source.startswith("def switch_times(t, y, u, p):\n    (k,) = p\n")


@pytest.mark.parametrize(
    "text",
    [
        "a - (b - c)",
        "a - (b + c)",
        "a / (b * c)",
        "a / b / c",
        "a + (b + c)",
        "-(a + b) * c",
        "(-a) ** 2",
        "-a ** 2",
        "(a ** b) ** c",
        "a ** b ** c",
        "a ** -b",
        "(a * b) ** -3",
        "(-2) ** (a / a) * b",
        "max(a, b - c) * min(c, a * b)",
        "-max(a, b)",
        "where(a < b, where(b < c, a, b), c) + a",
        "where(where(a < b, b, c) < a or (a > c and b > c), a, b)",
    ],
)
@pytest.mark.parametrize("rows", [False, True], ids=["floats", "numpy"])
def test_brackets_keep_the_meaning(text, rows):
    graph = Graph()
    names = {name: graph.variable("y", k) for k, name in enumerate("abc")}
    function = generate(graph, [parse(text, graph, names)], "y", "numpy", rows=rows)
    for y in np.array([[0.1, 0.2, 0.3], [1.7, 0.9, 0.6], [0.7, 1.9, 0.2]]):
        known = dict(zip("abc", y.tolist(), strict=True))
        expected = eval(text, {"where": lambda holds, a, b: a if holds else b, **known})
        is_sum = text == "a + (b + c)"  # only its last bit shows the order
        assert function(y)[0] == pytest.approx(expected, rel=0 if is_sum else 1e-14, abs=0)


AWKWARD = [
    *("math", "np", "torch", "abs", "float", "type", "tuple", "lambda", "None", "t", "y", "p"),
    *("rate", "rate_in_numpy", "v1", "columns", "_", "", "2x", "a b", "a.b", "a_b", "ﬁ", "fi"),
    *("\u0307", "\u1e8b", "x = 1\nraise SystemExit #", '"""', "__debug__", "RATE_ARRAY_1"),
]


@pytest.mark.parametrize(
    ("framework", "rows"), [("numpy", False), ("numpy", True), ("torch", True)]
)
def test_no_label_becomes_code_or_hides_another_name(framework, rows):
    graph = Graph()
    states = [graph.variable("y", k) for k in range(len(AWKWARD))]
    factor = graph.apply(
        "sin", graph.apply("abs", graph.apply("add", graph.variable("t"), states[0]))
    )
    roots = [graph.apply("multiply", factor, state) for state in states]
    roots.append(graph.apply("log", graph.variable("p")))
    labels = Labels(entries={"y": AWKWARD})
    rate = generate(graph, roots, "t, y, p", framework, rows=rows, name="rate", labels=labels)
    cast = torch.tensor if framework == "torch" else np.asarray
    y = np.arange(1.0, 1 + len(AWKWARD))
    for p, log in [(1.0, 0.0), (0.0, -math.inf)]:  # at which floats hand over to NumPy
        values = rate(cast(np.array(0.5)), cast(y), cast(np.array([p])))
        assert np.asarray(values) == pytest.approx([*(math.sin(1.5) * y), log])


def test_a_long_chain_needs_no_recursion():
    graph = Graph()
    node = graph.variable("y")
    for _ in range(10_000):
        node = graph.apply("add", graph.apply("negative", node), graph.constant(0.5))
    function = generate(graph, [node], "y", "numpy")
    assert function(np.array([0.125])) == [0.125]
    assert max(map(len, function.source.splitlines())) <= 100


def test_a_constant_takes_the_dtype_and_device_of_the_state():
    graph = Graph()
    scaled = graph.apply("multiply", graph.array([1, 2]), graph.variable("y", 0, (2,)))
    function = generate(graph, [graph.apply("maximum", scaled, graph.constant(3))], "y", "torch")
    for dtype in (torch.float32, torch.float64, torch.float16):
        values = function(torch.tensor([2, 2], dtype=dtype))
        assert values.dtype == dtype
        assert values.tolist() == [3, 4]
    assert function(torch.ones(2, device="meta")).device.type == "meta"


def test_the_evaluator_by_depth_is_plain_data():
    graph = Graph()
    names = {"a": graph.variable("y"), "k": graph.variable("p"), "t": graph.variable("t")}
    function = vectorised(graph, [parse("where(a < k, a, k) * t + 1", graph, names)], "t, y, p")
    copy = pickle.loads(pickle.dumps(function))
    assert copy(np.array([2.0, 3.0]), np.array([[1.0], [5.0]]), np.array([4.0])).tolist() == [
        [3.0],
        [13.0],
    ]


def test_printing_for_casadi_and_numba_needs_neither():
    program = (
        "import sys, odearena\n"
        "sys.modules.update(casadi=None, numba=None)\n"
        "from odearena.model.casadi_model import casadi_source\n"
        "from odearena.model.numba_model import numba_source\n"
        "model = odearena.load('pendulum').model\n"
        "print(casadi_source(model).rate.source)\n"
        "print(numba_source(model, sensitivities=True).rate.source)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "ca.sin(theta)" in printed
    assert "sin_and_cos(theta)" in printed
