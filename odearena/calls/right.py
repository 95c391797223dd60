"""The right answer to a captured call, on a seeded sample of its members or on all of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import numpy as np

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError
from odearena.calls.call import Call
from odearena.calls.graph import GraphOfCall
from odearena.calls.replay import Float64Field
from odearena.calls.routes import FEW_PARAMETERS, Routes, sizes_of
from odearena.model.arrays import Array, Indices, norm
from odearena.reference.at_guess import Target
from odearena.reference.cache import cached_at_guess
from odearena.reference.time_limit import ticker

_MOST_SAMPLED = 32
_MOST_STATES = 10_000  # of all the members that are sampled, or that are solved together
# Equations are cheap to solve. With a network's kinks, each tolerance is far dearer than the last.
_TOLERANCES_OF_EQUATIONS = (1e-6, 1e-10, 1e-12)
_TOLERANCES_OF_NETWORKS = (1e-4, 1e-5, 1e-6, 1e-8, 1e-10)
# Down to this tolerance, a high order gains a network nothing, and wastes its stages at each kink.
_FINEST_FOR_LOW_ORDER = 1e-6
# If the routes differ by more than this share at best, there is no reference.
_WORST_FLOOR = 0.03
# An explicit method that needs this many steps to stay stable is slower than an implicit one.
_STIFF_STEPS = 3000
_MOST_IMPLICIT_STATES = 2000
# Strong damping leaves next to no gradient by the start. It counts as this share of the cotangent.
_LEAST_START_GRADIENT = 0.01
_MOST_ROWS_FOR_GRAPH = 2000


class Methods(NamedTuple):
    """The names of SciPy's methods for the two routes."""

    first: str
    second: str


LOW_ORDER = Methods("RK45", "RK23")
HIGH_ORDER = Methods("DOP853", "RK45")
IMPLICIT = Methods("Radau", "LSODA")


@dataclass(frozen=True)
class RightAnswer:
    """What the reference gives for some members. Its p is that of the call on those alone.

    Attributes:
        members: Which they are.
        states: Their states, (T, B, N).
        gradient: The gradient by p of Σ cotangent × states. It is empty for a plain solve.
        by_parameters: Its share for the field's parameters, if there are any.
        by_start: Its share for the start, if the script takes that.
    """

    members: Indices
    states: Target
    gradient: Array
    by_parameters: Target | None
    by_start: Target | None
    method: str

    @property
    def floor(self) -> float:
        """The reference's own error, which is that of its least certain part."""
        targets = (self.states, self.by_parameters, self.by_start)
        return max(target.own_error for target in targets if target)


