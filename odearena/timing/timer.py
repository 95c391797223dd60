"""Times a measure's call with pytest-benchmark, in each of the ways that a measure can ask for.

A solve can take 7 µs. So whatever is not the measure's own call is done between the rounds.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from time import perf_counter
from typing import TypeVar, cast

import numpy as np
from pytest_benchmark.fixture import BenchmarkFixture

from odearena.base.errors import SolverError
from odearena.measures.builders import Builder, Built, SolverBuilder
from odearena.measures.contract import Searchable, Stepper
from odearena.model.arrays import Array
from odearena.programs import runtime
from odearena.programs.objective import LOOP, Objective
from odearena.store.columns import COUNTING
from odearena.store.measurement import Outcome
from odearena.timing.bench import Bench
from odearena.timing.cost import CallTimes, TimedCall, cost_of
from odearena.timing.memory import memory_of
from odearena.timing.points import OwnPoints
from odearena.timing.probe import Probe, Probed
from odearena.timing.replay import replay_of
from odearena.timing.rounds import LONGEST_TURN_S, WarmRounds, require_nothing_compiled

_Result = TypeVar("_Result")

# The most seconds that a series of steps leaves of the row's time, for its scoring.
_SCORING_S = 40.0


class BenchmarkTimer:
    """The `Timer` of measures/contract.py, for one row. It writes what it finds into `outcome`.

    `on_move` is given each new `guess`, between the rounds.

    Attributes:
        objective: The objective whose answer is scored, once it has been built.
        probed: What the calls before the rounds have shown of the backend.
        total_s: The seconds that building and one answer take.
        building_s: The part of those that is building and compiling.
    """

    def __init__(
        self,
        measure: str,
        builder: Builder,
        benchmark: BenchmarkFixture,
        bench: Bench,
        outcome: Outcome,
        on_move: Callable[[Array], None],
    ) -> None:
        self.builder = builder
        self.guess = builder.start
        self.objective: Built | None = None
        self.probed = Probed(warm_s=0.0)
        self.total_s = 0.0
        self.building_s = 0.0

        self._cell = builder.cell
        self._benchmark = benchmark
        self._bench = bench
        self._outcome = outcome
        self._on_move = on_move
        self._earlier = bench.earlier[measure]
        self._is_first_tolerance = not self._earlier.exist
        self._compilations = runtime.compilation_counter(self._cell.backend.framework)
        self._own_points = _own_points_for(builder)
        self._rounds = WarmRounds(
            bench, self._own_points, is_first_tolerance=self._is_first_tolerance
        )
        # The points besides the guess, as they were given and as the next round has them.
        self._exact_points: Sequence[Array] = ()
        self._moved_points: Sequence[Array] = ()
        self._is_slow = False  # so that a round gives way between its calls

    def time(self, call: Callable[[Objective], _Result]) -> _Result:
        """Builds the solver and times `call`, which reads `guess`. Returns the last result."""
        # A bench may also time a network here, if it calls only `loss_and_gradient`.
        on_either = cast(Callable[[Built], _Result], call)
        return self._time_rounds(on_either, on_either, calls=1)

    def time_at_points(
        self, call: Callable[[Built, Array], _Result], points: Sequence[Array]
    ) -> list[_Result]:
        """Times `call` at the guess and at `points`, and returns the results in that order."""

        def at_guess(objective: Built) -> _Result:
            return call(objective, self.guess)

        def at_all(objective: Built) -> list[_Result]:
            results = []
            for p in self._moved_points:
                try:
                    results.append(call(objective, p))
                except Exception:
                    self._outcome.details["failed_at"] = self._cell.problem.named(p)
                    raise
                if self._is_slow:
                    self._rounds.give_way_within_round()
            # The guess goes last, because the counts of work are those of the latest call.
            return [call(objective, self.guess), *results]

        self._exact_points = points
        self._moved_points = points
        calls = 1 + len(points)
        self._outcome.values["points"] = calls
        self._outcome.details["points"] = [p.tolist() for p in points]
        if not points:
            return [self._time_rounds(at_guess, at_guess, calls)]
        return self._time_rounds(at_guess, at_all, calls)

    def _time_rounds(
        self,
        one_call: Callable[[Built], object],
        one_round: Callable[[Built], _Result],
        calls: int,
    ) -> _Result:
        """Times `one_call` cold, and then warm rounds that each make that many calls."""
        began = perf_counter()
        objective = self._build()
        first_answer = one_call(objective)
        first_call_s = perf_counter() - began
        self._note_first_call(first_call_s)

        compilations = self._compilations()
        is_warm_only = self._bench.is_warm_only
        if not is_warm_only:
            self._rounds.give_way(0.0)
        unchecked = objective.for_repeats() if isinstance(objective, Objective) else objective
        self._probe(objective, one_call, first_answer, first_call_s)
        if is_warm_only:  # whose probe may run beside other work
            self._rounds.give_way(0.0)
        warm_s = self.probed.warm_s
        self._is_slow = calls * warm_s > 2 * LONGEST_TURN_S
        pilot_s: float | None = warm_s
        if calls > 1 or is_warm_only:
            self._move(to_own_points=True)
            is_affordable = self._rounds.may_repeat(calls * warm_s)
            pilot_s = self._seconds_of(lambda: one_round(unchecked)) if is_affordable else None
        rounds = 1 if pilot_s is None else self._rounds.count_after_pilot(pilot_s, calls)

        def arguments() -> Iterator[tuple[tuple[Built], dict[str, object]]]:
            stats = self._benchmark.stats  # None under --benchmark-disable
            if stats is not None:
                stats.iterations = calls  # by which it divides each round's time
                if pilot_s is not None:
                    stats.update(pilot_s)
            for rounds_left in self._rounds.in_turns(rounds):
                # The last round is scored, so it has the reference's points and every check.
                is_last = rounds_left == 0
                self._move(to_own_points=not is_last or self.probed.remembers)
                waited_before = self._rounds.waited_s
                yield (objective if is_last else unchecked,), {}
                self._take_off_last_round(self._rounds.waited_s - waited_before)

        setups = arguments()
        result: _Result = self._benchmark.pedantic(one_round, setup=setups.__next__, rounds=rounds)
        next(setups, None)  # which corrects the last round
        self._is_slow = False
        if self.probed.remembers:  # it has seen the guess, so the round to score is not timed
            self._move(to_own_points=False)
            result = one_round(objective)
        self._finish(objective, compilations)

        self.total_s = first_call_s + (calls * warm_s if pilot_s is None else pilot_s)
        self.building_s = max(first_call_s - warm_s, 0.0)
        if self._bench.with_costs:
            times = CallTimes(warm_s, first_call_s, self._bench.deadline)
            self._count_costs(objective, one_call, times)
        return result

    def _take_off_last_round(self, waited_s: float) -> None:
        """pytest-benchmark's clock went on while the round gave way to other processes."""
        if (stats := self._benchmark.stats) is not None:
            stats["data"][-1] -= waited_s / stats.iterations

    def _seconds_of(self, call: Callable[[], object]) -> float:
        began = self._rounds.clock()
        call()
        return self._rounds.clock() - began

    def _probe(
        self,
        objective: Built,
        one_call: Callable[[Built], object],
        first_answer: object,
        first_call_s: float,
    ) -> None:
        """Makes the few calls that decide at which points the rounds are made."""

        def call_at(probed_objective: Built, p: Array) -> object:
            self._set_guess(p)
            return one_call(probed_objective)

        probe = Probe(objective, call_at, self.builder.start, self._own_points)
        self.probed = probe.result(first_answer, first_call_s)
        self._outcome.details["keeps_guess"] = self.probed.keeps_guess

    def _move(self, *, to_own_points: bool) -> None:
        """Sets the points of the next round: either the exact ones, or new ones near those."""
        start = self.builder.start
        if to_own_points and not self.probed.keeps_guess:
            self._set_guess(self._own_points.near(start))
        else:
            self._set_guess(np.copy(start))
        move = self._own_points.near if to_own_points else np.copy
        self._moved_points = [move(p) for p in self._exact_points]

    def _set_guess(self, p: Array) -> None:
        self.guess = p
        self._on_move(p)

    def _count_costs(
        self, objective: Built, one_call: Callable[[Built], object], times: CallTimes
    ) -> None:
        def at_own_point(counted: Built) -> None:
            self._move(to_own_points=True)
            try:
                one_call(counted)
            finally:
                self._move(to_own_points=False)

        call = TimedCall(at_guess=one_call, at_own_point=at_own_point)
        self._outcome.values |= cost_of(self.builder, objective, call, times)
        self._outcome.details["counting"] = COUNTING

    def time_search(
        self,
        search: Callable[[Searchable], _Result],
        warm_up: Callable[[Built, Array], None],
        *,
        compiled_by: str | None = None,
    ) -> _Result:
        """Times a whole search of an optimiser, and repeats it if it is quick."""
        reused = None
        if compiled_by:
            reused = self._bench.earlier[compiled_by].objectives.get(self._cell.tol)
        clock = self._rounds.clock
        began = clock()
        objective = reused or self._build()
        self.objective = objective
        warm_up(objective, self._own_points.near(self.builder.start))
        replay = replay_of(objective, self._own_points, self._rounds)
        compilations = self._compilations()
        self.building_s = clock() - began

        self._rounds.give_way(0.0)
        waited_before = self._rounds.waited_s
        result: _Result = self._benchmark.pedantic(search, args=(replay.objective,))
        self._take_off_last_round(self._rounds.waited_s - waited_before)
        self.total_s = clock() - began
        if not reused:
            self._note_first_call(self.total_s)
        # The fixture serves once, and only now is it known whether there is time for more.
        stats = self._benchmark.stats
        if stats is not None and self._rounds.may_repeat(first_s := stats["data"][-1]):
            for _ in self._rounds.in_turns(self._rounds.count(first_s) - 1):
                replay.rewind()
                stats.update(self._seconds_of(lambda: search(replay.objective)))
        self._finish(objective, compilations)
        return result

    def time_steps(self, stepper: Stepper, count: int) -> None:
        """Times that many steps, and at least two. It stops early rather than run out of time."""
        self._earlier.exist = True
        stepper.step(lambda step: step(), checked=True)
        self.total_s = sum(stepper.seconds)
        self._note_first_call(self.total_s)
        compilations = self._compilations()
        self._rounds.give_way(0.0)
        scoring_s = min(_SCORING_S, 0.3 * (self._bench.deadline - perf_counter()))

        def later_round(step: Callable[[], float]) -> float:
            loss = step()
            if self._benchmark.stats is not None:
                self._benchmark.stats.update(stepper.seconds[-1])
            return loss

        timed_round = self._benchmark.pedantic  # which serves only once
        step_s = 0.0  # the first step has compiled, and so says nothing of the next
        for steps_left in self._rounds.in_turns(max(count - 1, 1)):
            is_late = perf_counter() + 4 * step_s + scoring_s > self._bench.deadline
            is_last = steps_left == 0 or is_late
            stepper.step(timed_round, checked=is_last)
            if is_last:
                break
            timed_round = later_round
            step_s = stepper.seconds[-1]
            self._rounds.news = stepper.progress()
        self._rounds.news = ""
        self.building_s = max(self.total_s - stepper.seconds[-1], 0.0)
        self._finish(stepper, compilations)
        if self._bench.with_costs:
            framework = self._cell.backend.framework
            with suppress(SolverError):  # of a step that is no part of the row
                memory = memory_of(stepper.untimed_step, framework, self._cell.device)
                self._outcome.values |= memory

    def _build(self) -> Built:
        """Builds the backend, with what an earlier tolerance has compiled if it allows that."""
        earlier = self._earlier
        objective = self.builder.build(earlier.first_objective)
        self.objective = objective
        if not earlier.exist or self._cell.sweep:  # a tuned row before a sweep has nothing to lend
            earlier.first_objective = objective
        earlier.exist = True
        if self._bench.is_further:
            earlier.objectives[self._cell.tol] = objective
        if isinstance(objective, Objective):
            self._note_batching(objective)
        return objective

    def _note_batching(self, objective: Objective) -> None:
        """Says in the row how the many solves of one call are made, if there are many."""
        if self._cell.batch > 1 and objective.batching == LOOP:
            self._outcome.values["batching"] = "library" if objective.has_batching else LOOP
        elif self._cell.stacks:
            self._outcome.values["batching"] = objective.batching

    def _note_first_call(self, seconds: float) -> None:
        if self._bench.fresh_process:  # in one that has served other cells, nothing is cold
            self._outcome.first_call_s = seconds
            self._outcome.values["cold"] = self._is_first_tolerance

    def _finish(self, timed: Built | Stepper, compilations_before: int) -> None:
        """Ends the rounds, and raises SolverError if their times would be false."""
        self._rounds.give_way(1.0)
        timed.check_placement()
        require_nothing_compiled(self._compilations() - compilations_before)


def _own_points_for(builder: Builder) -> OwnPoints:
    cell = builder.cell
    if isinstance(builder, SolverBuilder):
        return OwnPoints(cell.dtype, cell.problem.bounds, cell.problem.sizes)
    return OwnPoints(cell.dtype)
