"""Checks what a model asserts along the reference's solution, between the readings too."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError
from odearena.model.arrays import Array, Mask
from odearena.model.derivative import push_forward
from odearena.model.experiment import Experiment, inputs_at
from odearena.model.features import (
    SAMPLES,
    SWITCHES,
    Features,
    depending,
    extent,
    subdivide,
    surface,
)
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.model.operations import COMPARISONS
from odearena.model.problem import Problem
from odearena.model.steady import settling_segments
from odearena.model.vectorised import vectorised
from odearena.reference.solver import ReferenceSolver
from odearena.reference.time_limit import ticker, with_goal
from odearena.reference.trajectory import Trajectory, epoch_of
from odearena.reference.warp import Warp

_TOL = 1e-10
# The solution is trusted to this share of each state, plus a part of its peak. A comparison that
# so small a change would turn counts as holding, as y >= 0 must where y decays to nothing.
_TRUSTED = 1e-8
_OF_ITS_PEAK = 1e-4
_INSIDE = SAMPLES.clip(1e-9, 1 - 1e-9)  # at a step's very ends, the state or an input may jump
_NUMBERS_AT_ONCE = 4_000_000
# dy has the states' peaks, and seed the time at which the experiment starts.
_SIGNATURE = "t, y, u, p, dy, seed"
_SHARED = ("p", "dy", "seed")


@with_goal("checking the model's assertions")
def failed_assertion(problem: Problem, p: Array) -> str:
    """Returns the message for the first assertion that fails at p, or "" if they all hold.

    A held-out experiment is checked too, unless it has parameters of its own.
    """
    if not problem.model.assertions:
        return ""
    solver = ReferenceSolver(problem)
    checker = _Checker(problem.model, solver.equations.warp)
    for experiment in problem.experiments:
        try:
            cause = checker.along(solver.trajectory(experiment, p, _TOL))
        except ReferenceTimeoutError:
            raise
        except NoReferenceError:  # whatever needs the solution will report that
            cause = checker.before_solving(experiment, experiment.own(p))
        if cause:
            return f"{cause} in experiment {experiment.name!r}" if experiment.name else cause
    known = problem.named(p)
    held_out = problem.held_out
    if held_out and all(parameter.name in known for parameter in held_out.parameters):
        values = np.array([known[parameter.name] for parameter in held_out.parameters])
        return failed_assertion(held_out, values)
    return ""


class _Checker:
    """Checks a model's assertions. Its methods return the message of a failure, or else ""."""

    def __init__(self, model: Model, warp: Warp | None) -> None:
        self._model = model
        self._warp = warp
        graph = Graph(model.nodes)
        roots = [assertion.node for assertion in model.assertions]
        self._holds_throughout = np.array([not claim.at_start for claim in model.assertions])
        lenient = _lenient_conditions(graph, roots)
        self._holds = vectorised(graph, lenient, _SIGNATURE, _SHARED)

        # A condition can change only where a surface is crossed, or within a brief feature.
        varying = depending(graph, roots, {"t", "y", "u"})
        switches = [node for node in varying if graph.nodes[node].op in (*SWITCHES, *COMPARISONS)]
        surfaces = [surface(graph, switch) for switch in switches]
        zero = graph.constant(0)
        watched = [*surfaces, *_uncertainties(graph, surfaces)] if surfaces else [zero, zero]
        self._surfaces = vectorised(graph, watched, _SIGNATURE, _SHARED)
        self._features = Features(graph, varying, "t, y, u, p")
        numbers_per_point = len(graph.needed([*lenient, *watched])) + len(model.states)
        self._cells_at_once = max(_NUMBERS_AT_ONCE // (len(SAMPLES) * numbers_per_point), 1)

    def before_solving(self, experiment: Experiment, p: Array) -> str:
        """Checks the initial state alone, unless the experiment starts at a steady state."""
        t = experiment.times[:1]
        if t[0] < experiment.start:
            return ""
        u = experiment.inputs[:1]
        y = np.asarray(self._model.in_numpy(self._model.initial_nodes, "t, u, p")(t[0], u[0], p))
        fails = self._holds(t, y[None], u, p, np.abs(y), t) == 0
        return self._first_failure(experiment, t, fails)

    def along(self, trajectory: Trajectory) -> str:
        """Checks the solution from the experiment's start, which is after any settling."""
        experiment = trajectory.experiment
        start = experiment.start
        end = experiment.times[-1]
        steps = epoch_of(experiment) + trajectory.starts
        edges = np.union1d([start, end], steps[steps > start])
        is_rough = partial(self._is_rough, trajectory)
        tick = ticker("the solution")
        if cause := self._failure_at(trajectory, edges[:1]):
            return cause
        for first in range(0, len(edges) - 1, self._cells_at_once):
            tick(first / len(edges))
            part = edges[first : first + self._cells_at_once + 1]
            fine = subdivide(part, is_rough, 1e-13 * (end - start), self._cells_at_once)
            times = _samples(fine[:-1], fine[1:]).T.ravel()
            for some in np.array_split(times, math.ceil(len(fine) / self._cells_at_once)):
                if cause := self._failure_at(trajectory, some):
                    return cause
        return self._failure_at(trajectory, edges[-1:])

    def _is_rough(self, trajectory: Trajectory, left: Array, right: Array) -> Mask:
        """Tells for each cell whether a comparison may change within it, however briefly."""
        at = self._arguments(trajectory, _samples(left, right))
        with np.errstate(all="ignore"):
            values, uncertainties = np.split(self._surfaces(*at), 2, axis=-1)
            lowest, highest = extent(values)
            margin = np.fmin.reduce(uncertainties)
            is_crossed = ((lowest < -margin) & (highest > margin)).any(axis=-1)
        if not self._features.count:
            return np.asarray(is_crossed)
        argument_ranges = self._features.argument_ranges(*at[:4]).max(axis=-1)
        return np.asarray(is_crossed | (argument_ranges > 1))

    def _failure_at(self, trajectory: Trajectory, times: Array) -> str:
        is_due = self._holds_throughout | (times == trajectory.experiment.start)[:, None]
        at = self._arguments(trajectory, times)
        return self._first_failure(trajectory.experiment, at[0], is_due & (self._holds(*at) == 0))

    def _arguments(self, trajectory: Trajectory, times: Array) -> tuple[Array, ...]:
        """Returns the arguments of the checks, at those times on the trajectory's clock."""
        experiment = trajectory.experiment
        t = times.ravel()
        y = trajectory.states(t)
        u = experiment.inputs[:1]
        if len(experiment.levels):
            t = self._warp.plain_times(experiment, t) if self._warp else t
            u = inputs_at(experiment, t)
        return (
            t.reshape(times.shape),
            y.reshape(*times.shape, y.shape[-1]),
            u.reshape(*times.shape, u.shape[-1]),
            trajectory.p,
            trajectory.peaks[: y.shape[-1]],
            np.array([experiment.start]),
        )

    def _first_failure(self, experiment: Experiment, times: Array, fails: Mask) -> str:
        if not fails.any():
            return ""
        row, number = np.argwhere(fails)[0]
        when = f"at t = {times[row]:.6g}"
        # While it settles, the model runs faster than the clock.
        starts = experiment.times[experiment.edges[settling_segments(self._model, experiment)]]
        if ((experiment.start <= starts) & (starts < times[row])).any():
            when = "on the way to the steady state"
        return f"{self._model.assertions[number].failure} {when}"


def _samples(left: Array, right: Array) -> Array:
    """Returns times within the cells, by sample and cell."""
    return np.asarray(left + (right - left) * _INSIDE[:, None])


def _uncertainties(graph: Graph, roots: Sequence[int]) -> list[int]:
    """Builds nodes that say how far the solution's own error may move each root."""
    f = graph.apply

    def size(node: int) -> int | None:
        leaf = graph.nodes[node]
        if leaf.op != "y":
            return None
        peak = graph.variable("dy", int(leaf.value), leaf.shape)
        return f("add", f("abs", node), f("multiply", graph.constant(_OF_ITS_PEAK), peak))

    bounds = push_forward(graph, roots, size, rounding=True)
    return [f("multiply", graph.constant(_TRUSTED), bound) for bound in bounds]


def _lenient_conditions(graph: Graph, roots: Sequence[int]) -> list[int]:
    """Builds conditions that are false only where no error of the solution could make a root true.

    Each condition gets two versions: whether it may hold within that error, and whether it must.
    """
    f = graph.apply
    on_state = depending(graph, roots, {"y"})
    comparisons = [node for node in on_state if graph.nodes[node].op in COMPARISONS]
    gaps = [surface(graph, comparison) for comparison in comparisons]
    has_begun = f("less", graph.variable("seed"), graph.variable("t"))
    may_hold: dict[int, int] = {}
    must_hold: dict[int, int] = {}
    for node, gap, uncertainty in zip(comparisons, gaps, _uncertainties(graph, gaps), strict=True):
        # A tie at the start is the model's own. Later, it may be what is left after rounding.
        is_computed = f("logical_or", has_begun, f("not_equal", gap, graph.constant(0)))
        is_close = f("logical_and", is_computed, f("less", f("abs", gap), uncertainty))
        may_hold[node] = f("logical_or", node, is_close)
        must_hold[node] = f("logical_and", node, f("logical_not", is_close))
    for node in graph.needed(roots):
        op, args, *_ = graph.nodes[node]
        if not op.startswith("logical"):
            continue
        possible = [may_hold.get(arg, arg) for arg in args]
        certain = [must_hold.get(arg, arg) for arg in args]
        if op == "logical_not":  # "not a" may hold unless a must
            may_hold[node] = f(op, *certain)
            must_hold[node] = f(op, *possible)
        else:
            may_hold[node] = f(op, *possible)
            must_hold[node] = f(op, *certain)
    return [may_hold.get(root, root) for root in roots]
