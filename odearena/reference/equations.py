"""The model as the reference integrates it: smooth on each step, and in the step's own time.

The time is epoch + origin + t, so that t − c stays exact near a narrow pulse or in Unix time. Each
switch follows a mode, which is the sign that its surface had, and not the surface itself. So the
rate is smooth across a step, and the crossing is found afterwards. What holds for a step is in u:

    u = [the inputs at the origin, their slopes, the epoch, the origin, the modes]

A model that is singular at some time has further inputs, and a clock that `warp.py` describes.
"""

import math
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from odearena.model.arrays import Array, Indices, Mask
from odearena.model.features import JUMPS, SWITCHES, Features, depending, surface
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.model.problem import Problem
from odearena.model.terms import Term, call
from odearena.reference.linearised import Linearised, Point
from odearena.reference.removable import without_cancellation
from odearena.reference.warp import Warp


class ReadingPoints(NamedTuple):
    """The arguments of the residuals. All but p have a row for each row of the data."""

    t: Array
    y: Array
    u: Array
    p: Array
    readings: Array
    weights: Array

    @property
    def without_data(self) -> Point:
        """These are the arguments of the outputs."""
        return self.t, self.y, self.u, self.p


_AT_READINGS = ", ".join(ReadingPoints._fields)
_MANY_EXPERIMENTS = 24


class _WithModes(NamedTuple):
    """The nodes of a rate whose switches follow modes. The last three have one for each mode."""

    rate: list[int]
    written_surfaces: list[int]
    surfaces: list[int]  # in which the switches inside them follow their modes too
    is_jump: list[bool]  # the rate may jump there, and not only bend


