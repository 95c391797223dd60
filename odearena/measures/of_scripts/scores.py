"""Holds a script's states or gradient against its reference."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from odearena.calls.call import Call
from odearena.calls.right import RightAnswer
from odearena.measures.of_scripts.objective import CallObjective
from odearena.measures.of_scripts.task import ScriptCell
from odearena.measures.scoring import Deviation, Score, held_to_limit, joined
from odearena.model.arrays import Array, norm, require_finite


def score_call(
    objective: CallObjective, cell: ScriptCell, measure: str, answer: NDArray[Any] | None = None
) -> Score:
    """Scores the answer for the whole batch, which is asked for if it is not given."""
    call = cell.problem.call
    right = cell.problem.right
    assert right is not None
    if measure == "gradient" and len(right.members) < call.members:
        answer = objective.gradient_of(right.members)
    elif answer is None:
        answer = objective.timed_call(measure)(call.point)
    if measure == "solve":
        return score_states(right, np.asarray(answer, float)[:, right.members], cell.judged_tol)
    return score_gradient(call, right, np.asarray(answer, float), cell.judged_tol)


def score_states(right: RightAnswer, states: Array, tol: float) -> Score:
    """Scores the states of the reference's members, (T, B, N)."""
    require_finite("solution", states)
    error = right.states.error(states)
    floor = right.states.own_error
    columns: dict[str, float | None] = {"solution_error": error, "error_floor": floor}
    return held_to_limit(columns, tol, {"solution": (error, floor)})


def score_gradient(call: Call, right: RightAnswer, gradient: Array, tol: float) -> Score:
    """Scores the gradient of the reference's members. The worse of its two shares counts."""
    require_finite("gradient", gradient)
    sampled = call.of_members(right.members)
    by_parameters, by_start = np.split(gradient, [sampled.parameter_count])
    parts = {}
    columns: dict[str, float | None] = {}
    if target := right.by_parameters:
        parts["gradient"] = (target.error(by_parameters), target.own_error)
    if target := right.by_start:
        parts["gradient by the start"] = (target.error(by_start), target.own_error)
        columns["start_gradient_error"] = target.error(by_start)
    columns["gradient_error"] = max(error for error, _ in parts.values())
    columns["error_floor"] = max(floor for _, floor in parts.values())
    worst_first = dict(sorted(parts.items(), key=lambda part: -part[1][0]))
    score = held_to_limit(columns, tol, worst_first)
    missing = _missing_parameter(sampled, right, gradient)
    if not missing:
        return score
    # What is missing is off by all of itself, however small its share of the whole is.
    furthest = Deviation("gradient", max(score.furthest.error, 1.0))
    return replace(score, complaint=joined(missing, score.complaint), furthest=furthest)


def _missing_parameter(call: Call, right: RightAnswer, gradient: Array) -> str:
    target = right.by_parameters
    if target is None:
        return ""
    weighted = np.zeros(len(gradient))
    weighted[: call.parameter_count] = target.value * target.units
    shares = zip(call.parameters, call.split(weighted), call.split(gradient), strict=False)
    for leaf, wanted, given in shares:
        matters = norm(wanted) > max(10 * target.gap, 1e-6 * target.norm)
        if matters and not given.any():
            return f"it finds no gradient by {leaf.name}"
    return ""
