"""Declares a Modelica model's states and variables in a problem's scope."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from odearena.base.errors import InputError, one_line, suggest
from odearena.model.arrays import Indices
from odearena.model.derivative import derivatives
from odearena.model.graph import Graph
from odearena.model.model import Assertion
from odearena.readers.expression import entry_names
from odearena.readers.limits import STATES
from odearena.readers.modelica import limits
from odearena.readers.modelica.assertions import described
from odearena.readers.modelica.flat import Flat, Tree, flatten
from odearena.readers.modelica.operations import Operations
from odearena.readers.modelica.sorting import (
    HIGHER_INDEX,
    Equation,
    dependent_states,
    solved,
    substituted,
    without_chains,
)
from odearena.readers.modelica.translate import Translator
from odearena.readers.scope import Scope
from odearena.readers.section import Section

_Residuals = tuple[Indices, Tree]  # of one equation, which may be of arrays, and its source


class Imported(NamedTuple):
    states: dict[str, tuple[int, int]]  # each one's initial value and rate
    notes: list[str]
    assertions: tuple[Assertion, ...]


def declare_modelica(root: Section, scope: Scope) -> Imported:
    """Parameters and inputs are declared before."""
    table = root.table("model")
    try:
        return _Importer(root, scope, flatten(table)).imported()
    except RecursionError:
        cause = "its expressions or functions are nested too deeply"
    except (KeyError, TypeError, ValueError, IndexError) as error:
        cause = f"has a construct that is not supported ({one_line(error)})"
    raise InputError(f"{table.file.parent / table.text('modelica')}: {cause}")


class _Importer:
    """It works in a graph of its own, where y holds every variable and `seed` their derivatives."""

    def __init__(self, root: Section, scope: Scope, flat: Flat) -> None:
        self._root, self._scope, self._flat, self._graph = root, scope, flat, Graph()
        self._declared: dict[str, Tree] = flat.tree["variables"]
        self._values: dict[str, Indices] = {"time": np.array(self._graph.variable("t"))}
        self._labels: dict[int, str] = {}  # of the variables' entries
        self._derivatives: dict[int, int] = {}
        self._outside: dict[int, int] = {}  # the scope's node for each placeholder
        most = limits.OPERATIONS + limits.OPERATIONS_PER_ENTRY * _entry_count(flat)
        self._operations = Operations(self._graph, most)
        self._translate = Translator(
            flat, self._graph, self._variable, self._derivative, self._operations
        )

    def imported(self) -> Imported:
        flat, graph = self._flat, self._graph
        self._refuse_events()
        self._check_names()
        for name, declared in self._declared.items():
            if not (self._kind(name) == "parameter" and _has_no_value(declared)):
                self._variable(name)  # one without a value matters only if it is used
        equations = _one_by_one([*self._listed(""), *self._assigned()])
        for each in flat.tree["assert_equations"]:
            self._translate.add_assertion(each, {})
        states = sorted(self._derivatives)
        if not states:
            raise flat.error(None, "it has no state, since no equation has der()")
        states, equations = self._independent(states, equations)
        unknowns = self._unknowns(states)
        values = solved(flat, graph, equations, unknowns)
        if lost := [label for node, label in unknowns.items() if node not in values]:
            raise flat.error(None, f"no equation decides {', '.join(lost[:8])}")
        for node, source in self._translate.relations:
            if "y" in graph.depends_on(substituted(graph, [node], values)):
                raise flat.error(
                    source,
                    "a comparison on the state is a state event, which is not supported; write "
                    "noEvent(...) around it to have it taken as a plain switch",
                )
        self._add_limits()
        assertions = self._asserted(at_start=False)
        starts = self._starts(states, values)
        for each in flat.tree["initial_assert_equations"]:
            self._translate.add_assertion(each, {})
        assertions += self._asserted(at_start=True)
        self._outside |= {node: self._scope.graph.variable("y", k) for k, node in enumerate(states)}
        for name, declared in self._declared.items():
            nodes = (
                substituted(graph, self._values[name].ravel().tolist(), values)
                if name in self._values
                else []
            )
            for label, node in zip(
                self._entries(name, declared), self._copied(nodes), strict=False
            ):
                if label not in self._scope.nodes and "'" not in label:
                    self._scope.declare(self._root.table("model"), label, node)
        rates = self._copied([values[self._derivatives[node]] for node in states])
        pairs = zip(self._copied(starts), rates, strict=True)
        found = dict(zip((self._labels[node] for node in states), pairs, strict=True))
        note = f"{flat.file}: assertions of the level warning stop nothing, and are not checked"
        notes = [note] if self._translate.has_warnings else []
        return Imported(found, notes, self._in_scope(assertions, values))

    def _add_limits(self) -> None:
        for name, declared in self._declared.items():
            if name in self._values and (declared["min"] or declared["max"]):
                labels = self._entries(name, declared)
                self._translate.add_limits(declared, labels, self._values[name], {})

    def _asserted(self, *, at_start: bool) -> list[Assertion]:
        """Those that have been met since the last call."""
        translate = self._translate
        found = [
            Assertion(holds, described(self._flat, translate, source), at_start)
            for holds, source in translate.asserted
        ]
        translate.asserted.clear()
        return found

    def _in_scope(
        self, assertions: list[Assertion], values: dict[int, int]
    ) -> tuple[Assertion, ...]:
        """Copies each condition into the problem's graph once, unless it always holds."""
        nodes = self._copied(substituted(self._graph, [each.node for each in assertions], values))
        distinct: dict[int, Assertion] = {}
        for each, node in zip(assertions, nodes, strict=True):
            if not self._scope.graph.value(node):
                distinct.setdefault(node, each._replace(node=node))
        return tuple(distinct.values())

    def _unknowns(self, states: Collection[int]) -> dict[int, str]:
        rest = {node: self._labels[node] for node in self._labels.keys() - states}
        return rest | {
            rate: f"der({self._labels[node]})" for node, rate in self._derivatives.items()
        }

    def _independent(
        self, states: list[int], equations: list[Equation]
    ) -> tuple[list[int], list[Equation]]:
        """A state that follows from others becomes a variable, and gets the derivative of that."""
        graph, fixed = self._graph, self._start_values()[1]
        candidates = {node: (self._labels[node], node in fixed) for node in states}
        dependent = dependent_states(
            self._flat, graph, equations, self._unknowns(states), candidates
        )
        states = [node for node in states if node not in dependent]
        leaves = [*states, graph.variable("t")]
        rates = [*(self._derivatives[node] for node in states), graph.constant(1)]
        varying = {
            n for n, outer in self._outside.items() if self._scope.graph.depends_on([outer]) - {"p"}
        }
        for node, value in dependent.items():
            used = set(graph.needed([value]))
            if used & (varying | {*self._derivatives.values()} | (self._labels.keys() - states)):
                cause = (
                    f"{self._labels[node]} is differentiated, and tied to an input or a derivative"
                )
                raise self._flat.error(None, f"{cause}. {HIGHER_INDEX}")
            residual = self._derivatives[node]
            for k, slope in derivatives(graph, [value], leaves)[0].items():
                residual = graph.apply(
                    "subtract", residual, graph.apply("multiply", slope, rates[k])
                )
            equations = [*equations, Equation(without_chains(graph, residual), None)]
        return states, equations

    def _start_values(self) -> tuple[dict[int, int], set[int]]:
        """Of every variable, and those that are fixed."""
        starts: dict[int, int] = {}
        fixed: set[int] = set()
        for name, declared in self._declared.items():
            if self._kind(name) == "variable" and name in self._values:
                nodes = self._values[name].ravel().tolist()
                starts |= zip(nodes, self._default(declared, "start").ravel().tolist(), strict=True)
                flags = np.broadcast_to(np.ravel(declared["fixed"] or False), len(nodes))
                fixed |= set(compress(nodes, flags))
        return starts, fixed

    def _refuse_events(self) -> None:
        flat = self._flat
        if chains := flat.tree["when_chains"]:
            raise flat.error(
                chains,
                "a when-clause (a state event, or reinit) is not supported; for jumps at known "
                "times, use [events] in the problem file",
            )
        if flat.tree["initial_algorithms"]:
            raise flat.error(
                flat.tree["initial_algorithms"], "an initial algorithm is not supported"
            )

    def _check_names(self) -> None:
        """What the problem file sets must be the model's to set, or be used in the file itself."""
        root = self._root
        kinds: dict[str, str] = {}
        for name, declared in self._declared.items():
            kinds |= dict.fromkeys([name, *self._entries(name, declared)], self._kind(name))
        branches = self._flat.tree.get("parameter_branch_selections", [])
        structural = set(re.findall(r"[\w.]+", str([each["references"] for each in branches])))
        for table, settable in (("parameters", ("parameter", "input")), ("inputs", ("input",))):
            section = root.table(table)
            others = set(root) - {"description", "model", "score", "data", table}
            elsewhere = repr(root.only(others).entries)
            valid = [name for name, kind in kinds.items() if kind in settable]
            for name in section:
                if name in structural and name in kinds:
                    raise section.error(
                        name, f"it decides the shape of the model; set it in {self._flat.file}"
                    )
                if name in kinds and name not in valid:
                    raise section.error(
                        name,
                        f"in {self._flat.file} it is a {kinds[name]}, which cannot be set here",
                    )
                used = "<function" in elsewhere or re.search(
                    rf"(?<![\w.]){re.escape(name)}(?!\w)", elsewhere
                )
                if name not in kinds and not used:
                    raise section.error(
                        name, f"{self._flat.file} has no such {settable[0]}; {suggest(name, valid)}"
                    )

    def _kind(self, name: str) -> str:
        declared = self._declared[name]
        for kind in ("Parameter", "Constant"):
            if kind in declared["variability"]:
                return kind.lower()
        top = re.split(r"[.\[]", name)[0] in self._flat.tree["top_level_input_components"]
        return "input" if top and "Input" in declared["causality"] else "variable"

    def _entries(self, name: str, declared: Tree) -> list[str]:
        return entry_names(name, tuple(declared["dims"]), first=1)

    def _variable(self, name: str) -> Indices:
        if name not in self._values:
            if name in (ordinals := self._flat.tree["enum_literal_ordinals"]):
                return np.array(self._graph.constant(ordinals[name]))
            if name not in self._declared:
                return self._gathered(name)
            if self._flat.tree["variable_type_names"].get(name) == "String":
                return np.array(self._graph.constant(0))
            self._values[name] = self._made(name, self._declared[name])
        return self._values[name]

    def _gathered(self, name: str) -> Indices:
        """An entry that is named with its index, as x[2]."""
        whole, _, index = name.removesuffix("]").rpartition("[")
        if whole not in self._declared:
            raise self._flat.error(
                None, f"{name} is a record or a slice of components, which is not supported"
            )
        return np.array(self._variable(whole)[tuple(int(k) - 1 for k in index.split(","))])

    def _made(self, name: str, declared: Tree) -> Indices:
        graph, shape, kind = self._graph, tuple(declared["dims"]), self._kind(name)
        labels = self._entries(name, declared)
        if kind == "variable":
            nodes = [graph.variable("y", len(self._labels) + k) for k in range(len(labels))]
            self._labels |= zip(nodes, labels, strict=True)
            return np.array(nodes, dtype=np.intp).reshape(shape)
        given = self._given(name, labels, shape)
        if len(given) < len(labels) and kind == "input" and not declared["binding"]:
            missing = next(label for k, label in enumerate(labels) if k not in given)
            raise self._root.error(
                "inputs",
                f"the input {missing!r} of {self._flat.file} needs a column or an expression",
            )
        if len(given) < len(labels) and declared["fixed"] in (False, [False]):
            raise self._flat.error(
                declared, f"{name} has fixed = false, which is not supported; give it a guess"
            )
        if len(given) < len(labels) and _has_no_value(declared):
            raise self._flat.error(
                declared, f"{name} has no value; give it one there, or in [parameters]"
            )
        values = (
            np.zeros(shape, dtype=np.intp) if len(given) == len(labels) else self._default(declared)
        )
        for k, outer in given.items():
            number = self._scope.graph.value(outer)
            node = (
                graph.variable("p", len(self._outside))
                if number is None
                else graph.constant(number)
            )
            values.flat[k] = node
            self._outside |= {node: outer} if number is None else {}
        return values

    def _given(self, name: str, labels: list[str], shape: tuple[int, ...]) -> dict[int, int]:
        scope = self._scope
        if name not in scope.nodes:
            return {k: scope.nodes[label] for k, label in enumerate(labels) if label in scope.nodes}
        if scope.graph.shape(scope.nodes[name]) not in ((), shape):
            raise self._root.table("parameters").error(name, f"should have the shape {shape}")
        return dict(enumerate(scope.graph.entries(scope.graph.broadcast(scope.nodes[name], shape))))

    def _default(self, declared: Tree, key: str = "binding") -> Indices:
        tree = declared[key] or declared["start"]
        value = self._translate.value(tree, {}) if tree else np.array(self._graph.constant(0))
        return np.broadcast_to(value, declared["dims"]).copy()

    def _derivative(self, node: int) -> int:
        """By the chain rule. Each variable that it needs the rate of becomes a state."""
        graph = self._graph
        if node in self._labels:
            if len(self._derivatives) == STATES and node not in self._derivatives:
                raise ValueError(f"the model is over the limit of {STATES:,} states")
            position = int(graph.nodes[node].value)
            return self._derivatives.setdefault(node, graph.variable("seed", position))
        used = graph.needed([node])
        outer = self._scope.graph.depends_on(self._outside[n] for n in used if n in self._outside)
        if outer - {"p"} or "seed" in graph.depends_on([node]):
            raise ValueError("der() of an input or of a derivative is not supported")
        leaves = [graph.variable("t"), *(each for each in used if each in self._labels)]
        total = graph.constant(0)
        for k, slope in derivatives(graph, [node], leaves)[0].items():
            rate = self._derivative(leaves[k]) if k else graph.constant(1)
            total = graph.apply("add", total, graph.apply("multiply", slope, rate))
        return without_chains(graph, total)

    def _listed(self, prefix: str) -> Iterator[_Residuals]:
        """The equations, or with the prefix "initial_" the initial ones."""
        tree, translate = self._flat.tree, self._translate
        listed = dict(enumerate(tree[f"{prefix}equations"]))
        for family in tree[f"{prefix}structured_equations"]:
            if not family["interiors_materialized"]:  # a long loop is given only by its body
                binders = family["domain"]["binders"]
                self._operations.require_room(math.prod(len(_range(each)) for each in binders))
                points = list(product(*map(_range, binders)))
                for k in range(len(points) * family["equations_per_point"]):
                    del listed[family["first_equation_index"] + k]
                for point, body in product(points, family["template"]["body"]):
                    names = {
                        b["display_name"]: np.array(self._graph.constant(k))
                        for b, k in zip(binders, point, strict=True)
                    }
                    yield translate.value(body, names), body
        yield from ((translate.value(each["residual"], {}), each) for each in listed.values())

    def _assigned(self) -> Iterator[_Residuals]:
        """The equations that bindings and algorithms stand for."""
        translate = self._translate
        for name, declared in self._declared.items():
            if declared["binding"] and self._kind(name) == "variable":
                sides = self._variable(name), self._default(declared)
                yield translate.each("subtract", *sides), declared
        for algorithm in self._flat.tree["algorithms"]:
            outputs = list(dict.fromkeys(each["name"] for each in algorithm["outputs"]))
            before = {name: self._default(self._declared[name], "start") for name in outputs}
            after = translate.run(algorithm["statements"], before)
            for name in outputs:
                yield translate.each("subtract", self._variable(name), after[name]), algorithm

    def _starts(self, states: list[int], values: dict[int, int]) -> list[int]:
        """From the initial equations, and where they leave a state open, from its start value."""
        graph, (starts, fixed) = self._graph, self._start_values()
        for alias, node in values.items():  # a state without a start takes that of its other name
            if (
                alias in starts
                and node in starts
                and node not in fixed
                and graph.value(starts[node]) == 0
            ):
                starts[node] = starts[alias]
        equations = _one_by_one(self._listed("initial_"))
        equations += [
            Equation(graph.apply("subtract", n, starts[n]), None)
            for n in sorted(fixed - set(states))
        ]
        explicit = [
            e._replace(residual=substituted(graph, [e.residual], values)[0]) for e in equations
        ]
        free = {node: self._labels[node] for node in states if node not in fixed}
        decided = solved(self._flat, graph, explicit, free) if explicit else {}
        rest = {node: starts[node] for node in states if node not in decided}
        return substituted(graph, [decided.get(node, node) for node in states], rest)

    def _copied(self, roots: list[int]) -> list[int]:
        """In the scope's graph."""
        outer, copies = self._scope.graph, self._outside
        for node in self._graph.needed(roots):
            if node not in copies:
                op, args, value, *_ = self._graph.nodes[node]
                if args:
                    copies[node] = outer.apply(op, *(copies[arg] for arg in args))
                elif op == "constant":
                    copies[node] = outer.constant(value)
                elif op == "t":
                    copies[node] = outer.variable("t")
                else:  # an unknown that is still unsolved
                    raise KeyError(op)
        return [copies[root] for root in roots]


def _entry_count(flat: Flat) -> int:
    """Counts the entries of all variables, and refuses too many before any is made."""
    total = 0
    for name, declared in flat.tree["variables"].items():
        count = math.prod(declared["dims"])
        total += count
        if count > limits.VARIABLE_ENTRIES or total > limits.ARRAY_ENTRIES:
            raise flat.error(
                declared,
                f"{name} is too large; the limits are {STATES:,} states, "
                f"{limits.VARIABLE_ENTRIES:,} entries in a variable, and "
                f"{limits.ARRAY_ENTRIES:,} in all",
            )
    return total


def _has_no_value(declared: Tree) -> bool:
    """Where neither is written, Rumoca may make up a start of 0, placed at the declaration."""
    start = declared["start"]
    is_made_up = not start or start.get("Literal", {}).get("span") == declared["source_span"]
    return not declared["binding"] and is_made_up


def _range(binder: Tree) -> range:
    return range(binder["lower"], binder["upper"] + np.sign(binder["step"]), binder["step"])


def _one_by_one(found: Iterable[_Residuals]) -> list[Equation]:
    return [Equation(int(node), source) for nodes, source in found for node in nodes.flat]
