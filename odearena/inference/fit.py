"""A fit for its answer's sake: a fast backend, several starts, and a widening horizon."""

import math
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any

from odearena.base.errors import (
    InputError,
    NoReferenceError,
    ReferenceTimeoutError,
    SolverError,
    UnavailableError,
    UnsupportedError,
)
from odearena.base.progress import Counters
from odearena.base.terminal import printable
from odearena.catalog.backend_ref import BackendRef
from odearena.catalog.backends import PLAIN_SOLVER, builtin_backends, find_backends
from odearena.execution.connection import report_progress
from odearena.execution.worker import WorkerFailure, call
from odearena.fitting.optimizer import Optimizer
from odearena.fitting.search import Fit, Iterate
from odearena.fitting.starts import spread_starts, widen_if_stalled
from odearena.inference import limits
from odearena.inference.fitter import Answer, Attempt, Fitter, attempt
from odearena.inference.options import FitOptions
from odearena.measures.cell import DEFAULT_TOL, Cell
from odearena.model.arrays import Array
from odearena.model.graph import Graph
from odearena.model.likelihood import loss_scale
from odearena.model.problem import Problem
from odearena.model.steady import speed_of, with_speed
from odearena.pinn.training import Callbacks
from odearena.programs import runtime
from odearena.reference.identifiability import Identifiability
from odearena.reference.misfit import misfit_of
from odearena.reference.settling import settled
from odearena.reference.solver import ROUGH, ReferenceSolver
from odearena.reference.survey import Survey, surveyed
from odearena.reference.time_limit import reference_limit

_TOL_FOR_AN_ANSWER = 1e-8
_NEAR_NOMINAL = 2.0  # a factor; the bounds of a PEtab problem often span ten decades
_FOR_A_CHECKPOINT_S = 30  # after Ctrl-C, to finish the epochs in hand
_COMPILING_S = 5.0  # for each layout of experiment
_MOST_EXTENSIONS = 4
_MOST_TOLD = 50  # parameters, in an estimate that is not confirmed yet
_TELL_EVERY_S = 0.25
_JACOBIANS = 20  # in a usual fit
_STEP_S = 60e-6  # of LSODA on a small model, for each step that the reference's survey took


@dataclass(frozen=True)
class Effort:
    with_jacobian: Optimizer
    callbacks: Callbacks
    chooses: bool  # the backend, which the user has not named
    starts: int
    widens: bool
    spread: float  # the factor within which the further starts lie


@dataclass(frozen=True)
class _Estimate:
    """Where a search has ended, which is known long before the reference has confirmed it."""

    parameters: dict[str, float]
    loss: float

    def __str__(self) -> str:
        values = [f"{name} = {value:.7g}" for name, value in self.parameters.items()]
        where = f" at {', '.join(values)}" if len(values) <= _MOST_TOLD else ""
        return f"the search ends with a loss of {self.loss:.6g}{where}; the reference now checks it"


class _SearchProgress:
    """Tells the parent process of a search's iterations, but only a few times a second."""

    def __init__(self, fitter: Fitter) -> None:
        self._fitter = fitter
        self._told_at = monotonic()

    def __call__(self, iterate: Iterate) -> None:
        if monotonic() < self._told_at + _TELL_EVERY_S:
            return
        self._told_at = monotonic()
        cell = self._fitter.cell
        most = max(cell.optimizer.steps, iterate.evaluations)
        text = f"evaluations by {cell.backend.name}; the loss is {iterate.loss:.6g}"
        report_progress("search", iterate.evaluations, most, text)


