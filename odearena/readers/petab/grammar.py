"""PEtab's own parser of formulas, held to the numbers that floating point has."""

import re
import sys
from typing import Any

from petab.v1.math import sympify


class _Visitor(sympify.MathVisitorSympy):  # type: ignore[misc]
    """SymPy works constants out at any size, and would never finish with 9^9^9^9."""

    def visitNumber(self, context: Any) -> Any:
        if re.search(r"[eE][-+]?0*[1-9]\d{3}", context.getText()):
            raise ValueError("an exponent is beyond the range of floating point")
        return super().visitNumber(context)

    def visit(self, tree: Any) -> Any:
        value = super().visit(tree)
        factor = value.args[0] if getattr(value, "is_Mul", False) else value
        if getattr(factor, "is_Float", False) and abs(factor) > sys.float_info.max:
            raise ValueError("a number in it is beyond the range of floating point")
        return value


def parsed(text: str) -> Any:
    """The formula as SymPy's expression."""
    lexer = sympify.PetabMathExprLexer(sympify.InputStream(text))
    parser = sympify.PetabMathExprParser(sympify.CommonTokenStream(lexer))
    for each in (lexer, parser):
        each.removeErrorListeners()
        each.addErrorListener(sympify.MathErrorListener())
    return sympify.bool2num(_Visitor().visit(parser.petabExpression()))
