"""The fixture of a bench: it has a measure timed and scored, and records the row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import TypeVar, cast

from pytest_benchmark.fixture import BenchmarkFixture

from odearena.base.errors import SolverError, UnsupportedError
from odearena.fitting.search import Fit
from odearena.measures.builders import Built, builder_for, solver_builder
from odearena.measures.context import ScoringContext
from odearena.measures.contract import Measure
from odearena.measures.failures import explained, on_path, outcome_of
from odearena.measures.fit import WholeFit
from odearena.measures.gradient import Gradient
from odearena.measures.looks import Looks, first_look
from odearena.measures.references import References
from odearena.measures.scoring import Scored, Unscored, joined
from odearena.measures.solve import Solve
from odearena.measures.task import Task
from odearena.measures.tightening import JudgedScore, Pace
from odearena.measures.train import TimedTraining, Train
from odearena.measures.tuning import held_to_target
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.programs import runtime
from odearena.programs.objective import Objective
from odearena.store.columns import ERROR_OF, JUDGING
from odearena.store.measurement import Outcome
from odearena.timing.bench import Bench
from odearena.timing.cost import CallTimes
from odearena.timing.probe import should_have_changed
from odearena.timing.recording import NotOkError, record
from odearena.timing.script_trial import ScriptTrial
from odearena.timing.timer import BenchmarkTimer

_Result = TypeVar("_Result")


class Trial:
    """The `trial` fixture: one backend on one problem, with a clock and the right answers.

    A built-in bench calls `measure`. A bench of your own calls one of the `time` methods, once, and
    gives the result to the matching `score` method. That records the row, and fails the bench
    unless the row is `ok`. A bench's file is named after a measure, as `test_solve.py` is, and that
    measure decides which backends and problems it gets.

    Shapes are written with P for the parameters, R for the rows of all experiments and K for the
    observed columns. With `--batch B`, points and results have a further leading axis of length B.

    Attributes:
        guess: The point for the call in hand, (P,). For a physics-informed network it holds the
            network's weights. It moves a little from round to round, so that a backend gains
            nothing by remembering an answer. Read it inside the timed call.
    """

    def __init__(self, task: Task, benchmark: BenchmarkFixture, bench: Bench) -> None:
        if obstacle := task.obstacle():
            raise UnsupportedError(obstacle)
        cell = task.cell
        self._task = task
        self._cell = cell
        self._benchmark = benchmark
        self._bench = bench
        self._earlier = bench.earlier[task.measure]
        # The objective at the latest other tolerance, since several questions to it may follow.
        self._tighter: dict[float, Objective] = {}

        backend = cell.backend.load()  # first, so that what its file sets cannot undo `start`
        self._outcome = Outcome("failed", "the bench scored nothing")
        self._outcome.values = {
            "device_name": runtime.start(backend, cell.device, cell.dtype),
            "loop_flag": runtime.uses_loop_flag(backend.framework, cell.device),
        }
        self._builder = builder_for(cell, self._references.survey.state_scale)
        self._outcome.values |= self._builder.columns
        self._outcome.details |= self._builder.details
        # A plain attribute, because a property would add a call to each timed round.
        self.guess: Array = self._builder.start
        self._timer = BenchmarkTimer(
            task.measure, self._builder, benchmark, bench, self._outcome, self._set_guess
        )

    @property
    def _references(self) -> References:
        return self._bench.references

    def measure(self) -> None:
        """Times and scores the measure that the bench's file is named after, by its own call."""
        measure = self._task.load_measure()
        answer = measure.time(self._timer, self._references)
        self._score(measure, answer)

    def time(self, call: Callable[[Objective], _Result]) -> _Result:
        """Builds the backend, and times a call of it: once cold, and then in warm rounds.

        Args:
            call: Takes the built backend, which has `outputs(p)` and `loss_and_gradient(p)`. It
                should read `guess` each time. A network has only `loss_and_gradient`.

        Returns:
            The result of the last round, which is at the problem's own guess.
        """
        return self._timer.time(call)

    def time_at_points(self, call: Callable[[Objective, Array], _Result]) -> list[_Result]:
        """Does as `time` does, at the guess and at a few points that a fit passes through.

        A round calls each point once, and its time is the mean for one call. Only a bench of the
        gradient has points besides the guess, and only where the reference has found some.

        Args:
            call: Takes the built backend and the point, (P,).

        Returns:
            The results of the last round, one for each point. The guess's comes first.
        """
        path = Gradient(self._cell).path(self._references)
        on_either = cast(Callable[[Built, Array], _Result], call)
        return self._timer.time_at_points(on_either, [right.parameters for right in path])

    def time_fit(self) -> Fit:
        """Builds and compiles the backend, and then times whole fits from the guess.

        Returns:
            The first fit, with its `parameters`, (P,), its `loss` and its `history`.
        """
        return WholeFit(self._cell).time(self._timer, self._references)

    def time_training(self) -> TimedTraining:
        """Builds the backend, and times each step of Adam on minibatches of the experiments.

        Returns:
            The training, with the `losses` of its steps. It stops early if time runs out.
        """
        return Train(self._cell).time(self._timer, self._references)

    def score_outputs(self, outputs: Array) -> None:
        """Scores the outputs at the guess, (R, K), and records the row."""
        self._score(Solve(self._cell), outputs)

    def score_gradient(self, loss: float, gradient: Array) -> None:
        """Scores the loss and its gradient at the guess, (P,), and records the row."""
        self.score_gradients([(loss, gradient)])

    def score_gradients(self, answers: Sequence[tuple[float, Array]]) -> None:
        """Scores the losses and gradients that `time_at_points` gave, and records the row.

        The row gets the error of its worst point.
        """
        self._score(Gradient(self._cell), answers)

    def score_fit(self, fit: Fit) -> None:
        """Scores the result of `time_fit` against the reference's optimum, and records the row."""
        self._score(WholeFit(self._cell), fit)

    def score_training(self, training: TimedTraining) -> None:
        """Scores the result of `time_training`, and records the row with its held-out loss.

        The score is that of the gradients which the first step and the last one used.
        """
        self._score(Train(self._cell), training)

    def _set_guess(self, p: Array) -> None:
        self.guess = p

    def _scored(
        self, measure: Measure[_Result], answer: _Result
    ) -> tuple[Scored | Unscored, ScoringContext]:
        """Scores the answer, with as much of the references as that proves to need."""
        bench = self._bench
        if bench.ask and any(need.name in self._references.waiting for need in measure.needs()):
            bench.ask("waiting")
        context = self._context()
        result = measure.score(answer, context)
        if bench.ask and not bench.is_further and self._is_near_the_reference(result):
            bench.ask("tighter")
            context = self._context()
            result = measure.score(answer, context)
        return result, context

    def _is_near_the_reference(self, result: Scored | Unscored) -> bool:
        is_held_to_it = self._task.measure == self._task.tuned_by
        if isinstance(result, Unscored) or self._cell.backend.is_network or not is_held_to_it:
            return False
        errors = result.score.errors
        error = errors[ERROR_OF[self._task.measure]] or 0.0
        return self._references.is_too_coarse_for(error, errors["error_floor"] or 0.0)

    def _context(self) -> ScoringContext:
        return ScoringContext(
            self._builder,
            self._references,
            self._outcome,
            self._objective_at,
            answers=self._earlier.answers,
            is_thorough=self._bench.with_costs,
            deadline=self._bench.deadline,
            has_time_for=self._has_time_for,
        )

    def _score(self, measure: Measure[_Result], answer: _Result) -> None:
        """Settles the row's status and records it. Raises NotOkError unless the row is `ok`."""
        outcome = self._outcome
        result, context = self._scored(measure, answer)

        def keep(standing: JudgedScore) -> None:
            if self._bench.keep:
                held = held_to_target(standing, self._cell, self._task.measure, outcome.values)
                self._record(held, context.remark)
                self._bench.keep(outcome)

        outcome.details["judging"] = JUDGING
        if self._bench.is_further:
            judgement = first_look(result, context)
        else:
            looks = Looks(context, self._pace, keep, self._earlier.least_error)
            judgement = looks.judged(result)
            self._earlier.least_error = looks.least_error

        judgement = held_to_target(judgement, self._cell, self._task.measure, outcome.values)
        if judgement.status == "ok":
            self._require_response()
        outcome.values |= judgement.columns
        if judgement.status == "inaccurate" and not judgement.columns.get("loose"):
            outcome.details["caveat"] = self._builder.caveat
        self._record(judgement, context.remark)
        if judgement.status != "ok":
            raise NotOkError(judgement.reason)

    def _objective_at(self, tol: float, problem: Problem) -> Objective:
        """The solver at that tolerance, for the cell's problem or a part of it."""
        timed = self._timer.objective
        is_whole = problem is self._cell.problem
        if is_whole and tol == self._cell.tol and isinstance(timed, Objective):
            return timed
        builder = solver_builder(replace(self._cell, tol=tol), self._references.survey.state_scale)
        if not is_whole:
            return builder.build_for(problem)
        if tol not in self._tighter:
            self._tighter = {tol: builder.build(self._earlier.first_objective)}
        return self._tighter[tol]

    def _has_time_for(self, calls: int) -> bool:
        """Whether there is time for that many warm calls, even if they must be compiled first."""
        timer = self._timer
        times = CallTimes(timer.probed.warm_s, timer.total_s, self._bench.deadline)
        return times.allows(timer.total_s + calls * timer.probed.warm_s)

    def _pace(self) -> Pace:
        """What a try at another tolerance is expected to take, and when the tries must end."""
        first = self._earlier.first_objective
        compiles_once = isinstance(first, Objective) and first.takes_any_tolerance
        return Pace(
            building=0.0 if compiles_once else self._timer.building_s,
            solving=self._timer.total_s - self._timer.building_s,
            # Half of what is left, since later rows may share a budget with this one.
            deadline=(perf_counter() + self._bench.deadline) / 2,
        )

    def _require_response(self) -> None:
        """Fails a backend that always gives its first answer, which is right at the guess alone."""
        cell = self._cell
        p = self._timer.probed.constant_at
        if p is None or cell.batch > 1:
            return
        # A likelihood can change while the outputs stay, and a network's loss is another one.
        if cell.problem.is_likelihood or cell.backend.is_network:
            return
        if should_have_changed(self._references.members[0], p):
            raise SolverError(
                "it gave the very same answer at another point, where the model's differs, so its "
                "time would be false; solve at every call"
            )

    def _record(self, judgement: JudgedScore, remark: str) -> None:
        """Writes the status into the outcome and pytest-benchmark's entry, and takes its rounds."""
        outcome = self._outcome
        outcome.status = judgement.status
        outcome.reason = joined(judgement.reason, remark)
        record(self._benchmark, outcome, self._task.identity(), self._group())

    def _group(self) -> str:
        """The group within which pytest-benchmark ranks the row."""
        cell = self._cell
        accuracy = f"error {cell.target:g}" if cell.target else f"tol {cell.tol:g}"
        group = f"{cell.problem.name}: {self._task.measure}, {cell.dtype}, {accuracy}"
        if cell.batch > 1:
            group += f", batch {cell.batch}"
        if cell.backend.is_network:  # whose gradient is of another loss
            group += ", networks"
        return group


def outcome_after(trial: Trial | ScriptTrial | None, error: BaseException | None) -> Outcome:
    """The outcome of a bench that ended with this error, or with none.

    `trial` is None if the error arose while the fixture was being made.
    """
    if error is None or isinstance(error, NotOkError):
        assert trial is not None
        return trial._outcome if isinstance(trial, Trial) else trial.outcome
    outcome = outcome_of(error)
    if trial is None:
        return outcome
    if isinstance(trial, ScriptTrial):
        return replace(outcome, values=trial.outcome.values)
    cell = trial._cell
    outcome.values = trial._outcome.values
    if isinstance(error, SolverError) and not cell.backend.is_network:
        outcome.reason = explained(outcome.reason, cell.problem)
    if point := trial._outcome.details.get("failed_at"):
        outcome.details["failed_at"] = point
        outcome.reason = f"{on_path(cell.problem)}, {outcome.reason}"
    return outcome
