"""A traced function against the same function on NumPy's own arrays."""

import copy
import itertools
import random
from collections import Counter

import numpy as np
import pytest

import odearena
from odearena import xp
from odearena.model.codegen import generate
from odearena.model.graph import Graph

DATA = {"t": [0.0, 1.0, 2.0], "y": [1.0, 0.4, 0.1]}
START = np.array([0.7, -0.4, 1.3])


def load(rate, **more):
    definition = {
        "parameters": {"k": {"guess": 0.5}, "zero": 0.0, "flag": 1.0},
        "states": {"y": {"initial": START, "rate": rate}},
        "data": {"time": "t"},
        "observe": {"y": "y[0]"},
    }
    return odearena.load(definition | more, DATA)


def rate_at(problem, y=START, t=0.25):
    inputs = problem.experiments[0].inputs[0]
    return problem.model.functions("numpy").rate(t, y, inputs, problem.guess)


# In these, A and B stand for any two of a program's variables, and N for a new one.
CONSTANTS = ["2", "0.5", "True", "np.array([True, False, True])", "np.array([1, 2, 3])"]
STATEMENTS = [
    *(f"N = A{key}" for key in ("[0]", "[1:]", "[::-1]", "[..., :2]", "[None]", "[[1, 0]]")),
    *(f"N = A{key}" for key in ("[...]", "[:, 1]", "[..., [2, 0, 0]]", ".T", ".T", ".copy()")),
    *("N = A", "N = +A", "N = -A", "N = ~A", "N = abs(A)", "N = copy.copy(A)"),
    *("N = A.reshape(-1)", "N = A.reshape(-1)", "N = xp.reshape(A, (3, -1))", "N = xp.roll(A, 1)"),
    *("N = A.sum()", "N = A.sum(0)", "N = xp.mean(A, -1)", "N = xp.sum([A, B], 0)", "N = A @ B.T"),
    *("N = xp.stack([A, B])", "N = xp.concatenate([A, B])", "N = xp.where(A, B, A)"),
    *("N = xp.minimum(A, B)", "N = xp.maximum(A, B)", "N = xp.sign(A)", "N = A > 0.31"),
    *(f"N = A {sign} B" for sign in "+-*&|"),
    *(f"A {sign}= B" for sign in "++--**&|"),
    *("A /= 2", "A **= 2", "A[0] = B", "A[1:] *= B", "A[[0, 0]] += B", "A[::-1] = A", "A[:] = B"),
    *("A[A > 0.31] = 1", "A @= np.eye(3)[::-1]", "for row in A: row *= 2"),
    *(f"N = A {sign} {constant}" for sign in "+-*&|" for constant in CONSTANTS[2:]),
    *(f"N = {constant} {sign} A" for sign in "+*" for constant in CONSTANTS),
    *(f"A {sign}= {constant}" for sign in "+*" for constant in CONSTANTS),
]
VARIABLES = {"v": (0, (3,)), "M": (3, (2, 3)), "S": (9, (3, 3)), "k": (18, ())}
MASKS = "m = v > 0; n = M < 0.2; b = k > 0"
REFUSED_ON_PURPOSE = ("bit by bit", "to a whole number", "@ takes vectors and")


def failure(statement, library, variables):
    """Runs the statement, and gives what it raises."""
    try:
        exec(statement, {"xp": library, "np": np, "copy": copy}, variables)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        return error
    return None


def drawn_statement(rng, variables, new):
    """It has no real number as a condition, which NumPy refuses and tracing allows."""
    statement = rng.choice(STATEMENTS)
    names = [*variables, *[*variables][-3:] * 3]
    if set(statement) & set("&|~"):
        names = [name for name in names if variables[name].dtype.kind != "f"] or ["np.True_"]
    statement = statement.replace("A", rng.choice(names)).replace("B", rng.choice(names))
    return statement.replace("N =", f"{new} =")


