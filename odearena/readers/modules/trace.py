"""One way to call a user's module, traced and checked against the module itself."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from odearena.model.arrays import Array, norm
from odearena.model.codegen import Framework, Function, generate
from odearena.model.derivative import pull_back
from odearena.model.graph import Graph, Node, Shape
from odearena.model.xp import Traced, is_mask, node_of
from odearena.readers.bounded_graph import BoundedGraph
from odearena.readers.modules.arguments import Arguments, called_with, is_number, snapshot
from odearena.readers.modules.weights import Adapter
from odearena.readers.tracing.errors import UntraceableError

_AGREEMENT = 2000  # times the module's own rounding
_LOWEST_INPUTS = (0.2, -1.2)  # at the two points of the check; a root needs the first


class ModuleTrace:
    """A graph whose y are the module's inputs, one after the other, and whose p are its weights.

    Attributes:
        shapes: Those of the inputs.
        others: The further arguments, which the module was given as they are.
        numbers: The inputs that stand for Python numbers.
        roots: The results, and then the inputs that the module changes in place.
        dtypes: For each root, bool or float.
    """

    def __init__(
        self,
        name: str,
        module: Adapter,
        shapes: dict[int | str, Shape],
        others: Arguments,
        numbers: Collection[int | str] = (),
    ) -> None:
        if not shapes:
            raise UntraceableError("is given no array; call it on a state, as in net(y)")
        self._module = module
        self.shapes = shapes
        self.others = others
        self.numbers = numbers
        self._snapshots = {key: snapshot(value) for key, value in others.items()}
        self._changed = list(shapes)  # until it is known which are
        self._is_several = False
        self._functions: dict[Framework, Function] = {}

        self.graph = BoundedGraph(name)
        weights = _variables(self.graph, "p", [x.shape for x in module.weights.values()])
        inputs = _variables(self.graph, "y", [*shapes.values()])
        values = module.traced(self._call, inputs, dict(zip(module.weights, weights, strict=True)))
        results = values[: -len(shapes)]
        self._changed = []
        for key, before, after in zip(shapes, inputs, values[-len(shapes) :], strict=True):
            if node_of(self.graph, after) != before.node:
                self._changed.append(key)
                results.append(after)
        self.roots = [node_of(self.graph, result) for result in results]
        self.dtypes: list[type] = [bool if is_mask(result) else float for result in results]

    def _call(self, module: Any, arrays: Sequence[Any]) -> Sequence[Any]:
        """The results, and then the changed inputs as the module leaves them."""
        inputs = {key: x + 0 for key, x in zip(self.shapes, arrays, strict=True)}
        for key in self.numbers:
            inputs[key] = self._module.as_number(inputs[key])
        result = called_with(module, self.others | inputs)
        self._is_several = isinstance(result, tuple | list)
        results = list(result) if self._is_several else [result]
        return [*results, *(inputs[key] for key in self._changed)]

    def differences(self, given: Arguments, *, takes_numbers: bool = False) -> list[int | str]:
        """The arguments for which this trace will not do.

        With `takes_numbers`, a Python number will do for any input that has no axes.
        """
        keys = list(given.keys() ^ (self.shapes.keys() | self.others.keys()))
        for key, value in given.items():
            if key in self.others:
                fits = snapshot(value) == self._snapshots[key]
            elif isinstance(value, Traced | np.ndarray | np.generic):
                fits = value.shape == self.shapes.get(key, value.shape)
            else:
                is_welcome = key in self.numbers or (takes_numbers and self.shapes.get(key) == ())
                fits = key not in self.shapes or (is_welcome and is_number(value))
            if not fits:
                keys.append(key)
        return keys

    def delivered(self, given: Arguments, values: list[Any]) -> Any:
        """What the call gives for these values of the roots, after it has changed its inputs."""
        count = len(values) - len(self._changed)
        for key, value in zip(self._changed, values[count:], strict=True):
            if type(given[key]) is type(value) and value.shape:
                given[key][...] = value
        return tuple(values[:count]) if self._is_several else values[0]

    def copier(self, graph: Graph, in_p: Callable[[Any], int]) -> Callable[[Arguments], list[int]]:
        """Makes the function that gives the roots in another graph, for the arguments of a call.

        What depends on the weights alone is copied once for all calls.

        Args:
            graph: The other graph.
            in_p: Gives its node for the module's weights at some positions.
        """
        nodes = self.graph.nodes

        def weight(node: int) -> int | None:
            return in_p(nodes[node].positions) if nodes[node].op == "p" else None

        fixed = self._fixed_nodes
        copies = dict(zip(fixed, graph.copied(self.graph, fixed, weight), strict=True))
        # In this graph, each of those is a leaf.
        rest = Graph(Node("p") if k in copies else node for k, node in enumerate(nodes))
        known: dict[int, list[int]] = {}

        def copied(given: Arguments) -> list[int]:
            inputs = graph.concatenate(node_of(graph, given[key]) for key in self.shapes)

            def leaf(node: int) -> int:
                return copies[node] if node in copies else graph.take(inputs, nodes[node].positions)

            if inputs not in known:
                known[inputs] = graph.copied(rest, self.roots, leaf)
            return known[inputs]

        return copied

    @cached_property
    def _fixed_nodes(self) -> list[int]:
        graph = self.graph
        return [node for node in graph.needed(self.roots) if "y" not in graph.depends_on([node])]

    def function(self, framework: Framework) -> Function:
        """The function of y and p in that framework, which gives all roots as one vector."""
        if framework not in self._functions:
            graph = Graph(self.graph.nodes)
            root = graph.concatenate(self.roots)
            self._functions[framework] = generate(graph, [root], "y, p", framework)
        return self._functions[framework]

    def check(self, guess: Array) -> None:
        """Raises unless it has the module's values and gradient near these weights.

        It looks off the guess, since a last layer of zeros would hide all before it.
        """
        graph = Graph(self.graph.nodes)  # the derivatives do not count against the limits
        root = graph.concatenate(self.roots)
        shapes = [*self.shapes.values()]
        rng = np.random.default_rng(0)
        seed = rng.normal(size=graph.nodes[root].size)
        blocks = pull_back(graph, root, graph.array(seed))
        function = generate(graph, [root, *blocks.values()], "y, p", "numpy")
        count = sum(map(math.prod, shapes))
        offsets = {"y": 0, "p": count}
        places = [offsets[graph.nodes[k].op] + graph.nodes[k].positions.ravel() for k in blocks]
        for lowest in _LOWEST_INPUTS:
            drawn = rng.uniform(lowest, 1.2, count), guess + rng.normal(0, 0.05, len(guess))
            y, p = (vector.astype(np.float32).astype(float) for vector in drawn)
            weights = named_weights(self._module, p)
            right = self._module.pulled_back(self._call, cut(y, shapes), weights, seed)
            values, shares = np.split(function(y, p), [len(seed)])
            slopes = np.bincount(np.concatenate([[], *places]).astype(int), shares, count + len(p))
            is_defined = np.isfinite(right[0]).all()
            self._require_close("values", values, right[0], is_defined)
            self._require_close("gradient", slopes, right[1], is_defined)

    def _require_close(self, what: str, traced: Any, right: Array, is_defined: Any) -> None:
        is_finite = np.isfinite(right) & is_defined
        error = norm((traced - right)[is_finite]) / (norm(right[is_finite]) or 1)
        if not error <= max(_AGREEMENT * self._module.rounding, 1e-8):
            message = f"and its trace differ in their {what}, by {error:.0e}"
            if what == "gradient":
                message += ", as with a detached value or a custom gradient"
            raise UntraceableError(message)


def named_weights(module: Adapter, flat: Any) -> dict[str, Any]:
    """Cuts one value for each of the module's fitted entries into its arrays."""
    shapes = [array.shape for array in module.weights.values()]
    return dict(zip(module.weights, cut(np.asarray(flat), shapes), strict=True))


def cut(flat: Any, shapes: Sequence[Shape]) -> list[Any]:
    """Cuts a vector of any framework into arrays of those shapes."""
    ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    return [flat[ends[k] : ends[k + 1]].reshape(shape) for k, shape in enumerate(shapes)]


def _variables(graph: Graph, vector: str, shapes: list[Shape]) -> list[Traced]:
    starts = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    return [Traced(graph, graph.variable(vector, *at)) for at in zip(starts, shapes, strict=False)]
