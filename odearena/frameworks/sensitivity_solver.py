"""From a library's states and sensitivities to a Solver: the loss and the chain rule."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from odearena.backend import Solver
from odearena.frameworks.chaining import chained
from odearena.frameworks.restarts import trajectory, with_slopes
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.problem import Model

_Loss = Callable[[Array, Array], tuple[float, Array]]


def sensitivity_solver(
    prepare: Callable[[Model, bool], Any],
    model: Model,
    experiment: Experiment,
    *,
    resumes: bool = False,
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
    """
    prepare = prepare if resumes else partial(chained, prepare)
    span, shape = float(np.ptp(experiment.times)), experiment.readings.shape
    unit = 1.0 if resumes and 0.1 <= span <= 100 else span
    make = partial(trajectory, prepare, model, experiment, unit)
    rows, sizes = experiment.rows, np.array([each.size for each in model.parameters])
    times, inputs = experiment.times[rows], experiment.inputs[rows]
    nodes = [model.nodes[root] for root in model.output_nodes]
    states = [int(node.value) for node in nodes] if all(n.op == "y" for n in nodes) else []
    picks = rows[:, None] * len(model.states) + np.array(states, int)
    is_block = states == [*range(shape[1])] and (np.diff(rows) == 1).all()
    block = (slice(rows[0], rows[-1] + 1), slice(shape[1]))
    is_quadratic = bool(states) and not any(each.log or each.period for each in model.noise)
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
        loss_and_gradient=of_states if is_quadratic else in_general,
        residuals_and_jacobian=jacobian,
    )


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