@pytest.mark.parametrize("seed", [0, 59])
def test_random_programs_mean_what_they_mean_in_numpy(seed):
    rng = random.Random(seed)
    outcomes = Counter()
    for _ in range(100):
        graph = Graph()
        y = np.array([rng.uniform(-1, 1) for _ in range(19)])
        nodes = {name: graph.variable("y", *place) for name, place in VARIABLES.items()}
        plain = {name: np.array(y[graph.nodes[k].positions])[()] for name, k in nodes.items()}
        traced = {name: xp.Traced(graph, node) for name, node in nodes.items()}
        program = []
        for step in range(25):
            program.append(drawn_statement(rng, plain, f"x{step}") if step else MASKS)
            ours = failure(program[-1], xp, traced)
            if any(text in str(ours) for text in REFUSED_ON_PURPOSE):
                continue
            theirs = failure(program[-1], np, plain)
            assert (ours is None) == (theirs is None), (program, ours, theirs)
            outcomes["refused" if ours else "ran"] += 1
        roots = [xp.node_of(graph, each) for each in traced.values() if each.size]
        found = generate(graph, roots, "y", "numpy")(y)
        wanted = np.concatenate([np.ravel(plain[name]) for name in traced], dtype=float)
        np.testing.assert_allclose(found, wanted, 1e-11, 1e-11, err_msg="\n".join(program))
        for name, each in traced.items():
            assert each.shape == plain[name].shape, program
            assert each.dtype.kind == plain[name].dtype.kind, program
    assert outcomes["ran"] > 1500
    assert outcomes["refused"] > 100


def doubled_through_a_view(y, k):
    change = -k * y
    first = change[:1]
    first *= 2
    return change


def changed_argument(y, k):
    alias = y
    alias -= 1
    k *= 3
    return k * y


def copies_stay_apart(y, k):
    picked = y[[0, 1]]
    picked *= 5
    single = y[0]
    single += 1
    return -k * y + picked.sum() + single


def filled_in_a_loop(y, k):
    change = -k * y
    for i in range(1, len(y)):
        change[i] += k * y[i - 1]
    change[change > 0.5] = 0.5
    return change


@pytest.mark.parametrize(
    "rate",
    [
        doubled_through_a_view,
        changed_argument,
        copies_stay_apart,
        filled_in_a_loop,
        lambda y, k: -k * y * ((y > 0) + (y < 5)),
        lambda y, k: k * y * ((y > 0) + np.array([True, True, False])),
        lambda y, k: k * y * ((y > 0) * 1 + (y < 5)),
        lambda y, k: k * y * ((y > 0) @ (y < 5) + (y > 0).sum()),
        lambda y, k: k * y * ~((y > 0) * 1),
    ],
)
def test_a_rate_with_views_and_masks_is_the_rate_in_numpy(rate):
    np.testing.assert_allclose(rate_at(load(rate)), rate(START.copy(), 0.5), rtol=1e-14)


def test_an_argument_that_is_changed_in_place_is_the_functions_own():
    problem = load(lambda y, moved: y + moved, define={"moved": changed_argument})
    np.testing.assert_allclose(rate_at(problem), START + 1.5 * (START - 1))


def test_a_definition_that_is_a_mask_stays_one():
    masks = {"high": lambda y: y > 0, "low": lambda y: y < 1}
    problem = load(lambda high, low, k: k * (high + low) + ~high, define=masks)
    np.testing.assert_array_equal(rate_at(problem), [0.5, 1.5, 0.5])


def test_a_default_does_not_stand_in_for_a_later_definition():
    with pytest.raises(odearena.InputError, match="'gain' is used before it is defined"):
        load("-flow", define={"flow": lambda y, gain=1.0: gain * y, "gain": "2*k"})
    problem = load("-gain*y", define={"gain": lambda k, gain=4.0: gain * k})
    np.testing.assert_allclose(rate_at(problem), -2 * START)


def scaled_mask(y):
    mask = y > 0
    mask *= 0.5
    return mask


def grown(y):
    first = y[:1]
    first += y
    return first


@pytest.mark.parametrize(
    ("rate", "message"),
    [
        (lambda y: (y > 0) - (y < 0), r"NumPy has no subtract for masks; .* 1.0 \* mask"),
        (lambda y: -(y > 0), "NumPy has no negative for masks"),
        (lambda y: (y > 0) * 2 & (y > 1), "go bit by bit"),
        (scaled_mask, "NumPy cannot put float64 in place of bool"),
        (grown, r"NumPy cannot put the shape \(3,\) in place of \(1,\)"),
    ],
)
def test_what_has_no_meaning_is_refused_with_its_line(rate, message):
    with pytest.raises(odearena.InputError, match=rf"y.rate: line \d+: .*{message}"):
        load(rate)


def is_plain(value):
    return not isinstance(value, xp.Traced)


def counting():
    calls = itertools.count(1)
    return lambda y: -y * next(calls)


def drawing():
    rng = np.random.default_rng(0)
    return lambda y: -y + 1e-20 * rng.normal()


def drawing_in_a_rare_branch():
    rng = np.random.default_rng(0)
    return lambda t, y: -y + xp.where(t > 1e9, rng.normal(), 0)


