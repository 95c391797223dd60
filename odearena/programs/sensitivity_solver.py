"""From a library's states and sensitivities to a Solver: the loss and the chain rule.

Where a library cannot restart, the state at a restart and the inputs become further parameters.
If A is a stretch's sensitivity to p and B that to its first state, the whole solve's is A + B s,
where s is that at the restart.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.graph import Graph
from odearena.model.model import Model, Parameter
from odearena.programs.contract import Solver
from odearena.programs.restarts import (
    Prepare,
    Solve,
    Stretch,
    Trajectory,
    only_equations,
    trajectory,
    with_slopes,
)

_Loss = Callable[[Array, Array], tuple[float, Array]]
PrepareAfresh = Callable[[Model, bool], Callable[[Array, Array], tuple[Array, Any]]]


def sensitivity_solver(
    prepare: Callable[[Model, bool], Any],
    model: Model,
    experiment: Experiment,
    *,
    resumes: bool = False,
    shared: bool = False,
    only_dynamic: bool = False,
) -> Solver:
    """`prepare(model, sensitivities)` compiles a model, and gives `solve(times, p)`.

    From the model's initial state at the first time, `solve` gives the states at all the times,
    (T, N), and their sensitivities to p, (T, N, P). Without `sensitivities`, those are None.

    The model that `prepare` gets has only an initial state and a rate, and no inputs. It is scaled
    so that time goes from 0 to 1 and, for sensitivities, each parameter is near 1. Inputs, events,
    switches at fitted times and the residuals are all seen to here. If that takes restarts, the
    state at a restart and the inputs are among its parameters.

    A library that `resumes` from any state and sensitivities is spared those parameters. Its model
    may have inputs, and it gives `solve(stretches, y, s, p)`. A stretch is its times and its
    constant inputs, and begins where the one before ends. From y, (N,), and s, (N, P), `solve`
    gives the same two arrays at all these times, each once. A record that lasts from 0.1 to 100
    keeps its unit of time, since the factor costs a Taylor method up to a fifth.

    With `shared`, as in the settings, an experiment's start and inputs are not compiled in, and
    other experiments use the same code. For a library that `resumes`, that costs nothing.

    With `only_dynamic`, the model for sensitivities has only the parameters in `model.dynamic`.
    """
    prepare = prepare if resumes else partial(chained, prepare)
    make = partial(_solver, resumes=resumes, shared=shared, only_dynamic=only_dynamic)
    if not shared:
        return make(prepare, model, experiment)
    once = cache(prepare)

    def solver_for(experiment: Experiment) -> Solver:
        return replace(make(once, model, experiment), with_experiment=solver_for)

    return solver_for(experiment)


def _solver(
    prepare: Prepare,
    model: Model,
    experiment: Experiment,
    *,
    resumes: bool,
    shared: bool,
    only_dynamic: bool,
) -> Solver:
    span, shape = float(np.ptp(experiment.times)), experiment.readings.shape
    unit = 1.0 if resumes and 0.1 <= span <= 100 else span
    make = partial(
        _of_dynamic if only_dynamic else trajectory, prepare, model, experiment, unit, shared=shared
    )
    rows, sizes = experiment.rows, np.array([each.size for each in model.parameters])
    times, inputs = experiment.times[rows], experiment.inputs[rows]
    nodes = [model.nodes[root] for root in model.output_nodes]
    states = [int(node.value) for node in nodes] if all(n.op == "y" for n in nodes) else []
    picks = rows[:, None] * len(model.states) + np.array(states, int)
    is_block = states == [*range(shape[1])] and (np.diff(rows) == 1).all()
    block = (slice(rows[0], rows[-1] + 1), slice(shape[1]))
    is_plain = not (model.fits_sigma or any(each.log or each.period for each in model.noise))
    observe = model.functions("numpy").outputs
    slopes_of = cache(lambda: with_slopes(model, model.residual_nodes, ", readings, weights"))
    kept: tuple[Any, Any, Any] = (None, None, None)
    plain: Any = None  # each is compiled when it is first needed
    sensitive: Any = None

    def outputs(p: Array) -> Any:
        nonlocal plain
        plain = plain or make(sensitivities=False)
        ys = plain(p)[0]
        if is_block:
            return ys[block]
        return ys.take(picks) if states else observe(times, ys[rows], inputs, p)

    def jacobian(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
        nonlocal sensitive
        sensitive = sensitive or make(sensitivities=True)
        ys, ss = sensitive(p)
        values, slopes = slopes_of()(ss[rows], times, ys[rows], inputs, p, readings, weights)
        return values, slopes / sizes

    def in_general(p: Array, readings: Array, weights: Array) -> tuple[float, Array]:
        values, slopes = jacobian(p, readings, weights)
        weighted = (weights * values).ravel()
        return float(weighted @ values.ravel()), 2 * weighted @ slopes.reshape(len(weighted), -1)

    def of_states(p: Array, readings: Array, weights: Array) -> tuple[float, Array]:
        nonlocal kept, sensitive
        if kept[0] is not readings or kept[1] is not weights:
            sensitive = sensitive or make(sensitivities=True)
            loss = _quadratic(model, picks, readings, weights, len(experiment.times))
            is_fixed = not (readings.flags.writeable or weights.flags.writeable)
            kept = (readings, weights, loss) if is_fixed else (None, None, loss)
        return kept[2](*sensitive(p))  # type: ignore[no-any-return]

    return Solver(
        outputs=outputs,
        loss_and_gradient=of_states if states and is_plain else in_general,
        residuals_and_jacobian=jacobian,
    )


def _of_dynamic(prepare: Prepare, model: Model, *where: Any, **how: Any) -> Trajectory:
    """The library is given only the parameters that the state depends on."""
    places, graph, count = model.dynamic, Graph(), len(model.parameters)
    if len(places) in (0, count) or not how["sensitivities"]:
        return trajectory(prepare, model, *where, **how)
    old = Graph(model.nodes)
    for name, length in (("y", len(model.states)), ("u", old.length("u")), ("p", len(places))):
        if length:
            graph.variable(name, 0, (length,))

    def leaf(node: int) -> int | None:
        op, _, start, shape, _ = old.nodes[node]
        return graph.variable("p", places.index(int(start)), shape) if op == "p" else None

    initial, rate, jumps = (
        graph.copied(old, roots, leaf)
        for roots in (model.initial_nodes, model.rate_nodes, model.jump_nodes)
    )
    parameters = tuple(model.parameters[k] for k in places)
    own = replace(only_equations(model, graph, initial, rate), jump_nodes=tuple(jumps))
    solve = trajectory(prepare, replace(own, parameters=parameters), *where, **how)

    def of_all(p: Array) -> tuple[Array, Array]:
        ys, ss = solve(p[places])
        whole = np.zeros((*ys.shape, count))
        whole[..., places] = ss
        return ys, whole

    return of_all


def _quadratic(model: Model, picks: Any, readings: Array, weights: Array, times: int) -> _Loss:
    """Where states are read directly, the loss is Σ w (y − mean)² and the replicates' scatter."""
    with np.errstate(all="ignore"):
        each = np.where(weights > 0, weights / model.spreads(readings) ** 2, 0.0)
    shape = (times, len(model.states))
    w, total = (
        np.bincount(picks.ravel(), x.ravel(), np.prod(shape)) for x in (each, each * readings)
    )
    mean = np.divide(total, w, out=np.zeros_like(w), where=w > 0)
    scatter = float(np.vdot(each, (readings - mean[picks]) ** 2))
    w, mean = w.reshape(shape), mean.reshape(shape)
    factors = np.array([2 / each.size for each in model.parameters])

    def loss(ys: Array, ss: Array) -> tuple[float, Array]:
        misfit = ys - mean
        weighted = (w * misfit).ravel()
        gradient = weighted.dot(ss.reshape(len(weighted), -1))
        return weighted.dot(misfit.ravel()) + scatter, gradient * factors

    return loss


