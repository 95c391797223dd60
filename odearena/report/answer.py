"""Which backend to adopt for a problem, computed from its rows. docs/method.md gives the rules."""

import shlex
from collections.abc import Iterator, Sequence
from statistics import median

from odearena.report.advice import Lead, advice, soonest_at_target
from odearena.report.document import Answer, AnswerLine, Interval, Pick, Table
from odearena.report.evidence import (
    Evidence,
    Row,
    distinct,
    grouped,
    having,
    measured,
    silently_wrong,
)
from odearena.report.ranking import calls_to_overtake, fastest_first, ratio, shown_error, unbeaten
from odearena.report.rivals import CALLS_IN_A_FIT, Field, Rivals, rivals_in
from odearena.report.tables.cells import EQUAL, seconds, what_resolves, with_interval
from odearena.stats.ratios import Ratio
from odearena.store.columns import ERROR_OF

_CAMPS = {"jax": "Within JAX", "torch": "Within PyTorch", "numpy": "Outside JAX and PyTorch"}
_ONCE, _MANY, _WRONG = "One fit, from cold", "Many fits, each", "Silently wrong"
_EQUAL, _OPEN = f"{EQUAL}:", "not resolved from"
_MOST_NAMED = 4


def answers(evidence: Evidence) -> Iterator[Answer]:
    for rivals in rivals_in(evidence):
        first, field = rivals.rows[0], rivals.main.entrants
        yield Answer(
            first["problem"],
            first["on_setup"].removeprefix(", "),
            list(_verdicts(rivals)),
            advice(rivals),
            rivals.subject,
            [interval_of(row["backend"], row["versus"]) for row in field if len(field) > 1],
        )


def interval_of(backend: str, found: Ratio) -> Interval:
    return Interval(backend, *found.values, with_interval(found, "×"))


def overview(found: Sequence[Answer]) -> Table:
    """A line for each answer, with the leading library. The answers have the times and errors."""

    def leader(verdict: AnswerLine) -> str:
        libraries = [pick for pick in verdict.picks if not pick.is_baseline] or verdict.picks
        roles = {pick.role for pick in verdict.picks}
        tie = " (not resolved)" if _OPEN in roles else " (with an equal)" * (_EQUAL in roles)
        return libraries[0].backend + tie if libraries else "none"

    rows, fits = [], ["one fit, from cold", "many fits"]
    for answer in found:
        row = {"problem": answer.title, "fastest": "none"}
        row |= dict.fromkeys(fits, "")
        for verdict in answer.verdicts:
            if verdict.label.startswith("Fastest"):
                row["fastest"] = leader(verdict)
            elif verdict.label in (_ONCE, _MANY):
                row[verdict.label.lower().removesuffix(", each")] = leader(verdict)
            elif verdict.label == _WRONG:
                row[_WRONG.lower()] = ", ".join(pick.backend for pick in verdict.picks)
        rows.append(row)
    picks = (pick for answer in found for verdict in answer.verdicts for pick in verdict.picks)
    aside = ", leaving out the baseline" * any(pick.is_baseline for pick in picks)
    title = f"The leading library for each problem{aside}"
    return Table(rows, optional=[*fits, _WRONG.lower()], title=title)


def _verdicts(rivals: Rivals) -> Iterator[AnswerLine]:
    field, batches = rivals.main, rivals.batches
    setting = ", float32" * (rivals.dtype == "float32") + f", batch {batches[0]:,}" * (
        batches[0] > 1
    )
    if field.rows:
        yield _best(f"Fastest {rivals.subject}", field, f"Of those {field.bar}{setting}.")
    yield from _fitting(rivals)
    yield from _training(rivals)
    entered = measured(having(rivals.plain, measure=rivals.measure))
    for framework, label in _CAMPS.items() if field.rows else ():
        own = having(field.rows, framework=framework)
        if own and not any(row["key"] == field.entrants[0]["key"] for row in own):
            yield _best(label, field._replace(rows=own), against=field.entrants[0])
        elif not own and having(entered, framework=framework):
            yield AnswerLine(label, "None was accurate enough.")
    if rivals.wide.rows:
        yield _best(f"A batch of {batches[-1]:,}", rivals.wide)
    yield from _faults(rivals.rows)
    yield from _to_take_away(rivals)


