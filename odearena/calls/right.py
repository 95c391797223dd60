"""The right answer to a captured call, on a seeded sample of its members or on all of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

import numpy as np

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError
from odearena.calls.call import Call
from odearena.calls.graph import GraphOfCall
from odearena.calls.replay import Float64Field
from odearena.calls.routes import EXPLICIT, FEW_PARAMETERS, IMPLICIT, Methods, Routes, sizes_of
from odearena.model.arrays import Array, Indices, norm
from odearena.reference.at_guess import Target
from odearena.reference.cache import cached_at_guess
from odearena.reference.time_limit import ticker

_MOST_SAMPLED = 32
_MOST_STATES = 10_000  # of all the members that are sampled, or that are solved together
# A network's kinks can make each of these far dearer than the last. Equations are cheap to solve.
_TOLERANCES = {False: (1e-4, 1e-6, 1e-8, 1e-10), True: (1e-6, 1e-10, 1e-12)}
# If the routes differ by more than this share at best, there is no reference.
_WORST_FLOOR = 0.03
# An explicit method that needs this many steps to stay stable is slower than an implicit one.
_STIFF_STEPS = 3000
_MOST_IMPLICIT_STATES = 2000
# Strong damping leaves next to no gradient by the start. It counts as this share of the cotangent.
_LEAST_START_GRADIENT = 0.01
_MOST_ROWS_FOR_GRAPH = 2000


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
    methods = IMPLICIT if is_implicit else EXPLICIT
    ways = [lambda: _Ladder(field, members, methods).climbed(patience)]
    is_small = len(call.point) <= FEW_PARAMETERS and call.times.size <= _MOST_ROWS_FOR_GRAPH
    if graph and is_small:
        is_first = call.uses_time and call.members == 1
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

    def __init__(self, field: Float64Field, members: Indices, methods: Methods) -> None:
        self._members = members
        self._call = field.call.of_members(members)
        self._methods = methods
        self._deadline = math.inf
        self._groups = [
            (group, Routes(field.of_members(members[group]), methods, self._tick))
            for group in _groups(self._call, is_implicit=methods is IMPLICIT)
        ]

    def climbed(self, patience: float) -> RightAnswer:
        began = monotonic()
        best: RightAnswer | None = None
        for tol in _TOLERANCES[self._call.parameter_count <= FEW_PARAMETERS]:
            try:
                answer = self._at(tol)
            except (_ImpatientError, NoReferenceError) as error:
                is_fair = best is not None and best.floor <= _WORST_FLOOR
                if is_fair:
                    break
                if isinstance(error, ReferenceTimeoutError) or tol < 1e-7:
                    raise
                continue  # a loose tolerance may step out of the field's domain
            best = answer if best is None or answer.floor < best.floor else best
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

    def _tick(self, share: float) -> None:
        self._tick_of_limit(share)
        if monotonic() > self._deadline:
            raise _ImpatientError

    def _at(self, tol: float) -> RightAnswer:
        call = self._call
        self._tick_of_limit = ticker(f"a solve of the script's field at tol {tol:g}")
        states = np.zeros((call.times.shape[1], call.members, call.state_count))
        gradient = np.zeros(len(call.point) if call.mode else 0)
        for group, routes in self._groups:
            states[:, group], share = routes.by_adjoint(tol)
            if call.mode:
                gradient[call.places_of(group)] += share

        others = np.zeros_like(states)
        gaps = [0.0, 0.0]
        for which, direction, scale in _directions(call, gradient):
            slope = 0.0
            for group, routes in self._groups:
                along = direction[call.places_of(group)]
                others[:, group], share_of_slope = routes.by_differences(along, tol)
                slope += share_of_slope
            gaps[which] = max(gaps[which], abs(slope - gradient @ direction) / scale)
        if not call.mode:
            for group, routes in self._groups:
                others[:, group] = routes.second_states(tol)

        first, second = self._methods
        method = f"{first} on the script's own field in float64, confirmed by {second}"
        if call.mode:
            method = method.replace(",", " with the adjoint equation,") + " with differences"
        return _answer(
            call, self._members, states, gradient, [norm(others - states), *gaps], method
        )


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
