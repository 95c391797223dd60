"""What the commands share in the way of output."""

import json
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from odearena.model.problem import Problem
from odearena.reference.allowance import allowing
from odearena.report.document import Document
from odearena.report.formats.terminal import print_document, printable
from odearena.results.folder import strict_json


def tell(message: str) -> None:
    print(f"odearena: {printable(message)}", file=sys.stderr)


def reference_limit(seconds: float, problem: object) -> AbstractContextManager[None]:
    """Within it, the reference tells how far it has got, and is stopped after that long."""
    return allowing(seconds, lambda progress: tell(f"{problem}: {progress}"))


def tell_notes(problem: Problem) -> None:
    for note in problem.notes:
        tell(f"note: {note}")


def show_saved(document: Document, folder: Path) -> None:
    print_document(document)
    print(printable(f"Saved in {folder}; the page is {folder / 'report.html'}"))


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(strict_json(document), indent=2))


def unidentifiable_lines(groups: list[list[str]]) -> list[str]:
    return [
        f"The data cannot separate {', '.join(names[:-1])} and {names[-1]}."
        if len(names) > 1
        else f"The data say nothing about {names[0]}."
        for names in groups
    ]
