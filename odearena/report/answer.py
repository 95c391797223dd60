"""Which backend to adopt for a problem, computed from its rows. docs/method.md gives the rules."""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from odearena.report.document import Answer, Pick, Table, Verdict
from odearena.report.evidence import (
    DEFAULT_TARGET,
    Evidence,
    Row,
    distinct,
    grouped,
    having,
    measured,
)
from odearena.report.ranking import accurate_enough, at_target, shown_error, unbeaten
from odearena.report.tables.cells import seconds
from odearena.store.columns import ERROR_OF, MEASURES

CALLS_IN_A_FIT = 50  # assumed where no fit was measured
_CAMPS = {"jax": "Within JAX", "torch": "Within PyTorch", "numpy": "With neither"}
_ONCE, _MANY, _WRONG = "One fit, from cold", "Many fits, each", "Silently wrong"
_TIED = "tied with"
_MOST_NAMED = 4


class _Field(NamedTuple):
    """Rows that are accurate enough, one for each backend."""

    rows: list[Row]
    bar: str  # what they had to meet


def answers(evidence: Evidence) -> Iterator[Answer]:
    for family in grouped(evidence.rows, "family"):
        for rows in (each for one in grouped(family, "problem") for each in grouped(one, "setup")):
            first = rows[0]
            verdicts = list(_verdicts(rows, evidence.target))
            yield Answer(first["problem"], first["on_setup"].removeprefix(", "), verdicts)


def overview(found: Sequence[Answer]) -> Table:
    """A line for each answer, with the leading library. The answers have the times and errors."""

    def leader(verdict: Verdict) -> str:
        libraries = [pick for pick in verdict.picks if not pick.is_baseline] or verdict.picks
        tied = any(pick.role == _TIED for pick in verdict.picks)
        return libraries[0].backend + " (in a tie)" * tied if libraries else "none"

    rows = []
    for answer in found:
        row = {"problem": answer.title, "fastest": leader(answer.verdicts[0])}
        row |= dict.fromkeys(["one fit, from cold", "many fits"], "")
        for verdict in answer.verdicts:
            if verdict.label in (_ONCE, _MANY):
                row[verdict.label.lower().removesuffix(", each")] = leader(verdict)
            elif verdict.label == _WRONG:
                row[_WRONG.lower()] = ", ".join(pick.backend for pick in verdict.picks)
        rows.append(row)
    return Table(rows, optional=[_WRONG.lower()], title="The leading library for each problem")


def _verdicts(rows: list[Row], target: float | None) -> Iterator[Verdict]:
    # A network's gradient is of another loss, so only its fit competes with the solvers'.
    rivals = [row for row in rows if row["kind"] == "solver" or row["measure"] == "fit"] or rows
    dtype = "float64" if having(rivals, dtype="float64") else "float32"
    batches = sorted(distinct(rivals := having(rivals, dtype=dtype), "batch"))
    plain = having(rivals, batch=batches[0])
    measure = next(each for each in MEASURES if having(plain, measure=each))
    field = _field(plain, measure, target)
    setting = ", float32" * (dtype == "float32") + f", batch {batches[0]:,}" * (batches[0] > 1)
    if field.rows:
        alone = "; it was the only backend" * (len(distinct(rows, "backend")) == 1)
        yield _best(f"Fastest {measure}", field, remark=f"Of those {field.bar}{setting}{alone}.")
    elif having(plain, measure=measure, status="unscored"):
        yield Verdict(f"Fastest {measure}", "None is recommended, since none could be scored.")
    else:
        yield Verdict(f"Fastest {measure}", f"No backend gave a right {measure}.")
    yield from _fitting(plain, field)
    for framework, label in _CAMPS.items():
        if own := having(field.rows, framework=framework):
            yield _best(label, field._replace(rows=own))
        elif field.rows:
            entered = having(plain, framework=framework, measure=measure)
            lack = "None gave an answer." if entered else "None took part."
            yield Verdict(label, "None was accurate enough." if measured(entered) else lack)
    largest = having(rivals, batch=batches[-1])
    if len(batches) > 1 and (wide := _field(largest, measure, None)).rows:
        yield _best(f"A batch of {batches[-1]:,}", wide)
    yield from _faults(rows)


def _field(rows: list[Row], measure: str, target: float | None) -> _Field:
    asked, unmet = having(rows, measure=measure), ""
    if measure == "gradient" and (target or len(distinct(asked, "tol")) > 1):
        target = target or DEFAULT_TARGET
        if reached := having(at_target(asked, target), status="ok"):
            return _Field(reached, f"that reach an error of {target:g}")
        unmet = f", since none reaches an error of {target:g}"
    # A fit by a wrong gradient may end well by luck.
    wrong = having(rows, measure="gradient", status="inaccurate")
    barred = {(row["backend"], row["tol"]) for row in wrong}
    ok = [row for row in having(asked, status="ok") if (row["backend"], row["tol"]) not in barred]
    if not ok:
        return _Field([], "")
    ok = accurate_enough(grouped(ok, "tol", "search")[0])
    return _Field(ok, f"that are right at tol {ok[0]['tol']:g}{unmet}")


