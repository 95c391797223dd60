"""A problem: named parameters, a model, and the experiments that share them."""

import hashlib
import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from odearena.model import sparsity
from odearena.model.arrays import Array, Indices
from odearena.model.codegen import Framework, Function, generate, generate_for_lists, generate_split
from odearena.model.experiment import OCCASION, Experiment, Simulation
from odearena.model.graph import STRUCTURAL, VARIABLES, Graph, Node
from odearena.model.noise import Noise
from odearena.model.printing.names import Labels
from odearena.model.priors import Prior

MOST_ANALYSED = 500  # parameters; identifiability and an optimum cost the cube of their number
_DEFINED_EVERYWHERE = ("add", "subtract", "multiply", "negative", "sin", "cos", "tanh", *STRUCTURAL)
_FEWEST_BANDED = 16  # states; with fewer, a dense Jacobian costs next to nothing

# The arguments of each of a model's functions.
SIGNATURES = {
    "initial": "t, u, p",
    "rate": "t, y, u, p",
    "outputs": "t, y, u, p",
    "residuals": "t, y, u, p, readings, weights",
}


@dataclass(frozen=True)
class Parameter:
    """A fitted parameter."""

    name: str
    guess: float
    truth: float | None = None
    lower: float = -math.inf
    upper: float = math.inf
    log: bool = False
    each: bool = False  # every experiment has its own
    at_zero: float = 1.0  # its size, if the guess is 0

    @property
    def size(self) -> float:
        """What counts as large for this parameter."""
        return abs(self.guess) or self.at_zero


class Assertion(NamedTuple):
    """A condition without which the model is not valid. It has no part in any solve."""

    node: int
    failure: str  # the start of the message, with the place
    at_start: bool = False  # and not at all times


