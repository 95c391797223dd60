"""Writes small PEtab problems."""

import libsbml
import yaml


def sbml(species=(), parameters=(), reactions=(), *, compartment=1.0, level=(3, 2), **parts):
    """`species` are concentrations, or dicts for their setters. A reaction is (from, to, rate).

    `parts` are `rules`, `rates`, `initial` and `functions` by identifier, and a list of `events`,
    each with its trigger, its assignments and any setters.
    """
    document = libsbml.SBMLDocument(*level)
    model = _set(document.createModel(), Id="m")
    _set(model.createCompartment(), Id="cell", Size=compartment, Constant=False)
    for name, given in dict(species).items():
        own = given if isinstance(given, dict) else {"InitialConcentration": given}
        flags = dict.fromkeys(("HasOnlySubstanceUnits", "BoundaryCondition", "Constant"), False)
        _set(model.createSpecies(), Id=name, Compartment="cell", **flags | own)
    for name, value in dict(parameters).items():
        _set(model.createParameter(), Id=name, Value=value, Constant=False)
    for name, text in parts.get("functions", {}).items():
        _set(model.createFunctionDefinition(), Id=name, Math=text)
    for number, (used, made, rate, *local) in enumerate(reactions):
        reaction = _set(model.createReaction(), Id=f"r{number}", Reversible=False)
        for side, create in ((used, reaction.createReactant), (made, reaction.createProduct)):
            for name in dict.fromkeys(side):
                _set(create(), Species=name, Stoichiometry=side.count(name), Constant=True)
        law = _set(reaction.createKineticLaw(), Math=rate)
        for name, value in dict(*local).items():
            make = law.createLocalParameter if level[0] > 2 else law.createParameter
            _set(make(), Id=name, Value=value)
    for name, text in parts.get("initial", {}).items():
        _set(model.createInitialAssignment(), Symbol=name, Math=text)
    for key, create in (("rules", model.createAssignmentRule), ("rates", model.createRateRule)):
        for name, text in parts.get(key, {}).items():
            _set(create(), Variable=name, Math=text)
    for number, (trigger, assignments, *own) in enumerate(parts.get("events", ())):
        own = {"UseValuesFromTriggerTime": True, "InitialValue": False} | dict(*own)
        event = _set(model.createEvent(), Id=f"e{number}")
        _set(event.createTrigger(), Math=trigger, Persistent=True)
        event.getTrigger().setInitialValue(own.pop("InitialValue"))
        for key in {"Delay", "Priority"} & own.keys():
            _set(getattr(event, f"create{key}")(), Math=own.pop(key))
        for name, text in _set(event, **own) and assignments.items():
            _set(event.createEventAssignment(), Variable=name, Math=text)
    return libsbml.writeSBMLToString(document)


def _set(element, **values):
    for name, value in values.items():
        getattr(element, f"set{name}")(libsbml.parseL3Formula(value) if name == "Math" else value)
    return element


DECAY = sbml({"A": 2.0}, {"k": 9.0}, [("A", "", "cell * k * A")])
_USUAL = {
    1: {
        "parameter": "parameterId | parameterScale | lowerBound | upperBound | nominalValue "
        "| estimate\nk | log10 | 1e-3 | 1e3 | 0.5 | 1",
        "condition": "conditionId\nc",
        "observable": "observableId | observableFormula | noiseFormula\ny | A | 1",
        "measurement": "observableId | simulationConditionId | time | measurement\n"
        "y | c | 1 | 1.2\ny | c | 2 | 0.7",
    },
    2: {
        "parameter": "parameterId | lowerBound | upperBound | nominalValue | estimate\n"
        "k | 1e-3 | 1e3 | 0.5 | true",
        "observable": "observableId | observableFormula | noiseFormula\ny | A | 1",
        "measurement": "observableId | experimentId | time | measurement\n"
        "y | | 1 | 1.2\ny | | 2 | 0.7",
    },
}


def petab(folder, model=DECAY, version=1, name="small", **tables):
    """A table is text with " | " between its cells. Gives the path of the YAML file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.xml").write_text(model, encoding="utf-8")
    files = {}
    for kind, text in (_USUAL[version] | tables).items():
        lines = (
            f" {line} ".replace(" | |", " |  |").replace(" | |", " |  |")
            for line in text.strip().splitlines()
        )
        rows = ("\t".join(cell.strip() for cell in line.split(" | ")) for line in lines)
        (folder / f"{kind}s.tsv").write_text("\n".join(rows) + "\n", encoding="utf-8")
        files[f"{kind}_files"] = [f"{kind}s.tsv"]
    if version == 1:
        (parameters,) = files.pop("parameter_files")
        about = {"parameter_file": parameters, "problems": [files | {"sbml_files": ["model.xml"]}]}
    else:
        about = files | {"model_files": {"m": {"location": "model.xml", "language": "sbml"}}}
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump({"format_version": [1, "2.0.0"][version - 1], **about}))
    return path


def readings(version, *rows, observable="y"):
    """A measurement table from rows of the experiment's cells and the time. Each reads 1."""
    naming = ["preequilibrationConditionId | simulationConditionId", "experimentId"][version - 1]
    lines = (f"{observable} | {experiment} | {time} | 1" for experiment, time in rows)
    return "\n".join([f"observableId | {naming} | time | measurement", *lines])