def _fitting(rows: list[Row], field: _Field) -> Iterator[Verdict]:
    """One fit from cold, many fits, and the number of gradients between the two."""
    gradients = having(rows, measure="gradient", status="ok")
    colds = {
        row["backend"]: row["first_call_s"]
        for row in having(rows, measure="gradient", cold=True)
        if row["first_call_s"]
    }
    if having(rows, measure="fit"):
        if not (fits := _field(rows, "fit", None)).rows:
            if having(rows, measure="gradient") and not having(
                rows, measure="fit", status="unscored"
            ):
                yield Verdict("Fits", "No backend fitted it rightly.")
            return
        # A fit's own first call came after the gradient's, which had paid for a part of it.
        costs = [
            row
            | {"once_s": max(row["first_call_s"], colds.get(row["backend"], 0) + row["median_s"])}
            for row in fits.rows
        ]
        fitted, entered = (
            distinct(having(rows, measure="fit"), "backend"),
            distinct(rows, "backend"),
        )
        remark = f"Only {len(fitted)} of the {len(entered)} backends had a fit to do." * (
            len(fitted) < len(entered)
        )
        fits = fits._replace(rows=costs)
        gradients = having(gradients, tol=costs[0]["tol"])
    else:
        gradients = [
            row for row in having(field.rows, measure="gradient") if row["backend"] in colds
        ]
        costs = [
            row
            | {"once_s": colds[row["backend"]] + (CALLS_IN_A_FIT - 1) * row["median_s"]}
            | {"median_s": CALLS_IN_A_FIT * row["median_s"]}
            for row in gradients
        ]
        fits = field._replace(rows=costs)
        remark = f"No fit was measured; this is for {CALLS_IN_A_FIT} gradients."
    if not costs:
        return
    yield (once := _best(_ONCE, fits, "once_s", remark))
    yield (many := _best(_MANY, fits, remark=remark))
    warm = {row["backend"]: row for row in gradients if row["backend"] in colds}
    if len(costs) > 1:
        sentences = [
            _break_even(once.picks[0].backend, name, colds, warm) for name in _leaders(many)
        ]
        if text := " ".join(filter(None, sentences)):
            yield Verdict("Compiling pays", text)


def _leaders(verdict: Verdict) -> list[str]:
    """The fastest, and if that is the baseline, the fastest of the other libraries too."""
    libraries = [pick for pick in verdict.picks if not pick.is_baseline]
    return list(dict.fromkeys(pick.backend for pick in [verdict.picks[0], *libraries[:1]]))


def _break_even(starter: str, stayer: str, colds: dict[str, float], warm: dict[str, Row]) -> str:
    """The least n at which cold + (n − 1) × warm is no more for the stayer than for the starter."""
    if starter == stayer:
        return f"{stayer} is ahead within one fit."
    if starter not in warm or stayer not in warm:
        return ""
    if len(unbeaten([warm[starter], warm[stayer]])) > 1:  # so n would be noise
        return f"{stayer} may never overtake {starter}: their warm gradients are tied."
    if (gain := warm[starter]["median_s"] - warm[stayer]["median_s"]) <= 0:
        return ""
    calls = 1 + math.ceil(max(colds[stayer] - colds[starter], 0) / gain)
    return f"{stayer} overtakes {starter} after {float(f'{calls:.2g}'):,.0f} gradient calls."


def _best(label: str, field: _Field, time: str = "median_s", remark: str = "") -> Verdict:
    def pick(row: Row, role: str) -> Pick:
        error = "gap" if row["measure"] == "fit" else "error"
        facts = [seconds(row[time]), f"{error} {shown_error(row):.0e}"]
        facts += ["the baseline"] * row["is_baseline"]
        return Pick(row["backend"], ", ".join(facts), role, row["is_baseline"])

    def picks(rows: list[Row], role: str) -> list[Pick]:
        best = unbeaten(rows, time)
        return [pick(row, _TIED if k else role) for k, row in enumerate(best)]

    libraries = having(field.rows, is_baseline=False)
    baseline = sorted(having(field.rows, is_baseline=True), key=lambda row: row[time])[:1]
    chosen = picks([*baseline, *libraries], "")
    if libraries and all(each.is_baseline for each in chosen):
        chosen += picks(libraries, "of the other libraries,")
    more = f"Tied with {len(chosen) - _MOST_NAMED} more. " * (len(chosen) > _MOST_NAMED)
    return Verdict(label, (more + remark).strip(), chosen[:_MOST_NAMED])


def _faults(rows: list[Row]) -> Iterator[Verdict]:
    wrong = grouped(having(rows, status="inaccurate"), "backend")
    picks = [Pick(own[0]["backend"], _how_wrong(own, rows)) for own in wrong]
    answered = measured(rows)
    if answered:
        yield Verdict(_WRONG, "" if picks else "None.", picks)
    if unscored := having(rows, status="unscored"):
        yield _unscored(unscored)
    explains = not answered and not unscored
    silent = [
        Pick(own[0]["backend"], own[0]["status"] + f": {own[0]['reason']}" * explains)
        for own in grouped(rows, "backend")
        if not measured(own) and not having(own, status="unscored")
    ]
    if silent:
        yield Verdict("No answer", "", silent)
    if shared := len(having(rows, alone=False)):
        yield Verdict("Caution", f"{shared} of {len(rows)} rows were timed beside other work.")


def _unscored(rows: list[Row]) -> Verdict:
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
    return Verdict("Unscored", " ".join(sentences))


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
