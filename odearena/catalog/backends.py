"""Finds backends: the built-in and installed ones by name, and those of a user by path."""

import importlib.metadata
import threading
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

from odearena.base.errors import InputError, suggest
from odearena.base.inputs import note_inputs
from odearena.base.requirements import builtin_folder, is_installed
from odearena.base.terminal import tell
from odearena.catalog.backend_ref import ENTRY_POINTS, BackendRef, declared_in, forget_files
from odearena.execution.limits import Limits
from odearena.execution.worker import WorkerFailure, call
from odearena.model.problem import Problem
from odearena.programs.runtime import modules_of

# They run by default, a stiff one on stiff problems only. Without its library, its rows say so.
CORE_SOLVERS = (
    "diffrax-tsit5",
    "jax-odeint",
    "scipy-fd",
    "torchdiffeq-adjoint",
    "casadi-cvodes",
    "diffrax-kvaerno5",
    "scipy-lsoda-fd",
)
# A study uses one of these, by whether the problem is stiff. They have nothing to compile.
PLAIN_SOLVER = {False: "scipy-fd", True: "scipy-lsoda-fd"}
# A slow import of a user's file gets a note after the first time, and is stopped at the second.
_TELL_AFTER_S = 10.0
_LOADING_S = 60.0


def builtin_backends() -> dict[str, BackendRef]:
    """Returns the built-in backends by name, the solvers before the networks."""
    files = sorted(builtin_folder("backends").glob("[!_]*.py"))
    refs = [ref for file in files for ref in declared_in(file)]
    return {ref.name: ref for ref in sorted(refs, key=lambda ref: ref.is_network)}


@cache
def installed_backends() -> tuple[dict[str, BackendRef], dict[str, str]]:
    """Returns the backends of other packages' entry points, and the entry points' faults.

    The first dictionary goes by the backend's name. The second has what is wrong with each entry
    point that cannot be used, by that entry point's name.
    """
    builtins = builtin_backends()
    installed: dict[str, BackendRef] = {}
    broken = {}
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            refs = {ref.name: ref for ref in _declared_in_worker(entry.value)}
            for name, ref in refs.items():
                if name in builtins or installed.get(name, ref) != ref:
                    raise InputError(
                        f"{entry.value}: another backend is named {name!r} too; rename it"
                    )
            installed |= refs
        except InputError as error:
            broken[entry.name] = str(error)
    return installed, broken


def find_backends(names_or_paths: Iterable[str]) -> list[BackendRef]:
    """Returns the backends that these names and paths stand for, each once.

    A path gives all the backends in its file, and "all" gives every built-in and installed one. Of
    the latter, a library's name gives that library's, "stiff" gives those that are made for stiff
    problems, and "baseline" gives the baselines.
    """
    builtins = builtin_backends()
    backends: dict[str, BackendRef] = {}
    for asked in names_or_paths:
        if asked in builtins:
            refs = [builtins[asked]]
        elif asked.endswith(".py"):
            refs = _declared_in_worker(Path(asked).resolve())
            note_inputs(refs[0].file.parent / name for name in refs[0].sources().files)
        else:
            refs = _by_name(asked, builtins)
        for ref in refs:
            if backends.setdefault(ref.name, ref) != ref:
                raise InputError(f"{asked}: another backend is named {ref.name!r} too; rename one")
    return list(backends.values())


def _by_name(asked: str, builtins: dict[str, BackendRef]) -> list[BackendRef]:
    installed, broken = installed_backends()
    known = builtins | installed
    if asked == "all":
        return list(known.values())
    if asked in installed:
        return [installed[asked]]
    if asked in broken:
        raise InputError(broken[asked])
    groups = by_library(known.values()) | {
        "stiff": [ref for ref in known.values() if ref.stiff],
        "baseline": [ref for ref in known.values() if ref.is_baseline],
    }
    if asked not in groups:
        raise InputError(f"unknown backend {asked!r}; {suggest(asked, [*known, *groups])}")
    return groups[asked]


def by_library(backends: Iterable[BackendRef]) -> dict[str, list[BackendRef]]:
    """Returns each library's backends, in the order in which they were given."""
    libraries: dict[str, list[BackendRef]] = {}
    for backend in backends:
        libraries.setdefault(backend.library, []).append(backend)
    return libraries


@cache
def _declared_in_worker(source: Path | str) -> list[BackendRef]:
    """Reads what a backend file or an entry point declares, in a process of its own.

    A user's code may hang, exit or set a framework up when it is imported.
    """
    if isinstance(source, Path) and not source.is_file():
        raise InputError(f"{source}: there is no such backend file")
    note = threading.Timer(
        _TELL_AFTER_S, tell, [f"{source}: is still loading (at most {_LOADING_S:g} s)"]
    )
    note.start()
    try:
        return call(partial(declared_in, source), Limits(_LOADING_S, None))
    except WorkerFailure as failure:
        if failure.status == "timeout":
            cause = f"it was still running after {_LOADING_S:g} s; do slow work inside build"
        else:
            cause = failure.explained.partition("; raise")[0]  # no flag raises these limits
        raise InputError(f"{source}: cannot be loaded: {cause}") from None
    finally:
        note.cancel()


def forget_backends() -> None:
    """Forgets what has been read, for a process that outlives an edit, as a notebook's does."""
    _declared_in_worker.cache_clear()
    installed_backends.cache_clear()
    forget_files()


def suits(backend: BackendRef, problem: Problem) -> bool:
    """Tells whether the backend may enter a run on this problem without being asked for by name.

    A network may only where the problem has an `energy` to judge it by.
    """
    return not backend.is_network or problem.model.energy_node is not None


def default_backends(problem: Problem) -> list[BackendRef]:
    """Returns the backends that run on a problem when none are named.

    Those are the core solvers, the networks, and on a stiff problem each installed stiff solver. A
    PEtab problem gets the stiff ones alone.
    """

    def enters(ref: BackendRef) -> bool:
        if ref.is_network:
            return suits(ref, problem)
        is_core = ref.name in CORE_SOLVERS
        if ref.stiff:
            return problem.stiff and (is_core or all(map(is_installed, modules_of(ref))))
        return is_core and not problem.is_nominal

    return list(filter(enters, builtin_backends().values()))
