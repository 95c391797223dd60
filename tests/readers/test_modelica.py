"""Modelica models, through the real Rumoca."""

import re

import numpy as np
import pytest
from support import ROOT, SOLVERS, case, gradient_error, objective

from odearena.base.errors import InputError
from odearena.catalog.problems import load_problem
from odearena.reference.at_guess import solve_at_guess

PVTOL = str(ROOT / "examples" / "pvtol-modelica.toml")
TOML = """
[model]
modelica = "m.mo"
name = "{name}"
[parameters]
{parameters}
[data]
file = "data.csv"
time = "t"
[observe]
y = "{observe}"
"""
T = np.array([0.0, 1, 2])


@pytest.fixture
def modelica(make_problem, tmp_path):
    def load(body, parameters="k = { guess = 0.7 }", observe="x", name="M", above=""):
        (tmp_path / "m.mo").write_text(f"{above}model M\n parameter Real k = 1;\n{body}\nend M;")
        toml = TOML.format(name=name, parameters=parameters, observe=observe)
        return make_problem(toml, "t,y\n0,0\n1,0\n2,0\n")

    return load


def test_pvtol_gives_the_built_ins_loss_and_gradient():
    ours, theirs = (solve_at_guess(load_problem(each)) for each in (PVTOL, "pvtol"))
    assert theirs.loss.error(ours.loss.value) < 1e-9
    assert theirs.gradient.error(ours.gradient.value) < 1e-9


@pytest.mark.parametrize("backend", SOLVERS)
def test_pvtol_runs_on_the_core_backends(backend):
    problem, expected = load_problem(PVTOL), case("core", "pvtol")[1]
    _, gradient = objective(problem, backend).loss_and_gradient(problem.guess)
    assert gradient_error(problem, gradient, expected["gradient"]) < 1e-6


CIRCUIT = """
connector Pin Real v; flow Real i; end Pin;
model Resistor parameter Real R = 2; Pin p; equation p.v = R*p.i; end Resistor;
model Capacitor Pin p; Real v(start = 1); equation v = p.v; 2*der(v) = p.i; end Capacitor;
"""
FUNCTION = """
function f input Real a; input Real n = 2; output Real b; protected Real d[2];
algorithm for i in 1:2 loop d[i] := i*a; end for; if a > 0 then b := d[2]/n; else b := 0; end if;
end f;
"""