def chained(prepare: PrepareAfresh, model: Model, sensitivities: bool) -> Solve:
    count = len(model.parameters)
    n = len(model.states)
    restarts = "y" in Graph(model.nodes).depends_on(model.initial_nodes)
    solve = prepare(_with_start_as_parameters(model) if restarts else model, sensitivities)

    def once(stretches: list[Stretch], y: Array, s: Any, p: Array) -> tuple[Array, Any]:
        return solve(stretches[0][0], p)

    def in_turn(stretches: list[Stretch], y: Array, s: Any, p: Array) -> tuple[Array, Any]:
        ys = [y]
        ss = [s]
        extended = np.concatenate([p, y, stretches[0][1]])
        # Filling these in place is quicker than joining them anew for each stretch.
        start = extended[count : count + n]
        inputs = extended[count + n :]
        for times, u in stretches:
            start[:] = ys[-1]
            inputs[:] = u
            found, by = solve(times, extended)
            if len(times) == 2:  # as after each row of a stepped input, where this is quicker
                ys.append(found[1])
                if sensitivities:
                    ss.append(by[1, :, :count] + by[1, :, count : count + n].dot(ss[-1]))
            else:
                ys.extend(found[1:])
                if sensitivities:
                    ss.extend(by[1:, :, :count] + by[1:, :, count : count + n] @ ss[-1])
        return np.array(ys), np.array(ss) if sensitivities else None

    return in_turn if restarts else once


def _with_start_as_parameters(model: Model) -> Model:
    """Its parameters are p, the initial state and u, and it has no inputs."""
    old, graph, count, n = Graph(model.nodes), Graph(), len(model.parameters), len(model.states)
    further = [Parameter(f"further{k}", 1.0) for k in range(n + old.length("u"))]
    graph.variable("y", 0, (n,))
    graph.variable("p", 0, (count + len(further),))

    def leaf(node: int) -> int | None:
        op, _, start, shape, _ = old.nodes[node]
        return graph.variable("p", count + n + int(start), shape) if op == "u" else None

    initial = [graph.variable("p", count + k) for k in range(n)]
    made = only_equations(model, graph, initial, graph.copied(old, model.rate_nodes, leaf))
    return replace(made, parameters=(*model.parameters, *further))
