"""What the first release (c2afb7b) offered is still there, or has its upgrade step."""

import inspect
import json
from dataclasses import is_dataclass

import pytest
from support import ROOT

import odearena
from odearena.cli.arguments import parser
from odearena.inference.options import FitOptions
from odearena.runner.options import RunOptions

FIRST = json.loads((ROOT / "tests" / "stored" / "first-release.json").read_text())
REMOVED_KEYWORDS = {"fit": "json", "run": "backend"}


@pytest.mark.parametrize(("name", "members"), FIRST["exports"].items())
def test_an_export_keeps_its_parameters_and_attributes(name, members):
    assert name in odearena.__all__
    export, members = getattr(odearena, name), members.split()
    if inspect.isfunction(export):
        assert list(inspect.signature(export).parameters)[: len(members)] == members
    else:
        fields = export.__dataclass_fields__ if is_dataclass(export) else ()
        assert [each for each in members if each not in {*dir(export), *fields}] == []


@pytest.mark.parametrize(("command", "flags"), FIRST["flags"].items())
def test_a_command_keeps_its_flags(command, flags):
    own = parser()
    for word in command.split():
        own = own._subparsers._group_actions[0].choices[word]
    takes_value = {flag: each.nargs != 0 for flag, each in own._option_string_actions.items()}
    then = dict.fromkeys(flags["values"].split(), True)
    then |= dict.fromkeys(flags["switches"].split(), False)
    assert then.items() <= takes_value.items()


@pytest.mark.parametrize(("name", "kind"), [("fit", FitOptions), ("run", RunOptions)])
def test_the_keywords_and_their_defaults_stay(name, kind):
    defaults = {key: value for key, value in FIRST["defaults"][name].items() if key != "json"}
    assert {key: getattr(kind(), key) for key in defaults} == defaults
    # It gets past all its keywords, to the problem.
    keywords = dict.fromkeys(FIRST["keywords"][name].split())
    del keywords[REMOVED_KEYWORDS[name]]
    with pytest.raises(odearena.InputError, match="unknown problem 'nothing'"):
        getattr(odearena, name)("nothing", **keywords)


@pytest.mark.parametrize(("name", "keyword"), REMOVED_KEYWORDS.items())
def test_a_removed_keyword_is_refused_and_has_its_upgrade_step(name, keyword):
    with pytest.raises(odearena.InputError, match=f"unknown option '{keyword}'"):
        getattr(odearena, name)("pendulum", **{keyword: None})
    assert f"`{keyword}=`" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
