"""Writes the manual's figures from results/.

A mark `<!-- excerpt: NAME ARGUMENTS -->` is followed by what the function of that name gives.
"""

import io
import re
from collections.abc import Callable, Iterator
from math import degrees
from pathlib import Path

from published import PAGES, RESULTS, SWEEPS, by_library, evidence, in_order, rivals, row_of
from rich.console import Console
from tutorials import wrapped

from odearena.report.document import Table
from odearena.report.evidence import Row, distinct, grouped, having, silently_wrong
from odearena.report.formats.markdown import markdown_table
from odearena.report.formats.terminal import print_brief_answer
from odearena.report.ranking import at_target, ratio, shown_error
from odearena.report.recommendation import (
    TOTAL,
    Recommendation,
    calls_to_overtake,
    with_total,
)
from odearena.report.script_answer import script_answer
from odearena.report.script_rivals import script_rivals_in
from odearena.report.summary import summary
from odearena.report.tables.cells import listing, over_the_fastest, seconds, with_interval
from odearena.report.tables.sweeps import sweeps
from odearena.stats.ratios import Ratio
from odearena.store.study import Study

MARKS = re.compile(r"(<!-- excerpt: (.*?) -->).*?(<!-- end -->)", re.S)
SWEEP_TARGET = 1e-6  # the error at which the manual compares the published sweeps


def machine() -> str:
    return listing(distinct(evidence().rows, "hardware"))


def time(problem: str, measure: str, backend: str, column: str = "median_s") -> str:
    return seconds(row_of(problem, measure, backend)[column])


def against(problem: str, measure: str, backend: str, other: str) -> str:
    found = ratio(row_of(problem, measure, backend), row_of(problem, measure, other))
    return with_interval(found, "×")


def slower(problem: str, measure: str, slow: str, fast: str, batch: str = "1") -> str:
    """The same, where the text says which is the faster."""
    first, second = (row_of(problem, measure, name, int(batch)) for name in (slow, fast))
    return _separated(ratio(first, second), problem, slow, fast)


def slower_from_cold(problem: str, slow: str, fast: str) -> str:
    """The same for one fit, with compiling."""
    rows = {name: row_of(problem, "fit", name) for name in (slow, fast)}
    ranked = Recommendation(list(rows.values()), rows, 1).rows
    (first,), (second,) = (having(ranked, backend=name) for name in (slow, fast))
    return _separated(ratio(first, second, TOTAL), problem, slow, fast)


def _separated(found: Ratio, problem: str, slow: str, fast: str) -> str:
    if not found.is_slower:
        raise SystemExit(f"The manual says that {slow} is slower than {fast} on {problem}.")
    return with_interval(found, "×")


def overtakes(problem: str, measure: str, stayer: str, starter: str) -> str:
    """The number of calls after which the one with the longer first call has caught up."""
    slower(problem, measure, starter, stayer)  # exits unless the stayer is the faster when warm
    rows = {name: row_of(problem, measure, name) for name in (stayer, starter)}
    late, soon = (with_total(row, rows, 1) for row in rows.values())
    return f"{calls_to_overtake(late, soon):,}"


def parameters(problem: str) -> str:
    return f"{rivals(problem)[0]['parameters']:,}"


def wrong(problem: str) -> str:
    return listing([f"`{name}`" for name in distinct(silently_wrong(rivals(problem)), "backend")])


def libraries(problem: str, measure: str = "gradient") -> Table:
    return _timed(by_library(rivals(problem, measure)))


def backends(problem: str, measure: str = "gradient") -> Table:
    return _timed(in_order(rivals(problem, measure)))


def _timed(rows: list[Row]) -> Table:
    def cells(row: Row) -> dict[str, str]:
        name = {"backend": row["backend"] + " (baseline)" * row["is_baseline"]}
        if row["status"] != "ok":
            return name | {"warm": row["status"]}
        return name | {
            "warm": seconds(row["median_s"]),
            "ratio": over_the_fastest(row),
            "gradient error": f"{shown_error(row):.0e}",
            "first call": seconds(row["first_call_s"]),
            "to the target loss": seconds(row["time_to_target_s"]),
        }

    return Table([*map(cells, rows)], ["backend"], ["to the target loss"])


