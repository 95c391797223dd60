"""The fixture of a bench on a script: it times one way to make the script's call, and scores it."""

from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

from numpy.typing import NDArray
from pytest_benchmark.fixture import BenchmarkFixture

from odearena.base.errors import UnsupportedError
from odearena.measures.of_scripts.objective import CallObjective, TimedCall, built, prepare
from odearena.measures.of_scripts.scores import score_call
from odearena.measures.of_scripts.task import FINEST, ScriptTask
from odearena.measures.scoring import Score
from odearena.measures.tightening import (
    JudgedScore,
    Pace,
    by_the_limit,
    is_suspect,
    lasting_error,
    second_look,
)
from odearena.measures.tuning import held_to_target
from odearena.model.arrays import Array, require_finite
from odearena.programs import runtime
from odearena.store.columns import COUNTING, JUDGING, YOURS
from odearena.store.measurement import Outcome, sketch
from odearena.timing.bench import Bench
from odearena.timing.memory import memory_of
from odearena.timing.points import OwnPoints
from odearena.timing.recording import NotOkError, record
from odearena.timing.rounds import WarmRounds, require_nothing_compiled

# The seconds for solving again at tighter tolerances, for the script's own call and for another.
_LOOKING_S = {True: 30.0, False: 10.0}
# A call that takes longer than this is made once more for its memory only if it is the script's.
_QUICK_S = 0.1


class ScriptTrial:
    """The `trial` fixture of a script's row, which has only `measure`."""

    def __init__(self, task: ScriptTask, benchmark: BenchmarkFixture, bench: Bench) -> None:
        if obstacle := task.obstacle():
            raise UnsupportedError(obstacle)
        self._task = task
        self._cell = task.cell
        self._call = task.cell.problem.call
        self._benchmark = benchmark
        self._bench = bench
        self._is_yours = self._cell.is_own_call and self._cell.backend.name == YOURS
        self.outcome = Outcome("failed", "the bench scored nothing")
        self.outcome.values = {
            "device_name": prepare(self._cell),
            "loop_flag": runtime.uses_loop_flag(self._cell.backend.framework, self._cell.device),
        }

    def measure(self) -> None:
        """Times the row, scores it and records it. Raises NotOkError unless the row is `ok`."""
        earlier = self._bench.earlier[self._task.measure]
        began = perf_counter()
        objective = built(self._cell)
        call = objective.timed_call(self._task.measure)
        call(self._call.point)
        first_call_s = perf_counter() - began
        if not self._bench.is_warm_only:
            self.outcome.first_call_s = first_call_s
            self.outcome.values["cold"] = not earlier.exist
        answer, warm_s = self._timed(objective, call, is_first=not earlier.exist)
        earlier.exist = True

        if self._bench.with_costs:
            self.outcome.values |= objective.work()
            self.outcome.details["counting"] = COUNTING
            if self._is_yours or warm_s < _QUICK_S:
                framework = self._cell.backend.framework
                point = self._call.point
                self.outcome.values |= memory_of(lambda: call(point), framework, self._cell.device)
        judgement = self._judged(objective, answer, Pace(max(first_call_s - warm_s, 0), warm_s, 0))
        self._record(judgement)
        if judgement.status != "ok":
            raise NotOkError(judgement.reason)

    def _timed(
        self, objective: CallObjective, call: TimedCall, *, is_first: bool
    ) -> tuple[NDArray[Any], float]:
        """Makes the warm rounds, and gives the last one's answer and the seconds of the first.

        They are at the script's own point, since the least move can change the work. Only a user's
        backend, which might remember an answer, gets a new point for each.
        """
        point = self._call.point
        points = OwnPoints(self._cell.dtype)
        is_trusted = self._cell.is_own_call or self._cell.backend.is_builtin
        rounds = WarmRounds(self._bench, points, is_first_tolerance=is_first)
        compilations = runtime.compilation_counter(self._cell.backend.framework)
        compilations_before = compilations()

        def next_point() -> Array:
            return point if is_trusted else points.near(point)

        rounds.give_way(0.0)
        pilot_point = next_point()
        pilot_began = perf_counter()
        call(pilot_point)
        pilot_s = perf_counter() - pilot_began
        count = rounds.count_after_pilot(pilot_s, 1)

        def arguments() -> Iterator[tuple[tuple[Array], dict[str, object]]]:
            if self._benchmark.stats is not None:
                self._benchmark.stats.update(pilot_s)
            for _ in rounds.in_turns(count):
                yield (next_point(),), {}

        answer = self._benchmark.pedantic(call, setup=arguments().__next__, rounds=count)
        rounds.give_way(1.0)
        objective.check_placement()
        require_nothing_compiled(compilations() - compilations_before)
        return answer if is_trusted else call(point), pilot_s

    def _judged(self, objective: CallObjective, answer: NDArray[Any], pace: Pace) -> JudgedScore:
        script = self._cell.problem
        measure = self._task.measure
        require_finite("solution" if measure == "solve" else "gradient", answer)
        if script.right is None:
            self.outcome.details["answer"] = sketch(answer)
            return JudgedScore("unscored", self._task.why_unscored(self._bench.references), {})
        right = script.right
        score = score_call(objective, self._cell, measure, answer)
        self.outcome.values |= score.errors
        self.outcome.details["judging"] = JUDGING
        if len(right.members) < self._call.members:
            self.outcome.values["scored_members"] = len(right.members)
        judgement = by_the_limit(score)
        has_fixed_steps = self._cell.is_own_call and not self._call.tolerances
        if not self._bench.is_further and not has_fixed_steps:
            judgement = self._looked_at_again(judgement, score, pace)
        return held_to_target(judgement, self._cell, measure, score.errors)

    def _looked_at_again(self, judgement: JudgedScore, score: Score, pace: Pace) -> JudgedScore:
        """Tells a wrong answer from a loose one, as `Looks` does for a problem."""
        cell = replace(self._cell, tol=max(self._cell.tol, FINEST[self._cell.dtype]))
        now = perf_counter()
        deadline = min((now + self._bench.deadline) / 2, now + _LOOKING_S[self._is_yours])
        pace = pace._replace(deadline=deadline)

        def score_at(tol: float) -> Score:
            if self._bench.keep:  # in case this solve ends the process
                self._record(judgement)
                self._bench.keep(self.outcome)
            return score_call(built(self._cell, tol), self._cell, self._task.measure)

        if is_suspect(cell, score):
            return second_look(cell, score, score_at, pace)
        # A backend is recommended only if it is about as accurate as the script's own call.
        if not self._is_yours:
            return judgement
        return lasting_error(cell, score, score_at, score.furthest.error, pace) or judgement

    def _record(self, judgement: JudgedScore) -> None:
        self.outcome.status = judgement.status
        self.outcome.reason = judgement.reason
        self.outcome.values |= judgement.columns
        group = f"{self._cell.problem.name}: {self._task.measure}"
        record(self._benchmark, self.outcome, self._task.identity(), group)
