"""Runs a user's script or function in a worker, with the solver libraries watched."""

import importlib
import inspect
import os
import random
import runpy
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce, update_wrapper
from pathlib import Path
from typing import Any

import numpy as np

from odearena.base.errors import one_line
from odearena.calls.backups import Backups
from odearena.calls.hooks import ImportHooks
from odearena.calls.libraries.contract import LibraryCall
from odearena.calls.libraries.of_diffrax import DiffraxCall
from odearena.calls.libraries.of_jax_odeint import JaxOdeintCall
from odearena.calls.libraries.of_scipy import ScipyOdeintCall, SolveIvpCall
from odearena.calls.libraries.of_torchdiffeq import TorchdiffeqCall
from odearena.calls.libraries.of_torchode import TorchodeCall
from odearena.calls.recorder import Recorder
from odearena.calls.snapshot import restored
from odearena.execution.connection import Connection
from odearena.readers.tracing.errors import users_place

_LIBRARIES: tuple[type[LibraryCall], ...] = (
    DiffraxCall,
    JaxOdeintCall,
    TorchdiffeqCall,
    TorchodeCall,
    SolveIvpCall,
    ScipyOdeintCall,
)
_TAPS = {
    "numpy": "odearena.calls.in_numpy",
    "jax": "odearena.calls.in_jax.tap",
    "torch": "odearena.calls.in_torch.tap",
}
# After its solve, a script gets this long to import a framework that could differentiate another.
_GRACE_S = 5.0
_inside = threading.local()  # it has `call` while this thread is within a watched call


@dataclass(frozen=True)
class Program:
    """What to run: the words after `python`, or else a function's snapshot.

    Attributes:
        folder: What Python would put first on the script's path.
        names_framework: Whether its text names torch or JAX, which it may import only later.
    """

    words: tuple[str, ...]
    folder: Path = Path()
    function: bytes = b""
    paths: tuple[str, ...] = ()
    names_framework: bool = False

    def run(self) -> None:
        if self.function:
            sys.path += [folder for folder in self.paths if folder not in sys.path]
            restored(self.function, [])()
            return
        sys.path.insert(0, str(self.folder))
        if self.words[0] == "-m":
            sys.argv = list(self.words[1:])
            runpy.run_module(self.words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = list(self.words)
            runpy.run_path(self.words[0], run_name="__main__")


def run_watched(program: Program, number: int, backups: Path, parent: Connection) -> None:
    """The worker's target. It ends its own process, once it has sent what it has found."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the script's handlers must not save anything
    recorder = Recorder(number, parent)
    if not program.names_framework:
        recorder.on_solve_taken = threading.Timer(_GRACE_S, _end_if_plain, [recorder]).start
    hooks = ImportHooks()
    Backups(backups, hooks)
    _seed(hooks)
    hooks.after_import("matplotlib", _without_windows)
    for library in _LIBRARIES:
        hooks.after_import(library.module, partial(_watch, library, recorder))

    failure = ""
    try:
        program.run()
    except SystemExit as stop:
        if stop.code:
            failure = f"it exits with status {stop.code}" if isinstance(stop.code, int) else ""
            failure = failure or f"it exits with the message: {stop.code}"
    except Exception as error:
        traceback.print_exception(error)
        frames = reversed(traceback.extract_tb(error.__traceback__))
        where = users_place((frame.filename, frame.lineno or 0) for frame in frames)
        if isinstance(error, SyntaxError) and error.filename:
            where = f" on line {error.lineno} of {Path(error.filename).name}"
        failure = f"it fails{where}: {one_line(error)}"
    if jax := sys.modules.get("jax"):  # whose programs may still be running
        for array in jax.live_arrays():
            with suppress(RuntimeError):
                array.block_until_ready()
    recorder.end(failure)


def _end_if_plain(recorder: Recorder) -> None:
    if not sys.modules.keys() & {"jax", "torch"}:
        recorder.end()


def _seed(hooks: ImportHooks) -> None:
    """Without this, two runs of a script, such as the gate's two sides, would be two workloads."""
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    hooks.after_import("torch", lambda torch: torch.manual_seed(0))
    seeds = np.random.SeedSequence(0)
    default_rng = np.random.default_rng

    def seeded(seed: Any = None) -> np.random.Generator:
        return default_rng(seeds.spawn(1)[0] if seed is None else seed)

    vars(np.random)["default_rng"] = seeded


def _without_windows(matplotlib: types.ModuleType) -> None:
    """The worker's variables choose a backend that draws to files, and the script must keep it."""
    vars(matplotlib)["use"] = update_wrapper(lambda *_, **__: None, matplotlib.use)


def _watch(library: type[LibraryCall], recorder: Recorder, module: types.ModuleType) -> None:
    for entry in library.entries:
        *classes, name = entry.split(".")
        owner = reduce(getattr, classes, module)
        original = getattr(owner, name)
        watched = watching(library, entry, original, recorder)
        setattr(owner, name, watched)
        if not classes:  # a pickle finds the function by the module that defines it
            setattr(sys.modules[original.__module__], name, watched)


def watching(
    library: type[LibraryCall], entry: str, original: Callable[..., Any], recorder: Recorder
) -> Callable[..., Any]:
    """The library's function of that entry, with each of its calls told to the recorder."""
    signature = inspect.signature(original)
    process = os.getpid()

    def watched(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() != process or hasattr(_inside, "call") or _is_in_backward_pass():
            return original(*args, **kwargs)
        # A generator, as of `parameters()`, can be neither pickled nor used twice.
        kwargs = {k: tuple(x) if inspect.isgenerator(x) else x for k, x in kwargs.items()}
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:  # which the library will say in its own words
            return original(*args, **kwargs)
        bound.apply_defaults()
        tap = importlib.import_module(_TAPS[library.framework])
        _inside.call = True
        try:
            solve = partial(original, *args, **kwargs)
            return tap.tapped(library(entry, dict(bound.arguments)), solve, recorder)
        finally:
            del _inside.call

    return update_wrapper(watched, original, updated=())


def _is_in_backward_pass() -> bool:
    """An adjoint calls its own library there."""
    torch = sys.modules.get("torch")
    return torch is not None and torch._C._current_graph_task_id() != -1