def sample_of(call: Call) -> Indices:
    """The members that a run scores. A large batch gives a seeded choice, with its two ends."""
    count = min(max(_MOST_STATES // call.state_count, 2), _MOST_SAMPLED)
    if call.members <= count:
        return np.arange(call.members)
    inner = 1 + np.random.default_rng(0).permutation(call.members - 2)[: count - 2]
    return np.sort([0, *inner, call.members - 1])


def right_answer(
    field: Float64Field,
    members: Indices,
    graph: GraphOfCall | None,
    explicit_steps: float,
    patience: float,
) -> RightAnswer:
    """Solves the reference. Once it has a fair answer, it refines that for `patience` seconds.

    A small model in the graph can have the reference of any problem too. That one finds brief
    pulses, and follows a jump of the rate that moves with the state.
    """
    call = field.call
    is_implicit = explicit_steps > _STIFF_STEPS and call.state_count <= _MOST_IMPLICIT_STATES

    def by_routes() -> RightAnswer:
        answer = _Ladder(field, members, is_implicit=is_implicit).climbed(patience)
        may_have_pulses = graph is None or graph.uses_time
        if not (may_have_pulses and _is_far_from_script(call, answer)):
            return answer
        return _Ladder(field, members, is_implicit=is_implicit, with_care=True).climbed(patience)

    ways: list[Callable[[], RightAnswer]] = [by_routes]
    is_small = len(call.point) <= FEW_PARAMETERS and call.times.size <= _MOST_ROWS_FOR_GRAPH
    if graph and is_small:
        is_first = graph.uses_time and call.members == 1
        ways.insert(0 if is_first else 1, lambda: _by_graph(graph, members))

    answers = []
    failures = []
    for way in ways:
        try:
            answers.append(way())
        except NoReferenceError as error:
            failures.append(error)
        else:
            if answers[-1].floor <= 100 * _wanted_error(call):
                break
    if not answers:
        raise failures[0]
    return min(answers, key=lambda answer: answer.floor)


def _is_far_from_script(call: Call, answer: RightAnswer) -> bool:
    """Whether the two solutions differ as they would if the routes had stepped over a pulse."""
    error = answer.states.error(call.by_member(call.states)[:, answer.members])
    rtol = call.tolerances[0] if call.tolerances else 1e-3
    return error > max(30 * rtol, 10 * answer.states.own_error, 1e-4)


def _wanted_error(call: Call) -> float:
    """Far below what the script's own tolerance and precision can reach."""
    if call.dtype == "float32":
        return 1e-6
    rtol = call.tolerances[0] if call.tolerances else 1e-6
    return min(max(rtol / 1000, 1e-8 if call.mode else 1e-11), 1e-7)


def _by_graph(graph: GraphOfCall, members: Indices) -> RightAnswer:
    call = graph.call.of_members(members)
    problem = graph.problem(members=members)
    right = cached_at_guess(problem, identify=False)
    states = graph.states_of(right.outputs.value, problem)
    if call.mode:  # the gradient is the cotangent's only where the readings follow the solution
        right = cached_at_guess(graph.problem(members=members, states=states), identify=False)
    gradient = right.gradient.value if call.mode else np.empty(0)
    error = right.gradient.own_error
    gaps = [error * norm(share * units) for share, units in _shares(call, gradient)]
    return _answer(call, members, states, gradient, [right.outputs.gap, *gaps], right.method)


def _shares(call: Call, gradient: Array) -> list[tuple[Array, Array | float]]:
    """The gradient by the parameters and that by the start, each with the units of its error."""
    count = call.parameter_count
    sizes = sizes_of(call.point[:count])
    return [(gradient[:count], sizes), (gradient[count:], 1.0)]


def _answer(
    call: Call, members: Indices, states: Array, gradient: Array, gaps: list[float], method: str
) -> RightAnswer:
    """`gaps` are the norms of the reference's own errors in the states and in the two shares."""
    (of_parameters, units), (of_start, _) = _shares(call, gradient)
    by_parameters = None
    by_start = None
    if len(of_parameters):
        weights = call.by_member(call.cotangent)
        least = 1e-9 * norm(weights * call.peaks)  # below which it is all cancellation
        size = max(norm(of_parameters * units), least)
        by_parameters = Target.within(of_parameters, gaps[1], units=units).against(size)
    if len(of_start):
        least = _LEAST_START_GRADIENT * norm(call.by_member(call.cotangent))
        by_start = Target.within(of_start, gaps[2]).against(max(norm(of_start), least) or 1.0)
    solution = Target.within(states, gaps[0]).against(norm(states) or 1.0)
    return RightAnswer(members, solution, gradient, by_parameters, by_start, method)


class _ImpatientError(Exception):
    """A tighter tolerance would take too long, and the answer in hand will do."""


class _Ladder:
    """Takes both routes at ever tighter tolerances, until they agree well enough."""

    def __init__(
        self, field: Float64Field, members: Indices, *, is_implicit: bool, with_care: bool = False
    ) -> None:
        self._members = members
        self._call = field.call.of_members(members)
        self._is_implicit = is_implicit
        self._is_network = self._call.parameter_count > FEW_PARAMETERS
        self._deadline = math.inf
        self._groups = [
            (group, Routes(field.of_members(members[group]), self._tick, with_care=with_care))
            for group in _groups(self._call, is_implicit=is_implicit)
        ]
        self._previous: tuple[float, Array] | None = None  # a tolerance, and its gradient

    def climbed(self, patience: float) -> RightAnswer:
        began = monotonic()
        best: RightAnswer | None = None
        for tol in _TOLERANCES_OF_NETWORKS if self._is_network else _TOLERANCES_OF_EQUATIONS:
            try:
                answer = self._at(tol)
            except (_ImpatientError, NoReferenceError) as error:
                if best is not None and best.floor <= _WORST_FLOOR:
                    break
                if isinstance(error, ReferenceTimeoutError) or tol < 1e-7:
                    raise
                continue  # a loose tolerance may step out of the field's domain
            # A floor is an estimate, so the tighter solve counts unless rounding has spoilt it.
            if best is None or answer.floor < 10 * best.floor:
                best = answer
            if best.floor <= _wanted_error(self._call):
                break
            if best.floor <= _WORST_FLOOR:
                self._deadline = began + patience
                if monotonic() - began > patience / 3:  # the next would take thrice as long
                    break
        assert best is not None
        if best.floor > _WORST_FLOOR:
            raise NoReferenceError(_disagreement(best))
        return best

    def _methods_at(self, tol: float) -> Methods:
        if self._is_implicit:
            return IMPLICIT
        return LOW_ORDER if self._is_network and tol >= _FINEST_FOR_LOW_ORDER else HIGH_ORDER

    def _tick(self, share: float) -> None:
        self._tick_of_limit(share)
        if monotonic() > self._deadline:
            raise _ImpatientError

    def _at(self, tol: float) -> RightAnswer:
        call = self._call
        methods = self._methods_at(tol)
        self._tick_of_limit = ticker(f"a solve of the script's field at tol {tol:g}")
        states = np.zeros((call.times.shape[1], call.members, call.state_count))
        gradient = np.zeros(len(call.point) if call.mode else 0)
        for group, routes in self._groups:
            states[:, group], share = routes.by_adjoint(methods.first, tol)
            if call.mode:
                gradient[call.places_of(group)] += share

        others = np.zeros_like(states)
        gaps = self._gaps_to_previous(tol, gradient)
        for which, direction, scale in _directions(call, gradient):
            slope = 0.0
            for group, routes in self._groups:
                along = direction[call.places_of(group)]
                others[:, group], share_of_slope = routes.by_differences(methods.second, tol, along)
                slope += share_of_slope
            gaps[which] = max(gaps[which], abs(slope - float(gradient @ direction)) / scale)
        for group, routes in () if call.mode else self._groups:
            others[:, group] = routes.second_states(methods.second, tol)

        first = f"{methods.first} with the adjoint equation" if call.mode else methods.first
        second = f"{methods.second} with differences" if call.mode else methods.second
        method = f"{first} on the script's own field in float64, confirmed by {second}"
        all_gaps = [norm(others - states), *gaps]
        return _answer(call, self._members, states, gradient, all_gaps, method)

    def _gaps_to_previous(self, tol: float, gradient: Array) -> list[float]:
        """What the change since the last tolerance says of a network's error.

        Its one direction may miss an error by chance. Across kinks, the error of a gradient
        shrinks about as the root of the tolerance.
        """
        previous = self._previous
        self._previous = (tol, gradient)
        if previous is None or not self._is_network:
            return [0.0, 0.0]
        changes = _shares(self._call, gradient - previous[1])
        return [(tol / previous[0]) ** 0.5 * norm(change * units) for change, units in changes]


def _groups(call: Call, *, is_implicit: bool) -> list[Indices]:
    """The members that are solved as one system. An implicit method would factorise all of it."""
    size = 1 if is_implicit or not call.is_aligned else max(_MOST_STATES // call.state_count, 1)
    return np.array_split(np.arange(call.members), math.ceil(call.members / size))


def _directions(call: Call, gradient: Array) -> Iterator[tuple[int, Array, float]]:
    """Directions of p for the second route, each for the parameters (0) or for the start (1).

    An error's product with a random normal vector is about as large as its norm. The gradient's
    own direction is mixed in, so that an error in its length cannot be missed by chance. The last
    number turns a slope along the direction back into the units of the error.
    """
    rng = np.random.default_rng(0)
    count = call.parameter_count
    for which, (share, units) in enumerate(_shares(call, gradient)):
        if not len(share):
            continue
        scale = 1.0 if which == 0 else float(np.median(call.peaks))
        own_direction = share * units / (norm(share * units) or 1.0)
        for sign in (1, -1) if len(gradient) <= FEW_PARAMETERS else (1,):
            direction = np.zeros(len(gradient))
            mixed = (rng.normal(size=len(share)) + sign * own_direction) * units * scale
            direction[slice(count) if which == 0 else slice(count, None)] = mixed
            yield which, direction, scale


def _disagreement(best: RightAnswer) -> str:
    if best.states.own_error > _WORST_FLOOR:
        return (
            f"its two solves differ by {best.states.own_error:.0e} at best, so the solution may "
            "be chaotic over this span"
        )
    return (
        f"the field's own derivative and its differences give gradients that differ by "
        f"{best.floor:.0e} at best; the field may jump with the state, or hide a dependence from "
        "its framework, as detach and stop_gradient do"
    )
