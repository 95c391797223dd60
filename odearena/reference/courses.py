"""Finds the experiments that need only one solve between them, in whole or in part.

Conditions often differ only in what is observed, or for how long. Their states then take the same
course. Others share a trunk, which is the settling before they begin.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from odearena.model.experiment import Experiment
from odearena.model.steady import settling_segments
from odearena.reference.equations import StepEquations
from odearena.reference.trajectory import epoch_of

# The numbers of the experiments that take one course. The longest is first.
Course = tuple[int, ...]


def courses_of(equations: StepEquations, experiments: Sequence[Experiment]) -> list[Course]:
    """Sorts the experiments by their courses, in the order in which those first appear."""
    if equations.warp:  # its clock goes by each experiment's own readings
        return [(number,) for number in range(len(experiments))]
    by_key: dict[Hashable, list[int]] = {}
    for number, experiment in enumerate(experiments):
        segments = len(experiment.levels)
        ends_steady = segments - 1 in settling_segments(equations.model, experiment)
        end = experiment.times[-1] if ends_steady else None
        places = None if experiment.places is None else experiment.places.tobytes()
        by_key.setdefault((_key(equations, experiment, segments), end, places), []).append(number)
    return [
        tuple(sorted(numbers, key=lambda number: -experiments[number].times[-1]))
        for numbers in by_key.values()
    ]


def trunk_key(equations: StepEquations, experiment: Experiment) -> Hashable:
    """Returns what experiments with one trunk have in common, or None if this one has no trunk."""
    starts = experiment.times[experiment.edges[:-1]]
    segments = int(np.count_nonzero(starts < experiment.start))
    if not segments or experiment.start not in starts:
        return None
    return _key(equations, experiment, segments), experiment.start


def _key(equations: StepEquations, experiment: Experiment, segments: int) -> Hashable:
    """Returns all that the state depends on in the first segments, besides the parameters."""
    driving = [*equations.driving_inputs, *experiment.impulses]
    arrays = (
        experiment.times[:1],
        experiment.inputs[0, driving],
        experiment.times[experiment.edges[:segments]],
        experiment.levels[:segments, driving],
        experiment.slopes[:segments, driving],
    )
    return epoch_of(experiment), *(array.tobytes() for array in arrays)
