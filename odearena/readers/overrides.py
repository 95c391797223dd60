"""[experiments.NAME]: what one experiment has of its own."""

from dataclasses import dataclass

from odearena.readers.section import Section
from odearena.readers.table import dialect

DATA_KEYS = ("file", "time", "window", *dialect.KEYS)
_TABLES = ("data", "parameters", "initial", "states", "inputs", "columns")


@dataclass(frozen=True)
class Overrides:
    section: Section
    data: Section
    parameters: Section
    initial: Section
    inputs: Section
    columns: Section

    @property
    def is_fitted(self) -> bool:
        return self.section.flag("fit", default=True)


def read_overrides(root: Section) -> dict[str, Overrides]:
    experiments = root.table("experiments", "tables, each headed [experiments.NAME]")
    if "" in experiments:
        raise experiments.error(None, "an experiment needs a name")
    return {name: _one(experiments.table(name), root.table("parameters")) for name in experiments}


def no_overrides(root: Section) -> Overrides:
    return _one(Section(root.file, {}, ("data",)), root.table("parameters"))


def _one(section: Section, parameters: Section) -> Overrides:
    """A key of [data] or [parameters] may stand under that name, or by itself."""
    ours = ("fit", "t0", *_TABLES, *DATA_KEYS)
    section.allow(*ours, *parameters)
    for key in set(section) & set(ours) & set(parameters):
        if key not in _TABLES:
            raise section.error(key, f"is a parameter too; write parameters.{key}, or rename that")
    section.table("data").allow(*DATA_KEYS)
    section.table("parameters").allow(*parameters)
    initial, states = section.table("initial"), section.table("states")
    for name in states:
        (entry := states.table(name)).allow("initial")
        given = {name: entry.entries["initial"]} if "initial" in entry else {}
        initial = initial.under(Section(entry.file, given, states.path))
    return Overrides(
        section=section,
        data=section.table("data").under(section.only(DATA_KEYS)),
        parameters=section.table("parameters").under(section.only(set(parameters) - set(ours))),
        initial=initial,
        inputs=section.table("inputs"),
        columns=section.table("columns"),
    )
