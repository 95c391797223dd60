"""The forward sensitivity equations: y' = f and S' = f_y S + f_p, for S = ∂y/∂p.

They are solved as one system z = [y, S[:, 0], S[:, 1], …], so that S is under error control too.
"""

from typing import Any

import numpy as np
from scipy import sparse

from odearena.errors import NoReferenceError
from odearena.model.arrays import Array
from odearena.model.codegen import generate
from odearena.model.experiment import Segment
from odearena.model.graph import Graph
from odearena.model.problem import Model
from odearena.reference.linearised import Linearised

_DENSE_UP_TO = 150  # unknowns; beyond that a sparse factorisation is faster


class SensitivitySystem:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.states = len(model.states)
        graph = Graph(model.nodes)
        self.depends_on_time = "t" in graph.depends_on(model.rate_nodes)
        self._initial = Linearised(model, model.initial_nodes, "t, u, p")
        self._rate = Linearised(model, model.rate_nodes, "t, y, u, p")
        self._jump = Linearised(model, model.jump_nodes, "t, y, u, p") if model.jump_nodes else None

        # Each g whose sign switches the rate. Its zero may move with p, or lie along a ramp.
        surfaces = []
        for node in graph.needed(model.rate_nodes):
            op, args, *_ = graph.nodes[node]
            if op in ("less", "less_equal", "sign") and graph.depends_on([node]) - {"t"}:
                surfaces += graph.entries(
                    args[0] if op == "sign" else graph.apply("subtract", *args)
                )
        surfaces = list(dict.fromkeys(surfaces))
        self.has_switches = bool(surfaces)
        self.switches_move = bool(graph.depends_on(surfaces) & {"y", "p"})
        self._surface_values = generate(graph, surfaces, "t, y, u, p", "numpy")
        self._surfaces = Linearised(model, surfaces, "t, y, u, p", graph=graph)

    def split(self, z: Array) -> tuple[Array, Array]:
        """y and S, also for rows of z."""
        columns = z[..., self.states :].reshape(*z.shape[:-1], -1, self.states)
        return z[..., : self.states], columns.swapaxes(-1, -2)

    def initial(self, t: float, u: Array, p: Array) -> Array:
        y, slopes = self._initial(t, u, p)
        return _join(y, self._initial.by_parameter(slopes))

    def rate(self, t: float, z: Array, segment: Segment, p: Array) -> Array:
        y, sensitivity = self.split(z)
        f, slopes = self._rate(t, y, _inputs(t, segment), p)
        return _join(f, self._rate.total(slopes, sensitivity))

    def after_events(self, z: Array, segment: Segment, p: Array) -> Array:
        """At the segment's start. The times are known, so S follows by the chain rule alone."""
        if self._jump is None:
            return z
        y, sensitivity = self.split(z)
        after, slopes = self._jump(segment.times[0], y, segment.level, p)
        return _join(after, self._jump.total(slopes, sensitivity))

    def newton_matrix(self, t: float, z: Array, segment: Segment, p: Array) -> Any:
        """f_y down the diagonal, and by differences how the sensitivities' rate moves with y.

        That part only speeds Newton's iteration up, and a large system does without it.
        """
        n = self.states
        _, slopes = self._rate(t, z[:n], _inputs(t, segment), p)
        block = np.nan_to_num(self._rate.by_state(slopes), posinf=0, neginf=0)
        if len(z) > _DENSE_UP_TO:
            return sparse.block_diag([block] * (len(p) + 1), format="csc")
        matrix, here = np.kron(np.eye(len(p) + 1), block), self.rate(t, z, segment, p)
        for k in range(0 if self.has_switches else n):
            step = 1e-6 * (abs(z[k]) or 1e-6 * np.abs(z[:n]).max() or 1.0)
            moved = self.rate(t, z + step * (np.arange(len(z)) == k), segment, p)
            matrix[n:, k] = np.nan_to_num((moved - here)[n:] / step, posinf=0, neginf=0)
        return matrix

    def sides(self, t: float, z: Array, segment: Segment, p: Array) -> Array:
        """On which side of each switching surface the state is."""
        values = self._surface_values(t, z[: self.states], _inputs(t, segment), p)
        return np.asarray(np.nan_to_num(np.sign(values)))

    def cross(
        self, before: tuple[float, Array], after: tuple[float, Array], segment: Segment, p: Array
    ) -> Array:
        """z past a switch. The switching time τ moves with p, so S gains (f⁻ − f⁺) ∂τ/∂p."""
        f_before, f_after = (
            self.rate(*side, segment, p)[: self.states] for side in (before, after)
        )
        t, z = after
        if np.allclose(f_before, f_after, rtol=1e-9, atol=1e-12 * np.abs(f_before).max()):
            return z
        y, sensitivity = self.split(z)
        changed = self.sides(*before, segment, p) != self.sides(*after, segment, p)
        slopes = self._surfaces(t, y, _inputs(t, segment), p)[1][changed][0]
        approach, departure = (
            self._surfaces.along_time(slopes, f, segment.slope) for f in (f_before, f_after)
        )
        if approach * departure < 0:
            raise NoReferenceError(
                "it sticks on a switch (a sign or a where) with the rate pointing back from both "
                "sides; smooth the switch, with tanh say"
            )
        shift = self._surfaces.total(slopes[None], sensitivity)[0]
        if approach == 0 or not shift.any():
            return z
        return _join(y, sensitivity + np.outer(f_after - f_before, shift / approach))


def _inputs(t: float, segment: Segment) -> Array:
    if not len(segment.level):
        return segment.level
    inputs: Array = segment.level + segment.slope * (t - segment.times[0])
    return inputs


def _join(y: Array, sensitivity: Array) -> Array:
    return np.concatenate([y, sensitivity.T.ravel()])
