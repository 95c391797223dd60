"""Visits each path through a function's branches, and merges the results with `where`.

The function is called once for each path. When it asks whether a traced condition holds, it is
told what the path has planned. Beyond the plan, the other answer is left for a later call.

A path that ends in the user's own `raise`, `assert` or `sys.exit` is a guard. It is left out, so
the model goes on there as it does on the other side of the condition.
"""

import linecache
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from odearena.model.arrays import Indices
from odearena.model.graph import Graph
from odearena.model.memory import Memory
from odearena.model.xp import DECIDER, Traced, as_operand, node_of, stand_in_of
from odearena.readers.tracing.errors import UntraceableError
from odearena.readers.tracing.user_code import (
    Place,
    entries_of,
    instruction_of,
    is_users,
    place_of,
    users_frames,
)

MOST_PATHS = 512

Result = TypeVar("Result")


class TooManyPathsError(UntraceableError):
    """The function has more paths through its branches than the limit."""


class Path(NamedTuple, Generic[Result]):
    """The conditions that one call met, what it was told of each, and what it gave."""

    conditions: list[Traced]
    answers: list[bool]
    result: Result


def every_branch(call: Callable[[], Sequence[Any]], limit: int = MOST_PATHS) -> list[Any]:
    """Runs `call` once for each path, and gives its results as they are for any conditions."""
    return merged(every_path(lambda: [_snapshot(result) for result in call()], limit), _choose_all)


def every_path(call: Callable[[], Result], limit: int = MOST_PATHS) -> list[Path[Result]]:
    """Runs `call` once for each path. Those on which a condition holds come first."""
    paths = []
    first_guard: BaseException | None = None
    handled = sys.exception()
    plans: list[list[bool]] = [[]]
    count = 1  # of the paths that are known so far
    while plans:
        plan = plans.pop()
        decider = _Decider(plan, limit, room=limit - count)
        token = DECIDER.set(decider)
        try:
            paths.append(Path(decider.conditions, decider.answers, call()))
        except (Exception, SystemExit) as error:
            # An error that is raised in place of another may stand for a failure to trace.
            if not _is_guard(error) or error.__context__ is not handled:
                raise
            first_guard = first_guard or error
        finally:
            DECIDER.reset(token)
        if decider.refusal:  # which the function has caught
            raise decider.refusal
        for depth in range(len(plan), len(decider.answers)):
            plans.append([*decider.answers[:depth], not decider.answers[depth]])
            count += 1
    if first_guard and not paths:
        raise first_guard
    return sorted(paths, key=lambda path: path.answers, reverse=True)


def merged(
    paths: Sequence[Path[Result]], choose: Callable[[Traced, Result, Result], Result]
) -> Result:
    """One result for all paths. `choose(condition, if_true, if_false)` merges two."""
    # The paths are the leaves of a tree, in order. Two neighbours part at some depth, and the
    # deepest partings are merged first.
    waiting: list[tuple[int, Traced, Result]] = []  # each with its depth and its condition
    for path, following in zip(paths, [*paths[1:], None], strict=True):
        depth = -1 if following is None else _parting(path, following)
        result = path.result
        while waiting and waiting[-1][0] > depth:
            _, condition, if_true = waiting.pop()
            result = choose(condition, if_true, result)
        if following is not None:
            waiting.append((depth, path.conditions[depth], result))
    return result


def _parting(path: Path[Any], following: Path[Any]) -> int:
    """The depth of the first condition on which the two paths differ."""
    pairs = zip(path.answers, following.answers, strict=False)
    for depth, (answer, other_answer) in enumerate(pairs):
        if (
            answer != other_answer
            and path.conditions[depth].node == following.conditions[depth].node
        ):
            return depth
    raise UntraceableError(
        "takes other branches when it is called again; make it depend on its arguments alone"
    )


def _is_guard(error: BaseException) -> bool:
    last = entries_of(error)[-1]
    instruction = instruction_of(last.tb_frame, last.tb_lasti)
    is_deliberate = instruction == "RAISE_VARARGS" or isinstance(error, SystemExit)
    return is_deliberate and is_users(last.tb_frame.f_globals)


class _Range(NamedTuple):
    """The floats that a value can still be, from `lowest` to `highest`."""

    lowest: float = -math.inf
    highest: float = math.inf


