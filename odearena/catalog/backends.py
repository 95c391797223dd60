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
    *("diffrax-tsit5", "jax-odeint", "scipy-fd", "torchdiffeq-adjoint"),
    *("casadi-cvodes", "diffrax-kvaerno5", "scipy-lsoda-fd"),
)
# For a study, by whether the problem is stiff. They have nothing to compile.
PLAIN_SOLVER = {False: "scipy-fd", True: "scipy-lsoda-fd"}
_FIRST_WORD_S, _LOADING_S = 10.0, 60.0


def builtin_backends() -> dict[str, BackendRef]:
    files = sorted(builtin_folder("backends").glob("[!_]*.py"))
    refs = [ref for file in files for ref in declared_in(file)]
    return {ref.name: ref for ref in sorted(refs, key=lambda ref: ref.is_network)}


@cache
def installed_backends() -> tuple[dict[str, BackendRef], dict[str, str]]:
    """Those of other packages' entry points, and what is wrong with each that cannot be used."""
    found: dict[str, BackendRef] = {}
    broken, builtins = {}, builtin_backends()
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            refs = {ref.name: ref for ref in _declared_in_worker(entry.value)}
            if taken := [n for n, ref in refs.items() if n in builtins or found.get(n, ref) != ref]:
                raise InputError(
                    f"{entry.value}: another backend is named {taken[0]!r} too; rename it"
                )
            found |= refs
        except InputError as error:
            broken[entry.name] = str(error)
    return found, broken


def find_backends(names_or_paths: Iterable[str]) -> list[BackendRef]:
    """A path gives all the backends in its file, and "all" every built-in and installed one.

    "stiff" gives those of them that are made for stiff problems.
    """
    builtins = builtin_backends()
    found: dict[str, BackendRef] = {}
    for asked in names_or_paths:
        if asked in builtins:
            refs = [builtins[asked]]
        elif asked.endswith(".py"):
            refs = _declared_in_worker(Path(asked).resolve())
            note_inputs(refs[0].file.parent / name for name in refs[0].sources().files)
        else:
            refs = _by_name(asked, builtins)
        for ref in refs:
            if found.setdefault(ref.name, ref) != ref:
                raise InputError(f"{asked}: another backend is named {ref.name!r} too; rename one")
    return list(found.values())


def _by_name(asked: str, builtins: dict[str, BackendRef]) -> list[BackendRef]:
    installed, broken = installed_backends()
    if asked == "all" or asked in installed:
        return [ref for ref in (builtins | installed).values() if asked in ("all", ref.name)]
    if asked == "stiff":
        return [ref for ref in (builtins | installed).values() if ref.stiff]
    advice = suggest(asked, builtins | installed)
    raise InputError(broken.get(asked) or f"unknown backend {asked!r}; {advice}")


@cache
def _declared_in_worker(source: Path | str) -> list[BackendRef]:
    """A user's code may hang, exit or set a framework up when it is imported."""
    if isinstance(source, Path) and not source.is_file():
        raise InputError(f"{source}: there is no such backend file")
    word = threading.Timer(
        _FIRST_WORD_S, tell, [f"{source}: is still loading (at most {_LOADING_S:g} s)"]
    )
    word.start()
    try:
        return call(partial(declared_in, source), Limits(_LOADING_S, None))
    except WorkerFailure as failure:
        late = f"it was still running after {_LOADING_S:g} s; do slow work inside build"
        cause = late if failure.status == "timeout" else failure.explained.partition("; raise")[0]
        raise InputError(f"{source}: cannot be loaded: {cause}") from None
    finally:
        word.cancel()


def forget_backends() -> None:
    """For a process that outlives an edit of a backend file, as a notebook's does."""
    _declared_in_worker.cache_clear()
    installed_backends.cache_clear()
    forget_files()


def suits(backend: BackendRef, problem: Problem) -> bool:
    """Unasked, the networks enter only where a problem has an `energy` to judge them by."""
    return not backend.is_network or problem.model.energy_node is not None


def default_backends(problem: Problem) -> list[BackendRef]:
    """The core solvers, the networks, and on a stiff problem each installed stiff solver.

    A PEtab problem gets the stiff ones alone.
    """

    def enters(ref: BackendRef) -> bool:
        if ref.is_network:
            return suits(ref, problem)
        is_core = ref.name in CORE_SOLVERS
        if ref.stiff:
            return problem.stiff and (is_core or all(map(is_installed, modules_of(ref))))
        return is_core and not problem.is_nominal

    return list(filter(enters, builtin_backends().values()))
