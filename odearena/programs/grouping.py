"""The one rule by which a problem's experiments are grouped for a backend.

A row, a training and an exported program all follow it, so each makes the same calls of a library.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.experiment import Experiment
from odearena.model.problem import Problem
from odearena.programs.contract import Backend, Settings, Solver
from odearena.programs.stack import Stack, common_times, stacked

_MOST_PADDING = 4  # times an experiment's own times, or its own segments
_FEWEST_IN_LARGE = 16  # members of a group that is worth a solve of its own
_MOST_LARGE = 6  # such groups, since each is compiled

# It proposes groups, as lists of places among the experiments that it is given.
_Proposal = Callable[[Sequence[Experiment]], Iterable[list[int]]]


class BuiltGroup(NamedTuple):
    """One experiment or a Stack of them, with the solver that the backend has built for it."""

    solver: Solver
    experiment: Experiment
    members: list[int]  # their places among the problem's experiments


def groups_of(
    backend: Backend, problem: Problem, settings: Settings, *, stacks: bool
) -> list[BuiltGroup]:
    """Builds the backend on all of a problem's experiments.

    With `stacks`, a backend that takes them is first offered large groups with the same times, then
    groups that can be padded to one layout, and then any groups with the same times. The rest are
    built one by one, and those of one layout share what is compiled if the backend can do that.
    """
    _require_supported(backend, problem, settings)
    settings = replace(settings, problem_guess=problem.guess)
    proposals = (large_groups, padded_groups, aligned_groups) if stacks else ()
    groups = list(_stacks(backend, problem, settings, proposals))
    stacked_ones = {number for group in groups for number in group.members}
    singles = {k: each for k, each in enumerate(problem.experiments) if k not in stacked_ones}
    forms = {k: _form(backend, experiment) for k, experiment in singles.items()}
    counts = Counter(forms.values())
    first_solvers: dict[object, Solver] = {}
    for number, experiment in singles.items():
        first = first_solvers.get(forms[number])
        if first and first.with_experiment:
            solver = first.with_experiment(experiment)
        else:
            own_settings = replace(settings, shared=counts[forms[number]] > 1)
            solver = backend.build(problem.model, experiment, own_settings)
            first_solvers[forms[number]] = solver
        groups.append(BuiltGroup(solver, experiment, [number]))
    return groups


def _form(backend: Backend, experiment: Experiment) -> object:
    """Experiments of one form can share what the backend compiles."""
    return bool(experiment.slopes.any()) if backend.any_layout else experiment.layout


def group_for_minibatches(
    backend: Backend, problem: Problem, settings: Settings, size: int
) -> BuiltGroup | None:
    """Builds the backend on one stack of all experiments, from which minibatches are drawn.

    It gives None if the backend takes no such stack, or if a loop over a minibatch is less work.
    """
    _require_supported(backend, problem, settings)
    settings = replace(settings, problem_guess=problem.guess)
    return next(_stacks(backend, problem, settings, [partial(_whole_group, size)]), None)


def _require_supported(backend: Backend, problem: Problem, settings: Settings) -> None:
    if not all(_has_distinct_times(each, settings) for each in problem.experiments):
        raise UnsupportedError(f"{settings.dtype} cannot tell the times apart; use float64")
    if problem.model.events and not backend.events:
        raise UnsupportedError("it has no events; apply model.events in it, and set events=True")


def _has_distinct_times(experiment: Experiment, settings: Settings) -> bool:
    return bool((np.diff(experiment.times.astype(settings.dtype), axis=0) > 0).all())


def _stacks(
    backend: Backend, problem: Problem, settings: Settings, proposals: Iterable[_Proposal]
) -> Iterator[BuiltGroup]:
    """Gives the stacks that the backend accepts. Each proposal is made for those that are left."""
    left = dict(enumerate(problem.experiments)) if backend.stacks else {}
    for propose in proposals:
        numbers = list(left)
        for places in propose(list(left.values())) if left else ():
            members = [numbers[place] for place in places]
            if len(members) == 1:
                continue
            stack = stacked([left[number] for number in members])
            if solver := _solver_if_accepted(backend, problem, stack, settings):
                yield BuiltGroup(solver, stack, members)
                for number in members:
                    del left[number]


def _solver_if_accepted(
    backend: Backend, problem: Problem, stack: Stack, settings: Settings
) -> Solver | None:
    if not _has_distinct_times(stack, settings):
        return None
    try:
        return backend.build(problem.model, stack, replace(settings, shared=True))
    except UnsupportedError:
        return None


def aligned_groups(experiments: Sequence[Experiment]) -> Iterator[list[int]]:
    """Proposes those that start, switch and end together, and are read at much the same times."""
    for group in _alike([each.times[each.edges].tobytes() for each in experiments]):
        if common_times([experiments[k] for k in group]) is not None:
            yield group
        else:
            for same_times in _alike([experiments[k].times.tobytes() for k in group]):
                yield [group[k] for k in same_times]


def large_groups(experiments: Sequence[Experiment]) -> Iterator[list[int]]:
    """Proposes the aligned groups that are worth a solve of their own, beside one of the rest."""
    fewest = max(_FEWEST_IN_LARGE, len(experiments) / _MOST_LARGE)
    return (group for group in aligned_groups(experiments) if len(group) >= fewest)


def padded_groups(experiments: Sequence[Experiment]) -> Iterator[list[int]]:
    """Proposes those whose numbers of times and of segments are near enough to be padded to one."""
    left = np.arange(len(experiments))
    sizes = np.array([(len(each.times), len(each.levels)) for each in experiments])
    while len(left):
        largest = left[sizes[left].sum(axis=1).argmax()]
        shares = sizes[left] / sizes[largest]
        is_near = (np.maximum(shares, 1 / shares) <= _MOST_PADDING).all(axis=1)
        yield left[is_near].tolist()
        left = left[~is_near]


def _whole_group(minibatch: int, experiments: Sequence[Experiment]) -> Iterator[list[int]]:
    """Proposes all, unless one that is padded to the longest outweighs a minibatch in a loop."""
    lengths = [len(each.times) for each in experiments]
    if max(lengths) <= max(minibatch, _MOST_PADDING) * np.mean(lengths):
        yield list(range(len(experiments)))


def _alike(keys: Sequence[bytes]) -> list[list[int]]:
    groups: dict[bytes, list[int]] = {}
    for place, key in enumerate(keys):
        groups.setdefault(key, []).append(place)
    return list(groups.values())