def changing_a_closure():
    gain = np.ones(3)

    def rate(y):
        gain[0] *= 2
        return gain * y

    return rate


def running_out():
    gains = [2.0]
    return lambda y: gains.pop() * y


def remembering():
    first = []

    def rate(y, k):
        first.append(k * y)
        return first[0]

    return rate


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (counting, "gives another result when it is called again"),
        (drawing, "gives another result when it is called again"),
        (drawing_in_a_rare_branch, "gives another result when it is called again"),
        (changing_a_closure, "gives another result when it is called again"),
        (running_out, "fails when it is called again .*IndexError"),
        (remembering, "gives another result when it is called again"),
        (
            lambda: lambda y: "y" if is_plain(y) else y,
            "gives no numbers when it is called on plain",
        ),
        (lambda: lambda y: y * (1 + 1e-9 * is_plain(y)), "where its trace gives"),
        (lambda: lambda y: np.maximum(y, 0) if is_plain(y) else y, "where its trace"),
        (lambda: lambda y: np.minimum(y, 15) if is_plain(y) else y, "gives 15 on plain"),
        (lambda: lambda y: y[:2] if is_plain(y) else y, r"the shape \(2,\) on"),
        (lambda: lambda y: xp.sqrt(-abs(y[0])) ** 0 * y * is_plain(y), "its trace"),
    ],
)
def test_a_function_that_differs_from_its_trace_is_refused_with_its_place(make, message):
    rate = make()
    place = f"line {rate.__code__.co_firstlineno} of .*test_tracing.py"
    with pytest.raises(odearena.InputError, match=f"y.rate: the function on {place} .*{message}"):
        load(rate)


def by_type(k):
    return 2 * k if is_plain(k) else k


@pytest.mark.parametrize(
    ("place", "more"),
    [
        ("y.initial", {"states": {"y": {"shape": 3, "initial": by_type, "rate": "-y"}}}),
        (r"\[define\] d", {"define": {"d": by_type}}),
        (r"\[inputs\] u", {"inputs": {"u": by_type}}),
        (r"\[observe\] y", {"observe": {"y": by_type}}),
        ("dose.set.y", {"events": {"dose": {"at": [0.5], "set": {"y": by_type}}}}),
        ("energy", {"energy": by_type}),
    ],
)
def test_every_kind_of_function_is_checked(place, more):
    with pytest.raises(odearena.InputError, match=f"{place}: the function on line .* on plain"):
        load("-k*y", **more)


@pytest.mark.parametrize("stored", [{}, [None], np.zeros((1, 3))])
def test_a_value_that_one_function_stores_for_another_is_refused(stored):
    def rate(y, k):
        stored[0] = k * y
        return -stored[0]

    with pytest.raises(odearena.InputError, match=r"\[observe\] y: .* make that a definition"):
        load(rate, observe={"y": lambda: stored[0][0]})


WIDE = np.random.default_rng(0).normal(size=(3, 500))
GAINS = np.array([0.1, 0.2, 0.3], np.float32)


@pytest.mark.parametrize(
    "rate",
    [
        lambda y: xp.where(y > 1e4, xp.sqrt(y - 1e4), -y),
        lambda y: xp.log(0.01 - (y - START) ** 2),  # undefined at all the points
        lambda y: xp.exp(y**3) - xp.exp(y**3 / 2),  # which overflows at one
        lambda y, zero: y * (zero * xp.log(y + 0.5) < 1),
        lambda y: ((y @ WIDE)[:, None] * WIDE.T).T.sum(1) - (WIDE * (y @ WIDE)).sum(1) + 0 * y,
        lambda y: y + 1e9 * ((y[:, None] * WIDE).T.sum(0) - y * WIDE.sum(1)) * 1e-9,
        lambda y: (y > 0) * GAINS * 0.3 / 7,
        lambda y, t, k: y * ~(t > 1) * k.sum() * k.reshape(1).T,
        lambda y: y * xp.sin(y > 0),
    ],
)
def test_a_right_function_passes_the_check(rate):
    given = {"y": START, "t": np.float64(0.25), "k": np.float64(0.5), "zero": 0.0}
    with np.errstate(invalid="ignore"):
        wanted = rate(*map(given.get, rate.__code__.co_varnames))
    np.testing.assert_allclose(rate_at(load(rate)), wanted, rtol=1e-6, atol=1e-9)


def test_a_real_number_still_serves_as_a_condition():
    problem = load(lambda y, flag, zero: y * (flag & (y > 0)) + ~zero)
    np.testing.assert_allclose(rate_at(problem), [1.7, 1, 2.3])
