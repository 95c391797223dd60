"""The rows of one run or several, with all that tables and figures need to know of each."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from odearena.store.columns import DEFAULT_TARGETS, tolerance_for
from odearena.store.measurement import MEASURED, NO_TIME_TO_TRY, on_cores
from odearena.store.run import Run

Row = dict[str, Any]  # the columns of results.csv, with None for a gap, and those of `_annotated`

_SAME_ROW = ("problem", "setup", "backend", "measure", "dtype", "accuracy", "batch", "search")
_NO_GPU = "No GPU was measured, so this report cannot say from what size one pays."


@dataclass(frozen=True)
class Evidence:
    runs: Sequence[Run]  # the earliest first
    rows: list[Row]
    target: float | None  # the gradient error that was asked for
    notes: list[str]
    calls: int | None = None  # the work that the user has, if that was stated


def gathered(
    runs: Sequence[Run],
    target: float | None = None,
    calls: int | None = None,
    *,
    problem: str | None = None,
) -> Evidence:
    """Collects the runs' rows. If two runs have a row on the same hardware, the later one counts.

    `target` and `calls` take the place of the runs' own. With `problem`, only its rows are taken.
    """
    runs = sorted(runs, key=lambda run: run.about["started"])
    found: dict[tuple[Any, ...], Row] = {}
    digests: dict[str, list[str]] = {}
    doubled = 0
    for row in (row for run in runs for row in _annotated(run, problem)):
        known = digests.setdefault(row["problem"], [])
        known += [row["problem_digest"]] * (row["problem_digest"] not in known)
        if version := known.index(row["problem_digest"]):
            row |= {name: f"{row[name]} (version {version + 1})" for name in ("problem", "family")}
        doubled += (key := tuple(row[name] for name in _SAME_ROW)) in found
        if key not in found or row["status"] != "unavailable":
            found[key] = row
    rows = list(found.values())
    machines, setups = (len(distinct(rows, name)) for name in ("machine", "setup"))
    for row in rows:  # for the end of a title, what tells it from the others
        where = row["setup"] if machines > 1 else row["cores"] or row["machine"]
        row["on_setup"] = f", on {where}" * (setups > 1)
    changed = [name for name, known in digests.items() if len(known) > 1]
    notes = [
        *dict.fromkeys(note for run in runs for note in run.about.get("notes", [])),
        *[_NO_GPU] * (any(map(is_about_gpu, runs)) and not measured(having(rows, device="gpu"))),
        *filter(None, map(_incomplete, runs)),
        *[f"{doubled} row(s) are in several runs; the latest is shown."] * bool(doubled),
        *(f"{name} differs between the runs, so its versions stand apart." for name in changed),
    ]

    def latest(option: str) -> Any:
        given = (run.about["options"].get(option) for run in reversed(runs))
        return next(filter(None, given), None)

    return Evidence(runs, rows, target or latest("target_error"), notes, calls or latest("calls"))


def of_problems(evidence: Evidence) -> Evidence:
    """The evidence without the rows of scripts, which have an answer and a table of their own."""
    return replace(evidence, rows=having(evidence.rows, is_script=False))


def is_about_gpu(run: Run) -> bool:
    return bool(run.about["options"].get("profile") == "gpu")


def grouped(rows: Iterable[Row], *names: str) -> list[list[Row]]:
    """By those columns, in the order in which they first come."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[name] for name in names), []).append(row)
    return list(groups.values())


def having(rows: Iterable[Row], **values: Any) -> list[Row]:
    return [row for row in rows if all(row[name] == value for name, value in values.items())]


def measured(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["status"] in MEASURED]


def silently_wrong(rows: Iterable[Row]) -> list[Row]:
    """An error that a tighter tolerance mends is no fault of the library."""
    inaccurate = having(rows, status="inaccurate")
    return [row for row in inaccurate if not row["loose"] and not is_wrong_or_loose(row)]


def is_wrong_or_loose(row: Row) -> bool:
    """Whether the row is too far off, and there was no time to see if its tolerance is to blame."""
    is_undecided = row["status"] == "inaccurate" and row["loose"] is None
    return is_undecided and NO_TIME_TO_TRY in row["own_reason"]


def distinct(rows: Iterable[Row], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows))


def _annotated(run: Run, only: str | None) -> list[Row]:
    """Rows are compared within a `setup`: a `machine`, and the `cores` that its workers had.

    The problems of a `family` come from one file, with different options. `search` is the
    optimiser of the run's solvers, or how they were trained.
    `timings` has what the ratios of each time are found from. Rows with the same `accuracy`
    were asked for the same tolerance, or were tuned for the same error.
    """
    about = run.about
    rows = [row for row in run.rows() if only in (None, row["problem"])]
    # A row that was stopped does not name its GPU, but its host's other rows do.
    cards = {r["host"]: r["device_name"] for r in having(rows, device="gpu") if r["device_name"]}
    curves = {problem: file for problem, file in run.curve_files().items() if file.exists()}
    for row in rows:
        backend = about["backends"].get(row["backend"], {})
        if backend.get("framework") == "jax":  # an earlier release stored a figure that is too low
            row["call_memory_mb"] = None
        card = row["device_name"] or cards.get(row["host"], "a GPU")
        machine = f"{card} with " * (row["device"] == "gpu") + row["hardware"]
        stored = run.measurements[row["key"]]
        is_usual = row["device"] == "gpu" and stored.cores == on_cores(None)
        cores = "" if is_usual else stored.cores
        row |= _accuracy_of(row, is_tuned=stored.is_tuned)
        row |= {
            "machine": machine,
            "cores": cores,
            "apart": stored.stands_apart,
            "is_script": bool(stored.identity.get("is_script")),
            "variant": stored.identity.get("variant", ""),
            "setup": f"{cores} of " * bool(cores) + machine,
            "timings": run.timings(row["key"]),
            "outcomes": stored.alike,
            "family": re.sub(r"(:\w+=[^:]*)+$", "", row["problem"]),
            "framework": backend.get("framework"),
            "library": backend.get("library") or row["backend"].partition("-")[0],
            "is_baseline": bool(backend.get("floor")),
            "cold": row["cold"] is not False,
            "search": about["options"]["optimizer"]["name"]
            if row["measure"] == "fit"
            else stored.identity.get("training"),
            "exports": bool(backend.get("exports")),
            "options": about["options"],
            "own_reason": stored.worst.reason,  # with no word of its rivals
            "details": stored.worst.details,
            "about": about["problems"].get(row["problem"], {}),
            "curves": curves.get(row["problem"]),
        }
    return rows


def _accuracy_of(row: Row, *, is_tuned: bool) -> Row:
    """`judged_tol` is the tolerance from which the limits on the row's errors followed."""
    if not is_tuned:
        return {"is_tuned": False, "accuracy": f"tol {row['tol']:g}", "judged_tol": row["tol"]}
    # A row that no machine could take was never tuned.
    target = row["target_error"] or DEFAULT_TARGETS[row["dtype"]]
    return {
        "is_tuned": True,
        "tol": row["tol"] or tolerance_for(target),
        "target_error": target,
        "accuracy": f"error {target:.2g}",
        "judged_tol": tolerance_for(target),
    }


def _incomplete(run: Run) -> str:
    found = run.planned_found
    planned = run.about.get("planned") or 0
    share = f"{found} of its {planned} measurements"
    text = f"The run {run.folder.name} is incomplete: it holds {share}."
    if cut := run.about.get("cut_short"):
        text += f" Its time limit of {cut['time_limit']:g} s was up; --resume measures the rest."
    return text * (found < planned)
