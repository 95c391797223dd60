"""What each command writes in its folder, and how to recognise that without a ledger."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from odearena.errors import InputError
from odearena.store.folder import is_ours, safe_name
from odearena.store.formats import read_json

ARCHIVE = "measurements.zip"  # which a published run has in place of measurements/
JOURNAL = "tasks.jsonl"
ROW_FILE = r"[0-9a-f]{16}\.json"
STALE_FILE = r"[0-9a-f]{16}-([0-9a-f]{16}|damaged|early)\.json"
STUDY_TABLES = (
    *("summary", "intervals", "trajectory", "members", "readings"),
    *("coverage", "bias", "datasets", "factors", "fits"),
)
REPORT = ("report.md", "report.html", "figures")
# The names at the top of the folder, besides KIND.json.
CONTENTS = {
    "run": (
        *("results.csv", "benchmark.json", "measurements", ARCHIVE),
        *("curves", "logs", "stale", *REPORT),
    ),
    "study": (JOURNAL, "logs", *REPORT, *(f"{name}.csv" for name in STUDY_TABLES)),
    "report": ("results.csv", "tables", *REPORT),
    "history": ("history.csv", "history.html", "history.md", "figures"),
    "regress": ("base", "head", "logs", "summary.md"),
    "track": ("comparisons", "logs", "summary.md"),
    "bisect": ("comparisons", "logs", "summary.md"),
}
_OWN_NAMES = re.compile(
    rf"measurements/{ROW_FILE}|stale/{STALE_FILE}"
    r"|logs/(.+-[cg]pu-float(32|64)(-batch\d+)?(-\w+-cores?)?|base|head|.+-install)\.log"
)
_FIGURE = re.compile(r"^!\[.*\]\((figures/[^/)]+\.png)\)$", re.MULTILINE)


def recognised(folder: Path) -> Iterator[str]:
    """The files that are plainly odearena's, by their paths from the folder.

    A folder loses its ledger when it is copied without its hidden files, as a CI job's is.
    """
    for kind, contents in CONTENTS.items():
        if not is_ours(marker := folder / f"{kind}.json"):
            continue
        yield marker.name
        tables = read_json(marker).get("tables", STUDY_TABLES)
        others = {f"{name}.csv" for name in STUDY_TABLES if name not in tables}
        yield from (name for name in contents if name not in others)
        for page in {"report.md", "history.md"}.intersection(contents):
            with suppress(OSError):
                text = (folder / page).read_text("utf-8", "replace")
                yield from _FIGURE.findall(text)
                yield from _exported_tables(text)
        for name in contents:
            yield from _recognised_below(folder, name)


def _exported_tables(report: str) -> Iterator[str]:
    """A table's file is named by its number, and by the two headings above it in the report."""
    subject = ""
    number = 0
    for level, heading in re.findall(r"^(###?) (.*)", report, re.MULTILINE):
        if level == "##":
            subject = heading
        else:
            number += 1
            stem = table_stem(number, subject, heading)
            yield from (f"tables/{stem}.{suffix}" for suffix in ("md", "csv", "tex"))


def table_stem(number: int, subject: str, title: str) -> str:
    return f"{number:03}-{safe_name(subject)}-{safe_name(title)}"


def _recognised_below(folder: Path, top: str) -> Iterator[str]:
    for path in (folder / top).rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.name == "run.json" and top in ("base", "head", "comparisons"):
            yield from (f"{Path(name).parent.as_posix()}/{x}" for x in recognised(path.parent))
        elif _OWN_NAMES.fullmatch("/".join(path.parts[-2:])) or (
            top == "curves" and _holds_curves(path)
        ):
            yield name


def _holds_curves(path: Path) -> bool:
    with suppress(InputError, TypeError):
        return {"problem", "time", "columns", "experiments"} <= set(read_json(path))
    return False