def _fitting(rivals: Rivals) -> Iterator[AnswerLine]:
    """One fit from cold, many fits, and the number of gradients between the two."""
    rows, fits = rivals.plain, having(rivals.plain, measure="fit")
    if not rivals.many.rows:
        if fits and having(rows, measure="gradient") and not having(fits, status="unscored"):
            which = " with a right gradient" * bool(having(fits, status="ok"))
            yield AnswerLine("Fits", f"No backend{which} reached the optimum.")
        return
    fitted, entered = len(distinct(fits, "backend")), len(distinct(rows, "backend"))
    if fits:
        remark = f"Only {fitted} of the {entered} backends had a fit to do." * (fitted < entered)
        tol = rivals.many.rows[0]["tol"]
        gradients = having(rows, measure="gradient", status="ok", tol=tol)
    else:
        remark = f"No fit was measured; this is for {CALLS_IN_A_FIT} gradients."
        gradients = rivals.main.rows
    yield (once := _best(_ONCE, rivals.once, remark))
    yield (many := _best(_MANY, rivals.many, remark))
    warm = {row["backend"]: row for row in gradients if row["backend"] in rivals.colds}
    colds = {name: row["first_call_s"] for name, row in rivals.colds.items()}
    sentences = [_break_even(once.picks[0].backend, name, colds, warm) for name in _leaders(many)]
    if text := " ".join(filter(None, sentences)):
        yield AnswerLine("Compiling pays", text)


def _training(rivals: Rivals) -> Iterator[AnswerLine]:
    if not (field := rivals.training).rows:
        return
    if rivals.measure != "train":
        yield _best("A training step", field)
    if targets := [row["target_loss"] for row in field.rows if row["target_loss"]]:
        picks = [
            Pick(
                row["backend"],
                f"{seconds(row['time_to_target_s'])}, {row['steps_to_target']} steps",
            )
            for row in soonest_at_target(field.entrants)[:_MOST_NAMED]
        ]
        remark = "Compiling is included." if picks else "None reached it; try more --steps."
        yield AnswerLine(f"To a held-out loss of {targets[0]:.2g}", remark, picks)


def _to_take_away(rivals: Rivals) -> Iterator[AnswerLine]:
    """The command for the fastest backend that has a program."""
    wanted = {"exports": True, "batch": 1, "status": "ok", "measure": rivals.measure}
    for row in fastest_first(having(rivals.main.rows, **wanted) or having(rivals.plain, **wanted))[
        :1
    ]:
        if source := row["about"].get("source"):
            words = ["odearena", "export", source, "-b", row["backend"], "--tol", f"{row['tol']:g}"]
            words += ["--dtype", "float32"] * (row["dtype"] == "float32")
            words += ["--device", "gpu"] * (row["device"] == "gpu")
            words += ["--stock"] * bool(row["options"].get("stock"))
            if limit := row["options"].get("max_steps"):
                words += ["--max-steps", str(limit)]
            if row["device"] == "cpu" and (row["threads"] or 1) > 1:
                words += ["--threads", str(row["threads"])]
            yield AnswerLine("Code to take away", shlex.join([*words, "--out", "fit.py"]))


def _leaders(verdict: AnswerLine) -> list[str]:
    """The fastest, and if that is the baseline, the fastest of the other libraries too."""
    libraries = [pick for pick in verdict.picks if not pick.is_baseline]
    return list(dict.fromkeys(pick.backend for pick in [verdict.picks[0], *libraries[:1]]))


def _break_even(starter: str, stayer: str, colds: dict[str, float], warm: dict[str, Row]) -> str:
    if starter == stayer or starter not in warm or stayer not in warm:
        return ""
    if len(unbeaten([warm[starter], warm[stayer]])) > 1:  # so n would be noise
        return f"{stayer} may never overtake {starter}: their warm gradients are tied."
    if (gain := warm[starter]["median_s"] - warm[stayer]["median_s"]) <= 0:
        return ""
    calls = calls_to_overtake(colds[stayer] - colds[starter], gain)
    return f"{stayer} overtakes {starter} after {calls} gradient calls."


