"""The pytest plug-in behind benches/: which cells there are, and the `trial` fixture."""

import os
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import pytest

from odearena.catalog import find_backends, load_problems
from odearena.errors import InputError
from odearena.frameworks import runtime
from odearena.measure.cell import DEFAULT_TOL, Cell, runs_by_default
from odearena.measure.scoring import outcome_of
from odearena.measure.trial import Trial
from odearena.reference.at_guess import AtGuess
from odearena.reference.cache import cached_at_guess, cached_optimum
from odearena.reference.optimum import Optimum
from odearena.results.measurement import MEASURES


@dataclass(frozen=True)
class Job:
    """What the runner hands to a fresh process."""

    cell: Cell
    measures: tuple[str, ...]
    at_guess: AtGuess
    optimum: Optimum | None


JOB = pytest.StashKey[Job]()
TRIAL = pytest.StashKey[Trial]()
_CELLS = pytest.StashKey[dict[str, Cell]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("odearena")
    group.addoption("--problem", action="append", default=[], help="a name or a path; repeatable")
    group.addoption("--backend", action="append", default=[], help="a name or a path; repeatable")
    group.addoption("--device", choices=("cpu", "gpu"), default="cpu")
    group.addoption("--tol", type=float, default=DEFAULT_TOL)
    group.addoption("--stock", action="store_true", help="run JAX without the loop flag")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "trial" not in metafunc.fixturenames:
        return
    stash = metafunc.config.stash
    if _CELLS not in stash:
        cells = [stash[JOB].cell] if JOB in stash else _cells_from_options(metafunc.config)
        stash[_CELLS] = {cell.label: cell for cell in cells}
    measure = measure_of(metafunc.definition)
    asked = stash[JOB].measures if JOB in stash else MEASURES
    labels = [label for label, cell in stash[_CELLS].items() if measure in cell.measures(asked)]
    metafunc.parametrize("cell", labels)


def _cells_from_options(config: pytest.Config) -> list[Cell]:
    device, tol, stock = (config.getoption(name, None) for name in ("device", "tol", "stock"))
    try:
        problems = load_problems(config.getoption("problem"))
        backends = find_backends(config.getoption("backend"))
    except InputError as error:
        pytest.fail(str(error), pytrace=False)
    os.environ.update(runtime.environment("jax", device, stock=stock))
    return [
        Cell(problem, backend, device=device, tol=tol, stock=stock)
        for problem in problems
        for backend in backends
        if config.getoption("backend") or runs_by_default(backend, problem)
    ]


def measure_of(item: pytest.Item) -> str:
    return item.path.stem.removeprefix("test_")


@pytest.fixture
def trial(request: pytest.FixtureRequest, cell: str, benchmark: Any) -> Trial:
    stash = request.config.stash
    chosen, measure = stash[_CELLS][cell], measure_of(request.node)
    if JOB in stash:
        at_guess, optimum = stash[JOB].at_guess, stash[JOB].optimum
    else:
        at_guess = cached_at_guess(chosen.problem)
        optimum = cached_optimum(chosen.problem) if measure == "fit" else None
    made = Trial(chosen, measure, benchmark, at_guess, optimum, fresh_process=JOB in stash)
    request.node.stash[TRIAL] = made
    return made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """What a backend cannot do, or the machine lacks, is a skip."""
    report = yield
    if call.excinfo and "trial" in getattr(item, "fixturenames", ()):
        outcome = outcome_of(call.excinfo.value)
        if outcome.status in ("unavailable", "unsupported"):
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, f"{outcome.status}: {outcome.reason}")
    return report
