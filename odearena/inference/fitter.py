"""A fit for its answer, inside a worker. The reference then checks that it is a minimum."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

from odearena.base.errors import InputError, NoReferenceError, SolverError, WriteError
from odearena.fitting.optimizer import Optimizer, minimise
from odearena.fitting.search import Ending, Fit, Iterate
from odearena.measures.builders import builder_for
from odearena.measures.cell import Cell
from odearena.measures.failures import explained, outcome_of
from odearena.measures.features import SolvedPoint, sighting
from odearena.measures.fit import fit_from_guess, missed_signal, score_with_trajectory, warm_up
from odearena.model.arrays import Array
from odearena.model.likelihood import Likelihood
from odearena.model.problem import MOST_ANALYSED, Problem
from odearena.pinn.training import Callbacks
from odearena.programs import runtime
from odearena.programs.objective import Objective
from odearena.reference.agreement import confirmed
from odearena.reference.assertions import failed_assertion
from odearena.reference.at_guess import takes_jacobian
from odearena.reference.brief import brief_features
from odearena.reference.identifiability import Identifiability
from odearena.reference.optimum import at_bounds, minimum_beside, refine
from odearena.reference.settling import require_settled_at
from odearena.reference.solver import ReferenceSolver, Solution
from odearena.reference.survey import Survey, surveyed
from odearena.reference.validation import rmse_by_experiment, validate

_ADVICE = "; try another guess, another backend or a tighter --tol"


@dataclass(frozen=True)
class Answer:
    status: str
    reason: str
    backend: str
    optimizer: str
    network: dict[str, Any] | None  # its settings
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
    trajectory_rmse: float | None = None
    energy_drift: float | None = None
    at_bounds: list[str] = field(default_factory=list)
    runs: dict[str, float] = field(default_factory=dict)  # each experiment's RMS residual
    validation: dict[str, float] = field(default_factory=dict)  # the same, of the held-out ones
    validation_rmse: float | None = None
    start_losses: list[float | None] = field(default_factory=list)  # where each start led
    widened: bool = False
    llh: float | None = None  # without priors, where the loss is a likelihood
    covariance_array: Array | None = field(default=None, repr=False, compare=False)

    @property
    def facts(self) -> dict[str, Any]:
        """The fields that `fit --json` prints. The covariance is too large to be among them."""
        names = [each.name for each in fields(Answer) if each.name != "covariance_array"]
        return {name: getattr(self, name) for name in names}

    @staticmethod
    def without_fit(cell: Cell, status: str, reason: str) -> "Answer":
        if cell.backend.is_network:
            return Answer(status, reason, cell.backend.name, "adam", asdict(cell.config))
        return Answer(status, reason, cell.backend.name, cell.optimizer.name, None)


class Attempt(NamedTuple):
    answer: Answer
    stopped_short: bool = False  # of the optimum, where another backend may get further


class Fitter:
    """A cell's backend, built. A solver with a Jacobian gets `with_jacobian` on a mean square."""

    def __init__(
        self,
        cell: Cell,
        with_jacobian: Optimizer,
        callbacks: Callbacks,
        survey: Survey | None = None,
    ) -> None:
        backend = cell.backend
        state_scale = (survey or surveyed(cell.problem, cell.problem.guess)).state_scale
        self._state_scale = state_scale
        os.environ.update(runtime.environment(backend.framework, cell.device, stock=cell.stock))
        runtime.start(backend.load(), cell.device, cell.dtype)
        self.cell = cell
        self.on_iterate: Callable[[Iterate], None] | None = None  # of a search
        self._builder = builder_for(cell, state_scale, callbacks)
        self.objective = self._builder.build()
        suits = len(cell.problem.parameters) <= MOST_ANALYSED and not cell.problem.is_likelihood
        if isinstance(self.objective, Objective) and self.objective.has_jacobian and suits:
            self.cell = replace(cell, optimizer=with_jacobian)

    @property
    def _solver(self) -> Objective:
        """The objective, where the backend is known to be a solver."""
        assert isinstance(self.objective, Objective)
        return self.objective

    def take(self, problem: Problem) -> None:
        """A solver is built again for it."""
        self.cell = replace(self.cell, problem=problem)
        self._builder = builder_for(self.cell, self._state_scale)
        self.objective = self._builder.build()

    def fit(self) -> Fit:
        warm_up(self.cell, self.objective, self._builder.start)
        fit = fit_from_guess(self.cell, self.objective)
        self.objective.check_placement()
        return fit

    def refit(self, problem: Problem, start: Array | None = None) -> Fit:
        """A solver's fit to other readings or weights at the same times."""
        fit = self.search(problem, start)
        if fit.ending is Ending.OUT_OF_STEPS and self.cell.optimizer.lr is None:
            raise SolverError(f"the fit had not settled when {fit.stop}; give it more --steps")
        require_settled_at(problem, fit.parameters)
        if cause := failed_assertion(problem, fit.parameters):
            raise SolverError(f"at the estimate, {cause}")
        return fit

    def search(self, problem: Problem, start: Array | None, unseen: int = 0) -> Fit:
        """The same, however it ends."""
        objective = self._solver.with_data(problem)
        cell = self.cell
        return minimise(
            objective, problem.parameters, cell.optimizer, cell.tol, start, unseen, self.on_iterate
        )

    def judge(self, fit: Fit) -> Answer:
        return self.assess(fit).answer

    def assess(self, fit: Fit) -> Attempt:
        problem, p = self.cell.problem, fit.parameters
        if cause := failed_assertion(problem, p):
            reason = f"at the estimate, {cause}; bound the parameters to where the model holds"
            return Attempt(replace(self.unjudged(fit), status="failed", reason=reason))
        network, settled = self.cell.backend.is_network, fit.ending is Ending.SETTLED
        solver = ReferenceSolver(problem)
        solution = confirmed(solver, p, jacobian=takes_jacobian(problem, identify=True)).solution
        missed = "" if network else self._missed_feature(fit, solver, solution)
        fit = fit if network else replace(fit, loss=solution.loss)
        answer = self._facts(fit, solution)
        if not problem.has_optimum:
            unsettled = f"the fit had not settled when {fit.stop}"
            complaint = missed or (missed_signal(problem, fit) if settled else unsettled)
            status = "inaccurate" if complaint else "ok"
            return Attempt(replace(answer, status=status, reason=complaint))
        if network:  # one that missed the data says nothing of where the optimum is
            optimum = refine(problem, [p, problem.guess], solver)
        else:
            near = minimum_beside(solver, p, solution) if settled else None
            optimum = near or refine(problem, [p], solver)
        score = score_with_trajectory(self._builder, optimum, fit)
        if missed:
            complaint = "; ".join(filter(None, [missed, score.complaint]))
            score = replace(score, complaint=complaint, stopped_short=True)
        if score.complaint:  # a wrong fit can end where no parameter has any effect
            best = optimum.parameters
            identifiability = Identifiability(problem, best, solver.solve(best))
        else:
            identifiability = Identifiability(problem, p, solution)
        answer = replace(
            answer,
            status="inaccurate" if score.complaint else "ok",
            reason=score.complaint + _ADVICE * score.stopped_short,
            scored=dict(zip(problem.scores, problem.scored(p).tolist(), strict=True)),
            stderr={} if score.complaint else identifiability.standard_errors(),
            covariance_array=None if score.complaint else identifiability.covariance(),
            unidentifiable=identifiability.groups(),
            optimum_gap=score.errors.get("optimum_gap"),
            recovery_error=score.errors.get("recovery_error"),
            trajectory_rmse=score.errors.get("trajectory_rmse"),
            energy_drift=score.errors.get("energy_drift"),
        )
        return Attempt(answer, score.stopped_short)

    def _missed_feature(self, fit: Fit, solver: ReferenceSolver, solution: Solution) -> str:
        """A complaint, if the backend's solve at the estimate steps over one."""
        features = brief_features(solver, solution.trajectories)
        point = SolvedPoint(self.cell.problem, features, solution.outputs, fit.loss - solution.loss)
        return sighting(point, lambda: self._solver.outputs(fit.parameters)).complaint

    def _facts(self, fit: Fit, solution: Solution) -> Answer:
        """All that needs no optimum."""
        problem = self.cell.problem
        validation, is_named = validate(problem, fit.parameters), problem.experiments[0].name
        likelihood = Likelihood(problem)
        llh = -likelihood.of_residuals(solution.residuals, solution.log_sigmas)
        answer = self.unjudged(fit)
        if problem.is_likelihood:
            answer = replace(answer, sse=likelihood.chi2(solution.residuals), llh=llh)
        return replace(
            answer,
            runs=rmse_by_experiment(problem, solution.residuals) if is_named else {},
            validation=validation.by_experiment if validation else {},
            validation_rmse=validation.rmse if validation else None,
        )

    def unjudged(self, fit: Fit) -> Answer:
        """All that needs no reference."""
        problem, p = self.cell.problem, fit.parameters
        near = at_bounds(problem, p, slack=1e-7)  # a trust region stays just off its bounds
        return replace(
            Answer.without_fit(self.cell, "ok", ""),
            parameters=problem.named(p),
            sse=None if problem.is_likelihood else fit.loss * problem.reading_count,
            loss=fit.loss,
            initial_loss=None if self.cell.backend.is_network else fit.history[0].loss,
            evaluations=fit.evaluations,
            at_bounds=[each.name for each, at in zip(problem.parameters, near, strict=True) if at],
            widened=fit.widened,
        )


def attempt(
    cell: Cell,
    with_jacobian: Optimizer,
    callbacks: Callbacks,
    survey: Survey | None = None,
    find: Callable[[Fitter], Fit] = Fitter.fit,
) -> Attempt:
    """Builds the backend, and judges the fit that `find` makes with it."""
    try:
        fitter = Fitter(cell, with_jacobian, callbacks, survey)
        cell = fitter.cell
        fit = find(fitter)
    except Exception as error:  # whatever a library raises
        return Attempt(failure(cell, error))
    try:
        return fitter.assess(fit)
    except NoReferenceError as error:
        reason = f"there is no reference to check the fit against: {error}"
        return Attempt(replace(fitter.unjudged(fit), status="unscored", reason=reason))


def failure(cell: Cell, error: Exception) -> Answer:
    """The answer of a backend that raised. Bad input and a failing disk are not its fault."""
    if isinstance(error, InputError | WriteError):
        raise error
    outcome = outcome_of(error)
    is_solver = isinstance(error, SolverError) and not cell.backend.is_network
    reason = explained(outcome.reason, cell.problem) if is_solver else outcome.reason
    return Answer.without_fit(cell, outcome.status, reason)
