"""What a bench file works with: one cell's backend, a clock, and the right answers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, NoReturn, TypeVar

import numpy as np

from odearena.errors import SolverError, UnsupportedError
from odearena.fitting.search import Fit
from odearena.frameworks import runtime
from odearena.measure import scoring
from odearena.measure.adapters import adapter_for
from odearena.measure.cell import Task
from odearena.measure.cost import Clock
from odearena.measure.references import References
from odearena.measure.scoring import explained
from odearena.model.arrays import Array
from odearena.objective import Objective, require_finite
from odearena.reference.validation import validate
from odearena.store.measurement import TURNS, Outcome, Status, sketch

_Result = TypeVar("_Result")

_WARM_S = 1.0
_LATER_SHARE = 0.3  # of that, at a sweep's later tolerances
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 1000
_SINGLE_FIT_S = 2.0


class NotOkError(AssertionError):
    """Fails a bench that was timed, and whose answer is wrong or cannot be scored."""


@dataclass
class Bench:
    """What the trials of one process share."""

    references: References
    fresh_process: bool = False
    warm_s: float = field(default_factory=lambda: _WARM_S)  # that a trial's warm rounds should fill
    deadline: float = math.inf  # of the trial in hand, by perf_counter
    built: dict[str, Any] = field(default_factory=dict)  # by measure, at the first tolerance
    with_costs: bool = True  # memory and counts, which one process of several need not repeat
    # Lets another process have the machine. It is told the share of the warm rounds that is done.
    give_way: Callable[[float], None] | None = None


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
        self._why_unscored = bench.references.why_unscored(task)
        self._outcome.values |= self._adapter.columns
        self._outcome.details |= self._adapter.details(None)
        # Of a batch, a row for each member; of a network, its weights.
        self.guess: Array = self._adapter.start

    def time(self, call: Callable[[Objective], _Result]) -> _Result:
        """Builds the backend and times `call` on it, cold and then warm. Gives the last result."""
        began = perf_counter()
        objective = self._build()
        call(objective)
        self._note_first_call(first_call := perf_counter() - began)

        compiled = self._compilations()
        self._give_way(0.0)
        repeated = objective.for_repeats() if isinstance(objective, Objective) else objective
        pilot = _seconds(lambda: call(repeated))
        rounds = self._rounds(pilot) - 1
        # The last round's result is scored, so that round has every check.
        turns: Iterator[Any] = (
            ((repeated if left else objective,), {}) for left in self._in_turns(rounds)
        )
        result: _Result = self._benchmark.pedantic(call, setup=turns.__next__, rounds=rounds)
        self._give_way(1.0)
        if self._benchmark.stats is not None:  # None under --benchmark-disable
            self._benchmark.stats.update(pilot)
        self._audit(objective, compiled)
        if self._bench.with_costs:
            clock = Clock(pilot, first_call, self._bench.deadline)
            self._outcome.values |= self._adapter.cost(objective, call, clock)
        return result

    def time_fit(self) -> Fit:
        """Builds the backend and times whole fits from the guess, with compiled functions."""

        def fit() -> Any:
            return self._adapter.fit(objective)

        with _single_threaded_optimiser():
            began = perf_counter()
            objective = self._build()
            self._adapter.warm_up(objective)
            compiled = self._compilations()
            result: Fit = self._benchmark.pedantic(fit)
            self._note_first_call(perf_counter() - began)
            # The fixture serves once, and only now is it known whether there is time for more.
            stats = self._benchmark.stats
            if stats is not None and stats["max"] <= _SINGLE_FIT_S:
                for _ in self._in_turns(self._rounds(stats["max"]) - 1):
                    stats.update(_seconds(fit))
        self._give_way(1.0)
        self._audit(objective, compiled)
        return result

    def score_outputs(self, outputs: Array) -> None:
        if self._why_unscored:
            self._leave_unscored("solution", outputs[..., self._cell.problem.weights > 0])
        score = self._adapter.score_outputs(self._bench.references.members, outputs)
        self._conclude(score, "try a tighter --tol")

    def score_gradient(self, loss: float, gradient: Array) -> None:
        if self._why_unscored:
            require_finite("loss or its gradient", loss)
            self._outcome.values["loss"] = float(np.ravel(loss)[0])
            self._leave_unscored("loss or its gradient", gradient * self._cell.problem.sizes)
        score = self._adapter.score_gradient(self._bench.references.members, loss, gradient)
        self._conclude(score, score.cause or self._adapter.advice)

    def score_fit(self, fit: Fit) -> None:
        problem, network = self._cell.problem, self._cell.backend.is_network
        self._outcome.values |= {
            "loss": fit.loss,
            "evaluations": fit.evaluations,
            "iterations": fit.evaluations if network else len(fit.history) - 1,
        }
        self._outcome.details |= self._adapter.details(fit)
        self._outcome.details["fit"] = {
            "parameters": problem.named(fit.parameters),
            "stop": fit.stop,
            "history": [[n, loss, *p.tolist()] for n, loss, p in fit.history],
        }
        if (optimum := self._bench.references.optimum) is None:
            at_guess = np.abs(problem.scored(problem.guess))
            units = np.where(at_guess > 0, at_guess, 1.0)
            self._leave_unscored("fitted parameters", problem.scored(fit.parameters) / units)
        optimum = scoring.fairest_optimum(problem, optimum, fit)
        self._outcome.details["fit"]["optimum"] = problem.named(optimum.parameters)
        if validation := validate(problem, fit.parameters):
            self._outcome.values["validation_rmse"] = validation.rmse
        self._conclude(self._adapter.score_fit(optimum, fit), "")

    def _build(self) -> Any:
        objective = self._adapter.build(self._bench.built.get(self._measure))
        self._bench.built.setdefault(self._measure, objective)
        return objective

    def _rounds(self, seconds_each: float) -> int:
        budget = self._bench.warm_s * (1 if self._first_tolerance else _LATER_SHARE)
        return min(max(math.ceil(budget / seconds_each), _FEWEST_ROUNDS), _MOST_ROUNDS)

    def _in_turns(self, rounds: int) -> Iterator[int]:
        """Before each round, gives the number of those that follow it."""
        for done in range(rounds):
            if done * TURNS // rounds != (done - 1) * TURNS // rounds:
                self._give_way((done + 0.5) / rounds)
            yield rounds - done - 1

    def _give_way(self, progress: float) -> None:
        if self._bench.give_way:
            self._bench.give_way(progress)

    def _note_first_call(self, seconds: float) -> None:
        if self._bench.fresh_process:  # in one that has served other cells, nothing is cold
            self._outcome.first_call_s = seconds
            self._outcome.values["cold"] = self._first_tolerance

    def _audit(self, objective: Objective, compiled_before: int) -> None:
        objective.check_placement()
        if self._compilations() != compiled_before:
            raise SolverError(
                "it traced or compiled inside a timed round, so its warm time would be false; "
                "jit its functions once, in build"
            )

    def _leave_unscored(self, what: str, answer: Array) -> NoReturn:
        """The answer is kept, to be set against the other backends'."""
        require_finite(what, answer)
        self._outcome.details["answer"] = sketch(answer)
        self._record("unscored", self._why_unscored)
        raise NotOkError(self._why_unscored)

    def _conclude(self, score: scoring.Score, advice: str) -> None:
        self._outcome.values |= score.errors
        reason = score.complaint and "; ".join(filter(None, [score.complaint, advice]))
        self._record("inaccurate" if reason else "ok", reason)
        if reason:
            raise NotOkError(reason)

    def _record(self, status: Status, reason: str) -> None:
        outcome, benchmark = self._outcome, self._benchmark
        outcome.status, outcome.reason = status, reason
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
    return outcome


def _single_threaded_optimiser() -> Any:
    """Limits SciPy's own BLAS, whose threads can make L-BFGS-B 50× slower on a busy machine."""
    from threadpoolctl import ThreadpoolController  # only now, since it sets a variable

    pools = ThreadpoolController()
    paths = [pool["filepath"] for pool in pools.info()]
    return pools.select(filepath=[p for p in paths if "scipy" in Path(p).parent.name]).limit(
        limits=1
    )


def _seconds(call: Callable[[], object]) -> float:
    began = perf_counter()
    call()
    return perf_counter() - began
