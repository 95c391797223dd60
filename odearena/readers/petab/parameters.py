"""The parameter table: what is estimated, on which scale, and with which prior."""

import math
from dataclasses import replace

from odearena.base.errors import InputError
from odearena.model.graph import Graph
from odearena.model.model import Parameter
from odearena.model.priors import DISTRIBUTIONS, Prior
from odearena.readers.petab.files import Files, Row, by_id

_BOUNDS = ("lowerBound", "upperBound")
_LOG_UNITS = {"lin": 0.0, "log": 1.0, "log10": math.log(10)}
_ON_ITS_SCALE = "parameterScale"
_OF_VERSION_1 = {
    **{name: name for name in ("uniform", "normal", "laplace")},
    **{f"log{name.title()}": f"log-{name}" for name in ("normal", "laplace")},
    **{f"{_ON_ITS_SCALE}{name.title()}": name for name in ("uniform", "normal", "laplace")},
}
_PRIOR_COLUMNS = {
    1: ("objectivePriorType", "objectivePriorParameters"),
    2: ("priorDistribution", "priorParameters"),
}
_FOR_STARTS = ("initializationPriorType", "initializationPriorParameters")
_ROUNDING = 1e-6  # by which a nominal value that was printed with few digits may miss a bound
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class ParameterTable:
    def __init__(self, files: Files, graph: Graph) -> None:
        self._files, self._columns = files, _PRIOR_COLUMNS[files.version]
        own = (_ON_ITS_SCALE, *_FOR_STARTS) if files.version == 1 else ()
        key = "parameter_file" + "s" * (files.version > 1)
        optional = (*_BOUNDS, "nominalValue", *self._columns, *own)
        self.rows = by_id(files.rows(key, ("parameterId", "estimate"), optional), "parameterId")
        self.nodes: dict[str, int] = {}
        self.fitted: list[Parameter] = []
        self.priors: dict[str, Prior] = {}
        for name, row in self.rows.items():
            if (is_estimated := _FLAGS.get(row["estimate"].lower())) is None:
                wanted = "1 or 0" if files.version == 1 else "true or false"
                raise row.error("estimate", f"should be {wanted}, not {row['estimate']!r:.40}")
            if is_estimated and len({row.number(x, finite=False) for x in _BOUNDS}) == 1:
                self.nodes[name] = graph.constant(self._pinned(name, row))
            elif is_estimated:
                self.nodes[name] = graph.variable("p", len(self.fitted))
                self.fitted.append(self._estimated(name, row))
            else:
                self.nodes[name] = graph.constant(row.number("nominalValue", finite=False))
        if not self.fitted:
            raise InputError(f"{files.path}: its parameter table estimates nothing")
        if files.version > 1 and self.priors:  # then the others are uniform within their bounds
            for each in self.fitted:
                if each.name not in self.priors and math.isfinite(each.upper - each.lower):
                    self.priors[each.name] = Prior.named("uniform", each.lower, each.upper)
        for each in self.fitted:
            self._check_nominal(each)
        if own and (unused := [row for row in self.rows.values() if row[_FOR_STARTS[1]]]):
            files.notes.append(
                f"{unused[0].file}: the initialization priors are not used; --starts draws its "
                "points near the nominal values, or as --spread says"
            )

    def _pinned(self, name: str, row: Row) -> float:
        """The one value that equal bounds allow."""
        value = row.number(_BOUNDS[0])
        if not math.isclose(row.number("nominalValue", value), value, rel_tol=_ROUNDING):
            cause = f"both bounds of {name} are {value:g}; to fix it at another value, set estimate"
            raise row.error(
                "nominalValue", f"{cause} to {'0' if self._files.version == 1 else 'false'}"
            )
        self._note(row, f"the bounds of {name} are equal, so it is not estimated")
        return value

    def _estimated(self, name: str, row: Row) -> Parameter:
        lower, upper = (row.number(column, finite=False) for column in _BOUNDS)
        if not lower < upper:
            raise row.error(_BOUNDS[0], f"{lower:g} should be below the upper bound, {upper:g}")
        if self._files.version == 1:
            log_unit = _LOG_UNITS[row.choice(_ON_ITS_SCALE, _LOG_UNITS, "lin")]
        else:  # it has no scales, and positive parameters are best searched on a logarithmic one
            log_unit = float(lower > 0)
        found = Parameter(name, math.nan, lower=lower, upper=upper, log=bool(log_unit))
        if prior := self._prior(row, log_unit):
            self.priors[name] = prior.truncated(lower, upper) if self._files.version > 1 else prior
            least, most = prior.support
            found = replace(found, lower=max(lower, least), upper=min(upper, most))
            if not found.lower < found.upper:
                raise row.error(self._columns[1], "the prior allows no value within the bounds")
        guess = self._nominal(row, found)
        # A 0 switches a process off. Like any value below the bounds, only `check` uses it.
        if log_unit and (guess < 0 or max(guess, found.lower) <= 0):
            raise row.error("nominalValue", f"should be above 0 on a log scale, not {guess:g}")
        nearest = min(max(guess, found.lower), found.upper)
        is_rounded = math.isclose(guess, nearest, rel_tol=_ROUNDING)
        return replace(found, guess=nearest if is_rounded else guess)

    def _check_nominal(self, parameter: Parameter) -> None:
        """PEtab lets it lie outside the bounds, and the likelihood has a value there."""
        name = parameter.name
        if parameter.lower <= parameter.guess <= parameter.upper:
            return
        if name in self.priors:
            least, most = self.priors[name].support
            is_truncated = self._files.version > 1
            if is_truncated or not least <= parameter.guess <= most:
                cause = (
                    f"its prior does not allow {parameter.guess:g}; give a value within the bounds"
                )
                raise self.rows[name].error("nominalValue", cause)
        self._note(
            self.rows[name],
            f"{name} is outside its bounds, so only `check` uses this value; a fit starts at the "
            "nearer bound, and keeps within both",
        )

    def _nominal(self, row: Row, parameter: Parameter) -> float:
        lower, upper = parameter.lower, parameter.upper
        if row["nominalValue"] or math.isinf(upper - lower):
            return row.number("nominalValue")
        guess = math.sqrt(lower * upper) if parameter.log and lower > 0 else (lower + upper) / 2
        self._note(row, f"it is empty, so {parameter.name} starts midway, at {guess:g}")
        return guess

    def _note(self, row: Row, text: str) -> None:
        self._files.notes.append(f"{row.place('nominalValue')}: {text}")

    def _prior(self, row: Row, log_unit: float) -> Prior | None:
        kind, numbers = self._columns
        if not row[kind] and not row[numbers]:
            return None
        if self._files.version == 1:
            given = row.choice(kind, _OF_VERSION_1, f"{_ON_ITS_SCALE}Uniform")
            distribution = _OF_VERSION_1[given]
        else:
            given = distribution = row.choice(kind, DISTRIBUTIONS)
        if distribution == "uniform" and not row[numbers]:  # the bounds say all that it would
            return None
        try:
            prior = Prior.named(distribution, *map(float, row.listed(numbers)))
        except ValueError as error:
            raise row.error(numbers, f"{row[numbers]!r:.60}: {error}") from None
        if given.startswith(_ON_ITS_SCALE):
            return prior._replace(log_unit=log_unit, is_of_x=False)
        return prior
