"""[parameters]: constants, and what is fitted."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.graph import Shape
from odearena.model.model import Parameter
from odearena.model.priors import DISTRIBUTIONS, Prior
from odearena.readers import limits
from odearena.readers.bulk import in_bulk
from odearena.readers.experiments import Column, Overrides
from odearena.readers.expression import entry_names
from odearena.readers.modules.module import UsersModule
from odearena.readers.modules.weights import Weights
from odearena.readers.scope import Scope
from odearena.readers.section import Section

MIXED_EFFECTS = "mixed effects are not supported; with each = true, each experiment gets a value"
_RANDOM = ("random", "mixed", "omega", "eta", "sd", "variance", "distribution", "population", "iiv")
_WANTED = "a number, or a table such as { guess = 1 }"


class Parameters:
    """Declares them, and then the modules' weights. An array's entries count from `first`."""

    def __init__(
        self, root: Section, scope: Scope, experiments: Mapping[str, Overrides], first: int
    ) -> None:
        section, modules = root.table("parameters"), root.table("modules")
        self.fitted: list[Parameter] = []
        self._by_experiment: dict[tuple[str, int], Parameter] = {}
        self._priors: dict[int, Prior] = {}  # by the place among the model's parameters
        self._first = first
        self._section = section
        overridden: dict[str, dict[str, Section]] = defaultdict(dict)
        for key, each in experiments.items():
            for name in each.parameters:
                overridden[name][key] = each.parameters
        for name in section:
            own = overridden.get(name, {})
            if _is_fitted(section, name):
                node = scope.graph.variable(
                    "p", len(self.fitted), self._add(section.table(name), own)
                )
            else:
                node = _constant(section, name, scope, own)
            scope.declare(section, name, node)
        weights = Weights(modules, len(self.fitted))
        for name in modules:
            scope.claim(modules, name)
            scope.modules[name] = UsersModule(name, weights, scope.graph, len(self.fitted))
        self.fitted += weights.parameters
        scope.tracer.parameters = self.fitted
        if not self.fitted:
            raise section.error(None, "nothing is fitted; give a parameter as name = { guess = 1 }")

    @in_bulk()
    def across(self, names: Sequence[str]) -> tuple[tuple[Parameter, ...], list[Indices | None]]:
        """A problem's parameters, unless they are the model's, and each experiment's places."""
        apart = sum(each.each for each in self.fitted)
        if not apart:
            return (), [None] * len(names)
        where = f"with each = true in {len(names):,} experiments"
        count = len(self.fitted) + apart * (len(names) - 1)
        self._section.require_at_most(None, count, limits.PARAMETERS, f"fitted parameters {where}")
        pairs = f"pairs of a parameter and an experiment {where}"
        self._section.require_at_most(None, len(self.fitted) * len(names), limits.PLACES, pairs)
        found: list[Parameter] = []
        places = np.zeros((len(names), len(self.fitted)), dtype=np.intp)
        for k, shared in enumerate(self.fitted):
            places[:, k] = len(found)
            if not shared.each:
                found.append(shared)
                continue
            places[:, k] += np.arange(len(names))
            for key in names:
                own = self._by_experiment.get((key, k), shared)
                name = f"{own.name}[{key}]"
                found.append(
                    Parameter(name, own.guess, own.truth, own.lower, own.upper, own.log, True)
                )
        return tuple(found), list(places)

    def priors(
        self, fitted: Sequence[Parameter], places: Sequence[Indices | None]
    ) -> dict[str, Prior]:
        """By name, for what `across` gave."""
        parameters = fitted or self.fitted
        return {
            parameters[k if own is None else own[k]].name: prior
            for own in (places if fitted else [None])
            for k, prior in self._priors.items()
        }

    def _add(self, entry: Section, own: Mapping[str, Section]) -> Shape:
        name = entry.path[-1]
        shape, entries = _read_fitted(entry, self._first, len(self.fitted))
        if prior := _prior(entry):
            self._priors |= dict.fromkeys(
                range(len(self.fitted), len(self.fitted) + len(entries)), prior
            )
        count = len(self.fitted) + len(entries) * len(own)
        entry.require_at_most(None, count, limits.PARAMETERS, "fitted parameters")
        for experiment, section in own.items():
            if not entries[0].each:
                raise section.error(
                    name, "is fitted for all experiments together; give it each = true"
                )
            changes = section.table(name, "a table such as { guess = 1 }, since it is fitted")
            changes.allow("guess", "truth")
            own_shape, changed = _read_fitted(entry.under(changes), self._first)
            if own_shape != shape:
                raise changes.error("guess", f"should have the shape {shape}")
            self._by_experiment |= {
                (experiment, k): each for k, each in enumerate(changed, len(self.fitted))
            }
        self.fitted += entries
        return shape


