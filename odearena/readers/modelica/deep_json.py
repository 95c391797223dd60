"""JSON of any depth. A sum of n terms is nested 2n deep, which the standard decoder refuses."""

import json
import re
from typing import Any

_TOKEN = re.compile(r'[\[\]{}]|"[^"\\]*(?:\\.[^"\\]*)*"|[^\[\]{}",:\s]+')


def loads(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        return _without_recursion(text)


def _without_recursion(text: str) -> Any:
    opened: list[list[Any]] = [[]]  # the items so far; an object has keys and values in turn
    for found in _TOKEN.finditer(text):
        token = found[0]
        if token in ("[", "{"):
            opened.append([])
        elif token == "]":
            items = opened.pop()
            opened[-1].append(items)
        elif token == "}":
            items = opened.pop()
            opened[-1].append(dict(zip(items[::2], items[1::2], strict=True)))
        else:
            opened[-1].append(json.loads(token))
    return opened[0][0]
