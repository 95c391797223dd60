"""Which tables a run or a study gets; and the plain one, of rows that answer one question."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from odearena.report.document import Number, Table
from odearena.report.evidence import Evidence, Row, distinct, grouped, having
from odearena.report.ranking import ranked, with_ratios
from odearena.report.tables import cells as text
from odearena.report.tables.sweeps import precision_tables, scaling_table, scalings, sweeps
from odearena.store.columns import ERROR_OF
from odearena.store.measurement import on_cores
from odearena.store.study import Study

_LEGEND = (
    "The warm time is the median of n rounds, and ± is half of their interquartile range. The "
    "ratio divides that time by the fastest one, and has its 95% interval in brackets. The first "
    "call includes building and compiling. Work counts the steps of the forward solve at the "
    "guess, or else all evaluations of the rate. Memory is what one warm call adds.",
    "Errors are relative, and are measured against an independent reference. An error of < floor "
    "is smaller than the reference's own. The gap is how far a fit ends from the reference's "
    "optimum. An inaccurate row finished without complaint, but its answer is too far off. It is "
    "silently wrong if a tighter tolerance does not correct it.",
    "Only rows that are ok have a rank. A rank with = is a tie, and a range such as 2–4 means that "
    "the times are too close to tell apart.",
)
_TUNED = (
    "Each backend has the loosest tolerance at which it reaches the error in the table's title. A "
    "fit or a training has the tolerance of its gradient."
)
_FIXED = (
    "The same tolerance gives each library another error. In a table for one tolerance, a row "
    "whose error is over 100 times that tolerance ranks below any that is ten times as accurate."
)
_DROPPED = (
    "A dropped backend was too far behind in a first try to be worth timing, or does not suit the "
    "model. A time with ≈ comes from that try, and may be off by a factor of two."
)
_IN_TURNS = (
    "The ratios come from processes that took turns on the machine. They are more reliable than "
    "the warm times, so dividing those may give a slightly different figure."
)
_APART = (
    "Some rows were not timed in turns with the others. Their ratios have 99% intervals, which "
    "reach a factor of 2.4 on either side if each row had one process."
)
_POINTS = (
    "A gradient's time is the mean over the guess and a few points that a fit passes through, and "
    "its error is that of the worst point."
)
_SAMPLED = (
    "Where there are many experiments, a row's time is that of all of them, and its error is that "
    "of a sample of them, solved among the others."
)
_TRAIN = (
    "In a training, the warm time is that of one step, and the error is that of the gradients in "
    "the first and the last step. The reference computes the held-out loss. The time to the target "
    "comes from one training, and includes the first call."
)
_ONE_CORE = (
    "A small solve can be much faster in a process that is held to one core from its start, as "
    "these were. To get the same times on Linux, start Python as `taskset -c 0 python`."
)
_UNSCORED = (
    "An unscored row was timed, but there is no reference to say whether it is right, so it has no "
    "rank. Its disagreement is the median relative distance of its answer from the other backends'."
)
_MOST_TOLERANCES = 3  # with more, the sweep's tables stand for all but the first
_OPTIONAL = (
    "tol",
    "ratio",
    "× baseline",
    "its ratio",
    "disagreement",
    "work",
    "memory",
    "validation RMSE",
    "batched by",
    "peak memory",
)
_WORDS = ("backend", "status", "quantity", "intervals", "varied")
_COUNTS = ("fits", "ok", "datasets", "lost", "inaccurate", "members")


def legend_for(rows: list[Row]) -> list[str]:
    warm = [row["timings"]["median_s"] for row in having(rows, status="ok")]
    lines = {
        _TUNED: bool(having(rows, is_tuned=True)),
        _FIXED: bool(having(rows, is_tuned=False)),
        _DROPPED: bool(having(rows, status="dropped")),
        _IN_TURNS: any(each.partners for each in warm),
        _APART: any(not each.samples for each in warm),
        _POINTS: any((row["points"] or 0) > 1 for row in rows),
        _SAMPLED: any(row["scored_members"] for row in rows),
        _TRAIN: bool(having(rows, measure="train")),
        _ONE_CORE: bool(having(rows, cores=on_cores(1))),
        _UNSCORED: bool(having(rows, status="unscored")),
    }
    return [*_LEGEND, *(line for line, applies in lines.items() if applies)]


def comparisons(evidence: Evidence) -> Iterator[tuple[str, Table]]:
    """Each with its subject. Family by family, and within one problem by problem."""
    for family in grouped(evidence.rows, "family"):
        for rows in grouped(family, "problem"):
            yield from ((rows[0]["problem"], each) for each in _of_problem(rows, evidence.target))
        yield from ((each.subject, scaling_table(each)) for each in scalings(family))


def ranked_together(rows: list[Row]) -> Iterator[list[Row]]:
    """The rows of each plain table of one problem."""
    for alike in grouped(rows, "setup", "apart", "measure", "search", "dtype", "batch"):
        yield from grouped(having(alike, is_tuned=True), "accuracy")
        tables = grouped(having(alike, is_tuned=False), "tol")
        is_scored_gradient = alike[0]["measure"] == "gradient" and not having(
            alike, status="unscored"
        )
        swept = is_scored_gradient and len(tables) > _MOST_TOLERANCES
        yield from tables[:1] if swept else tables


def _of_problem(rows: list[Row], target: float | None) -> Iterator[Table]:
    yield from map(_comparison, ranked_together(rows))
    yield from map(_training, grouped((row for row in rows if row["epoch_s"]), "setup"))
    for sweep in sweeps(rows, target):
        yield from precision_tables(sweep, target)


def _training(rows: list[Row]) -> Table:
    cells = [
        {
            **{name: row[name] for name in ("backend", "dtype", "status")},
            "epochs": text.count(row["evaluations"]),
            "per epoch": text.seconds(row["epoch_s"]),
            "trajectory RMSE": text.error(row["trajectory_rmse"]),
            "energy drift": text.error(row["energy_drift"]),
        }
        for row in rows
    ]
    return Table(cells, text.WORDS, title=f"the networks' training{rows[0]['on_setup']}")


def _title(rows: list[Row]) -> str:
    first = rows[0]
    if first["apart"]:
        return f"{first['measure']} of the networks' own loss, {first['dtype']}{first['on_setup']}"
    measure = first["measure"]
    if measure == "fit":
        methods = (distinct(having(rows, kind=kind), "optimizer") for kind in ("solver", "network"))
        measure = f"fit ({'; networks: '.join(each[0] for each in methods if each)})"
    if measure == "train":
        sizes = [size for size in distinct(rows, "minibatch") if size]
        measure = f"train ({first['search']}{''.join(f', minibatch {n}' for n in sizes[:1])})"
    batch = f", batch {first['batch']}" if first["batch"] > 1 else ""
    accuracy = first["accuracy"]
    if first["is_tuned"] and first["measure"] in ("fit", "train"):
        accuracy = f"gradient {accuracy}"
    return f"{measure}, {first['dtype']}, {accuracy}{batch}{first['on_setup']}"


def _comparison(rows: list[Row]) -> Table:
    baseline = text.baseline_of(rows)
    rows = ranked(rows)
    # The reason for a drop is the same in each measure, and stands with the first.
    if rows[0]["measure"] != "gradient" and not any(row["rough_s"] for row in rows):
        rows = [row for row in rows if row["status"] != "dropped"] or rows
    cold = [row for row in having(rows, status="ok") if "first_call_s" in row["timings"]]
    firsts = {row["key"]: text.over_the_fastest(row) for row in with_ratios(cold, "first_call_s")}
    cells = [
        _cells(row, baseline, firsts.get(row["key"], "") if len(cold) > 1 else "") for row in rows
    ]
    targets = [
        f"the held-out loss starts at {row['initial_held_out_loss']:.3g}, and the target is "
        f"{row['target_loss']:.3g}"
        for row in rows
        if row["target_loss"]
    ]
    notes = [*targets[:1], *text.ties(rows), *text.reasons(rows, rows)]
    return Table(cells, text.WORDS, _OPTIONAL, _title(rows), notes)


def _cells(row: Row, baseline: Row | None, first_call_ratio: str) -> dict[str, str]:
    cells = {name: row[name] for name in ("rank", "backend", "status")} | {
        "tol": text.tolerance(row) if row["is_tuned"] else "",
        "warm": text.warm(row),
        "±": text.spread(row),
        "n": text.count(row["rounds"]),
        "ratio": text.over_the_fastest(row),
        "× baseline": text.multiple(row, baseline),
        "first call": text.seconds(row["first_call_s"]) if row["cold"] else "",
        "its ratio": first_call_ratio,
        ERROR_OF[row["measure"]].replace("_", " "): text.main_error(row),
        "disagreement": text.error(row["disagreement"]),
    }
    cells["batched by"] = row["batching"] or ""
    if row["measure"] == "train":
        return cells | {
            "held-out loss": text.error(row["held_out_loss"]),
            "to the target": text.seconds(row["time_to_target_s"]),
            "memory": text.memory(row),
            "peak memory": text.megabytes(row["peak_memory_mb"]),
        }
    if row["measure"] != "fit":
        return cells | {"work": text.work(row), "memory": text.memory(row)}
    return cells | {
        "recovery error": text.error(row["recovery_error"]),
        "validation RMSE": text.error(row["validation_rmse"]),
        "evals": text.count(row["evaluations"]) if row["median_s"] else "",
    }


def study_tables(study: Study) -> Iterator[Table]:
    for key, title in study.about["shown"].items():
        if key in study.tables:
            rows = study.tables[key].to_dict("records")
            cells = [
                {
                    _heading(str(k)): _cell(str(k), value)
                    for k, value in row.items()
                    if k != "reason"
                }
                for row in rows
            ]
            reasons = [f"{row['backend']}: {row['reason']}" for row in rows if row.get("reason")]
            yield Table(cells, _WORDS, (), title, reasons)


def _heading(column: str) -> str:
    """One with a space in it has a user's name, which stays as it is."""
    return column if " " in column else column.replace("_", " ")


def _cell(column: str, value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, str):
        return value
    if column.endswith("%") or column == "calibration_error":
        return Number(f"{value:.1%}", 100 * value, "%")
    if column.endswith("error"):
        return Number(f"{100 * value:.3g}%" if value < 10 else f"{value:.0%}", 100 * value, "%")
    exact = column in ("estimate", "lower", "upper", "truth", "value", *_COUNTS)
    return Number(f"{value:.6g}" if exact else f"{value:.3g}", value)
