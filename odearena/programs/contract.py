"""The contract between the harness and a solver library.

In the shapes, an experiment has T times, R rows of readings and K observed columns. The model has
N states and P fitted parameters. A batch or a Stack has B members.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from odearena.model.arrays import Array, Indices, Mask
from odearena.model.codegen import Framework
from odearena.model.experiment import Experiment
from odearena.model.model import Model


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to solve.

    Every backend of a comparison gets the same settings.

    Attributes:
        rtol: The relative tolerance.
        atol: The absolute tolerance, which is already scaled to the size of the states.
        max_steps: The number of steps after which a solve should fail.
        device: "cpu" or "gpu", with ":N" for another than the first.
        dtype: "float64" or "float32".
        sweep: Other tolerances will follow, so `Solver.with_tolerance` is worth its price.
        shared: Other experiments of this layout will follow, for `Solver.with_experiment`.
        problem_guess: The guess of all the problem's parameters, from which `experiment.own` picks
            those of one experiment. It is for choices such as a fixed step.
    """

    rtol: float
    atol: float
    max_steps: int
    device: str = "cpu"
    dtype: str = "float64"
    sweep: bool = False
    shared: bool = False
    problem_guess: Array | None = field(default=None, compare=False, repr=False)


class Work(NamedTuple):
    """What a call took, as far as the library tells.

    Attributes:
        steps: The steps of the forward solve, with the rejected ones. In a batch, it is the most
            that any member took.
        rate_evaluations: The calls of the model's rate.
    """

    steps: int | None = None
    rate_evaluations: int | None = None


class Adam(NamedTuple):
    """How to train. Adam moves x, which is each parameter or, where `log` is set, its logarithm.

    Attributes:
        start: The first x, (P,).
        lr: The learning rate.
        lower: The lower bounds of x, (P,).
        upper: The upper bounds of x, (P,).
        log: Which parameters are on a log scale, (P,).
    """

    start: Array
    lr: float
    lower: Array
    upper: Array
    log: Mask


class TrainingSteps(NamedTuple):
    """A training that is under way.

    Attributes:
        step: Takes one step on the mean over the readings of the given members of the stack, and
            returns that loss.
        state: Returns x, and Adam's running mean of the gradient by x.
    """

    step: Callable[[Indices], float]
    state: Callable[[], tuple[Array, Array]]


class Driver(Protocol):
    """A library's call on one experiment or one Stack, in a form that can be exported.

    A driver is a dataclass whose fields hold only data, the model's printed functions, and
    functions and dataclasses from the top level of a file, or partials of these. A worker times
    its methods, and `odearena export` writes out their source and the fields' values.
    `dataclasses.replace` with another experiment gives a driver whose `states` are of that one.

    A driver whose framework can differentiate also has `objective(p)`, which gives its loss on the
    experiment's own readings. It takes all the problem's parameters, in that framework's array.
    """

    experiment: Experiment
    steps: int  # of the latest solve, or 0 if the library does not tell

    def place(self, readings: Array, weights: Array) -> Any:
        """Gives the data in the form that `loss_and_gradient` takes, and on its device."""

    def loss_and_gradient(self, p: Array, data: Any) -> tuple[float, Array]:
        """Gives Σ weights × residuals², and its gradient in the shape of p."""

    def states(self, p: Array) -> Array:
        """Gives the states at the experiment's times, (T, N) or (T, B, N)."""


