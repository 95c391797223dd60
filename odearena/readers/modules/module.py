"""A user's module as a function on traced values, on plain numbers and on a framework's arrays."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from odearena.base.errors import one_line
from odearena.model.arrays import Array, Indices
from odearena.model.codegen import Framework, array_module
from odearena.model.graph import Graph, Shape
from odearena.model.xp import Traced, converted, node_of
from odearena.readers.bounded_graph import TooLargeError
from odearena.readers.expression import ExpressionError
from odearena.readers.modules.arguments import Arguments, arguments_of, is_number
from odearena.readers.modules.trace import ModuleTrace, cut, named_weights
from odearena.readers.modules.weights import Weights
from odearena.readers.points import Point, evaluate
from odearena.readers.tracing.errors import UntraceableError


class UsersModule:
    """The weights of all modules are the entries of p from `first` on."""

    def __init__(self, name: str, weights: Weights, graph: Graph, first: int) -> None:
        self._name = name
        self._graph = graph
        self._module = weights.adapters[name]
        self._parameters = [weights.parameters[k] for k in weights.places[name].tolist()]
        self._places = first + weights.places[name]
        self._traces: list[ModuleTrace] = []
        self._copiers: dict[ModuleTrace, Callable[[Arguments], list[int]]] = {}
        self._needs_values: set[frozenset[int | str]] = set()  # of the numbers in these places
        self.nodes = {
            f"{name}.{key}": self._in_p(places)
            for key, places in named_weights(self._module, self._places).items()
            if places.size
        }

    def fitted(self, values: Mapping[str, float], copies: dict[Any, Any]) -> Any:
        return self._module.with_weights(self._weights(values), copies)

    @property
    def suffix(self) -> str:
        return self._module.suffix

    def saved(self, values: Mapping[str, float]) -> bytes:
        return self._module.saved(self._weights(values))

    def _weights(self, values: Mapping[str, float]) -> dict[str, Array]:
        return named_weights(self._module, [values[x.name] for x in self._parameters])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Arrays and traced values are the module's inputs, and the rest is passed as it is."""
        graph = self._graph
        given = arguments_of(args, kwargs)
        for key, value in given.items():
            if isinstance(value, list):
                given[key] = Traced(graph, node_of(graph, value))
        trace = self._trace_for(given)
        if trace not in self._copiers:
            self._copiers[trace] = trace.copier(graph, lambda at: self._in_p(self._places[at]))
        pairs = zip(self._copiers[trace](given), trace.dtypes, strict=True)
        return trace.delivered(given, [converted(Traced(graph, k), dtype) for k, dtype in pairs])

    def at(self, point: Point, /, *args: Any, **kwargs: Any) -> Any:
        """Evaluates the module's checked trace on plain numbers, with that point's weights."""
        given = arguments_of(args, kwargs)
        for key, value in given.items():
            if isinstance(value, list):
                given[key] = np.array(value)
        trace = self._trace_for(given, takes_numbers=True)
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

    def traced_weights(self) -> Traced:
        """All its fitted entries as one vector, which `in_framework` takes."""
        node = self._in_p(self._places) if len(self._places) else self._graph.array([0.0])
        return Traced(self._graph, node)

    def in_framework(self, framework: Framework, weights: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Evaluates its checked trace on the arrays of JAX or torch, whichever it came from."""
        library = array_module(framework)
        array_type = library.ndarray if framework == "jax" else library.Tensor

        def as_array(value: Any) -> Any:
            if isinstance(value, list):
                return library.stack([as_array(entry) for entry in value])
            is_array = isinstance(value, array_type)
            return value if is_array else library.asarray(value, dtype=library.float64)

        given = arguments_of(args, kwargs)
        stand_ins = dict(given)
        for key, value in given.items():
            if isinstance(value, list | np.ndarray | array_type):
                given[key] = as_array(value)
                stand_ins[key] = np.zeros(given[key].shape)
        # The caller is being traced, which the frameworks keep apart from other threads.
        with ThreadPoolExecutor(1) as thread:
            trace = thread.submit(self._trace_for, stand_ins, takes_numbers=True).result()
        inputs = library.concatenate([1.0 * as_array(given[x]).reshape(-1) for x in trace.shapes])
        flat = trace.function(framework)(inputs, weights)
        values = cut(flat, [trace.graph.shape(root) for root in trace.roots])
        pairs = zip(values, trace.dtypes, strict=True)
        results = [x != 0 if dtype is bool else x + 0 for x, dtype in pairs]
        # JAX's arrays cannot be changed in place.
        return trace.delivered(given if framework == "torch" else dict.fromkeys(given), results)

    def _in_p(self, places: Indices) -> int:
        low = int(places.min())
        stretch = self._graph.variable("p", low, (int(places.max()) - low + 1,))
        return self._graph.take(stretch, places - low)

    def _trace_for(self, given: Arguments, *, takes_numbers: bool = False) -> ModuleTrace:
        for is_lenient in (False, True) if takes_numbers else (False,):
            for trace in self._traces:
                if not trace.differences(given, takes_numbers=is_lenient):
                    return trace
        shapes = {key: x.shape for key, x in given.items() if isinstance(x, Traced | np.ndarray)}
        try:
            self._traces.append(self._traced(given, shapes))
        except UntraceableError as error:
            raise ExpressionError(f"the module {self._name!r} {error}") from None
        except TooLargeError as error:
            raise ExpressionError(f"in the module {self._name!r}, {error.cause}") from None
        except Exception as error:  # whatever the user's module raises
            on = ", ".join(map(str, shapes.values()))
            cause = f"the module {self._name!r} cannot be traced on inputs of the shapes {on}"
            raise ExpressionError(f"{cause}: {one_line(error)}") from None
        return self._traces[-1]

    def _traced(self, given: Arguments, shapes: dict[int | str, Shape]) -> ModuleTrace:
        for earlier in self._traces:
            keys = frozenset(earlier.differences(given))
            are_numbers = all(is_number(x.get(k)) for k in keys for x in (given, earlier.others))
            if are_numbers and keys not in self._needs_values:
                if trace := self._for_any_numbers(earlier, keys):
                    return trace
                self._needs_values.add(keys)
        others = {key: value for key, value in given.items() if key not in shapes}
        trace = ModuleTrace(self._name, self._module, shapes, others)
        trace.check(self._guess())
        return trace

    def _guess(self) -> Array:
        return np.array([parameter.guess for parameter in self._parameters])

    def _for_any_numbers(
        self, earlier: ModuleTrace, keys: frozenset[int | str]
    ) -> ModuleTrace | None:
        """The earlier trace with these Python numbers as inputs, if that can be had.

        It must give the very graph that the numbers themselves give: for the earlier ones, and for
        some that, unlike 0 and 1, simplify nothing.
        """
        name = self._name
        shapes = earlier.shapes | dict.fromkeys(sorted(keys, key=str), ())
        others = {key: value for key, value in earlier.others.items() if key not in keys}
        ordinary = {
            key: type(earlier.others[key])(7.3 + 4 * k)
            for k, key in enumerate(sorted(keys, key=str))
        }
        try:
            general = ModuleTrace(name, self._module, shapes, others, {*earlier.numbers, *keys})
            trial = ModuleTrace(
                name, self._module, earlier.shapes, others | ordinary, earlier.numbers
            )
            if not (_agree(general, earlier) and _agree(general, trial)):
                return None
            general.check(self._guess())
        except Exception:  # whatever the module raises, as when it counts or indexes with them
            return None
        return general


def _agree(general: ModuleTrace, particular: ModuleTrace) -> bool:
    """Whether the first gives the graph of the second, for the numbers that this was given."""
    graph = Graph()
    length = general.graph.length("p")
    weights = graph.variable("p", 0, (length,))
    given = dict(particular.others)
    for key, shape in particular.shapes.items():
        given[key] = Traced(graph, graph.variable("y", graph.length("y"), shape))
    first, second = (
        trace.copier(graph, lambda positions: graph.take(weights, positions))(given)
        for trace in (general, particular)
    )
    return first == second
