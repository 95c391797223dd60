"""The sentences with which a problem's answer opens."""

import math
from collections.abc import Iterator

from odearena.report.evidence import Row, distinct, having, measured, silently_wrong
from odearena.report.ranking import ratio, shown_error
from odearena.report.recommendation import TOTAL, Recommendation
from odearena.report.rivals import Rivals
from odearena.report.tables.cells import (
    EQUAL,
    counted,
    duration,
    listing,
    what_resolves,
    with_interval,
)

_MOST_NAMED = 3


def advice(rivals: Rivals) -> str:
    return " ".join(_sentences(rivals))


def _sentences(rivals: Rivals) -> Iterator[str]:
    if choice := rivals.recommendation.choice:
        yield from _choice(choice, rivals)
        yield from _rivalry(rivals)
        yield from _other_work(rivals)
        yield from _passed_over(choice, rivals)
    else:
        yield from _no_choice(rivals)
    wrong_rows = silently_wrong(having(rivals.plain, kind="solver"))
    wrong = distinct(wrong_rows, "backend")
    if wrong and not choice:
        yield f"The reason for {wrong[0]} is that {wrong_rows[0]['own_reason'].rstrip('.')}."
    elif wrong:
        verb = "gives" if len(wrong) == 1 else "give"
        yield f"Avoid {named(wrong)}, which {verb} a wrong answer here without any warning."


def _choice(choice: Row, rivals: Rivals) -> Iterator[str]:
    tol = rivals.tolerance_for(choice)
    yield f"Use {choice['backend']} at tol {tol:g}."
    work = rivals.work
    if rivals.main.target and rivals.measure in ("gradient", "solve"):
        # No error can be known to be smaller than the reference's own.
        work += f" with an error of at most {max(rivals.main.target, shown_error(choice)):.2g}"
    yield f"It takes {duration(choice[TOTAL])} for {work}, compiling included."
    if tol != choice["tol"]:
        yield f"That time is at tol {choice['tol']:g}, which has proved too loose for this problem."


def _rivalry(rivals: Rivals) -> Iterator[str]:
    recommendation = rivals.recommendation
    if recommendation.open:
        rival = recommendation.open[0]
        lead = recommendation.lead_over(rival)
        factor = with_interval(lead, "×")
        yield f"{rival['backend']} takes {factor} as long, which is too close to call."
        yield what_resolves(lead)
    elif equal := distinct(recommendation.equal, "backend"):
        yield f"{named(equal)} {'is' if len(equal) == 1 else 'are'} {EQUAL}."
    elif next_best := recommendation.next_best:
        factor = with_interval(recommendation.lead_over(next_best), "×")
        yield f"The next best, {next_best['backend']}, takes {factor} as long."
    elif having(rivals.plain, status="dropped"):
        yield "The other libraries were far behind, or not accurate enough."
    elif len(distinct(having(rivals.plain, is_baseline=False, kind="solver"), "backend")) > 1:
        yield f"No other library gave a {rivals.subject} that can be recommended."


def _other_work(rivals: Rivals) -> Iterator[str]:
    """Says at how many calls the answer changes."""
    recommendation = rivals.recommendation
    fewer = recommendation.for_fewer
    more = recommendation.for_more
    if fewer:
        work = counted(fewer.calls, rivals.subject)
        yield f"For fewer than {work}, {fewer.row['backend']} is done sooner."
    if more:
        work = counted(more.calls, rivals.subject)
        yield f"For more than {work}, {more.row['backend']} is done sooner."
    if not fewer and not more and _has_clear_lead(recommendation):
        yield "The answer is the same for a single fit as for any larger work."


def _has_clear_lead(recommendation: Recommendation) -> bool:
    choice, *others = recommendation.rows
    is_fastest = all(row["median_s"] > choice["median_s"] for row in others)
    return bool(others) and is_fastest and not recommendation.open and not recommendation.equal


def _passed_over(choice: Row, rivals: Rivals) -> Iterator[str]:
    """A reader of the tables would wonder why a faster row is not the answer."""
    unfit = [row["backend"] for row in rivals.unfit if ratio(row, choice).log < 0]
    if unfit:
        yield f"{_are_faster(unfit)}, but went wrong in a fit or a training at that tolerance."
    alike = {name: choice[name] for name in ("measure", "kind", "accuracy", "status")}
    entered = distinct(rivals.main.rows, "backend")
    less_accurate = [
        row["backend"]
        for row in having(rivals.plain, is_baseline=False, **alike)
        if row["backend"] not in entered and ratio(row, choice).log < 0
    ]
    if less_accurate:
        yield f"{_are_faster(less_accurate)} at this tolerance, but much less accurate."


def _are_faster(backends: list[str]) -> str:
    return f"{named(backends)} {'is' if len(backends) == 1 else 'are'} faster"


def _no_choice(rivals: Rivals) -> Iterator[str]:
    rows = having(rivals.plain, measure=rivals.measure)
    libraries = having(rows, is_baseline=False, kind="solver")
    if not libraries:
        who = "a physics-informed network" if having(rows, kind="network") else "the baseline"
        yield f"No solver library was measured, and {who} is never recommended in the place of one."
    elif having(libraries, status="unscored"):
        yield "No library can be recommended, since there is no reference to score them against."
    elif rivals.main.target and (near := _near_misses(libraries)):
        nearest = min(near, key=shown_error)
        error = shown_error(nearest)
        yield f"No library reaches an error of {rivals.main.target:g}."
        yield f"{nearest['backend']} comes nearest, with {error:.0e}."
        if error < 0.1:
            yield f"`--target-error {10 ** math.ceil(math.log10(error)):g}` compares them there."
    elif needed := [*filter(None, distinct(libraries, "needed_tol"))]:
        yield f"No library gave a right {rivals.subject}, because the tolerance is too loose here."
        yield f"Leave --tol out, or give it {max(needed):g} or less."
    else:
        yield f"No library gave a right {rivals.subject}."


def _near_misses(rows: list[Row]) -> list[Row]:
    answered = [row for row in measured(rows) if row["measure"] in ("gradient", "solve")]
    return [row for row in answered if (row["loose"] or row["status"] == "ok") and shown_error(row)]


def named(backends: list[str]) -> str:
    more = len(backends) - _MOST_NAMED
    return listing([*backends[:_MOST_NAMED], f"{more:,} more"] if more > 1 else backends)