@dataclass(frozen=True, kw_only=True)
class Solver:
    """One model and one experiment as functions, with NumPy arrays in and out.

    `p` holds the fitted parameters, (P,). `readings` and `weights` have the shape of the
    experiment's, (R, K). A function does its work at every call, and keeps no answer for a later
    one. It returns only when its result is complete and on the host, and raises SolverError if it
    knows that the solve failed.

    For a Stack, the members are a second axis, as in (R, B, K). The loss is the sum over all of
    them, and each member's Jacobian is by its own p.

    Attributes:
        outputs: `outputs(p)` gives the observed quantities, (R, K).
        loss_and_gradient: `loss_and_gradient(p, readings, weights)` gives Σ weights × residuals²,
            and its gradient, (P,).
        residuals_and_jacobian: With the same arguments, it gives the residuals without their
            weights, (R, K), and their Jacobian, (R, K, P).
        ran_on: Gives the device that held the latest result, spelt as in Settings.
        batch_outputs: Is `outputs` for p of shape (B, P), by the library's own batching. Its result
            has a leading axis. Without it, the harness loops over the members.
        batch_loss_and_gradient: Is the same for `loss_and_gradient`.
        work: Gives the Work of the latest call. Without it, the harness counts the calls of the
            model's rate.
        with_tolerance: `with_tolerance(rtol, atol)` gives the same solver at another tolerance,
            and shares what is compiled. Without it, the harness builds another.
        with_experiment: Does the same for an experiment of the same `layout`, or for a stack of
            some of its own stack's members.
        batching: Says in a few words how it solves the members of a stack, such as "vmap".
        descent: Starts a training on a stack with the framework's own optimiser. `jax_solver` and
            `torch_solver` supply it. Without it, the harness takes Adam's steps in NumPy.
        driver: Gives the Driver that does this solver's work, for `odearena export` to write. The
            helpers such as `jax_solver` supply it. Without it, the backend cannot be exported.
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
    descent: Callable[[Adam], TrainingSteps] | None = None
    driver: Callable[[], Driver] | None = None


@dataclass(frozen=True, kw_only=True)
class FunctionSolver:
    """How a backend solves the field of a script in its own framework, as the script wrote it.

    A backend without one solves the field's graph, as one of another framework does.

    Attributes:
        make: Gives the library's solve of one smooth problem, as `jax_solver`, `torch_solver` or
            `difference_solver` takes it. Its `p` holds the arrays to differentiate by.
        spelling: The same call as a user would write it. It may have {rtol} and {atol} in it.
        is_forward: It is differentiated in forward mode.
        own_steps: Each member of a batch takes steps of its own, under `vmap` in JAX. Otherwise
            members with the same times are one large state.
    """

    make: Callable[[], Any]
    spelling: str
    is_forward: bool = False
    own_steps: bool = False

    def takes_one_state(self, is_aligned: bool) -> bool:
        return is_aligned and not self.own_steps


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """What a file lists in `BACKENDS`: a Backend or an Estimator.

    The file imports its library only inside functions, so that it can be listed without it.

    Attributes:
        name: The name for `-b` and for the tables.
        description: One line for `odearena list`.
        framework: "numpy", "jax" or "torch". It decides the devices, the dtypes and how the process
            is set up.
        requires: The modules that are imported before any clock starts.
    """

    name: str
    description: str = ""
    framework: Framework = "numpy"
    requires: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Backend(Plugin):
    """One library, with one method and one way to get gradients.

    A backend does not time, score, optimise or add up experiments. Besides the attributes below, it
    has a `name`, a `description`, a `framework`, and the modules that it `requires`.

    Attributes:
        build: `build(model, experiment, settings)` gives the Solver.
        caveat: A known way in which it goes silently wrong. The report shows it when it has.
        stiff: It is made for stiff problems, and joins their default run.
        events: It applies the jumps of `model.events`.
        fitted_switches: Its gradient follows the `timed_switches`.
        floor: It is a baseline. Tables give times as multiples of the fastest baseline's.
        stacks: `build` also takes a Stack. If it raises UnsupportedError for one, the harness tries
            stacks that are aligned, and then single experiments.
        any_layout: Its `with_experiment` takes an experiment of any layout, as long as both or
            neither have an input with a ramp.
        on_functions: How it solves a script's own function, if it can.
    """

    build: Callable[[Model, Experiment, Settings], Solver]
    caveat: str = ""
    stiff: bool = False
    events: bool = False
    fitted_switches: bool = False
    floor: bool = False
    stacks: bool = False
    any_layout: bool = False
    on_functions: FunctionSolver | None = None