def _best(label: str, field: Field, remark: str = "", against: Row | None = None) -> AnswerLine:
    """Ratios are over the field's fastest, or `against` another row."""
    lead, time = Lead.of(field), field.time

    def pick(row: Row, role: str) -> Pick:
        facts = [seconds(row[time])]
        if (found := ratio(row, against or lead.first, time)).margin:
            facts.append(f"{with_interval(found, '×')} as long")
        facts.append(f"{'gap' if row['measure'] == 'fit' else 'error'} {shown_error(row):.0e}")
        facts += ["the baseline"] * row["is_baseline"]
        return Pick(row["backend"], ", ".join(facts), role, row["is_baseline"])

    chosen = [
        pick(lead.first, ""),
        *(pick(row, _EQUAL) for row in lead.equal),
        *(pick(row, _OPEN) for row in lead.open),
    ]
    if len(chosen) == 1 and lead.next_best and not against:
        role = "of the other libraries," if lead.first["is_baseline"] else "then"
        chosen.append(pick(lead.next_best, role))
    more = f"Tied with {len(chosen) - _MOST_NAMED} more." * (len(chosen) > _MOST_NAMED)
    cure = what_resolves(lead.ahead_of(lead.open[0])) if lead.open else ""
    remarks = [more, cure and f"{cure[0].upper()}{cure[1:]}.", remark]
    return AnswerLine(label, " ".join(filter(None, remarks)), chosen[:_MOST_NAMED])


def _faults(rows: list[Row]) -> Iterator[AnswerLine]:
    if wrong := grouped(silently_wrong(rows), "backend"):
        yield AnswerLine(
            _WRONG, "", [Pick(own[0]["backend"], _how_wrong(own, rows)) for own in wrong]
        )
    # In a sweep, a backend has its tighter rows already.
    loose = [
        own
        for own in grouped(having(rows, loose=True), "backend")
        if min(distinct(own, "tol"))
        == min(distinct(having(rows, backend=own[0]["backend"]), "tol"))
    ]
    if loose:
        yield AnswerLine(
            "Needs a tighter tolerance", "", [Pick(own[0]["backend"], _needs(own)) for own in loose]
        )
    answered = measured(rows)
    if unscored := having(rows, status="unscored"):
        yield _unscored(unscored)
    explains = not answered and not unscored
    silent = [
        Pick(own[0]["backend"], own[0]["status"] + f": {own[0]['reason']}" * explains)
        for own in grouped(rows, "backend")
        if not measured(own) and not having(own, status="unscored")
    ]
    if silent:
        yield AnswerLine("No answer", "", silent)
    if shared := len(having(rows, alone=False)):
        yield AnswerLine("Caution", f"{shared} of {len(rows)} rows were timed beside other work.")


def _needs(loose: list[Row]) -> str:
    needed = [row["needed_tol"] for row in loose]
    return f"tol {min(needed):g}" if all(needed) else "tighter than was tried"


def _unscored(rows: list[Row]) -> AnswerLine:
    """Why, and for each measure how far the backends are apart at their tightest tolerance."""
    why = rows[0]["own_reason"]
    sentences = [f"{why[0].upper()}{why[1:]}."]
    for alike in grouped((row for row in rows if row["disagreement"] is not None), "measure"):
        first = min(alike, key=lambda row: (row["dtype"] != "float64", row["batch"], row["tol"]))
        rivals = having(alike, **{name: first[name] for name in ("dtype", "batch", "tol")})
        apart = median(row["disagreement"] for row in rivals)
        sentences.append(
            f"On the {first['measure']}, the backends typically differ by {apart:.0e}."
        )
    return AnswerLine("Unscored", " ".join(sentences))


def _how_wrong(wrong: Sequence[Row], rows: list[Row]) -> str:
    """For each measure, by its tightest tolerance that is wrong."""
    parts = []
    for alike in grouped(wrong, "measure"):
        row = min(alike, key=lambda row: (row["dtype"] != "float64", row["batch"], row["tol"]))
        others = having(rows, backend=row["backend"], measure=row["measure"])
        error, where = row[ERROR_OF[row["measure"]]], ""
        if having(others, status="ok"):
            where = f" at tol {row['tol']:g}" + " in float32" * (row["dtype"] == "float32")
            where += f" in a batch of {row['batch']:,}" * (row["batch"] > 1)
        # A row can be wrong for another cause than its main error, as by its loss.
        amount = f" off by {error:.0e}" if error and error > 100 * row["tol"] else ""
        parts.append(f"{row['measure']}{amount}{where}")
    return ", ".join(parts)
