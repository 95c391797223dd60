"""The right answers that a problem's tasks need, and the reason for any that cannot be had."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from odearena.base.errors import NoReferenceError
from odearena.measures.sample import Subset, sample_of
from odearena.model.problem import Problem
from odearena.reference.at_guess import AtGuess, other_members
from odearena.reference.cache import cached_at_guess
from odearena.reference.survey import Survey, surveyed
from odearena.reference.time_limit import with_goal

_Right = TypeVar("_Right")


@dataclass(frozen=True)
class Need(Generic[_Right]):
    """A right answer that a measure needs. It is solved once for all backends, before any is timed.

    Attributes:
        name: Tells it apart from the other needs.
        solve: Takes the whole problem and the first of the references' `members`. It raises
            NoReferenceError if it fails. Its result is sent to the workers, and so must be
            picklable.
        fallback: What the measure does without it, for a note to the user. If this is empty, the
            measure cannot do without it, and its rows are then `unscored`.
    """

    name: str
    solve: Callable[[Problem, AtGuess], _Right]
    fallback: str = ""


@dataclass
class References:
    """What the reference found for one problem.

    Attributes:
        survey: The size of the states, and whether the problem is stiff.
        members: The reference at the guess, and then at the other distinct members of a batch.
        solved: The result of each need that could be solved, by the need's name.
        failures: Why "guess", "batch" or a need without a fallback could not be solved.
        notes: A sentence for each need whose fallback is used.
        sample: The experiments that `survey` and `members` are of, unless they are of all.
    """

    survey: Survey
    members: tuple[AtGuess, ...] = ()
    solved: dict[str, object] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    sample: Subset | None = None

    def get(self, need: Need[_Right]) -> _Right | None:
        """The result for that need, or None if it failed or no task asked for it."""
        return cast(_Right | None, self.solved.get(need.name))

    def why_missing(self, needs: Sequence[Need[Any]], *, batch: int) -> str:
        """Says why a row with these needs cannot be scored. It is empty if the row can be."""
        names = ["guess"]
        if batch > 1:
            names.append("batch")
        names += [need.name for need in needs]
        for name in names:
            if name in self.failures:
                return f"there is no reference to score against: {self.failures[name]}"
        return ""


def solve_references(problem: Problem, batch: int, needs: Sequence[Need[Any]]) -> References:
    """Solves the guess, the members of a batch of that size, and the needs. It notes failures."""
    sample = sample_of(problem)
    scored = sample.problem if sample else problem
    try:
        with with_goal(f"on a sample of {len(sample.numbers)} experiments" if sample else ""):
            at_guess = cached_at_guess(scored, identify=False)
    except NoReferenceError as error:
        return References(surveyed(scored, scored.guess), failures={"guess": str(error)})
    references = References(at_guess.survey, (at_guess,), sample=sample)
    try:
        with with_goal("at the members of a batch"):
            others = other_members(scored, batch)
            references.members += tuple(cached_at_guess(other, identify=False) for other in others)
    except NoReferenceError as error:
        cause = f"for a member of the batch, within 10% of the guess, {error}"
        references.failures["batch"] = cause
    # The needs with a fallback go last, since they are the least loss if time runs out.
    for need in sorted(dict.fromkeys(needs), key=lambda need: bool(need.fallback)):
        try:
            references.solved[need.name] = need.solve(problem, at_guess)
        except NoReferenceError as error:
            if need.fallback:
                note = f"{need.fallback}. The reference could go no further: {error}."
                references.notes.append(note)
            else:
                references.failures[need.name] = str(error)
    return references
