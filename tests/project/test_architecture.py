"""The rules that keep the parts apart."""

import ast
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
import support
from support import CASES, DECAY_DATA, ROOT, one_state

import odearena
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import builtin_problems

# Each part may import only those on the lines above its own.
LAYERS = [
    {"base", "stats"},
    {"model", "store", "execution"},
    {"readers", "fitting", "report"},
    {"programs", "reference"},
    {"calls", "catalog", "pinn"},
    {"measures", "executors"},
    {"timing", "gate", "options"},
    {"runner", "inference", "conformance"},
    {"api"},
    {"cli"},
]
# The package's two doors, which only pass on to the parts.
DOORS = {"__init__", "__main__"}
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file
    for file in (ROOT / "odearena").rglob("*.py")
}
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(name):
    return name.split(".")[1]


def ours(file):
    return {part_of(name) for name in imports(file) if name.startswith("odearena.")}


def test_dependencies_run_one_way():
    assert len(LAYERS) <= 10
    for module, file in MODULES.items():
        if (part := part_of(module)) not in DOORS:
            above = {other for other in ours(file) - {part} if LEVEL[other] >= LEVEL[part]}
            assert above == set(), file


def test_the_tests_mirror_the_packages():
    """The folder `project` has the tests of the repository as a whole, such as its manual."""
    packages = {file.parent.name for file in ROOT.glob("odearena/*/__init__.py")}
    folders = {file.parent.name for file in ROOT.glob("tests/*/test_*.py")}
    assert folders == packages | {"project"}
    assert [file.name for file in ROOT.glob("tests/test_*.py")] == ["test_api.py"]


def test_there_is_no_import_cycle():
    """Not even through an import inside a function."""
    graph = {
        module: {
            m for name in imports(file) for m in (name, name.rpartition(".")[0]) if m in MODULES
        }
        for module, file in MODULES.items()
    }
    assert "odearena.execution.worker" in graph["odearena.runner.cell_runner"]
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_one_module_starts_workers():
    starters = ("subprocess", "multiprocessing", "concurrent.futures.ProcessPoolExecutor")
    found = {m for m, file in MODULES.items() if any(n.startswith(starters) for n in imports(file))}
    assert found == {
        "odearena.execution.worker",
        "odearena.execution.processes",  # a worker's guard
        "odearena.gate.checkout",  # git
        "odearena.gate.pythons",  # venv, and the user's command that installs
        "odearena.base.hardware",  # nvidia-smi
    }


def test_the_architecture_page_names_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    named = re.findall(r"`([a-z_/]+(?:\.py|/))`", page)
    assert [
        n for n in named if not (ROOT / n).exists() and not (ROOT / "odearena" / n).exists()
    ] == []
    assert {part.partition(".")[0] for part in LEVEL if "__" not in part} <= {
        re.split("[./]", n)[0] for n in named
    }


NEW_MEASURE = """
from odearena.measures.contract import Measure
from odearena.measures.references import Need
from odearena.measures.scoring import Scored, held_to_limit

LAST = Need("last reading", lambda problem, at_guess: float(at_guess.outputs.value[-1]))


class Last(Measure):
    def obstacle(self):
        return "it takes no batch" if self.cell.batch > 1 else ""

    def needs(self):
        return [LAST]

    def time(self, timer, references):
        return timer.time(lambda objective: float(objective.outputs(timer.guess)[-1, 0]))

    def score(self, answer, context):
        error = abs(answer / context.references.get(LAST) - 1)
        columns = {"last_error": error, "error_floor": 1e-12}
        return Scored(held_to_limit(columns, self.cell.tol, {"last reading": (error, 1e-12)}))


MEASURE = Last
"""


def test_a_measure_is_added_by_its_file_a_bench_and_its_column(tmp_path, write_problem):
    package = tmp_path / "copy" / "odearena"
    shutil.copytree(ROOT / "odearena", package)
    for name in ("backends", "problems", "benches"):
        shutil.copytree(ROOT / name, package / name)
    (package / "measures" / "last.py").write_text(NEW_MEASURE)
    (package / "benches" / "test_last.py").write_text("def test_last(trial): trial.measure()")
    columns = (package / "store" / "columns.py").read_text(encoding="utf-8")
    columns = columns.replace("ERROR_OF = {", 'ERROR_OF = {"last": "last_error",')
    columns = columns.replace("COLUMNS = {", 'COLUMNS = {"last_error": "error",')
    (package / "store" / "columns.py").write_text(columns, encoding="utf-8")

    problem = write_problem(one_state(), DECAY_DATA)
    words = ["run", problem, "-b", "scipy-fd", "--measure=last", "--batch=1,2", "--out=out"]
    words += ["--tol=1e-6", "--verbose"]
    done = support.odearena(*words, cwd=tmp_path, env={"PYTHONPATH": str(package.parent)})
    assert re.search(r"model: last.*\n.*last error.*\n.*\n1 +scipy-fd +ok", done.stdout), (
        done.stderr
    )
    single, batch = support.rows_of(tmp_path / "out").sort_values("batch").to_dict("records")
    assert 0 < single["last_error"] < 1e-4
    assert (batch["status"], batch["reason"]) == ("unsupported", "it takes no batch")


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
        pytest.param(
            ["fit", str(CASES / "traps" / "pulse.toml"), "-b", "jax-odeint"], marks=pytest.mark.slow
        ),
        ["report", str(ROOT / "tests" / "stored" / "format-1"), "--out", "out"],
    ],
    ids=["list", "run", "fit", "report"],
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
