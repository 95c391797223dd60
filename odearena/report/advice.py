"""The sentences with which a problem's answer opens."""

from collections.abc import Iterator
from typing import NamedTuple

from odearena.report.evidence import Row, distinct, having, silently_wrong
from odearena.report.ranking import ratio, unbeaten
from odearena.report.rivals import Field, Rivals
from odearena.report.tables.cells import EQUAL, listing, seconds, what_resolves, with_interval
from odearena.stats.ratios import Ratio

_MOST_NAMED = 3


class Lead(NamedTuple):
    """How a field's fastest row stands."""

    first: Row
    equal: list[Row]
    open: list[Row]  # neither equal to it nor slower
    next_best: Row | None
    time: str

    @classmethod
    def of(cls, field: Field) -> "Lead":
        first, *others = field.entrants
        tied = {row["key"] for row in unbeaten(field.entrants, field.time)}
        close = [row for row in others if row["key"] in tied]
        equal = [row for row in close if ratio(row, first, field.time).is_equal]
        open_ = [row for row in close if not ratio(row, first, field.time).is_equal]
        next_best = next((row for row in others if row["key"] not in tied), None)
        return cls(first, equal, open_, next_best, field.time)

    @property
    def backends(self) -> list[str]:
        return distinct([self.first, *self.equal, *self.open], "backend")

    @property
    def is_decided(self) -> bool:
        return not self.open

    def ahead_of(self, other: Row) -> Ratio:
        return ratio(other, self.first, self.time)


def advice(rivals: Rivals) -> str:
    return " ".join(_sentences(rivals))


def _sentences(rivals: Rivals) -> Iterator[str]:
    if rivals.main.rows:
        yield _choice(lead := Lead.of(rivals.main), rivals)
        yield from _less_accurate(lead, rivals)
        yield from _for_fits(lead, rivals)
        yield from _for_training(lead, rivals)
    elif having(rivals.plain, measure=rivals.measure, status="unscored"):
        yield "No backend can be recommended, since none could be scored."
    elif needed := [
        *filter(None, distinct(having(rivals.plain, measure=rivals.measure), "needed_tol"))
    ]:
        yield (
            f"No backend gave a right {rivals.subject}, since the tolerance is too loose for this "
            f"problem. It needs {max(needed):g} or tighter."
        )
    else:
        yield f"No backend gave a right {rivals.subject}."
    if wrong := distinct(silently_wrong(having(rivals.plain, kind="solver")), "backend"):
        yield f"{_named(wrong)} can be silently wrong here."


def _choice(lead: Lead, rivals: Rivals) -> str:
    name, measure = lead.first["backend"], rivals.subject
    if lead.open:
        rival = lead.open[0]
        found = lead.ahead_of(rival)
        return (
            f"Use {_named(lead.backends, 'or')}: which has the faster {measure} is not resolved. "
            f"That of {rival['backend']} takes {with_interval(found, '×')} as long as {name}'s, "
            f"and {what_resolves(found)}."
        )
    gain = ""
    if best := lead.next_best:
        factor = with_interval(lead.ahead_of(best), "×")
        gain = f"{factor} as fast as {best['backend']}'s, the next best"
    if lead.equal:
        beyond = f", and {name}'s is {gain}" * bool(gain)
        return f"Use {_named(lead.backends, 'or')}: their {measure}s are {EQUAL} in time{beyond}."
    if gain:
        return f"Use {name}{', the baseline' * lead.first['is_baseline']}: its {measure} is {gain}."
    if len(distinct(rivals.rows, "backend")) == 1:
        return f"{name} gives a right {measure}; it was the only backend."
    return f"Use {name}: no other library's {measure} is accurate enough."


def _less_accurate(lead: Lead, rivals: Rivals) -> Iterator[str]:
    """A reader of the table would wonder why a row ahead of the next best is passed over."""
    alike = {name: lead.first[name] for name in ("measure", "kind", "tol", "status")}
    entered = distinct(rivals.main.rows, "backend")
    names = [
        row["backend"]
        for row in having(rivals.plain, **alike)
        if row["backend"] not in entered and ratio(row, lead.next_best or lead.first).log < 0
    ]
    if names:
        yield f"{_named(names)} {'is' if len(names) == 1 else 'are'} left out as less accurate."


def _for_fits(main: Lead, rivals: Rivals) -> Iterator[str]:
    if len(rivals.once.entrants) < 2:
        return
    once, many = Lead.of(rivals.once), Lead.of(rivals.many)
    if rivals.has_fits and not set(many.backends) & set(main.backends):
        yield f"For many fits use {_named(many.backends, 'or')}."
    if len(once.backends) > 1:
        standing = EQUAL if once.is_decided else "not resolved"
        yield f"For a single fit, {_named(once.backends)} are {standing}."
    elif once.backends == main.backends:
        yield "It is also the fastest for a single fit, compiling included."
    else:
        yield f"For a single fit use {once.first['backend']}, which is done soonest from cold."


def _for_training(main: Lead, rivals: Rivals) -> Iterator[str]:
    if len(rivals.training.entrants) < 2:
        return
    lead = Lead.of(rivals.training)
    if not set(lead.backends) & set(main.backends):
        yield f"For a long training use {_named(lead.backends, 'or')}."
    if soonest := soonest_at_target(rivals.training.entrants)[:1]:
        name, took = soonest[0]["backend"], seconds(soonest[0]["time_to_target_s"])
        loss = f"a held-out loss of {soonest[0]['target_loss']:.2g}"
        yield f"From cold, {name} reached {loss} first, after {took}."


def soonest_at_target(rows: list[Row]) -> list[Row]:
    reached = (row for row in rows if row["time_to_target_s"] is not None)
    return sorted(reached, key=lambda row: row["time_to_target_s"])


def _named(backends: list[str], word: str = "and") -> str:
    more = len(backends) - _MOST_NAMED
    return listing([*backends[:_MOST_NAMED], f"{more:,} more"] if more > 1 else backends, word)
