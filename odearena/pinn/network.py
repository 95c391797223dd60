"""A physics-informed network for one problem: trajectory and parameters in one vector."""

from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.arrays import Array
from odearena.model.codegen import Framework, array_module, generate
from odearena.model.experiment import inputs_at
from odearena.model.graph import Graph
from odearena.model.problem import Problem
from odearena.model.structure import Damping, dampings, energy_slopes, positions, velocities
from odearena.pinn.config import PinnConfig
from odearena.pinn.layers import Perceptron, Transform
from odearena.pinn.scales import problem_scales, unit_scales

Place = Callable[[Array], Any]


class Network:
    """A physics-informed network on one problem, from which an Estimator is built.

    A backend uses `loss`, `lower` and `upper`. The network has one vector of W weights: the
    parameters' raw values, the layers of the trajectory, and then those of any learned damping.

    Attributes:
        lower: The lower bounds of the weights, (W,).
        upper: Their upper bounds, (W,).
    """

    def __init__(self, problem: Problem, config: PinnConfig) -> None:
        self.config = config
        _require_suitable(problem, config)
        self.problem = problem
        model, (self._experiment,) = problem.model, problem.experiments
        self._scales = problem_scales(problem) if config.normalise else unit_scales(problem)
        self._transform = Transform(model.parameters, softplus=config.softplus)
        self._damping = _only_damping(problem) if config.learned_damping else None
        self._span = (float(self._experiment.times[0]), float(self._experiment.times[-1]))
        self._collocation = np.linspace(*self._span, config.collocation)
        # What each column's sum of squares is divided by.
        self.column_sizes = self._scales.columns**2 * self._experiment.weights.sum(axis=0)

        # y = centres + out @ A + out' @ B: a velocity is the derivative of its position's output.
        outputs, self._pairs = positions(model), velocities(model)
        self._a, self._b = np.zeros((2, len(outputs), len(model.states)))
        self._centres = np.zeros(len(model.states))
        for k, state in enumerate(outputs):
            self._centres[state] = self._scales.centres[state]
            self._a[k, state] = self._scales.states[state]
            if state in self._pairs:
                self._b[k, self._pairs[state]] = self._scales.states[state]

        hidden = (config.width,) * config.depth
        sizes = (1 + 2 * config.harmonics, *hidden, len(outputs))
        self._trajectory = Perceptron(sizes, start=len(model.parameters))
        self._friction = Perceptron((2, *(config.damping_width,) * 2, 1), self._trajectory.stop)
        size = self._friction.stop if self._damping else self._trajectory.stop
        free = np.full(size - len(model.parameters), np.inf)
        self.lower = np.append(self._transform.lower, -free)
        self.upper = np.append(self._transform.upper, free)

    def initial_weights(self, member: int = 0) -> Array:
        """Draws a member's first weights, (W,), in NumPy, so that every framework gets the same."""
        rng = np.random.default_rng([self.config.seed, member])
        parts = [self._transform.start, self._trajectory.xavier(rng)]
        if self._damping:
            parts.append(self._friction.xavier(rng))
            parts[-1][-1 - self.config.damping_width :] = 0  # it starts as the guessed constant
        return np.concatenate(parts)

    def loss(self, framework: Framework, place: Place) -> Callable[[Any, Any], Any]:
        """Gives the loss of one member in a framework.

        Args:
            framework: "jax", "torch" or "numpy".
            place: Makes one of that framework's arrays, in the right dtype and on the right device.

        Returns:
            A function of the weights, (W,), and of the readings' weights, (R, K).
        """
        terms = self.terms(framework, place)

        def loss(weights: Any, reading_weights: Any) -> Any:
            columns, others = terms(weights, reading_weights)
            return columns.sum() + others

        return loss

    def terms(self, framework: Framework, place: Place) -> Callable[[Any, Any], tuple[Any, Any]]:
        """The same in parts: each column's term, and the sum of all that is not data."""
        xp = array_module(framework)
        config, model, experiment = self.config, self.problem.model, self._experiment
        scales, count, rows = self._scales, config.collocation, experiment.rows
        functions = model.functions(framework)
        rate, energy = self._equations(framework)
        equations = np.array([state not in self._pairs for state in range(len(model.states))])
        arrays = {
            "t": self._collocation,
            "u": inputs_at(experiment, self._collocation),
            "row_t": experiment.times[rows],
            "row_u": experiment.inputs[rows],
            "u0": experiment.inputs[0],
            "readings": experiment.readings,
            "by_column": config.data_weight / self.column_sizes,
            "by_rate": config.physics_weight * equations / equations.sum() / scales.rates**2,
            "by_state": config.initial_weight / len(model.states) / scales.states**2,
        }
        c = SimpleNamespace(**{name: place(array) for name, array in arrays.items()})
        # One pass serves the collocation points, the first of which is the start, and the readings.
        states = self._states(xp, place, np.append(self._collocation, arrays["row_t"]))
        transform, coefficient = self._transform.function(xp, place), self._coefficient(xp, place)

        def terms(weights: Any, reading_weights: Any) -> tuple[Any, Any]:
            p = transform(weights[: len(model.parameters)])
            everywhere, derivatives = states(weights)
            y, y_dot = everywhere[:count], derivatives[:count]
            u = xp.concatenate([c.u, coefficient(weights, y)], axis=1) if self._damping else c.u
            misfit = functions.residuals(
                c.row_t, everywhere[count:], c.row_u, p, c.readings, reading_weights
            )
            physics = (c.by_rate * (y_dot - rate(c.t, y, u, p)) ** 2).sum() / count
            others = physics + (c.by_state * (y[0] - functions.initial(c.t[0], c.u0, p)) ** 2).sum()
            if energy:
                slopes = energy(c.t, y, u, p)
                power = (slopes[:, :-1] * y_dot).sum(1) + slopes[:, -1]
                gain = power / scales.power + config.passivity_margin
                others = others + config.passivity_weight * ((gain * (gain > 0)) ** 2).mean()
            return (c.by_column * reading_weights * misfit**2).sum(0), others

        return terms

    def states(self, weights: Array, times: Array) -> Array:
        """Gives the network's states at those times, (T, N)."""
        return np.asarray(self._states(np, np.asarray, times)(weights)[0])

    def parameters(self, weights: Array) -> Array:
        """Gives p. A learned damping is given as the constant that would dissipate as much."""
        p = np.asarray(self._transform.function(np, np.asarray)(weights[: len(self.problem.guess)]))
        if self._damping:
            y = self.states(weights, self._collocation)
            along = self._coefficient(np, np.asarray)(weights, y)[:, 0]
            p[self._damping.parameter] = np.average(
                along, weights=y[:, self._damping.velocity] ** 2
            )
        return p

    def _states(self, xp: Any, place: Place, times: Array) -> Callable[[Any], tuple[Any, Any]]:
        """The function from the weights to y and dy/dt at these times."""
        jet = [place(part) for part in self._features(times)[: 3 if self._pairs else 2]]
        centres, a, b = place(self._centres), place(self._a), place(self._b)

        def states(weights: Any) -> tuple[Any, Any]:
            out = self._trajectory(xp, weights, jet)
            if not self._pairs:
                return centres + out[0] @ a, out[1] @ a
            return centres + out[0] @ a + out[1] @ b, out[1] @ a + out[2] @ b

        return states

    def _features(self, times: Array) -> list[Array]:
        """The inputs, with their first and second derivatives by time."""
        start, period = (self._span[0], np.ptp(self._span)) if self.config.normalise else (0.0, 1.0)
        stretch, shift = (2.0, -1.0) if self.config.normalise else (1.0, 0.0)
        phase = ((times - start) / period)[:, None]
        omega = 2 * np.pi * np.arange(1, self.config.harmonics + 1)
        sin, cos = np.sin(omega * phase), np.cos(omega * phase)
        return [
            np.hstack([stretch * phase + shift, sin, cos]),
            np.hstack([stretch + 0 * phase, omega * cos, -omega * sin]) / period,
            np.hstack([0 * phase, -(omega**2) * sin, -(omega**2) * cos]) / period**2,
        ]

    def _coefficient(self, xp: Any, place: Place) -> Callable[[Any, Any], Any]:
        """The function from the weights and states to the learned damping coefficient, (N, 1)."""
        k, *pair = self._damping or Damping(0, 0, 0)
        pick = np.eye(len(self._centres))[:, pair] / self._scales.states[pair]
        centres, inputs = place(self._scales.centres), place(pick)
        transform = self._transform.function(xp, place, slice(k, k + 1))
        return lambda weights, y: transform(
            weights[k : k + 1] + self._friction(xp, weights, [(y - centres) @ inputs])[0]
        )

    def _equations(self, framework: Framework) -> tuple[Any, Any]:
        """The rate and, for passivity, the energy's slopes. A learned damping is a last input."""
        model = self.problem.model
        graph, rate = Graph(model.nodes), list(model.rate_nodes)
        if self._damping:
            old = graph.variable("p", self._damping.parameter)
            new = graph.variable("u", self._experiment.inputs.shape[1])
            rate = graph.rewrite(rate, lambda node, _: new if node == old else None)

        def function(roots: list[int]) -> Any:
            return generate(graph, roots, "t, y, u, p", framework, rows=True)

        return function(rate), self.config.passivity and function(energy_slopes(model, graph))


