"""A problem: a model, and the experiments to which its parameters are fitted."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.experiment import OCCASION, Experiment, Simulation
from odearena.model.graph import Graph
from odearena.model.model import Model, Parameter
from odearena.model.planning import Planner
from odearena.model.priors import Prior

MOST_ANALYSED = 500  # parameters; identifiability and an optimum cost the cube of their number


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
    """A model with its data, as `odearena.load` gives it. Pass it to `fit` or `run`.

    Its attributes are internal. In them, p is the vector of all `parameters`, and the rows of all
    experiments stand one below the other, which makes R rows of K observed columns.

    Attributes:
        name: The name that tables show for it.
        description: What the problem file says about it.
        model: The equations.
        experiments: The data that are fitted, each with its start and its inputs.
        simulation: How to make data like these for a study.
        stiff: Whether the problem file calls it stiff.
        is_trap: Whether the problem file says that it was made to catch a solver out.
        time_label: The label of the time axis in figures.
        notes: What the reader skipped. None of that can change the answer.
        sources: Descriptions of what the reader read.
        fitted: All parameters, if every experiment has its own copy of some of the model's.
            Otherwise it is empty.
        held_out: The same problem with the experiments that are kept for validation, if any are.
        source: The name or path, with any options, by which a command can load it.
        modules: The user's networks in the model, by name.
        is_likelihood: Whether the loss is the negative log-likelihood, and not a mean square.
        priors: The prior of each parameter that has one, by the parameter's name.
        is_nominal: Whether the guess is at or near PEtab's nominal values, which are often an
            optimum.
        files: The files that were read for it, which no output may replace.
        planner: What lays the experiments out again, at other times and with other inputs.
    """

    name: str
    description: str
    model: Model
    experiments: tuple[Experiment, ...]
    simulation: Simulation
    stiff: bool = False
    is_trap: bool = False
    time_label: str = "t"
    notes: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    fitted: tuple[Parameter, ...] = ()
    held_out: "Problem | None" = None
    source: str = ""
    modules: Mapping[str, Module] = field(default_factory=dict)
    is_likelihood: bool = False
    priors: Mapping[str, Prior] = field(default_factory=dict)
    is_nominal: bool = False
    files: tuple[Path, ...] = ()
    planner: Planner | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the user's objects and files, since a worker needs only the graph."""
        return vars(self) | {"modules": {}, "files": (), "planner": None}

    def __repr__(self) -> str:
        sizes = f"{len(self.parameters)} parameters, {len(self.model.states)} states"
        return f"<Problem {self.name!r}: {sizes}, {self.reading_count} readings>"

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """All P parameters that are fitted, in the order of p."""
        return self.fitted or self.model.parameters

    @property
    def guess(self) -> Array:
        """The p from which a fit starts."""
        return np.array([parameter.guess for parameter in self.parameters])

    @property
    def truth(self) -> Array:
        """The p that made the data, with NaN where it is not known."""
        return np.array([parameter.truth for parameter in self.parameters], dtype=float)

    @property
    def sizes(self) -> Array:
        """For each parameter, the magnitude that counts as large."""
        return np.array([parameter.size for parameter in self.parameters])

    @property
    def bounds(self) -> Array:
        """The lower bounds and the upper bounds, of shape (2, P)."""
        return np.array([(parameter.lower, parameter.upper) for parameter in self.parameters]).T

    @property
    def readings(self) -> Array:
        """The readings of all experiments, of shape (R, K)."""
        return np.concatenate([experiment.readings for experiment in self.experiments])

    @property
    def weights(self) -> Array:
        """The weights of those readings, which are 0 where one is missing."""
        return np.concatenate([experiment.weights for experiment in self.experiments])

    @cached_property
    def reading_count(self) -> int:
        """The number of readings that are not missing."""
        return int(np.count_nonzero(self.weights))

    @property
    def has_optimum(self) -> bool:
        """Whether a fit can be scored. A network's weights, say, have no right values."""
        return bool(self.model.scored) and len(self.parameters) <= MOST_ANALYSED

    @cached_property
    def scores(self) -> dict[str, tuple[int, int]]:
        """For each scored quantity, the number of its experiment and its place in `model.scored`.

        A quantity that differs between subjects is there once for each, as `name[subject]`.
        """
        model = self.model
        graph = Graph(model.nodes)
        scores: dict[str, tuple[int, int]] = {}
        for place, (name, node) in enumerate(zip(model.scored, model.scored_nodes, strict=True)):
            if self.fitted and model.uses_individual_parameters(graph, [node]):
                for subject, number in self._subjects.items():
                    scores[f"{name}[{subject}]"] = (number, place)
            else:
                scores[name] = (0, place)
        return scores

    @cached_property
    def _subjects(self) -> dict[str, int]:
        """The first experiment of each subject. A subject's occasions share their parameters."""
        firsts: dict[str, int] = {}
        for number, experiment in enumerate(self.experiments):
            subject = experiment.name.partition(OCCASION)[0]
            firsts.setdefault(subject, number)
        return firsts

    def scored(self, p: Array) -> Array:
        """The quantities on which recovery is scored, at p and in the order of `scores`."""
        function = self.model.in_numpy(self.model.scored_nodes, "p", name="scored")
        if not self.fitted:
            return np.asarray(function(p))
        values = [function(experiment.own(p)) for experiment in self.experiments]
        return np.array([values[number][place] for number, place in self.scores.values()])

    def named(self, p: Array) -> dict[str, float]:
        """The entries of p by their parameters' names."""
        pairs = zip(self.parameters, p, strict=True)
        return {parameter.name: float(value) for parameter, value in pairs}

    def with_guess(self, p: Array) -> "Problem":
        """The same problem with p as its guess."""
        pairs = zip(self.parameters, p, strict=True)
        moved = tuple(replace(parameter, guess=float(value)) for parameter, value in pairs)
        if self.fitted:
            return replace(self, fitted=moved)
        return replace(self, model=replace(self.model, parameters=moved))

    def with_data(
        self, *, readings: Array | None = None, weights: Array | None = None
    ) -> "Problem":
        """The same problem with other readings or weights, each of shape (R, K)."""
        readings = self.readings if readings is None else readings
        weights = self.weights if weights is None else weights
        experiments = []
        start = 0
        for experiment in self.experiments:
            rows = slice(start, start + len(experiment.rows))
            experiments.append(replace(experiment, readings=readings[rows], weights=weights[rows]))
            start = rows.stop
        return replace(self, experiments=tuple(experiments))

    def places_of(self, numbers: Sequence[int]) -> Indices:
        """The places in p of the parameters that the experiments with those numbers use."""
        every_place = np.arange(len(self.parameters))
        return np.unique([self.experiments[number].own(every_place) for number in numbers])

    def of_experiments(self, numbers: Sequence[int]) -> "Problem":
        """The problem of only those experiments and their parameters, without any priors."""
        chosen = [self.experiments[number] for number in numbers]
        fitted: tuple[Parameter, ...] = ()
        if self.fitted:
            used = self.places_of(numbers)
            every_place = np.arange(len(self.fitted))
            chosen = [
                replace(experiment, places=np.searchsorted(used, experiment.own(every_place)))
                for experiment in chosen
            ]
            fitted = tuple(self.fitted[place] for place in used)
        return replace(self, experiments=tuple(chosen), fitted=fitted, held_out=None, priors={})

    def digest(self) -> str:
        """A hash that changes with all that changes an answer, but not with a file's name or place.

        Stored runs hold it. So its contents are spelt out, and it stays the same when a class
        gains a field.
        """
        digest = hashlib.sha256(json.dumps(self._digested()).encode())
        for experiment in self.experiments:
            for array in (
                experiment.times,
                experiment.rows,
                experiment.readings,
                experiment.weights,
                experiment.inputs,
                experiment.edges,
                experiment.levels,
                experiment.slopes,
            ):
                digest.update(repr(array.shape).encode() + array.astype("<f8").tobytes())
        return digest.hexdigest()

    def _digested(self) -> list[object]:
        """All that goes into the digest besides the experiments' arrays."""
        model = self.model
        graph = Graph(model.nodes)
        energy = [] if model.energy_node is None else [model.energy_node]
        roots = [model.initial_nodes, model.rate_nodes, model.residual_nodes, model.scored_nodes]
        content: list[object] = [
            [(p.name, p.guess, p.truth, p.lower, p.upper, p.log) for p in self.parameters],
            [model.states, model.columns, model.scored, self.stiff],
            [graph.fingerprints(nodes) for nodes in (*roots, energy)],
        ]
        # These enter only where a problem has some, so that a plain problem keeps its digest.
        places: list[list[int]] = [
            [] if experiment.places is None else experiment.places.tolist()
            for experiment in self.experiments
        ]
        optional: list[object] = [
            graph.fingerprints(model.jump_nodes),
            places if self.fitted else None,
            self.held_out.digest() if self.held_out else None,
        ]
        if self.is_likelihood:
            optional.append([sorted(self.priors.items()), self.is_nominal])
        if any(optional):
            content.append(optional)
        return content
