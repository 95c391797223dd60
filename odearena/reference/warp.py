"""Changes the clock around a time at which the rate is singular, as in (t − lag)^(b − 1).

Two things go wrong there on the plain clock. The rate's derivative by the lag is not integrable,
although the solution's is finite. And much happens within the last bit of t − lag.

So between the two neighbouring readings the solves go by a clock s, with t = A + R φ(x). The anchor
A is the singular time, as a function of the parameters. R is half the way to the next anchor, and x
goes from 0 to 1 with s. Then t − A is R φ(x) exactly, so the singularity stays at x = 0 whatever
the lag is, and φ(x) = x⁸ spreads it out. The rate on that clock is f dt/ds. The readings are
anchors too, so s is t at each of them, and so is every switch in time between them.

What describes a piece of that clock is in further inputs, which are 0 on the plain clock.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices, Mask
from odearena.model.experiment import Experiment, inputs_at
from odearena.model.features import SWITCHES, depending, surface
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.model.schedule import one_of
from odearena.model.steady import settling_segments
from odearena.model.terms import Term, call
from odearena.model.timed_switches import zero_crossing
from odearena.reference.linearised import Linearised, rows_of

_LEAST_X = 1e-17  # so that neither the rate nor its slope overflows at the anchor itself
_SAME_TIME = 8  # bits
_NARROWEST = 1e6  # bits between two readings, below which there is no room for the pieces
_AT_ANCHOR = 2.0  # the size of a side


class _Piece(NamedTuple):
    """The further inputs. Each crossing's side, and then each input's slope, come after them.

    A side is the sign of t less that crossing. It is doubled if the crossing is the anchor.
    """

    scale: float  # dx/ds
    origin: float  # s at the anchor
    is_steep: float
    anchor: float  # 0 for a fixed time, or else one more than the number of the crossing
    anchor_time: float
    other: float  # the same, of the anchor on the far side
    other_time: float


@dataclass
class _Anchor:
    time: float
    moves: Array  # with each parameter
    crossings: list[int]  # that happen then, and move in that way
    is_singular: bool = False


class Warp:
    """The rate on the changed clock, and each experiment's inputs for it.

    A crossing is a time at which a linear function of t is 0.
    """

    def __init__(self, model: Model, graph: Graph, rate: Sequence[int], is_ramped: Mask) -> None:
        self._model = model
        self._graph = graph
        self._is_ramped = is_ramped
        linear = _linear_in_time(graph, rate, is_ramped)
        self._bases = _bases(graph, rate, linear)
        switches = [node for node in graph.needed(rate) if _is_plain_switch(graph, node)]
        surfaces = {switch: surface(graph, switch) for switch in switches} if self._bases else {}
        linear = _linear_in_time(graph, list(surfaces.values()), is_ramped)
        self._surfaces = {switch: g for switch, g in surfaces.items() if g in linear}
        functions = dict.fromkeys([*self._bases, *self._surfaces.values()])
        self._crossings = {g: _crossing(graph, g) for g in functions}
        self._times = Linearised(model, [time for time, _ in self._crossings.values()], graph=graph)
        self._is_singular = np.array([g in self._bases for g in self._crossings])
        self.input_count = len(_Piece._fields) + len(self._crossings) + len(is_ramped)

    @property
    def is_needed(self) -> bool:
        return bool(self._bases)

    def rate(self, written: Sequence[int]) -> list[int]:
        """Returns the rate by s, which is the written one wherever s is t."""
        graph = self._graph
        first = len(self._is_ramped)
        inputs = [Term(graph, graph.variable("u", first + k)) for k in range(self.input_count)]
        scale, origin, is_steep, anchor, anchor_time, other, other_time, *sides = inputs
        times = [time for time, _ in self._crossings.values()]
        at_anchor = Term(graph, one_of(graph, anchor.node, [anchor_time.node, *times]))
        at_other = Term(graph, one_of(graph, other.node, [other_time.node, *times]))
        s = Term(graph, graph.variable("t"))
        x = (s - origin) * scale + _LEAST_X
        x_3 = x * x * x
        is_steep = call("not_equal", is_steep, 0)
        reach = 0.5 * (at_other - at_anchor)
        from_anchor = reach * call("where", is_steep, x_3 * x_3 * x * x, x)
        pace = reach * scale * call("where", is_steep, 8 * x_3 * x_3 * x, 1)
        side_of = dict(zip(self._crossings, sides, strict=False))
        slopes_at = first + self.input_count - len(self._is_ramped)

        def at_time(g: int, t: Term) -> Term:
            (node,) = graph.rewrite([g], lambda leaf, _: t.node if leaf == s.node else None)
            return Term(graph, node)

        def on_the_clock(node: int, args: list[int]) -> int | None:
            written = graph.nodes[node]
            if node in self._bases:
                slope = Term(graph, self._crossings[node][1])
                is_anchor = call("equal", call("abs", side_of[node]), _AT_ANCHOR)
                value = call("where", is_anchor, 0, at_time(node, at_anchor))
                return (value + slope * from_anchor).node
            if node in self._surfaces:
                g = self._surfaces[node]
                signed = Term(graph, self._crossings[g][1]) * side_of[g]
                # A function whose slope is 0 has no crossing, and keeps its sign.
                sign = call("where", call("equal", signed, 0), at_time(g, at_anchor), signed)
                return _by_sign(written.op, [Term(graph, arg) for arg in args], sign).node
            if written.op == "u" and self._is_ramped[written.positions].any():
                place = slopes_at + int(written.value)
                slope = Term(graph, graph.variable("u", place, written.shape))
                return (Term(graph, node) + slope * (at_anchor - s + from_anchor)).node
            return (at_anchor + from_anchor).node if node == s.node else None

        is_warped = call("not_equal", scale, 0)
        return [
            call("where", is_warped, Term(graph, warped) * pace, Term(graph, plain)).node
            for warped, plain in zip(graph.rewrite(written, on_the_clock), written, strict=True)
        ]

    @np.errstate(all="ignore")
    def applied(self, experiment: Experiment, p: Array) -> Experiment:
        """Returns the experiment on the clock that suits these parameters, which are its own."""
        times = experiment.times
        starts = times[experiment.edges[:-1]]
        at = (starts, np.zeros((len(starts), len(self._model.states))), experiment.levels, p)
        crossings = self._times.values(*at)
        blur = _SAME_TIME * np.spacing(np.abs(crossings))
        # These are the gaps between readings that a crossing lies in, or at whose ends it lies.
        gaps = times.searchsorted([crossings - blur, crossings + blur]) - 1
        is_due = (experiment.edges[:-1, None] <= gaps) & (gaps < experiment.edges[1:, None])
        is_due[:, settling_segments(self._model, experiment)] = False

        pieces: dict[float, Array] = {}  # by their starts
        for side, segment, k in np.argwhere(is_due & self._is_singular):
            gap = gaps[side, segment, k]
            start, end = times[gap : gap + 2]
            if start in pieces or end - start < _NARROWEST * np.spacing(max(-start, end)):
                continue
            own = crossings[segment]
            moves = self._times.by_parameter(rows_of(at, [segment]))[:, 0].T * np.where(
                p, abs(p), 1
            )
            due = np.flatnonzero((gaps[:, segment] == gap).any(axis=0))
            anchors = self._anchors(start, end, due, own, moves)
            sides = np.where(np.isfinite(own), np.sign(start - own), 0.0)
            sides[due] = -1
            if any(anchor.is_singular for anchor in anchors):
                for begins, inputs in _pieces(anchors, sides):
                    pieces[begins] = np.append(inputs, experiment.slopes[segment])
        return _with_pieces(experiment, pieces, self.input_count)

    def _anchors(
        self, start: float, end: float, due: Indices, times: Array, moves: Array
    ) -> list[_Anchor]:
        """Gathers the crossings that move together, and puts them in order between two readings.

        `moves` has how far each moves when a parameter changes by itself. Of those at one time the
        singular go last, so that the rate between them is finite. One that is at a reading and can
        move counts as just after it.
        """
        still = np.zeros(moves.shape[1])
        anchors = [_Anchor(start, still, []), _Anchor(end, still, [])]
        for k in due.tolist():
            blur = _SAME_TIME * np.spacing(abs(times[k]))
            time = next((a.time for a in anchors if abs(a.time - times[k]) <= blur), times[k])
            rounding = 1e-12 * np.abs(moves[k]).max(initial=abs(time))
            for anchor in anchors:
                if anchor.time == time and np.abs(moves[k] - anchor.moves).max() <= rounding:
                    break
            else:
                anchor = _Anchor(time, moves[k], [])
                anchors.append(anchor)
            anchor.crossings.append(k)
            anchor.is_singular |= self._is_singular[k]
        first, last, *between = anchors
        between.sort(key=lambda anchor: (anchor.time, anchor.is_singular))
        return [first, *(anchor for anchor in between if anchor.time < end), last]

    def _pieces_at(self, experiment: Experiment, s: Array) -> Any:
        first = len(self._is_ramped)
        return _Piece(*inputs_at(experiment, s).T[first : first + len(_Piece._fields)])

    def is_between_equal_times(self, experiment: Experiment, s: float) -> bool:
        """Tells whether s lies between two crossings that happen at once, but move apart."""
        piece = self._pieces_at(experiment, np.array([s]))
        return bool(piece.anchor and piece.other and piece.anchor_time == piece.other_time)

    def plain_times(self, experiment: Experiment, s: Array) -> Array:
        """Returns t at these times on the clock of an experiment that `applied` has returned."""
        piece = self._pieces_at(experiment, s)
        x = (s - piece.origin) * piece.scale
        reach = (piece.other_time - piece.anchor_time) / 2
        return np.where(piece.scale, piece.anchor_time + reach * x ** (1 + 7 * piece.is_steep), s)


def _pieces(anchors: list[_Anchor], sides: Array) -> Iterator[tuple[float, Array]]:
    """Yields the start and the inputs of each piece between two readings, two for each anchor."""
    edges = np.linspace(anchors[0].time, anchors[-1].time, 2 * len(anchors) - 1)
    for number, (left, right) in enumerate(pairwise(anchors)):
        sides[left.crossings] = 1
        start, middle, end = edges[2 * number : 2 * number + 3]
        for begins, origin, anchor, other in (
            (start, start, left, right),
            (middle, end, right, left),
        ):
            piece = _Piece(
                scale=1 / (middle - origin),
                origin=origin,
                is_steep=anchor.is_singular,
                anchor=anchor.crossings[0] + 1 if anchor.crossings else 0,
                anchor_time=anchor.time,
                other=other.crossings[0] + 1 if other.crossings else 0,
                other_time=other.time,
            )
            own_sides = sides.copy()
            own_sides[anchor.crossings] *= _AT_ANCHOR
            yield begins, np.append(piece, own_sides)


def _with_pieces(experiment: Experiment, pieces: dict[float, Array], count: int) -> Experiment:
    """Returns the experiment with `count` more inputs, and a segment for each of the pieces."""
    old = experiment.times
    times = np.union1d(old, list(pieces))
    first_of_pieces = times.searchsorted(list(pieces))
    edges = np.unique([*times.searchsorted(old[experiment.edges]), *first_of_pieces])
    edges = np.union1d(edges, first_of_pieces + 1).astype(np.intp)
    starts = times[edges[:-1]]
    old_starts = old[experiment.edges[:-1]]
    segments = old_starts.searchsorted(starts, side="right") - 1

    levels = np.where(
        np.isin(starts, old_starts)[:, None],  # only there can an event happen
        experiment.levels[segments],
        inputs_at(experiment, starts),
    )
    further = np.zeros((len(starts), count))
    for start, inputs in pieces.items():
        further[starts.searchsorted(start)] = inputs
    inputs = experiment.inputs[old.searchsorted(times, side="right") - 1]
    return replace(
        experiment,
        times=times,
        rows=times.searchsorted(old[experiment.rows]),
        inputs=np.pad(inputs, ((0, 0), (0, count))),
        edges=edges,
        levels=np.hstack([levels, further]),
        slopes=np.pad(experiment.slopes[segments], ((0, 0), (0, count))),
    )


def _linear_in_time(graph: Graph, roots: Sequence[int], is_ramped: Mask) -> set[int]:
    """Returns the single numbers that are a + b t, where a and b hold for a whole segment."""
    varying: set[int] = set()
    linear: set[int] = set()
    for position in graph.needed(roots):
        op, args, *_ = node = graph.nodes[position]
        moving = [arg for arg in args if arg in varying]
        if not (moving or op in ("t", "y") or (op == "u" and is_ramped[node.positions].any())):
            continue
        varying.add(position)
        keeps_it = (
            op in ("t", "add", "subtract", "negative")
            or (op == "multiply" and len(moving) == 1)
            or (op == "divide" and args[1] not in varying)
            or (op == "where" and args[0] not in varying)
        )
        if keeps_it and linear.issuperset(moving) and not node.shape:
            linear.add(position)
    return linear


def _bases(graph: Graph, roots: Sequence[int], linear: set[int]) -> set[int]:
    """Returns the linear functions of time with which a root, a power or a log becomes singular.

    One that is 0 at t = 0 is left out, since it cannot move and has all its digits.
    """
    on_time = set(depending(graph, roots, {"t"})) if linear else set()
    waiting = [graph.nodes[node].args[0] for node in on_time if _is_singular_at_0(graph, node)]
    bases = set()
    seen = set()
    while waiting:
        node = waiting.pop()
        op, args, *_ = graph.nodes[node]
        if node in seen or node not in on_time:
            continue
        seen.add(node)
        if node in linear:
            if graph.nodes[_without_factors(graph, node)].op != "t":
                bases.add(node)
        elif op == "where":
            waiting += args[1:]
        elif op in ("multiply", "divide", "negative", "abs", "maximum", "minimum", "power", "take"):
            waiting += args
    return bases


def _is_singular_at_0(graph: Graph, node: int) -> bool:
    op, args, *_ = graph.nodes[node]
    if op != "power":
        return op in ("sqrt", "log", "log10")
    exponent = graph.value(args[1])
    return exponent is None or not exponent.is_integer()


def _without_factors(graph: Graph, node: int) -> int:
    """Returns the linear function of time that the node is written as a multiple of."""
    op, args, *_ = graph.nodes[node]
    if op not in ("multiply", "divide", "negative"):
        return node
    return _without_factors(graph, next(arg for arg in args if "t" in graph.depends_on([arg])))


def _crossing(graph: Graph, node: int) -> tuple[int, int]:
    """Returns the nodes of a linear function's crossing and of its slope.

    A factor is left out of the crossing, whose derivative by it would be nothing but rounding.
    """
    of_whole = zero_crossing(graph, node)
    of_core = zero_crossing(graph, _without_factors(graph, node))
    assert of_whole and of_core
    return of_core[0], of_whole[1]


def _is_plain_switch(graph: Graph, node: int) -> bool:
    op = graph.nodes[node].op
    return op in SWITCHES and op not in ("floor", "atan2") and not graph.shape(node)


def _by_sign(op: str, args: list[Term], sign: Term) -> Term:
    """Builds the branch of a switch that holds where its surface has that sign."""
    match op:
        case "sign":
            return call("sign", sign)
        case "abs":
            return call("sign", sign) * args[0]
        case "maximum":
            return call("where", call("less", 0, sign), *args)
        case "minimum":
            return call("where", call("less", sign, 0), *args)
    return call(op, sign, 0)
