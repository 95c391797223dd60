"""The backend that gives one fit soonest, compiling included."""

from odearena.catalog import BackendRef, builtin_backends
from odearena.errors import UnavailableError, UnsupportedError
from odearena.frameworks import runtime
from odearena.model.graph import Graph
from odearena.model.problem import Problem
from odearena.reference.survey import Survey

_COMPILING_S = 5.0  # for each layout of experiment
_JACOBIANS = 20  # in a usual fit
_STEP_S = 60e-6  # of LSODA on a small model, for each step that the reference's survey took


def candidates(problem: Problem, survey: Survey, device: str) -> list[BackendRef]:
    """The fastest that suits and is installed, and then one to fall back on."""
    builtins = builtin_backends()
    graph, count = Graph(problem.model.nodes), len(problem.model.parameters)
    rate = [graph.nodes[node] for node in graph.needed(problem.model.rate_nodes)]
    size = sum(15 + node.size / 100 if node.shape else 1 for node in rate)  # a NumPy call is dear
    plain_s = _JACOBIANS * (2 * count + 1) * survey.steps * _STEP_S * (1 + size / 50)
    layouts = len({each.layout for each in problem.experiments})

    names = ["scipy-lsoda-fd", "casadi-cvodes" if survey.stiff else "scipy-fd"]
    if device != "cpu":
        names = ["diffrax-kvaerno5" if survey.stiff else "diffrax-tsit5"]
    elif survey.switches_move:  # only differences see a switch move with the parameters
        names = ["scipy-lsoda-fd"] if survey.stiff else ["scipy-fd", "scipy-lsoda-fd"]
    elif survey.stiff:
        restarts = sum(len(each.levels) for each in problem.experiments)
        names = names[::-1] if plain_s > 1 and restarts < 200 else names
    elif plain_s > _COMPILING_S * layouts:
        compiled = ["numba-dopri5"] * (count <= 200) + [
            "diffrax-tsit5" + "-forward" * (count <= 20)
        ]
        names = [*[name for name in compiled if _is_usable(builtins[name], device)][:1], names[0]]
    found = [builtins[name] for name in names]
    return [each for each in found if _is_usable(each, device)] or found[:1]


def _is_usable(backend: BackendRef, device: str) -> bool:
    try:
        runtime.require_usable(backend.load(), device, "float64")
    except (UnavailableError, UnsupportedError):
        return False
    return True
