"""A user's module as a function on traced values, checked against the module itself."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from odearena.base.errors import one_line
from odearena.model.arrays import Array, Indices, norm
from odearena.model.codegen import generate
from odearena.model.derivative import pull_back
from odearena.model.graph import Graph, Shape
from odearena.model.xp import Traced, converted, is_mask, node_of
from odearena.readers.bounded_graph import BoundedGraph, TooLargeError
from odearena.readers.expression import ExpressionError
from odearena.readers.modules.of_torch import Call
from odearena.readers.modules.weights import Weights
from odearena.readers.points import Point, evaluate
from odearena.readers.tracing.errors import UntraceableError

_AGREEMENT = 2000  # times the module's own rounding
_LOWEST_INPUTS = (0.2, -1.2)  # at the two points of the check; a root needs the first
_Arguments = dict[int | str, Any]  # by position, or by keyword


class _Trace(NamedTuple):
    """One way to call a module, traced into a graph whose y are its inputs and p its weights."""

    shapes: dict[int | str, Shape]  # of the inputs
    others: _Arguments
    graph: Graph
    roots: list[int]  # the results, and then the inputs that it changes in place
    dtypes: list[type]
    changed: list[int | str]
    is_several: bool

    def serves(self, given: _Arguments) -> bool:
        """Another kind of argument than these may have changed since, so it is traced afresh."""
        if given.keys() != self.shapes.keys() | self.others.keys():
            return False
        for key, value in self.others.items():
            is_simple = isinstance(value, int | float | str | np.number | None)
            if not is_simple or type(given[key]) is not type(value) or given[key] != value:
                return False
        return all(
            isinstance(given[key], Traced | np.ndarray | np.generic) and given[key].shape == shape
            for key, shape in self.shapes.items()
        )

    def delivered(self, given: _Arguments, values: list[Any]) -> Any:
        """What the call gives for these values of the roots, after it has changed its inputs."""
        count = len(values) - len(self.changed)
        for key, value in zip(self.changed, values[count:], strict=True):
            if type(given[key]) is type(value) and value.shape:
                given[key][...] = value
        return tuple(values[:count]) if self.is_several else values[0]


class UsersModule:
    """The weights of all modules are the entries of p from `first` on."""

    def __init__(self, name: str, weights: Weights, graph: Graph, first: int) -> None:
        self._name = name
        self._graph = graph
        self._module = weights.adapters[name]
        self._parameters = [weights.parameters[k] for k in weights.places[name].tolist()]
        self._places = first + weights.places[name]
        self._shapes = {key: each.shape for key, each in self._module.weights.items()}
        self._traces: list[_Trace] = []
        self.nodes = {
            f"{name}.{key}": self._in_p(places)
            for key, places in self._weights(self._places).items()
            if places.size
        }

    def fitted(self, values: Mapping[str, float], copies: dict[Any, Any]) -> Any:
        weights = self._weights([values[each.name] for each in self._parameters])
        return self._module.with_weights(weights, copies)

    @property
    def suffix(self) -> str:
        return self._module.suffix

    def saved(self, values: Mapping[str, float]) -> bytes:
        weights = self._weights([values[each.name] for each in self._parameters])
        return self._module.saved(weights)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Arrays and traced values are the module's inputs, and the rest is passed as it is."""
        graph = self._graph
        given = _arguments(args, kwargs)
        for key, value in given.items():
            if isinstance(value, list):
                given[key] = Traced(graph, node_of(graph, value))
        trace = self._trace_for(given)
        inputs = graph.concatenate(node_of(graph, given[key]) for key in trace.shapes)

        def leaf(node: int) -> int | None:
            each = trace.graph.nodes[node]
            if each.op == "p":
                return self._in_p(self._places[each.positions])
            return graph.take(inputs, each.positions) if each.op == "y" else None

        roots = graph.copied(trace.graph, trace.roots, leaf)
        pairs = zip(roots, trace.dtypes, strict=True)
        return trace.delivered(given, [converted(Traced(graph, k), dtype) for k, dtype in pairs])

    def at(self, point: Point, /, *args: Any, **kwargs: Any) -> Any:
        """Evaluates the module's checked trace on plain numbers, with that point's weights."""
        given = _arguments(args, kwargs)
        for key, value in given.items():
            if isinstance(value, list):
                given[key] = np.array(value)
        trace = self._trace_for(given)
        vectors = {
            "y": np.concatenate([np.ravel(given[key]) for key in trace.shapes], dtype=float),
            "p": point.vector("p", self._graph.length("p"))[self._places],
        }
        known: dict[int, Any] = {}
        evaluate(trace.graph, trace.roots, lambda name, _: vectors[name], known)
        pairs = zip(trace.roots, trace.dtypes, strict=True)
        return trace.delivered(
            given, [np.array(known[k], dtype, order="C")[()] for k, dtype in pairs]
        )

    def _in_p(self, places: Indices) -> int:
        low = int(places.min())
        stretch = self._graph.variable("p", low, (int(places.max()) - low + 1,))
        return self._graph.take(stretch, places - low)

    def _trace_for(self, given: _Arguments) -> _Trace:
        for trace in self._traces:
            if trace.serves(given):
                return trace
        shapes = {key: x.shape for key, x in given.items() if isinstance(x, Traced | np.ndarray)}
        others = {key: value for key, value in given.items() if key not in shapes}
        try:
            self._traces.append(self._traced(shapes, others))
        except UntraceableError as error:
            raise ExpressionError(f"the module {self._name!r} {error}") from None
        except TooLargeError as error:
            raise ExpressionError(f"in the module {self._name!r}, {error.cause}") from None
        except Exception as error:  # whatever the user's module raises
            on = ", ".join(map(str, shapes.values()))
            cause = f"the module {self._name!r} cannot be traced on inputs of the shapes {on}"
            raise ExpressionError(f"{cause}: {one_line(error)}") from None
        return self._traces[-1]

    def _traced(self, shapes: dict[int | str, Shape], others: _Arguments) -> _Trace:
        if not shapes:
            raise UntraceableError("is given no array; call it on a state, as in net(y)")
        reported = [*shapes]
        is_several = False

        def call(module: Any, arrays: Sequence[Any]) -> Sequence[Any]:
            """The results, and then the reported inputs as the module leaves them."""
            nonlocal is_several
            own = others | {key: x + 0 for key, x in zip(shapes, arrays, strict=True)}
            args = [own[k] for k in range(len(own)) if k in own]
            found = module(*args, **{key: x for key, x in own.items() if isinstance(key, str)})
            is_several = isinstance(found, tuple | list)
            return [*(found if is_several else [found]), *(own[key] for key in reported)]

        graph = BoundedGraph(self._name)
        weights = _variables(graph, "p", [*self._shapes.values()])
        inputs = _variables(graph, "y", [*shapes.values()])
        found = self._module.traced(call, inputs, dict(zip(self._shapes, weights, strict=True)))
        results = found[: -len(shapes)]
        reported.clear()
        for key, before, after in zip(shapes, inputs, found[-len(shapes) :], strict=True):
            if node_of(graph, after) != before.node:
                reported.append(key)
                results.append(after)
        roots = [node_of(graph, each) for each in results]
        checked = Graph(graph.nodes)  # the derivatives do not count against the limits
        self._check(call, checked, checked.concatenate(roots), [*shapes.values()])
        dtypes: list[type] = [bool if is_mask(each) else float for each in results]
        return _Trace(shapes, others, graph, roots, dtypes, reported, is_several)

    def _check(self, call: Call, graph: Graph, root: int, shapes: list[Shape]) -> None:
        """Off the guess, since a last layer of zeros would hide all before it."""
        rng = np.random.default_rng(0)
        guess = np.array([each.guess for each in self._parameters])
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

    def _weights(self, flat: Any) -> dict[str, Any]:
        return dict(
            zip(self._shapes, _cut(np.asarray(flat), [*self._shapes.values()]), strict=True)
        )


def _arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Arguments:
    return dict([*enumerate(args), *kwargs.items()])


def _variables(graph: Graph, vector: str, shapes: list[Shape]) -> list[Traced]:
    starts = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    return [Traced(graph, graph.variable(vector, *at)) for at in zip(starts, shapes, strict=False)]


def _cut(flat: Array, shapes: list[Shape]) -> list[Array]:
    parts = np.split(flat, np.cumsum([*map(math.prod, shapes)], dtype=int))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
