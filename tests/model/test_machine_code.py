"""The machine code against NumPy, and the routines' translation against Python itself."""

import sys

import numpy as np
import pytest

from odearena.model import machine_code
from odearena.model.graph import Graph
from odearena.model.machine_code import MachineCode, Routines
from odearena.model.operations import OPERATIONS
from odearena.model.printing.llvm_routines import LANES, translated
from odearena.model.vectorised import vectorised

pytestmark = pytest.mark.skipif(not machine_code.is_available(), reason="it needs llvmlite")

SPECIAL = [0.0, -0.0, 1.0, -1.5, 1e-310, 800.0, -800.0, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("name", [name for name in OPERATIONS if not name.startswith("logical")])
def test_each_operation_treats_zeros_infinities_and_nan_as_numpy_does(name):
    graph = Graph()
    y = [graph.variable("y", k) for k in range(3)]
    # Neither argument is known to be finite, since each comes from a quotient.
    args = [graph.apply("divide", value, graph.variable("p")) for value in y]
    if name == "where":
        args[0] = graph.apply("less", graph.constant(0), args[0])
    roots = [graph.as_number(graph.apply(name, *args[: OPERATIONS[name].arity]))]
    points = np.stack(np.meshgrid(SPECIAL, SPECIAL, [7.0]), axis=-1)
    found = MachineCode(graph, roots, "y, p")(points, np.ones(1))
    expected = vectorised(graph, roots, "y, p")(points, np.ones(1))
    np.testing.assert_allclose(found, expected, rtol=1e-14, atol=1e-300)


def test_arrays_are_taken_apart_and_leading_axes_broadcast():
    rng = np.random.default_rng(0)
    graph = Graph()
    weights = rng.normal(size=(3, 2))
    hidden = graph.apply("tanh", graph.matmul(graph.variable("y", 1, (3,)), graph.array(weights)))
    scaled = graph.apply("multiply", hidden, graph.variable("p", 0, (2,)))
    roots = [graph.take(scaled, [1, 0]), graph.sum(scaled), graph.variable("t")]
    t, y, p = rng.normal(size=(5, 1)), rng.normal(size=(4, 8))[:, ::2], rng.normal(size=2)
    found = MachineCode(graph, roots, "t, y, p")(t, y, p)
    expected = np.tanh(y[:, 1:] @ weights) * p
    assert found.shape == (5, 4, 4)
    assert found[2, :, :2] == pytest.approx(expected[:, ::-1], rel=1e-14)
    assert found[3, :, 2] == pytest.approx(expected.sum(axis=1), rel=1e-14)
    assert (found[..., 3] == t).all()


def test_an_argument_that_is_too_short_never_reaches_the_code():
    graph = Graph()
    code = MachineCode(graph, [graph.apply("sin", graph.variable("y", 2))], "y")
    with pytest.raises(IndexError, match="2 entries, and 3 are needed"):
        code(np.ones((4, 2)))
    with pytest.raises(IndexError):
        code.bound(np.empty(1), np.ones(2))
    assert code(np.ones((0, 3))).shape == (0, 1)


ROUTINES = """
from math import ceil
from typing import NamedTuple
from numpy import maximum
from odearena.model.printing.llvm_routines import Floats, Ints, Rows

HALF = 0.5

class Work(NamedTuple):
    count: int
    limit: float
    picks: Ints
    rows: Rows

def _bent(x: float) -> float:
    if x < 0.0 or not x <= 2:
        return -x / 4
    elif x > HALF and x >= 1.0:
        return pow(x, 1.5)
    return min(ceil(x), max(x, HALF))

def run(work: Work, values: Floats) -> int:
    kept = 0
    for k in range(work.count):
        later = work.rows[work.picks[k] :]
        later[1] += maximum(abs(later[0]), k * values[k]) - 1
        values[k] = _bent(later[1, k])
        if values[k] > work.limit:
            kept += 2 * k
    return kept
"""


@pytest.fixture
def module_of(tmp_path, monkeypatch):
    def load(text):
        (tmp_path / "some_routines.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return __import__("some_routines")

    yield load
    sys.modules.pop("some_routines", None)


@pytest.mark.parametrize("optimised_after_s", [np.inf, -1.0])
def test_a_routine_gives_the_very_bits_that_python_does(module_of, monkeypatch, optimised_after_s):
    monkeypatch.setattr(machine_code, "_OPTIMISED_AFTER_S", optimised_after_s)
    module = module_of(ROUTINES)
    routines = Routines(module)

    def outcome(seed, run):
        rng = np.random.default_rng(seed)
        work = module.Work(LANES, 0.1, rng.integers(0, 3, LANES), rng.normal(size=(4, LANES)))
        values = rng.normal(size=LANES)
        return run(work, values), values.tolist(), work.rows.tolist()

    for seed in range(20):
        compiled = outcome(seed, lambda *args: routines.call("run", *args))
        assert compiled == outcome(seed, module.run)


def test_what_cannot_be_translated_is_named(module_of):
    module = module_of("def run(n: int) -> int:\n    while n > 0:\n        n -= 1\n    return n\n")
    with pytest.raises(NotImplementedError, match="run: cannot translate while n > 0"):
        translated(module)
