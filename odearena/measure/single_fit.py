"""One fit in this process, for its answer. The reference then checks that it is a minimum."""

import os
from dataclasses import dataclass, field, replace

from odearena.fitting.optimizer import Optimizer, minimise
from odearena.frameworks import runtime
from odearena.measure.cell import Cell
from odearena.measure.scoring import outcome_of, score_fit
from odearena.objective import Objective
from odearena.reference.identifiability import Identifiability
from odearena.reference.optimum import refine
from odearena.reference.solver import ReferenceSolver


@dataclass(frozen=True)
class Answer:
    status: str
    reason: str
    backend: str
    optimizer: str
    parameters: dict[str, float] = field(default_factory=dict)
    scored: dict[str, float] = field(default_factory=dict)
    stderr: dict[str, float] = field(default_factory=dict)
    unidentifiable: list[list[str]] = field(default_factory=list)
    sse: float | None = None
    loss: float | None = None
    initial_loss: float | None = None
    evaluations: int | None = None
    optimum_gap: float | None = None
    recovery_error: float | None = None


def fit_once(cell: Cell, with_jacobian: Optimizer) -> Answer:
    """With the cell's optimiser, or with `with_jacobian` if the backend gives one."""
    problem, backend, optimizer = cell.problem, cell.backend.load(), cell.optimizer
    settings = cell.settings(ReferenceSolver(problem, problem.guess).state_scale)
    os.environ.update(runtime.environment(backend.framework, cell.device, stock=cell.stock))
    try:
        runtime.start(backend, cell.device, cell.dtype)
        objective = Objective(backend, problem, settings)
        optimizer = with_jacobian if objective.has_jacobian else optimizer
        fit = minimise(objective, problem.parameters, optimizer, cell.tol)
        objective.check_placement()
    except Exception as error:  # whatever a library raises
        outcome = outcome_of(error)
        return Answer(outcome.status, outcome.reason, backend.name, optimizer.name)

    solver = ReferenceSolver(problem, fit.parameters)
    solution = solver.solve(fit.parameters)
    optimum = refine(problem, [fit.parameters], solver)
    score = score_fit(problem, optimum, replace(fit, loss=solution.loss))
    identifiability = Identifiability(problem, fit.parameters, solution)
    return Answer(
        status="inaccurate" if score.complaint else "ok",
        reason=score.complaint,
        backend=backend.name,
        optimizer=optimizer.name,
        parameters=problem.named(fit.parameters),
        scored=dict(
            zip(problem.model.scored, problem.scored(fit.parameters).tolist(), strict=True)
        ),
        stderr={} if score.complaint else identifiability.standard_errors(),
        unidentifiable=identifiability.groups(),
        sse=solution.loss * problem.reading_count,
        loss=solution.loss,
        initial_loss=fit.history[0].loss,
        evaluations=fit.evaluations,
        optimum_gap=score.errors["optimum_gap"],
        recovery_error=score.errors["recovery_error"],
    )
