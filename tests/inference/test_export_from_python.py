"""`odearena.export`. The tests of the command, which calls it, cover the programs themselves."""

import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import DECAY_DATA, one_state

import odearena
from odearena.options.export import ExportOptions

SCRIPT = """
from scipy.integrate import solve_ivp

solve_ivp(lambda t, y: -0.5 * y, (0, 2), [2.0], t_eval=[0, 1, 2], rtol=1e-6, atol=1e-8)
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_dict_with_a_function_is_exported_with_its_data():
    definition = {
        "parameters": {"k": {"guess": 1.0}},
        "states": {"y": {"initial": 2, "rate": lambda y, k: -k * y}},
        "data": {"time": "t"},
        "observe": {"y": "y"},
    }
    t = np.linspace(0, 2, 1000) ** 2
    data = {"t": t, "y": 2 * np.exp(-t / 2)}
    files = odearena.export(definition, "scipy-fd", data=data, tol=1e-9)
    assert files == (Path("fit.py"), Path("fit.data.npz"))
    loss = runpy.run_path("fit.py")["objective"](np.array([1.0]))
    assert loss == pytest.approx(np.mean((2 * np.exp(-t) - data["y"]) ** 2), rel=1e-6)
    with pytest.raises(odearena.InputError, match="exists; name another file"):
        odearena.export(definition, "scipy-fd", data=data)


def test_a_captured_script_is_exported_but_never_over_itself():
    Path("decay.py").write_text(SCRIPT)
    script = odearena.capture("decay.py")
    with pytest.raises(odearena.InputError, match="is an input"):
        odearena.export(script, "scipy-fd", out="decay.py", overwrite=True)
    with pytest.raises(odearena.InputError, match="a script has data of its own"):
        odearena.export(script, "scipy-fd", data={"t": [0]})
    program = runpy.run_path(str(odearena.export(script, "scipy-fd").program))
    (states,) = program["simulate"](program["GUESS"], [2.0])["states"].values()
    assert states == pytest.approx([2 / np.e], rel=1e-4)


def test_a_problem_that_was_loaded_earlier_keeps_its_files(write_problem):
    problem = odearena.load(write_problem(one_state(), DECAY_DATA))
    with pytest.raises(odearena.InputError, match="is an input"):
        odearena.export(problem, "scipy-fd", out="data.csv", overwrite=True)
    assert Path("data.csv").read_text() == DECAY_DATA


def test_a_program_that_does_not_pass_its_check_raises(write_problem):
    blows_up = write_problem(one_state("k*y^2"), "t,y\n0,2\n1,1\n")
    with pytest.raises(odearena.ExportError, match="cannot be checked: there is no reference"):
        odearena.export(blows_up, "scipy-fd")
    assert not Path("fit.py").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"problem": "pendulum"}, "name the backend"),
        ({"backend": "scipy-fd"}, "name either a problem, or a script"),
        ({"problem": "pendulum", "backend": "scipy-fd", "call": 2}, "only a script has calls"),
        ({"problem": "pendulum", "backend": "scipy-fd", "tol": 5}, "--tol: should be a number"),
    ],
)
def test_bad_input_raises(arguments, message):
    with pytest.raises(odearena.InputError, match=message):
        odearena.export(**arguments)


def test_the_keywords_are_the_commands_flags_with_their_defaults():
    keywords = dict(inspect.signature(odearena.export).parameters)
    for name in ("problem", "backend", "data"):
        del keywords[name]
    assert keywords.keys() == ExportOptions.declared().keys()
    defaults = {name: each.default for name, each in keywords.items()}
    assert ExportOptions.of(**defaults) == ExportOptions()
