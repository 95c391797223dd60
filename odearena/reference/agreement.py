"""A result stands only when two solves agree. Their disagreement is its stated error."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError
from odearena.model.arrays import Array, norm
from odearena.reference.complex_step import ComplexArray
from odearena.reference.courses import Course
from odearena.reference.diagnosis import SENSITIVE, likely_cause, magnification
from odearena.reference.helpers import on_all_cores
from odearena.reference.rounding import shared_rounding
from odearena.reference.second_solve import SecondSolve, methods_for
from odearena.reference.settling import require_settled
from odearena.reference.solver import TIGHT, ReferenceSolver, Solution, scaled_by_reading
from odearena.reference.trajectory import Trajectory, Trunk
from odearena.reference.units import units_of

# One comparison with a relative gap this small will do.
_CLOSE = 1e-8
# Up to this gap it takes two in a row, since a single one can come out small by chance.
_ACCEPTABLE = 1e-6
# A coarse reference has tolerances that are looser by this factor, and may have this gap.
_LOOSENESS = 50.0
_COARSELY_CLOSE = 1e-7
# The first solve's error exceeds the gap where the second's has the same sign.
_MARGIN = 2.0
_LEAST_ERROR = 2e-14  # of a state, relative to its peak
# For each refinement level, these are the first solve's tolerance and its thresholds' factor.
_REFINEMENTS = ((TIGHT, 1.0), (1e-12, 1e-6), (1e-13, 1e-30))
# These are the weights of the central difference of fourth order, by multiples of its step.
_STENCIL = {-2: 1 / 12, -1: -8 / 12, 1: 8 / 12, 2: -1 / 12}


class Gaps(NamedTuple):
    """How far the two solves are apart, as norms."""

    outputs: float
    loss: float
    gradient: float  # in the parameters' units
    relative: float  # the largest, of the outputs, the residuals and their derivatives


class Confirmed(NamedTuple):
    """The first solve, and what the second says about it."""

    solution: Solution
    gaps: Gaps
    method: str  # of the second solve
    slopes: Array  # of the residuals along one direction, by the second solve
    units: Array  # of the parameters, which `units.py` describes


class _SecondSolution(NamedTuple):
    """What the second solve gives. Each array has an entry for each reading."""

    outputs: Array
    residuals: Array
    slopes: Array  # of the residuals, along the first solve's direction
    method: str
    log_sigmas: Array | float = 0.0
    sigma_slopes: Array | float = 0.0


@np.errstate(all="ignore")  # what is not finite is found out
def coarsely_confirmed(solver: ReferenceSolver, p: Array, *, jacobian: bool) -> Confirmed | None:
    """Does as `confirmed` does at looser tolerances, or returns None if that is not enough."""
    solver = copy(solver)
    try:
        first, units = _balanced(solver, p, _LOOSENESS * TIGHT, jacobian=jacobian)
        _require_usable(solver, first)
        second = _second_solution(solver, first, refinement=0, looseness=_LOOSENESS)
    except ReferenceTimeoutError:
        raise
    except NoReferenceError:
        return None
    gaps, _ = _compare(first, second, solver)
    if gaps.relative > _COARSELY_CLOSE:
        return None
    stated = _stated(gaps, first, second, solver)
    return Confirmed(first, stated, second.method, second.slopes, units)


@np.errstate(all="ignore")
def confirmed(solver: ReferenceSolver, p: Array, *, jacobian: bool = True) -> Confirmed:
    """Solves the problem at p in both ways, and returns the result once the two agree.

    Where they disagree, both are refined and compared again. If that does not help, it raises
    NoReferenceError with the likely cause.
    """
    solver = copy(solver)
    first, units = _balanced(solver, p, TIGHT, jacobian=jacobian)
    previous_gaps = None
    symptom = ""
    for refinement, (tol, threshold_factor) in enumerate(_REFINEMENTS):
        solver.threshold_factor = threshold_factor
        try:
            if refinement:
                first = solver.solve(p, tol, jacobian=jacobian)
        except ReferenceTimeoutError:
            raise
        except NoReferenceError:
            break  # the last comparison says more than this does
        _require_usable(solver, first)

        try:
            second = _second_solution(solver, first, refinement)
        except ReferenceTimeoutError:
            raise
        except NoReferenceError as error:
            previous_gaps = None
            symptom = f"the first solve cannot be confirmed, since {error}"
            continue

        gaps, worst = _compare(first, second, solver)
        if refinement and gaps.relative > _CLOSE and worst == "derivatives":
            second = _with_closer_slopes(first, second, solver, p, tol)
            gaps, worst = _compare(first, second, solver)
        if gaps.relative <= _CLOSE:
            stated = _stated(gaps, first, second, solver)
            return Confirmed(first, stated, second.method, second.slopes, units)
        larger_gaps = Gaps(*map(max, gaps, previous_gaps or gaps))
        if previous_gaps and larger_gaps.relative <= _ACCEPTABLE:
            stated = _stated(larger_gaps, first, second, solver)
            return Confirmed(first, stated, second.method, second.slopes, units)

        shown_gap = gaps.relative if gaps.relative > _ACCEPTABLE else larger_gaps.relative
        symptom = f"the {worst} of two independent solves differ by {shown_gap:.0e}"
        previous_gaps = gaps
        if gaps.relative > 1e-3 and magnification(solver, first) > SENSITIVE**2:
            break  # no tolerance would do
    raise NoReferenceError(f"{symptom}; {likely_cause(solver, first)}")


def _balanced(
    solver: ReferenceSolver, p: Array, tol: float, *, jacobian: bool
) -> tuple[Solution, Array]:
    """Returns the first solve and the parameters' units, and gives the direction those units."""
    first = solver.solve(p, tol, jacobian=jacobian)
    units = units_of(solver, first)
    shrinkage = units / solver.problem.sizes
    solver.direction = solver.direction * shrinkage
    if shrinkage[solver.is_driving].min(initial=1) < 0.1:
        # That parameter has swamped the tangent, whose scale the second solve needs.
        first = replace(first, trajectories=solver.trajectories(p, tol))
    return first, units