class StepEquations:
    """The parts of the model, each with its derivatives.

    `rate`, `surfaces`, `features` and `poles` take u as the module describes it. The other parts
    take the plain inputs. `is_ramped` tells for each input whether it has a slope anywhere. With
    `many_experiments`, even the parts that each solve calls only a few times are compiled.
    """

    def __init__(self, model: Model, is_ramped: tuple[bool, ...], many_experiments: bool) -> None:
        self.model = model
        self.states = len(model.states)
        self._arguments = (model, is_ramped, many_experiments)

        graph = Graph(model.nodes)
        # The state depends on these inputs and parameters. The others only shape the readings.
        driving = graph.needed([*model.initial_nodes, *model.rate_nodes, *model.jump_nodes])
        self.driving_inputs = _entries_among(graph, driving, "u")
        self.driving_parameters = _entries_among(graph, driving, "p")
        part = partial(Linearised, model, graph=graph, is_busy=many_experiments)
        self.initial = part(model.initial_nodes)
        self.events = part(model.jump_nodes) if model.jump_nodes else None
        self.outputs = part(model.output_nodes)
        # The terms of the loss are the residuals, followed by the logs of any fitted sigmas.
        if model.fits_sigma:
            self.residuals = part(model.term_nodes[: len(model.columns)], _AT_READINGS)
            self.terms = part(model.term_nodes, _AT_READINGS)
        else:
            self.residuals = part(model.residual_nodes, _AT_READINGS)
            self.terms = self.residuals

        graph = Graph(model.nodes)
        roots = Linearised(model, model.rate_nodes, graph=graph).roots
        roots = without_cancellation(graph, roots)
        warp = Warp(model, graph, roots, np.array(is_ramped, bool))
        self.warp = warp if warp.is_needed else None
        if self.warp:
            roots = self.warp.rate(roots)
            is_ramped += (False,) * self.warp.input_count

        # These are places in u.
        self.input_count = len(is_ramped)
        self._epoch = 2 * self.input_count
        self.origin = self._epoch + 1
        self.modes = slice(self.origin + 1, None)

        roots = self._in_local_time(graph, roots, np.array(is_ramped))
        roots, written_surfaces, surfaces, is_jump = self._with_modes(graph, roots)
        surface_sizes = [graph.nodes[node].size for node in surfaces]
        graph.variable("u", 0, (self.modes.start + sum(surface_sizes),))  # declares its length
        part = partial(part, graph=graph)
        self.rate = part(roots, is_busy=True)
        self.surfaces = part(surfaces)
        self._written_surfaces = part(written_surfaces)
        self.is_jump = np.repeat(np.array(is_jump, bool), surface_sizes)
        jump_surfaces = np.compress(is_jump, written_surfaces).tolist()
        self.switches_move = bool(graph.depends_on(jump_surfaces) & {"y", "p"})

        watched = [*roots, *surfaces]
        varying = depending(graph, watched, {"t", "y"})
        self.features = Features(graph, varying, "t, y, u, p", affecting=watched)
        self.poles = part(self.features.nodes["pole"])
        self.poles_move = bool(graph.depends_on(self.poles.roots) & {"y", "p"})

        for name, value in vars(self).items():
            if isinstance(value, Linearised):
                value.home = (self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _cached_equations, self._arguments

    def signals(self, at: ReadingPoints, outputs: Array) -> Array:
        """Returns the outputs in units of sigma. On a log scale, an output counts as 1."""
        is_log = [noise.log for noise in self.model.noise]
        with np.errstate(all="ignore"):  # in a gap
            return np.asarray(np.where(is_log, 1, outputs) / self.sigmas(at))

    def sigmas(self, at: ReadingPoints) -> Array:
        """Returns the sigma of each reading, apart from any factor that is in its weight."""
        spreads = self.model.spreads(at.readings)
        if not self.model.fits_sigma:
            return spreads
        log_sigmas = self.terms.values(*at)[:, self.residuals.size :]
        return np.asarray(spreads * np.exp(log_sigmas))

    def _in_local_time(self, graph: Graph, roots: list[int], is_ramped: Mask) -> list[int]:
        """Rewrites the roots so that t counts from the origin of the step."""
        f = graph.apply
        t = graph.variable("t")
        epoch = graph.variable("u", self._epoch)
        origin = graph.variable("u", self.origin)
        clock = f("add", epoch, f("add", origin, t))

        def summed(op: str, a: int, b: int) -> int:
            """The large numbers cancel first, so that t keeps its digits."""
            if a == clock:  # ((epoch ± b) + origin) + t
                return f("add", f("add", f(op, epoch, b), origin), t)
            return f(op, f(op, f(op, a, epoch), origin), t)  # ((a ± epoch) ± origin) ± t

        def local(node: int, args: list[int]) -> int | None:
            written = graph.nodes[node]
            op = written.op
            if op in ("less", "less_equal") and args.count(clock) == 1:  # a < b is a − b < 0
                return f(op, summed("subtract", *args), graph.constant(0))
            match op, [arg == clock for arg in args]:
                case "t", _:
                    return clock
                case "u", _ if is_ramped[written.positions].any():
                    slope = graph.variable(
                        "u", self.input_count + int(written.value), written.shape
                    )
                    return f("add", node, f("multiply", slope, t))
                case "add" | "subtract", [True, False] | [False, True]:
                    return summed(op, *args)
            return None

        return graph.rewrite(roots, local)

    def _with_modes(self, graph: Graph, roots: list[int]) -> _WithModes:
        """Makes each switch that varies along a step follow a mode in u."""
        varying = set(depending(graph, roots, {"t", "y"}))
        # These three go by the surface as it was written.
        modes: dict[int, int] = {}
        surfaces: dict[int, int] = {}
        jumps: set[int] = set()

        def follow_mode(node: int, args: list[int]) -> int | None:
            op = graph.nodes[node].op
            if op not in SWITCHES or node not in varying:
                return None
            written = surface(graph, node)
            if written not in modes:
                place = self.modes.start + sum(graph.nodes[other].size for other in modes)
                modes[written] = graph.variable("u", place, graph.shape(written))
                surfaces[written] = surface(graph, node, args)
            if op in JUMPS:
                jumps.add(written)
            return _by_mode(graph, op, args, modes[written])

        rate = graph.rewrite(roots, follow_mode)
        is_jump = [written in jumps for written in modes]
        return _WithModes(rate, list(modes), list(surfaces.values()), is_jump)

    def u_of_steps(
        self, levels: Array, slopes: Array, epoch: float, origins: Array, modes: Array
    ) -> Array:
        """Returns a row of u for each of several steps, which begin at these origins."""
        u = np.empty((len(origins), self.modes.start + len(modes)))
        u[:, : self.input_count] = levels
        u[:, self.input_count : self._epoch] = slopes
        u[:, self._epoch] = epoch
        u[:, self.origin] = origins
        u[:, self.modes] = modes
        return u

    def with_origin(self, u: Array, origin: float) -> Array:
        """Returns the u that describes the same inputs and modes from another origin."""
        slopes = u[self.input_count : self._epoch]
        moved = u.copy()
        moved[: self.input_count] += slopes * (origin - u[self.origin])
        moved[self.origin] = origin
        return moved

    def modes_at(self, at: Point) -> Array:
        """Returns the side of each surface that the model as written is on, at each point."""
        return np.asarray(np.nan_to_num(np.sign(self._written_surfaces.values(*at))))

    def within_domain(self, at: Point, is_undefined: Mask, negligible: Array) -> Point:
        """Replaces the points at which the rate has no value by ones at which it should have.

        A branch need not exist past its switch, and a root need not exist for a state that is
        below zero by less than the tolerance.
        """
        t, y, u, p = at
        y = np.where(is_undefined[:, None] & (y < 0) & (y > -negligible), 0.0, y)
        u = u.copy()
        u[is_undefined, self.modes] = self.modes_at((t, y, u, p))[is_undefined]
        return t, y, u, p


def _entries_among(graph: Graph, nodes: list[int], vector: str) -> Indices:
    """Returns the places of the vector's entries that those nodes have."""
    leaves = [graph.nodes[node] for node in nodes if graph.nodes[node].op == vector]
    places = [leaf.positions.ravel() for leaf in leaves]
    return np.unique(np.concatenate([np.empty(0, np.intp), *places]))


def _by_mode(graph: Graph, op: str, args: list[int], mode: int) -> int:
    """Builds the branch of a switch that the mode selects, continued smoothly past the surface."""
    f = graph.apply
    zero = graph.constant(0)
    a = args[0]
    b = args[-1]
    match op:
        case "sign":
            return mode
        case "abs":
            return f("multiply", mode, a)
        case "maximum" | "minimum":  # a tie is shared evenly, as a central difference has it
            if_above = a if op == "maximum" else b
            if_below = b if op == "maximum" else a
            tie = f("multiply", graph.constant(0.5), f("add", a, b))
            otherwise = f("where", f("less", mode, zero), if_below, tie)
            return f("where", f("less", zero, mode), if_above, otherwise)
        case "floor":  # the mode is 1 where it is even, −1 where it is odd, and 0 on a jump
            value = Term(graph, a)
            side = Term(graph, mode)
            even = 2 * call("floor", (value + 0.5) / 2)
            odd = 2 * call("floor", (value - 0.5) / 2) + 1
            nearest = call("floor", value + 0.5)
            unless_even = call("where", call("less", side, 0), odd, nearest)
            return call("where", call("less", 0, side), even, unless_even).node
        case "atan2":  # the angle goes on past ±π
            angle = f(op, a, b)
            points_left = f("less", b, zero)
            has_flipped = f("less", f("multiply", mode, angle), zero)
            has_wrapped = f("logical_and", points_left, has_flipped)
            turn = f("multiply", graph.constant(math.tau), mode)
            return f("add", angle, f("where", has_wrapped, turn, zero))
    return f(op, mode, zero)  # a < b has become mode < 0


def equations_of(problem: Problem) -> StepEquations:
    """Returns the problem's equations. Those of the last few models are kept, with their code."""
    by_experiment = [experiment.slopes.any(axis=0) for experiment in problem.experiments]
    is_ramped = np.any(by_experiment, axis=0)
    many_experiments = len(problem.experiments) >= _MANY_EXPERIMENTS
    return _cached_equations(problem.model, tuple(is_ramped.tolist()), many_experiments)


@lru_cache(maxsize=4)
def _cached_equations(*arguments: Any) -> StepEquations:
    return StepEquations(*arguments)