def fit_in_worker(problem: Problem, backend: str | None, options: FitOptions) -> Answer:
    """So the caller's frameworks stay as they are, and a crash is an answer like any failure."""
    backends = find_backends([backend or PLAIN_SOLVER[problem.stiff]])
    if len(backends) > 1:
        names = ", ".join(ref.name for ref in backends)
        raise InputError(f"{backend}: has several backends, and fit takes one of {names}")
    if options.starts > 1 and backends[0].is_network:
        raise InputError("--starts: a network has one start; vary --seed, or use `study ensemble`")
    count = len(problem.parameters)
    what = f"{options.starts:,} starts of {count:,} parameters"
    limits.require_at_most("--starts", options.starts * count, limits.DRAWS, what)
    tol = options.tol or (DEFAULT_TOL if backend else _TOL_FOR_AN_ANSWER)
    (cell,), with_jacobian = options.cells(problem, backends, tol)
    if options.resume and not options.checkpoint:
        raise InputError("--resume: name the file to go on from with --checkpoint")
    # Whoever sets the steps, or a learning rate, wants that very search.
    widens = options.widen and not options.steps and cell.optimizer.lr is None
    spread = options.spread or (_NEAR_NOMINAL if problem.is_nominal else math.inf)
    callbacks = options.callbacks(backends)
    effort = Effort(with_jacobian, callbacks, not backend, options.starts, widens, spread)
    grace = _FOR_A_CHECKPOINT_S if options.checkpoint else 0
    work = partial(_best_fit, cell, effort, options.reference_timeout)

    def follow(news: Any, *counts: Any) -> None:
        if isinstance(news, BackendRef):
            backends.append(news)
        elif isinstance(news, _Estimate):
            counters.console.print(printable(f"odearena: {problem.name}: {news}"))
        else:
            counters.show(news, *counts)

    with Counters() as counters:
        try:
            return call(work, log=sys.stderr, on_progress=follow, grace=grace)
        except WorkerFailure as failure:
            tried = replace(cell, backend=backends[-1])
            return Answer.without_fit(tried, failure.status, failure.explained)


def _best_fit(cell: Cell, effort: Effort, reference_timeout: float) -> Answer:
    """A backend that was chosen here gives way to the next if it fails, or stops short."""
    problem = cell.problem
    starts = [problem.guess]
    if effort.starts > 1:
        seed = cell.config.seed
        starts = list(spread_starts(problem.parameters, effort.starts, seed, effort.spread))
    answers, backends = [], [cell.backend]
    with reference_limit(reference_timeout, problem.name):
        survey = surveyed(problem, *starts)
        for backend in candidates(problem, survey, cell.device) if effort.chooses else backends:
            report_progress(backend)  # so that a crash is laid to the right one
            answer, stopped_short = _fit(replace(cell, backend=backend), effort, starts, survey)
            if answer.parameters and not stopped_short:
                return answer
            answers.append(answer)
    answer = next((answer for answer in answers if answer.parameters), answers[0])
    if answer.status == "failed" and survey.failure:
        return replace(answer, reason=f"{answer.reason} (in the reference, {survey.failure})")
    return answer


def _fit(cell: Cell, effort: Effort, starts: list[Array], survey: Survey) -> Attempt:
    losses: list[float | None] = []

    def find(fitter: Fitter) -> Fit:
        fitter.on_iterate = _SearchProgress(fitter)
        fits = [fitter.fit()] if cell.backend.is_network else _from_each(fitter, effort, starts)
        losses.extend(fit.loss if fit else None for fit in fits)
        best = _settling_long_enough(fitter, _best(fitter, effort, [fit for fit in fits if fit]))
        report_progress(_Estimate(fitter.cell.problem.named(best.parameters), best.loss))
        return best

    answer, stopped_short = attempt(cell, effort.with_jacobian, effort.callbacks, survey, find)
    return Attempt(replace(answer, start_losses=losses if answer.parameters else []), stopped_short)


def _settling_long_enough(fitter: Fitter, fit: Fit) -> Fit:
    """The estimate may take longer to reach its steady state than the guess did."""
    for _ in range(_MOST_EXTENSIONS):
        old, start = fitter.cell.problem, fit.parameters
        try:
            problem = settled(old, start)
        except ReferenceTimeoutError:  # which judging the fit will report
            break
        except NoReferenceError:  # it has none, and fits only because it was cut short
            problem, start = with_speed(old, 100 * speed_of(old)), fit.history[0].parameters
        if problem is old:
            break
        fitter.take(problem)
        again = fitter.search(problem, start)
        history, spent = [*fit.history, *again.history], fit.evaluations + again.evaluations
        fit = replace(again, history=history, evaluations=spent)
    return fit