def _require_usable(solver: ReferenceSolver, first: Solution) -> None:
    if not np.isfinite([first.loss, *first.gradient]).all():
        raise NoReferenceError(
            f"the solution is too large: the loss is {first.loss:.3g}; if the model is "
            "unstable, shorten the record with [data] window"
        )
    require_settled(solver, first.trajectories)


def _stated(gaps: Gaps, first: Solution, second: _SecondSolution, solver: ReferenceSolver) -> Gaps:
    """Returns the errors that are stated, from the gaps and the rounding that both solves share."""
    longest = (first.trajectories[course[0]] for course in solver.courses)
    roundings = [shared_rounding(solver.equations, trajectory) for trajectory in longest]
    of_state, of_tangent = np.max(roundings, axis=0).tolist()
    of_state = max(of_state, _LEAST_ERROR)
    loss_per_mean = solver.likelihood.count / 2 if solver.likelihood else 1.0
    misfit = norm(first.residuals)
    of_residuals = of_state * first.signal
    of_slopes = of_state * norm(second.slopes) + of_tangent * first.signal
    of_gradient = 2 * (of_residuals * norm(second.slopes) + misfit * of_slopes)
    return gaps._replace(
        outputs=_MARGIN * gaps.outputs + of_state * norm(first.outputs),
        loss=_MARGIN * gaps.loss + loss_per_mean * 2 * misfit * of_residuals,
        gradient=_MARGIN * gaps.gradient + loss_per_mean * of_gradient,
    )


def _second_solution(
    solver: ReferenceSolver, first: Solution, refinement: int, looseness: float = 1.0
) -> _SecondSolution:
    longest = [first.trajectories[course[0]] for course in solver.courses]
    methods = methods_for(longest, refinement)
    work = partial(_second_of_course, solver, methods, refinement, looseness, {})
    solved = on_all_cores(work, list(zip(solver.courses, longest, strict=True)))
    used = {method for _, of_course in solved for method in of_course}
    by_experiment = solver.in_order(arrays for arrays, _ in solved)
    method = " and ".join(name for name in methods if name in used) or methods[0]
    joined = np.concatenate(by_experiment, axis=1)
    if not np.isfinite(joined).all():
        raise NoReferenceError(f"{method} gives a value that is not finite")
    outputs, residuals, slopes, *of_sigmas = joined
    return _SecondSolution(outputs, residuals, slopes, f"{method} with a complex step", *of_sigmas)


def _second_of_course(
    solver: ReferenceSolver,
    methods: Sequence[str],
    refinement: int,
    looseness: float,
    at_trunks: dict[Trunk, ComplexArray],
    solved: tuple[Course, Trajectory],
) -> tuple[list[list[Array]], set[str]]:
    """Returns the arrays of a `_SecondSolution` for each member, and the methods that were used."""
    course, trajectory = solved
    members = solver.members(course)
    direction = members[0].own(solver.direction)
    solve = SecondSolve(solver.equations, trajectory, direction, methods, refinement, looseness)
    results = solve.at_readings(members, at_trunks, solver.ticker("the second solve", members[0]))
    by_member = []
    for member, (outputs, terms, term_slopes) in zip(members, results, strict=True):
        scales = np.sqrt(member.weights / solver.problem.reading_count)
        # The two starred lists are empty unless a sigma is fitted.
        residuals, *log_sigmas = scaled_by_reading(terms, scales)
        slopes, *sigma_slopes = scaled_by_reading(term_slopes, scales)
        by_member.append([outputs[scales > 0], residuals, slopes, *log_sigmas, *sigma_slopes])
    return by_member, solve.used


