"""The mathematics of an SBML model, as libSBML gives it."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import libsbml

from odearena.base.errors import suggest
from odearena.readers.petab.formula import TIME, Formula
from odearena.readers.petab.limits import EXPANDED_TERMS, TERMS_PER_CALL

_OPERATORS = {
    libsbml.AST_PLUS: "plus",
    libsbml.AST_MINUS: "minus",
    libsbml.AST_TIMES: "times",
    libsbml.AST_DIVIDE: "divide",
    libsbml.AST_POWER: "power",
}
_CHAINED = (libsbml.AST_PLUS, libsbml.AST_TIMES)
_REFUSED = {libsbml.AST_FUNCTION_DELAY: "delay", libsbml.AST_FUNCTION_RATE_OF: "rateOf"}


class MathML:
    """Writes the model's functions out in place, within one limit for all of its formulas."""

    def __init__(self, model: Any) -> None:
        self._functions = {each.getId(): each for each in model.getListOfFunctionDefinitions()}
        self._terms_left = EXPANDED_TERMS

    def node(self, formula: Formula, tree: Any, local: Mapping[str, int]) -> int:
        """The `local` names hide the model's."""
        if tree is None:
            raise formula.error("it has no formula")

        def node(part: Any, bound: Mapping[str, int]) -> int:
            if bound is not local:
                self._count(formula)
            kind = part.getType()
            name = part.getName()
            if kind in _REFUSED:
                raise formula.error(f"SBML's {_REFUSED[kind]} function is not supported")
            if kind == libsbml.AST_NAME_TIME:
                return formula.symbol(TIME)
            if kind == libsbml.AST_NAME:
                return bound[name] if name in bound else formula.symbol(name)
            if part.isNumber() or part.isConstant():
                return formula.constant(_value(part))
            args = [node(child, bound) for child in _operands(part)]
            if kind == libsbml.AST_FUNCTION:
                if bound is local:
                    self._terms_left += TERMS_PER_CALL
                return called(name, *args)
            return formula.call(_OPERATORS.get(kind, name), *args)

        @cache
        def called(name: str, *args: int) -> int:
            if (function := self._functions.get(name)) is None or not function.getBody():
                raise formula.error(f"unknown function {name!r}; {suggest(name, self._functions)}")
            names = [function.getArgument(k).getName() for k in range(function.getNumArguments())]
            if len(names) != len(args):
                cause = f"{name} takes {len(names)} argument(s), and is given {len(args)}"
                raise formula.error(cause)
            return node(function.getBody(), dict(zip(names, args, strict=True)))

        return node(tree, local)

    def _count(self, formula: Formula) -> None:
        self._terms_left -= 1
        if self._terms_left < 0:
            raise formula.error(
                f"written out, the model's functions are over the limit of {EXPANDED_TERMS:,} terms"
            )


def _operands(part: Any) -> list[Any]:
    """libSBML nests a sum or a product of n terms n deep, and this undoes that."""
    kind = part.getType()
    later = []
    while kind in _CHAINED and part.getNumChildren() == 2 and part.getChild(0).getType() == kind:
        later.append(part.getChild(1))
        part = part.getChild(0)
    return [*map(part.getChild, range(part.getNumChildren())), *reversed(later)]


def _value(part: Any) -> float:
    if part.getType() == libsbml.AST_REAL_E:  # libSBML multiplies, which can cost the last bit
        return float(f"{part.getMantissa():.17f}e{part.getExponent()}")
    exact = {libsbml.AST_CONSTANT_PI: math.pi, libsbml.AST_CONSTANT_E: math.e}
    return float(exact.get(part.getType(), part.getValue()))
