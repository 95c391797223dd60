"""Has libSBML read an SBML file, and refuses one of which it would leave a part out."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.parsers import expat

import libsbml

from odearena.base.errors import InputError
from odearena.readers import limits
from odearena.readers.petab.limits import OPERANDS, XML_DEPTH
from odearena.readers.text import read_text

_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>'
# libSBML leaves out whatever it cannot read. These errors lose nothing that is solved.
_HARMLESS = (
    *range(10401, 10405),  # annotations
    *range(10801, 10806),  # notes
    libsbml.InvalidSBOTermSyntax,
    libsbml.InvalidMetaidSyntax,
    libsbml.InvalidUnitIdSyntax,
    libsbml.IncorrectOrderInModel,
    libsbml.EmptyListElement,
    libsbml.EmptyListInReaction,
    libsbml.EmptyListInKineticLaw,
    libsbml.RequiredPackagePresent,  # which is checked by its use
)
_UNSAID = re.compile(r"required attribute '(constant|reversible|fast|boundary\w+|hasOnly\w+)'")


def read_sbml_document(path: Path) -> Any:
    text = read_text(path, limits.DATA_BYTES)
    if found := re.search(r"<!(DOCTYPE|ENTITY)\b", text):
        raise InputError(
            f"{path}: line {1 + text.count(chr(10), 0, found.start())}: a document type or an "
            "entity is declared here; SBML has neither, and external entities are not followed"
        )
    # It is decoded, whatever it declares. libSBML would put its own declaration on a new line.
    text = _DECLARATION + re.sub(r"<\?xml\s.*?\?>", "", text, count=1)
    _check_nesting(path, text)
    document = libsbml.readSBMLFromString(text)
    for error in map(document.getError, range(document.getNumErrors())):
        is_harmless = error.getErrorId() in _HARMLESS or _UNSAID.search(error.getMessage())
        if error.isFatal() or (error.isError() and not is_harmless):
            _, *details = error.getMessage().split("\n ", 1)  # after the rule comes the case
            cause = " ".join("".join(details).split())[:200] or error.getShortMessage()
            raise InputError(f"{path}: line {error.getLine()}: is not valid SBML: {cause}")
    if document.getModel() is None:
        raise InputError(f"{path}: has no SBML model")
    namespaces = document.getNamespaces()
    for k in range(namespaces.getNumNamespaces() if document.getLevel() > 2 else 0):
        uri = namespaces.getURI(k)
        prefix = namespaces.getPrefix(k)
        is_used = re.search(rf"[<\s]{re.escape(prefix)}:(?!required\b)", text)
        if prefix and is_used and "/core" not in uri and document.getPackageRequired(uri):
            raise InputError(
                f"{path}: line {document.getLine()}: the SBML package {prefix} is not supported"
            )
    return document


def _check_nesting(path: Path, text: str) -> None:
    parser = expat.ParserCreate()
    children = [0]  # so far, of the document and of each element that is open

    def error(cause: str) -> InputError:
        return InputError(f"{path}: line {parser.CurrentLineNumber}: {cause}")

    def enter(*_: object) -> None:
        children[-1] += 1
        children.append(0)
        if len(children) > XML_DEPTH + 1:
            raise error(f"its elements are nested over the limit of {XML_DEPTH:,} levels")

    def leave(name: str) -> None:
        if children.pop() > OPERANDS + 1 and name.endswith("apply"):
            raise error(f"an operation is over the limit of {OPERANDS:,} operands")

    parser.StartElementHandler = enter
    parser.EndElementHandler = leave
    with suppress(expat.ExpatError):  # libSBML stops there too, and says why
        parser.Parse(text, True)
