"""The pytest plug-in behind benches/: its options, a test for each cell, and the fixture `trial`.

It serves both `pytest benches`, whose tasks come from the options, and a run's timed process, which
is given its tasks.
"""

import os
from collections.abc import Generator

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from odearena.base.errors import InputError
from odearena.measures.cell import DEFAULT_TOL, Cell
from odearena.measures.failures import outcome_of
from odearena.measures.references import References
from odearena.measures.task import AnyTask, Task, references_for, tasks_of
from odearena.programs import runtime
from odearena.reference.time_limit import DEFAULT_SECONDS, limited_to
from odearena.store.columns import DEVICES
from odearena.timing.bench import Bench
from odearena.timing.script_trial import ScriptTrial
from odearena.timing.trial import Trial

# What a timed process was given by the runner.
GIVEN_TASKS = pytest.StashKey[tuple[AnyTask, ...]]()
GIVEN_BENCHES = pytest.StashKey[dict[str, Bench]]()
# A test's fixture, from which its outcome is read.
TRIAL = pytest.StashKey[Trial | ScriptTrial]()
# All tasks, by their cell's label and their measure.
_TASKS = pytest.StashKey[dict[tuple[str, str], AnyTask]]()
# What has been solved so far, by the problem's name and the measure.
_REFERENCES = pytest.StashKey[dict[tuple[str, str], References]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds the options of `pytest benches`."""
    group = parser.getgroup("odearena")
    group.addoption("--problem", action="append", default=[], help="a name or a path; repeatable")
    group.addoption("--backend", action="append", default=[], help="a name or a path; repeatable")
    group.addoption("--device", choices=DEVICES, default="cpu")
    group.addoption("--tol", type=float, default=DEFAULT_TOL)
    group.addoption("--batch", type=int, default=1, help="sets of parameters to solve at once")
    group.addoption("--stock", action="store_true", help="run JAX without the loop flag")
    group.addoption("--reference-timeout", type=float, default=DEFAULT_SECONDS, metavar="S")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Gives a bench one test for each cell that has a task of its measure."""
    if "trial" not in metafunc.fixturenames:
        return
    stash = metafunc.config.stash
    if _TASKS not in stash:
        tasks = stash.get(GIVEN_TASKS, None) or _tasks_from_options(metafunc.config)
        stash[_TASKS] = {(task.cell.label, task.measure): task for task in tasks}
    wanted = _measure_of(metafunc.definition)
    metafunc.parametrize("cell", [label for label, measure in stash[_TASKS] if measure == wanted])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """pytest-benchmark before 5.3.1 reads this attribute, which pytest 9.2 no longer has."""
    setattr(item, "_nodeid", item.nodeid)  # noqa: B010


def _tasks_from_options(config: pytest.Config) -> tuple[Task, ...]:
    # A timed process is given its tasks, and starts sooner without the readers.
    from odearena.catalog.backends import default_backends, find_backends
    from odearena.catalog.problems import CORE_PROBLEMS, load_problems
    from odearena.reference.nearby import off_nominal

    options = {name: config.getoption(name) for name in ("device", "tol", "stock", "batch")}
    try:
        if options["batch"] < 1:
            raise InputError("--batch: should be at least 1")
        problems = load_problems(config.getoption("problem") or CORE_PROBLEMS)
        backends = find_backends(config.getoption("backend"))
    except InputError as error:
        pytest.fail(str(error), pytrace=False)
    os.environ.update(runtime.environment("jax", options["device"], stock=options["stock"]))
    cells = [
        Cell(problem, backend, **options)
        for problem in map(off_nominal, problems)
        for backend in backends or default_backends(problem)
    ]
    return tuple(task for cell in cells for task in tasks_of(cell))


def _measure_of(item: pytest.Item) -> str:
    return item.path.stem.removeprefix("test_")


def task_of(item: pytest.Item) -> AnyTask:
    """The task that a bench's test measures."""
    assert isinstance(item, pytest.Function)
    label = str(item.callspec.params["cell"])
    return item.config.stash[_TASKS][label, _measure_of(item)]


@pytest.fixture
def trial(
    request: pytest.FixtureRequest, cell: str, benchmark: BenchmarkFixture
) -> Trial | ScriptTrial:
    """One backend on one problem, ready to be timed and scored."""
    task = task_of(request.node)
    bench = request.config.stash.get(GIVEN_BENCHES, {}).get(task.cell.problem.name)
    if bench is None:
        bench = Bench(_references_for(task, request.config))
    fixture: Trial | ScriptTrial
    if isinstance(task, Task):
        fixture = Trial(task, benchmark, bench)
    else:
        fixture = ScriptTrial(task, benchmark, bench)
    request.node.stash[TRIAL] = fixture
    return fixture


def _references_for(task: AnyTask, config: pytest.Config) -> References:
    """Solves them once for all backends. One that fails is in no cache, and may take long."""
    solved = config.stash.setdefault(_REFERENCES, {})
    key = (task.cell.problem.name, task.measure)
    if key not in solved:
        with limited_to(config.getoption("reference_timeout")):
            solved[key] = references_for([task])
    return solved[key]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Reports a bench as skipped if the backend cannot do it, or the machine lacks something."""
    report = yield
    if call.excinfo and "trial" in getattr(item, "fixturenames", ()):
        outcome = outcome_of(call.excinfo.value)
        if outcome.status in ("unavailable", "unsupported"):
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, f"{outcome.status}: {outcome.reason}")
    return report
