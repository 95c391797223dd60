"""The contract between the harness and a solver library."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from odearena.model.arrays import Array, Indices
from odearena.model.codegen import Framework
from odearena.model.experiment import Experiment
from odearena.model.model import Model


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to solve. Every backend gets the same."""

    rtol: float
    atol: float
    max_steps: int
    device: str = "cpu"  # "cpu" or "gpu", with ":N" for another than the first
    dtype: str = "float64"
    sweep: bool = False  # other tolerances will follow, so `with_tolerance` is worth its price
    shared: bool = False  # other experiments of this layout will follow, for `with_experiment`


class Work(NamedTuple):
    """What a call took, as far as the library tells."""

    steps: int | None = None  # of the forward solve, rejected ones too; in a batch, the most
    rate_evaluations: int | None = None


class Adam(NamedTuple):
    """How to train. The coordinates x are the parameters, or for some their logarithms."""

    start: Array
    lr: float
    lower: Array
    upper: Array
    log: Any  # a flag for each


class Descent(NamedTuple):
    """A training under way.

    step(members): one step on the mean over those members' readings. It gives that loss.
    state(): x, and Adam's running mean of the gradient by x.
    """

    step: Callable[[Indices], float]
    state: Callable[[], tuple[Array, Array]]


@dataclass(frozen=True, kw_only=True)
class Solver:
    """One model and one experiment as functions, NumPy in and NumPy out.

    `p` holds the fitted parameters, and `readings` and `weights` are shaped like the experiment's.
    A function does its work at every call, and keeps no answer for a later one. It returns only
    when its result is complete and on the host, and raises SolverError if it knows that the solve
    failed.

    outputs(p): the observed quantities, (R, K).
    loss_and_gradient(p, readings, weights): Σ weights × residuals², and its gradient, (P,).
    residuals_and_jacobian(p, readings, weights): unweighted, (R, K) and (R, K, P).
    ran_on(): the device that held the latest result, spelt as in Settings.
    batch_outputs, batch_loss_and_gradient: for p of shape (B, P), with the library's own batching.
        Their results have a leading axis. Without them, the harness loops over the members.
    work(): of the latest call. Without it, the harness counts the calls of the model's rate.
    with_tolerance(rtol, atol): the same solver, sharing what is compiled. Without it, the harness
        builds another.
    with_experiment(experiment): the same for an experiment of the same `layout`, or for a stack
        of some of its own stack's members.

    For a Stack, the members are a second axis: (R, B, K). The loss is the sum over all of them, and
    each member's Jacobian is by its own p.

    batching: how it solves a stack's members, in a few words, such as "vmap".
    descent(adam): trains on a stack with the framework's own optimiser. `jax_solver` and
        `torch_solver` supply it. Without it, the harness takes Adam's steps in NumPy.
    """

    outputs: Callable[[Array], Array]
    loss_and_gradient: Callable[[Array, Array, Array], tuple[float, Array]]
    residuals_and_jacobian: Callable[[Array, Array, Array], tuple[Array, Array]] | None = None
    ran_on: Callable[[], str] = lambda: "cpu"
    batch_outputs: Callable[[Array], Array] | None = None
    batch_loss_and_gradient: Callable[[Array, Array, Array], tuple[Array, Array]] | None = None
    work: Callable[[], Work] | None = None
    with_tolerance: "Callable[[float, float], Solver] | None" = None
    with_experiment: "Callable[[Experiment], Solver] | None" = None
    batching: str = "library"
    descent: Callable[[Adam], Descent] | None = None


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """What a file lists in `BACKENDS`: a Backend or an Estimator.

    The file imports its library inside `build` only, so that it can be listed without it.
    """

    name: str
    description: str = ""
    framework: Framework = "numpy"  # decides the devices, the dtypes and the process's set-up
    requires: tuple[str, ...] = ()  # modules, imported before any clock starts


@dataclass(frozen=True, kw_only=True)
class Backend(Plugin):
    """One library, one method, one way to get gradients.

    A backend does not time, score, optimise or add up experiments.
    """

    build: Callable[[Model, Experiment, Settings], Solver]
    caveat: str = ""  # a known way in which it goes silently wrong, shown when it has
    stiff: bool = False  # it is made for stiff problems, and joins their default run
    events: bool = False  # it applies the jumps of `model.events`
    fitted_switches: bool = False  # its gradient follows the `timed_switches`
    floor: bool = False  # it is a baseline: tables give times as multiples of the fastest one's
    # `build` also takes a Stack. For one that it raises UnsupportedError on, the harness tries
    # stacks that are aligned, and then single experiments.
    stacks: bool = False
    # What `odearena export` fills a built-in backend's template with. It takes what `build` takes.
    program: Callable[[Model, Experiment, Settings], dict[str, Any]] | None = None
