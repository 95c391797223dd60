"""What a bench file works with: one cell's backend, a clock, and the right answers."""

import math
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from odearena.errors import SolverError
from odearena.fitting.search import Fit
from odearena.frameworks import runtime
from odearena.measure import scoring
from odearena.measure.cell import Cell
from odearena.measure.entrants import entrant_for
from odearena.model.arrays import Array
from odearena.objective import Objective
from odearena.reference.at_guess import AtGuess
from odearena.reference.optimum import Optimum
from odearena.results.measurement import Outcome

_Result = TypeVar("_Result")

_WARM_BUDGET_S = 1.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 1000
_SINGLE_FIT_S = 2.0


class InaccurateError(AssertionError):
    """Fails the bench of a backend that gave a wrong answer without complaint."""


class Trial:
    """The `trial` fixture. A bench times one thing with it, and then has the result scored."""

    def __init__(
        self,
        cell: Cell,
        measure: str,
        benchmark: Any,
        at_guess: AtGuess,
        optimum: Optimum | None,
        *,
        fresh_process: bool,
    ) -> None:
        self._cell, self._measure, self._benchmark = cell, measure, benchmark
        self._at_guess, self._optimum = at_guess, optimum
        self._fresh_process = fresh_process
        backend = cell.backend.load()
        self._outcome = Outcome("failed", "the bench scored nothing")
        self._outcome.values = {
            "device_name": runtime.start(backend, cell.device, cell.dtype),
            "loop_flag": runtime.uses_loop_flag(backend.framework),
        }
        self._compilations = runtime.compilation_counter(backend.framework)
        self._entrant = entrant_for(cell, at_guess.state_scale)
        self._outcome.values |= self._entrant.columns
        self._outcome.details |= self._entrant.details(None)
        self.guess: Array = self._entrant.start  # for a network, its initial weights

    def time(self, call: Callable[[Objective], _Result]) -> _Result:
        """Builds the backend and times `call` on it, cold and then warm. Gives the last result."""
        began = perf_counter()
        objective = self._entrant.build()
        call(objective)
        self._note_first_call(perf_counter() - began)

        compiled = self._compilations()
        pilot = _seconds(lambda: call(objective))
        rounds = _rounds(pilot)
        result: _Result = self._benchmark.pedantic(call, (objective,), rounds=rounds - 1)
        if self._benchmark.stats is not None:  # None under --benchmark-disable
            self._benchmark.stats.update(pilot)
        self._audit(objective, compiled)
        return result

    def time_fit(self) -> Fit:
        """Builds the backend and times whole fits from the guess, with compiled functions."""

        def fit() -> Any:
            return self._entrant.fit(objective)

        with _single_threaded_optimiser():
            began = perf_counter()
            objective = self._entrant.build()
            self._entrant.warm_up(objective)
            compiled = self._compilations()
            result: Fit = self._benchmark.pedantic(fit)
            self._note_first_call(perf_counter() - began)
            # The fixture serves once, and only now is it known whether there is time for more.
            stats = self._benchmark.stats
            if stats is not None and stats["max"] <= _SINGLE_FIT_S:
                for _ in range(_rounds(stats["max"]) - 1):
                    stats.update(_seconds(fit))
        self._audit(objective, compiled)
        return result

    def score_outputs(self, outputs: Array) -> None:
        cell = self._cell
        score = scoring.score_outputs(cell.problem, self._at_guess, outputs, cell.tol)
        self._conclude(score, "try a tighter --tol")

    def score_gradient(self, loss: float, gradient: Array) -> None:
        score = self._entrant.score_gradient(self._at_guess, loss, gradient)
        self._conclude(score, self._entrant.advice)

    def score_fit(self, fit: Fit) -> None:
        problem = self._cell.problem
        assert self._optimum is not None
        optimum = scoring.fairest_optimum(problem, self._optimum, fit)
        self._outcome.values |= {
            "loss": fit.loss,
            "evaluations": fit.evaluations,
            "iterations": fit.evaluations
            if self._cell.backend.is_network
            else len(fit.history) - 1,
        }
        self._outcome.details |= self._entrant.details(fit)
        self._outcome.details["fit"] = {
            "parameters": problem.named(fit.parameters),
            "optimum": problem.named(optimum.parameters),
            "stop": fit.stop,
            "history": [[n, loss, *p.tolist()] for n, loss, p in fit.history],
        }
        self._conclude(self._entrant.score_fit(optimum, fit), "")

    def _note_first_call(self, seconds: float) -> None:
        # In a process that has served other cells, nothing is cold.
        self._outcome.first_call_s = seconds if self._fresh_process else None

    def _audit(self, objective: Objective, compiled_before: int) -> None:
        objective.check_placement()
        if self._compilations() != compiled_before:
            raise SolverError(
                "it traced or compiled inside a timed round, so its warm time would be false; "
                "jit its functions once, in build"
            )

    def _conclude(self, score: scoring.Score, advice: str) -> None:
        outcome, benchmark = self._outcome, self._benchmark
        outcome.values |= score.errors
        outcome.status = "inaccurate" if score.complaint else "ok"
        outcome.reason = score.complaint and "; ".join(filter(None, [score.complaint, advice]))
        identity = self._cell.identity(self._measure)
        benchmark.extra_info.update(identity, status=outcome.status, **outcome.values)
        if benchmark.stats is not None:
            # pytest-benchmark ranks within a group, where a wrong answer must not compete.
            group = "{problem}: {measure}, {dtype}, tol {tol:g}".format(**identity)
            if identity["kind"] == "network":  # whose gradient is of another loss
                group += ", networks"
            benchmark.stats.group = group + (" (inaccurate)" if score.complaint else "")
            outcome.samples = list(benchmark.stats["data"])
            entry = benchmark.stats.as_dict(stats=False)
            kept = ("group", "name", "fullname", "param", "options")
            outcome.details["benchmark"] = {key: entry[key] for key in kept}
        if score.complaint:
            raise InaccurateError(outcome.reason)


def outcome_after(trial: Trial | None, error: BaseException | None) -> Outcome:
    """What a bench found, given how it ended."""
    if trial is not None and (error is None or isinstance(error, InaccurateError)):
        return trial._outcome
    assert error is not None
    outcome = scoring.outcome_of(error)
    if trial is not None:
        outcome.values = trial._outcome.values
    return outcome


def _single_threaded_optimiser() -> Any:
    """Limits SciPy's own BLAS, whose threads can make L-BFGS-B 50× slower on a busy machine."""
    pools = ThreadpoolController()
    paths = [pool["filepath"] for pool in pools.info()]
    return pools.select(filepath=[p for p in paths if "scipy" in Path(p).parent.name]).limit(
        limits=1
    )


def _seconds(call: Callable[[], object]) -> float:
    began = perf_counter()
    call()
    return perf_counter() - began


def _rounds(seconds_each: float) -> int:
    return min(max(math.ceil(_WARM_BUDGET_S / seconds_each), _FEWEST_ROUNDS), _MOST_ROUNDS)
