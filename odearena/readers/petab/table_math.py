"""Formulas in PEtab's tables. Its own parser reads them, and nothing is run as code."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from odearena.readers.petab.files import Row
from odearena.readers.petab.formula import TIME, Formula
from odearena.readers.petab.limits import FORMULA_CHARACTERS

IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_RESERVED = ("inf", "nan", "true", "false")
# SymPy's classes, where MathML's name is not theirs in lower case.
_NAMES = {
    "Add": "plus",
    "Mul": "times",
    "Pow": "power",
    "log": "ln",
    "StrictLessThan": "lt",
    "LessThan": "leq",
    "StrictGreaterThan": "gt",
    "GreaterThan": "geq",
    "Equality": "eq",
    "Unequality": "neq",
}


def table_formula(
    row: Row, column: str, aliases: Mapping[str, str], text: str | None = None
) -> Formula:
    """Of that cell, or of the `text` that is part of it."""
    given = row.required(column) if text is None else text

    def symbol(formula: Formula, name: str) -> int:
        return formula.symbol(TIME if name == "time" else aliases.get(name, name))

    def build(formula: Formula) -> int:
        # Most cells are one number or one name, for which SymPy is slow to import.
        with suppress(ValueError):
            if "_" not in given and math.isfinite(value := float(given)):
                return formula.constant(value)
        if IDENTIFIER.fullmatch(given) and given.lower() not in _RESERVED:
            return symbol(formula, given)
        if len(given) > FORMULA_CHARACTERS:
            raise formula.error(
                f"it is over the limit of {FORMULA_CHARACTERS:,} characters; "
                "make it an assignment rule of the model"
            )
        try:
            parsed = _parsed(given)
        except (
            ValueError,
            TypeError,
            AssertionError,
            ArithmeticError,
            NotImplementedError,
        ) as error:
            cause = str(error).partition(" expecting ")[0]
            raise formula.error(f"{given!r:.80} is no valid formula: {cause[:120]}") from None

        def node(part: Any) -> int:
            kind = type(part).__name__
            if part.is_Symbol:
                return symbol(formula, part.name)
            if kind in ("BooleanTrue", "BooleanFalse"):
                return formula.constant(bool(part))
            if part.is_Atom:
                if not part.is_extended_real:
                    raise formula.error(f"{given!r:.80} has no real value")
                return formula.constant(float(part))
            if kind == "Piecewise":
                return formula.call("piecewise", *(node(x) for pair in part.args for x in pair))
            args = [*map(node, part.args)]
            if kind == "ITE":
                return formula.call("piecewise", args[1], args[0], args[2])
            name = re.sub(r"^a(?=(sin|cos|tan|sec|csc|cot)h?$)", "arc", kind.lower())
            return formula.call(_NAMES.get(kind, name), *args)

        return formula.as_number(node(parsed))

    return Formula.of(row.place(column), build)


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Any:
    from odearena.readers.petab.grammar import parsed

    # Version 1 once allowed a ** b, .5 and 2.
    text = re.sub(r"(?<![\w.])\.(?=\d)", "0.", re.sub(r"(?<=\d)\.(?!\d)", ".0", text))
    return parsed(text.replace("**", "^"))
