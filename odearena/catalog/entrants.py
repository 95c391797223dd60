"""The backends with which each library enters the race on a user's problem."""

from odearena.base.requirements import extra_installs, is_installed
from odearena.catalog.backend_ref import BackendRef
from odearena.catalog.backends import builtin_backends, installed_backends, suits
from odearena.model.problem import Problem
from odearena.programs.runtime import modules_of

# Forward sensitivities and differences cost a solve for each parameter, and an adjoint a few
# solves in all. Between these two numbers of parameters either may win, so both enter.
_ADJOINT_FROM = 8
_FORWARD_UP_TO = 150
# JAX's forward mode falls behind its reverse mode much sooner.
_JAX_FORWARD_UP_TO = 16
# Up to this many, a library that is seldom ahead still costs little to try.
_FEW_PARAMETERS = 30
# From this many experiments on, solving them all in one call decides the race.
_MANY_EXPERIMENTS = 8
# From this many states on, a Jacobian's band matters, and a Taylor series takes long to compile.
_MANY_STATES = 100
# These compile for many seconds, and win only if the reference finds the problem stiff.
ONLY_IF_STIFF = ("diffrax-kvaerno5", "diffrax-kvaerno5-forward", "cyrk-lsoda")
# The libraries of the extras that most often win.
_USUAL_WINNERS = {"casadi": "casadi", "diffsol": "pydiffsol", "heyoka": "heyoka"}


def entrants(problem: Problem) -> list[BackendRef]:
    """Returns the installed backends that suit the problem, in the order in which to try them.

    An early leader lets the race drop the slow ones early. Other packages' backends all enter.
    """
    builtins = builtin_backends()
    refs = [builtins[name] for name in _suited(problem)]
    refs += [ref for ref in builtins.values() if ref.is_network]
    refs += installed_backends()[0].values()

    def enters(ref: BackendRef) -> bool:
        if ref.is_network:
            return suits(ref, problem)
        if problem.stiff and not ref.stiff:
            return False
        return all(map(is_installed, modules_of(ref)))

    return list(filter(enters, refs))


def absent_winners() -> list[str]:
    """Returns the extras that are not installed, although their libraries often win."""
    return [
        extra
        for extra, module in _USUAL_WINNERS.items()
        if not is_installed(module) and extra_installs(extra, module)
    ]


def _suited(problem: Problem) -> list[str]:
    parameters = max(_parameters_of_one_solve(problem), 1)
    forward = parameters <= _FORWARD_UP_TO
    adjoint = parameters >= _ADJOINT_FROM
    jax_forward = parameters <= _JAX_FORWARD_UP_TO
    is_large = len(problem.model.states) >= _MANY_STATES
    has_many = len(problem.experiments) >= _MANY_EXPERIMENTS
    is_small = parameters <= _FEW_PARAMETERS and not has_many
    long_shot = forward and (is_small or problem.stiff)
    wanted = {
        "diffsol-bdf": forward and (parameters <= _FEW_PARAMETERS or problem.stiff),
        "diffsol-bdf-adjoint": adjoint,
        "diffsol-tsit45": parameters <= _FEW_PARAMETERS,
        "diffsol-tsit45-adjoint": adjoint,
        "heyoka-taylor": forward and not is_large,
        "casadi-rk4-jit": forward,
        "casadi-rk4": True,
        "casadi-cvodes": long_shot,
        "casadi-cvodes-adams": long_shot,
        "casadi-cvodes-adjoint": adjoint and (problem.stiff or not has_many),
        "scipy-lsoda-fd": forward,
        "scipy-vode-fd": forward and is_large,
        "jax-odeint": True,
        "diffrax-tsit5-forward": jax_forward,
        "diffrax-tsit5-sensitivities": jax_forward,
        "diffrax-tsit5": True,
        "diffrax-dopri8-fixed": adjoint or has_many,
        "diffrax-kvaerno5-forward": jax_forward,
        "diffrax-kvaerno5": not jax_forward,
        "heyoka-taylor-unrolled": forward and adjoint and not is_large,
        "torchdiffeq-backprop": True,
        "torchode-tsit5": True,
        "numba-dopri5": forward,
        "cyrk-dop853": is_small,
        "cyrk-lsoda": forward,
    }
    names = [name for name, is_wanted in wanted.items() if is_wanted]
    if not is_small and not problem.stiff:  # JAX usually leads, and the others take long to lose
        names.sort(key=lambda name: not name.startswith(("diffrax", "jax")))
    return names


def _parameters_of_one_solve(problem: Problem) -> int:
    """A backend sees only one experiment's parameters."""
    return max(
        len(problem.parameters) if experiment.places is None else len(experiment.places)
        for experiment in problem.experiments
    )