def _best(fitter: Fitter, effort: Effort, fits: list[Fit]) -> Fit:
    """As if one search had set out from the first start, and spent all their evaluations."""
    lowest = min(fits, key=lambda fit: fit.loss)
    best = _without_drift(fitter, effort, lowest)
    history = best.history if lowest is fits[0] else [fits[0].history[0], *best.history]
    spent = best.evaluations + sum(fit.evaluations for fit in fits if fit is not lowest)
    return replace(best, evaluations=spent, history=history)


def _from_each(fitter: Fitter, effort: Effort, starts: list[Array]) -> list[Fit | None]:
    fits: list[Fit | None] = []
    errors: list[SolverError] = []
    for number, start in enumerate(starts):
        if len(starts) > 1:
            report_progress("fits", number, len(starts), "starts")
        try:
            fits.append(_from(fitter, effort, start))
        except SolverError as error:
            fits.append(None)
            errors.append(error)
    if not any(fits):
        raise errors[0]
    return fits


def _from(fitter: Fitter, effort: Effort, start: Array, unseen: int = 0) -> Fit:
    problem, search = fitter.cell.problem, partial(fitter.search, unseen=unseen)
    fit = search(problem, start)
    fitter.objective.check_placement()
    if not effort.widens:
        return fit
    return widen_if_stalled(problem, start, fit, search, partial(misfit_of, problem))


def _without_drift(fitter: Fitter, effort: Effort, fit: Fit) -> Fit:
    """Searches again if the reference finds more unseen directions than the search did.

    The error of finite differences gives such a direction a slope, which a trust region follows.
    """
    cell, problem, p = fitter.cell, fitter.cell.problem, fit.parameters
    if cell.backend.is_network or not (cell.optimizer.needs_jacobian and problem.has_optimum):
        return fit
    with suppress(SolverError, NoReferenceError):
        unseen = Identifiability(problem, p, ReferenceSolver(problem).solve(p, ROUGH)).unseen
        if unseen > fit.unseen:
            again = _from(fitter, effort, (first := fit.history[0]).parameters, unseen)
            noise = 1e-4 * loss_scale(problem, fit.loss) + cell.tol * (first.loss - fit.loss)
            best = again if again.loss <= fit.loss + noise else fit
            return replace(best, evaluations=fit.evaluations + again.evaluations)
    return fit


def candidates(problem: Problem, survey: Survey, device: str) -> list[BackendRef]:
    """The fastest that suits and is installed, and then one to fall back on."""
    builtins = builtin_backends()
    graph, count = Graph(problem.model.nodes), len(problem.model.parameters)
    rate = [graph.nodes[node] for node in graph.needed(problem.model.rate_nodes)]
    size = sum(15 + node.size / 100 if node.shape else 1 for node in rate)  # a NumPy call is dear
    plain_s = _JACOBIANS * (2 * count + 1) * survey.steps * _STEP_S * (1 + size / 50)
    layouts = len({each.layout for each in problem.experiments})

    names = ["scipy-lsoda-fd", "casadi-cvodes" if survey.stiff else "scipy-fd"]
    if device != "cpu":
        names = ["diffrax-kvaerno5" if survey.stiff else "diffrax-tsit5"]
    elif survey.switches_move:  # only differences see a switch move with the parameters
        names = ["scipy-lsoda-fd"] if survey.stiff else ["scipy-fd", "scipy-lsoda-fd"]
    elif survey.stiff:
        restarts = sum(len(each.levels) for each in problem.experiments)
        names = names[::-1] if plain_s > 1 and restarts < 200 else names
    elif plain_s > _COMPILING_S * layouts:
        compiled = ["numba-dopri5"] * (count <= 200) + [
            "diffrax-tsit5" + "-forward" * (count <= 20)
        ]
        names = [*[name for name in compiled if _is_usable(builtins[name], device)][:1], names[0]]
    found = [builtins[name] for name in names]
    return [each for each in found if _is_usable(each, device)] or found[:1]


def _is_usable(backend: BackendRef, device: str) -> bool:
    try:
        runtime.require_usable(backend, device, "float64")
    except (UnavailableError, UnsupportedError):
        return False
    return True
