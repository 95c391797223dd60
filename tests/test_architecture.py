"""The rules that keep the parts apart."""

import ast
import re
import subprocess
import sys

import pytest
from support import CASES, ROOT

import odearena
from odearena.catalog import builtin_backends, builtin_problems

# Each part may import only those on the lines above its own.
LAYERS = [
    {"errors"},
    {"files", "hardware", "requirements", "sources"},
    {"model", "results"},
    {"readers", "backend", "report"},
    {"objective", "frameworks", "compare", "scaffold"},
    {"fitting"},
    {"reference"},
    {"network"},
    {"catalog"},
    {"measure", "workers"},
    {"runner", "study", "cluster"},
    {"regress"},
    {"cli"},
    {"api"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def ours(file):
    return {name.split(".")[1] for name in imports(file) if name.startswith("odearena.")}


def test_dependencies_run_one_way():
    for file in (ROOT / "odearena").rglob("*.py"):
        part = file.relative_to(ROOT / "odearena").parts[0].removesuffix(".py")
        assert {other for other in ours(file) - {part} if LEVEL[other] >= LEVEL[part]} == set(), (
            file
        )


def test_backends_and_benches_use_only_what_is_exported():
    files = [*ROOT.glob("backends/*.py"), *ROOT.glob("benches/*.py")]
    assert set().union(*map(ours, files)) <= set(odearena.__all__)


def test_no_backend_names_a_problem_and_no_problem_a_backend():
    for pattern, names in [
        ("backends/*.py", builtin_problems()),
        ("problems/*", builtin_backends()),
    ]:
        for file in filter(lambda path: path.is_file(), ROOT.glob(pattern)):
            assert [name for name in names if name in file.read_text(encoding="utf-8")] == [], file


def test_no_backend_has_the_method_of_the_references_first_solve():
    """So at least one of the two solves differs from each backend's."""
    for file in ROOT.glob("backends/*.py"):
        assert not re.search('Radau|radau|"collocation"', file.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "words",
    [
        ["list"],
        ["run", str(CASES / "traps" / "pulse.toml"), "-b", "jax-odeint", "--measure", "fit"],
        ["report", str(ROOT / "tests" / "stored" / "format-1"), "--out", "out"],
    ],
    ids=["list", "run", "report"],
)
def test_the_users_process_imports_no_framework(words, tmp_path):
    program = (
        "import sys; from odearena.cli.main import main\n"
        f"assert main({words!r}) == 0\n"
        "assert not {'jax', 'torch'} & set(sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=False).returncode == 0
    )
