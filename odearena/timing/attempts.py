"""Makes a backend's attempts at the tolerances that tuning asks for, in a worker of its own.

Their times are rough, since nothing takes turns with them and other workers may be running. They
only tell which backends are far behind.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter, process_time
from typing import NamedTuple, TypeVar

import numpy as np

from odearena.base.errors import SolverError
from odearena.execution.connection import Connection
from odearena.measures.builders import SolverBuilder, solver_builder
from odearena.measures.cell import Cell
from odearena.measures.context import ScoringContext
from odearena.measures.failures import explained, outcome_of
from odearena.measures.gradient import Gradient
from odearena.measures.gradient_scores import LossAndGradient
from odearena.measures.of_scripts.objective import built, prepare
from odearena.measures.of_scripts.scores import score_call
from odearena.measures.of_scripts.task import ScriptCell
from odearena.measures.references import References
from odearena.measures.scoring import Scored, Unscored
from odearena.measures.solve import Solve
from odearena.measures.tuning import Attempt
from odearena.model.problem import Problem
from odearena.programs import runtime
from odearena.programs.objective import Objective
from odearena.reference.at_guess import AtGuess
from odearena.store.measurement import Outcome

_Answer = TypeVar("_Answer")

# A quicker call is repeated for this long, and its least time counts.
_QUICK_S = 0.02
# A call that takes longer than this is made as seldom as it can be.
_SLOW_S = 0.2


class Request(NamedTuple):
    """Asks for an attempt. A script's own call has no target, and decides that of its rivals.

    If a warm call takes longer than `hopeless_s`, its answer is not scored, which takes more calls.
    """

    measure: str
    tol: float
    target: float | None
    hopeless_s: float = math.inf


@dataclass
class Attempts:
    """What a tuning worker runs. It answers each `Request` with an `Attempt`."""

    cell: Cell | ScriptCell
    references: References

    def __call__(self, runner: Connection) -> None:
        self._earlier: dict[str, Objective] = {}  # by the measure, to lend what it has compiled
        self._has_explained = False
        runner.send(self._failure_to_start())
        while True:
            runner.send(self._attempt(runner.receive()))

    def _failure_to_start(self) -> Outcome | None:
        cell = self.cell
        try:
            if isinstance(cell, ScriptCell):
                prepare(cell)
            else:
                runtime.start(cell.backend.load(), cell.device, cell.dtype)
        except Exception as error:
            return outcome_of(error)
        return None

    def _attempt(self, request: Request) -> Attempt:
        cell = replace(self.cell, tol=request.tol, target=request.target)
        print(f"\n{cell.label}: an attempt at the {request.measure}, with tol {cell.tol:g}")
        try:
            if isinstance(cell, ScriptCell):
                return self._of_script(cell, request)
            return self._of_problem(replace(cell, sweep=True), request)
        except Exception as error:  # whatever a backend raises
            traceback.print_exception(error)
            failure = outcome_of(error)
            if isinstance(error, SolverError) and isinstance(cell, Cell):
                failure.reason = explained(failure.reason, cell.problem)
            return Attempt(cell.tol, failure=failure)

    def _of_problem(self, cell: Cell, request: Request) -> Attempt:
        builder = solver_builder(cell, self.references.survey.state_scale)
        watch = _Stopwatch(cell)
        objective = builder.build(self._earlier.get(request.measure))
        self._earlier[request.measure] = objective
        repeated = objective.for_repeats()
        if request.measure == "solve":
            outputs, first_call_s, seconds = watch.first_and_warm(
                lambda: repeated.outputs(builder.start.copy())
            )
        else:
            (loss, slopes), first_call_s, seconds = watch.first_and_warm(
                lambda: repeated.loss_and_gradient(builder.start.copy())
            )
        if seconds > request.hopeless_s:
            return Attempt(cell.tol, seconds=seconds, first_call_s=first_call_s)

        context = self._context(builder, objective)
        if request.measure == "solve":
            attempt = self._judged(cell, "solve", Solve(cell).score(np.copy(outputs), context))
            return attempt._replace(seconds=seconds, first_call_s=first_call_s)
        gradient = Gradient(cell)
        answers = [(loss, np.copy(slopes))]  # a backend may use its array again
        result = gradient.score(answers, context)
        # A miss at the guess spares a slow backend the other points.
        may_reach = (
            isinstance(result, Unscored) or Attempt.of(cell, "gradient", result.score).is_reached
        )
        if (path := gradient.path(self.references)) and (may_reach or seconds < _SLOW_S):
            at_points, path_s = watch.warm(lambda: _gradients_at(repeated, path))
            answers += at_points
            seconds = (seconds + path_s) / len(answers)
            result = gradient.score(answers, context)
        attempt = self._judged(cell, "gradient", result)
        return attempt._replace(seconds=seconds, first_call_s=first_call_s)

    def _judged(self, cell: Cell, measure: str, result: Scored | Unscored) -> Attempt:
        """Without a reference, any answer will do.

        A missed feature is sought where it would bar the attempt, and once to explain a complaint.
        """
        if isinstance(result, Unscored):
            return Attempt(cell.tol, is_reached=True)
        attempt = Attempt.of(cell, measure, result.score)
        if attempt.is_reached or (attempt.complaint and not self._has_explained):
            self._has_explained |= bool(attempt.complaint)
            with suppress(SolverError):  # of a solve that is no part of the row
                missed = result.sighting_at(cell.tol).complaint
                return Attempt.of(cell, measure, result.score, missed)
        return attempt

    def _of_script(self, cell: ScriptCell, request: Request) -> Attempt:
        assert isinstance(self.cell, ScriptCell)
        script = cell.problem
        measure = request.measure
        watch = _Stopwatch(cell)
        objective = built(self.cell, cell.tol)
        call = objective.timed_call(measure)
        answer, first_call_s, seconds = watch.first_and_warm(lambda: call(script.call.point))
        attempt = Attempt(cell.tol, is_reached=not script.right)
        if script.right and seconds <= request.hopeless_s:
            attempt = Attempt.of(cell, measure, score_call(objective, cell, measure, answer))
        return attempt._replace(seconds=seconds, first_call_s=first_call_s)

    def _context(self, builder: SolverBuilder, objective: Objective) -> ScoringContext:
        def objective_at(tol: float, problem: Problem) -> Objective:
            return objective if problem is builder.cell.problem else builder.build_for(problem)

        unused = Outcome("failed")
        return ScoringContext(builder, self.references, unused, objective_at, is_thorough=True)


def _gradients_at(objective: Objective, points: Sequence[AtGuess]) -> list[LossAndGradient]:
    answers = (objective.loss_and_gradient(right.parameters.copy()) for right in points)
    return [(loss, np.copy(gradient)) for loss, gradient in answers]


class _Stopwatch:
    """Starts when it is made. On a CPU it leaves out the time in which the process had no core."""

    def __init__(self, cell: Cell | ScriptCell) -> None:
        self._clocks: Sequence[Callable[[], float]] = [perf_counter]
        if cell.device == "cpu":
            self._clocks = [perf_counter, process_time]
        self._compilations = runtime.compilation_counter(cell.backend.framework)
        self._has_no_count = cell.backend.framework == "numpy"
        self._began = perf_counter()

    def first_and_warm(self, call: Callable[[], _Answer]) -> tuple[_Answer, float, float]:
        """Gives a call's answer, the seconds until that, and the seconds of a warm call."""
        compilations_before = self._compilations()
        answer, seconds = self._timed(call)
        first_call_s = perf_counter() - self._began
        may_have_compiled = self._has_no_count or self._compilations() > compilations_before
        if seconds > _SLOW_S and not may_have_compiled:
            return answer, first_call_s, seconds
        answer, seconds = self.warm(call)
        return answer, first_call_s, seconds

    def warm(self, call: Callable[[], _Answer]) -> tuple[_Answer, float]:
        """Gives the answer and the seconds of a call that has nothing left to compile."""
        least = math.inf
        end = perf_counter() + _QUICK_S
        while least == math.inf or perf_counter() < end:
            answer, seconds = self._timed(call)
            least = min(least, seconds)
        return answer, least

    def _timed(self, call: Callable[[], _Answer]) -> tuple[_Answer, float]:
        starts = [clock() for clock in self._clocks]
        answer = call()
        spans = [clock() - start for clock, start in zip(self._clocks, starts, strict=True)]
        # The processor's clock may be too coarse to have moved, as it is on Windows.
        return answer, min(span for span in spans if span > 0)
