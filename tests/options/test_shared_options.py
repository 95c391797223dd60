"""The options that commands share: how their values are read, and which ones are refused."""

import inspect
import pydoc
from pathlib import Path

import numpy as np
import pytest

import odearena
from odearena.inference.options import FitOptions
from odearena.runner.options import RunOptions


@pytest.mark.parametrize(
    ("function", "kind"), [(odearena.fit, FitOptions), (odearena.run, RunOptions)]
)
def test_each_flag_is_a_keyword_that_help_shows(function, kind):
    parameters = inspect.signature(function).parameters.values()
    keywords = {
        p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY and p.name != "data"
    }
    assert keywords == {name: option.default for name, option in kind.declared().items()}
    assert all(each.annotation is not each.empty for each in parameters)
    shown = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert [
        name for name, option in kind.declared().items() if f"{name}: {option.help}" not in shown
    ] == []


def test_a_value_may_be_text_as_a_flags_is():
    as_text = RunOptions.of(tol="1e-6, 1e-8", repeats="2", memory="2GB", out="x", epochs="1e3")
    as_values = RunOptions.of(
        tol=np.array([1e-6, 1e-8]), repeats=2.0, memory="2000MB", out=Path("x"), epochs=1000
    )
    assert as_text == as_values
    assert (as_text.tol, as_text.memory, as_text.pinn) == ((1e-6, 1e-8), 2e9, {"epochs": 1000})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"memory": "4"}, "--memory: should be a size such as 4GB"),
        ({"scheduler": "nowhere"}, "--scheduler: should be like tcp://HOST:8786"),
        ({"workers": 257}, "--workers: should be a whole number from 1 to 256"),
        ({"steps": True}, "--steps: should be a value"),
        ({"retry": True}, "--retry: add --resume"),
        ({"resume": True}, "--resume: name the folder"),
        ({"resume": True, "out": "x", "overwrite": True}, "it keeps what --overwrite would remove"),
    ],
)
def test_a_wrong_value_or_combination_is_refused(given, message):
    with pytest.raises(odearena.InputError, match=message):
        RunOptions.of(**given).check_long_work()
