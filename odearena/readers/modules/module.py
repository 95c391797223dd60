"""A user's module as a function on traced values, checked against the module itself."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from odearena.errors import one_line
from odearena.model.arrays import Array, norm
from odearena.model.codegen import generate
from odearena.model.derivative import pull_back
from odearena.model.graph import Graph, Shape
from odearena.model.problem import Parameter
from odearena.model.xp import Traced, node_of
from odearena.readers.expression import ExpressionError, entry_names
from odearena.readers.modules.of_equinox import EquinoxModule
from odearena.readers.modules.of_torch import Call, TorchModule
from odearena.readers.modules.operations import UntraceableError
from odearena.readers.section import Section

_AGREEMENT = 2000  # times the module's own rounding
_LOWEST_INPUTS = (0.2, -1.2)  # at the two points of the check; a root needs the first


class UsersModule:
    """Its weights are the entries of p from `first` on."""

    def __init__(self, section: Section, name: str, graph: Graph, first: int) -> None:
        self._name, self._graph, self._first = name, graph, first
        self._module = _adapted(section, name)
        self._shapes = {key: each.shape for key, each in self._module.weights.items()}
        self.parameters = [
            Parameter(entry, guess)
            for key, values in self._module.weights.items()
            for entry, guess in zip(
                entry_names(f"{name}.{key}", values.shape), values.ravel().tolist(), strict=True
            )
        ]
        if bad := [each.name for each in self.parameters if not math.isfinite(each.guess)]:
            raise section.error(name, f"its weight {bad[0]} is not finite")
        weights = _variables(graph, "p", [*self._shapes.values()], first)
        self.nodes = {f"{name}.{key}": x.node for key, x in zip(self._shapes, weights, strict=True)}

    def fitted(self, values: Mapping[str, float]) -> Any:
        return self._module.with_weights(self._weights([values[e.name] for e in self.parameters]))

    def saved(self, values: Mapping[str, float]) -> tuple[str, bytes]:
        weights = self._weights([values[each.name] for each in self.parameters])
        return self._module.suffix, self._module.saved(weights)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Arrays and traced values are the module's inputs, and the rest is passed as it is."""
        graph, given = self._graph, dict(enumerate(args)) | kwargs
        nodes = {
            key: node_of(graph, value)
            for key, value in given.items()
            if isinstance(value, Traced | np.ndarray | list)
        }
        is_several = False

        def call(module: Any, arrays: Sequence[Any]) -> Sequence[Any]:
            nonlocal is_several
            own = given | dict(zip(nodes, arrays, strict=True))
            found = module(*(own[k] for k in range(len(args))), **{key: own[key] for key in kwargs})
            return found if (is_several := isinstance(found, tuple | list)) else [found]

        shapes = [graph.shape(node) for node in nodes.values()]
        try:
            alone, roots = self._traced(call, shapes)
        except UntraceableError as error:
            raise ExpressionError(f"the module {self._name!r} {error}") from None
        except Exception as error:  # whatever the user's module raises
            on = ", ".join(map(str, shapes))
            cause = f"the module {self._name!r} cannot be traced on inputs of the shapes {on}"
            raise ExpressionError(f"{cause}: {one_line(error)}") from None
        inputs = graph.concatenate(nodes.values())

        def leaf(node: int) -> int | None:
            each = alone.nodes[node]
            if each.op == "p":
                return graph.variable("p", self._first + int(each.value), each.shape)
            return graph.take(inputs, each.positions) if each.op == "y" else None

        results = [Traced(graph, root) for root in graph.copied(alone, roots, leaf)]
        return tuple(results) if is_several else results[0]

    def _traced(self, call: Call, shapes: list[Shape]) -> tuple[Graph, list[int]]:
        """In a graph of its own, where its inputs are y and its weights are p."""
        if not shapes:
            raise UntraceableError("is given no array; call it on a state, as in net(y)")
        graph = Graph()
        weights = dict(
            zip(self._shapes, _variables(graph, "p", [*self._shapes.values()]), strict=True)
        )
        results = self._module.traced(call, _variables(graph, "y", shapes), weights)
        roots = [node_of(graph, each) for each in results]
        self._check(call, graph, graph.concatenate(roots), shapes)
        return graph, roots

    def _check(self, call: Call, graph: Graph, root: int, shapes: list[Shape]) -> None:
        """Off the guess, since a last layer of zeros would hide all before it."""
        rng, guess = np.random.default_rng(0), np.array([each.guess for each in self.parameters])
        seed = rng.normal(size=graph.nodes[root].size)
        blocks = pull_back(graph, root, graph.array(seed))
        function = generate(graph, [root, *blocks.values()], "y, p", "numpy")
        count = sum(map(math.prod, shapes))
        offsets = {"y": 0, "p": count}
        places = [offsets[graph.nodes[k].op] + graph.nodes[k].positions.ravel() for k in blocks]
        for lowest in _LOWEST_INPUTS:
            drawn = rng.uniform(lowest, 1.2, count), guess + rng.normal(0, 0.05, len(guess))
            y, p = (each.astype(np.float32).astype(float) for each in drawn)
            right = self._module.pulled_back(call, _cut(y, shapes), self._weights(p), seed)
            values, shares = np.split(function(y, p), [len(seed)])
            slopes = np.bincount(np.concatenate([[], *places]).astype(int), shares, count + len(p))
            for what, found, wanted in zip(
                ("values", "gradient"), (values, slopes), right, strict=True
            ):
                is_finite = np.isfinite(wanted) & np.isfinite(right[0]).all()
                error = norm((found - wanted)[is_finite]) / (norm(wanted[is_finite]) or 1)
                if not error <= max(_AGREEMENT * self._module.rounding, 1e-8):
                    cause = ", as with a detached value or a custom gradient" * (what == "gradient")
                    raise UntraceableError(
                        f"and its trace differ in their {what}, by {error:.0e}{cause}"
                    )

    def _weights(self, flat: Any) -> dict[str, Array]:
        return dict(
            zip(self._shapes, _cut(np.asarray(flat), [*self._shapes.values()]), strict=True)
        )


def _adapted(section: Section, name: str) -> TorchModule | EquinoxModule:
    """Whoever made a module has imported its framework."""
    given, torch, equinox = section.entries[name], *map(sys.modules.get, ("torch", "equinox"))
    try:
        if torch and isinstance(given, torch.nn.Module):
            return TorchModule(given)
        if equinox and isinstance(given, equinox.Module):
            return EquinoxModule(given)
    except (RuntimeError, TypeError, ValueError) as error:  # as of weights that are not yet made
        raise section.error(name, f"its weights cannot be read: {one_line(error)}") from None
    wanted = "a torch.nn.Module or an equinox.Module, in a problem in Python"
    raise section.error(name, f"should be {wanted}, not {given!r:.60}")


def _variables(graph: Graph, vector: str, shapes: list[Shape], first: int = 0) -> list[Traced]:
    starts = np.cumsum([first, *map(math.prod, shapes)]).tolist()
    return [Traced(graph, graph.variable(vector, *at)) for at in zip(starts, shapes, strict=False)]


def _cut(flat: Array, shapes: list[Shape]) -> list[Array]:
    parts = np.split(flat, np.cumsum([*map(math.prod, shapes)], dtype=int))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
