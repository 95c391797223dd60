"""A problem: named parameters, a model, and the experiments that share them."""

import hashlib
import importlib
import json
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from odearena.model import array_ops
from odearena.model.arrays import Array
from odearena.model.codegen import Framework, Function, generate, generate_for_lists
from odearena.model.experiment import Experiment
from odearena.model.graph import VARIABLES, Graph, Node
from odearena.model.simulation import Simulation

MOST_ANALYSED = 500  # parameters; identifiability and an optimum cost the cube of their number


@dataclass(frozen=True)
class Parameter:
    """A fitted parameter."""

    name: str
    guess: float
    truth: float | None = None
    lower: float = -math.inf
    upper: float = math.inf
    log: bool = False

    @property
    def size(self) -> float:
        """What counts as large for this parameter."""
        return abs(self.guess) or 1.0


class ModelFunctions(NamedTuple):
    """The model in one framework. t is time, y the state, u the inputs, p the parameters."""

    initial: Function  # (t, u, p) -> y
    rate: Function  # (t, y, u, p) -> dy/dt
    outputs: Function  # (t, y, u, p) -> (R, K), where t, y and u have R rows
    residuals: Function  # (t, y, u, p, readings, weights) -> (R, K); unweighted, 0 in a gap


@dataclass(frozen=True)
class Model:
    """The equations. A backend needs `functions` and the names; the graph is internal."""

    parameters: tuple[Parameter, ...]
    states: tuple[str, ...]
    columns: tuple[str, ...]  # the observed ones
    sigmas: tuple[float, ...]
    scored: tuple[str, ...]
    nodes: tuple[Node, ...]
    initial_nodes: tuple[int, ...]
    rate_nodes: tuple[int, ...]
    output_nodes: tuple[int, ...]
    residual_nodes: tuple[int, ...]
    scored_nodes: tuple[int, ...]
    energy_node: int | None

    def functions(self, framework: Framework, *, batched: bool = False) -> ModelFunctions:
        """If `batched`, any argument may have further leading axes, which broadcast against y's."""
        make = partial(generate, Graph(self.nodes), framework=framework)
        make = partial(make, leading=VARIABLES if batched else ())
        return ModelFunctions(
            initial=make(self.initial_nodes, "t, u, p"),
            rate=make(self.rate_nodes, "t, y, u, p"),
            outputs=make(self.output_nodes, "t, y, u, p", rows=True),
            residuals=make(self.residual_nodes, "t, y, u, p, readings, weights", rows=True),
        )

    def split_rate(
        self, framework: Framework, leading: Collection[str] = ()
    ) -> tuple[Function, Function]:
        """`split(p)`, and a rate that takes its result in place of p.

        That is a tuple of the arrays which the rate uses, so that no step has to cut them out of
        p or pad their gradients. Those of t, y, u and p that `leading` names have a leading axis,
        for the members of a batch. In NumPy, the rate may give a list, and may warn of a NaN.
        """
        graph = Graph(self.nodes)
        roots = self.rate_nodes
        needed = graph.needed([graph.concatenate(roots)] if graph.has_arrays(roots) else roots)
        parts = [node for node in needed if graph.nodes[node].op == "p"]
        if framework == "numpy" and not leading and not graph.has_arrays(roots):
            return np.ndarray.tolist, generate_for_lists(graph, roots, "t, y, u, p")
        if not any(map(graph.shape, parts)):  # single numbers are as fast, or faster, in one vector
            whole = generate(graph, roots, "t, y, u, p", framework, leading=leading)
            return lambda p: (p,), lambda t, y, u, parts: whole(t, y, u, *parts)
        xp = importlib.import_module("jax.numpy" if framework == "jax" else framework)
        cuts = [
            array_ops.take(xp, (len(self.parameters),), graph.nodes[k].positions) for k in parts
        ]
        rate = generate(graph, roots, "t, y, u, p", framework, leading=leading, parts=parts)
        return lambda p: tuple(cut(p) for cut in cuts), rate


@dataclass(frozen=True, eq=False)
class Problem:
    name: str
    description: str
    model: Model
    experiments: tuple[Experiment, ...]
    simulation: Simulation
    stiff: bool = False
    time_label: str = "t"
    notes: tuple[str, ...] = ()  # what the reader skipped or assumed

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.model.parameters

    @property
    def guess(self) -> Array:
        return np.array([parameter.guess for parameter in self.parameters])

    @property
    def truth(self) -> Array:
        """NaN where it is not known."""
        return np.array([parameter.truth for parameter in self.parameters], dtype=float)

    @property
    def sizes(self) -> Array:
        return np.array([parameter.size for parameter in self.parameters])

    @property
    def weights(self) -> Array:
        """Of all experiments' rows, one below the other."""
        return np.concatenate([experiment.weights for experiment in self.experiments])

    @property
    def reading_count(self) -> int:
        return int(np.count_nonzero(self.weights))

    @property
    def has_optimum(self) -> bool:
        """Whether a fit can be scored. A network's weights, say, have no right values."""
        return bool(self.model.scored) and len(self.parameters) <= MOST_ANALYSED

    def with_guess(self, p: Array) -> "Problem":
        moved = (
            replace(old, guess=float(new)) for old, new in zip(self.parameters, p, strict=True)
        )
        return replace(self, model=replace(self.model, parameters=tuple(moved)))

    def named(self, p: Array) -> dict[str, float]:
        return {each.name: float(value) for each, value in zip(self.parameters, p, strict=True)}

    def scored(self, p: Array) -> Array:
        """The quantities on which recovery is scored."""
        function = generate(Graph(self.model.nodes), self.model.scored_nodes, "p", "numpy")
        return np.asarray(function(p))

    def digest(self) -> str:
        """Changes with all that changes an answer, and not with the file's name or place."""
        # Spelt out, so that it stays the same when a later release adds a field.
        model, graph = self.model, Graph(self.model.nodes)
        energy = [] if model.energy_node is None else [model.energy_node]
        roots = [model.initial_nodes, model.rate_nodes, model.residual_nodes, model.scored_nodes]
        content = [
            [(p.name, p.guess, p.truth, p.lower, p.upper, p.log) for p in self.parameters],
            [model.states, model.columns, model.scored, self.stiff],
            [graph.fingerprints(nodes) for nodes in (*roots, energy)],
        ]
        digest = hashlib.sha256(json.dumps(content).encode())
        for e in self.experiments:
            for array in (
                e.times,
                e.rows,
                e.readings,
                e.weights,
                e.inputs,
                e.edges,
                e.levels,
                e.slopes,
            ):
                digest.update(repr(array.shape).encode() + array.astype("<f8").tobytes())
        return digest.hexdigest()
