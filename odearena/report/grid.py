"""What a report on many problems opens with: a grid for the page, and a table for the terminal."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from odearena.report.advice import named
from odearena.report.document import Answer, Grid, GridCell, GridRow, Table
from odearena.report.evidence import Evidence, Row, distinct, having, silently_wrong
from odearena.report.kinds import kind_of, size_of
from odearena.report.recommendation import TOTAL
from odearena.report.rivals import Rivals, rivals_in
from odearena.report.slowdowns import MEANINGS, by_library
from odearena.report.tables.cells import duration

_FEW = 3  # problems, whose answers need no grid
_ROUGH = (
    "A figure with ≈ comes from a first try. It leaves out that library's compiling, may be "
    "off by a factor of two, and may be for a larger error than the target."
)
_WRONG_SIBLING = (
    "† Another backend of that library gave a wrong answer without any warning. The problem's "
    "answer names it."
)


class Entry(NamedTuple):
    """A problem's main answer on one machine, with the rows that it rests on."""

    answer: Answer
    rivals: Rivals
    cells: dict[str, GridCell]


def entries_for(evidence: Evidence, answers: Sequence[Answer]) -> list[Entry]:
    """One for each main answer, in their order. There are none if the problems are few."""
    if len({answer.problem for answer in answers}) <= _FEW:
        return []
    by_title = {}
    for rivals in rivals_in(evidence):
        first = rivals.rows[0]
        by_title[first["problem"] + first["on_setup"]] = rivals
    return [
        Entry(answer, by_title[answer.title], by_library(by_title[answer.title]))
        for answer in answers
        if not answer.aside
    ]


def grid(entries: Sequence[Entry]) -> Grid | None:
    """The grid, unless no library was tried."""
    if not any(entry.cells for entry in entries):
        return None
    work = _shared_work(entries)
    kinds: dict[str, list[GridRow]] = {}
    for answer, rivals, cells in entries:
        description = rivals.rows[0]["about"].get("description", "")
        facts = [size_of(rivals.rows)]
        if not work:
            facts.append(rivals.work)
        size = "; ".join(filter(None, facts))
        row = GridRow(answer, description, size, cells)
        kinds.setdefault(kind_of(rivals.rows).value, []).append(row)
    caption = (
        "Find the kind of model that is most like yours. A cell says how many times as long that "
        f"library takes as the best one, for {work or 'the work in its row'}, compiling included. "
        "Each library is shown by its best backend."
    )
    cells_shown = [cell for entry in entries for cell in entry.cells.values()]
    libraries = _best_first(entries)
    notes = list(_notes(cells_shown))
    if len(cells_shown) < len(entries) * len(libraries):
        notes.append("A library without an entry was not tried on that problem.")
    return Grid(libraries, kinds, caption, notes)


def overview(entries: Sequence[Entry]) -> Table | None:
    """The recommendation for each problem and the next library, in about 100 columns."""
    if not entries:
        return None
    machines = distinct((entry.rivals.rows[0] for entry in entries), "hardware")
    lines = []
    last_kind = None
    for entry in entries:
        kind = kind_of(entry.rivals.rows)
        if kind is not last_kind:
            lines.append({"problem": kind.value})
        last_kind = kind
        lines.append(_overview_line(entry, machines))
    work = _shared_work(entries) or "the work in its answer"
    title = f"What to use, and its time for {work}, compiling included"
    notes = list(_warnings(entries))
    if len(machines) > 1:
        notes += [f"Machine {number} is {name}." for number, name in enumerate(machines, 1)]
    return Table(lines, ["problem", "on", "use", "next library"], ["on"], title, notes)


def _where(row: Row, machines: list[str]) -> str:
    """A short name for the row's setup, or "" if the report has only one."""
    if not row["on_setup"]:
        return ""
    device = "GPU" if row["device"] == "gpu" else row["cores"] or "CPU"
    if len(machines) == 1:
        return device
    return f"machine {machines.index(row['hardware']) + 1}, {device}"


def _overview_line(entry: Entry, machines: list[str]) -> dict[str, str]:
    line = {"problem": f"  {entry.answer.problem}", "on": _where(entry.rivals.rows[0], machines)}
    choice = entry.rivals.recommendation.choice
    if not choice:
        return line | {"use": "none"}
    line["use"] = choice["backend"]
    line["tol"] = f"{entry.rivals.tolerance_for(choice):g}"
    line["time"] = duration(choice[TOTAL])
    others = [
        (cell.slowdown, f"{library} {cell.text}")
        for library, cell in entry.cells.items()
        if cell.slowdown and cell.tone != "best"
    ]
    line["next library"] = min(others)[1] if others else ""
    return line


def _warnings(entries: Sequence[Entry]) -> Iterator[str]:
    for answer, rivals, _ in entries:
        if wrong := distinct(silently_wrong(having(rivals.plain, kind="solver")), "backend"):
            yield f"Silently wrong on {answer.title}: {named(wrong)}."


def _shared_work(entries: Sequence[Entry]) -> str:
    """The work that all the answers are about, or "" if they differ."""
    works = {entry.rivals.work for entry in entries}
    return works.pop() if len(works) == 1 else ""


def _best_first(entries: Sequence[Entry]) -> list[str]:
    """The libraries by their number of wins, and then by their typical slowdown."""
    wins: Counter[str] = Counter()
    slowdowns: dict[str, list[float]] = {}
    for entry in entries:
        for library, cell in entry.cells.items():
            wins[library] += cell.tone == "best"
            slowdowns.setdefault(library, []).append(cell.slowdown or math.inf)
    return sorted(slowdowns, key=lambda library: (-wins[library], median(slowdowns[library])))


def _notes(cells: Sequence[GridCell]) -> Iterator[str]:
    """Explains the signs and the words that these cells have."""
    texts = {cell.text for cell in cells}
    if any(text.startswith("≈") for text in texts):
        yield _ROUGH
    if any(cell.has_wrong_sibling for cell in cells):
        yield _WRONG_SIBLING
    for word, meaning in MEANINGS.items():
        if word in texts:
            yield f"“{word}” means that {meaning}."
