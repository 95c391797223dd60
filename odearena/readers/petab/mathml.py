"""The mathematics of an SBML model, as libSBML gives it."""

import math
from collections.abc import Mapping
from typing import Any

import libsbml

from odearena.errors import suggest
from odearena.readers.petab.formula import TIME, Formula

_OPERATORS = {
    libsbml.AST_PLUS: "plus",
    libsbml.AST_MINUS: "minus",
    libsbml.AST_TIMES: "times",
    libsbml.AST_DIVIDE: "divide",
    libsbml.AST_POWER: "power",
}
_REFUSED = {libsbml.AST_FUNCTION_DELAY: "delay", libsbml.AST_FUNCTION_RATE_OF: "rateOf"}
_MOST_CALLS = 100_000  # of the model's own functions, in one formula


def from_mathml(formula: Formula, tree: Any, model: Any, local: Mapping[str, int]) -> int:
    """The model's functions are written out in place. `local` names hide the model's."""
    if tree is None:
        raise formula.error("it has no formula")
    calls = 0

    def node(part: Any, bound: Mapping[str, int]) -> int:
        nonlocal calls
        kind, name = part.getType(), part.getName()
        if kind in _REFUSED:
            raise formula.error(f"SBML's {_REFUSED[kind]} function is not supported")
        if kind == libsbml.AST_NAME_TIME:
            return formula.symbol(TIME)
        if kind == libsbml.AST_NAME:
            return bound[name] if name in bound else formula.symbol(name)
        if part.isNumber() or part.isConstant():
            return formula.constant(_value(part))
        args = [node(part.getChild(k), bound) for k in range(part.getNumChildren())]
        if kind != libsbml.AST_FUNCTION:
            return formula.call(_OPERATORS.get(kind, name), *args)
        if (function := model.getFunctionDefinition(name)) is None or not function.getBody():
            known = [each.getId() for each in model.getListOfFunctionDefinitions()]
            raise formula.error(f"unknown function {name!r}; {suggest(name, known)}")
        names = [function.getArgument(k).getName() for k in range(function.getNumArguments())]
        if len(names) != len(args):
            raise formula.error(f"{name} takes {len(names)} argument(s), and is given {len(args)}")
        if (calls := calls + 1) > _MOST_CALLS:
            raise formula.error(f"it calls the model's functions over {_MOST_CALLS:,} times")
        return node(function.getBody(), dict(zip(names, args, strict=True)))

    return node(tree, local)


def _value(part: Any) -> float:
    if part.getType() == libsbml.AST_REAL_E:  # libSBML multiplies, which can cost the last bit
        return float(f"{part.getMantissa():.17f}e{part.getExponent()}")
    exact = {libsbml.AST_CONSTANT_PI: math.pi, libsbml.AST_CONSTANT_E: math.e}
    return float(exact.get(part.getType(), part.getValue()))
