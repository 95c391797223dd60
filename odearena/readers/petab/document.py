"""The YAML file of a PEtab problem, as plain data."""

from pathlib import Path
from typing import Any

import yaml

from odearena.base.errors import InputError
from odearena.readers.petab.limits import YAML_BYTES, YAML_ENTRIES
from odearena.readers.text import read_text


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._entries = 0
        self._sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts the entries, since a few aliases of aliases can stand for billions."""
        mark = self.get_mark()
        before = self._entries
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias:  # one that lies inside its own anchor has no size yet, and never ends
            self._entries += self._sizes.get(node, YAML_ENTRIES)
        else:
            self._entries += 1
            self._sizes[node] = self._entries - before
        if self._entries > YAML_ENTRIES:
            cause = (
                f"with its aliases written out, it is over the limit of {YAML_ENTRIES:,} entries"
            )
            raise yaml.MarkedYAMLError(None, None, cause, mark)
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would let a repeated key replace the first."""
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                cause = f"{key.value} is given twice"
                raise yaml.MarkedYAMLError(None, None, cause, key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_document(path: Path) -> dict[str, Any]:
    try:
        document = yaml.load(read_text(path, YAML_BYTES), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"{path}: {line}cannot be read as YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as YAML: {error}") from None
    if not isinstance(document, dict) or "format_version" not in document:
        raise InputError(f"{path}: is no PEtab problem, since it has no format_version")
    return with_text_keys(document)


def with_text_keys(entries: dict[Any, Any]) -> dict[str, Any]:
    return {str(key): value for key, value in entries.items()}
