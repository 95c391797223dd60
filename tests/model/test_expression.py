"""The parser, the generated code and the symbolic derivatives, against Python and SymPy."""

import math
import re

import jax
import numpy as np
import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st

from odearena.model.codegen import generate
from odearena.model.derivative import derivatives
from odearena.model.graph import Graph
from odearena.readers.expression import ExpressionError, parse

POINT = np.array([0.3, 1.7])


def parsed(text, names=("a", "b")):
    graph = Graph()
    return graph, parse(text, graph, {n: graph.variable("p", k) for k, n in enumerate(names)})


def value_and_gradient(text, framework, point=POINT):
    graph, node = parsed(text)
    function = generate(graph, [node], "p", framework)
    if framework == "jax":
        return jax.value_and_grad(lambda p: function(p)[0])(point)
    if framework == "torch":
        leaf = torch.tensor(point, requires_grad=True)
        value = function(leaf)[0]
        return value.item(), torch.autograd.grad(value + 0 * leaf.sum(), leaf)[0].numpy()
    (found,) = derivatives(graph, [node], [graph.variable("p", k) for k in range(2)])
    slopes = [found.get(k, graph.constant(0)) for k in range(2)]
    return function(point)[0], generate(graph, slopes, "p", "numpy")(point)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-2^2", -4),
        ("(-2)^2", 4),
        ("2^3^2", 512),
        ("2**-1", 0.5),
        ("8/4/2", 1),
        ("1 - 2 - 3", -4),
        ("1 + 2*3^2", 19),
        (".5e1 + 1.", 6),
        ("cos(pi)", -1),
        ("max(1, 5, 3) + min(4, 2)", 7),
        ("where(1 < 2 <= 2, 3, 4)", 3),
        ("where(3 > 2 > 2, 3, 4)", 4),
        ("where(0 != 0, 1/0, 4)", 4),
    ],
)
def test_precedence_and_constants(text, expected):
    graph, node = parsed(text)
    assert graph.value(node) == expected


@pytest.mark.parametrize("name", ["I", "E", "S", "N", "beta", "lambda", "pi", "t", "exp", "θ"])
def test_a_users_name_wins(name):
    graph, node = parsed(f"2*{name} + exp(0)", [name])
    assert generate(graph, [node], "p", "numpy")(np.array([5.0])) == [11]


FORMULAS = [
    *(f"{f}(a*b)" for f in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")),
    *("exp(a)*log(b)", "log10(a + b)", "sqrt(a/b)", "abs(a - b)*sign(b - 1)", "atan2(a, -b)"),
    *("atan2(2, a)", "a**b", "2**a", "a**-2 - b**2.5", "min(a, b) + max(a, 0.1)", "-a/(1 + b)"),
]


@pytest.mark.parametrize("framework", ["numpy", "jax", "torch"])
@pytest.mark.parametrize("text", FORMULAS)
def test_values_and_derivatives_match_sympy(text, framework):
    a, b = sympy.symbols("a b", real=True)
    names = {"a": a, "b": b, "log10": lambda x: sympy.log(x, 10), "min": sympy.Min}
    formula = sympy.sympify(text, names | {"max": sympy.Max})
    at = {a: POINT[0], b: POINT[1]}
    value, gradient = value_and_gradient(text, framework)
    assert value == pytest.approx(float(formula.subs(at)), rel=1e-13)
    assert np.asarray(gradient) == pytest.approx([float(formula.diff(x).subs(at)) for x in at])


@pytest.mark.parametrize("framework", ["numpy", "jax", "torch"])
@pytest.mark.parametrize(
    ("text", "value", "gradient"),
    [
        ("where(a > 1, sqrt(a - 1), a*b)", 0.51, [1.7, 0.3]),
        ("where(a < 1, b, log(a - 1) + 1/(b - 1.7))", 1.7, [0, 1]),
        ("where(a > 1, sqrt(-b), 0) + where(b < 1, sqrt(-b), a)", 0.3, [1, 0]),
        ("where(a < 1, where(b < 1, asin(b), b^2), exp(1000*b))", 2.89, [0, 3.4]),
        ("where(a < 1, 0.1, 0.2)*b", 0.17, [0, 0.1]),
        ("b*sqrt(2*b*max(a - 1, 0)) + a", 0.3, [1, 0]),
        ("max(0, a - 1)^0.5 + (b - min(b, 2))^a + b", 1.7, [0, 1]),
        ("sqrt(max(a + 3.7, 0)) + max(a - 1, 0)^(b - 1.7 + 2)", 2, [0.25, 0]),
    ],
)
def test_the_branch_not_taken_spoils_nothing(text, value, gradient, framework):
    found = value_and_gradient(text, framework)
    assert [found[0], *found[1]] == pytest.approx([value, *gradient], rel=1e-14)


def test_a_hill_term_has_a_derivative_at_zero():
    assert list(value_and_gradient("a^b", "numpy", np.array([0.0, 2.0]))[1]) == [0, 0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sqrt(-a)", math.nan),
        ("(-a)^b", math.nan),
        ("b/(a - 0.3)", math.inf),
        ("exp(1e4*a)", math.inf),
    ],
)
def test_a_domain_error_is_a_number_that_a_solver_can_reject(text, expected):
    graph, node = parsed(text)
    np.testing.assert_equal(generate(graph, [node], "p", "numpy")(POINT), [expected])


arithmetic = st.recursive(
    st.sampled_from(["a", "b", "0", "1", "2", "0.5"]),
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from("+-*"), inner)
        | st.builds(str.format, st.sampled_from(["({})", "-{}", "sin({})", "({})**2"]), inner)
    ),
    max_leaves=12,
)


@given(arithmetic)
def test_it_reads_arithmetic_as_python_does(text):
    expected = eval(text, {"a": 0.3, "b": 1.7, "sin": math.sin})
    assert value_and_gradient(text, "numpy")[0] == pytest.approx(expected, rel=1e-9, abs=1e-12)


@given(st.text("ab12.e+-*/^(),<= sinwhr_'[", max_size=20))
def test_any_text_is_parsed_or_refused_with_a_reason(text):
    try:
        graph, node = parsed(text)
    except ExpressionError as error:
        assert str(error)
    else:
        assert graph.depends_on([node]) <= {"p", "t"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('__import__("os")', "unknown function '__import__'"),
        ("a.real", "unknown name 'a.real' at character 1"),
        ("sinn(a)", "did you mean 'sin'"),
        ("a + B", "unknown name 'B' at character 5; did you mean 'b'"),
        ("a(b + 1)", "to multiply, write a*(...)"),
        ("2a", "expected an operator"),
        ("(a", "it ends where ')' should follow"),
        ("atan2(a)", "takes 2 arguments, not 1"),
        ("a < b", "only be the first argument of where"),
        ("where(a, 1, 2)", "expected a comparison"),
        ("a + 9^9^9", "comes to inf"),
        ("(" * 500 + "a" + ")" * 500, "nested more than"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(text, message):
    with pytest.raises(ExpressionError, match=re.escape(message)):
        parsed(text)


def test_a_very_long_sum_needs_no_recursion():
    value, gradient = value_and_gradient(" + ".join(["a*b"] * 5000), "numpy")
    assert [value, *gradient] == pytest.approx([2550, 8500, 1500])
