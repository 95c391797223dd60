"""Restarts a library that can only solve an initial value problem with parameters.

The state at a restart and the inputs become further parameters. If A is a stretch's sensitivity to
p and B that to its first state, the whole solve's is A + B s, where s is that at the restart.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from odearena.errors import SolverError
from odearena.frameworks.restarts import Solve, Stretch, only_equations
from odearena.model.arrays import Array
from odearena.model.graph import Graph
from odearena.model.problem import Model, Parameter

PrepareAfresh = Callable[[Model, bool], Callable[[Array, Array], tuple[Array, Any]]]


def chained(prepare: PrepareAfresh, model: Model, sensitivities: bool) -> Solve:
    count, n = len(model.parameters), len(model.states)
    rate = model.in_numpy(model.rate_nodes, "t, y, u, p")
    restarts = "y" in Graph(model.nodes).depends_on(model.initial_nodes)
    solve = prepare(_with_start_as_parameters(model) if restarts else model, sensitivities)
    solved = b""  # the latest p that had a solution, which need not be checked again

    def check(times: Array, y: Array, u: Array, p: Array) -> None:
        if not math.isfinite(rate(times[0], y, u, p).sum()):  # a first step of NaN never ends
            raise SolverError("the rate is not finite")

    def once(stretches: list[Stretch], y: Array, s: Any, p: Array) -> tuple[Array, Any]:
        nonlocal solved
        ((times, u),) = stretches
        if (key := p.tobytes()) != solved:
            check(times, y, u, p)
            solved = key
        return solve(times, p)

    def in_turn(stretches: list[Stretch], y: Array, s: Any, p: Array) -> tuple[Array, Any]:
        nonlocal solved
        key = p.tobytes() + y.tobytes() + stretches[0][0][:1].tobytes()
        ys, ss, is_new = [y], [s], key != solved
        for times, u in stretches:
            if is_new:
                check(times, ys[-1], u, p)
            found, by = solve(times, np.concatenate([p, ys[-1], u]))
            if len(times) == 2:  # as after each row of a stepped input, where this is quicker
                ys.append(found[1])
                if sensitivities:
                    ss.append(by[1, :, :count] + by[1, :, count : count + n].dot(ss[-1]))
            else:
                ys.extend(found[1:])
                if sensitivities:
                    ss.extend(by[1:, :, :count] + by[1:, :, count : count + n] @ ss[-1])
        solved = key
        return np.array(ys), np.array(ss) if sensitivities else None

    return in_turn if restarts else once


def _with_start_as_parameters(model: Model) -> Model:
    """Its parameters are p, the initial state and u, and it has no inputs."""
    old, graph, count, n = Graph(model.nodes), Graph(), len(model.parameters), len(model.states)
    further = [Parameter(f"further{k}", 1.0) for k in range(n + old.length("u"))]
    graph.variable("y", 0, (n,))
    graph.variable("p", 0, (count + len(further),))

    def leaf(node: int) -> int | None:
        op, _, start, shape, _ = old.nodes[node]
        return graph.variable("p", count + n + int(start), shape) if op == "u" else None

    initial = [graph.variable("p", count + k) for k in range(n)]
    made = only_equations(model, graph, initial, graph.copied(old, model.rate_nodes, leaf))
    return replace(made, parameters=(*model.parameters, *further))
