"""Writes the tables between the manual's `excerpt` marks from results/. --check only compares."""

import re
import sys
from math import degrees
from pathlib import Path

from odearena.report.answer import answers, overview
from odearena.report.document import Table
from odearena.report.evidence import DEFAULT_TARGET, Row, distinct, gathered, grouped, having
from odearena.report.formats.markdown import markdown_table
from odearena.report.ranking import at_target, shown_error
from odearena.report.tables.cells import seconds
from odearena.report.tables.sweeps import scaling_table, scalings, sweeps
from odearena.store.run import Run
from odearena.store.study import Study

ROOT = Path(__file__).parents[1]
MARKS = re.compile(r"(<!-- excerpt: (\w+) -->\n).*?(<!-- end -->)", re.S)


def timed(row: Row) -> str:
    ok = row["status"] == "ok"
    return f"{seconds(row['median_s'])} ({shown_error(row):.0e})" if ok else str(row["status"])


def library(row: Row) -> str:
    return "baseline" if row["is_baseline"] else str(row["backend"].split("-")[0])


def headline(sweep: list[Row]) -> Table:
    colds = {row["backend"]: row["first_call_s"] for row in having(sweep, cold=True)}
    reached = sorted(
        having(at_target(sweep, DEFAULT_TARGET), status="ok"), key=lambda r: r["median_s"]
    )
    libraries = grouped((row | {"library": library(row)} for row in reached), "library")
    cells = [
        {
            "backend": row["backend"] + ", the baseline" * row["is_baseline"],
            "warm": seconds(row["median_s"]),
            "gradient error": f"{shown_error(row):.0e}",
            "first call": seconds(colds[row["backend"]]),
        }
        for row, *_ in libraries
    ]
    return Table(cells, ["backend"])


def at_equal_error(swept: list[list[Row]]) -> Table:
    best = [row for sweep in swept for row in at_target(sweep, DEFAULT_TARGET)]
    cells = [
        {"backend": own[0]["backend"]} | {row["problem"]: timed(row) for row in own}
        for own in grouped(best, "backend")
    ]
    return Table(cells, ["backend"])


def coverage(study: Study) -> Table:
    held = study.tables["coverage"].pivot_table("95%", "backend", "quantity")
    cells = [
        {"backend": row["backend"], "data sets": str(row["datasets"])}
        | {name: f"{held[name][row['backend']]:.1%}" for name in ("g_over_L", "c", "trajectory")}
        for row in study.tables["summary"].to_dict("records")
    ]
    return Table(cells, ["backend"])


def robustness(study: Study) -> Table:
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


def excerpts() -> dict[str, Table]:
    evidence = gathered([Run.load(ROOT / "results" / "full")])
    rows = having(evidence.rows, setup=distinct(evidence.rows, "setup")[0])  # the CPU's
    swept = list(sweeps(rows, None))
    found = list(answers(evidence))
    studies = ROOT / "results" / "networks"
    return {
        "headline": headline(next(each for each in swept if each[0]["problem"] == "pendulum")),
        "overview": overview(found),
        "accuracy": at_equal_error(swept),
        "paying": Table(
            [
                {"problem": answer.title, "when compiling pays": verdict.text}
                for answer in found
                for verdict in answer.verdicts
                if verdict.label == "Compiling pays" and "overtake" in verdict.text
            ]
        ),
        **{each.axis: scaling_table(each) for each in scalings(rows)},
        "coverage": coverage(Study.load(studies / "calibration")),
        "robustness": robustness(Study.load(studies / "robustness")),
    }


if __name__ == "__main__":
    tables, outdated = excerpts(), []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        old = page.read_text(encoding="utf-8")
        new = MARKS.sub(lambda at: f"{at[1]}\n{markdown_table(tables[at[2]])}\n\n{at[3]}", old)
        if new != old and "--check" in sys.argv:
            outdated.append(page.name)
        elif new != old:
            page.write_text(new, encoding="utf-8")
    sys.exit(f"Run scripts/excerpts.py for {', '.join(outdated)}" if outdated else 0)
