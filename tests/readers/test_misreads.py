"""Ordinary input that is easy to misread. Each case has its right values, or its refusal."""

import json

import pytest
from support import CASES, command

import odearena

FOLDER = CASES / "misreads"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
# Of those that may be read or refused, these are refused.
REFUSED = {
    "censored-rows",
    "changing-covariate",
    "counter-wraps",
    "misspelt-column",
    "steady-dosing",
    "two-routes",
    "unsaved-formulas",
    "violated-assertion",
}
# What a user changes to settle a refusal.
SETTLED = {
    "censored-rows": ("sigma = 0.04", 'sigma = 0.04, where = "CENS == 0"'),
    "counter-wraps": ("[data]", "[data]\nwrap = 4294967296"),
    "changing-covariate": (
        'GFR = { column = "GFR" }',
        '[inputs]\nGFR = { column = "GFR", hold = "step" }',
    ),
    "two-routes": (
        '"depot + dose" } }',
        '"depot + dose" }, where = "CMT == 1" }\n'
        'shot = { column = "AMT", set = { A = "A + shot" }, where = "CMT == 2" }',
    ),
}


def assert_right(done, expected):
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    for key in expected.keys() & {"readings", "loss", "chi2"}:
        assert found[key] == pytest.approx(expected[key], rel=1e-6)
    if gradient := expected.get("gradient"):
        assert found["gradient"] == pytest.approx(gradient, rel=1e-6)
    assert len(found["gradient"]) == expected.get("parameters", len(found["gradient"]))


@pytest.mark.parametrize("name", EXPECTED)
def test_each_case_has_its_right_outcome(name):
    done = command("check", FOLDER / EXPECTED[name]["file"], "--json")
    if name in REFUSED:
        assert done.returncode != 0
        assert EXPECTED[name]["refusal"] in done.stderr.replace(str(FOLDER / name), "")
    else:
        assert_right(done, EXPECTED[name])


@pytest.mark.parametrize("name", SETTLED)
def test_the_key_that_a_refusal_names_gives_the_right_values(name, tmp_path):
    file = tmp_path / "settled.toml"
    file.write_text((FOLDER / f"{name}.toml").read_text().replace(*SETTLED[name]))
    assert_right(command("check", file, "--data", FOLDER / f"{name}.csv", "--json"), EXPECTED[name])


@pytest.mark.usefixtures("fits_here")
def test_a_fit_keeps_to_the_tables_bounds():
    found = odearena.fit(FOLDER / EXPECTED["nominal-out-of-bounds"]["file"])
    assert found.parameters["uptake"] <= 0.1


def test_a_solve_that_steps_over_the_lamp_is_not_ok(tmp_path, no_figures):
    file = FOLDER / "passing-a-lamp.toml"
    rows = odearena.run(file, "scipy-lsoda-fd", measure="solve", tol=1e-3, out=tmp_path / "run")
    assert rows["status"].tolist() == ["inaccurate"]
