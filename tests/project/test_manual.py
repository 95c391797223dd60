"""The manual covers all that there is and nothing that has gone, and its links lead somewhere."""

import ast
import re
import shlex
from itertools import chain

import pytest
from support import ROOT

import odearena
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import builtin_problems
from odearena.cli.arguments import parser
from odearena.gate.rules import NAMES
from odearena.inference.fitter import Answer
from odearena.model.priors import DISTRIBUTIONS
from odearena.pinn.config import SETTINGS
from odearena.readers import problem_file
from odearena.readers.experiments import DATA_KEYS
from odearena.store.columns import COLUMNS

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}
CODE = re.compile(r"```.*?```|`[^`]+`", re.S)
REFERENCE = "".join(text for page, text in TEXTS.items() if page.parent.name != "tutorials")
WORDS = set(re.findall(r"[\w-]+", " ".join(CODE.findall(REFERENCE))))
OF_OTHER_PROGRAMS = {
    "--xla_gpu_enable_command_buffer",
    *("--no-deps", "--quiet", "--platform", "--pdb", "--problem", "--xla_backend_extra_options"),
    *("--exclusive", "--gres", "--resources", "--check", "--time", "--only", "--measured"),
}


def parsers(top):
    yield top
    for action in top._subparsers._group_actions if top._subparsers else ():
        for each in action.choices.values():
            yield from parsers(each)


COMMANDS = list(parsers(parser()))
FLAGS = {flag for each in COMMANDS for flag in each._option_string_actions if flag[:2] == "--"}


def test_every_flag_is_documented():
    """A network's settings are listed by their names in a file, from which their flags follow."""
    settings = {f"--{no}{name.replace('_', '-')}" for name in SETTINGS for no in ("", "no-")}
    assert FLAGS - settings - WORDS == set()


def test_no_flag_is_described_that_has_gone():
    named = re.findall(r"(?<![\w-])--[a-z][\w-]*", "".join(TEXTS.values()))
    assert set(named) - FLAGS <= OF_OTHER_PROGRAMS


def allowed_keys():
    """Those that a reader names as it refuses all others. PEtab's are its own format's."""
    for file in (ROOT / "odearena").rglob("*.py"):
        calls = (n for n in ast.walk(ast.parse(file.read_bytes())) if isinstance(n, ast.Call))
        for call in calls if "petab" not in file.parts else ():
            if getattr(call.func, "attr", "") == "allow":
                yield from (each.value for each in call.args if isinstance(each, ast.Constant))


@pytest.mark.parametrize(
    "names",
    [
        pytest.param([*allowed_keys()], id="keys"),
        pytest.param([*problem_file._SETTINGS, *problem_file._TABLES, *DATA_KEYS], id="sections"),
        pytest.param([*DISTRIBUTIONS, *chain(*DISTRIBUTIONS.values())], id="priors"),
        pytest.param([*SETTINGS, *NAMES], id="settings and checks"),
        pytest.param([*COLUMNS, *Answer.__dataclass_fields__], id="columns and fields"),
        pytest.param([*builtin_backends(), *builtin_problems()], id="built-ins"),
        pytest.param(odearena.__all__, id="exports"),
    ],
)
def test_every_name_is_documented(names):
    assert len(names) > 10
    assert set(names) - WORDS == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_resolve(page):
    link = r'\]\((?!https:)([^)# ]*)#?([^) ]*)(?: ".*?")?\)'
    for target, anchor in re.findall(link, TEXTS[page]):
        file = (page.parent / target if target else page).resolve()
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", CODE.sub("", TEXTS[file]), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    folders = "odearena|backends|benches|docs|examples|problems|scripts|tests|results"
    code = " ".join(CODE.findall(TEXTS[page]))
    for path in re.findall(rf"(?<=[` ])(?:{folders})/[\w./-]+", code):
        assert (ROOT / path).exists() or re.search("NAME|results/local", path), path


def test_every_page_and_picture_is_linked():
    targets = {
        (page.parent / target).resolve()
        for page, text in TEXTS.items()
        for target in re.findall(r"\]\(([^)# ]+)", text)
    }
    pictures = [*ROOT.glob("docs/**/*.png"), *ROOT.glob("results/pictures/*")]
    assert {*PAGES, *pictures} - targets == {ROOT / "README.md"}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda each: each.prog)
def test_help_explains_every_flag_and_its_example_parses(command):
    text = command.format_help()
    for action in command._actions:
        assert action.help or action.choices
        assert all(flag in text for flag in action.option_strings)
    if "example:" in text:
        assert parser().parse_args(shlex.split(text.partition("example:")[2])[1:]).command
    if "--epochs" in text:  # the networks' settings come last
        assert text.index("--epochs") > text.index("physics-informed") > text.index("--max-steps")
