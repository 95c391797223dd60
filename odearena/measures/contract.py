"""The contract between a measure and the harness.

A measure is a file in this package that sets `MEASURE` to a subclass of `Measure`. The file says
when the measure applies, which reference it needs, what is timed and how the answer is scored.
solve.py is the shortest example.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from odearena.fitting.search import Differentiable
from odearena.measures.builders import Builder, Built
from odearena.measures.cell import Cell
from odearena.measures.context import ScoringContext
from odearena.measures.network import NetworkObjective
from odearena.measures.references import Need, References
from odearena.measures.scoring import Scored, Unscored
from odearena.model.arrays import Array
from odearena.programs.objective import Objective

_Answer = TypeVar("_Answer")
_Result = TypeVar("_Result")

# What an optimiser is given: a solver's objective or a replay of it, or a network's objective.
Searchable = Differentiable | NetworkObjective
# Makes the call that it is given as one timed round, and returns the call's result.
TimedRound = Callable[[Callable[[], float]], float]


class Stepper(Protocol):
    """Work that goes on from one round to the next, as a training does."""

    # The time that building took, and then the time of each step so far.
    seconds: list[float]

    def step(self, timed_round: TimedRound, *, checked: bool) -> None:
        """Takes the next step inside `timed_round`. A `checked` step is kept for scoring."""

    def untimed_step(self) -> None:
        """Takes a further step, of which nothing is kept. It shows how much memory a step takes."""

    def progress(self) -> str:
        """Says how far the work is, in a few words for the user."""

    def check_placement(self) -> None:
        """Raises SolverError if the work ran on another device than the cell's."""


class Timer(Protocol):
    """The ways in which a measure can have its call timed. It uses one of them, once.

    Each way notes the time of the first call, records the warm rounds with pytest-benchmark, and
    raises SolverError if the backend compiled in a round or ran on the wrong device.
    """

    builder: Builder
    # The parameters for the call in hand. They move a little from round to round.
    guess: Array

    def time(self, call: Callable[[Objective], _Result]) -> _Result:
        """Builds the solver and times `call`, which reads `guess`. Returns the last result."""

    def time_at_points(
        self, call: Callable[[Built, Array], _Result], points: Sequence[Array]
    ) -> list[_Result]:
        """Times `call` at the guess and at `points`, and returns the results in that order."""

    def time_search(
        self,
        search: Callable[[Searchable], _Result],
        warm_up: Callable[[Built, Array], None],
        *,
        compiled_by: str | None = None,
    ) -> _Result:
        """Times a whole search of an optimiser, after `warm_up` has compiled what it calls.

        `compiled_by` names a measure that compiles the same function. A further set then uses that
        measure's objective, and so has no first call.
        """

    def time_steps(self, stepper: Stepper, count: int) -> None:
        """Times that many steps, or fewer if time runs out. The first and the last are checked."""


@dataclass(frozen=True)
class OwnSettings:
    """The settings that only this measure reads. All of them go into the key of its rows.

    Attributes:
        optimizer: The column `optimizer`.
        optimizer_settings: Those of the optimiser's settings that have no column.
        columns: Further columns of the row's identity.
        unlisted: Further settings that have no column. Their `repr` must be the same in every run.
    """

    optimizer: str | None = None
    optimizer_settings: tuple[object, ...] | None = None
    columns: Mapping[str, object] = field(default_factory=dict)
    unlisted: tuple[object, ...] = ()


class Measure(ABC, Generic[_Answer]):
    """One thing to time and score, in one cell. `_Answer` is what the timed call returns."""

    # The options of `odearena run` that a run accepts only if it has a measure that lists them.
    options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.problem = cell.problem

    @abstractmethod
    def obstacle(self) -> str:
        """Says why the measure does not apply to the cell. It is empty if the measure applies."""

    def is_default(self) -> bool:
        """Whether a run that names no measure takes this one, provided that it applies."""
        return True

    def own_settings(self) -> OwnSettings:
        """The settings that tell this measure's rows apart, besides those of the cell."""
        return OwnSettings()

    def needs(self) -> Sequence[Need[Any]]:
        """What the reference must solve, besides the guess and the members of a batch."""
        return ()

    def why_unscored(self, references: References) -> str:
        """Says which reference is missing and why. It is empty if the answer can be scored."""
        return references.why_missing(self.needs(), batch=self.cell.batch)

    @abstractmethod
    def time(self, timer: Timer, references: References) -> _Answer:
        """Has `timer` time the measure's call, and returns the answer to score."""

    @abstractmethod
    def score(self, answer: _Answer, context: ScoringContext) -> Scored | Unscored:
        """Holds the answer against the reference. Raises SolverError if it is not finite."""