def _with_closer_slopes(
    first: Solution, second: _SecondSolution, solver: ReferenceSolver, p: Array, tol: float
) -> _SecondSolution:
    """Replaces the second solve's slopes by finite differences, if those agree better.

    A sensitivity may swell a millionfold in a fast transient and shrink again. A complex step then
    loses those digits, and a difference does not.
    """
    step = 1e-3 * min(1.0, first.variation / (norm(second.slopes) or 1.0))
    if not step:  # the outputs are constant, as at a steady state
        return second
    limited = solver.limited_by(first)
    try:
        difference = sum(
            weight * limited.residuals(p + k * step * solver.direction, tol)
            for k, weight in _STENCIL.items()
        )
    except ReferenceTimeoutError:
        raise
    except NoReferenceError:
        return second
    method = second.method.replace("with a complex step", "and by differences")
    by_differences = second._replace(slopes=np.asarray(difference / step), method=method)

    def relative_gap(candidate: _SecondSolution) -> float:
        gaps, _ = _compare(first, candidate, solver)
        return gaps.relative

    return min(second, by_differences, key=relative_gap)


def _compare(first: Solution, second: _SecondSolution, solver: ReferenceSolver) -> tuple[Gaps, str]:
    """Returns the gaps between the two solves, and the name of what differs most."""
    likelihood = solver.likelihood
    # The mean is Σ r² + Σ sigma_factors · log_sigmas, and the loss is `loss_per_mean` times that.
    sigma_factors = 2 * likelihood.roots if likelihood else 0.0
    loss_per_mean = likelihood.count / 2 if likelihood else 1.0

    # These are the terms of the mean's derivative along the direction, and their gaps.
    second_terms = 2 * second.residuals * second.slopes + sigma_factors * second.sigma_slopes
    first_slopes = first.slopes @ solver.direction
    if first.has_jacobian:
        slope_gap = norm(second.slopes - first_slopes)
        term_gaps = second_terms - 2 * first.residuals * first_slopes
        if first.sigma_slopes is not None:
            term_gaps -= sigma_factors * (first.sigma_slopes @ solver.direction)
    else:  # the adjoint gives only the sum of those terms over each experiment
        slope_gap = 0.0
        counts = [np.count_nonzero(solved.experiment.weights) for solved in first.trajectories]
        experiment_of_reading = np.repeat(np.arange(len(counts)), counts)
        term_gaps = np.bincount(experiment_of_reading, second_terms, len(counts)) - first_slopes
    gradient_gap = max(abs(term_gaps.sum()), norm(term_gaps))
    output_gap = norm(second.outputs - first.outputs)
    mean_gap = float(second.residuals @ second.residuals) - first.mean_square
    mean_gap += float(np.sum(sigma_factors * (second.log_sigmas - first.log_sigmas)))

    # Residuals or derivatives that are next to nothing are set against the outputs instead.
    residual_size = first.misfit
    slope_size = max(norm(second.slopes), 1e-4 * first.variation, 1e-7 * first.signal)
    derivative_gap = max(slope_gap, _relative(gradient_gap, 2 * residual_size))
    relative_gaps = {
        "outputs": _relative(output_gap, norm(first.outputs)),
        "residuals": _relative(norm(second.residuals - first.residuals), residual_size),
        "derivatives": _relative(derivative_gap, slope_size),
    }
    worst = max(relative_gaps, key=lambda name: relative_gaps[name])
    gaps = Gaps(
        outputs=output_gap,
        loss=loss_per_mean * abs(mean_gap),
        # One direction shows about half of an error that lies in several.
        gradient=loss_per_mean * 2 * float(gradient_gap),
        relative=relative_gaps[worst],
    )
    return gaps, worst


def _relative(difference: float, size: float) -> float:
    """Divides a difference by a size. Against a size of 0, any difference counts as 1."""
    if not np.isfinite([difference, size]).all():  # a NaN would lose in every maximum
        return np.inf
    if size:
        return float(difference / size)
    return 1.0 if difference else 0.0
