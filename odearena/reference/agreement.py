"""A result stands only when the two solves agree. Their disagreement is its stated error."""

from copy import copy
from typing import NamedTuple

import numpy as np

from odearena.errors import NoReferenceError, ReferenceTimeoutError
from odearena.model.arrays import Array
from odearena.reference.complex_step import ComplexModel
from odearena.reference.second_solve import SecondSolve, method_for
from odearena.reference.sensitivity import Sensitivities
from odearena.reference.solver import TIGHT, ReferenceSolver, Solution

# Closer than the first, one comparison will do. Up to the second it takes two in a row, since a
# single one can come out small by chance.
_CLOSE, LARGEST_DISAGREEMENT = 1e-8, 1e-6
_ROUNDS = ((TIGHT, 1.0), (1e-12, 1e-6), (1e-13, 1e-30))  # the tolerance, and the floors' depth
_NO_EFFECT = 1e-7  # of the signal; a smaller derivative is compared absolutely
_SENSITIVE = 1e6  # a magnification that turns the finest tolerance into a disagreement


class Gaps(NamedTuple):
    """How far the two solves are apart, as norms."""

    outputs: float
    residuals: float
    loss: float
    gradient: float  # in units of each parameter's size
    relative: float  # the largest, of the outputs, the residuals and their derivatives


class Confirmed(NamedTuple):
    solution: Solution
    gaps: Gaps
    second_method: str


def confirmed(solver: ReferenceSolver, p: Array, *, jacobian: bool = True) -> Confirmed:
    solver, before = copy(solver), None
    model = ComplexModel(solver.equations.rate)
    for care, (tol, solver.depth) in enumerate(_ROUNDS):
        try:
            solution = solver.solve(p, tol, jacobian=jacobian)
        except NoReferenceError as error:
            if not care or isinstance(error, ReferenceTimeoutError):
                raise
            break  # the last comparison says more than this does
        if not np.isfinite([solution.loss, *solution.gradient]).all():
            raise NoReferenceError(
                f"the solution is too large: the loss is {solution.loss:.3g}; if the model is "
                "unstable, shorten the record with [data] window"
            )
        comparison = _Comparison(solver, solution, model, care)
        gaps = comparison.gaps
        if gaps and gaps.relative <= _CLOSE:
            return Confirmed(solution, gaps, comparison.method)
        if gaps and before and max(gaps.relative, before.relative) <= LARGEST_DISAGREEMENT:
            return Confirmed(solution, Gaps(*map(max, gaps, before)), comparison.method)
        if gaps and gaps.relative > 1e-3 and comparison.magnification() > _SENSITIVE**2:
            break  # no tolerance would do
        before = gaps
    raise NoReferenceError(comparison.complaint())


