"""Functions that are made from text, and that keep their text so that they can be exported."""

from collections.abc import Callable, Mapping
from typing import Any


def function_of(source: str, names: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """Compiles the text of one `def`, and gives that function.

    Args:
        source: The whole definition. It is run, so it must hold no unchecked text of the user's.
        names: The global names that it uses, such as modules and arrays.

    Returns:
        The function, whose attribute `source` is the text that `odearena export` writes for it.
    """
    defined: dict[str, Any] = {}
    exec(compile(source, "<model>", "exec"), dict(names or {}), defined)
    (function,) = defined.values()
    function.source = source
    made: Callable[..., Any] = function
    return made