class Definition(NamedTuple):
    """What a printer needs to print one of a model's functions."""

    name: str
    roots: tuple[int, ...]
    signature: str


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
    jump_nodes: tuple[int, ...] = ()  # the state after the events, if there are any
    noise: tuple[Noise, ...] = ()  # of each column
    names: tuple[tuple[str, int], ...] = ()  # that the problem gave to nodes
    term_nodes: tuple[int, ...] = ()  # each column's own residual, and then each one's log(sigma)
    speed_input: int | None = None  # with which it settles to a steady state
    assertions: tuple[Assertion, ...] = ()
    rate_name: str = "rate"  # of the printed function, since a derived model's may be no rate

    @property
    def definitions(self) -> tuple[Definition, Definition, Definition, Definition]:
        """The definitions of its functions, in the order of `ModelFunctions`."""
        return (
            Definition("initial", self.initial_nodes, SIGNATURES["initial"]),
            Definition(self.rate_name, self.rate_nodes, SIGNATURES["rate"]),
            Definition("outputs", self.output_nodes, SIGNATURES["outputs"]),
            Definition("residuals", self.residual_nodes, SIGNATURES["residuals"]),
        )

    @property
    def labels(self) -> Labels:
        """What the problem calls its nodes, states and parameters, for the printed functions."""
        nodes = {node: name for name, node in reversed(self.names)}  # so that the first name wins
        parameters = [parameter.name for parameter in self.parameters]
        return Labels(nodes, {"y": self.states, "p": parameters})

    @property
    def fits_sigma(self) -> bool:
        return any(each.fitted is not None for each in self.noise)

    @cached_property
    def events(self) -> "Model | None":
        """If the state jumps, a model whose `rate` gives the state after the jump.

        A solver applies it at the start of every segment, the first too, with u the segment's
        level. The state that it reports for that time is the one before.
        """
        if not self.jump_nodes:
            return None
        return with_rate(self, Graph(self.nodes), self.jump_nodes, name="jump")

    @cached_property
    def is_scalar(self) -> bool:
        """Whether the rate is written in single numbers.

        Then the rate of `split_rate` also takes u as a list in NumPy, and u and each part unbound
        in torch, which spares it doing that in every call.
        """
        return not Graph(self.nodes).has_arrays(self.rate_nodes)

    @cached_property
    def has_inputs(self) -> bool:
        """Whether the rate uses u. If it does not, it takes None for that."""
        return "u" in Graph(self.nodes).depends_on(self.rate_nodes)

    @cached_property
    def dynamic(self) -> list[int]:
        """The places of the parameters that the state depends on. A sigma, say, needs no solve."""
        graph = Graph(self.nodes)
        used = graph.needed([*self.initial_nodes, *self.rate_nodes, *self.jump_nodes])
        leaves = (graph.nodes[node] for node in used if graph.nodes[node].op == "p")
        return sorted({k for leaf in leaves for k in leaf.positions.ravel().tolist()})

    @cached_property
    def is_regular(self) -> bool:
        """Whether a rate that is finite once is so at every moderate time, state and input.

        That is certain where these only enter polynomials, sines and the like.
        """
        graph = Graph(self.nodes)
        nodes = (graph.nodes[node] for node in graph.needed(self.rate_nodes))
        limited = (
            node.args[1:] if node.op == "divide" else node.args
            for node in nodes
            if node.op not in _DEFINED_EVERYWHERE
        )
        return graph.depends_on(arg for args in limited for arg in args) <= {"p"}

    @cached_property
    def band(self) -> tuple[int, int] | None:
        """The diagonals of the rate's Jacobian below and above the main one, if they are few."""
        if (count := len(self.states)) < _FEWEST_BANDED:
            return None
        graph = Graph(self.nodes)
        lower, upper = sparsity.band(graph, graph.concatenate(self.rate_nodes), count)
        return (lower, upper) if 2 * (lower + upper + 1) <= count else None

    @cached_property
    def _generated(self) -> dict[object, Function]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_generated": {}}  # which cannot be pickled

    def in_numpy(
        self, roots: tuple[int, ...], signature: str, *, rows: bool = False, name: str = "function"
    ) -> Function:
        """The function that `generate` makes of these nodes for NumPy. It is made only once.

        This is for the harness. The `functions` that a backend gets are new each time.
        """
        key = (roots, signature, rows, name)
        if key not in self._generated:
            graph = Graph(self.nodes)
            self._generated[key] = generate(
                graph, roots, signature, "numpy", rows=rows, name=name, labels=self.labels
            )
        return self._generated[key]

    def spreads(self, readings: Array) -> Array:
        """The sigma of each reading, as far as it is neither in the weights nor fitted."""
        nodes = tuple(each.sigma_node for each in self.noise)
        function = self.in_numpy(nodes, "t, readings", rows=True)
        return np.asarray(function(np.zeros(len(readings)), readings))

    def misfits(self, outputs: Array, readings: Array) -> Array:
        """The residuals that these outputs would have."""
        with np.errstate(all="ignore"):
            pairs = zip(
                self.noise, np.broadcast_to(outputs, readings.shape).T, readings.T, strict=True
            )
            gaps = [noise.difference(*columns) for noise, *columns in pairs]
            return np.column_stack(gaps) / self.spreads(readings)

    def functions(self, framework: Framework, *, batched: bool = False) -> ModelFunctions:
        """If `batched`, any argument may have further leading axes, which broadcast against y's."""
        graph = Graph(self.nodes)
        labels = self.labels
        functions = [
            generate(
                graph,
                roots,
                signature,
                framework,
                rows=name in ("outputs", "residuals"),
                leading=VARIABLES if batched else (),
                name=name,
                labels=labels,
            )
            for name, roots, signature in self.definitions
        ]
        return ModelFunctions._make(functions)

    def split_rate(
        self, framework: Framework, leading: Collection[str] = ()
    ) -> tuple[Function, Function]:
        """`split(p)`, and a rate that takes its result in place of p.

        That is a tuple of the arrays which the rate uses, so that no step has to cut them out of
        p or pad their gradients. Those of t, y, u and p that `leading` names have a leading axis,
        for the members of a batch. In NumPy, the rate may give a list, and may warn of a NaN.
        """
        graph = Graph(self.nodes)
        labels = self.labels
        if framework == "numpy" and not leading and self.is_scalar:
            return generate_for_lists(graph, self.rate_nodes, name=self.rate_name, labels=labels)
        parts = self._parts(graph)
        rate = generate(
            graph,
            self.rate_nodes,
            SIGNATURES["rate"],
            framework,
            leading=leading,
            parts=parts,
            name=self.rate_name,
            labels=labels,
        )
        return generate_split(graph, parts, framework, labels=labels), rate

    def _parts(self, graph: Graph) -> list[int]:
        """The nodes that `split` cuts p into. Without any, it leaves p whole."""
        parts = parameter_nodes(graph, self.rate_nodes)
        # Single numbers are as fast, or faster, in one vector.
        return parts if any(graph.shape(part) for part in parts) else []

    def stacked_rate(
        self, framework: Framework, *, own_times: bool = False
    ) -> tuple[Function, Function]:
        """The same for a Stack, with a row of y and u for each member, and perhaps its own t.

        `split` takes the stack's p. Where the rate uses only shared parameters, it keeps one
        copy of them, so that a layer is one product of matrices for all members.
        """
        graph = Graph(self.nodes)
        is_individual = np.array([parameter.each for parameter in self.parameters])
        used = (graph.nodes[node].positions for node in parameter_nodes(graph, self.rate_nodes))
        rate_is_individual = any(is_individual[positions].any() for positions in used)
        leading = ["y", "u"]
        if own_times:
            leading.append("t")
        if rate_is_individual:
            leading.append("p")
        split, rate = self.split_rate(framework, leading)
        if is_individual.any() and not rate_is_individual:
            # The stack's p has a row for each member, and the rows agree in all that the rate uses.
            parts = self._parts(graph)
            split = generate_split(graph, parts, framework, of_first_row=True, labels=self.labels)
        return split, rate


