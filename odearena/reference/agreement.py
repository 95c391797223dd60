"""A result stands only when two solves agree. Their disagreement is its stated error."""

from copy import copy
from typing import NamedTuple

import numpy as np

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError
from odearena.model.arrays import Array, norm
from odearena.reference.complex_step import ComplexModel
from odearena.reference.second_solve import SecondSolve, StallError, method_for
from odearena.reference.sensitivity import Sensitivities
from odearena.reference.settling import require_settled
from odearena.reference.solver import TIGHT, ReferenceSolver, Solution, of_readings
from odearena.reference.trajectory import Switch, Trajectory, epoch_of

# Closer than the first, one comparison will do. Up to the second it takes two in a row, since a
# single one can come out small by chance.
_CLOSE, _LARGEST = 1e-8, 1e-6
_ROUNDS = ((TIGHT, 1.0), (1e-12, 1e-6), (1e-13, 1e-30))  # the tolerance, and the thresholds' depth
_DIFFERENCE = {-2: 1 / 12, -1: -8 / 12, 1: 8 / 12, 2: -1 / 12}
SENSITIVE = 1e6  # a magnification that turns the finest tolerance into a disagreement
_NARROW = 1e-3  # of the record


class Gaps(NamedTuple):
    """How far the two solves are apart, as norms."""

    outputs: float
    loss: float
    gradient: float  # in units of each parameter's size
    relative: float  # the largest, of the outputs, the residuals and their derivatives


class Confirmed(NamedTuple):
    solution: Solution
    gaps: Gaps
    by: str
    slopes: Array  # of the residuals along the solver's direction, by the second solve


class _Second(NamedTuple):
    """An entry for each reading."""

    outputs: Array
    residuals: Array
    slopes: Array  # of the residuals, along the first solve's direction
    by: str
    log_sigmas: Array | float = 0.0
    sigma_slopes: Array | float = 0.0


@np.errstate(all="ignore")  # what is not finite is found out
def confirmed(solver: ReferenceSolver, p: Array, *, jacobian: bool = True) -> Confirmed:
    """Where the two disagree, both are tightened and compared again."""
    solver, model = copy(solver), ComplexModel(solver.equations.rate)
    before, symptom = None, ""
    for care, (tol, depth) in enumerate(_ROUNDS):
        solver.depth = depth
        try:
            first = solver.solve(p, tol, jacobian=jacobian)
        except NoReferenceError as error:
            if not care or isinstance(error, ReferenceTimeoutError):
                raise
            break  # the last comparison says more than this does
        if not np.isfinite([first.loss, *first.gradient]).all():
            raise NoReferenceError(
                f"the solution is too large: the loss is {first.loss:.3g}; if the model is "
                "unstable, shorten the record with [data] window"
            )
        require_settled(solver, first.trajectories)
        try:
            second = _second(solver, first, model, care)
        except ReferenceTimeoutError:
            raise
        except NoReferenceError as error:
            before, symptom = None, f"the first solve cannot be confirmed, since {error}"
            continue
        gaps, worst = _compared(first, second, solver)
        if care and gaps.relative > _CLOSE and worst == "derivatives":
            second = _closer(first, second, solver, p, tol)
            gaps, worst = _compared(first, second, solver)
        if gaps.relative <= _CLOSE:
            return Confirmed(first, gaps, second.by, second.slopes)
        larger = Gaps(*map(max, gaps, before or gaps))
        if before and larger.relative <= _LARGEST:
            return Confirmed(first, larger, second.by, second.slopes)
        apart = gaps.relative if gaps.relative > _LARGEST else larger.relative
        before, symptom = gaps, f"the {worst} of two independent solves differ by {apart:.0e}"
        if gaps.relative > 1e-3 and magnification(solver, first) > SENSITIVE**2:
            break  # no tolerance would do
    raise NoReferenceError(f"{symptom}; {likely_cause(solver, first)}")


def _second(solver: ReferenceSolver, first: Solution, model: ComplexModel, care: int) -> _Second:
    method = method_for(first.trajectories, care)
    try:
        return _second_by(method, solver, first, model, care)
    except StallError:
        if method != "LSODA":
            raise
    # From a state at rest, LSODA may never notice that the model is stiff.
    return _second_by("BDF", solver, first, model, care)


def _second_by(
    method: str, solver: ReferenceSolver, first: Solution, model: ComplexModel, care: int
) -> _Second:
    parts = []
    for trajectory in first.trajectories:
        weights = trajectory.experiment.weights
        solve = SecondSolve(solver.equations, model, trajectory, method, care)
        tick = solver.ticker("the second solve", trajectory.experiment)
        outputs, *others = solve.at_readings(tick)
        root = np.sqrt(weights / solver.problem.reading_count)
        values, slopes = (of_readings(each, root) for each in others)
        parts.append([outputs[weights > 0], values[0], slopes[0], *values[1:], *slopes[1:]])
    outputs, residuals, slopes, *of_sigmas = found = np.concatenate(parts, axis=1)
    if not np.isfinite(found).all():
        raise NoReferenceError(f"{method} gives a value that is not finite")
    return _Second(outputs, residuals, slopes, f"{method} with a complex step", *of_sigmas)


