"""What a bench file works with: one cell's backend, a clock, and the right answers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from odearena.base.errors import SolverError, UnsupportedError
from odearena.fitting.search import Fit
from odearena.measures import scoring
from odearena.measures.adapters import adapter_for
from odearena.measures.bench import Bench
from odearena.measures.cell import Task
from odearena.measures.cost import Calls, Clock, memory_of
from odearena.measures.looks import Looks, single_threaded_optimiser
from odearena.measures.probe import Probe, Probed, should_have_changed
from odearena.measures.references import takes_path
from odearena.measures.scorer import Scored, Scorer, on_path
from odearena.measures.scoring import explained
from odearena.measures.shares import MOST_SINGLED_OUT
from odearena.measures.tightening import Finding
from odearena.measures.training import TimedTraining
from odearena.model.arrays import Array
from odearena.programs import runtime
from odearena.programs.minibatches import MinibatchTrainer
from odearena.programs.objective import Objective
from odearena.stats.noise import TURNS
from odearena.store.columns import COUNTING, JUDGING
from odearena.store.measurement import Outcome, Status

_Result = TypeVar("_Result")

_LATER_SHARE = 0.3  # of the time for warm rounds, at a sweep's later tolerances
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 1000
# From five rounds on, one set of processes gives an interval whose ends are within a factor of 1.5.
_ENOUGH_ROUNDS = 5
_SLOW_SHARE = 8  # times the time for warm rounds, that those five may take
_SLOW_S = 2.0  # a fit that takes longer runs once, and so does a round of several points
_SCORING_S = 40.0  # that a training leaves of its time, at most


class NotOkError(AssertionError):
    """Fails a bench that was timed, and whose answer is wrong or cannot be scored."""


class Trial:
    """The `trial` fixture. A bench times one thing with it, and then has the result scored."""

    def __init__(self, task: Task, benchmark: Any, bench: Bench) -> None:
        cell, measure = task
        self._cell, self._measure, self._benchmark, self._bench = cell, measure, benchmark, bench
        if cause := cell.lacks(measure):
            raise UnsupportedError(cause)
        self._first_tolerance = measure not in bench.built
        backend = cell.backend.load()  # first, so that what its file sets cannot undo `start`
        self._outcome = Outcome("failed", "the bench scored nothing")
        self._outcome.values = {
            "device_name": runtime.start(backend, cell.device, cell.dtype),
            "loop_flag": runtime.uses_loop_flag(backend.framework),
        }
        self._compilations = runtime.compilation_counter(backend.framework)
        self._adapter = adapter_for(cell, bench.references.survey.state_scale)
        self._task = task
        self._outcome.values |= self._adapter.columns
        self._outcome.details |= self._adapter.details(None)
        # Of a batch, a row for each member; of a network, its weights. While a call is timed, it is
        # that call's own point.
        self.guess: Array = self._adapter.start
        self._path = bench.references.path if takes_path(task) else ()
        self._others = [each.parameters for each in self._path]  # they move as the guess does
        self._probed = Probed(0.0)
        self._checked: Any = None  # the objective of the round that is scored
        self._looks = Looks(task, bench, self._outcome, self._built_for, self._keep)
        self._latest: dict[float, tuple[Any, Any]] = {}
        self._seconds = 0.0  # that building and one answer take
        self._building_s = 0.0  # the part of those that is building and compiling
        self._warm_s = 0.0  # of one call
        self._news = self._remark = ""  # for the user meanwhile, and for the row

    def time(self, call: Callable[[Objective], _Result]) -> _Result:
        """Builds the backend and times `call` on it, cold and then warm. Gives the last result.

        `call` should read `guess` each time, since every round but the last has its own.
        """
        return self._time(call, call, 1)

    def time_at_points(self, call: Callable[[Objective, Array], _Result]) -> list[_Result]:
        """The same at the guess and at a few points that a fit passes through, if there are any.

        A round calls each point once, and its time is their mean. The guess's result comes first.
        """

        def at_guess(objective: Objective) -> _Result:
            return call(objective, self.guess)

        def at_all(objective: Objective) -> list[_Result]:
            found = []
            for p in self._others:
                try:
                    found.append(call(objective, p))
                except Exception:
                    self._outcome.details["failed_at"] = self._cell.problem.named(p)
                    raise
            return [call(objective, self.guess), *found]  # the counts are of the latest call

        calls = 1 + len(self._others)
        self._outcome.values["points"] = calls
        self._outcome.details["points"] = [p.tolist() for p in self._others]
        return self._time(at_guess, at_all, calls) if self._others else [self.time(at_guess)]

    def _time(
        self, once: Callable[[Objective], object], call: Callable[[Objective], _Result], calls: int
    ) -> _Result:
        """`call` is a round of that many calls. `once` is the one that is cold, and is counted."""

        def once_at(objective: Any, p: Array) -> object:
            self.guess = p
            return once(objective)

        began = perf_counter()
        objective = self._checked = self._build()
        first_answer = once(objective)
        self._note_first_call(first_call := perf_counter() - began)

        compiled = self._compilations()
        self._give_way(0.0)
        repeated = objective.for_repeats() if isinstance(objective, Objective) else objective
        probe = Probe(objective, once_at, self._adapter.start, self._adapter.points)
        probed = probe.result(first_answer, first_call)
        warm = self._warm_s = probed.warm_s
        self._probed = probed
        self._outcome.details["keeps_guess"] = probed.keeps_guess
        pilots = [warm]
        if calls > 1:
            self._move(to_own_points=True)
            pilots = [_seconds(lambda: call(repeated))] if calls * warm <= _SLOW_S else []
        rounds = self._rounds_after(pilots[0], calls, began) if pilots else 1

        def turns() -> Iterator[Any]:
            if self._benchmark.stats is not None:  # None under --benchmark-disable
                self._benchmark.stats.iterations = calls  # by which it divides each round's time
                for pilot in pilots:
                    self._benchmark.stats.update(pilot)
            # The last round's result is scored, so it has the reference's points and every check.
            for left in self._in_turns(rounds):
                self._move(to_own_points=left > 0 or probed.remembers)
                yield (repeated if left else objective,), {}

        result: _Result = self._benchmark.pedantic(call, setup=turns().__next__, rounds=rounds)
        if probed.remembers:  # it has seen the guess, so the round to score is not timed
            self._move(to_own_points=False)
            result = call(objective)
        self._give_way(1.0)
        self._audit(objective, compiled)
        self._seconds = first_call + (pilots[0] if pilots else calls * warm)
        self._building_s = max(first_call - warm, 0.0)
        if self._bench.with_costs:
            self._count_costs(objective, once, Clock(warm, first_call, self._bench.deadline))
        return result

    def _move(self, *, to_own_points: bool) -> None:
        """Sets the points of the next call, off the clock."""
        move = self._adapter.points.near if to_own_points else np.copy
        self.guess = (np.copy if self._probed.keeps_guess else move)(self._adapter.start)
        self._others = [move(each.parameters) for each in self._path]

    def _count_costs(self, objective: Any, once: Callable[[Any], object], clock: Clock) -> None:
        def at_own_point(built: Any) -> None:
            self._move(to_own_points=True)
            try:
                once(built)
            finally:
                self._move(to_own_points=False)

        self._outcome.values |= self._adapter.cost(objective, Calls(once, at_own_point), clock)
        self._outcome.details["counting"] = COUNTING

    def time_fit(self) -> Fit:
        """Builds the backend and times whole fits from the guess, with compiled functions."""

        def fit() -> Any:
            return self._adapter.fit(repeatable)

        # A further set spares compiling the same function twice, and so has no first call of a fit.
        cell, bench = self._cell, self._bench
        may_reuse = bench.is_further and not (
            cell.optimizer.needs_jacobian or cell.backend.is_network
        )
        reused = bench.gradients.get(cell.tol) if may_reuse else None
        with single_threaded_optimiser():
            began = perf_counter()
            objective = self._checked = reused or self._build()
            self._adapter.warm_up(objective)
            repeatable = self._adapter.repeatable(objective, _SLOW_S)
            compiled = self._compilations()
            self._building_s = perf_counter() - began
            result: Fit = self._benchmark.pedantic(fit)
            self._seconds = perf_counter() - began
            if not reused:
                self._note_first_call(self._seconds)
            # The fixture serves once, and only now is it known whether there is time for more.
            stats = self._benchmark.stats
            if stats is not None and stats["max"] <= _SLOW_S:
                for _ in self._in_turns(self._rounds(stats["max"]) - 1):
                    repeatable.rewind()
                    stats.update(_seconds(fit))
        self._give_way(1.0)
        self._audit(objective, compiled)
        return result

    def time_training(self) -> TimedTraining:
        """Builds the backend, and times each step. It stops early rather than run out of time."""
        training: TimedTraining = self._adapter.training()
        steps = self._cell.training.steps
        self._bench.built.setdefault(self._measure, None)
        training.step(lambda step: step(), checked=True)
        self._seconds = sum(training.seconds)
        self._note_first_call(self._seconds)
        compiled = self._compilations()
        self._give_way(0.0)
        to_score = min(_SCORING_S, 0.3 * (self._bench.deadline - perf_counter()))

        def as_a_round(step: Callable[[], float]) -> Any:
            if len(training.losses) == 1:  # the fixture serves once
                return self._benchmark.pedantic(step)
            loss = step()
            if self._benchmark.stats is not None:
                self._benchmark.stats.update(training.seconds[-1])
            return loss

        for left in self._in_turns(max(steps - 1, 1)):
            latest = training.seconds[-1] * (len(training.losses) > 1)
            is_last = not left or perf_counter() + 4 * latest + to_score > self._bench.deadline
            training.step(as_a_round, checked=is_last)
            self._news = f"step {len(training.losses)} of {steps}, loss {training.losses[-1]:.3g}"
            if is_last:
                break
        self._news = ""
        self._building_s = max(self._seconds - training.seconds[-1], 0.0)
        self._give_way(1.0)
        self._audit(training.trainer, compiled)
        self._outcome.values |= training.columns()
        if self._bench.with_costs:
            cell = self._cell
            with suppress(SolverError):  # of a step that is no part of the training
                memory = memory_of(training.once_more, cell.backend.framework, cell.device)
                self._outcome.values |= memory
        return training

    def score_training(self, training: TimedTraining) -> None:
        """The reference's held-out loss, and its gradients at the first step and the last."""
        in_full = self._bench.with_costs
        if in_full and not self._bench.references.why_unscored(self._task):
            columns, curves = training.held_out((perf_counter() + self._bench.deadline) / 2)
            self._outcome.values |= columns
            self._outcome.details["training"] = curves
        if (done := len(training.losses)) < (asked := self._cell.training.steps):
            self._remark = f"it took {done} of its {asked} steps; raise --timeout or --budget"
        self._conclude(self._scorer().of_training(training, training.checked[: 1 + in_full]))

    def score_outputs(self, outputs: Array) -> None:
        self._conclude(self._scorer().of_outputs(outputs))

    def score_gradient(self, loss: float, gradient: Array) -> None:
        self.score_gradients([(loss, gradient)])

    def score_gradients(self, answers: Sequence[tuple[float, Array]]) -> None:
        """The losses and gradients that `time_at_points` gave. The worst point speaks."""
        clock = Clock(self._warm_s, self._seconds, self._bench.deadline)
        has_time = clock.allows(self._seconds + MOST_SINGLED_OUT * self._warm_s)
        objective = self._checked if has_time and self._bench.with_costs else None
        if len(self._cell.problem.experiments) > 1 and self._bench.with_costs and not has_time:
            self._remark = (
                "there was no time to check single experiments; raise --timeout or --budget"
            )
        path = self._path[: len(answers) - 1]
        self._conclude(self._scorer().of_gradients(answers, path, objective))

    def score_fit(self, fit: Fit) -> None:
        self._conclude(self._scorer().of_fit(fit))

    def _scorer(self) -> Scorer:
        references = self._bench.references
        return Scorer(self._task, self._adapter, references, self._outcome, self._looks.at)

    def _keep(self, finding: Finding) -> None:
        if self._bench.keep:
            self._record(finding.status, finding.reason)
            self._bench.keep(self._outcome)

    def _built_for(self, tol: float) -> tuple[Any, Any]:
        """An adapter and its objective. The latest are kept, since several questions may follow."""
        if tol == self._cell.tol and self._checked is not None:
            return self._adapter, self._checked
        if tol not in self._latest:
            scale = self._bench.references.survey.state_scale
            adapter = adapter_for(replace(self._cell, tol=tol), scale)
            self._latest = {tol: (adapter, adapter.build(self._bench.built.get(self._measure)))}
        return self._latest[tol]

    def _build(self) -> Any:
        objective = self._adapter.build(self._bench.built.get(self._measure))
        self._bench.built.setdefault(self._measure, objective)
        self._outcome.values |= self._adapter.facts(objective)
        if self._bench.is_further and self._measure == "gradient":
            self._bench.gradients[self._cell.tol] = objective
        return objective

    def _rounds(self, seconds_each: float) -> int:
        budget = self._bench.warm_s * (1 if self._first_tolerance else _LATER_SHARE)
        most = self._adapter.points.most_rounds or _MOST_ROUNDS
        return min(max(math.ceil(budget / seconds_each), _FEWEST_ROUNDS), most)

    def _rounds_after(self, pilot: float, calls: int, began: float) -> int:
        """The pilot, a round of that many calls, counts as the first."""
        rounds = 2 if calls > 1 and pilot > _SLOW_S / 2 else self._rounds(pilot)
        affordable = min(_SLOW_SHARE * self._bench.warm_s, (self._bench.deadline - began) / 4)
        if _ENOUGH_ROUNDS * pilot <= affordable:
            rounds = max(rounds, _ENOUGH_ROUNDS)
        return rounds - 1

    def _in_turns(self, rounds: int) -> Iterator[int]:
        """Before each round, gives the number of those that follow it."""
        for done in range(rounds):
            if done * TURNS // rounds != (done - 1) * TURNS // rounds:
                self._give_way((done + 0.5) / rounds)
            yield rounds - done - 1

    def _give_way(self, progress: float) -> None:
        if self._bench.give_way:
            self._bench.give_way(progress, self._news)

    def _note_first_call(self, seconds: float) -> None:
        if self._bench.fresh_process:  # in one that has served other cells, nothing is cold
            self._outcome.first_call_s = seconds
            self._outcome.values["cold"] = self._first_tolerance

    def _audit(self, objective: Objective | MinibatchTrainer, compiled_before: int) -> None:
        objective.check_placement()
        if self._compilations() != compiled_before:
            raise SolverError(
                "it traced or compiled inside a timed round, so its warm time would be false; "
                "jit its functions once, in build"
            )

    def _conclude(self, scored: Scored) -> None:
        outcome = self._outcome
        outcome.details["judging"] = JUDGING
        finding = self._looks.judged(scored, self._times)
        if finding.status == "ok":
            self._require_response()
        outcome.values |= finding.columns
        if finding.status == "inaccurate" and not finding.columns.get("loose"):
            outcome.details["caveat"] = self._adapter.caveat
        self._record(finding.status, finding.reason)
        if finding.status != "ok":
            raise NotOkError(finding.reason)

    def _require_response(self) -> None:
        """A backend that always gives its first answer is right at the guess, with no work."""
        cell = self._cell
        # A likelihood can change while the outputs stay, and a network's loss is another.
        is_plain = cell.batch == 1 and not (cell.problem.is_likelihood or cell.backend.is_network)
        p = self._probed.constant_at
        if p is not None and is_plain and should_have_changed(self._bench.references.members[0], p):
            raise SolverError(
                "it gave the very same answer at another point, where the model's differs, so its "
                "time would be false; solve at every call"
            )

    def _times(self) -> dict[str, float]:
        """What a try at another tolerance is expected to take, and when the tries must end."""
        built = self._bench.built.get(self._measure)
        return {
            "building": 0.0 if built and built.takes_any_tolerance else self._building_s,
            "solving": self._seconds - self._building_s,
            # Half of what is left, since later rows may share a budget with this one.
            "deadline": (perf_counter() + self._bench.deadline) / 2,
        }

    def _record(self, status: Status, reason: str) -> None:
        outcome, benchmark = self._outcome, self._benchmark
        outcome.status, outcome.reason = status, "; ".join(filter(None, [reason, self._remark]))
        identity = self._cell.identity(self._measure)
        benchmark.extra_info.update(identity, status=outcome.status, **outcome.values)
        if benchmark.stats is not None:
            # pytest-benchmark ranks within a group, where a wrong answer must not compete.
            group = "{problem}: {measure}, {dtype}, tol {tol:g}".format(**identity)
            if self._cell.batch > 1:
                group += f", batch {self._cell.batch}"
            if identity["kind"] == "network":  # whose gradient is of another loss
                group += ", networks"
            benchmark.stats.group = group if status == "ok" else f"{group} ({status})"
            outcome.samples = list(benchmark.stats["data"])
            entry = benchmark.stats.as_dict(stats=False)
            kept = ("group", "name", "fullname", "param", "options")
            outcome.details["benchmark"] = {key: entry[key] for key in kept}


def outcome_after(trial: Trial | None, error: BaseException | None) -> Outcome:
    """What a bench found, given how it ended."""
    if trial is not None and (error is None or isinstance(error, NotOkError)):
        return trial._outcome
    assert error is not None
    outcome = scoring.outcome_of(error)
    if trial is not None:
        outcome.values = trial._outcome.values
        if isinstance(error, SolverError) and not trial._cell.backend.is_network:
            outcome.reason = explained(outcome.reason, trial._cell.problem)
        if point := trial._outcome.details.get("failed_at"):
            outcome.details["failed_at"] = point
            outcome.reason = f"{on_path(trial._cell.problem)}, {outcome.reason}"
    return outcome


def _seconds(call: Callable[[], object]) -> float:
    began = perf_counter()
    call()
    return perf_counter() - began
