"""What a measure scores an answer with: the references, and the backend at other tolerances."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, cast

import numpy as np

from odearena.measures.blas import single_threaded_optimiser
from odearena.measures.builders import Builder, SolverBuilder
from odearena.measures.features import Sighting, SolvedPoint, sighting
from odearena.measures.references import References
from odearena.measures.sample import Subset
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.programs.objective import Objective
from odearena.reference.at_guess import AtGuess
from odearena.store.measurement import Outcome

_Answer = TypeVar("_Answer")


@dataclass
class ScoringContext:
    """One row, after it has been timed.

    Attributes:
        builder: The row's backend.
        references: The right answers for its problem.
        outcome: A measure may add columns to its `values`, and anything else to its `details`.
        objective_at: Gives the solver at a tolerance, for the cell's problem or a part of it.
        answers: Those that `ask` has had. The rows of one measure in a sweep share them.
        is_thorough: The row gets the checks that only one of its processes needs to make.
        deadline: When the row's time ends, by `perf_counter`.
        has_time_for: Tells whether that many further calls of the backend fit into the row's time.
        remark: A measure may set it, to add something to the row's reason whatever its status.
        before_asking: Is called before the next new solve, which may hang or crash the process.
    """

    builder: Builder
    references: References
    outcome: Outcome
    objective_at: Callable[[float, Problem], Objective]
    answers: dict[Hashable, object] = field(default_factory=dict)
    is_thorough: bool = False
    deadline: float = math.inf
    has_time_for: Callable[[int], bool] = lambda calls: True
    remark: str = ""
    before_asking: Callable[[], None] | None = None

    @property
    def solver(self) -> SolverBuilder:
        """The builder, for a row whose backend is known to be a solver."""
        assert isinstance(self.builder, SolverBuilder)
        return self.builder

    def ask(
        self,
        tol: float,
        question: Callable[[Objective], _Answer],
        about: Hashable = None,
        problem: Problem | None = None,
    ) -> _Answer:
        """The solver's answer to a question at that tolerance. The call is not timed.

        An answer is remembered, so `about` must tell a measure's questions apart. `problem` is a
        part of the cell's problem, if the question is not about all of it.
        """
        key = (tol, about)
        if key not in self.answers:
            if self.before_asking:
                self.before_asking()
                self.before_asking = None
            objective = self.objective_at(tol, problem or self.builder.cell.problem)
            with single_threaded_optimiser():
                self.answers[key] = question(objective)
        return cast(_Answer, self.answers[key])

    def outputs_at(self, tol: float, problem: Problem, p: Array) -> Array:
        """The solver's outputs at that tolerance, for the cell's problem or a part of it."""
        names = tuple(experiment.name for experiment in problem.experiments)
        about = ("outputs", names, p.tobytes())
        return self.ask(tol, lambda objective: objective.outputs(p), about, problem)

    def sighting_at_point(
        self, tol: float, problem: Problem, right: AtGuess, loss: float | None, where: str
    ) -> Sighting:
        """Looks for a missed feature at the point of `right`, which `where` describes.

        `loss` is the solver's there at the row's own tolerance, and may spare a further solve.
        """
        if tol != self.builder.cell.tol:
            loss = None
        point = SolvedPoint.at(problem, right, loss, where)
        return sighting(point, lambda: self.outputs_at(tol, problem, right.parameters))

    def sighting_at_guess(
        self,
        outputs: Callable[[], Array],
        loss: float | Array | None = None,
        singles: Sequence[tuple[Subset, AtGuess]] = (),
    ) -> Sighting:
        """Looks for a missed feature at the guess, or at each distinct member of a batch.

        `outputs` gives the solver's there, for all experiments. For a batch, they and `loss` have a
        leading axis. If there is a sample, `loss` is that of the sample, and `singles` has further
        experiments with their references at the guess.
        """
        cell = self.builder.cell
        sample = self.references.sample

        def outputs_of(member: int, subset: Subset | None) -> Array:
            of_member = outputs()[member] if cell.batch > 1 else outputs()
            return of_member[subset.rows] if subset else of_member

        sightings = []
        for member, right in enumerate(self.references.members[: cell.batch]):
            member_loss = None if loss is None else np.ravel(loss)[member]
            point = SolvedPoint.at(sample.problem if sample else cell.problem, right, member_loss)
            sightings.append(sighting(point, partial(outputs_of, member, sample)))
        for single, right in singles:
            point = SolvedPoint.at(single.problem, right)
            sightings.append(sighting(point, partial(outputs_of, 0, single)))
        return max(sightings)