def _closer(
    first: Solution, second: _Second, solver: ReferenceSolver, p: Array, tol: float
) -> _Second:
    """With the slopes from differences, if those are closer.

    A sensitivity may swell a millionfold in a fast transient and shrink again. A complex step then
    loses those digits, and a difference does not.
    """
    step = 1e-3 * min(1.0, first.variation / (norm(second.slopes) or 1.0))
    if not step:  # the outputs are constant, as at a steady state
        return second
    points = ((p + k * step * solver.direction, w) for k, w in _DIFFERENCE.items())
    solver = solver.limited_by(first)
    try:
        slopes = sum(weight * solver.residuals(point, tol) for point, weight in points) / step
    except ReferenceTimeoutError:
        raise
    except NoReferenceError:
        return second
    by = second.by.replace("with a complex step", "and by differences")
    other = second._replace(slopes=np.asarray(slopes), by=by)
    return min(second, other, key=lambda each: _compared(first, each, solver)[0].relative)


def _compared(first: Solution, second: _Second, solver: ReferenceSolver) -> tuple[Gaps, str]:
    """It also names what differs most."""
    direction, likelihood = solver.direction, solver.likelihood
    twice = 2 * likelihood.roots if likelihood else 0.0  # times log_sigmas, their share of the mean
    # Residuals or derivatives that are next to nothing are set against the outputs instead.
    misfit = max(norm(first.residuals), 0.1 * first.variation, 1e-5 * first.signal)
    effect = max(norm(second.slopes), 1e-4 * first.variation, 1e-7 * first.signal)
    own = first.slopes @ direction
    terms = 2 * second.residuals * second.slopes + twice * second.sigma_slopes
    if first.has_jacobian:
        apart, slopes = terms - 2 * first.residuals * own, norm(second.slopes - own)
        apart -= 0 if first.sigma_slopes is None else twice * (first.sigma_slopes @ direction)
    else:  # the adjoint gives one number for each experiment
        counts = [np.count_nonzero(each.experiment.weights) for each in first.trajectories]
        apart = np.bincount(np.repeat(np.arange(len(own)), counts), terms, len(own)) - own
        slopes = 0.0
    outputs, gradient = norm(second.outputs - first.outputs), max(abs(apart.sum()), norm(apart))
    shares = {
        "outputs": _share(outputs, norm(first.outputs)),
        "residuals": _share(norm(second.residuals - first.residuals), misfit),
        "derivatives": _share(max(slopes, _share(gradient, 2 * misfit)), effect),
    }
    loss = float(second.residuals @ second.residuals) - first.mean_square
    loss += float(np.sum(twice * (second.log_sigmas - first.log_sigmas)))
    unit = likelihood.count / 2 if likelihood else 1.0
    # One direction shows about half of an error that lies in several.
    gaps = Gaps(outputs, unit * abs(loss), unit * 2 * float(gradient), max(shares.values()))
    return gaps, max(shares, key=shares.__getitem__)


def _share(difference: float, size: float) -> float:
    if not np.isfinite([difference, size]).all():  # a NaN would lose in every maximum
        return np.inf
    return float(difference / size if size else difference != 0)


def magnification(solver: ReferenceSolver, solution: Solution) -> float:
    """The most that a small change of the state grows by the end, in units of its peak."""
    found = 0.0
    for each in solution.trajectories:
        peaks, times = each.peaks[: solver.equations.states], each.experiment.times
        seeds = np.cos(np.arange(len(peaks))) / np.where(peaks > 0, peaks, np.inf)
        sensitivities = Sensitivities(solver.equations, each, times[-1:])
        tick = solver.ticker("the adjoint", each.experiment)
        _, (back,) = sensitivities.backward(seeds[None, None], tick)
        # A state that starts small is changed by that little, so that plain growth does not count.
        (start,) = each.states(times[:1])
        found = max(found, norm(back * np.where(start != 0, start, each.thresholds[: len(peaks)])))
    return found


def likely_cause(solver: ReferenceSolver, solution: Solution) -> str:
    if (growth := magnification(solver, solution)) > SENSITIVE:
        return (
            f"a small change of the initial state grows {growth:.0e}-fold, so the model is "
            "chaotic or unstable; shorten the record with [data] window"
        )
    names = solver.problem.model.states
    for each in solution.trajectories:
        if cause := _narrow_feature(solver, each) or _rounding(each, names):
            return f"the likely cause is {cause}"
    jumps = (jump for each in solution.trajectories for at in each.jumps.values() for jump in at)
    if any(isinstance(jump, Switch) for jump in jumps):
        return "the likely cause is a switch that the state only grazes; smooth it with tanh"
    return (
        "the likely cause is a point where the model or its derivative is singular, or an output "
        "that is a small difference of large states"
    )


def _narrow_feature(solver: ReferenceSolver, trajectory: Trajectory) -> str:
    """The sensitivities to its place swell and shrink again, and rounding is what they leave."""
    states, tangents = trajectory.peaks.reshape(2, -1)
    modes, lengths = trajectory.u[:, solver.equations.modes], trajectory.ends - trajectory.starts
    is_near = (trajectory.travel > 0.1) | np.append(False, (modes[1:] != modes[:-1]).any(axis=1))
    lengths = np.where(is_near, lengths / lengths.sum(), np.inf)
    if not (lengths.min(initial=np.inf) < _NARROW and (tangents > states / _NARROW).any()):
        return ""
    t = epoch_of(trajectory.experiment) + trajectory.starts[lengths.argmin()]
    return (
        f"rounding in a very narrow feature near t = {t:.6g}, whose place depends on a fitted "
        "parameter; widen it, or write it as an event"
    )


def _rounding(trajectory: Trajectory, names: tuple[str, ...]) -> str:
    shares = trajectory.noise.sum(axis=0) / np.where(trajectory.peaks > 0, trajectory.peaks, np.inf)
    if not shares.max() > 1e-9:
        return ""
    return (
        f"rounding in the rate of {names[shares.argmax() % len(names)]}, which is a small "
        "difference of large terms; measure the states from a nearer zero"
    )
