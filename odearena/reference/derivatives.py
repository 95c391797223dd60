"""The total derivatives by p of the outputs or the terms of the loss, along one course."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.reference.equations import StepEquations
from odearena.reference.linearised import Linearised, Point, rows_of
from odearena.reference.sensitivity import AtTrunks, Sensitivities
from odearena.reference.time_limit import Tick
from odearena.reference.trajectory import Trajectory

_MANY_STATES = 200  # with which a Jacobian of few rows is had sooner by the adjoint


class Derivatives:
    """Those of a function at the `points` of each experiment that takes the trajectory's course."""

    def __init__(
        self,
        equations: StepEquations,
        trajectory: Trajectory,
        function: Linearised,
        points: Sequence[Point],
        at_trunks: AtTrunks | None = None,
    ) -> None:
        self._equations = equations
        self._function = function
        self._points = points
        self._times = np.unique(np.concatenate([at[0] for at in points]))
        self._places: list[Any] = [self._times.searchsorted(at[0]) for at in points]  # of the rows
        self._sensitivities = Sensitivities(equations, trajectory, self._times, at_trunks)

    def jacobians(self, tick: Tick) -> list[Array]:
        """Returns each experiment's derivatives, by row, value and parameter."""
        function = self._function
        driving = self._equations.driving_parameters
        value_count = function.size * sum(map(len, self._places))
        jacobians = [function.by_parameter(at) for at in self._points]
        if self._equations.states > _MANY_STATES and value_count < len(driving):
            self._add_by_adjoint(jacobians, tick)
        elif len(driving):
            self._add_forwards(jacobians, tick)
        return [np.moveaxis(jacobian, 0, -1) for jacobian in jacobians]

    def _add_forwards(self, jacobians: list[Array], tick: Tick) -> None:
        """Adds the derivatives through the states, which are by parameter, row and value."""
        function = self._function
        driving = self._equations.driving_parameters
        for times, sensitivity in self._sensitivities.forward(tick):
            for at, places, jacobian in zip(self._points, self._places, jacobians, strict=True):
                rows = slice(*places.searchsorted([times.start, times.stop]).tolist())
                if rows.start < rows.stop:
                    at_rows = sensitivity[:, places[rows] - times.start]
                    jacobian[driving, rows] += function.push("y", rows_of(at, rows), at_rows)

    def _add_by_adjoint(self, jacobians: list[Array], tick: Tick) -> None:
        """Does the same with an adjoint for each value at each row."""
        size = self._function.size
        for at, places, jacobian in zip(self._points, self._places, jacobians, strict=True):
            rows = np.arange(len(places))
            each_value = np.broadcast_to(np.eye(size)[:, None], (size, len(rows), size))
            seeds = np.zeros((len(rows), size, len(self._times), self._equations.states))
            seeds[rows, :, places] = self._function.pull("y", at, each_value).swapaxes(0, 1)
            through_states, _ = self._sensitivities.backward(np.concatenate(seeds), tick)
            jacobian += through_states.T.reshape(jacobian.shape)

    def gradients(self, seeds: Sequence[Array], tick: Tick) -> Array:
        """Returns the derivatives of Σ seeds · function, with a row for each experiment."""
        function = self._function
        on_states = np.zeros((len(seeds), len(self._times), self._equations.states))
        direct = []
        for k, (at, places) in enumerate(zip(self._points, self._places, strict=True)):
            np.add.at(on_states[k], places, function.pull("y", at, seeds[k][None])[0])
            direct.append(function.pull("p", at, seeds[k][None])[0])
        through_states, _ = self._sensitivities.backward(on_states, tick)
        return np.asarray(through_states + direct)
