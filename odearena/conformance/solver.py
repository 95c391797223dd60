"""The checks of a backend that solves the ODE. Its answers are held against the reference's."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from timeit import timeit

import numpy as np
from numpy.typing import ArrayLike

from odearena.base.errors import SolverError, UnsupportedError
from odearena.catalog.backend_ref import BackendRef
from odearena.conformance.common import (
    TOL,
    AbsentPartError,
    Check,
    WorthKnowingError,
    aligned_problem,
    awkward_problem,
)
from odearena.measures.cell import Cell
from odearena.measures.scoring import error_limit
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.programs import runtime
from odearena.programs.contract import Backend
from odearena.programs.objective import Objective
from odearena.reference.cache import cached_at_guess
from odearena.reference.solver import ReferenceSolver
from odearena.timing.late import FAR, require_finished

# A repeated call that is this many times as fast has kept its answer.
_REMEMBERS = 3
_TRIES = 10


class SolverChecks:
    """The checks of one solver. The first builds it, and the others use what that has built."""

    def __init__(self, ref: BackendRef, device: str) -> None:
        backend = ref.load()
        assert isinstance(backend, Backend)
        self._backend = backend
        self._problem = awkward_problem()
        self._device = device
        cell = Cell(self._problem, ref, device, tol=TOL, max_steps=400, sweep=True)
        self._settings = cell.settings(state_scale=1.0)

    def checks(self) -> dict[str, Check]:
        """The checks by their names, in the order in which they must run."""
        return {
            "it builds": self._build,
            "outputs": lambda: _check_outputs(self._objective, self._problem),
            "loss and gradient": lambda: _check_gradient(self._objective, self._problem),
            "other parameters, with no compiling": self._other_parameters,
            "it works at every call": self._keeps_no_answer,
            "its result is ready": self._result_is_ready,
            "other readings and weights": self._other_data,
            "device": lambda: self._objective.check_placement(),
            "Jacobian": self._jacobian,
            "batch": self._batch,
            "another tolerance": self._other_tolerance,
            "a solution that blows up": self._blow_up,
            "two runs with events": self._events,
            "a stack of experiments": self._stack,
        }

    def _build(self) -> None:
        runtime.start(self._backend, self._device, "float64")
        self._objective = self._built_for(self._problem)

    def _built_for(self, problem: Problem) -> Objective:
        return Objective(self._backend, problem, self._settings)

    def _unchecked_gradient(self, p: Array) -> Array:
        """The backend's own array, which an Objective would have copied."""
        part = self._objective.parts[0]
        _, gradient = part.solver.loss_and_gradient(p, part.readings, part.weights)
        return gradient

    def _other_parameters(self) -> str:
        problem = self._problem
        compilations = runtime.compilation_counter(self._backend.framework)
        first = np.asarray(self._unchecked_gradient(problem.guess))
        first_as_returned = first.copy()
        compilations_before = compilations()
        detail = _check_gradient(self._objective, problem.with_guess(1.1 * problem.guess))
        if compilations() != compilations_before:
            raise SolverError("it traced or compiled again; jit its functions once, in build")
        if not np.array_equal(first, first_as_returned, equal_nan=True):
            raise SolverError("a second call changed the first one's result; return a new array")
        return detail

    def _keeps_no_answer(self) -> None:
        self._require_work("outputs", self._objective.parts[0].solver.outputs)
        self._require_work("gradient", self._unchecked_gradient)

    def _require_work(self, what: str, call: Callable[[Array], object]) -> None:
        """Raises SolverError if the call is far faster at a point that it has just seen.

        Noise only ever adds time, so the least times of several tries are compared.
        """
        at_new = math.inf
        at_known = math.inf
        for number in range(1, _TRIES + 1):
            p = self._problem.guess * (1 + number / 97)
            at_new = min(at_new, timeit(partial(call, p.copy()), number=1))
            at_known = min(at_known, timeit(partial(call, p.copy()), number=1))
            if at_new < _REMEMBERS * at_known:
                return
        raise SolverError(
            f"it gives its {what} {at_new / at_known:.0f} times as fast at a point that it has "
            "just seen; keep no answers, since a fit never asks for one twice"
        )

    def _result_is_ready(self) -> None:
        problem = self._problem
        for call in (Objective.outputs, Objective.loss_and_gradient):
            near = [call(self._objective, problem.guess * factor) for factor in (1, 1 + 1e-9)]
            require_finished(self._objective, partial(call, p=problem.guess * (1 + FAR)), near)
        try:
            _check_outputs(self._objective, problem)
        except SolverError:  # which is a fault of another kind, with a check of its own
            return
        _check_outputs(self._objective, problem.with_guess(1.1 * problem.guess))

    def _other_data(self) -> str:
        problem = self._problem
        weights = problem.weights * np.arange(len(problem.weights))[:, None]
        other = problem.with_data(readings=problem.readings / 2, weights=weights)
        return _check_gradient(self._objective.with_data(other), other)

    def _jacobian(self) -> str:
        if not self._objective.has_jacobian:
            raise AbsentPartError("so fits use L-BFGS, and not least squares")
        p = self._problem.guess
        right = ReferenceSolver(self._problem).solve(p)
        residuals, jacobian = self._objective.residuals_and_jacobian(p)
        _compared("the residuals, which should be unweighted, are", residuals, right.residuals)
        return _compared("it is", jacobian, right.jacobian)

    def _batch(self) -> str:
        if not self._objective.has_batching:
            raise AbsentPartError("so the harness loops over the members")
        problem = self._problem
        members = problem.guess * [[1, 1, 1], [1.1, 1.1, 1.1], [2, 0.5, -1]]
        references = [cached_at_guess(problem.with_guess(p)) for p in members]
        outputs = self._objective.outputs(members)[:, problem.weights > 0]
        losses, gradients = self._objective.loss_and_gradient(members)
        _compared("its outputs are", outputs, [right.outputs.value for right in references])
        _compared("its losses are", losses, [right.loss.value for right in references])
        right_gradients = [right.gradient.value for right in references]
        return _compared("its gradients are", gradients, right_gradients)

    def _other_tolerance(self) -> str:
        """Goes to a loose tolerance and back, which shows whether the tight one takes effect."""
        loose = self._objective.with_tolerance(replace(self._settings, rtol=1e-2, atol=1e-2))
        tight = loose.with_tolerance(self._settings) if loose else None
        if tight is None:
            raise AbsentPartError("so a sweep builds it again for each")
        return _check_gradient(tight, self._problem)

    def _blow_up(self) -> str:
        """Solves at c = 2, where the term c x² sends x to infinity before the last reading."""
        try:
            with np.errstate(all="ignore"):
                outputs = self._objective.outputs(np.array([0.8, 1.5, 2.0]))
        except UnsupportedError:
            raise
        except SolverError as error:
            return f"it says so: {str(error).partition(';')[0]}"
        except Exception as error:
            raise WorthKnowingError(
                f"it raises {type(error).__name__}; SolverError is clearer"
            ) from None
        if np.isfinite(outputs).all():
            raise WorthKnowingError(
                "it gives finite numbers and raises nothing, which can mislead a fit"
            )
        return "its outputs are not finite"

    def _events(self) -> str:
        dose = {"column": "dose", "set": {"v": "v + k*dose", "x": "x/2 + v"}}
        events = {"dose": dose} if self._backend.events else {}
        problem = awkward_problem(experiments=2, events=events)
        detail = _check_gradient(self._built_for(problem), problem)
        if not self._backend.events:
            raise AbsentPartError(f"two experiments are right ({detail}), but it has no events")
        return detail

    def _stack(self) -> str:
        if not self._backend.stacks:
            raise AbsentPartError("so the harness loops over the experiments")
        problem = aligned_problem()
        objective = self._built_for(problem)
        return f"{_check_gradient(objective, problem)}; {objective.batching}"


def _check_outputs(objective: Objective, problem: Problem) -> str:
    """Holds the outputs at the problem's guess against the reference."""
    at_readings = objective.outputs(problem.guess)[problem.weights > 0]
    return _compared("its outputs are", at_readings, cached_at_guess(problem).outputs.value)


def _check_gradient(objective: Objective, problem: Problem) -> str:
    """Holds the loss and the gradient at the problem's guess against the reference."""
    right = cached_at_guess(problem)
    loss, gradient = objective.loss_and_gradient(problem.guess)
    _compared("the loss, which should be Σ weights × residuals², is", loss, right.loss.value)
    return _compared("the gradient is", gradient, right.gradient.value)


def _compared(subject: str, answer: ArrayLike, right: ArrayLike) -> str:
    """States the relative error, or raises SolverError if it is over the limit for a row.

    `subject` begins the message, and ends in its verb.
    """
    error = float(np.linalg.norm(np.subtract(answer, right)) / np.linalg.norm(np.asarray(right)))
    if not error <= error_limit(TOL):
        raise SolverError(f"{subject} off by {error:.1e} at a tolerance of {TOL:g}")
    return f"error {error:.0e}"