@dataclass
class _Decider:
    """Answers the conditions of one call.

    A condition that follows from earlier answers opens no new path. So t < 1 settles t < 2, and
    `if t < 1: …` and `if t >= 1: …` are not both skipped.
    """

    plan: list[bool]
    limit: int
    room: int  # for further paths
    conditions: list[Traced] = field(default_factory=list)
    answers: list[bool] = field(default_factory=list)
    refusal: UntraceableError | None = None
    _known: dict[int, bool] = field(default_factory=dict)
    _ranges: dict[tuple[int, ...], _Range] = field(default_factory=dict)

    def __call__(self, value: Traced) -> bool:
        graph = value.graph
        node = graph.as_condition(graph.reshape(value.node, ()))
        if node in self._known:
            return self._known[node]
        quantity, if_true, if_false = self._outcomes(graph, node)
        can_hold = if_true.lowest <= if_true.highest
        can_fail = if_false.lowest <= if_false.highest
        answer = self._chosen(graph, node) if can_hold and can_fail else can_hold
        self._known[node] = answer
        self._ranges[quantity] = if_true if answer else if_false
        return answer

    def _outcomes(self, graph: Graph, node: int) -> tuple[tuple[int, ...], _Range, _Range]:
        """The quantity that the condition bounds, and its range if it holds and if it fails."""
        op, args, *_ = graph.nodes[node]
        if op not in ("less", "less_equal"):
            return (), _Range(), _Range()
        left, right = map(graph.value, args)
        if right is not None:
            quantity, bound, is_upper = args[:1], right, True
        elif left is not None:
            quantity, bound, is_upper = args[1:], left, False
        else:  # it is the difference of the two
            quantity, bound, is_upper = tuple(sorted(args)), 0.0, args[0] < args[1]
        known = self._ranges.get(quantity, _Range())
        is_bound_below = is_upper == (op == "less_equal")
        last_below = bound if is_bound_below else math.nextafter(bound, -math.inf)
        below = _Range(known.lowest, min(known.highest, last_below))
        above = _Range(max(known.lowest, math.nextafter(last_below, math.inf)), known.highest)
        return (quantity, below, above) if is_upper else (quantity, above, below)

    def _chosen(self, graph: Graph, node: int) -> bool:
        depth = len(self.answers)
        is_new = depth >= len(self.plan)
        if is_new:
            self._require_an_end(depth - len(self.plan) + 1)
        self.conditions.append(Traced(graph, node, np.False_))
        if is_new:  # the last answer is repeated, which soon shows a loop that has no end
            self.answers.append(self.answers[-1] if self.answers else True)
        else:
            self.answers.append(self.plan[depth])
        return self.answers[-1]

    def _require_an_end(self, new_paths: int) -> None:
        frame = next(users_frames(), None)
        place = place_of(frame, frame.f_lasti) if frame else Place("its file", 0, "")
        if linecache.getline(place.file, place.line).lstrip().startswith(("while ", "while(")):
            self.refusal = UntraceableError(
                f"uses `while` on {place} with a condition that varies, which odearena cannot "
                "trace; give the loop a fixed length"
            )
        elif new_paths > self.room:
            self.refusal = TooManyPathsError(
                f"has over {self.limit:,} paths through its branches, such as that on {place}, "
                "which is the limit; use np.where there, and give each loop a fixed length"
            )
        if self.refusal:
            raise self.refusal


def _snapshot(result: Any) -> Any:
    """A copy, since the next call may fill the same array."""
    result = as_operand(result)
    return result.copy() if isinstance(result, Traced | np.ndarray) else result


def _choose_all(condition: Traced, if_true: list[Any], if_false: list[Any]) -> list[Any]:
    if len(if_true) != len(if_false):
        raise UntraceableError("gives different numbers of results in its branches")
    return [choose(condition, *pair) for pair in zip(if_true, if_false, strict=True)]


def choose(condition: Traced, if_true: Any, if_false: Any) -> Any:
    """It is `where` for one condition, but an entry that is the same in both has no branch."""
    graph = condition.graph
    stand_ins = [np.asarray(stand_in_of(as_operand(value))) for value in (if_true, if_false)]
    shape = stand_ins[0].shape
    if shape != stand_ins[1].shape:
        raise UntraceableError(f"gives the shapes {shape} and {stand_ins[1].shape} in two branches")
    if not stand_ins[0].size:
        return if_true
    first = node_of(graph, if_true)
    sources, positions = _origins(graph, first)
    other_sources, other_positions = _origins(graph, node_of(graph, if_false))
    differs = (sources != other_sources) | (positions != other_positions)
    memory = Memory(graph, first)
    for source, other in np.unique([sources[differs], other_sources[differs]], axis=1).T.tolist():
        places = np.flatnonzero(differs & (sources == source) & (other_sources == other))
        picked = places[0] if len(places) == 1 else places
        one = graph.take(source, positions[picked])
        another = graph.take(other, other_positions[picked])
        memory.write(places, graph.apply("where", condition.node, one, another))
    stand_in = np.zeros(shape, np.result_type(*stand_ins))[()]
    return Traced(graph, memory.read(memory.places), stand_in)


def _origins(graph: Graph, node: int) -> tuple[Indices, Indices]:
    """For each of the node's entries, the node that computes it and its position there."""
    op, args, *_ = graph.nodes[node]
    if op == "take":
        sources, positions = _origins(graph, args[0])
        picked = graph.positions(node).ravel()
        return sources[picked], positions[picked]
    if op == "concatenate":
        parts = np.concatenate([_origins(graph, arg) for arg in args], axis=1)
        return parts[0], parts[1]
    size = graph.nodes[node].size
    return np.full(size, node), np.arange(size)
