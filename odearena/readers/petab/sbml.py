"""An SBML file as formulas: what each identifier starts at, and how it changes."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from odearena.base.errors import InputError, suggest
from odearena.readers.petab.formula import Formula
from odearena.readers.petab.mathml import MathML
from odearena.readers.petab.sbml_document import read_sbml_document


class Event(NamedTuple):
    place: str
    trigger: Formula
    starts_true: bool  # so a trigger that holds at the start does not fire
    uses_trigger_values: bool
    priority: float
    assignments: dict[str, Formula]


class Sbml:
    """A species stands for its concentration if it is in `compartment_of`, and else its amount."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._document = read_sbml_document(path)  # which owns the model's memory
        self._model = model = self._document.getModel()
        self._mathml = MathML(model)
        self._formulas: list[Formula] = []
        self.name: str = model.getName() or model.getId()
        self.places: dict[str, str] = {}  # of every identifier
        self.initial: dict[str, Formula] = {}
        self.rules: dict[str, Formula] = {}  # assignment rules, and the reactions' rates
        self.rates: dict[str, Formula] = {}
        self.fluxes: dict[str, Formula] = {}  # the change of a species' amount by the reactions
        self.species: dict[str, Any] = {}  # with libSBML's element
        self.compartment_of: dict[str, str] = {}
        self.sizeless: set[str] = set()  # compartments that are points, and hold amounts only
        for each in model.getListOfCompartments():
            self._declare(each, "compartment", each.getSize() if each.isSetSize() else None)
            if self._is_sizeless(each):
                self.sizeless.add(each.getId())
        for each in model.getListOfParameters():
            self._declare(each, "parameter", each.getValue() if each.isSetValue() else None)
        for each in model.getListOfSpecies():
            self._read_species(each)
        self._read_reactions()
        assigned: dict[str, Formula] = {}
        for each in model.getListOfInitialAssignments():
            self._assign(assigned, each, each.getSymbol(), "initial assignment")
        self.initial |= assigned
        for each in model.getListOfRules():
            self._read_rule(each)
        events = map(self._event, model.getListOfEvents())
        self.events = sorted(events, key=lambda each: -each.priority)
        stated = (each for each in model.getListOfConstraints() if each.isSetMath())
        self.constraints = [*map(self._constraint, stated)]
        for formula in self._formulas:
            formula.require_known(self.places)

    def _place(self, element: Any, what: str) -> str:
        return f"{self.path}: line {element.getLine()}, {what}"

    def _formula(self, place: str, build: Callable[[Formula], int]) -> Formula:
        self._formulas.append(Formula.of(place, build))
        return self._formulas[-1]

    def _math(self, element: Any, place: str) -> Formula:
        tree = element.getMath()
        return self._formula(place, lambda f: f.as_number(self._mathml.node(f, tree, {})))

    def _declare(self, element: Any, kind: str, value: float | None = None) -> str:
        place = self._place(element, f"{kind} {(name := element.getId())}")
        if name in self.places:
            raise InputError(f"{place}: that identifier is already taken")
        self.places[name] = place
        if value is not None:
            self.initial[name] = self._formula(place, lambda f: f.constant(value))
        return place

    def _is_sizeless(self, compartment: Any) -> bool:
        """Level 2 forbids a size in zero dimensions. Level 3 treats one like any other."""
        name = compartment.getId()
        is_given = self._model.getInitialAssignment(name) or self._model.getRule(name)
        has_size = compartment.getLevel() > 2 and (compartment.isSetSize() or is_given)
        return compartment.getSpatialDimensionsAsDouble() == 0 and not has_size

    def _read_species(self, species: Any) -> None:
        place, name = self._declare(species, "species"), species.getId()
        if self._model.getCompartment(size := species.getCompartment()) is None:
            raise InputError(f"{place}: there is no compartment {size!r}")
        self.species[name] = species
        is_point = size in self.sizeless
        if not (is_amount := species.getHasOnlySubstanceUnits() or is_point):
            self.compartment_of[name] = size

        def start(f: Formula) -> int:
            if species.isSetInitialAmount():
                amount = f.constant(species.getInitialAmount())
                return amount if is_amount else f.call("divide", amount, f.symbol(size))
            given = f.constant(species.getInitialConcentration())
            return f.call("times", given, f.symbol(size)) if is_amount and not is_point else given

        if species.isSetInitialAmount() or species.isSetInitialConcentration():
            self.initial[name] = self._formula(place, start)

    def _read_reactions(self) -> None:
        terms: dict[str, list[tuple[Any, Any, float]]] = defaultdict(list)
        for reaction in self._model.getListOfReactions():
            place = self._declare(reaction, "reaction")
            if reaction.isSetFast() and reaction.getFast():
                raise InputError(f"{place}: fast reactions are not supported")
            if not reaction.isSetKineticLaw():
                raise InputError(f"{place}: it has no kinetic law")
            self.rules[reaction.getId()] = self._kinetic_law(reaction.getKineticLaw(), place)
            for sign, side in (
                (-1, reaction.getListOfReactants()),
                (1, reaction.getListOfProducts()),
            ):
                for each in side:
                    if (name := each.getSpecies()) not in self.species:
                        advice = suggest(name, self.species)
                        raise InputError(f"{place}: there is no species {name!r}; {advice}")
                    if each.isSetId():
                        self._declare(each, "stoichiometry", _stoichiometry(each))
                    terms[name].append((reaction, each, sign))
        for species in (self.species[name] for name in terms):
            if not (species.getBoundaryCondition() or species.getConstant()):
                self.fluxes[species.getId()] = self._flux(species, terms[species.getId()])

    def _kinetic_law(self, law: Any, place: str) -> Formula:
        def build(f: Formula) -> int:
            local = {}
            for each in map(law.getParameter, range(law.getNumParameters())):
                if not each.isSetValue():
                    raise f.error(f"its parameter {each.getId()} has no value")
                local[each.getId()] = f.constant(each.getValue())
            return f.as_number(self._mathml.node(f, law.getMath(), local))

        return self._formula(place, build)

    def _flux(self, species: Any, terms: list[tuple[Any, Any, float]]) -> Formula:
        def build(f: Formula) -> int:
            total = f.constant(0)
            for reaction, each, sign in terms:
                if each.isSetStoichiometryMath():
                    tree = each.getStoichiometryMath().getMath()
                    count = self._mathml.node(f, tree, {})
                else:
                    is_named = each.isSetId()
                    count = f.symbol(each.getId()) if is_named else f.constant(_stoichiometry(each))
                term = f.call("times", count, f.symbol(reaction.getId()))
                total = f.call("plus" if sign > 0 else "minus", total, term)
            factor = species.getConversionFactor() or self._model.getConversionFactor()
            return f.call("times", total, f.symbol(factor)) if factor else total

        return self._formula(self.places[species.getId()], build)

    def _assign(self, formulas: dict[str, Formula], element: Any, name: str, kind: str) -> None:
        place = self._place(element, f"{kind} for {name}")
        if name not in self.places:
            raise InputError(f"{place}: unknown identifier; {suggest(name, self.places)}")
        if name in formulas:
            raise InputError(f"{place}: it is assigned twice")
        if element.isSetMath():  # without it, SBML has it do nothing
            formulas[name] = self._math(element, place)

    def _read_rule(self, rule: Any) -> None:
        if rule.isAlgebraic():
            raise InputError(f"{self._place(rule, 'rule')}: algebraic rules are not supported")
        name = rule.getVariable()
        if name in self.rules or name in self.rates or name in self.fluxes:
            cause = "another rule or a reaction changes it too"
            raise InputError(f"{self._place(rule, f'rule for {name}')}: {cause}")
        self._assign(self.rates if rule.isRate() else self.rules, rule, name, "rule")

    def _constraint(self, constraint: Any) -> Formula:
        tree = constraint.getMath()
        place = self._place(constraint, "constraint")
        return self._formula(place, lambda f: f.as_condition(self._mathml.node(f, tree, {})))

    def _event(self, event: Any) -> Event:
        place = self._place(event, f"event {event.getId() or event.getName()}".rstrip())

        def number(part: Any, what: str) -> float:
            formula = self._math(part, place) if part and part.isSetMath() else Formula(place)
            if (value := formula.graph.value(formula.root)) is None:
                raise formula.error(f"an event's {what} is supported only as a plain number")
            return value

        if number(event.getDelay(), "delay"):
            raise InputError(f"{place}: events with a delay are not supported")
        if (trigger := event.getTrigger()) is None:
            raise InputError(f"{place}: it has no trigger")
        assignments: dict[str, Formula] = {}
        for each in event.getListOfEventAssignments():
            if each.getVariable() in self.rules:
                raise InputError(f"{place}: it sets {each.getVariable()}, which a rule gives")
            self._assign(assignments, each, each.getVariable(), "event assignment")
        flags = trigger.getInitialValue(), event.getUseValuesFromTriggerTime()
        priority = number(event.getPriority(), "priority")
        return Event(place, self._math(trigger, place), *flags, priority, assignments)


def _stoichiometry(reference: Any) -> float:
    """libSBML keeps a fraction, of level 1 or 2, as a stoichiometry and a denominator."""
    count = reference.getStoichiometry() if reference.isSetStoichiometry() else 1.0
    return float(count / reference.getDenominator())
