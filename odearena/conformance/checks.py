"""Whether a backend keeps the contract. Its answers are held against the reference's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from odearena.base.errors import SolverError, UnsupportedError
from odearena.catalog.backend_ref import BackendRef
from odearena.execution.connection import Connection
from odearena.execution.limits import Limits
from odearena.execution.worker import Worker, WorkerFailure
from odearena.measures.adapters import NetworkAdapter, adapter_for
from odearena.measures.cell import Cell
from odearena.measures.late import FAR, require_finished
from odearena.measures.scoring import outcome_of
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.pinn.config import PinnConfig
from odearena.programs import runtime
from odearena.programs.contract import Backend
from odearena.programs.objective import Objective
from odearena.readers.problem_file import build_problem
from odearena.reference.cache import cached_at_guess
from odearena.reference.solver import ReferenceSolver

_TOL, _LIMIT = 1e-8, 1e-4  # the limit is that of a row's status
_REMEMBERS = 3  # times, that a repeated call is faster if its answer was kept
_TRIES = 10
_MODEL: dict[str, Any] = {
    "t0": 0.5,
    "parameters": {"k": {"guess": 0.8}, "x0": {"guess": 1.5}, "c": {"guess": 0.05}},
    "inputs": {"u": {"column": "u", "hold": "step"}, "w": {"column": "w", "hold": "linear"}},
    "states": {
        "x": {"initial": "x0 + u", "rate": "v + u + c*x^2"},
        "v": {"initial": 0, "rate": "w*cos(t) - k*x"},
    },
    "data": {"time": "t", "group": "run"},
    "observe": {"a": {"model": "x + k*u", "sigma": 0.5}, "b": "v*t"},
}
# No reading at the start, replicates, gaps, a step, a ramp that bends, and a dose at the start.
_ROWS = {
    "t": [0.5, 1.0, 1.0, 1.25, 1.5, 2.0],
    "u": [0.3, None, None, -0.4, None, None],
    "w": [0.0, None, None, 1.0, None, 0.2],
    "dose": [0.2, None, None, 0.7, None, None],
    "a": [None, 2.0, 2.2, 1.0, None, 0.3],
    "b": [None, -0.5, None, None, -1.0, -2.5],
}


class Result(NamedTuple):
    check: str
    status: str  # ok, failed, warning, absent, unsupported or unavailable
    detail: str = ""


class _AbsentError(Exception):
    """The backend does not offer this optional part."""


class _WarningError(Exception):
    """Within the contract, but worth knowing."""


def conform(backend: BackendRef, device: str, timeout: float) -> list[Result]:
    """In a worker, with that long for each check."""
    variables, results = runtime.environment(backend.framework, device, stock=False), []
    with Worker(
        partial(_send_results, backend, device), Limits(timeout), variables=variables
    ) as worker:
        try:
            while result := worker.receive():
                results.append(result)
        except WorkerFailure as failure:
            check = f"the one after {results[-1].check!r}" if results else "it builds"
            results.append(Result(check, "failed", failure.explained))
    return results


def _send_results(backend: BackendRef, device: str, connection: Connection) -> None:
    for result in conformance(backend, device):
        connection.send(result)
    connection.send(None)


def conformance(backend: BackendRef, device: str) -> Iterator[Result]:
    """In this process. It stops if the first check fails."""
    suite = (_Network if backend.is_network else _Solver)(backend, device)
    for number, (name, check) in enumerate(suite.checks().items()):
        try:
            result = Result(name, "ok", check() or "")
        except _AbsentError as error:
            result = Result(name, "absent", str(error))
        except _WarningError as error:
            result = Result(name, "warning", str(error))
        except Exception as error:  # whatever a library raises
            outcome = outcome_of(error)
            result = Result(name, outcome.status, outcome.reason)
        yield result
        if not number and result.status != "ok":
            return


def _problem(*, experiments: int = 1, **changes: Any) -> Problem:
    first = pd.DataFrame(_ROWS, dtype=float)
    tables = [(first * (1 + k / 4)).assign(run=k) for k in range(experiments)]
    for table in tables:
        table.loc[0, "t"] = 0.5
    return build_problem(_MODEL | changes, "conformance", pd.concat(tables))


def _compared(what: str, found: Any, right: Any) -> str:
    error = float(np.linalg.norm(np.subtract(found, right)) / np.linalg.norm(right))
    if not error <= _LIMIT:
        raise SolverError(f"{what} off by {error:.1e} at a tolerance of {_TOL:g}")
    return f"error {error:.0e}"


class _Solver:
    def __init__(self, ref: BackendRef, device: str) -> None:
        self._problem = _problem()
        self._cell = Cell(self._problem, ref, device, tol=_TOL, max_steps=400, sweep=True)
        backend = ref.load()
        assert isinstance(backend, Backend)
        self._backend, self._settings = backend, self._cell.settings(1.0)

    def checks(self) -> dict[str, Callable[[], str | None]]:
        return {
            "it builds": self._build,
            "outputs": self._outputs,
            "loss and gradient": lambda: self._gradient(self._objective, self._problem),
            "other parameters, with no compiling": self._again,
            "it works at every call": self._no_memory,
            "its result is ready": self._ready,
            "other readings and weights": self._other_data,
            "device": lambda: self._objective.check_placement(),
            "Jacobian": self._jacobian,
            "batch": self._batch,
            "another tolerance": self._tolerance,
            "a solution that blows up": self._blow_up,
            "two runs with events": self._events,
            "a stack of experiments": self._stack,
        }

    def _build(self) -> None:
        runtime.start(self._backend, self._cell.device, "float64")
        self._objective = Objective(self._backend, self._problem, self._settings)

    def _outputs(self, p: Array | None = None) -> str:
        problem = self._problem if p is None else self._problem.with_guess(p)
        found = self._objective.outputs(problem.guess)[problem.weights > 0]
        return _compared("its outputs are", found, cached_at_guess(problem).outputs.value)

    def _gradient(self, objective: Objective, problem: Problem, p: Array | None = None) -> str:
        right = cached_at_guess(problem if p is None else problem.with_guess(p))
        loss, gradient = objective.loss_and_gradient(problem.guess if p is None else p)
        _compared("the loss, which should be Σ weights × residuals², is", loss, right.loss.value)
        return _compared("the gradient is", gradient, right.gradient.value)

    def _again(self) -> str:
        compilations = runtime.compilation_counter(self._backend.framework)
        solver, _, _, _, *data = self._objective.parts[0]
        kept = np.asarray(solver.loss_and_gradient(self._problem.guess, *data)[1])
        before, copy = compilations(), kept.copy()
        detail = self._gradient(self._objective, self._problem, 1.1 * self._problem.guess)
        if compilations() != before:
            raise SolverError("it traced or compiled again; jit its functions once, in build")
        if not np.array_equal(kept, copy, equal_nan=True):
            raise SolverError("a second call changed the first one's result; return a new array")
        return detail

    def _no_memory(self) -> None:
        """Noise only ever adds time, so the least times of several tries are compared."""
        solver, _, _, _, *data = self._objective.parts[0]
        calls = {
            "outputs": solver.outputs,
            "gradient": lambda p: solver.loss_and_gradient(p, *data),
        }
        for what, call in calls.items():
            new = math.inf
            known = math.inf
            for k in range(1, _TRIES + 1):
                p = self._problem.guess * (1 + k / 97)
                new = min(new, timeit(partial(call, p.copy()), number=1))
                known = min(known, timeit(partial(call, p.copy()), number=1))
                if new < _REMEMBERS * known:
                    break
            else:
                raise SolverError(
                    f"it gives its {what} {new / known:.0f} times as fast at a point that it has "
                    "just seen; keep no answers, since a fit never asks for one twice"
                )

    def _ready(self) -> None:
        guess = self._problem.guess
        for call in (Objective.outputs, Objective.loss_and_gradient):
            near = [call(self._objective, guess * factor) for factor in (1, 1 + 1e-9)]
            require_finished(self._objective, partial(call, p=guess * (1 + FAR)), near)
        try:
            self._outputs()
        except SolverError:  # which is a fault of another kind, with a check of its own
            return
        self._outputs(1.1 * guess)

    def _other_data(self) -> str:
        problem = self._problem
        weights = problem.weights * np.arange(len(problem.weights))[:, None]
        other = problem.with_data(readings=problem.readings / 2, weights=weights)
        return self._gradient(self._objective.with_data(other), other)

    def _jacobian(self) -> str:
        if not self._objective.has_jacobian:
            raise _AbsentError("so fits use L-BFGS, and not least squares")
        p = self._problem.guess
        right = ReferenceSolver(self._problem).solve(p)
        residuals, jacobian = self._objective.residuals_and_jacobian(p)
        _compared("the residuals, which should be unweighted, are", residuals, right.residuals)
        return _compared("it is", jacobian, right.jacobian)

    def _batch(self) -> str:
        if not self._objective.has_batching:
            raise _AbsentError("so the harness loops over the members")
        problem = self._problem
        members = problem.guess * [[1, 1, 1], [1.1, 1.1, 1.1], [2, 0.5, -1]]
        right = [cached_at_guess(problem.with_guess(p)) for p in members]
        outputs = self._objective.outputs(members)[:, problem.weights > 0]
        losses, gradients = self._objective.loss_and_gradient(members)
        _compared("its outputs are", outputs, [each.outputs.value for each in right])
        _compared("its losses are", losses, [each.loss.value for each in right])
        return _compared("its gradients are", gradients, [each.gradient.value for each in right])

    def _tolerance(self) -> str:
        loose = self._objective.with_tolerance(replace(self._settings, rtol=1e-2, atol=1e-2))
        tight = loose and loose.with_tolerance(self._settings)
        if not tight:
            raise _AbsentError("so a sweep builds it again for each")
        return self._gradient(tight, self._problem)

    def _blow_up(self) -> str:
        try:
            with np.errstate(all="ignore"):
                outputs = self._objective.outputs(np.array([0.8, 1.5, 2.0]))
        except UnsupportedError:
            raise
        except SolverError as error:
            return f"it says so: {str(error).partition(';')[0]}"
        except Exception as error:
            raise _WarningError(
                f"it raises {type(error).__name__}; SolverError is clearer"
            ) from None
        if np.isfinite(outputs).all():
            raise _WarningError(
                "it gives finite numbers and raises nothing, which can mislead a fit"
            )
        return "its outputs are not finite"

    def _events(self) -> str:
        dose = {"column": "dose", "set": {"v": "v + k*dose", "x": "x/2 + v"}}
        problem = _problem(experiments=2, events={"dose": dose} if self._backend.events else {})
        detail = self._gradient(Objective(self._backend, problem, self._settings), problem)
        if not self._backend.events:
            raise _AbsentError(f"two experiments are right ({detail}), but it has no events")
        return detail

    def _stack(self) -> str:
        """Those of the check before have times of their own. These are aligned, with gaps."""
        if not self._backend.stacks:
            raise _AbsentError("so the harness loops over the experiments")
        first = pd.DataFrame(_ROWS, dtype=float)
        tables = [(first * (1 + k / 20)).assign(t=first["t"], run=k) for k in range(8)]
        tables[1] = tables[1].drop(index=[2, 4])
        problem = build_problem(_MODEL, "conformance", pd.concat(tables))
        objective = Objective(self._backend, problem, self._settings)
        return f"{self._gradient(objective, problem)}; {objective.batching}"


class _Network:
    def __init__(self, ref: BackendRef, device: str) -> None:
        problem = _problem(inputs={"u": 0.3, "w": "t"})
        self._cell = Cell(problem, ref, device, tol=_TOL, config=PinnConfig(width=8, epochs=200))

    def checks(self) -> dict[str, Callable[[], str | None]]:
        return {
            "it builds": self._build,
            "loss and gradient": self._gradient,
            "device": lambda: self._objective.check_placement(),
            "training": self._training,
        }

    def _build(self) -> None:
        runtime.start(self._cell.backend.load(), self._cell.device, "float64")
        self._adapter: NetworkAdapter = adapter_for(self._cell, 1.0)
        self._objective = self._adapter.build()

    def _gradient(self) -> str:
        found = self._objective.loss_and_gradient(self._adapter.start)
        score = self._adapter.score_gradient([cached_at_guess(self._cell.problem)], *found)
        if score.complaint:
            raise SolverError(score.complaint)
        return f"error {score.errors['gradient_error']:.0e}"

    def _training(self) -> str:
        first, *_, last = self._adapter.fit(self._objective).history
        if not last.loss < first.loss:
            raise SolverError(f"the loss went from {first.loss:.3g} to {last.loss:.3g}")
        return f"the loss fell from {first.loss:.3g} to {last.loss:.3g}"
