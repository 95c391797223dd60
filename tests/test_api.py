"""`load`, `fit` and `run` from Python, and what `new` writes."""

import json
import re
import subprocess
import sys

import pandas as pd
import pytest
from support import CASES, ROOT

import odearena
from odearena.cli.main import main

CHECKS = """
assert result.status == "ok" and abs(result.table.loc["k", "value"] - 0.5) < 1e-6
assert len(figure.axes) == 2
assert rows["status"].tolist() == ["ok"] * 4 and set(rows["problem"]) == {"decay"}
assert odearena.fit(problem, "diffrax-tsit5-forward").status == "ok"
assert not jax.config.jax_enable_x64 and dict(os.environ) == before and "torch" not in sys.modules
"""


def test_the_manuals_example_runs_like_a_notebook_and_leaves_its_settings(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)[1]
    program = f"import os, sys, jax\nbefore = dict(os.environ)\n{example}{CHECKS}"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: odearena.fit("pendulum", tolerance=1), "unknown option 'tolerance'"),
        (lambda: odearena.fit("pendulum", starts="many"), "--starts: should be a whole number"),
        (lambda: odearena.run(sweep="no"), "--sweep: should be True or False"),
        (lambda: odearena.run(workers=2, scheduler="tcp://127.0.0.1:1"), "--scheduler names one"),
        (lambda: odearena.fit("pendulum", tol=-1), "--tol: should be a number"),
        (lambda: odearena.fit("pendulum", "jax-odient"), "did you mean 'jax-odeint'"),
        (lambda: odearena.run("pendulm"), "did you mean 'pendulum'"),
        (lambda: odearena.load({"state": {}}), "did you mean 'states'"),
        (
            lambda: odearena.load("pendulum", pd.DataFrame({"t": [0, 1], "thet": [1, 2]})),
            "the DataFrame has no column",
        ),
    ],
)
def test_bad_input_raises(call, message):
    with pytest.raises(odearena.InputError, match=message):
        call()


@pytest.mark.parametrize("suffix", [".toml", ".py"])
@pytest.mark.parametrize("data", [None, "logger.txt", "spreadsheet.csv", "spaces.dat"])
def test_a_new_problem_runs_as_it_is(tmp_path, capsys, suffix, data):
    file = tmp_path / "sub folder" / f"mine{suffix}"
    assert (
        main(["new", str(file), *(["--data", str(CASES / "as-saved" / data)] if data else [])]) == 0
    )
    capsys.readouterr()
    assert main(["check", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["readings"] in ((7,) if data else (26, 41))


def test_new_keeps_odd_names_and_finds_the_runs(tmp_path, capsys):
    rows = [
        f"{k},{run},{t},{2 * 0.5**t},x"
        for k, (run, t) in enumerate((r, t) for r in "ab" for t in range(5))
    ]
    (tmp_path / "log.csv").write_text("\n".join([',ID,Time (s),"a ""b"" \\ {{c}}",note', *rows]))
    assert main(["new", str(tmp_path / "p"), "--data", str(tmp_path / "log.csv")]) == 0
    capsys.readouterr()
    assert main(["fit", str(tmp_path / "p.toml"), "--json", "--plot", str(tmp_path / "f.svg")]) == 0
    found = json.loads(capsys.readouterr().out)["parameters"]
    assert found == pytest.approx({"k": 0.693147, "y0[a]": 2, "y0[b]": 2, "y_end": 0}, abs=1e-5)
    assert (tmp_path / "f.svg").read_text().startswith("<?xml")
