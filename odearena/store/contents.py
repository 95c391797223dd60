"""What each command writes in its folder, and how to recognise that without a ledger."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from odearena.base.errors import InputError
from odearena.store.columns import MEASURES
from odearena.store.folder import is_ours, safe_name
from odearena.store.formats import read_json

ARCHIVE = "measurements.zip"  # which a published run has in place of measurements/
CURVE_KEYS = {"problem", "time", "columns", "experiments"}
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
# odearena's own files take a numbered name if one of these is a user's.
MOVABLE = {f"{name}.csv" for name in STUDY_TABLES}
_OWN_NAMES = re.compile(
    rf"measurements/{ROW_FILE}|stale/{STALE_FILE}"
    r"|logs/(.+-[cg]pu-float(32|64)(-batch\d+)?(-\w+-cores?)?|base|head|.+-install)\.log"
)
_FIGURE = re.compile(r"^!\[.*\]\((figures/[^/)]+\.png)\)$", re.MULTILINE)
_OF_A_HISTORY = re.compile(rf"figures/\d+-.+-({'|'.join(MEASURES)})\.png")
_TITLES = ("# Which solver should I adopt?", "# odearena")


def recognised(folder: Path) -> Iterator[str]:
    """The files that are plainly odearena's, by their paths from the folder.

    A folder loses its ledger when it is copied without its hidden files, as a CI job's is.
    """
    for kind, contents in CONTENTS.items():
        if not is_ours(marker := folder / f"{kind}.json"):
            continue
        yield marker.name
        yield from (name for name in contents if name not in {*MOVABLE, *REPORT})
        yield from (f"{name}.csv" for name in read_json(marker).get("tables", ()))
        for name in contents:
            yield from _recognised_below(folder, name)
        if kind == "history":
            linked = _FIGURE.findall(_text(folder / "history.md"))
            yield from filter(_OF_A_HISTORY.fullmatch, linked)
        elif "report.md" in contents:
            yield from _of_report(folder)


def _of_report(folder: Path) -> Iterator[str]:
    """A user may have linked a picture in report.md, so the page must hold the picture too."""
    page = _text(folder / "report.html")
    if "Content-Security-Policy" in page and "odearena" in page:
        yield "report.html"
    if not (report := _text(folder / "report.md")).startswith(_TITLES):
        return
    yield "report.md"
    yield from _exported_tables(report)
    for name in _FIGURE.findall(report):
        with suppress(OSError):
            if base64.b64encode((folder / name).read_bytes()).decode() in page:
                yield name


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text("utf-8", "replace")
    return ""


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
        has_own_name = _OWN_NAMES.fullmatch(f"{path.parent.name}/{path.name}")
        if has_own_name or (top == "curves" and _holds_curves(path)):
            yield name


def _holds_curves(path: Path) -> bool:
    with suppress(InputError, TypeError):
        return CURVE_KEYS.issubset(read_json(path))
    return False