class _Comparison:
    def __init__(
        self, solver: ReferenceSolver, solution: Solution, model: ComplexModel, care: int
    ) -> None:
        self._solver, self._solution, self._care = solver, solution, care
        self.method = method_for(solution.trajectories, care)
        self.gaps, self._failure = None, ""
        try:
            found = self._second(model)
        except ReferenceTimeoutError:
            raise
        except NoReferenceError as error:
            self._failure = str(error)
        else:
            self.gaps = self._gaps(*found)

    def _second(self, model: ComplexModel) -> list[Array]:
        parts, count = [], self._solver.problem.reading_count
        for trajectory in self._solution.trajectories:
            weights = trajectory.experiment.weights
            tick = self._solver.ticker("the second solve", trajectory.experiment)
            second = SecondSolve(self._solver.equations, model, trajectory, self.method, self._care)
            outputs, *others = second.at_readings(tick)
            scaled = (outputs, *(np.sqrt(weights / count) * each for each in others))
            parts.append([each[weights > 0] for each in scaled])
        found = [*map(np.concatenate, zip(*parts, strict=True))]
        if not np.isfinite(found).all():
            raise NoReferenceError(f"{self.method} gives a value that is not finite")
        return found

    def _gaps(self, outputs: Array, residuals: Array, slopes: Array) -> Gaps:
        first, direction = self._solution, self._solver.direction
        # Near a perfect fit the residuals are themselves no measure.
        misfit = max(_norm(first.residuals), 0.1 * first.variation, 1e-5 * first.signal)
        effect = max(_norm(slopes), _NO_EFFECT * first.signal)
        own, terms = first.slopes @ direction, 2 * residuals * slopes
        self._shares = {"outputs": _share(outputs - first.outputs, _norm(first.outputs))}
        self._shares["residuals"] = _share(residuals - first.residuals, misfit)
        if first.has_jacobian:
            self._shares["derivatives"] = _share(slopes - own, effect)
            apart = terms - 2 * first.residuals * own
        else:  # the adjoint gives one number for each experiment
            counts = [np.count_nonzero(each.experiment.weights) for each in first.trajectories]
            apart = np.bincount(np.repeat(np.arange(len(own)), counts), terms, len(own)) - own
        gradient = max(abs(apart.sum()), _norm(apart))
        self._shares["gradients"] = _share(np.array([gradient]), 2 * misfit * effect)
        return Gaps(
            outputs=_norm(outputs - first.outputs),
            residuals=_norm(residuals - first.residuals),
            loss=abs(float(residuals @ residuals) - first.loss),
            gradient=2 * gradient,  # one direction shows about half of an error in several
            relative=max(self._shares.values()),
        )

    def magnification(self) -> float:
        """Of a small change of the initial state, by the end, in units of each state's peak."""
        equations, found = self._solver.equations, 0.0
        for trajectory in self._solution.trajectories:
            peaks, end = trajectory.peaks[: equations.states], trajectory.experiment.times[-1:]
            seeds = np.cos(np.arange(len(peaks))) / np.where(peaks > 0, peaks, np.inf)
            tick = self._solver.ticker("the adjoint", trajectory.experiment)
            with np.errstate(all="ignore"):
                _, back = Sensitivities(equations, trajectory, end).backward(
                    seeds[None, None], tick
                )
                found = max(
                    found, _norm(back[0] * trajectory.states(trajectory.experiment.times[:1])[0])
                )
        return found

    def complaint(self) -> str:
        if self.gaps is None:
            symptom = f"the first solve cannot be confirmed, since {self._failure}"
        else:
            what, share = max(self._shares.items(), key=lambda pair: pair[1])
            symptom = f"the {what} of two independent solves differ by {share:.0e}"
            if share <= LARGEST_DISAGREEMENT:
                symptom += f", and by over {LARGEST_DISAGREEMENT:.0e} at a looser tolerance"
        return f"{symptom}; {self._cause()}"

    def _cause(self) -> str:
        trajectories, n = self._solution.trajectories, self._solver.equations.states
        if (growth := self.magnification()) > _SENSITIVE:
            return (
                f"a small change of the initial state grows {growth:.0e}-fold, so the model is "
                "chaotic or unstable; shorten the record with [data] window"
            )
        names = self._solver.problem.model.states
        for each in trajectories:
            ends = np.abs(each.states(each.experiment.times)).max(axis=0)
            noise = (each.noise.sum(axis=0) / np.where(each.peaks > 0, each.peaks, np.inf)).reshape(
                2, n
            )
            if noise.max() > 1e-10 and len(ends):
                step, state = each.noise[:, noise.argmax()].argmax(), noise.argmax() % n
                return (
                    f"the likely cause is rounding in the rate of {names[state]}, most near "
                    f"t = {each.starts[step]:.6g}: it is a small difference of large terms, or has "
                    "a very narrow feature; measure the state from a nearer zero"
                )
        if self._solution.variation < 1e-6 * self._solution.signal:
            return (
                "the likely cause is rounding, since the outputs change by under 1e-6 of their "
                "size; measure them from a nearer zero"
            )
        if any(each.jumps for each in trajectories) and self._solver.equations.switches_move:
            return "the likely cause is a switch that the state only grazes; smooth it with tanh"
        return (
            "the likely cause is a point where the model or its derivative is singular, or an "
            "output that is a small difference of large states"
        )


def _norm(values: Array) -> float:
    """Its square may overflow or underflow."""
    return float(np.hypot.reduce(values, initial=0.0))


def _share(difference: Array, size: float) -> float:
    return _norm(difference) / size if size else float(difference.any())
