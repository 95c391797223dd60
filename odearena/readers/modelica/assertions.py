"""What a Modelica model asserts, in the words that a failure is reported with."""

import re

from odearena.readers.modelica.flat import Flat, Tree
from odearena.readers.modelica.translate import Translator

_LONGEST_MESSAGE = 200
_STATEMENT = re.compile(rb"assert\b|for\b|\w+\s+in\b")


def described(flat: Flat, translate: Translator, source: Tree) -> str:
    """One from a library has no line in the model's own file. One in a loop has the loop's."""
    start = _STATEMENT
    if label := source.get("declares"):
        name = re.findall(r"[^\W\d]\w*", label)[-1]
        start = re.compile(rb"[\w.]+\s[^;]*?\b%s\b" % name.encode())
    place = flat.place(source) if flat.is_own(source, start) else str(flat.file)
    component = source.get("origin", {}).get("ComponentEquation", {}).get("component")
    owner = f" of {component}" if component else ""
    message = " ".join(_message(translate, source["message"]).split())[:_LONGEST_MESSAGE]
    return f'{place}: the assertion "{message}"{owner} fails'


def _message(translate: Translator, tree: Tree) -> str:
    """Gives an assertion's message, with dots in place of any part that is computed."""
    if "Binary" in tree:
        return "".join(_message(translate, tree["Binary"][side]) for side in ("lhs", "rhs"))
    return translate.text(tree) or "..."
