"""Modelica's operators, ranges and array rules, against NumPy and the specification's examples."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from odearena.base.errors import InputError
from odearena.catalog.problems import load_problem

FUNCTIONS = """
function square input Real a; output Real y; algorithm y := a*a; end square;
function minus input Real a; input Real b = 2; output Real y; algorithm y := a - 2*b; end minus;
function total input Real w[:]; output Real y; algorithm y := sum(w); end total;
function hidden input Real i; output Real y; algorithm y := 0;
  for i in 1:3 loop y := y + i; end for; y := y*i; end hidden;
function triangle input Real a; output Real y; algorithm y := 0;
  for i in 1:3, j in 1:i loop y := 2*y + j*a; end for; end triangle;
function halves input Real a; output Real y; algorithm y := 0;
  for r in 0.5:0.5:2 loop y := y + r*a; end for; end halves;
function table input Real a; output Real y[3, 2];
  algorithm y := {a*(i + 10*j) for i in 1:2, j in 1:3}; end table;
function terms input Real w[2]; output Real y[2]; algorithm y := sum(i*w for i in 1:3); end terms;
"""
TOML = '[model]\nmodelica = "m.mo"\nname = "M"\n[parameters]\nk = { guess = 1 }\n'
TOML += '[data]\nfile = "d.csv"\ntime = "t"\n[observe]\ny = "x"'
x, v, w = 1.5, np.array([1.5, -2, 0.5]), np.array([0.25, 3])
A, B = np.array([[1.5, 2, -1], [0.5, -3, 4]]), np.array([[1.5, -1], [2, 0.5]])


def value_of(folder, text, shape):
    """The expression is a variable of that shape, and the rate of a state of that shape."""
    size = f"[{', '.join(map(str, shape))}]" if shape else ""
    (folder / "m.mo").write_text(
        f"{FUNCTIONS}model M parameter Real k = 1; Real x(start = 1.5); Real e{size}, s{size};\n"
        "Real v[3] = {x, -2, 0.5}, w[2] = {0.25, 2*x};"
        "Real A[2, 3] = [x, 2, -1; 0.5, -3, 4], B[2, 2] = [x, -1; 2, 0.5];\n"
        f"equation der(x) = k; der(s) = e;\ne = {text};\nend M;"
    )
    (folder / "d.csv").write_text("t,y\n0,0\n1,0\n")
    (folder / "m.toml").write_text(TOML)
    model = load_problem(str(folder / "m.toml")).model
    functions, p = model.functions("numpy"), np.ones(1)
    rates = functions.rate(0.0, functions.initial(0.0, np.zeros(0), p), np.zeros(0), p)
    return np.reshape(
        [r for name, r in zip(model.states, rates, strict=True) if name != "x"], shape
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(0.5:2.5)*x", np.array([0.5, 1.5, 2.5]) * x),
        ("(2.7:6.8)*x", (2.7 + np.arange(5)) * x),
        ("(1.0:1.5:5.5)*x", np.array([1, 2.5, 4, 5.5]) * x),
        ("(1:-0.25:0.4)*x", np.array([1, 0.75, 0.5]) * x),
        ("sum(0:0.1:0.3)*x", 0.6 * x),
        ("(1:3:9)*x", np.array([1, 4, 7]) * x),
        ("sum(3:1) + product(3:1) + x", 1 + x),
        ("-x^2 + 1/2 - 8/4/2", -(x**2) + 0.5 - 1),
        ("B^2", B @ B),
        ("B^0*w", w),
        ("B.^2", B**2),
        ("2 .^ w", 2**w),
        ("1 ./ w .- 1", 1 / w - 1),
        ("w*A*v", w @ A @ v),
        ("[w, w; 1, 2]", [[w[0], w[0]], [w[1], w[1]], [1, 2]]),
        ("[A, w]", np.column_stack([A, w])),
        ("A[{2, 1}, end:-1:2]", A[np.ix_([1, 0], [2, 1])]),
        ("A[2]", A[1]),
        ("cat(2, A, B)", np.hstack([A, B])),
        ("cross(v, A[2, :])", np.cross(v, A[1])),
        ("outerProduct(w, v)", np.outer(w, v)),
        ("diagonal(w) + identity(2) + fill(x, 2, 2)", np.diag(w) + np.eye(2) + x),
        ("linspace(x, 3, 4)", np.linspace(x, 3, 4)),
        ("max(A) + min(v) + max(x, 2) + size(A, 2)", 4 - 2 + 2 + 3),
        ("sum(i*j*x for i in 1:2, j in 1:3)", 18 * x),
        ("sum({i*w for i in 1:2})", 3 * w.sum()),
        (
            "{{i + 10*j*x for i in 1:2} for j in 1:3}",
            [[i + 10 * j * x for i in (1, 2)] for j in (1, 2, 3)],
        ),
        ("square(A)", A**2),
        ("minus(w, x)", w - 2 * x),
        ("minus(b = w, a = 1)", 1 - 2 * w),
        ("total(A)", A.sum(axis=1)),
        ("atan2(w, B[1])", np.arctan2(w, B[0])),
        ("hidden(x)", 6 * x),
        ("triangle(x)", x * (32 + 16 + 2 * 8 + 4 + 2 * 2 + 3)),
        ("homotopy(x, 7) + homotopy(simplified = 7, actual = x)", 2 * x),
        ("noEvent(if x > 1 and not x >= 2 or x < 0 then w else -w)", w),
        ("der(x*x*k + sin(time))", 2 * x + 1),
    ],
)
def test_the_value_is_that_of_the_specification(tmp_path, text, expected):
    assert value_of(tmp_path, text, np.shape(expected)) == pytest.approx(np.array(expected))


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("{i*j*x for i in 1:2, j in 1:3}", (3, 2)),
        ("sum({i*j*x for i in 1:2, j in 1:3}*{1, 2})", ()),
        ("table(x)", (3, 2)),
        ("terms(w)", (2,)),
        ("sum(i*w for i in 1:2)", (2,)),
        ("halves(x)", ()),
        ("der(der(x) + x)", ()),
        ("A + v", (2, 3)),
        ("A*w", (2,)),
        ("w^2", (2,)),
        ("1/w", (2,)),
        ("sum(0:0:1)*x", ()),
        ("sum(0:k)*x", ()),
        ("v[1.5]", ()),
        ("minus(v, w)", (3,)),
    ],
)
def test_anything_else_is_refused(tmp_path, text, shape):
    with pytest.raises(InputError, match=r"m\.mo, line 17: "):
        value_of(tmp_path, text, shape)


LEAVES = {(): ("x", x), (2,): ("w", w), (3,): ("v", v), (2, 3): ("A", A), (2, 2): ("B", B)}


@st.composite
def expressions(draw, shape, depth):
    """Modelica's text, and NumPy's value."""

    def inner(own):
        return draw(expressions(own, depth - 1))

    if depth <= 0 and shape in LEAVES:
        return LEAVES[shape]
    kinds = ["each", "scale", "call", "product", "index", *["join"] * bool(shape)]
    kind = draw(st.sampled_from(kinds)) if depth > 0 else "join"
    if kind == "each":
        (a, p), (b, q) = inner(shape), inner(shape)
        sign, op = draw(st.sampled_from([("+", np.add), ("-", np.subtract), (".*", np.multiply)]))
        return f"({a} {sign} {b})", op(p, q)
    if kind == "scale":
        (a, p), (b, q) = inner(shape), inner(())
        return f"({b}*{a}/4)", q * p / 4
    if kind == "call":
        (a, p), (name, op) = (
            inner(shape),
            draw(st.sampled_from([("sin", np.sin), ("square", np.square)])),
        )
        return f"{name}({a})", op(p)
    if kind == "product":
        left = draw(st.integers(len(shape) // 2, min(len(shape), 1)))
        size = draw(st.sampled_from([2, 3]))
        (a, p), (b, q) = inner((*shape[:left], size)), inner((size, *shape[left:]))
        return f"({a}*{b})", p @ q
    if kind == "index":
        picks = [
            draw(st.lists(st.integers(0, n - 1), min_size=m, max_size=m))
            for n, m in zip((2, 3), shape, strict=False)
        ]
        texts = ["{" + ", ".join(str(k + 1) for k in each) + "}" for each in picks]
        value = A[np.ix_(*picks, *[[-1]] * (2 - len(picks)))].reshape(shape)
        return f"A[{', '.join([*texts, 'end', 'end'][:2])}]", value
    if len(shape) == 2 and depth > 0 and draw(st.booleans()):
        a, p = inner(shape[::-1])
        return f"transpose({a})", p.T
    parts = [inner(shape[1:]) for _ in range(shape[0])]
    return "{" + ", ".join(a for a, _ in parts) + "}", np.array([p for _, p in parts])


@settings(max_examples=40)
@given(st.sampled_from([*LEAVES, (3, 2)]).flatmap(lambda shape: expressions(shape, 2)))
def test_array_expressions_agree_with_numpy(tmp_path_factory, drawn):
    text, expected = drawn
    folder = tmp_path_factory.getbasetemp() / "modelica"
    folder.mkdir(exist_ok=True)
    assert value_of(folder, text, np.shape(expected)) == pytest.approx(np.array(expected))
