"""The model as the reference integrates it: smooth on each step, and in the step's own time.

The time is epoch + origin + t, so that t − c stays exact near a narrow pulse or in Unix time. Each
switch follows a mode, which is the sign that its surface had, and not the surface itself. So the
rate is smooth across a step, and the crossing is found afterwards. What holds for a step is in u:

    u = [the inputs at the origin, their slopes, the epoch, the origin, the modes]
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.features import JUMPS, SWITCHES, Features, depending, surface
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.model.problem import Problem
from odearena.reference.linearised import Linearised, Point
from odearena.reference.removable import without_cancellation

AT_READINGS = "t, y, u, p, readings, weights"


class Equations:
    """Only `rate`, the surfaces and the features take u as above; the rest take the inputs."""

    def __init__(self, model: Model, ramped: tuple[bool, ...]) -> None:
        self.model, self.states, self._inputs = model, len(model.states), len(ramped)
        graph = Graph(model.nodes)
        self.initial = Linearised(model, model.initial_nodes, graph=graph)
        self.events = Linearised(model, model.jump_nodes, graph=graph) if model.jump_nodes else None
        self.outputs = Linearised(model, model.output_nodes, graph=graph)
        own = model.term_nodes[: len(model.columns)] if model.fits_sigma else model.residual_nodes
        self.residuals = self.terms = Linearised(model, own, AT_READINGS, graph)
        if model.fits_sigma:  # then the logs of the sigmas follow the residuals
            self.terms = Linearised(model, model.term_nodes, AT_READINGS, graph)

        self.origin = 2 * self._inputs + 1
        self.modes = slice(self.origin + 1, None)
        graph = Graph(model.nodes)
        roots = Linearised(model, model.rate_nodes, graph=graph).roots
        roots = self._in_local_time(graph, without_cancellation(graph, roots), np.array(ramped))
        roots, natural, frozen, jumps = self._with_modes(graph, roots)
        graph.variable("u", 0, (self.origin + 1 + sum(graph.nodes[g].size for g in frozen),))
        self.rate = Linearised(model, roots, graph=graph)
        self.surfaces = Linearised(model, frozen, graph=graph)
        self._natural = Linearised(model, natural, graph=graph)
        self.is_jump = np.repeat(np.array(jumps, bool), [graph.nodes[g].size for g in frozen])
        self.switches_move = bool(
            graph.depends_on(np.compress(jumps, natural).tolist()) & {"y", "p"}
        )
        varying = depending(graph, [*roots, *frozen], {"t", "y"})
        self.features = Features(graph, varying, "t, y, u, p")
        self.poles = Linearised(model, self.features.nodes["pole"], graph=graph)
        self.poles_move = bool(graph.depends_on(self.poles.roots) & {"y", "p"})

    def sigmas(self, at: Point) -> Array:
        """Of each reading, as far as it is not in the weights."""
        spreads = self.model.spreads(at[4])
        if not self.model.fits_sigma:
            return spreads
        return np.asarray(spreads * np.exp(self.terms.values(*at)[:, self.residuals.size :]))

    def _in_local_time(self, graph: Graph, roots: list[int], ramped: Array) -> list[int]:
        f, t = graph.apply, graph.variable("t")
        epoch, origin = (graph.variable("u", self.origin + k) for k in (-1, 0))
        clock = f("add", epoch, f("add", origin, t))

        def local(node: int, args: list[int]) -> int | None:
            each = graph.nodes[node]
            match each.op, [arg == clock for arg in args]:
                case "t", _:
                    return clock
                case "u", _ if ramped[each.positions].any():
                    slope = graph.variable("u", self._inputs + int(each.value), each.shape)
                    return f("add", node, f("multiply", slope, t))
                case "add" | "subtract", [True, False]:
                    return f("add", f("add", f(each.op, epoch, args[1]), origin), t)
                case "add" | "subtract", [False, True]:
                    return f(each.op, f(each.op, f(each.op, args[0], epoch), origin), t)
            return None

        return graph.rewrite(roots, local)

    def _with_modes(
        self, graph: Graph, roots: list[int]
    ) -> tuple[list[int], list[int], list[int], list[bool]]:
        """The rate; each surface as written, and with the modes; and whether the rate may jump."""
        varying = set(depending(graph, roots, {"t", "y"}))
        modes: dict[int, int] = {}  # by the surface as written
        frozen: dict[int, int] = {}
        jumps: set[int] = set()

        def freeze(node: int, args: list[int]) -> int | None:
            op = graph.nodes[node].op
            if op not in SWITCHES or node not in varying:
                return None
            if (g := surface(graph, node)) not in modes:
                start = self.origin + 1 + sum(graph.nodes[other].size for other in modes)
                modes[g] = graph.variable("u", start, graph.shape(g))
                frozen[g] = surface(graph, node, args)
            if op in JUMPS:
                jumps.add(g)
            return _by_mode(graph, op, args, modes[g])

        rate = graph.rewrite(roots, freeze)
        return rate, list(modes), list(frozen.values()), [g in jumps for g in modes]

    def context(
        self, levels: Array, slopes: Array, epoch: float, origin: Array, modes: Array
    ) -> Array:
        """u for each of several steps."""
        u = np.empty((len(origin), self.origin + 1 + len(modes)))
        u[:, : self._inputs], u[:, self._inputs : self.origin - 1] = levels, slopes
        u[:, self.origin - 1], u[:, self.origin], u[:, self.modes] = epoch, origin, modes
        return u

    def moved(self, u: Array, origin: float) -> Array:
        """The same u, from another origin."""
        other, inputs = u.copy(), self._inputs
        other[:inputs] += u[inputs : 2 * inputs] * (origin - u[self.origin])
        other[self.origin] = origin
        return other

    def sides(self, at: Point) -> Array:
        """The modes that the model as written has there."""
        return np.asarray(np.nan_to_num(np.sign(self._natural.values(*at))))

    def defined(self, at: Point, undefined: Any, negligible: Array) -> Point:
        """Points at which the rate has a value, in place of those at which it has none.

        A branch need not exist past its switch, and a root need not exist for a state that is
        below zero by less than the tolerance.
        """
        t, y, u, p = at
        y = np.where(undefined[:, None] & (y < 0) & (y > -negligible), 0.0, y)
        u = u.copy()
        u[undefined, self.modes] = self.sides((t, y, u, p))[undefined]
        return t, y, u, p


def _by_mode(graph: Graph, op: str, args: list[int], mode: int) -> int:
    f, zero, (a, b) = graph.apply, graph.constant(0), (args[0], args[-1])
    match op:
        case "sign":
            return mode
        case "abs":
            return f("multiply", mode, a)
        case "maximum" | "minimum":  # a tie is shared evenly, as a central difference has it
            above, below = (a, b) if op == "maximum" else (b, a)
            tie = f("multiply", graph.constant(0.5), f("add", a, b))
            otherwise = f("where", f("less", mode, zero), below, tie)
            return f("where", f("less", zero, mode), above, otherwise)
        case "atan2":  # it goes on past ±π
            angle = f(op, a, b)
            past = f("logical_and", f("less", b, zero), f("less", f("multiply", mode, angle), zero))
            turn = f("multiply", graph.constant(math.tau), mode)
            return f("add", angle, f("where", past, turn, zero))
    return f(op, mode, zero)


def equations_of(problem: Problem) -> Equations:
    ramped = np.any([each.slopes.any(axis=0) for each in problem.experiments], axis=0)
    return _equations(problem.model, tuple(ramped.tolist()))


_equations = lru_cache(maxsize=4)(Equations)
