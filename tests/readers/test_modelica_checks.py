"""A Modelica model's assertions, and the limits on its size."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import command, rows_of

import odearena
from odearena.readers.modelica import deep_json
from odearena.reference.at_guess import solve_at_guess

FUNCTIONS = """
function above input Real a; input Real least; output Real b;
  algorithm assert(a > least, "too low: " + String(a)); b := a; end above;
function guarded input Real a; output Real b;
  algorithm b := a; if a > 1 then assert(a > 0.5, "never"); end if; end guarded;
function checks input Real a; algorithm assert(a > 0, "negative"); end checks;\
 function limited input Real a(min = 1); output Real b; algorithm b := a; end limited;\
 type Mass = Real(unit = "kg");
"""
HALVED = math.log(2)  # the time at which y = 2 exp(-t) is 1


def problem(folder, equations="", declared="", rate="-k*y", keys="", y="start = 2"):
    """The equations are on line 9. The readings are those of k = 2."""
    (folder / "m.mo").write_text(
        f"{FUNCTIONS}model M parameter Real k = 1; Real y({y}); {declared}\n"
        f"equation der(y) = {rate};\n{equations}\nend M;"
    )
    rows = (f"{t},{2 * math.exp(-2 * t)}" for t in (0, 0.5, 2))
    (folder / "d.csv").write_text("\n".join(["t,y", *rows]))
    (folder / "p.toml").write_text(
        f'[model]\nmodelica = "m.mo"\nname = "M"\n{keys}\n[parameters]\nk = {{ guess = 1 }}\n'
        '[data]\nfile = "d.csv"\ntime = "t"\n[observe]\ny = "y"'
    )
    return folder / "p.toml"


@pytest.mark.parametrize(
    ("parts", "named", "when"),
    [
        ({"equations": 'assert(y > 1, "low");'}, 'line 9: the assertion "low"', HALVED),
        ({"equations": 'assert(abs(y - 1) > 1e-6, "brief");'}, "brief", HALVED),
        ({"equations": 'assert(time < 1.2 or time > 1.2001, "window");'}, "window", 1.2),
        ({"equations": 'assert(time < 2, "at the end");'}, "at the end", 2),
        ({"equations": 'assert(y < 2, "a tie");'}, "a tie", 0),
        ({"equations": 'assert(k > 5, "k");', "rate": "y^2"}, '"k"', 0),
        ({"equations": 'initial equation assert(y > 3, "first");'}, "first", 0),
        ({"equations": 'algorithm assert(not y <= 1, "run");'}, "run", HALVED),
        ({"rate": "-k*above(y, 1)"}, 'line 3: the assertion "too low: ..."', HALVED),
        ({"declared": "parameter Real c = above(k, 3);"}, "too low", 0),
        ({"y": "start = 2, min = 1"}, 'line 7: the assertion "y keeps to its min"', HALVED),
        ({"rate": "-k*limited(y)"}, 'line 6: the assertion "a keeps to its min"', HALVED),
        ({"declared": "Real v[2](each max = -1) = {-3, -y};"}, "v[2] keeps to its max", HALVED),
        ({"equations": 'if y < 1 then terminate("done"); end if;'}, "terminate()", HALVED),
        (
            {
                "equations": """if time < 1 then assert(y > 1e-1, "early"); // then
                elseif y >= 5 then else for i in 1:2 loop
                  if time > 0.75*i then assert(message = "late", condition = i <> 2); end if;
                end for; end if;"""
            },
            'line 9: the assertion "late"',
            1.5,
        ),
    ],
)
def test_an_assertion_that_fails_is_an_error(tmp_path, parts, named, when):
    with pytest.raises(odearena.InputError, match=f"at the guess, .*{re.escape(named)}") as caught:
        odearena.load(problem(tmp_path, **parts))
    assert float(str(caught.value).rpartition("t = ")[2]) == pytest.approx(when, abs=1e-5)


def test_assertions_that_hold_change_nothing(tmp_path):
    declared = 'parameter Integer n = 3; parameter String s = "a"; Real z(min = 0) = y/3*3 - y;'
    declared += "parameter Real rest(min = 0) = 1 - 0.9 - 0.1; parameter Mass spare;"
    equations = """
        assert(y > 0 and y <= 2 and time <= 2 and k > 0, "range");
        assert(mod(n, 2) == 1 and s <> "b", "constants");
        assert((if time < 0.5 then above(y, 1) else guarded(y)) > 0, "not reached");
        assert(y > 1, "only a warning", AssertionLevel.warning);
        if time < 0.5 then assert(y > 1, "early"); end if;
        if n > 5 then assert(false, "another model"); end if;
        initial equation assert(y > 1, "first");
    """
    plain = odearena.load(problem(tmp_path))
    checked = odearena.load(problem(tmp_path, equations, declared))
    assert checked.digest() == plain.digest()
    (note,) = checked.notes
    assert "level warning" in note


@pytest.mark.parametrize("rate", ["-1000*k*y", "-4*k*sqrt(max(y, 0))", "30*k*(3 - y)"])
def test_a_limit_that_is_reached_within_the_solvers_error_holds(tmp_path, rate):
    path = problem(tmp_path, 'assert(y >= 0 and not y >= 3, "range");', rate=rate)
    assert len(odearena.load(path).model.assertions) == 1


def test_an_assertion_that_fails_only_at_the_estimate_fails_the_fit(tmp_path):
    path = problem(tmp_path, 'assert(y > 0.1, "low");')
    fitted = odearena.fit(path)
    assert fitted.status == "failed"
    assert re.match(
        f'at the estimate, .*"low" fails at t = {math.log(20) / 2:.3f}'[:-1], fitted.reason
    )
    command("run", path, "-b", "scipy-fd", "--measure", "fit", "--out", tmp_path / "out")
    (row,) = rows_of(tmp_path / "out").itertuples()
    assert row.status == "unscored"
    assert "at the optimum" in row.reason


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"equations": "checks(y);"}, "line 9: a call of checks without a result"),
        ({"equations": 'when time > 1 then assert(y > 1, "w"); end when;'}, "line 9: a when-"),
        ({"declared": "parameter Real c;", "rate": "-k*y + c"}, "line 7: c has no value"),
        ({"declared": "parameter Mass c;", "rate": "-k*y + c"}, "line 7: c has no value"),
        (
            {
                "declared": "Real x[3];",
                "equations": "for i in 1:3 loop der(x[i]) = sum(x[j]*x[i] for j in 1:3); end for;",
            },
            "line 9: Rumoca failed in itself",
        ),
        ({"declared": "Real x[20000];", "equations": "der(x) = -x;"}, "line 9: .* 10,000 states"),
        ({"rate": "-k*sum(fill(y, 100, 100)^1000)"}, "line 8: .* operations"),
        ({"rate": "-k*y*sum(1:1e9)", "keys": "memory = 0.2"}, r"line 8: .* \[model\] memory"),
        (
            {
                "declared": "function f input Real a; output Real b; algorithm b := a; "
                "for i in 1:1000*1000*1000 loop b := b + a; end for; end f;",
                "rate": "-k*f(y)",
                "keys": "timeout = 0.2",
            },
            r"stopped at its limit .* \[model\] timeout",
        ),
    ],
)
def test_what_cannot_be_checked_or_is_too_large_is_refused(tmp_path, parts, message):
    with pytest.raises(odearena.InputError, match=message):
        odearena.load(problem(tmp_path, **parts))


@pytest.mark.parametrize(
    "factor",
    [
        "sum([1, 1; 0, 1]^1000000007)/1000000009",
        f"({' + '.join(map(str, range(1, 801)))})/{400 * 801}",
    ],
    ids=["a high power", "a long sum"],
)
def test_what_is_long_and_cheap_is_read(tmp_path, factor):
    found = solve_at_guess(odearena.load(problem(tmp_path, rate=f"-k*y*{factor}")))
    assert found.outputs.value == pytest.approx([2 * math.exp(-t) for t in (0, 0.5, 2)])


def test_json_is_read_at_any_depth():
    core = {"a": [1, -2.5e-3, None, True, {}, []], 'q"\\': "[{,:}] é"}
    found = deep_json.loads('{"k":[' * 50_000 + json.dumps(core) + "]}" * 50_000)
    for _ in range(50_000):
        (found,) = found["k"]
    assert found == core


@pytest.mark.skipif(os.name != "posix", reason="it sends SIGINT")
def test_ctrl_c_ends_the_compiler(tmp_path):
    declared = (
        "function f input Real a; output Real b; algorithm b := a; "
        "for i in 1:1000000000 loop b := b + a; end for; end f;"
    )
    path = problem(tmp_path, declared=declared, rate="-k*f(y)", keys="timeout = 600")
    words = [sys.executable, "-m", "odearena", "check", path]
    with psutil.Popen(words, stderr=subprocess.PIPE, text=True) as checking:
        while not any(each.cpu_times().user > 0.7 for each in checking.children()):
            assert checking.poll() is None
            time.sleep(0.05)
        started = checking.children(recursive=True)
        checking.send_signal(signal.SIGINT)
        assert "interrupted" in checking.communicate()[1]
    assert checking.returncode == 130
    assert not any(each.is_running() for each in started)