def _is_fitted(section: Section, name: str) -> bool:
    given = section.get(name, (int, float, list, dict), _WANTED)
    return isinstance(given, dict) and "column" not in given


def _constant(section: Section, name: str, scope: Scope, own: Mapping[str, Section]) -> int:
    default = scope.value(section, name)
    shape = () if isinstance(default, Column) else scope.graph.shape(default)
    if own:  # so each entry is an input
        count = len(scope.feeds) + math.prod(shape)
        section.require_at_most(name, count, limits.INPUTS, "values that differ by experiment")
        section.require_at_most(name, count * len(own), limits.ENTRIES, "values in all experiments")
    choices: dict[str | None, int | Column] = {None: default}
    for experiment, overrides in own.items():
        if _is_fitted(overrides, name):
            raise overrides.error(name, "is a constant in [parameters], so it should be a number")
        choices[experiment] = scope.value(overrides, name, shape)
    for key, choice in choices.items():
        choices[key] = choice._replace(is_covariate=True) if isinstance(choice, Column) else choice
    return scope.by_experiment(choices, shape)


def _prior(entry: Section) -> Prior | None:
    if "prior" not in entry:
        return None
    given = entry.table("prior", 'a table such as { distribution = "normal", mean = 1, sd = 0.1 }')
    distribution = given.choice("distribution", [*DISTRIBUTIONS])
    given.allow("distribution", *DISTRIBUTIONS[distribution])
    try:
        return Prior.named(distribution, *map(given.number, DISTRIBUTIONS[distribution]))
    except ValueError as error:
        raise given.error(None, str(error)) from None


def _read_fitted(entry: Section, first: int, earlier: int = 0) -> tuple[Shape, list[Parameter]]:
    """`earlier` is the number of fitted parameters that come before these."""
    entry.refuse(_RANDOM, MIXED_EFFECTS)
    entry.allow("guess", "truth", "min", "max", "scale", "each", "prior")
    each = entry.flag("each")
    guesses = entry.numbers("guess")
    entry.require_at_most("guess", earlier + guesses.size, limits.PARAMETERS, "fitted parameters")

    def beside(key: str, default: float) -> Array:
        given = entry.numbers(key, finite=key == "truth") if key in entry else np.array(default)
        if given.shape not in ((), guesses.shape):
            raise entry.error(key, f"has the shape {given.shape}, and guess has {guesses.shape}")
        return np.broadcast_to(given, guesses.shape)

    least, most = prior.support if (prior := _prior(entry)) else (-math.inf, math.inf)
    if (
        prior
        and not (np.isfinite(prior.at(guesses)[0]) & (least <= guesses) & (guesses <= most)).all()
    ):
        raise entry.error("guess", "its prior does not allow that value")
    columns = (
        guesses,
        beside("truth", math.nan),
        np.maximum(beside("min", -math.inf), least),
        np.minimum(beside("max", math.inf), most),
    )
    log = "scale" in entry and entry.choice("scale", ("linear", "log")) == "log"
    found = []
    for name, guess, truth, lower, upper in zip(
        entry_names(entry.path[-1], guesses.shape, first),
        *(column.ravel().tolist() for column in columns),
        strict=True,
    ):
        if lower >= upper:
            raise entry.error(None, f"min ({lower:g}) should be below max ({upper:g})")
        if not lower <= guess <= upper:
            raise entry.error("guess", f"{guess:g} is outside its bounds, {lower:g} to {upper:g}")
        if log and guess <= 0:
            raise entry.error("guess", f'should be above 0 with scale = "log", not {guess:g}')
        known = truth if "truth" in entry else None
        found.append(Parameter(name, guess, known, lower, upper, log, each))
    return guesses.shape, found
