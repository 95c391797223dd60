"""Finds rows in the published results, for the manual's figures and pictures."""

from functools import cache
from pathlib import Path

from odearena.measures.cell import DEFAULT_TOL
from odearena.report.evidence import Evidence, Row, gathered, grouped, having
from odearena.report.ranking import fastest_first
from odearena.store.run import Run

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SWEEPS = ("advice/sweep", "advice/sweep-stiff")
_LIBRARIES = {"jax": "JAX odeint", "casadi": "CasADi", "scipy": "SciPy"}


@cache
def evidence(part: str = "full") -> Evidence:
    return gathered([Run.load(RESULTS / part)])


def rivals(problem: str, measure: str = "gradient", batch: int = 1) -> list[Row]:
    """Gives rows that took turns with each other, at equal error or at the default tolerance.

    They are those of results/advice if it has any. A library that has no row there keeps the rows
    of the other runs, provided that none of them is `ok`, since those need no turns.
    """
    usual = {"judged_tol": DEFAULT_TOL, "dtype": "float64", "batch": batch, "apart": False}
    wanted = {"problem": problem, "measure": measure, **usual}
    others = having([*evidence().rows, *evidence("petab").rows], **wanted)
    parts = sorted({f"advice/{path.name}" for path in RESULTS.glob("advice/*")} - {*SWEEPS})
    advice = [row for part in parts for row in having(evidence(part).rows, **wanted)]
    if not advice:
        return others
    timed = {library(row) for row in [*advice, *having(others, status="ok")]}
    return [*advice, *(row for row in others if library(row) not in timed)]


def row_of(problem: str, measure: str, backend: str, batch: int = 1) -> Row:
    (row,) = having(rivals(problem, measure, batch), backend=backend)
    if row["status"] != "ok":
        raise SystemExit(f"The manual quotes {problem} {backend}, which is now {row['status']}.")
    return row


def library(row: Row) -> str:
    name = str(row["backend"].split("-")[0])
    return "the baseline" if row["is_baseline"] else _LIBRARIES.get(name, name)


def in_order(rows: list[Row]) -> list[Row]:
    """The ok rows, the fastest first, and then the others."""
    others = [row for row in rows if row["status"] != "ok"]
    return [*fastest_first(having(rows, status="ok")), *others]


def by_library(rows: list[Row]) -> list[Row]:
    """Each library's first row in that order."""
    named = (row | {"library": library(row)} for row in in_order(rows))
    return [own[0] for own in grouped(named, "library")]
