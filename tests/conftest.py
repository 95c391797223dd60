import gc
import os
import pickle
import shutil
import signal
import sys
import textwrap
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import pytest
from hypothesis import settings
from pytest_benchmark import plugin
from repositories import BENCH, LIBRARY, commit
from support import DECAY_DATA, one_state

from odearena.catalog.problems import load_problem
from odearena.programs import runtime
from odearena.runner.options import TIME_BUDGETS
from odearena.timing import bench

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# No test is timed, and with these the compilers are done sooner, here and in workers.
os.environ.setdefault("NUMBA_OPT", "1")
_SOONER = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
os.environ.setdefault("XLA_FLAGS", _SOONER)
gc.set_threshold(50_000, 20, 50)  # each full collection walks through all of JAX and torch
# A shell has a job in the background ignore Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests start commands in other folders, where a checkout that is not installed is not found.
_ROOT = Path(__file__).parents[1]
if not any(
    distributions(name="odearena", path=[p for p in sys.path if Path(p).resolve() != _ROOT])
):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), os.getenv("PYTHONPATH")]))

_LONGEST = {
    "test_backends",
    "test_conformance",
    "test_run",
    "test_resume",
    "test_faults",
    "test_tutorials",
    "test_own_code",
    "test_gpu_runs",
    "test_users_files",
}


@pytest.fixture(scope="session", autouse=True)
def _shared_set_up(tmp_path_factory):
    """A reference is solved once for all tests, and the processor is described once."""
    bench.WARM_S = 0.05  # no test reads a time, so a few rounds will do
    TIME_BUDGETS.update(dict.fromkeys(TIME_BUDGETS, 0))  # further sets would depend on times
    own = tmp_path_factory.getbasetemp()
    os.environ["ODEARENA_CACHE"] = str(
        (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"
    )
    plugin.pytest_benchmark_generate_machine_info = cache(
        plugin.pytest_benchmark_generate_machine_info
    )


@pytest.fixture
def fits_here(monkeypatch):
    """For tests of what a fit or a study finds. A worker would import its framework each time."""

    def handler(given, limits, **_):
        copy = pickle.loads(pickle.dumps(given))
        copy.close = lambda: None
        return copy

    monkeypatch.setattr("odearena.inference.fit.call", lambda work, **_: work())
    monkeypatch.setattr("odearena.executors.executor.WorkerHandler", handler)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("odearena.report.figures.gallery.draw_all", lambda *_: 0)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither of two processes is left alone with one."""
    items.sort(key=lambda item: item.path.stem not in _LONGEST)


def pytest_sessionstart():
    """Starts JAX with a second host device. The environment stays as it was.

    That is before any test file imports torch, whose CUDA libraries can keep JAX off a GPU.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", f"--xla_force_host_platform_device_count=2 {_SOONER}")
        patch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        flags = runtime.environment("jax", "cpu", stock=False).get("XLA_FLAGS")
        patch.setenv("XLA_FLAGS", flags or os.environ["XLA_FLAGS"])
        import jax

        jax.devices()


@pytest.fixture(autouse=True)
def _fresh_state():
    import jax

    jax.config.update("jax_enable_x64", True)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def write_problem(tmp_path):
    """Writes a problem file and its data.csv, and gives the problem file's path."""

    def write(toml, data, name="model"):
        content = data if isinstance(data, bytes) else textwrap.dedent(data).encode()
        (tmp_path / "data.csv").write_bytes(content)
        path = tmp_path / f"{name}.toml"
        path.write_text(textwrap.dedent(toml), encoding="utf-8")
        return path

    return write


@pytest.fixture
def make_problem(write_problem):
    return lambda toml, data: load_problem(str(write_problem(toml, data)))


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ["chromium", "google-chrome", "chromium-browser"]))
    if not (path := next(found, None)):
        (pytest.fail if os.environ.get("ODEARENA_REQUIRE_BROWSER") else pytest.skip)("no Chromium")
    # Imported here, so that the other tests run on a GPU's fixed image, which has no Playwright.
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a copy of a page, alone in its folder. Any request or complaint fails the test."""
    context, trouble = browser.new_context(offline=True), []

    def opened(file, width=1400):
        (alone := tmp_path / "forwarded").mkdir(exist_ok=True)
        address = shutil.copy(file, alone / "page.html").as_uri()
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        local = (address, "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(local) or trouble.append(sent.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.goto(address)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield opened
    context.close()
    assert trouble == []


@pytest.fixture
def repository(tmp_path, monkeypatch):
    folder = tmp_path / "my repo"
    files = {"decay.toml": one_state(), "data.csv": DECAY_DATA}
    files |= {"bench.py": BENCH.format("make('a')"), "decay/__init__.py": LIBRARY.format("1", 0)}
    commit(folder, files | {"pyproject.toml": '[project]\nname = "decay"\nversion = "1"\n'})
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.chdir(folder)
    return folder