def at_equal_error() -> Table:
    swept = [each for part in SWEEPS for each in sweeps(evidence(part).rows, None)]

    def cell(row: Row) -> str:
        if row["status"] == "ok":
            return f"{seconds(row['median_s'])} ({shown_error(row):.0e})"
        return "not reached" if row["loose"] else str(row["status"])

    best = [row for each in swept for row in at_target(each, SWEEP_TARGET)]
    cells = [
        {"backend": own[0]["backend"]} | {row["problem"]: cell(row) for row in own}
        for own in grouped(best, "backend")
    ]
    return Table(cells, ["backend"])


def answer_to_script() -> str:
    """The answer as the command prints it."""
    (rivals_of_script,) = script_rivals_in(evidence("script"))
    printed = io.StringIO()
    print_brief_answer(Console(file=printed, soft_wrap=True), script_answer(rivals_of_script))
    lines = "\n".join(map(wrapped, printed.getvalue().strip().splitlines()))
    return f"\n\n```text\n{lines}\n```\n\n"


def on_gpu() -> Table:
    """Each backend's gradient in float32 on the card, beside its best time on the CPU."""
    rows = having(evidence("gpu").rows, measure="gradient", dtype="float32", status="ok")
    cells = []
    for alike in grouped(rows, "problem", "batch", "backend"):
        on_cpu = having(alike, device="cpu")
        for on_card in having(alike, device="gpu") if len(on_cpu) > 1 else ():
            best = min(on_cpu, key=lambda row: row["median_s"])
            work = f"{on_card['family']}, {on_card['parameters']:,} parameters"
            if on_card["batch"] > 1:
                work = f"{on_card['family']}, a batch of {on_card['batch']:,}"
            cells.append(
                {
                    "work": work,
                    "backend": on_card["backend"],
                    "GPU": seconds(on_card["median_s"]),
                    "CPU": seconds(best["median_s"]),
                    "on": best["cores"],
                    "CPU over GPU": with_interval(ratio(best, on_card)),
                }
            )
    return Table(cells, ["work", "backend", "on"])


def petab() -> Table:
    found = summary(evidence("advice/petab"))
    assert found
    return found.table


def coverage() -> Table:
    study = Study.load(RESULTS / "networks" / "calibration")
    held = study.tables["coverage"].pivot_table("95%", "backend", "quantity")
    cells = [
        {"backend": row["backend"], "data sets": str(row["datasets"])}
        | {name: f"{held[name][row['backend']]:.1%}" for name in ("g_over_L", "c", "trajectory")}
        for row in study.tables["summary"].to_dict("records")
    ]
    return Table(cells, ["backend"])


def robustness() -> Table:
    study = Study.load(RESULTS / "networks" / "robustness")
    by_start = study.tables["factors"].query("varied == 'theta'")
    cells = [
        {"backend": row["backend"], "ok": f"{row['ok']} of {row['fits']}"}
        | {
            f"median g/L error at {degrees(each['value']):.0f}°": f"{each['g_over_L error']:.2%}"
            for each in by_start[by_start["backend"] == row["backend"]].to_dict("records")
        }
        for row in study.tables["summary"].to_dict("records")
    ]
    return Table(cells, ["backend"])


_FUNCTIONS: list[Callable[..., str | Table]] = [
    *(machine, time, against, slower, slower_from_cold, overtakes, parameters, wrong),
    *(libraries, backends, at_equal_error, answer_to_script, petab, coverage, robustness),
    on_gpu,
]


def _filled(mark: re.Match[str]) -> str:
    name, *arguments = mark[2].split()
    found = {each.__name__: each for each in _FUNCTIONS}[name](*arguments)
    text = f"\n\n{markdown_table(found)}\n\n" if isinstance(found, Table) else found
    return f"{mark[1]}{text}{mark[3]}"


def outdated() -> Iterator[tuple[Path, str]]:
    """Each such page, with its right text."""
    for page in PAGES:
        if (new := MARKS.sub(_filled, old := page.read_text(encoding="utf-8"))) != old:
            yield page, new


if __name__ == "__main__":
    for page, text in outdated():
        page.write_text(text, encoding="utf-8")
