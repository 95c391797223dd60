"""What the commands share in the way of output."""

import json
import sys
from typing import Any

from odearena.model.problem import Problem
from odearena.report.terminal import printable
from odearena.results.folder import strict_json


def tell(message: str) -> None:
    print(f"odearena: {printable(message)}", file=sys.stderr)


def tell_notes(problem: Problem) -> None:
    for note in problem.notes:
        tell(f"note: {note}")


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(strict_json(document), indent=2))


def unidentifiable_lines(groups: list[list[str]]) -> list[str]:
    return [
        f"The data cannot separate {', '.join(names[:-1])} and {names[-1]}."
        if len(names) > 1
        else f"The data say nothing about {names[0]}."
        for names in groups
    ]