@pytest.mark.parametrize(
    ("body", "options", "exact"),
    [
        ("parameter Real r = 2*k; Real x(start = k); equation der(x) = -r*x;", {}, "k*exp(-2*k*t)"),
        (
            "Real x(start = 1); Real a; output Real e = 3*a; equation der(x) + a = 0; a/k = x;",
            {"observe": "e"},
            "3*k*exp(-k*t)",
        ),
        (
            "final parameter Real r = 2*k; Real x(start = 1); equation der(x) = -r*x;",
            {},
            "exp(-2*k*t)",
        ),
        (
            "parameter Real r = k annotation(Evaluate = true); Real x; equation der(x) = r;",
            {},
            "k*t",
        ),
        ("Real x; equation der(x) = if k > 0.8 then 1 else k;", {}, "k*t"),
        ("Real x, a(start = 2); equation a = x; der(x) = -k*x;", {}, "2*exp(-k*t)"),
        (
            "Real x(start = 1, fixed = true), r, f; equation r = 2*x - time; f = der(r); f = -k*x;",
            {"observe": "x"},
            "1/k + (1 - 1/k)*exp(-k*t/2)",
        ),
        (
            "Real x(start = 1), v, r, f; equation r = x - 5; f = 2*k*der(r); der(x) = v;"
            "der(v) = -f - k^2*x; initial equation x = 1; v = 0;",
            {},
            "(1 + k*t)*exp(-k*t)",
        ),
        ("Real x; initial equation 2*x = k; equation der(x) = -x;", {}, "k/2*exp(-t)"),
        (
            "Real x; initial equation der(x) = 0; equation der(x) = k + time - x;",
            {},
            "k + t - 1 + exp(-t)",
        ),
        ("Real x; equation der(x) = if time > 0.5 then k else 0;", {}, "k*maximum(t - 0.5, 0)"),
        (
            "Real x(start = 1); equation der(x) = noEvent(if x > 0 then -k*x else 0);",
            {},
            "exp(-k*t)",
        ),
        (
            "Real x[2](start = {1, 0}); equation der(x) = [0, k; -k, 0]*x;",
            {"observe": "x[2]"},
            "-sin(k*t)",
        ),
        (
            "Real x[40](each start = 1);"
            "equation for i in 1:40 loop der(x[i]) = -k*x[i]/i; end for;",
            {"observe": "x[20]"},
            "exp(-k*t/20)",
        ),
        (
            "Resistor r(R = k); Capacitor c; equation connect(r.p, c.p);",
            {"above": CIRCUIT, "observe": "r.p.i"},
            "exp(-t/(2*k))/k",
        ),
        (
            "Resistor r; Capacitor c; equation connect(r.p, c.p);",
            {"above": CIRCUIT, "observe": "c.v", "parameters": '"r.R" = { guess = 0.7 }'},
            "exp(-t/(2*k))",
        ),
        ("Real x(start = 1); equation der(x) = -k*f(x);", {"above": FUNCTION}, "exp(-k*t)"),
        (
            "Real x(start = 1); Real a; equation der(x) = a; algorithm a := k*x; a := -a;",
            {},
            "exp(-k*t)",
        ),
        (
            "input Real u; Real x; equation der(x) = k*u;",
            {"parameters": 'k = { guess = 0.7 }\n[inputs]\nu = "2*t"\n[states.x]\ninitial = 3'},
            "3 + k*t**2",
        ),
    ],
)
def test_closed_forms(modelica, body, options, exact):
    def y(k):
        return eval(exact, {"t": T, "k": k, **vars(np)})

    found = solve_at_guess(modelica(body, **options))
    assert found.outputs.value == pytest.approx(y(0.7), abs=1e-10)
    slope = np.mean(y(0.7 + 1e-30j) ** 2).imag / 1e-30
    assert found.gradient.value == pytest.approx([slope], rel=1e-8)


DECAY = "Real x(start = 1); equation der(x) = -k*x;"


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (DECAY + "\nwhen x < 0.5 then reinit(x, 1); end when;", {}, "m.mo, line 4: a when-clause"),
        (
            "Real x; equation der(x) = if x > 1 then 0 else k;",
            {},
            "line 3: a comparison on the state is a state event",
        ),
        (
            "Real x, a, b; equation der(x) = a; a + b = k; a - b*b = x;",
            {},
            "algebraic loop is not supported: a, b",
        ),
        ("Real x, a; equation der(x) = a; a + sin(a) = k;", {}, "not linear in a"),
        ("Real x, z, f; equation der(x) = f; der(z) = k - f; x = z;", {}, "algebraic loop"),
        (
            "input Real u; Real x, z; equation x = u; der(z) = k*der(x);",
            {"parameters": 'k = { guess = 1 }\n[inputs]\nu = "t"'},
            "higher index",
        ),
        (f"parameter Real a(fixed = false); {DECAY} initial equation a = k;", {}, "fixed = false"),
        ("Real x; equation der(x) = k*delay(x, 1.0);", {}, "delay() is not supported"),
        ("Real x; equation der(x) = kk;", {}, "m.mo, line 3: unknown name 'kk'; did you mean 'k'?"),
        ("Real x equation der(x) = k;", {}, "m.mo, line 3: unexpected"),
        ("input Real u; Real x; equation der(x) = k*u;", {}, "the input 'u' of"),
        (DECAY, {"name": "Mm"}, "[model] name: "),
        (DECAY, {"parameters": "kk = { guess = 1 }"}, "has no such parameter; did you mean 'k'?"),
        (DECAY, {"parameters": "x = { guess = 1 }"}, "it is a variable"),
        (DECAY, {"observe": "xx"}, "did you mean 'x'?"),
        (
            "parameter Integer n = 2; Real x[n]; equation der(x) = fill(k, n);",
            {"parameters": "k = { guess = 1 }\nn = 3"},
            "decides the shape of the model",
        ),
    ],
)
def test_what_cannot_be_taken_is_named(modelica, body, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        modelica(body, **options)


def test_an_old_copy_beside_the_model_does_no_harm(modelica, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.mo").write_text("model M Real z; equation der(z) = 1; end M;")
    assert modelica(DECAY).model.states == ("x",)
