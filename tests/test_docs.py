"""The manual's examples work, and its links lead somewhere."""

import json
import re
import shlex

import pytest
from support import ROOT

from odearena.cli.arguments import parser
from odearena.cli.main import main
from odearena.scaffold.problem import template

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def block(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def test_the_example_backend_fits_the_example_problem(tmp_path, capsys):
    (tmp_path / "tank.toml").write_text(block("problems.md", "toml"))
    (tmp_path / "tank.csv").write_text(block("problems.md", "csv"))
    (tmp_path / "midpoint.py").write_text(block("backends.md", "python"))
    assert block("backends.md", "python") == template("backend.py.txt")
    words = ["fit", str(tmp_path / "tank.toml"), "-b", str(tmp_path / "midpoint.py"), "--json"]
    assert main(words) == 0
    # With the pump off, √h falls by k / (2 area) a second, and the readings have it fall by 0.2.
    found = json.loads(capsys.readouterr().out)["parameters"]
    assert found == pytest.approx({"k": 0.8, "h0": 1.21}, rel=0.02)


def test_the_example_in_python_is_the_tank_again(tmp_path, capsys):
    (tmp_path / "tanks.py").write_text(block("problems.md", "python"))
    (tmp_path / "tank.csv").write_text(block("problems.md", "csv"))
    assert main(["fit", f"{tmp_path / 'tanks.py'}:tanks=2", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["parameters"]["k[0]"] == pytest.approx(0.8, rel=0.02)
    assert answer["unidentifiable"] == [["k[1]"]]  # only the first tank is observed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    for command in re.findall(r"^odearena ((?!compares|is )[a-z]+\b.*)$", text, re.MULTILINE):
        assert parser().parse_args(shlex.split(command, comments=True)).command
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)$", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_ci_calls_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .* -s tests$", PAGES[0].read_text(encoding="utf-8"), re.M)
    assert command in (ROOT / ".ci" / "run").read_text()