def parameter_nodes(graph: Graph, roots: Sequence[int]) -> list[int]:
    """The numbers and arrays out of p that generated code for the roots uses."""
    needed = graph.needed([graph.concatenate(roots)] if graph.has_arrays(roots) else roots)
    return [node for node in needed if graph.nodes[node].op == "p"]


def with_rate(model: Model, graph: Graph, roots: Iterable[int], *, name: str = "rate") -> Model:
    """A model without events, whose rate is these nodes of a graph that extends its own."""
    plain = Model(**{each.name: getattr(model, each.name) for each in fields(Model)})
    return replace(
        plain, nodes=tuple(graph.nodes), rate_nodes=tuple(roots), jump_nodes=(), rate_name=name
    )


class Module(Protocol):
    """A user's network, whose weights are among a problem's parameters."""

    def fitted(self, values: Mapping[str, float], copies: dict[Any, Any]) -> Any:
        """A copy of the user's own object, with the weights of those names.

        Modules that are given the same `copies` share in their copies what they share now.
        """

    @property
    def suffix(self) -> str:
        """The ending of the name of the file that `saved` gives."""

    def saved(self, values: Mapping[str, float]) -> bytes:
        """The file in which its framework would keep that copy's weights."""


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """What `odearena.load` gives. Its attributes are internal."""

    name: str
    description: str
    model: Model
    experiments: tuple[Experiment, ...]
    simulation: Simulation
    stiff: bool = False
    time_label: str = "t"
    notes: tuple[str, ...] = ()  # what the reader skipped, which cannot change the answer
    sources: tuple[str, ...] = ()  # what it read
    fitted: tuple[Parameter, ...] = ()  # if some of the model's are there for each experiment
    held_out: "Problem | None" = None  # the experiments that are for validation
    source: str = ""  # the name or path, with any options, that a command can load it by
    modules: Mapping[str, Module] = field(default_factory=dict)
    is_likelihood: bool = False  # the loss is the negative log-likelihood, and no mean square
    priors: Mapping[str, Prior] = field(default_factory=dict)  # by the parameter's name
    is_nominal: bool = False  # the guess is at or near PEtab's nominal values, often an optimum
    files: tuple[Path, ...] = ()  # that were read for it, and that no output may replace

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"modules": {}, "files": ()}  # a worker needs only the graph

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.fitted or self.model.parameters

    @cached_property
    def scores(self) -> dict[str, tuple[int, int]]:
        """The scored quantities, each with its experiment and its place among the model's."""
        model, graph = self.model, Graph(self.model.nodes)
        found: dict[str, tuple[int, int]] = {}
        own = np.array([each.each for each in model.parameters])
        for k, (name, node) in enumerate(zip(model.scored, model.scored_nodes, strict=True)):
            used = (graph.nodes[n] for n in graph.needed([node] if self.fitted else []))
            if any(leaf.op == "p" and own[leaf.positions].any() for leaf in used):
                found |= {f"{name}[{subject}]": (j, k) for subject, j in self._subjects.items()}
            else:
                found[name] = (0, k)
        return found

    @cached_property
    def _subjects(self) -> dict[str, int]:
        """The first experiment of each name. The occasions of one share their parameters."""
        found: dict[str, int] = {}
        for number, experiment in enumerate(self.experiments):
            found.setdefault(experiment.name.partition(OCCASION)[0], number)
        return found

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
    def bounds(self) -> Array:
        """The lower ones, and the upper ones."""
        return np.array([(each.lower, each.upper) for each in self.parameters]).T

    @property
    def weights(self) -> Array:
        """Of all experiments' rows, one below the other."""
        return np.concatenate([experiment.weights for experiment in self.experiments])

    @property
    def readings(self) -> Array:
        return np.concatenate([experiment.readings for experiment in self.experiments])

    @cached_property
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
        if self.fitted:
            return replace(self, fitted=tuple(moved))
        return replace(self, model=replace(self.model, parameters=tuple(moved)))

    def places_of(self, numbers: Sequence[int]) -> Indices:
        """Of the parameters that those experiments use."""
        every = np.arange(len(self.parameters))
        return np.unique([self.experiments[k].own(every) for k in numbers])

    def of_experiments(self, numbers: Sequence[int]) -> "Problem":
        """With only those, and without the priors or the parameters that are the others' own."""
        chosen, used = [self.experiments[k] for k in numbers], self.places_of(numbers)
        if self.fitted:
            every = np.arange(len(self.fitted))
            chosen = [replace(e, places=np.searchsorted(used, e.own(every))) for e in chosen]
        fitted = tuple(self.fitted[k] for k in used) if self.fitted else ()
        return replace(self, experiments=tuple(chosen), fitted=fitted, held_out=None, priors={})

    def with_data(
        self, *, readings: Array | None = None, weights: Array | None = None
    ) -> "Problem":
        """Both are of all experiments' rows, one below the other."""
        readings = self.readings if readings is None else readings
        weights = self.weights if weights is None else weights
        ends = np.cumsum([len(each.rows) for each in self.experiments])[:-1]
        parts = zip(
            self.experiments, np.split(readings, ends), np.split(weights, ends), strict=True
        )
        return replace(
            self, experiments=tuple(replace(e, readings=r, weights=w) for e, r, w in parts)
        )

    def __repr__(self) -> str:
        sizes = f"{len(self.parameters)} parameters, {len(self.model.states)} states"
        return f"<Problem {self.name!r}: {sizes}, {self.reading_count} readings>"

    def named(self, p: Array) -> dict[str, float]:
        return {each.name: float(value) for each, value in zip(self.parameters, p, strict=True)}

    def scored(self, p: Array) -> Array:
        """The quantities on which recovery is scored."""
        function = self.model.in_numpy(self.model.scored_nodes, "p")
        if not self.fitted:
            return np.asarray(function(p))
        values = [function(each.own(p)) for each in self.experiments]
        return np.array([values[j][k] for j, k in self.scores.values()])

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
        places: list[list[int]] = [
            [] if e.places is None else e.places.tolist() for e in self.experiments
        ]
        later: list[Any] = [
            graph.fingerprints(model.jump_nodes),
            places if self.fitted else None,
            self.held_out and self.held_out.digest(),
        ]
        if self.is_likelihood:
            later.append([sorted(self.priors.items()), self.is_nominal])
        digest = hashlib.sha256(json.dumps([*content, later] if any(later) else content).encode())
        for e in self.experiments:
            inputs = (e.inputs, e.edges, e.levels, e.slopes)
            for array in (e.times, e.rows, e.readings, e.weights, *inputs):
                digest.update(repr(array.shape).encode() + array.astype("<f8").tobytes())
        return digest.hexdigest()
