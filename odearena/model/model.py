"""A model: the equations as nodes of a graph, and the functions that are printed from them."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from odearena.model import sparsity
from odearena.model.arrays import Array
from odearena.model.codegen import Framework, Function, generate, generate_for_lists, generate_split
from odearena.model.graph import STRUCTURAL, VARIABLES, Graph, Node
from odearena.model.noise import Noise
from odearena.model.operations import names_where
from odearena.model.printing.heyoka_dialect import HeyokaEquations, heyoka_equations
from odearena.model.printing.names import Labels

# The arguments of each of a model's functions.
SIGNATURES = {
    "initial": "t, u, p",
    "rate": "t, y, u, p",
    "outputs": "t, y, u, p",
    "residuals": "t, y, u, p, readings, weights",
}

_REGULAR = (*names_where(lambda operation: operation.is_regular), *STRUCTURAL)
_FEWEST_BANDED = 16  # states; with fewer, a dense Jacobian costs next to nothing
_FEWEST_SPARSE = 60  # states, for a Jacobian without a band
_MOST_FILLED = 0.1  # of the entries of a sparse Jacobian


@dataclass(frozen=True)
class Parameter:
    """A fitted parameter.

    Attributes:
        name: Its name. That of an array's entry is like `k[0]`.
        guess: The value from which a fit starts.
        truth: The value that made the data, if it is known.
        lower: Its lower bound.
        upper: Its upper bound.
        log: Whether a fit searches in its logarithm.
        each: Whether every experiment has its own value of it.
        at_zero: Its size, if the guess is 0.
    """

    name: str
    guess: float
    truth: float | None = None
    lower: float = -math.inf
    upper: float = math.inf
    log: bool = False
    each: bool = False
    at_zero: float = 1.0

    @property
    def size(self) -> float:
        """The magnitude that counts as large for this parameter."""
        return abs(self.guess) or self.at_zero


class Assertion(NamedTuple):
    """A condition without which the model is not valid. It has no part in any solve."""

    node: int
    failure: str  # the start of the message, with the place in the model's file
    at_start: bool = False  # whether it need hold only at the start, and not at all times


class Definition(NamedTuple):
    """What a printer needs to print one of a model's functions."""

    name: str
    roots: tuple[int, ...]
    signature: str


class ModelFunctions(NamedTuple):
    """The model in one framework.

    t is the time, y the n states, u the U inputs and p the P parameters. The data have R rows and
    K observed columns.

    Attributes:
        initial: `initial(t, u, p)` gives the state at the start, of shape (n,).
        rate: `rate(t, y, u, p)` gives dy/dt, of shape (n,).
        outputs: `outputs(t, y, u, p)` gives what is observed, of shape (R, K). Here t has the
            shape (R,), y has (R, n) and u has (R, U).
        residuals: `residuals(t, y, u, p, readings, weights)` takes the same arguments and two more
            of shape (R, K). It gives the residuals in that shape, without their weights, and with
            0 where a reading is missing.
    """

    initial: Function
    rate: Function
    outputs: Function
    residuals: Function


