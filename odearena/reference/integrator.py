"""Solves experiments until the absolute tolerance of each unknown suits its size."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.reference.courses import trunk_key
from odearena.reference.equations import StepEquations
from odearena.reference.integrate import Accuracy, Integration
from odearena.reference.time_limit import Tick
from odearena.reference.trajectory import SMALLEST_THRESHOLD, Trajectory

_MOST_SOLVES = 8  # of one experiment
_FIRST_THRESHOLD = 1e-7
# A threshold is set this far below what the solution asks for, and may be this far above it.
_MARGIN = 10
_SLACK = 100


class Integrator:
    """Each solve learns the scale of every unknown from the one before, and may use its trunk."""

    def __init__(self, equations: StepEquations) -> None:
        self._equations = equations
        # They go by the experiment's name, and "" has the latest, for one that is not solved yet.
        self.thresholds: dict[str, Array] = {"": np.full(2 * equations.states, _FIRST_THRESHOLD)}
        self._trunks: dict[Hashable, Integration] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_trunks": {}}  # which hold machine code

    def trajectory(
        self,
        experiments: Sequence[Experiment],
        p: Array,
        direction: Array,
        accuracy_with: Callable[[Array], Accuracy],
        tick: Tick,
    ) -> Trajectory:
        """Solves the first experiment of a course, accurately enough for the readings of all.

        `accuracy_with` takes the thresholds that the solution asks for, and may lower them.
        """
        warp = self._equations.warp
        experiment = warp.applied(experiments[0], p) if warp else experiments[0]
        thresholds = self.thresholds.get(experiment.name, self.thresholds[""])
        for _ in range(_MOST_SOLVES):
            accuracy = accuracy_with(thresholds)
            integration = Integration(self._equations, experiment, p, direction, accuracy)
            highest = accuracy.thresholds
            if key := trunk_key(self._equations, experiment):
                trunk = self._trunk(key, integration, tick)
                integration.branch_from(trunk)
                highest = np.maximum(highest, trunk.accuracy.thresholds)
            trajectory = integration.trajectory(tick)
            felt = [*map(self._least_felt, trajectory.of_members(experiments))]
            wanted = np.minimum(trajectory.thresholds, np.tile(np.min(felt, axis=0), 2))
            thresholds = np.where(np.isfinite(wanted), wanted / _MARGIN, thresholds)
            if (highest <= _SLACK * accuracy_with(wanted).thresholds).all():
                break
        self.thresholds |= {experiment.name: thresholds, "": thresholds}
        return replace(trajectory, thresholds=accuracy_with(thresholds).thresholds)

    def _trunk(self, key: Hashable, branch: Integration, tick: Tick) -> Integration:
        """Returns a solve that has reached the branch's start, and was accurate enough for it."""
        accuracy = branch.accuracy
        known = self._trunks.get(key)
        if known and known.is_like(branch):
            if (known.accuracy.thresholds <= _MARGIN * _SLACK * accuracy.thresholds).all():
                return known
            lowest = np.minimum(known.accuracy.thresholds, accuracy.thresholds)
            accuracy = replace(accuracy, thresholds=lowest)
        self._trunks[key] = branch.trunk(accuracy, tick)
        return self._trunks[key]

    def _least_felt(self, trajectory: Trajectory) -> Array:
        """Returns the least size of each state that a residual feels.

        The log of a tiny state needs its digits, for example. A residual r feels a change of
        signal / |∂r/∂y|, or of the state's own size if that is larger.
        """
        equations = self._equations
        at = trajectory.at_readings()
        columns, states, entries = equations.residuals.by_state
        with np.errstate(all="ignore"):
            signals = equations.signals(at, equations.outputs.values(*at.without_data))
            largest = np.fmax.reduce(np.where(at.weights > 0, np.abs(signals), np.nan), initial=0)
            felt = largest[columns] / np.abs(entries(*at))
        felt = np.maximum(felt, np.abs(at.y[:, states]))
        least_felt = np.fmin.reduce(np.where(felt > 0, felt, np.inf), initial=np.inf)
        thresholds = np.full(equations.states, np.inf)
        np.fmin.at(thresholds, states, least_felt)
        return thresholds.clip(SMALLEST_THRESHOLD)
