"""Every command of each tutorial, in order, from an empty folder."""

import json
import re
import shlex

import pytest
from support import command
from tutorials import BLOCK, PAGES, PICTURE, follow, shell

# No test rests on a time, so the gate's verdicts here come from errors and counts alone.
_ONCE = ["--time-budget=0.1", "--threshold=off"]
SHORTER = {
    "fit": {"run": ["--measure=gradient", "--time-budget=0"]},
    "network": {"run": ["--steps=3"]},
    "library": {"regress": _ONCE, "track": _ONCE, "history": ["--threshold=off"]},
}


def shown(text, pattern):
    """In the output that the commands gave."""
    output = "".join(each["body"] for each in BLOCK.finditer(text) if each["kind"] == "text")
    return re.findall(pattern, output, re.M)


def check_fit(text):
    """The data were simulated from these values."""
    _, fitted = text.split("## 4. Fit")
    estimates = {name: float(x) for name, x in shown(fitted, r"^(gain|tau|lag|room) +(\S+)")}
    assert estimates == pytest.approx({"gain": 0.6, "tau": 150, "lag": 35, "room": 21.5}, rel=0.05)
    (exported,) = shown(text, r"^\{(?s:.*)\}$")
    assert json.loads(exported)["parameters"] == pytest.approx(estimates, rel=1e-3)


def check_network(text):
    """All four backends take the same steps, so they end at one held-out loss."""
    losses = shown(text, r"^\S+ +(?:diffrax|torch)\S+ +ok .*(?:state|steps) +(\S+)")
    assert (len(losses), len(set(losses))) == (4, 1)


def check_library(text):
    assert shown(text, r"^regressed +pendulum +tiny")
    _, tracked = text.split("## 4. Track the branch")
    assert len(shown(tracked, r"rate.evaluations .*")) == 1  # at the commit that doubles the steps


CHECKS = {"fit": check_fit, "network": check_network, "library": check_library}


@pytest.mark.parametrize(
    "page",
    [pytest.param(x, marks=pytest.mark.slow) if x.stem != "fit" else x for x in PAGES],
    ids=lambda page: page.stem,
)
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_tutorial_works_as_it_is_written(page, whole, tmp_path):
    def shortened(line, folder):
        program, *words = shlex.split(line)
        if program != "odearena":
            return shell(line, folder)
        return command(*words, *SHORTER[page.stem].get(words[0], []), cwd=folder)

    text = follow(page, tmp_path, shell if whole else shortened)
    CHECKS[page.stem](text)
    assert all((tmp_path / each["made"]).is_file() for each in PICTURE.finditer(text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_output_that_a_tutorial_shows_has_its_result(page):
    CHECKS[page.stem](page.read_text(encoding="utf-8"))