@dataclass(frozen=True)
class Model:
    """The equations of a problem, from which each framework gets its own code.

    A backend calls `functions`, or `split_rate` or `stacked_rate` for a faster inner loop. It may
    also read `events`, `band`, `is_scalar`, `has_inputs` and the first three attributes below. The
    others belong to the expression graph, and are internal.

    Attributes:
        parameters: The fitted parameters, in the order of p.
        states: The names of the states, in the order of y.
        columns: The names of the observed columns, in the order of the outputs.
        sigmas: The standard deviation of each column, or 1 where it is not one constant.
        scored: The names of the quantities on which the recovery of parameters is scored.
        nodes: The whole graph. The attributes that end in "node" or "nodes" are positions in it.
        jump_nodes: The state after the events, if there are any.
        noise: How each column's readings are compared with its output.
        names: The names that the problem gave to nodes.
        term_nodes: Each column's own residual, and then each column's log(sigma).
        speed_input: The input that speeds the model up while it settles to a steady state.
        assertions: The conditions under which the model is valid.
        rate_name: The name of the printed rate, which in a derived model may be something else.
    """

    parameters: tuple[Parameter, ...]
    states: tuple[str, ...]
    columns: tuple[str, ...]
    sigmas: tuple[float, ...]
    scored: tuple[str, ...]
    nodes: tuple[Node, ...]
    initial_nodes: tuple[int, ...]
    rate_nodes: tuple[int, ...]
    output_nodes: tuple[int, ...]
    residual_nodes: tuple[int, ...]
    scored_nodes: tuple[int, ...]
    energy_node: int | None
    jump_nodes: tuple[int, ...] = ()
    noise: tuple[Noise, ...] = ()
    names: tuple[tuple[str, int], ...] = ()
    term_nodes: tuple[int, ...] = ()
    speed_input: int | None = None
    assertions: tuple[Assertion, ...] = ()
    rate_name: str = "rate"

    def functions(self, framework: Framework, *, batched: bool = False) -> ModelFunctions:
        """Makes the model's four functions for a framework.

        They are new on each call, so no backend gains from what another has compiled. A constant
        in them takes the dtype and the device of y, or of p in `initial`.

        Args:
            framework: "numpy", "jax" or "torch", whose arrays they take and give.
            batched: Whether any argument may have further leading axes. These broadcast against
                those of y, and the result has them too.

        Returns:
            `initial(t, u, p)`, which gives the n states at the start; `rate(t, y, u, p)`, which
            gives dy/dt; and `outputs(t, y, u, p)` and `residuals(t, y, u, p, readings, weights)`.
            In the last two, every argument but p has an axis for the R rows of the data, and the
            result has the shape (R, K), with a column for each of `columns`.
        """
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
        """Makes a rate for a solver's inner loop, which gets the parameters already cut apart.

        No step then has to cut the arrays of a network out of p, or to pad their gradients. In
        NumPy this rate may give a list, and it may warn of a NaN.

        Args:
            framework: "numpy", "jax" or "torch".
            leading: Those of "t", "y", "u" and "p" that have a leading axis for the members of a
                batch.

        Returns:
            `split(p)`, to be called once for a solve, and `rate(t, y, u, parts)`, which takes its
            result. `parts` is a tuple of the arrays that the rate uses, or a tuple of p alone if
            it uses only single numbers. In NumPy it is a list of floats, if the model `is_scalar`
            and nothing has a leading axis.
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

    def stacked_rate(
        self, framework: Framework, *, own_times: bool = False
    ) -> tuple[Function, Function]:
        """Makes the pair of `split_rate` for the B members of a `Stack`.

        Args:
            framework: "numpy", "jax" or "torch".
            own_times: Whether t has the shape (B,), and is not one time for all members.

        Returns:
            `split(p)`, which takes the stack's p, and `rate(t, y, u, parts)`, in which y, u and the
            result have a row for each member. Where the rate uses only shared parameters, `split`
            keeps one copy of them, so that a layer is one product of matrices for all members.
        """
        graph = Graph(self.nodes)
        rate_is_individual = self.uses_individual_parameters(graph, self.rate_nodes)
        leading = ["y", "u"]
        if own_times:
            leading.append("t")
        if rate_is_individual:
            leading.append("p")
        split, rate = self.split_rate(framework, leading)
        if not rate_is_individual and any(parameter.each for parameter in self.parameters):
            # The stack's p has a row for each member, and the rows agree in all that the rate uses.
            parts = self._parts(graph)
            split = generate_split(graph, parts, framework, of_first_row=True, labels=self.labels)
        return split, rate

    def in_heyoka(self) -> HeyokaEquations:
        """Prints the rate as a function that builds heyoka's expressions, with arrays as arrays.

        Returns:
            `rate(t, y, u, p, side)`, which takes NumPy arrays of expressions and gives one
            expression for each state; `state_count`, `input_count`, `parameter_count` and
            `operation_count`; and `has_switches`. For each switch or kink, the rate calls
            `side(surface)`, which must give an expression that stands for the surface's sign.

        Raises:
            UnsupportedError: If a constant in the model is not finite, or if the model rounds a
                value that is not the time.
        """
        graph = Graph(self.nodes)
        return heyoka_equations(graph, self.rate_nodes, len(self.parameters), self.labels)

    @cached_property
    def events(self) -> "Model | None":
        """A model whose `rate` gives the state after the events, or None if there are no events.

        A solver applies it at the start of every segment, the first too, with the segment's level
        for u. The state that the solver reports for that time is the one before the jump.
        """
        if not self.jump_nodes:
            return None
        return with_rate(self, Graph(self.nodes), self.jump_nodes, name="jump")

    @cached_property
    def is_scalar(self) -> bool:
        """Whether the rate is written in single numbers, without any arrays.

        Then the rate of `split_rate` also takes u as a list in NumPy. In torch it takes u and each
        part as the tuple that `unbind(-1)` gives. That spares it the conversion in every call.
        """
        return not Graph(self.nodes).has_arrays(self.rate_nodes)

    @cached_property
    def has_inputs(self) -> bool:
        """Whether the rate uses u. If it does not, it accepts None for u."""
        return "u" in Graph(self.nodes).depends_on(self.rate_nodes)

    @cached_property
    def band(self) -> tuple[int, int] | None:
        """How many diagonals the rate's Jacobian has below the main one, and how many above it.

        It is None unless they are few enough for a banded solver to pay.
        """
        count = len(self.states)
        if count < _FEWEST_BANDED:
            return None
        graph = Graph(self.nodes)
        lower, upper = sparsity.band(graph, graph.concatenate(self.rate_nodes), count)
        return (lower, upper) if 2 * (lower + upper + 1) <= count else None

    @cached_property
    def is_sparse(self) -> bool:
        """Whether the rate's Jacobian has a `band`, or else so many zeros that sparse LU pays."""
        count = len(self.states)
        if self.band or count < _FEWEST_SPARSE:
            return self.band is not None
        graph = Graph(self.nodes)
        filled, dense = sparsity.pattern(graph, graph.concatenate(self.rate_nodes), count)
        return not dense and filled.nnz <= _MOST_FILLED * count**2

    @cached_property
    def dynamic(self) -> list[int]:
        """The places in p of the parameters that the state depends on.

        The others, such as a fitted sigma, can change without a new solve.
        """
        graph = Graph(self.nodes)
        places: set[int] = set()
        for node in graph.needed([*self.initial_nodes, *self.rate_nodes, *self.jump_nodes]):
            if graph.nodes[node].op == "p":
                places.update(graph.nodes[node].positions.ravel().tolist())
        return sorted(places)

    @cached_property
    def is_regular(self) -> bool:
        """Whether a rate that is finite once is so at every moderate time, state and input.

        That is certain where these only enter polynomials, sines and the like.
        """
        graph = Graph(self.nodes)
        restricted: list[int] = []  # the arguments of operations that are not defined everywhere
        for position in graph.needed(self.rate_nodes):
            node = graph.nodes[position]
            if node.op == "divide":
                restricted.append(node.args[1])
            elif node.op not in _REGULAR:
                restricted.extend(node.args)
        return graph.depends_on(restricted) <= {"p"}

    @property
    def fits_sigma(self) -> bool:
        """Whether the sigma of any column depends on the parameters or the state."""
        return any(noise.fitted is not None for noise in self.noise)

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

    def uses_individual_parameters(self, graph: Graph, roots: Sequence[int]) -> bool:
        """Whether the roots use a parameter of which every experiment has its own value."""
        used = (graph.nodes[node].positions for node in parameter_nodes(graph, roots))
        return any(self.parameters[k].each for places in used for k in places.flat)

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
        """The sigma of each of the (R, K) readings, unless it is in the weights or is fitted."""
        nodes = tuple(noise.sigma_node for noise in self.noise)
        function = self.in_numpy(nodes, "t, readings", rows=True)
        return np.asarray(function(np.zeros(len(readings)), readings))

    def misfits(self, outputs: Array, readings: Array) -> Array:
        """The residuals that these outputs would have against the (R, K) readings."""
        outputs = np.broadcast_to(outputs, readings.shape)
        with np.errstate(all="ignore"):
            differences = [
                noise.difference(output, reading)
                for noise, output, reading in zip(self.noise, outputs.T, readings.T, strict=True)
            ]
            return np.column_stack(differences) / self.spreads(readings)

    def _parts(self, graph: Graph) -> list[int]:
        """The nodes that `split` cuts p into. Without any, it leaves p whole."""
        parts = parameter_nodes(graph, self.rate_nodes)
        # Single numbers are as fast, or faster, in one vector.
        return parts if any(graph.shape(part) for part in parts) else []

    @cached_property
    def _generated(self) -> dict[object, Function]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the printed functions, which cannot be pickled."""
        return vars(self) | {"_generated": {}}


def parameter_nodes(graph: Graph, roots: Sequence[int]) -> list[int]:
    """The numbers and arrays out of p that the printed function of the roots uses."""
    needed = graph.needed([graph.concatenate(roots)] if graph.has_arrays(roots) else roots)
    return [node for node in needed if graph.nodes[node].op == "p"]


def with_rate(model: Model, graph: Graph, roots: Iterable[int], *, name: str = "rate") -> Model:
    """Derives a model without events, whose `rate` gives other nodes.

    Args:
        model: The model from which it keeps all else. A subclass's additions are dropped.
        graph: A graph that extends the model's.
        roots: The nodes of that graph which the rate is to give.
        name: The name of the printed rate.
    """
    plain = Model(**{field.name: getattr(model, field.name) for field in fields(Model)})
    return replace(
        plain, nodes=tuple(graph.nodes), rate_nodes=tuple(roots), jump_nodes=(), rate_name=name
    )