def _require_suitable(problem: Problem, config: PinnConfig) -> None:
    if len(problem.experiments) > 1:
        raise UnsupportedError("a network follows one experiment; use a solver")
    if problem.is_likelihood:
        raise UnsupportedError("a network has its own loss, and no likelihood; use a solver")
    if problem.model.speed_input is not None:
        raise UnsupportedError("a network cannot start at a steady state; use a solver")
    if problem.model.events:
        raise UnsupportedError("a smooth network cannot follow the jump at an event; use a solver")
    segments = problem.experiments[0].segments
    sizes = np.abs(problem.experiments[0].inputs).max(axis=0)
    for (times, level, slope), following in pairwise(segments):
        if (np.abs(level + slope * (times[-1] - times[0]) - following.level) > 1e-9 * sizes).any():
            raise UnsupportedError(
                f"an input jumps at t = {times[-1]:.6g}, and a smooth network cannot follow that; "
                'use a solver, or hold = "linear" if the input is really smooth'
            )
    if config.passivity and problem.model.energy_node is None:
        raise UnsupportedError("passivity needs the problem's energy; add that key to its file")


def _only_damping(problem: Problem) -> Damping:
    found = dampings(problem.model)
    if len(found) != 1:
        raise UnsupportedError(
            "learned damping needs exactly one term like c*omega, with c fitted and used nowhere "
            f"else, in the rate of a velocity omega; this model has {len(found)}"
        )
    return found[0]
