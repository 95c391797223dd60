"""From a library that computes its own sensitivities to a Solver."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.arrays import Array
from odearena.model.codegen import Function, generate
from odearena.model.experiment import Experiment
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.model.timed_switches import timed_switches
from odearena.programs.contract import Solver
from odearena.programs.in_numpy import restarts, rewriting
from odearena.programs.in_numpy.batch_solver import (
    BatchMode,
    PrepareBatch,
    stack_solver,
    with_batches,
)
from odearena.programs.in_numpy.forms import observed_states, printed_sigmas, rescaling_for
from odearena.programs.in_numpy.restarts import Trajectory
from odearena.programs.in_numpy.sensitivity_driver import ChainRuleDriver, QuadraticDriver
from odearena.programs.lazy import Lazy
from odearena.programs.smooth import on_placed_data
from odearena.programs.stack import Stack

_Prepare = Callable[[Model, bool], Lazy]
_TrajectoryOf = Callable[[Experiment], Trajectory]


def sensitivity_solver(
    prepare: Callable[[Model, bool], Function | Lazy],
    model: Model,
    experiment: Experiment,
    *,
    resumes: bool = False,
    shared: bool = False,
    only_dynamic: bool = False,
    prepare_batch: PrepareBatch | None = None,
) -> Solver:
    """Makes a Solver from a library that solves one initial value problem with its sensitivities.

    `prepare(model, sensitivities)` compiles a model, and gives `solve(times, p)`. From the model's
    initial state at the first time, `solve` gives the states at all the times, (T, N), and their
    sensitivities to p, (T, N, P). Without `sensitivities`, those are None.

    The model that `prepare` gets has only an initial state and a rate, and no inputs. It is scaled
    so that time goes from 0 to 1 and, for sensitivities, each parameter is near 1. Inputs, events,
    switches at fitted times and the residuals are all seen to here. If that takes restarts, the
    state at a restart and the inputs are among its parameters.

    Args:
        prepare: Gives the library's `solve`, or a Lazy that makes it.
        model: The model that `build` was given.
        experiment: The experiment that `build` was given. With `prepare_batch`, it may be a Stack.
        resumes: The library can start from any state and sensitivities, and is spared those further
            parameters. Its model may have inputs, and it gives `solve(stretches, y, s, p)`. A
            stretch is its times and its constant inputs, and begins where the one before ends.
            From y, (N,), and s, (N, P), `solve` gives the same two arrays at all these times, each
            once. A record that lasts from 0.1 to 100 keeps its unit of time, since the factor costs
            a Taylor method up to a fifth.
        shared: As in the settings, other experiments will use the same code, so an experiment's
            start and inputs are not compiled in. For a library that `resumes`, that costs nothing.
        only_dynamic: The model for sensitivities has only the parameters in `model.dynamic`.
        prepare_batch: The library can solve W members at once, and resume them. It then gets
            batches of parameters, and stacks. `prepare_batch(model, sensitivities)` gives a dict
            with a function for each W that it offers. A batch gets the least W that holds all its
            members, or else the largest. Each thread calls that function once, to make its own
            `solve(stretches, y, s, p)`. That is as under `resumes`, but takes y, (W, N),
            s, (W, N, P), and p, (W, P), and gives new arrays of (T, W, N) and (T, W, N, P). If the
            members differ in them, a stretch's times are (T, W) and its inputs (W, U), and a
            member's times may then repeat. If any member fails, `solve` raises SolverError.

    Returns:
        A Solver, which can be exported if `prepare` gives no closure.
    """
    mode = BatchMode(prepare_batch, only_dynamic=only_dynamic) if prepare_batch else None
    if isinstance(experiment, Stack):
        if mode is None:
            raise UnsupportedError("it solves one experiment at a time")
        return stack_solver(mode, model, experiment)
    resuming: _Prepare = partial(_as_lazy, prepare)
    if not resumes:
        resuming = partial(_resuming, resuming)
    if shared:
        resuming = cache(resuming)

    def solver_for(experiment: Experiment) -> Solver:
        @cache
        def trajectory(sensitivities: bool) -> _TrajectoryOf:
            make = partial(_trajectory, resuming, experiment, resumes, sensitivities, shared)
            if sensitivities and only_dynamic and 0 < len(model.dynamic) < len(model.parameters):
                of_fewer = make(rewriting.with_dynamic_only(model))
                return partial(restarts.of_dynamic, trajectory=of_fewer, places=model.dynamic)
            return make(model)

        solver = _solver(trajectory, model, experiment)
        if mode:
            solver = with_batches(solver, mode, model, experiment)
        return replace(solver, with_experiment=solver_for) if shared else solver

    return solver_for(experiment)


def _as_lazy(prepare: Callable[[Model, bool], Any], model: Model, sensitivities: bool) -> Lazy:
    solve = prepare(model, sensitivities)
    return solve if isinstance(solve, Lazy) else Lazy(partial(unchanged, solve))


def unchanged(solve: Function) -> Function:
    return solve


def _resuming(prepare: _Prepare, model: Model, sensitivities: bool) -> Lazy:
    """Gives a library that cannot resume the form of one that can."""
    if "y" not in Graph(model.nodes).depends_on(model.initial_nodes):
        return Lazy(partial(restarts.once, prepare(model, sensitivities)))
    solve = prepare(rewriting.with_start_as_parameters(model), sensitivities)
    return Lazy(partial(restarts.chained, solve, sensitivities=sensitivities))


def _trajectory(
    prepare: _Prepare,
    experiment: Experiment,
    resumes: bool,
    sensitivities: bool,
    shared: bool,
    model: Model,
) -> _TrajectoryOf:
    """Chooses the simplest trajectory that the experiment allows, and has the library prepared."""

    def part(model: Model, name: str, roots: Sequence[int]) -> Function:
        if sensitivities:
            return rewriting.with_slopes(model, name, roots, "t, y, u, p")
        function = generate(
            Graph(model.nodes), roots, "t, y, u, p", "numpy", name=name, labels=model.labels
        )
        return partial(restarts.without_slopes, function)

    scaling = rescaling_for(model, experiment, resumes=resumes, sensitivities=sensitivities)
    switches = timed_switches(model, experiment)
    has_breaks = bool(switches or model.events)
    has_fixed_start = "p" not in Graph(model.nodes).depends_on(model.initial_nodes)

    if has_fixed_start and not has_breaks:
        initial = model.in_numpy(model.initial_nodes, "t, u, p")
        y0 = initial(scaling.t0, experiment.inputs[0], scaling.units)
        if len(experiment.levels) == 1 and not shared:
            _, u = scaling.stretch(experiment.segments[0])
            solve = prepare(rewriting.scaled(model, scaling, u, y0), sensitivities)
            scaling = replace(scaling, has_inputs=False)
        else:
            solve = prepare(rewriting.scaled(model, scaling, None, None), sensitivities)
        return partial(restarts.from_fixed_state, solve=solve, y0=y0, scaling=scaling)

    smooth = switches.smooth if switches else model
    arguments: dict[str, Any] = {
        "solve": prepare(rewriting.scaled(smooth, scaling, None, None), sensitivities),
        "initial": part(model, "initial", model.initial_nodes),
        "states": len(model.states),
        "scaling": scaling,
    }
    if model.events:
        arguments["jump"] = part(model, "jump", model.jump_nodes)
    if switches:
        switch_times = part(switches.times, "switch_times", switches.times.rate_nodes)
        rate = smooth.functions("numpy").rate
        arguments["switches"] = restarts.AcrossSwitches(switch_times, switches.number, rate)
    return partial(restarts.restarting if has_breaks else restarts.unbroken, **arguments)


def _solver(
    trajectory: Callable[[bool], _TrajectoryOf], model: Model, experiment: Experiment
) -> Solver:
    # A row of solves should not pay for translating the sensitivities, nor the other way round.
    shared: dict[str, Any] = {
        "trajectory": cache(lambda experiment: trajectory(True)(experiment)),
        "sizes": np.array([parameter.size for parameter in model.parameters]),
        "experiment": experiment,
    }

    @cache
    def slopes_of_residuals() -> Function:
        signature = "t, y, u, p, readings, weights"
        return rewriting.with_slopes(model, "residuals", model.residual_nodes, signature)

    general = ChainRuleDriver(**shared, residuals=lambda *at: slopes_of_residuals()(*at))
    driver: ChainRuleDriver | QuadraticDriver = general
    observed = observed_states(model)
    if sigmas := printed_sigmas(model):
        count = len(model.states)
        driver = QuadraticDriver(**shared, sigmas=sigmas, observed=observed, state_count=count)

    def with_all_made() -> ChainRuleDriver | QuadraticDriver:
        made = replace(driver, trajectory=trajectory(True))
        if isinstance(made, ChainRuleDriver):
            return replace(made, residuals=slopes_of_residuals())
        return made

    plain = Lazy(lambda: trajectory(False)(experiment))
    return Solver(
        outputs=_outputs(plain, model, experiment, observed),
        loss_and_gradient=on_placed_data(driver.loss_and_gradient, driver.place),
        residuals_and_jacobian=on_placed_data(general.residuals_and_jacobian, general.place),
        driver=with_all_made,
    )


def _outputs(
    plain: Lazy, model: Model, experiment: Experiment, observed: list[int]
) -> Callable[[Array], Array]:
    """A small solve takes microseconds, so states that are read directly are only picked out."""
    rows = experiment.rows
    if observed == list(range(len(model.columns))) and (np.diff(rows) == 1).all():
        block = (slice(rows[0], rows[-1] + 1), slice(len(observed)))
        return lambda p: plain.value(p)[0][block]
    if observed:
        picks = rows[:, None] * len(model.states) + np.array(observed)
        return lambda p: plain.value(p)[0].take(picks)
    times = experiment.times[rows]
    inputs = experiment.inputs[rows]
    outputs = model.functions("numpy").outputs
    return lambda p: outputs(times, plain.value(p)[0][rows], inputs, p)
